//! The changes of one atomic, durable write. Blobs go straight into free space, and count once the
//! head names contents that list them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::blob::{Blob, BlobKey, HEADER_BYTES};
use super::contents::Contents;
use super::extents::ExtentSet;
use super::output::Output;
use super::records::root_key;
use super::segment::{Location, SLOT_BYTES, Segment, SegmentKey};
use super::space::Holes;
use crate::model::Result;

/// A series' segments double in size up to this, and from then on each is a share of the series.
/// So there are few of them, and those that are partly free or partly dead waste little.
const SMALL_SEGMENT_BYTES: u64 = 256 << 10;
const SEGMENTS_PER_SERIES: u64 = 32;
const LARGEST_SEGMENT_BYTES: u64 = 256 << 20;

/// A blob that a column is still filling. Placing it now puts it before the steps that it belongs
/// to, so that a file that is cut off after those has it too.
#[derive(Clone)]
pub(crate) struct Upcoming {
    pub key: BlobKey,
    pub bytes: u64,
    /// The room is given up when this has gone.
    pub column: Weak<()>,
}

/// The last segment of one copy of a series, with the space after it that is kept for it.
#[derive(Clone)]
struct Room {
    first: u64,
    segment: Segment,
    end: u64,
    column: Option<Weak<()>>,
}

/// By series, and by whether it is for the spare copy. Only the writer's memory has them.
#[derive(Clone, Default)]
pub(super) struct Rooms(BTreeMap<(u64, bool), Room>);

impl Rooms {
    pub fn bytes(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.values().map(|room| room.segment.offset..room.end)
    }

    pub fn drop_abandoned(&mut self) {
        self.0
            .retain(|_, room| room.column.as_ref().is_none_or(|column| column.strong_count() > 0));
    }
}

impl Room {
    fn unused(&self) -> Range<u64> {
        self.segment.bytes().end..self.end
    }

    fn takes(&self, index: u64, bytes: u64) -> bool {
        let Segment { blobs, slots, .. } = self.segment;
        index == self.first + u64::from(blobs)
            && blobs < slots
            && self.unused().start + bytes <= self.end
    }
}

pub(crate) struct Transaction {
    pub(super) before: Arc<Contents>,
    pub(super) contents: Contents,
    pub(super) holes: Holes,
    rooms: Rooms,
    /// Whether segments take the first hole that has room for a blob, however small it is.
    pub(super) fills_small_holes: bool,
    /// Whether redb's tree is written anew, in other space.
    pub(super) renews_region: bool,
    output: Output,
    /// The room that has the end of the file, if any has.
    last_room: Option<(u64, bool)>,
    /// Parts of segments' tables. They are written last, so as not to break up the other writes.
    slots: BTreeMap<u64, Vec<Location>>,
}

impl Transaction {
    pub(super) fn new(before: &Arc<Contents>, holes: Holes, rooms: Rooms) -> Self {
        let (before, mut contents) = (before.clone(), Contents::clone(before));
        contents.head.commit += 1;
        let (fills_small_holes, renews_region, slots) = Default::default();
        let output = Output::new(&before.disk);
        let last_room = rooms.0.iter().max_by_key(|(_, room)| room.end).map(|(name, _)| *name);
        Self {
            before,
            contents,
            holes,
            rooms,
            fills_small_holes,
            renews_region,
            output,
            last_room,
            slots,
        }
    }

    pub fn has(&self, key: BlobKey) -> bool {
        self.contents.has(key)
    }

    /// Does nothing if the file has the blob already.
    pub fn put(&mut self, blob: &Blob<'_>) -> Result<()> {
        if !self.has(blob.key()) {
            copies_of(blob.key()).try_for_each(|is_spare| self.append(blob, is_spare))?;
        }
        Ok(())
    }

    /// As [`Self::put`], but the first copy goes into the contents.
    pub fn put_record(&mut self, blob: &Blob<'_>) -> Result<()> {
        if !self.has(blob.key()) {
            self.contents
                .records
                .insert(blob.key(), [&blob.header(0), &*blob.content].concat().into());
            self.append(blob, true)?;
            self.close_room(blob.key().series, true)?;
        }
        Ok(())
    }

    pub(super) fn replace_root(
        &mut self,
        blob: impl FnOnce(BlobKey) -> Result<Blob<'static>>,
    ) -> Result<()> {
        self.contents.head.root = self.contents.head.commit;
        self.put_record(&blob(root_key(self.contents.head.root))?)
    }

    /// Frees the records and the segments that have nothing that is `needed`.
    pub(super) fn keep_only(&mut self, needed: &ExtentSet) {
        let Contents { records, segments, .. } = &mut self.contents;
        records.retain(|&key, _| needed.contains(key));
        segments.0.retain(|key, segment| needed.overlaps(key.blobs(segment)));
        self.rooms.0.retain(|&(series, is_spare), Room { first, segment, .. }| {
            let key = SegmentKey { series, is_spare, first: *first };
            segment.blobs == 0 || segments.0.contains_key(&key)
        });
    }

    pub fn make_room(&mut self, upcoming: &Upcoming) -> Result<()> {
        for is_spare in copies_of(upcoming.key) {
            let bytes = upcoming.bytes + HEADER_BYTES as u64;
            self.room_for(upcoming.key, is_spare, bytes)?.column = Some(upcoming.column.clone());
        }
        Ok(())
    }

    pub(super) fn append(&mut self, blob: &Blob<'_>, is_spare: bool) -> Result<()> {
        let (key, len) = (blob.key(), blob.stored_len());
        let room = self.room_for(key, is_spare, len)?;
        let (offset, is_first) = (room.unused().start, room.segment.blobs == 0);
        let slot = room.segment.slot_offset(room.segment.blobs);
        let location = room.segment.push(blob.encoding, len);
        let (first, segment) = (room.first, room.segment);
        self.contents
            .segments
            .0
            .insert(SegmentKey { series: key.series, is_spare, first }, segment);
        let earlier = self.slots.range_mut(segment.offset..slot).next_back().map(|part| part.1);
        match earlier {
            Some(part) => part.push(location),
            None => _ = self.slots.insert(slot, vec![location]),
        }
        if is_first {
            // What was removed there would otherwise outlast a compaction.
            self.output.write(segment.offset, &vec![0; (offset - segment.offset) as usize])?;
        }
        let end = offset + (HEADER_BYTES + blob.content.len()) as u64;
        self.output.write(offset, &blob.header(offset))?;
        self.output.write(offset + HEADER_BYTES as u64, &blob.content)?;
        self.output.write(end, &[0; 8][..(offset + len - end) as usize])
    }

    fn room_for(&mut self, key: BlobKey, is_spare: bool, bytes: u64) -> Result<&mut Room> {
        let name = (key.series, is_spare);
        let room = match self.rooms.0.get(&name).is_some_and(|room| room.takes(key.index, bytes)) {
            true => self.rooms.0.remove(&name),
            false => None,
        };
        let room = room.map_or_else(|| self.new_room(key, is_spare, bytes), Ok)?;
        Ok(self.rooms.0.entry(name).or_insert(room))
    }

    fn new_room(&mut self, key: BlobKey, is_spare: bool, bytes: u64) -> Result<Room> {
        let column = self.close_room(key.series, is_spare)?;
        let (held, blobs) = match self.contents.records.contains_key(&key) {
            true => (0, 0),
            false => self.contents.segments.size_of(key.series, is_spare),
        };
        let share = (held / SEGMENTS_PER_SERIES).min(LARGEST_SEGMENT_BYTES);
        let planned = held.min(SMALL_SEGMENT_BYTES).max(share).max(bytes);
        let slots = 2 * planned / held.checked_div(blobs).unwrap_or(bytes).max(1);
        let slots = u32::try_from(slots).unwrap_or(u32::MAX).max(1);
        let table = SLOT_BYTES * u64::from(slots);

        // Damage to one page must not reach both copies.
        let other_copy = self.rooms.0.get(&(key.series, !is_spare));
        let shun = other_copy.map_or(0..0, |room| room.segment.offset..room.end);
        let least = if self.fills_small_holes { bytes } else { bytes.max(planned / 4) };
        if !self.holes.has_inner(table + least) {
            self.shorten_last_room(held);
        }
        let taken = self.holes.take((table + least, table + planned), &shun);
        if taken.end == self.holes.end() {
            self.last_room = Some((key.series, is_spare));
        }
        let segment =
            Segment { offset: taken.start, len: table, blobs: 0, slots, even: Location::UNKNOWN };
        Ok(Room { first: key.index, segment, end: taken.end, column })
    }

    /// A much larger series at the end of the file gives up its room, so that a series of `held`
    /// bytes comes before the steps that are still to be written.
    fn shorten_last_room(&mut self, held: u64) {
        if let Some(name @ (series, is_spare)) = self.last_room
            && let Some(room) = self.rooms.0.get_mut(&name)
            && (room.end == self.holes.end() && room.segment.blobs > 0)
            && self.contents.segments.size_of(series, is_spare).0
                > SMALL_SEGMENT_BYTES.max(2 * held)
        {
            self.holes.give_back(room.unused());
            room.end = room.unused().start;
        }
    }

    /// Returns the column that it was kept for.
    pub(super) fn close_room(&mut self, series: u64, is_spare: bool) -> Result<Option<Weak<()>>> {
        let Some(room) = self.rooms.0.remove(&(series, is_spare)) else { return Ok(None) };
        let is_unused = room.segment.blobs == 0;
        self.holes.give_back(if is_unused { room.segment.offset..room.end } else { room.unused() });
        Ok(room.column)
    }

    pub(super) fn finish(mut self) -> Result<(Contents, Holes, Rooms)> {
        for (&offset, slots) in &self.slots {
            self.output.write(offset, bytemuck::cast_slice(slots))?;
        }
        self.contents.head.len = self.contents.head.len.max(self.output.finish()?);
        Ok((self.contents, self.holes, self.rooms))
    }
}

/// For each copy that the file has of a blob, whether it is the spare.
fn copies_of(key: BlobKey) -> impl Iterator<Item = bool> {
    [false, true].into_iter().take(1 + usize::from(key.has_spare()))
}
