//! Copying chosen rows into a batch's arrays, from the cache where possible.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

use super::directory::{Entry, Place};
use super::{Column, load};
use crate::cache::Slots;
use crate::chunk::{Chunk, WIDE_ROW_BYTES};
use crate::cpu::prefetch;
use crate::data::{Array, memory};
use crate::error::{Context, Result, error};

/// Leaves the output row as it is.
pub(crate) const NO_ROW: u64 = u64::MAX;
/// Rows prefetched before any is copied; few enough to stay in the first-level cache.
const BLOCK_ROWS: usize = 128;
/// Decoded bytes held outside the budget while misses are served.
const MISS_WAVE_BYTES: usize = 4 << 20;
/// This many missing chunks in one call look like sampling, which will want the others too.
const MISSES_TO_START_FILLING: usize = 8;

/// One field's array, and the rows that go into it.
pub(crate) struct Target<'a> {
    /// The caller's number for the column.
    pub column: usize,
    pub rows: &'a [u64],
    /// Where the field lies within a row.
    pub offset: usize,
    pub width: usize,
    pub out: &'a mut Array,
}

impl Target<'_> {
    fn fill(&mut self, index: usize, chunk: &Chunk, row: usize) {
        if self.out.dtype().size().is_none() {
            self.out.set_row(index, chunk.item(row));
        } else {
            let out = &mut self.out.bytes_mut()[index * self.width..][..self.width];
            chunk.copy_row(row, self.offset, out);
        }
    }
}

struct Miss {
    place: Place,
    targets: std::ops::Range<usize>,
    index: usize,
}

impl Column {
    /// Fills the targets. Neighbours that share their `rows` are served in one pass.
    pub fn gather(&self, targets: &mut [Target<'_>]) -> Result<()> {
        let (mut misses, mut noted) = (Vec::new(), Ok(()));
        let slots = self.shelf.read();
        let mut first = 0;
        for group in targets.chunk_by_mut(|a, b| std::ptr::eq(a.rows, b.rows)) {
            let members = first..first + group.len();
            first = members.end;
            let miss = |index, place| {
                if noted.is_ok() {
                    noted =
                        memory::push(&mut misses, Miss { place, targets: members.clone(), index });
                }
            };
            match self.width {
                Some(width @ ..WIDE_ROW_BYTES) if has_long_runs(group[0].rows) => {
                    self.gather_runs(&slots, width, group, miss)
                }
                Some(width @ ..WIDE_ROW_BYTES) => self.gather_narrow(&slots, width, group, miss),
                _ => self.gather_wide(&slots, group, miss),
            }
        }
        drop(slots);
        noted?;
        if misses.is_empty() { Ok(()) } else { self.serve_misses(misses, targets) }
    }

    #[inline(always)]
    fn find<'a>(&'a self, slots: &'a Slots, row: u64) -> Result<(&'a Chunk, usize), Place> {
        if row >= self.tail_row {
            return Ok((&self.tail, (row - self.tail_row) as usize));
        }
        let place = self.directory.locate(row);
        slots.get(place.chunk).map(|chunk| (chunk, place.row)).ok_or(place)
    }

    fn gather_wide(&self, slots: &Slots, group: &mut [Target], mut miss: impl FnMut(usize, Place)) {
        for (index, &row) in group[0].rows.iter().enumerate().filter(|(_, row)| **row != NO_ROW) {
            match self.find(slots, row) {
                Ok((chunk, row)) => group.iter_mut().for_each(|t| t.fill(index, chunk, row)),
                Err(place) => miss(index, place),
            }
        }
    }

    fn gather_narrow(
        &self,
        slots: &Slots,
        width: usize,
        group: &mut [Target],
        mut miss: impl FnMut(usize, Place),
    ) {
        let start = group.iter().map(|target| target.offset).min().unwrap_or(0);
        let end = group.iter().map(|target| target.offset + target.width).max().unwrap_or(0);
        let mut sources: [&[u8]; BLOCK_ROWS] = [&[]; BLOCK_ROWS];
        for (first, rows) in (0..).step_by(BLOCK_ROWS).zip(group[0].rows.chunks(BLOCK_ROWS)) {
            for (index, (&row, source)) in rows.iter().zip(&mut sources).enumerate() {
                *source = &[];
                if row == NO_ROW {
                    continue;
                }
                match self.find(slots, row) {
                    Ok((chunk, row)) => *source = &chunk.bytes()[row * width..][start..end],
                    Err(place) => miss(first + index, place),
                }
                source.iter().step_by(64).chain(source.last()).for_each(prefetch);
            }
            for target in group.iter_mut() {
                let out = &mut target.out.bytes_mut()[first * target.width..];
                copy_cells(
                    sources[..rows.len()].iter().copied(),
                    target.offset - start,
                    target.width,
                    out,
                );
            }
        }
    }

    /// Looks up each run of consecutive rows once, and prefetches the next while it copies.
    fn gather_runs(
        &self,
        slots: &Slots,
        width: usize,
        group: &mut [Target],
        mut miss: impl FnMut(usize, Place),
    ) {
        let (rows, mut index) = (group[0].rows, 0);
        let mut copy = |(first, bytes): (usize, &[u8])| {
            for target in group.iter_mut() {
                let out = &mut target.out.bytes_mut()[first * target.width..];
                copy_cells(bytes.chunks_exact(width), target.offset, target.width, out);
            }
        };
        let mut waiting: (usize, &[u8]) = (0, &[]);
        while let Some(&row) = rows.get(index) {
            let mut count = 1;
            match (row != NO_ROW).then(|| self.find(slots, row)) {
                Some(Ok((chunk, first))) => {
                    let bytes = &chunk.bytes()[first * width..];
                    let run =
                        rows[index..].iter().zip(row..).take((bytes.len() / width).min(BLOCK_ROWS));
                    count = run.take_while(|(row, expected)| *row == expected).count();
                    bytes[..count * width].iter().step_by(64).for_each(prefetch);
                    copy(std::mem::replace(&mut waiting, (index, &bytes[..count * width])));
                }
                Some(Err(place)) => miss(index, place),
                None => {}
            }
            index += count;
        }
        copy(waiting);
    }

    pub(super) fn entry(&self, number: u64) -> Result<Entry> {
        let entry = self.directory.entries_from(number).next();
        entry.ok_or_else(|| error!(Corrupt, "chunk {number} is not in its column's directory"))
    }

    #[cold]
    fn serve_misses(&self, mut misses: Vec<Miss>, targets: &mut [Target<'_>]) -> Result<()> {
        misses.sort_unstable_by_key(|miss| miss.place);
        let by_chunk: Vec<_> = misses.chunk_by(|a, b| a.place.chunk == b.place.chunk).collect();
        let chunk_bytes = self.width.map_or(super::ITEM_CHUNK_BYTES, |w| w * self.full_rows());
        let workers = &self.storage.workers;
        let snapshot = self.storage.store.snapshot()?;
        let fetch = |misses: &&[Miss]| {
            let entry = self.entry(misses[0].place.chunk)?;
            let (first, last) = (entry.first_row, entry.first_row + entry.rows as u64 - 1);
            let chunk =
                load(&snapshot, &entry, self.width).at(|| format!("rows {first} to {last}"));
            Ok((entry.number, chunk?))
        };
        for wave in by_chunk.chunks((MISS_WAVE_BYTES / chunk_bytes).max(workers.count())) {
            let chunks: Vec<(u64, Chunk)> = match wave {
                [only] => vec![fetch(only)?],
                _ => workers.run(|| wave.par_iter().map(fetch).collect::<Result<_>>())?,
            };
            for (misses, (_, chunk)) in wave.iter().zip(&chunks) {
                for miss in *misses {
                    let group = &mut targets[miss.targets.clone()];
                    group.iter_mut().for_each(|t| t.fill(miss.index, chunk, miss.place.row));
                }
            }
            self.shelf.settle(chunks.into_iter().map(|(number, c)| (number, Some(Arc::new(c)))));
        }
        if by_chunk.len() >= MISSES_TO_START_FILLING {
            self.fill_in_background(chunk_bytes);
        }
        Ok(())
    }

    /// Loads the other chunks for as long as they fit without evicting any.
    fn fill_in_background(&self, chunk_bytes: usize) {
        let has_room = self.storage.cache.has_room_for(MISS_WAVE_BYTES + chunk_bytes);
        if !has_room || self.shelf.is_filling.swap(true, Relaxed) {
            return;
        }
        let (storage, weak_shelf) = (self.storage.clone(), Arc::downgrade(&self.shelf));
        let (directory, width) = (self.directory.clone(), self.width);
        let fill = move || {
            for entry in directory.entries_from(0) {
                let Some(shelf) = weak_shelf.upgrade() else { return };
                if !storage.cache.has_room_for(chunk_bytes) {
                    break;
                }
                if shelf.read().contains(entry.number) {
                    continue;
                }
                let Ok(snapshot) = storage.store.snapshot() else { break };
                // The chunk may have been evicted since. If it is damaged, whoever needs it is told.
                if let Ok(chunk) = load(&snapshot, &entry, width) {
                    shelf.settle([(entry.number, Some(Arc::new(chunk)))]);
                }
            }
            if let Some(shelf) = weak_shelf.upgrade() {
                shelf.is_filling.store(false, Relaxed);
            }
        };
        // Without the thread the cache still fills, on demand.
        let _ = std::thread::Builder::new().name("replaydb-fill".into()).spawn(fill);
    }
}

/// A guess from a few places, which changes only the speed.
fn has_long_runs(rows: &[u64]) -> bool {
    let probes = rows.chunks_exact(rows.len().div_ceil(8).max(32) | 1);
    let is_in_a_run = |rows: &&[u64]| rows[0].checked_add(24) == Some(rows[24]);
    probes.filter(is_in_a_run).count() >= 3
}

/// Copies `width` bytes at `offset` of each source to consecutive cells of `out`.
#[inline]
fn copy_cells<'a>(
    sources: impl Iterator<Item = &'a [u8]>,
    offset: usize,
    width: usize,
    out: &mut [u8],
) {
    match width {
        0 => {}
        1 => copy_cells_by::<1>(sources, offset, width, out),
        2..4 => copy_cells_by::<2>(sources, offset, width, out),
        4..8 => copy_cells_by::<4>(sources, offset, width, out),
        8..16 => copy_cells_by::<8>(sources, offset, width, out),
        16..32 => copy_cells_by::<16>(sources, offset, width, out),
        32..64 => copy_cells_by::<32>(sources, offset, width, out),
        64..128 => copy_cells_by::<64>(sources, offset, width, out),
        128..256 => copy_cells_by::<128>(sources, offset, width, out),
        _ => copy_cells_by::<256>(sources, offset, width, out),
    }
}

/// Two overlapping moves of a constant size cover any width from `N` to `2 * N`, and cost less
/// than a call to `memcpy`.
fn copy_cells_by<'a, const N: usize>(
    sources: impl Iterator<Item = &'a [u8]>,
    offset: usize,
    width: usize,
    out: &mut [u8],
) {
    for (source, cell) in sources.zip(out.chunks_exact_mut(width)) {
        if let Some(source) = source.get(offset..offset + width) {
            cell[..N].copy_from_slice(&source[..N]);
            cell[width - N..].copy_from_slice(&source[width - N..]);
        }
    }
}
