//! Which pieces of the files are asked for, and for how long they are kept.
//!
//! Readers do not say what they will need. So a read fetches little, a run of reads fetches as far
//! ahead as it has come, and a file that was read through is taken as a sign that the next will be.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use engine::model::Result;

const MIN_PIECE_BYTES: u64 = 64 << 10;
const MAX_FILES_AHEAD: usize = 16;
/// Pieces take a quarter of the cache budget, which is what an import leaves of it, within these.
const KEPT_BYTES: Range<u64> = 24 << 20..96 << 20;
/// A run has about so many on their way.
const PIECES_AHEAD: u64 = 8;

pub(super) struct Piece {
    pub file: usize,
    pub range: Range<u64>,
    pub bytes: OnceLock<Result<Bytes>>,
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }
}

struct Slot {
    piece: Arc<Piece>,
    /// The bytes that were read in a row up to its end; 0 until it is read.
    run: u64,
    is_ahead: bool,
}

#[derive(Default)]
struct Shelf {
    size: u64,
    slots: BTreeMap<u64, Slot>,
    read_bytes: u64,
    /// The file that is likely to be read after it.
    successor: Option<usize>,
}

#[derive(Default)]
pub(super) struct Pieces {
    shelves: Vec<Shelf>,
    oldest_first: VecDeque<Arc<Piece>>,
    budget: u64,
    kept_bytes: u64,
    unread_bytes: u64,
    /// Those that the caller is to fetch.
    pub new: Vec<Arc<Piece>>,
}

impl Pieces {
    pub fn new(sizes: impl Iterator<Item = u64>, cache_bytes: usize) -> Self {
        let shelves = sizes.map(|size| Shelf { size, ..Shelf::default() }).collect();
        let budget = (cache_bytes as u64 / 4).clamp(KEPT_BYTES.start, KEPT_BYTES.end);
        Self { shelves, budget, ..Self::default() }
    }

    /// For one file, or for those that follow one.
    fn most_ahead(&self) -> u64 {
        self.budget / 3
    }

    pub fn was_read(&self, file: usize) -> bool {
        self.shelves[file].read_bytes > 0
    }

    /// Forgets what has been read, and takes each pair as a file and its successor.
    pub fn start_over(&mut self, pairs: impl Iterator<Item = (usize, usize)>) {
        for shelf in &mut self.shelves {
            shelf.read_bytes = 0;
            shelf.slots.values_mut().for_each(|slot| slot.run = 0);
        }
        pairs.for_each(|(file, successor)| self.shelves[file].successor = Some(successor));
    }

    /// The piece with the first byte of `wanted`, which is within the file.
    pub fn read(&mut self, file: usize, wanted: Range<u64>) -> Option<Arc<Piece>> {
        let most_ahead = self.most_ahead();
        let (Shelf { size, slots, .. }, at) = (&self.shelves[file], wanted.start);
        let before = slots.range(..=at).next_back().map(|(_, slot)| slot);
        let (known_to, run) = before.map_or((0, 0), |slot| (slot.piece.range.end, slot.run));
        let mut start = at;
        if known_to <= at {
            // An index at the end of a file is read backwards.
            let last = size.saturating_sub(MIN_PIECE_BYTES);
            start = (at - at % MIN_PIECE_BYTES).min(last).max(known_to);
        }
        let least = if start == known_to { run } else { 0 };
        let end = wanted.end.min(at + most_ahead / 2);
        self.ask(file, start..end, (end - start).max(least), false);

        let shelf = &mut self.shelves[file];
        let mut earlier = shelf.slots.range_mut(..=at).rev().map(|(_, slot)| slot);
        let (slot, before) = (earlier.next()?, earlier.next());
        let piece = slot.piece.clone();
        if slot.run == 0 {
            let before = before.filter(|before| before.piece.range.end == piece.range.start);
            slot.run = piece.size() + before.map_or(0, |before| before.run);
            self.unread_bytes -= if std::mem::take(&mut slot.is_ahead) { piece.size() } else { 0 };
            shelf.read_bytes += piece.size();
            let (ahead, end) = (slot.run.min(most_ahead), piece.range.end);
            let left = shelf.size.saturating_sub(shelf.read_bytes);
            let is_nearly_read = left <= shelf.read_bytes.min(most_ahead / 2);
            if ahead > MIN_PIECE_BYTES {
                self.ask(file, end..end + ahead, ahead, true);
            }
            if is_nearly_read {
                self.ask_for_successors(file);
            }
        }
        self.drop_oldest();
        Some(piece)
    }

    fn ask_for_successors(&mut self, mut file: usize) {
        let mut room = self.most_ahead();
        for _ in 0..MAX_FILES_AHEAD {
            let Some(next) = self.shelves[file].successor else { return };
            let len = self.shelves[next].size.min(room);
            if !self.was_read(next) {
                self.ask(next, 0..len, len, true);
            }
            (file, room) = (next, room - len);
        }
    }

    /// Fills the gaps in `range` with pieces of about `piece_bytes`.
    fn ask(&mut self, file: usize, range: Range<u64>, piece_bytes: u64, is_ahead: bool) {
        let piece_bytes = piece_bytes.clamp(MIN_PIECE_BYTES, self.most_ahead() / PIECES_AHEAD);
        // Any more would be dropped before it was read.
        let most_unread = if is_ahead { self.budget / 2 } else { u64::MAX };
        let (Shelf { size, slots, .. }, mut start) = (&mut self.shelves[file], range.start);
        while start < range.end.min(*size) && self.unread_bytes < most_unread {
            let known_to = slots.range(..=start).next_back().map(|(_, slot)| slot.piece.range.end);
            if let Some(end) = known_to.filter(|&end| end > start) {
                start = end;
                continue;
            }
            let gap_end = slots.range(start..).next().map_or(*size, |(&next, _)| next);
            let end = start + piece_bytes;
            let end = if end + MIN_PIECE_BYTES > gap_end { gap_end } else { end };
            let piece = Arc::new(Piece { file, range: start..end, bytes: OnceLock::new() });
            self.kept_bytes += piece.size();
            self.unread_bytes += if is_ahead { piece.size() } else { 0 };
            self.oldest_first.push_back(piece.clone());
            self.new.push(piece.clone());
            slots.insert(start, Slot { piece, run: 0, is_ahead });
            start = end;
        }
    }

    fn drop_oldest(&mut self) {
        while self.kept_bytes > self.budget
            && let Some(piece) = self.oldest_first.pop_front()
        {
            let slot = self.shelves[piece.file].slots.remove(&piece.range.start);
            self.kept_bytes -= piece.size();
            self.unread_bytes -= slot.filter(|slot| slot.is_ahead).map_or(0, |_| piece.size());
        }
    }
}
