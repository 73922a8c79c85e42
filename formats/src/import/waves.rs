//! Decodes the sources in order, a few megabytes at a time: some rows of a large part, or many
//! small parts side by side.

use std::collections::VecDeque;
use std::sync::Arc;

use engine::model::{Context, Result};
use engine::seam::{SourceProgress, count_non_finite};
use rayon::prelude::*;

use super::opening::WHOLE_SOURCES_AT_ONCE;
use super::planned::Planned;
use super::source::{Dataset, OpenedPart, Part, SourceBlock};

pub(super) const WAVE_BYTES: usize = 8 << 20;
const MAX_WAVES_AHEAD: usize = 4;
/// Parts of up to so many waves are read whole, one on each thread, if the buffer has room.
const MAX_WAVES_IN_A_WHOLE_PART: usize = 8;
/// Bounds the files that are open at once.
const SOURCES_PER_WAVE: usize = 64;
const PARTS_PER_WAVE: usize = 256;
const MIN_BUFFER_BYTES: usize = 16 << 20;

/// A block that is ready to be stored, and its place.
pub(super) struct Decoded {
    /// Among the sources to import.
    pub source: usize,
    pub part: usize,
    pub first_row: u64,
    pub ends_part: bool,
    pub block: SourceBlock,
    pub has_non_finite: bool,
}

impl Decoded {
    /// How an error names its rows.
    pub fn place(&self, source: &Planned) -> String {
        let (start, end) = (self.first_row, self.first_row + self.block.rows as u64);
        format!("{}: rows {start} to {end}", source.place(self.part))
    }
}

/// A part that is being read.
struct OpenPart<'a> {
    numbers: (usize, usize),
    source: &'a Planned,
    dataset: Option<Arc<dyn Dataset>>,
    part: Option<Box<dyn Part>>,
    /// The rows that have been handed on, or that an earlier run had staged.
    row: u64,
    /// The rows that the part has given or skipped.
    rows_read: u64,
    /// Its last block, while some of that is left, and whether that is the last of all.
    rest: Option<(SourceBlock, bool)>,
    /// It waits here until the parts before it are finished.
    ready: Option<Result<Decoded>>,
}

pub(super) struct Waves<'a> {
    sources: Vec<&'a Planned>,
    /// The source, part and row at which the next part starts, and that source if it is open.
    next: (usize, usize, u64),
    dataset: Option<Arc<dyn Dataset>>,
    parts: VecDeque<OpenPart<'a>>,
    buffer_bytes: usize,
    bytes_ahead: usize,
    wave_bytes: usize,
}

impl<'a> Waves<'a> {
    /// Starts after what is `staged`. Tall chunks and further waves may each take up to half of
    /// the cache budget.
    pub fn new(
        sources: Vec<&'a Planned>,
        staged: &[SourceProgress],
        cache_bytes: usize,
        wave_bytes: usize,
    ) -> Self {
        let (part, row) = staged.last().map_or((0, 0), |last| (last.part as usize, last.row));
        Self {
            sources,
            next: (staged.len().saturating_sub(1), part, row),
            dataset: None,
            parts: VecDeque::new(),
            buffer_bytes: MIN_BUFFER_BYTES.max(cache_bytes / 2),
            bytes_ahead: (cache_bytes / 4).min((MAX_WAVES_AHEAD - 1) * wave_bytes),
            wave_bytes,
        }
    }

    /// Decodes a wave in the current rayon pool, and a few more while `is_wanted` is false, which
    /// keeps the cores busy while a transaction waits for the disk. Returns nothing at the end.
    ///
    /// An error takes its place in the order, so that how far was read ahead makes no difference.
    pub fn next_until(&mut self, is_wanted: impl Fn() -> bool) -> Vec<Result<Decoded>> {
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        loop {
            let wave = self.next();
            let size =
                |decoded: &Decoded| decoded.block.rows * self.sources[decoded.source].row_bytes;
            let wave_size = wave.iter().flatten().map(size).sum::<usize>().max(self.wave_bytes);
            let is_over = wave.last().is_none_or(Result::is_err);
            blocks.extend(wave);
            bytes += wave_size;
            if is_over || is_wanted() || bytes + wave_size > self.bytes_ahead + self.wave_bytes {
                return blocks;
            }
        }
    }

    fn next(&mut self) -> Vec<Result<Decoded>> {
        let (threads, wave_bytes) = (rayon::current_num_threads(), self.wave_bytes);
        let whole_bytes =
            (self.buffer_bytes / 2 / threads).min(MAX_WAVES_IN_A_WHOLE_PART * wave_bytes);
        self.fill(threads, whole_bytes);
        let (buffer_bytes, is_alone) = (self.buffer_bytes, self.parts.len() == 1);
        self.parts.par_iter_mut().with_max_len(1).filter(|p| p.ready.is_none()).for_each(|open| {
            let bytes = match open.bytes_left() {
                bytes if bytes <= whole_bytes && !is_alone => 2 * bytes.max(wave_bytes / threads),
                _ => wave_bytes,
            };
            let decoded = open.decode(bytes, buffer_bytes);
            open.ready = Some(decoded.at(|| open.source.place(open.numbers.1)));
        });
        let mut wave = Vec::new();
        while let Some(decoded) = self.parts.front_mut().and_then(|open| open.ready.take()) {
            let is_finished = decoded.as_ref().is_ok_and(|decoded| decoded.ends_part);
            if decoded.is_err() {
                self.parts.clear();
                self.next.0 = self.sources.len();
            }
            wave.push(decoded);
            if !is_finished {
                break;
            }
            self.parts.pop_front();
        }
        wave
    }

    /// Takes on parts until there is a wave of them and one for each thread, or a large one.
    fn fill(&mut self, threads: usize, whole_bytes: usize) {
        let mut bytes: usize = self.parts.iter().map(|p| p.bytes_left().min(whole_bytes)).sum();
        while let Some(&source) = self.sources.get(self.next.0) {
            let (number, part, row) = self.next;
            if part >= source.listing.parts.len() {
                (self.next, self.dataset) = ((number + 1, 0, 0), None);
                continue;
            }
            let most_sources =
                if source.is_fetched_whole { WHOLE_SOURCES_AT_ONCE } else { SOURCES_PER_WAVE };
            if let (Some(first), Some(last)) = (self.parts.front(), self.parts.back())
                && ((bytes >= self.wave_bytes && self.parts.len().is_multiple_of(threads))
                    || last.bytes_left() > whole_bytes
                    || number - first.numbers.0 >= most_sources
                    || self.parts.len() >= PARTS_PER_WAVE)
            {
                return;
            }
            // A source of one part is opened beside others. Reading it meets a failure again.
            if self.dataset.is_none() && source.listing.parts.len() > 1 {
                self.dataset = source.open().ok();
            }
            let (numbers, dataset) = ((number, part), self.dataset.clone());
            let (part, rest, ready) = (None, None, None);
            let open = OpenPart { numbers, source, dataset, part, row, rows_read: 0, rest, ready };
            bytes += open.bytes_left().min(whole_bytes);
            self.parts.push_back(open);
            self.next = (number, numbers.1 + 1, 0);
        }
    }
}

impl OpenPart<'_> {
    fn bytes_left(&self) -> usize {
        let rows = self.source.listing.parts[self.numbers.1].rows.saturating_sub(self.row);
        (rows as usize).saturating_mul(self.source.row_bytes)
    }

    fn open(&mut self, buffer_bytes: usize) -> OpenedPart {
        let dataset = self.dataset.take().map_or_else(|| self.source.open(), Ok)?;
        let mut part = dataset.part(self.numbers.1, &self.source.listing, buffer_bytes)?;
        if self.row > 0 && part.skip(self.row) {
            self.rows_read = self.row;
        }
        Ok(part)
    }

    fn decode(&mut self, bytes: usize, buffer: usize) -> Result<Decoded> {
        let Planned { listing, mapping, row_bytes, .. } = self.source;
        let wanted = (bytes / row_bytes).max(1);
        let mut part = self.part.take().map_or_else(|| self.open(buffer), Ok)?;
        let (given, is_last) = loop {
            if let Some(rest) = self.rest.take() {
                break rest;
            }
            let (block, is_last) = part.read(wanted)?;
            self.rows_read += block.rows as u64;
            if self.rows_read > self.row || is_last {
                break (block, is_last);
            }
        };
        let start = given.rows - self.rows_read.saturating_sub(self.row) as usize;
        // Only rows that are about to grow are worth copying out a few at a time.
        let grows = mapping.decoded_bytes(listing) > 0;
        let end = if grows { given.rows.min(start + wanted) } else { given.rows };
        let ends_part = is_last && end == given.rows;
        let mut block = if end - start == given.rows {
            given
        } else {
            let block = given.copy_of(start..end, &listing.columns)?;
            self.rest = (end < given.rows).then_some((given, is_last));
            block
        };
        let ((source, number), first_row) = (self.numbers, self.row);
        mapping.convert(&mut block, listing, first_row)?;
        self.row += block.rows as u64;
        self.part = (!ends_part).then_some(part);
        let has_non_finite = block.arrays.iter().any(|array| count_non_finite(array) != [0; 2]);
        Ok(Decoded { source, part: number, first_row, ends_part, block, has_non_finite })
    }
}
