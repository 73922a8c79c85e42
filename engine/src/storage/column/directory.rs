//! From a row number to its sealed chunk.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::model::{Result, bail, error};
use crate::storage::chunk::Chunk;
use crate::storage::store::records::{ColumnRecord, Run};
use crate::storage::store::{BlobKey, Extent};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Place {
    pub chunk: u64,
    pub row: usize,
}

/// A sealed chunk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub number: u64,
    pub key: BlobKey,
    pub first_row: u64,
    pub rows: usize,
}

/// Consecutive runs whose chunks have one length, whatever their keys.
#[derive(Clone, Copy, Debug)]
struct EvenChunks {
    first_row: u64,
    first_chunk: u64,
    rows_per_chunk: u64,
    /// `2^63 / rows_per_chunk + 1`, which divides 40-bit row numbers exactly by multiplying.
    reciprocal: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Directory {
    /// Shared with any read that goes on outside the table's lock.
    runs: Arc<Vec<Run>>,
    evens: SmallVec<[EvenChunks; 1]>,
}

/// Refuses a record whose runs do not follow one another up to its tail.
pub(crate) fn check_record(record: &ColumnRecord, width: Option<usize>) -> Result<()> {
    let tail = (record.tail_row, record.tail_chunk);
    let start = record.runs.first().map_or(tail, |run| (run.first_row, run.first_chunk));
    let end = record.runs.iter().try_fold(start, |(row, chunk), run| {
        let rows = run.blobs.len().checked_mul(run.rows_per_chunk.into())?;
        let follows = (run.first_row, run.first_chunk) == (row, chunk) && rows > 0;
        let end = (row.checked_add(rows)?, chunk.checked_add(run.blobs.len())?);
        (follows && Chunk::can_hold(width, run.rows_per_chunk)).then_some(end)
    });
    let is_in_range = record.tail_chunk <= record.tail_row && record.tail_row < 1 << 62;
    if end != Some(tail) || !is_in_range || !Chunk::can_hold(width, record.rows_per_chunk) {
        bail!(Corrupt, "the record of a column is malformed");
    }
    Ok(())
}

impl Directory {
    pub fn new(runs: &[Run]) -> Self {
        let mut directory = Self::default();
        runs.iter().for_each(|run| directory.push(*run));
        directory
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// Adds chunks that start where the last run ends.
    pub fn push(&mut self, run: Run) {
        let rows_per_chunk = u64::from(run.rows_per_chunk.max(1));
        let runs = Arc::make_mut(&mut self.runs);
        match runs.last_mut().filter(|last| last.rows_per_chunk == run.rows_per_chunk) {
            Some(Run { blobs: Extent { series, end, .. }, .. })
                if (*series, *end) == (run.blobs.series, run.blobs.start) =>
            {
                *end = run.blobs.end;
                return;
            }
            Some(_) => {}
            None => self.evens.push(EvenChunks {
                first_row: run.first_row,
                first_chunk: run.first_chunk,
                rows_per_chunk,
                reciprocal: (1 << 63) / rows_per_chunk + 1,
            }),
        }
        runs.push(run);
    }

    /// `row` must be in a sealed chunk.
    #[inline]
    pub fn locate(&self, row: u64) -> Place {
        let even = match self.evens.as_slice() {
            [only] => only,
            all => &all[all.partition_point(|even| even.first_row <= row) - 1],
        };
        let offset = row - even.first_row;
        let chunks = ((u128::from(offset) * u128::from(even.reciprocal)) >> 63) as u64;
        let row = (offset - chunks * even.rows_per_chunk) as usize;
        Place { chunk: even.first_chunk + chunks, row }
    }

    #[inline]
    pub fn entry(&self, number: u64) -> Option<Entry> {
        let run = self
            .runs
            .get(self.runs.partition_point(|run| run.first_chunk + run.blobs.len() <= number))?;
        let index = number.checked_sub(run.first_chunk)?;
        Some(Entry {
            number,
            key: BlobKey { series: run.blobs.series, index: run.blobs.start + index },
            first_row: run.first_row + index * u64::from(run.rows_per_chunk),
            rows: run.rows_per_chunk as usize,
        })
    }

    /// As [`Self::entry`], for a chunk that must be there.
    #[inline]
    pub fn listed(&self, number: u64) -> Result<Entry> {
        let entry = self.entry(number);
        entry.ok_or_else(|| error!(Corrupt, "chunk {number} is not in its column's directory"))
    }

    /// The chunks from number `first` on.
    pub fn entries_from(&self, first: u64) -> impl Iterator<Item = Entry> + '_ {
        let first = first.max(self.runs.first().map_or(0, |run| run.first_chunk));
        (first..).map_while(|number| self.entry(number))
    }

    pub fn chunks(&self) -> u64 {
        let ends = self.runs.first().zip(self.runs.last());
        ends.map_or(0, |(first, last)| last.first_chunk + last.blobs.len() - first.first_chunk)
    }

    /// Forgets the chunks that end at or before `row`, and says whether there were any.
    #[inline]
    pub fn drop_before(&mut self, row: u64) -> bool {
        let mut dropped = false;
        while self
            .runs
            .first()
            .is_some_and(|run| row >= run.first_row + u64::from(run.rows_per_chunk))
        {
            let run = &mut Arc::make_mut(&mut self.runs)[0];
            dropped = true;
            run.first_row += u64::from(run.rows_per_chunk);
            run.first_chunk += 1;
            run.blobs.start += 1;
            if run.blobs.len() == 0 {
                *self = Self::new(&self.runs[1..]);
            }
        }
        dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplying_finds_the_same_chunk_as_dividing() {
        for rows_per_chunk in [1u32, 2, 3, 7, 128, 681, 16_383, 65_456] {
            let blobs = Extent { series: 1, start: 0, end: 1 << 40 };
            let run = Run { first_row: 0, first_chunk: 0, rows_per_chunk, blobs };
            let (directory, rows) = (Directory::new(&[run]), u64::from(rows_per_chunk));
            for edge in [rows, 1000 * rows, (1 << 40) / rows * rows] {
                for row in [edge - 1, edge] {
                    let expected = Place { chunk: row / rows, row: (row % rows) as usize };
                    assert_eq!(directory.locate(row), expected);
                }
            }
        }
    }
}
