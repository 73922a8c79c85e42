//! Arrays with two leading axes, seen with one: each episode or environment is a line of steps,
//! and the lines follow each other.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;

use engine::model::{Array, Context, Result};

use super::{ArrayEntry, ArrayFile, ArrayReader, Container, RowReader};
use crate::values::zeroed;

/// About how much of the stored array is read at once.
const BAND_BYTES: u64 = 8 << 20;

pub(crate) struct Lines {
    pub file: ArrayFile,
    pub count: u64,
    /// In each line. An array may have one more, for final values.
    pub steps: u64,
    pub is_time_first: bool,
}

impl Container for Lines {
    fn names(&self) -> &[String] {
        self.file.names()
    }

    fn open(&self, name: &str) -> Result<ArrayEntry> {
        Ok(self.file.open(name)?.and_then(|stored| self.merged(stored)))
    }
}

impl Lines {
    fn merged(&self, stored: ArrayReader) -> ArrayEntry {
        let Self { count, steps, is_time_first, .. } = *self;
        let (time, shape) = (usize::from(!is_time_first), &stored.shape);
        let fits = shape.len() >= 2
            && shape[1 - time] == count
            && (steps..=steps + 1).contains(&shape[time])
            && !stored.reader.is_ragged();
        let Some(size) = stored.dtype.size().filter(|_| fits) else {
            let leading = if is_time_first { [steps, count] } else { [count, steps] };
            return Err(format!("of the shape {shape:?}, not numbers that start with {leading:?}"));
        };
        let step_bytes = shape[2..].iter().fold(size as u64, |n, &side| n.saturating_mul(side));
        let (length, row_bytes) = (shape[time], step_bytes.saturating_mul(shape[1]));
        let shape = [&[count.saturating_mul(length)], &shape[2..]].concat();
        stored.check_chunks().map_err(|cause| format!("unreadable: {cause}"))?;
        let (name, dtype) = (stored.name.clone(), stored.dtype);
        let chunk_bytes = stored.chunk_bytes.max(row_bytes);
        let bands = Bands { stored, row_bytes, step_bytes };
        let reader: Box<dyn RowReader> = match is_time_first {
            true => Box::new(Transposed { bands, copy: None }),
            false => Box::new(Flattened { bands, held: None }),
        };
        Ok(ArrayReader { name, dtype, shape, reader, string_bytes: 0, chunk_bytes })
    }
}

struct Bands {
    stored: ArrayReader,
    row_bytes: u64,
    step_bytes: u64,
}

impl Bands {
    /// One or more of the stored rows, from `start` on.
    fn read(&mut self, start: u64) -> Result<Array> {
        let rows = (BAND_BYTES / self.row_bytes.max(1)).max(1).min(self.stored.shape[0] - start);
        let mut band = zeroed(&self.stored.field(""), rows as usize)?;
        self.stored.reader.read(start, &mut band, 0..rows as usize).map(|()| band)
    }
}

/// For lines that are stored one after another.
struct Flattened {
    bands: Bands,
    /// The last band, and the place of its first byte in the array.
    held: Option<(u64, Array)>,
}

impl RowReader for Flattened {
    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let (mut place, mut out) = (start * self.bands.step_bytes, out.rows_mut(rows));
        while !out.is_empty() {
            let has_place = |(first, band): &(u64, Array)| {
                (*first..first + band.as_bytes().len() as u64).contains(&place)
            };
            let (first, band) = match self.held.take().filter(has_place) {
                Some(held) => held,
                None => {
                    let line = place / self.bands.row_bytes;
                    (line * self.bands.row_bytes, self.bands.read(line)?)
                }
            };
            place += out.write(&band.as_bytes()[(place - first) as usize..])? as u64;
            self.held = Some((first, band));
        }
        Ok(())
    }

    fn buffer_bytes(&self) -> usize {
        self.bands.stored.reader.buffer_bytes()
    }

    fn limit_buffer(&mut self, bytes: usize) {
        self.bands.stored.reader.limit_buffer(bytes);
    }
}

/// With time first, every line has a step in every stored row, so the array is copied once.
struct Transposed {
    bands: Bands,
    copy: Option<File>,
}

impl Transposed {
    fn write_copy(&mut self) -> Result<File> {
        let advice = || format!("copying it into {}", std::env::temp_dir().display());
        let (mut copy, mut start) = (tempfile::tempfile().at(advice)?, 0);
        let Bands { row_bytes, step_bytes, .. } = self.bands;
        let (length, count) = (self.bands.stored.shape[0], self.bands.stored.shape[1]);
        let mut piece = Vec::new();
        while start < length {
            let band = self.bands.read(start)?;
            for line in 0..count {
                let step = (line * step_bytes) as usize..((line + 1) * step_bytes) as usize;
                piece.clear();
                for row in band.as_bytes().chunks_exact(row_bytes as usize) {
                    piece.extend_from_slice(&row[step.clone()]);
                }
                copy.seek(SeekFrom::Start((line * length + start) * step_bytes))?;
                copy.write_all(&piece).at(advice)?;
            }
            start += band.shape()[0] as u64;
        }
        Ok(copy)
    }
}

impl RowReader for Transposed {
    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        if self.bands.row_bytes == 0 {
            return Ok(());
        }
        let copy = self.copy.take().map_or_else(|| self.write_copy(), Ok)?;
        let copy = self.copy.insert(copy);
        copy.seek(SeekFrom::Start(start * self.bands.step_bytes))?;
        Ok(copy.read_exact(out.rows_mut(rows))?)
    }
}
