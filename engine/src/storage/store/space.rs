//! Free space. It is not stored: it is whatever the last commit and its readers do not use.

use std::ops::Range;

use super::blob::ALIGNMENT;
use super::pages::PAGE_BYTES;
use super::region::FIRST_PART_BYTES;

/// In order of offset. The last goes on from the end of the file.
#[derive(Clone, Debug)]
pub(super) struct Holes {
    all: Vec<Range<u64>>,
    /// Whether the start of the file is free for the region's first part.
    has_front: bool,
}

impl Holes {
    pub fn between(used: impl Iterator<Item = Range<u64>>) -> Self {
        let mut used: Vec<_> = used.filter(|range| !range.is_empty()).collect();
        used.sort_unstable_by_key(|range| range.start);
        let has_front = used.first().is_none_or(|first| first.start >= FIRST_PART_BYTES);
        let (mut all, mut start) = (Vec::new(), FIRST_PART_BYTES);
        for range in used.into_iter().chain(std::iter::once(u64::MAX..u64::MAX)) {
            all.extend(Some(start..range.start).filter(|hole| !hole.is_empty()));
            start = start.max(range.end.checked_next_multiple_of(ALIGNMENT as u64).unwrap_or(0));
        }
        Self { all, has_front }
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        let front = self.has_front.then_some(PAGE_BYTES as u64..FIRST_PART_BYTES);
        front.into_iter().chain(self.all.iter().cloned())
    }

    /// Where the last hole starts.
    pub fn end(&self) -> u64 {
        self.all.last().map_or(FIRST_PART_BYTES, |last| last.start)
    }

    /// Whether any but the last has so many bytes.
    pub fn has_inner(&self, bytes: u64) -> bool {
        self.all.iter().any(|hole| hole.end - hole.start >= bytes && hole.end < u64::MAX)
    }

    /// How many things of `size` fit before `offset`.
    pub fn count_before(&self, offset: u64, size: u64) -> u64 {
        let before = self.all.iter().take_while(|hole| hole.end <= offset);
        before.map(|hole| (hole.end - hole.start) / size).sum()
    }

    /// Takes up to `most` bytes of the first hole that has `least`, and none in the pages of `shun`.
    pub fn take(&mut self, (least, most): (u64, u64), shun: &Range<u64>) -> Range<u64> {
        let page = PAGE_BYTES as u64;
        let shun = shun.start / page * page..shun.end.next_multiple_of(page);
        let parts = self.all.iter().flat_map(|hole| {
            [hole.start..hole.end.min(shun.start), hole.start.max(shun.end)..hole.end]
        });
        let mut fitting = parts.filter(|part| part.end.saturating_sub(part.start) >= least);
        let hole = fitting.next().unwrap_or(self.end()..u64::MAX);
        let len = most.max(least).next_multiple_of(ALIGNMENT as u64).min(hole.end - hole.start);
        self.remove(hole.start..hole.start + len)
    }

    /// Room for these bytes of the region, in whole pages.
    pub fn take_for_region(&mut self, bytes: Range<u64>) -> Range<u64> {
        if bytes.start == 0 && std::mem::take(&mut self.has_front) {
            return bytes;
        }
        let len = bytes.end - bytes.start;
        let room = self.take((len + PAGE_BYTES as u64, 0), &(0..0));
        let start = room.start.next_multiple_of(PAGE_BYTES as u64);
        start..start + len
    }

    /// `taken` lies within one hole.
    fn remove(&mut self, taken: Range<u64>) -> Range<u64> {
        let position = self.all.partition_point(|hole| hole.end <= taken.start);
        let hole = self.all[position].clone();
        let left = [hole.start..taken.start, taken.end..hole.end];
        self.all.splice(position..=position, left.into_iter().filter(|part| !part.is_empty()));
        taken
    }

    /// Takes back what [`Self::take`] has given, or the end of it.
    pub fn give_back(&mut self, mut bytes: Range<u64>) {
        if !bytes.is_empty() {
            let first = self.all.partition_point(|hole| hole.end < bytes.start);
            let end = self.all.partition_point(|hole| hole.start <= bytes.end);
            for touching in self.all.drain(first..end) {
                bytes = bytes.start.min(touching.start)..bytes.end.max(touching.end);
            }
            self.all.insert(first, bytes);
        }
    }
}
