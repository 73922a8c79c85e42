//! Decoded chunks in memory, under one byte budget for the whole database.
//!
//! Each column has a [`Shelf`] indexed by chunk number, so a lookup needs no hashing. A clock hand
//! sweeps the shelves to evict.
//!
//! The system's page cache has the rows of the file for every process. So this one is for chunks
//! that are *dear*, since they have to be decompressed whole, and for *copies* of a column that is
//! small enough to be checked once. The frames of images and videos, once decoded, share its budget.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::chunk::Chunk;
use super::store::Location;
use crate::model::image::KeptFrames;

const LEAST_BYTES_FOR_TAILS: usize = 8 << 20;
const SHORTEST_TAIL_BYTES: usize = 2 << 10;

#[derive(Default)]
pub(crate) struct Cache {
    pub budget: usize,
    /// The part of it that copies may fill.
    budget_for_copies: usize,
    /// Bytes in chunks that can be read again from the file.
    evictable: AtomicUsize,
    /// Bytes in sealed chunks that exist only here.
    unwritten: AtomicUsize,
    /// Bytes in rows that are not sealed yet.
    charged: AtomicUsize,
    clock: Mutex<Clock>,
    pub frames: KeptFrames,
    /// Values that have been asked for, and those among them that were not here.
    pub lookups: AtomicU64,
    pub misses: AtomicU64,
}

#[derive(Default)]
struct Clock {
    /// The hand is on the front shelf.
    shelves: VecDeque<Weak<Shelf>>,
    chunk: u64,
}

impl Cache {
    pub fn new(budget: usize, budget_for_copies: usize) -> Arc<Self> {
        Arc::new(Self { budget, budget_for_copies, ..Self::default() })
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten.load(Relaxed)
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes_of_rows() + self.frames.bytes()
    }

    fn bytes_of_rows(&self) -> usize {
        self.evictable.load(Relaxed) + self.unwritten_bytes() + self.charged.load(Relaxed)
    }

    /// What decoded frames may take. They evict no chunk, and leave some room for more.
    pub fn room_for_frames(&self) -> usize {
        self.budget.saturating_sub(self.bytes_of_rows().max(self.budget / 8))
    }

    /// What one column's tail may take. Tails cannot be evicted, so many columns get short chunks.
    pub fn tail_bytes(&self) -> usize {
        let columns = self.clock.lock().shelves.len().max(1);
        ((self.budget / 2).max(LEAST_BYTES_FOR_TAILS) / columns).max(SHORTEST_TAIL_BYTES)
    }

    pub fn hits_and_misses(&self) -> (u64, u64) {
        let misses = self.misses.load(Relaxed);
        (self.lookups.load(Relaxed).saturating_sub(misses), misses)
    }

    /// Evicts until the budget holds. The caller must not be reading a shelf.
    pub fn trim(&self) {
        let is_settled = || self.used_bytes() <= self.budget || self.evictable.load(Relaxed) == 0;
        if is_settled() {
            return;
        }
        let mut clock = self.clock.lock();
        // The first turn may do nothing but clear the marks of use.
        for _ in 0..=2 * clock.shelves.len() {
            let Some(shelf) = clock.shelves.front().map(Weak::upgrade) else { return };
            if let Some(shelf) = shelf {
                if let Some(stopped_at) = shelf.sweep(clock.chunk, is_settled) {
                    clock.chunk = stopped_at;
                    return;
                }
                clock.shelves.rotate_left(1);
            } else {
                clock.shelves.pop_front();
            }
            clock.chunk = 0;
        }
    }

    fn counter(&self, slot: &Slot) -> &AtomicUsize {
        if slot.is_unwritten { &self.unwritten } else { &self.evictable }
    }

    fn replace(&self, slot: &mut Slot, chunk: Option<Arc<Chunk>>, is_unwritten: bool) {
        let memory = |slot: &Slot| slot.chunk.as_ref().map_or(0, |chunk| chunk.memory());
        self.counter(slot).fetch_sub(memory(slot), Relaxed);
        let bytes = chunk.clone().map(ChunkBytes).map(Bytes::from_owner).unwrap_or_default();
        let (location, was_used) = (slot.location, AtomicBool::new(false));
        *slot = Slot { chunk, bytes, location, is_unwritten, was_used };
        self.counter(slot).fetch_add(memory(slot), Relaxed);
    }
}

/// Memory outside any shelf that counts against the budget while this lives.
pub(crate) struct Charge {
    cache: Arc<Cache>,
    bytes: usize,
}

impl Charge {
    pub fn new(cache: &Arc<Cache>) -> Self {
        Self { cache: cache.clone(), bytes: 0 }
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.cache.charged.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[derive(Default)]
struct Slot {
    chunk: Option<Arc<Chunk>>,
    /// The chunk's bytes. Going through the chunk would cost each row another cache miss.
    bytes: Bytes,
    location: Location,
    is_unwritten: bool,
    was_used: AtomicBool,
}

struct ChunkBytes(Arc<Chunk>);

impl AsRef<[u8]> for ChunkBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

#[derive(Default)]
pub(crate) struct Slots {
    first: u64,
    slots: VecDeque<Slot>,
}

impl Slots {
    #[inline]
    fn slot(&self, number: u64) -> Option<&Slot> {
        self.slots.get(number.wrapping_sub(self.first) as usize)
    }

    /// `None` if the chunk has left the column.
    fn slot_mut(&mut self, number: u64) -> Option<&mut Slot> {
        let index = number.checked_sub(self.first)? as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, Slot::default);
        }
        self.slots.get_mut(index)
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&Chunk> {
        self.used(number)?.chunk.as_deref()
    }

    /// Empty if the chunk is not here.
    #[inline]
    pub fn bytes(&self, number: u64) -> &[u8] {
        self.used(number).map_or(&[], |slot| &slot.bytes)
    }

    #[inline]
    pub fn location(&self, number: u64) -> Location {
        self.slot(number).map_or(Location::UNKNOWN, |slot| slot.location)
    }

    #[inline]
    fn used(&self, number: u64) -> Option<&Slot> {
        let slot = self.slot(number)?;
        // Reading first keeps the line shared between sampling threads.
        if !slot.was_used.load(Relaxed) {
            slot.was_used.store(true, Relaxed);
        }
        Some(slot)
    }

    pub fn contains(&self, number: u64) -> bool {
        self.slot(number).is_some_and(|slot| slot.chunk.is_some())
    }

    pub fn unwritten(&self, number: u64) -> Option<Arc<Chunk>> {
        self.slot(number).filter(|slot| slot.is_unwritten)?.chunk.clone()
    }
}

/// One column's chunks.
pub(crate) struct Shelf {
    pub cache: Arc<Cache>,
    slots: RwLock<Slots>,
    pub is_filling: AtomicBool,
    /// About what one of its chunks takes, by the last that has been seen.
    chunk_bytes: AtomicUsize,
    /// Whether it may hold copies that were kept when they were written.
    has_written_copies: AtomicBool,
}

impl Shelf {
    pub fn new(cache: &Arc<Cache>) -> Arc<Self> {
        let (slots, is_filling, chunk_bytes, has_written_copies) = Default::default();
        let shelf = Arc::new(Self {
            cache: cache.clone(),
            slots,
            is_filling,
            chunk_bytes,
            has_written_copies,
        });
        let shelves = &mut cache.clock.lock().shelves;
        if shelves.len() == shelves.capacity() {
            shelves.retain(|shelf| shelf.strong_count() > 0);
        }
        shelves.push_back(Arc::downgrade(&shelf));
        shelf
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Slots> {
        self.slots.read()
    }

    /// Holds a chunk that is not in the file yet, whatever the budget, until [`Self::settle`].
    pub fn pin(&self, number: u64, chunk: Chunk) {
        if let Some(slot) = self.slots.write().slot_mut(number) {
            self.cache.replace(slot, Some(Arc::new(chunk)), true);
        }
        self.cache.trim();
    }

    /// Replaces chunks by the form in which they are in the file, or by nothing.
    pub fn settle(&self, chunks: impl IntoIterator<Item = (u64, Option<Arc<Chunk>>)>) {
        let mut slots = self.slots.write();
        for (number, chunk) in chunks {
            if let Some(slot) = slots.slot_mut(number) {
                self.cache.replace(slot, chunk, false);
            }
        }
        drop(slots);
        self.cache.trim();
    }

    /// As [`Self::settle`], for a new chunk of a column of `chunks`. A column that has outgrown the
    /// cache gives up its copies, which would only take memory from the page cache.
    pub fn settle_written(
        &self,
        (number, chunk): (u64, Option<Arc<Chunk>>),
        chunks: u64,
        is_dear: bool,
    ) {
        chunk.iter().for_each(|chunk| self.chunk_bytes.store(chunk.memory(), Relaxed));
        let stays = is_dear || self.is_worth_copying(chunks);
        self.settle([(number, chunk.filter(|_| stays))]);
        if !is_dear && self.has_written_copies.swap(stays, Relaxed) && !stays {
            let mut slots = self.slots.write();
            let written = slots.slots.iter_mut().filter(|slot| !slot.is_unwritten);
            written.for_each(|slot| self.cache.replace(slot, None, false));
        }
    }

    pub fn is_worth_copying(&self, chunks: u64) -> bool {
        self.chunk_bytes.load(Relaxed).saturating_mul(chunks as usize)
            <= self.cache.budget_for_copies
    }

    /// Whether one more chunk fits without evicting any.
    pub fn has_room_for_one(&self, is_dear: bool) -> bool {
        let budget = if is_dear { self.cache.budget } else { self.cache.budget_for_copies };
        self.cache.used_bytes() + 2 * self.chunk_bytes.load(Relaxed).max(1) <= budget
    }

    /// Each chunk comes with where it is in the file, and its size if that is known.
    pub fn note_locations(&self, chunks: impl IntoIterator<Item = (u64, (Location, usize))>) {
        let mut slots = self.slots.write();
        for (number, (location, bytes)) in chunks {
            slots.slot_mut(number).into_iter().for_each(|slot| slot.location = location);
            if bytes > 0 {
                self.chunk_bytes.store(bytes, Relaxed);
            }
        }
    }

    pub fn drop_before(&self, number: u64) {
        let mut slots = self.slots.write();
        let count = (number.saturating_sub(slots.first) as usize).min(slots.slots.len());
        for mut slot in slots.slots.drain(..count) {
            self.cache.replace(&mut slot, None, false);
        }
        slots.first = slots.first.max(number);
    }

    /// Evicts from chunk `start` on. Returns where it stopped, unless it reached the end.
    fn sweep(&self, start: u64, is_settled: impl Fn() -> bool) -> Option<u64> {
        let slots = &mut *self.slots.write();
        let skipped = (start.saturating_sub(slots.first) as usize).min(slots.slots.len());
        let numbers = slots.first + skipped as u64..;
        for (slot, number) in slots.slots.range_mut(skipped..).zip(numbers) {
            let is_evictable = slot.chunk.is_some() && !slot.is_unwritten;
            if is_evictable && !std::mem::take(slot.was_used.get_mut()) {
                self.cache.replace(slot, None, false);
                if is_settled() {
                    return Some(number + 1);
                }
            }
        }
        None
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.drop_before(u64::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk() -> Chunk {
        let mut chunk = Chunk::new(Some(1));
        chunk.push_bytes(&[0; 1000]);
        chunk
    }

    #[test]
    fn the_budget_spans_shelves_and_spares_unwritten_and_used_chunks() {
        let cache = Cache::new(4 * chunk().memory(), 0);
        let (a, b) = (Shelf::new(&cache), Shelf::new(&cache));
        a.pin(0, chunk());
        a.settle([(1, Some(Arc::new(chunk())))]);
        for number in 0..20 {
            assert!(a.read().get(1).is_some());
            b.settle([(number, Some(Arc::new(chunk())))]);
            assert!(cache.used_bytes() <= cache.budget);
        }
        assert!(a.read().unwritten(0).is_some());
        drop((a, b));
        assert_eq!(cache.used_bytes(), 0);
    }
}
