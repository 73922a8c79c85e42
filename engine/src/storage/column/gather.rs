//! Copying chosen rows into a batch's arrays, from the cache where possible.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::{SmallVec, smallvec};

use super::Column;
use super::cells::CellCopier;
use super::directory::Place;
use super::fetch::{Fetch, Miss, Misses};
use crate::model::{Array, Result};
use crate::storage::cache::Slots;
use crate::storage::chunk::{Chunk, WIDE_ROW_BYTES};
use crate::system::cpu::prefetch_bytes;

/// Leaves the output row as it is.
pub(crate) const NO_ROW: u64 = u64::MAX;
/// Scattered rows are prefetched so many at a time, and copied two such strides later.
const STRIDE: usize = 8;
/// Consecutive rows prefetched before any is copied; few enough to stay in the first-level cache.
const LONGEST_RUN: usize = 128;
/// Short runs are prefetched so many ahead, or until they have so many bytes.
const RUNS_AHEAD: usize = 16;
const BYTES_AHEAD: usize = 4096;
/// Wide rows are looked up so many at a time, and prefetched so many ahead.
const WIDE_STRIDE: usize = 64;
const WIDE_ROWS_AHEAD: usize = 4;

/// One field's array, and the rows that go into it.
pub(crate) struct Target<'a> {
    /// The caller's number for the column.
    pub column: usize,
    /// The place of `out` among the arrays that [`Fetch::finish`] will get.
    pub array: usize,
    pub rows: &'a [u64],
    /// Where the field lies within a row.
    pub offset: usize,
    pub width: usize,
    pub out: &'a mut Array,
}

impl Target<'_> {
    fn fill(&mut self, index: usize, chunk: &Chunk, row: usize) {
        if self.out.has_items() {
            chunk.copy_item(row, (self.out, index));
        } else {
            chunk.copy_row(row, self.offset, self.cell(index));
        }
    }

    #[inline]
    fn cell(&mut self, index: usize) -> &mut [u8] {
        &mut self.out.bytes_mut()[index * self.width..][..self.width]
    }
}

/// Neighbouring targets in a narrow column that share their rows.
struct Group<'a> {
    /// Their positions among all the targets.
    targets: Range<usize>,
    rows: &'a [u64],
    /// The bytes of a row that they need.
    span: Range<usize>,
    cells: SmallVec<[CellCopier<'a>; 4]>,
}

impl<'a> Group<'a> {
    fn new(targets: Range<usize>, members: &'a mut [Target<'_>]) -> Self {
        let start = members.iter().map(|target| target.offset).min().unwrap_or(0);
        let end = members.iter().map(|target| target.offset + target.width).max().unwrap_or(0);
        let rows = members[0].rows;
        let cells = |target: &'a mut Target| CellCopier {
            offset: target.offset - start,
            width: target.width,
            out: target.out.bytes_mut(),
        };
        Self { targets, rows, span: start..end, cells: members.iter_mut().map(cells).collect() }
    }
}

impl Column {
    /// One field of `rows`, at once.
    pub fn read(
        &self,
        rows: &[u64],
        (offset, width): (usize, usize),
        out: &mut Array,
    ) -> Result<()> {
        let mut fetch = Fetch::default();
        self.gather(&mut [Target { column: 0, array: 0, rows, offset, width, out }], &mut fetch)?;
        fetch.finish(std::slice::from_mut(out))
    }

    /// Copies the rows that are in memory, and leaves the others to `fetch`.
    pub fn gather(&self, targets: &mut [Target<'_>], fetch: &mut Fetch) -> Result<()> {
        let (mut misses, slots) = (Misses::default(), self.shelf.read());
        match self.width {
            Some(width @ ..WIDE_ROW_BYTES) => {
                self.gather_narrow(&slots, width, targets, &mut misses)
            }
            _ => self.gather_wide(&slots, targets, &mut misses),
        }
        drop(slots);
        let values = targets.iter().map(|target| target.rows.len() as u64).sum();
        self.storage.cache.lookups.fetch_add(values, Relaxed);
        fetch.add(self, misses, targets)
    }

    #[inline(always)]
    fn find<'a>(&'a self, slots: &'a Slots, row: u64) -> Result<(&'a Chunk, usize), Place> {
        if row >= self.tail_row {
            return Ok((&self.tail, (row - self.tail_row) as usize));
        }
        let place = self.directory.locate(row);
        slots.get(place.chunk).map(|chunk| (chunk, place.row)).ok_or(place)
    }

    /// The plain rows from `row` to the end of its chunk.
    #[inline(always)]
    fn find_bytes<'a>(
        &'a self,
        slots: &'a Slots,
        row: u64,
        width: usize,
    ) -> Result<&'a [u8], Place> {
        if row >= self.tail_row {
            return Ok(&self.tail.bytes()[(row - self.tail_row) as usize * width..]);
        }
        let place = self.directory.locate(row);
        let bytes = slots.bytes(place.chunk).get(place.row * width..);
        bytes.filter(|bytes| !bytes.is_empty()).ok_or(place)
    }

    /// The targets go side by side. A stack and its next one share most frames, which are then
    /// rebuilt once. Plain rows are not copied between them, which is slower than from the chunk
    /// when the two addresses nearly agree in their low 12 bits.
    fn gather_wide(&self, slots: &Slots, targets: &mut [Target], misses: &mut Misses) {
        let longest = targets.iter().map(|target| target.rows.len()).max().unwrap_or(0);
        // The row that was rebuilt last, with its target and its cell.
        let mut last = (NO_ROW, 0, 0);
        for index in 0..longest {
            let coming = targets[0].rows.get(index..).unwrap_or_default();
            if index % WIDE_STRIDE == 0 {
                self.prefetch_starts(slots, coming);
            }
            if let Some(&row) = coming.get(WIDE_ROWS_AHEAD).filter(|&&row| row != NO_ROW)
                && let Ok((chunk, within)) = self.find(slots, row)
            {
                chunk.prefetch_row(within);
            }
            for position in 0..targets.len() {
                let row = targets[position].rows.get(index).copied().unwrap_or(NO_ROW);
                if row == NO_ROW {
                    continue;
                }
                if row == last.0
                    && let Ok([from, to]) = targets.get_disjoint_mut([last.1, position])
                    && (from.offset, from.width) == (to.offset, to.width)
                {
                    to.cell(index).copy_from_slice(from.cell(last.2));
                    continue;
                }
                match self.find(slots, row) {
                    Ok((chunk, within)) => {
                        targets[position].fill(index, chunk, within);
                        if chunk.is_frames() {
                            last = (row, position, index);
                        }
                    }
                    Err(place) => {
                        misses.note(miss(slots, (row, place), index, &(position..position + 1)))
                    }
                }
            }
        }
    }

    /// Finding a frame takes several cache misses in a row, which overlap only in a short loop.
    fn prefetch_starts(&self, slots: &Slots, rows: &[u64]) {
        let mut previous = NO_ROW;
        for &row in rows.iter().take(WIDE_STRIDE + WIDE_ROWS_AHEAD).filter(|&&row| row != NO_ROW) {
            if std::mem::replace(&mut previous, row).wrapping_add(1) != row
                && let Ok((chunk, within)) = self.find(slots, row)
            {
                chunk.prefetch_start(within);
            }
        }
    }

    /// Neighbours that share their `rows` are served in one pass.
    fn gather_narrow(
        &self,
        slots: &Slots,
        width: usize,
        targets: &mut [Target],
        misses: &mut Misses,
    ) {
        let (mut scattered, mut first) = (SmallVec::<[Group; 2]>::new(), 0);
        for members in targets.chunk_by_mut(|a, b| std::ptr::eq(a.rows, b.rows)) {
            let group = Group::new(first..first + members.len(), members);
            first = group.targets.end;
            match has_long_runs(group.rows) {
                true => self.gather_runs(slots, width, group, misses),
                false => scattered.push(group),
            }
        }
        self.gather_scattered(slots, width, &mut scattered, misses);
    }

    /// Copies some rows while the next are on their way from memory. Prefetching all of them
    /// first is slower, since the processor then waits with nothing to do. The groups go side by
    /// side, because a next value usually lies right after its step.
    fn gather_scattered(
        &self,
        slots: &Slots,
        width: usize,
        groups: &mut [Group],
        misses: &mut Misses,
    ) {
        let mut waiting: SmallVec<[[[&[u8]; STRIDE]; 2]; 2]> =
            smallvec![[[&[][..]; STRIDE]; 2]; groups.len()];
        let longest = groups.iter().map(|group| group.rows.len()).max().unwrap_or(0);
        for first in (0..longest + 2 * STRIDE).step_by(STRIDE) {
            for (group, waiting) in groups.iter_mut().zip(&mut waiting) {
                let sources = &mut waiting[first / STRIDE % 2];
                if let Some(arrived) = first.checked_sub(2 * STRIDE) {
                    group.cells.iter_mut().for_each(|c| c.copy(arrived, sources.iter().copied()));
                }
                let (rows, span) = (group.rows.get(first..).unwrap_or_default(), &group.span);
                for ((source, &row), index) in sources.iter_mut().zip(rows).zip(first..) {
                    *source = match (row != NO_ROW).then(|| self.find_bytes(slots, row, width)) {
                        Some(Ok(bytes)) => &bytes[span.clone()],
                        Some(Err(place)) => {
                            misses.note(miss(slots, (row, place), index, &group.targets));
                            &[]
                        }
                        None => &[],
                    };
                    prefetch_bytes(source);
                }
            }
        }
    }

    /// Looks up each run of consecutive rows once, and prefetches the next ones while it copies.
    fn gather_runs(&self, slots: &Slots, width: usize, group: Group, misses: &mut Misses) {
        let (Group { targets, rows, span, mut cells }, mut index) = (group, 0);
        let mut copy = |(first, bytes): (usize, &[u8])| {
            let sources = bytes.chunks_exact(width).map(|row| &row[span.start..]);
            cells.iter_mut().for_each(|cells| cells.copy(first, sources.clone()));
        };
        let mut waiting: [(usize, &[u8]); RUNS_AHEAD] = [(0, &[]); _];
        let (mut copied, mut found, mut bytes_ahead) = (0, 0, 0);
        while let Some(&row) = rows.get(index) {
            let mut count = 1;
            match (row != NO_ROW).then(|| self.find_bytes(slots, row, width)) {
                Some(Ok(bytes)) => {
                    count = run_len(&rows[index..], (bytes.len() / width).min(LONGEST_RUN));
                    let run = &bytes[..count * width];
                    prefetch_bytes(run);
                    bytes_ahead += run.len();
                    while copied < found
                        && (bytes_ahead > BYTES_AHEAD || found - copied == RUNS_AHEAD)
                    {
                        copy(waiting[copied % RUNS_AHEAD]);
                        bytes_ahead -= waiting[copied % RUNS_AHEAD].1.len();
                        copied += 1;
                    }
                    waiting[found % RUNS_AHEAD] = (index, run);
                    found += 1;
                }
                Some(Err(place)) => {
                    let most =
                        self.directory.entry(place.chunk).map_or(1, |entry| entry.rows - place.row);
                    count = run_len(&rows[index..], most);
                    misses.note(Miss {
                        count: count as u32,
                        ..miss(slots, (row, place), index, &targets)
                    });
                }
                None => {}
            }
            index += count;
        }
        (copied..found).for_each(|run| copy(waiting[run % RUNS_AHEAD]));
    }
}

#[inline(always)]
fn miss(slots: &Slots, (row, place): (u64, Place), index: usize, targets: &Range<usize>) -> Miss {
    let (location, outputs) =
        (slots.location(place.chunk), targets.start as u16..targets.end as u16);
    Miss { row, count: 1, location, index, outputs }
}

/// How many of the first `rows` are consecutive, up to `most`.
#[inline(always)]
fn run_len(rows: &[u64], most: usize) -> usize {
    rows.iter().zip(rows[0]..).take(most).take_while(|(row, expected)| *row == expected).count()
}

/// A guess from a few places, which changes only the speed.
fn has_long_runs(rows: &[u64]) -> bool {
    let probes = rows.chunks_exact(rows.len().div_ceil(8).max(32) | 1);
    let is_in_a_run = |rows: &&[u64]| rows[0].checked_add(24) == Some(rows[24]);
    probes.filter(is_in_a_run).count() >= 3
}
