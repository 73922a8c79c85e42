//! A *segment*: consecutive blobs of one series, side by side after a table of where each starts.
//! It is only ever appended to, and is freed whole.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::blob::{Blob, BlobKey, HEADER_BYTES};
use super::disk::Disk;
use super::extents::Extent;
use crate::model::{Result, bail};

pub(super) const SLOT_BYTES: u64 = size_of::<Location>() as u64;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct SegmentKey {
    pub series: u64,
    /// Whether it has the second copies of its blobs.
    pub is_spare: bool,
    pub first: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Segment {
    pub offset: u64,
    pub len: u64,
    pub blobs: u32,
    /// How many the table has room for.
    pub slots: u32,
    /// That of its first blob, if all have one size and one encoding. Its table need not be read then.
    pub even: Location,
}

/// A slot of a segment's table: a blob's offset in the file, and its encoding. Nothing checks it
/// but the checksums of what it leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Location(u64);

impl Location {
    pub const UNKNOWN: Self = Self(0);
    /// For a blob that can only be read whole.
    pub const ELSEWHERE: Self = Self(1 << 8);

    pub(super) fn new(offset: u64, encoding: u8) -> Self {
        Self(offset << 8 | u64::from(encoding))
    }

    pub fn of_slot(bytes: &[u8]) -> Self {
        bytemuck::try_pod_read_unaligned(bytes).unwrap_or(Self::ELSEWHERE)
    }

    pub fn encoding(self) -> u8 {
        self.0 as u8
    }

    pub(super) fn offset(self) -> u64 {
        self.0 >> 8
    }

    pub fn content_offset(self) -> u64 {
        self.offset() + HEADER_BYTES as u64
    }
}

impl Segment {
    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }

    pub fn slot_offset(&self, slot: u32) -> u64 {
        self.offset + SLOT_BYTES * u64::from(slot)
    }

    /// Takes one more blob.
    pub fn push(&mut self, encoding: u8, len: u64) -> Location {
        let location = Location::new(self.bytes().end, encoding);
        let is_alike = self.even.encoding() == encoding && self.even_size() == Some(len);
        self.even = match self.blobs {
            0 => location,
            _ if is_alike => self.even,
            _ => Location::UNKNOWN,
        };
        (self.len, self.blobs) = (self.len + len, self.blobs + 1);
        location
    }

    fn even_size(&self) -> Option<u64> {
        let bytes = self.bytes().end.checked_sub(self.even.offset());
        bytes.filter(|_| self.even != Location::UNKNOWN)?.checked_div(self.blobs.into())
    }

    /// As [`Self::locate`], if that takes no read.
    pub fn locate_evenly(&self, slot: u32) -> Option<(Location, u64)> {
        let size = self.even_size()?;
        let offset = self.even.offset() + size * u64::from(slot);
        Some((Location::new(offset, self.even.encoding()), offset + size))
    }

    /// A blob's location, and where the next one starts.
    pub fn locate(&self, disk: &Disk, slot: u32) -> Result<(Location, u64)> {
        if let Some(found) = self.locate_evenly(slot) {
            return Ok(found);
        }
        let is_last = slot + 1 == self.blobs;
        let slots =
            disk.read(self.slot_offset(slot), SLOT_BYTES as usize * (2 - usize::from(is_last)))?;
        let (own, next) = slots.split_at(SLOT_BYTES as usize);
        let end = if is_last { self.bytes().end } else { Location::of_slot(next).offset() };
        let own = Location::of_slot(own);
        if !(self.offset < own.offset() && own.offset() < end && end <= self.bytes().end) {
            bail!(Corrupt, "the table of its segment is damaged");
        }
        Ok((own, end))
    }

    /// As [`Self::locate`], with an end that errs on the far side, since the next slot may be damaged.
    pub fn locate_loosely(&self, disk: &Disk, slot: u32) -> Result<(Location, u64)> {
        let alone = |_| Self { blobs: slot + 1, ..*self }.locate(disk, slot).map(|own| (own.0, 0));
        let (own, end) = self.locate(disk, slot).or_else(alone)?;
        let ample = (4 * self.len / u64::from(self.blobs)).max(1 << 20);
        Ok((own, end.max(own.offset() + ample).min(self.bytes().end)))
    }

    pub fn read(&self, disk: &Disk, slot: u32, key: BlobKey) -> Result<Blob<'static>> {
        let (location, end) = self.locate(disk, slot)?;
        let offset = location.offset();
        Blob::parse(key, offset, disk.read(offset, (end - offset) as usize)?)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Segments(pub BTreeMap<SegmentKey, Segment>);

impl SegmentKey {
    pub fn blobs(self, segment: &Segment) -> Extent {
        let end = self.first.saturating_add(segment.blobs.into());
        Extent { series: self.series, start: self.first, end }
    }
}

impl Segments {
    /// The segment that has a copy of a blob, and the blob's slot.
    pub fn find(&self, key: BlobKey, is_spare: bool) -> Option<(Segment, u32)> {
        let wanted = SegmentKey { series: key.series, is_spare, first: key.index };
        let (found, segment) = self.0.range(..=wanted).next_back()?;
        let slot = u32::try_from(key.index.checked_sub(found.first)?).ok()?;
        ((found.series, found.is_spare) == (key.series, is_spare) && slot < segment.blobs)
            .then_some((*segment, slot))
    }

    /// Those that have the first copies of `blobs`.
    pub fn with(&self, blobs: Extent) -> impl Iterator<Item = &Segment> {
        let [start, end] =
            [0, blobs.end].map(|first| SegmentKey { series: blobs.series, is_spare: false, first });
        let earlier = self.0.range(start..end).rev();
        earlier.take_while(move |(key, own)| key.blobs(own).end > blobs.start).map(|(_, own)| own)
    }

    /// The bytes and the blobs of one copy of a series.
    pub fn size_of(&self, series: u64, is_spare: bool) -> (u64, u64) {
        let [start, end] = [0, u64::MAX].map(|first| SegmentKey { series, is_spare, first });
        let all = self.0.range(start..=end).map(|(_, segment)| segment);
        all.fold((0, 0), |(bytes, blobs), s| (bytes + s.len, blobs + u64::from(s.blobs)))
    }
}
