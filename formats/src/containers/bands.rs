//! Reads a chunked array a band at a time: the rows of a chunk, in all columns.
//!
//! h5py's chunks are often tall and a single column wide, so any part of such a band costs as much
//! to read as all of it.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use engine::model::{Array, Result, memory};
use rayon::prelude::*;

use super::RowReader;

/// About how much one parallel task decodes.
pub(super) const TASK_BYTES: usize = 256 << 10;

pub(super) trait Chunked: Send + Sync {
    /// Fills `out` with whole rows.
    fn read(&self, start: u64, out: &mut [u8]) -> Result<()>;
}

pub(super) struct BandReader<A> {
    array: A,
    rows: u64,
    row_bytes: usize,
    band: u64,
    /// The band in which the last read ended; in words, to align its elements.
    ahead: Vec<u64>,
    ahead_rows: Range<u64>,
}

impl<A: Chunked> BandReader<A> {
    pub fn new(array: A, rows: u64, row_bytes: usize, chunk_rows: u64) -> Self {
        let band = chunk_rows.min(rows).max(1);
        Self { array, rows, row_bytes, band, ahead: Vec::new(), ahead_rows: 0..0 }
    }

    fn decode(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let task_rows = self.band * (TASK_BYTES / self.buffer_bytes()).max(1) as u64;
        let tasks = out.par_chunks_mut((task_rows as usize).saturating_mul(self.row_bytes));
        let read = |(task, out)| self.array.read(start + task as u64 * task_rows, out);
        tasks.enumerate().try_for_each(read)
    }

    /// Fills as much of `out` as has been decoded already, and returns the rest.
    fn copy_ahead<'a>(&self, start: &mut u64, out: &'a mut [u8]) -> &'a mut [u8] {
        if !self.ahead_rows.contains(start) {
            return out;
        }
        let offset = |row: u64| (row - self.ahead_rows.start) as usize * self.row_bytes;
        let ready = &bytemuck::cast_slice(&self.ahead)[offset(*start)..offset(self.ahead_rows.end)];
        let (now, later) = out.split_at_mut(out.len().min(ready.len()));
        now.copy_from_slice(&ready[..now.len()]);
        *start += (now.len() / self.row_bytes) as u64;
        later
    }
}

impl<A: Chunked> RowReader for BandReader<A> {
    fn buffer_bytes(&self) -> usize {
        (self.band as usize).saturating_mul(self.row_bytes)
    }

    /// If a whole band does not fit, its chunks are inflated more than once.
    fn limit_buffer(&mut self, bytes: usize) {
        self.band = self.band.min((bytes / self.row_bytes.max(1)).max(1) as u64);
    }

    fn read(&mut self, mut start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let end = start + rows.len() as u64;
        let out = self.copy_ahead(&mut start, out.rows_mut(rows));
        if out.is_empty() {
            return Ok(());
        }
        let Self { band, row_bytes, rows, .. } = *self;
        let mut last_band = if end == rows { end } else { start.max(end / band * band) };
        self.ahead_rows = last_band..end.next_multiple_of(band).min(rows);
        let ahead_bytes = (self.ahead_rows.end - last_band) as usize * row_bytes;
        if size_of_val(&self.ahead[..]) < ahead_bytes {
            self.ahead = Vec::new();
            self.ahead = memory::zeroed(ahead_bytes.div_ceil(8))?;
        }
        let (whole_bands, rest) = out.split_at_mut((last_band - start) as usize * row_bytes);
        let mut words = std::mem::take(&mut self.ahead);
        let ahead = &mut cast_slice_mut(&mut words)[..ahead_bytes];
        let (a, b) =
            rayon::join(|| self.decode(start, whole_bands), || self.decode(last_band, ahead));
        self.ahead = words;
        a.and(b)?;
        self.copy_ahead(&mut last_band, rest);
        Ok(())
    }
}
