//! HDF5 as a container of flat arrays. Nothing else names the HDF5 library.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use bytemuck::cast_slice_mut;
use parking_lot::Mutex;
use rayon::prelude::*;
use rust_hdf5::{Complex64, DatatypeMessage, H5Dataset, H5File, Hdf5Error};

use super::d4rl::{Entry, FlatSource, RowReader};
use crate::data::{Array, DType, memory};
use crate::error::{Context, Error, Result, bail};
use crate::import::source::{self, Format, Source};
use crate::limits::{MAX_VALUE_BYTES, check_source_arrays};

const SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";
/// About how much one parallel task decodes.
const TASK_BYTES: usize = 256 << 10;

pub(super) struct D4rlHdf5;

impl Format for D4rlHdf5 {
    fn name(&self) -> &'static str {
        "d4rl"
    }

    fn recognises(&self, path: &Path, head: &[u8]) -> bool {
        // A user block of 512 bytes, or any larger power of two, may come first.
        let follows_a_user_block = |mut file: File| {
            let read = |power: u64| {
                let mut bytes = [0; 8];
                file.seek(SeekFrom::Start(1 << power))
                    .and_then(|_| file.read_exact(&mut bytes))
                    .ok()?;
                Some(bytes)
            };
            (9..63).map_while(read).any(|bytes| bytes == SIGNATURE)
        };
        head.starts_with(SIGNATURE) || File::open(path).is_ok_and(follows_a_user_block)
    }

    fn open(&self, path: &Path, buffer_bytes: usize) -> Result<Box<dyn Source>> {
        source::contain(
            "HDF5",
            || Ok(Box::new(FlatSource::new(entries(path, buffer_bytes)?)?) as _),
        )
    }
}

fn entries(path: &Path, buffer_bytes: usize) -> Result<Vec<Entry>> {
    let file = H5File::options().no_locking().open(path).map_err(unreadable)?;
    let names = file.dataset_names().map_err(unreadable)?;
    check_source_arrays(names.len())?;
    let open = |name: String| {
        let dataset = file.dataset(&name).map_err(unreadable).at(|| format!("{name:?}"))?;
        Ok((name, dataset.shape().map_err(unreadable)?, dataset))
    };
    let datasets = names.into_iter().map(open).collect::<Result<Vec<_>>>()?;

    // Observations and next observations are the two large arrays. If there are more, each gets less.
    let band_bytes = |(_, shape, dataset): &(String, Vec<u64>, H5Dataset)| {
        let rows = dataset.chunk_dims().and_then(|chunk| chunk.first().copied()).unwrap_or(0);
        rows.saturating_mul(bytes_of(dataset, shape.get(1..).unwrap_or_default())) as usize
    };
    let bands: Vec<usize> = datasets.iter().map(band_bytes).collect();
    let mut share = buffer_bytes / 2;
    while bands.iter().map(|&band| band.min(share) as u128).sum::<u128>()
        > 3 * buffer_bytes as u128 / 2
    {
        share /= 2;
    }
    let entry = |(name, shape, dataset): (String, Vec<u64>, _)| Entry {
        name,
        rows: reader(dataset, &shape, share),
        shape,
    };
    Ok(datasets.into_iter().map(entry).collect())
}

fn bytes_of(dataset: &H5Dataset, shape: &[u64]) -> u64 {
    shape.iter().copied().fold(dataset.element_size() as u64, u64::saturating_mul)
}

/// The library decodes a whole chunk to read any part of it.
fn chunk_bytes(dataset: &H5Dataset) -> u64 {
    dataset.chunk_dims().map_or(0, |chunk| bytes_of(dataset, &chunk))
}

fn unreadable(cause: Hdf5Error) -> Error {
    match &cause {
        Hdf5Error::Io(cause) => source::unreadable("HDF5", cause),
        other => source::unreadable("HDF5", other),
    }
}

fn dtype(datatype: &DatatypeMessage) -> Option<DType> {
    Some(match *datatype {
        DatatypeMessage::FixedPoint { size, signed, .. } => DType::integer(size.into(), signed)?,
        DatatypeMessage::FloatingPoint { size: 2, mantissa_size: 7, .. } => DType::BF16,
        DatatypeMessage::FloatingPoint { size, .. } => DType::float(size.into())?,
        DatatypeMessage::Enum { ref base, ref members } => match dtype(base)? {
            DType::I8 | DType::U8 if members.iter().map(|m| &*m.name).eq(["FALSE", "TRUE"]) => {
                DType::Bool
            }
            base => base,
        },
        DatatypeMessage::FixedString { .. } | DatatypeMessage::VarLenString { .. } => DType::Text,
        _ => return None,
    })
}

fn reader(
    dataset: H5Dataset,
    shape: &[u64],
    buffer_bytes: usize,
) -> Result<(DType, Box<dyn RowReader>), String> {
    let datatype = dataset.datatype().map_err(|cause| cause.to_string())?;
    let unsupported = || format!("of the type {datatype}, which cannot be stored");
    let dtype = dtype(&datatype).ok_or_else(unsupported)?;
    let Some(element_bytes) = dtype.size() else {
        let width = match datatype {
            DatatypeMessage::FixedString { size, .. } => size as usize,
            _ => 0,
        };
        return match shape.len() {
            0 | 1 if width > MAX_VALUE_BYTES => {
                Err(format!("of texts of {width} bytes, over the limit of {MAX_VALUE_BYTES}"))
            }
            0 | 1 => Ok((dtype, Box::new(TextReader { dataset, width }))),
            _ => Err("several texts a step, which cannot be stored".into()),
        };
    };
    let row_bytes = shape.iter().skip(1).fold(element_bytes as u64, |n, &s| n.saturating_mul(s));
    let row_bytes = row_bytes as usize;
    let chunk = dataset.chunk_dims().unwrap_or_default();
    // If a whole row of chunks does not fit the buffer, its chunks are inflated more than once.
    let band = chunk.first().map_or(1, |&rows| rows.min((buffer_bytes / row_bytes.max(1)) as u64));
    let tensor = Tensor {
        dataset,
        shape: shape.to_vec(),
        element_bytes,
        row_bytes,
        band: band.max(1),
        chunk_columns: chunk.get(1).copied().unwrap_or(u64::MAX).max(1),
    };
    Ok((dtype, Box::new(TensorReader { tensor, ahead: Vec::new(), ahead_rows: 0..0 })))
}

struct TextReader {
    dataset: H5Dataset,
    /// 0 for texts of any length.
    width: usize,
}

impl TextReader {
    /// Checks the lengths that texts claim. Any number of rows may point at one long text.
    fn check_lengths(&self, start: u64, rows: usize) -> Result<()> {
        // The library's only type of the size of such a pointer, whose first 32 bits are the length.
        if self.width > 0 || self.dataset.element_size() != size_of::<Complex64>() {
            return Ok(());
        }
        let pointers = self.dataset.read_slice::<Complex64>(&[start], &[rows as u64]);
        let pointers = pointers.map_err(unreadable)?;
        let lengths = pointers.iter().map(|pointer| pointer.re.to_bits() as u32 as usize);
        if let Some(length) = lengths.clone().find(|&length| length > MAX_VALUE_BYTES) {
            bail!(InvalidInput, "a text has {length} bytes; the limit is {MAX_VALUE_BYTES}");
        }
        // The library holds them as they are stored, as bytes and as text.
        memory::check(3 * lengths.sum::<usize>())
    }
}

impl RowReader for TextReader {
    fn read(&mut self, start: u64, out: &mut Array) -> Result<()> {
        let rows = out.shape()[0];
        let texts = source::contain("HDF5", || {
            self.check_lengths(start, rows)?;
            self.dataset.read_strings_slice(&[start], &[rows as u64]).map_err(unreadable)
        })?;
        (0..rows).zip(texts).for_each(|(row, text)| out.set_row(row, text.as_bytes()));
        Ok(())
    }

    fn string_bytes(&self) -> usize {
        self.width
    }

    fn chunk_bytes(&self) -> u64 {
        chunk_bytes(&self.dataset)
    }
}

struct Tensor {
    dataset: H5Dataset,
    shape: Vec<u64>,
    element_bytes: usize,
    row_bytes: usize,
    /// The rows of a chunk. h5py's chunks are often tall and a single column wide, so any part of
    /// such a band costs as much to read as all of it.
    band: u64,
    /// A chunk's extent along the second axis.
    chunk_columns: u64,
}

impl Tensor {
    /// Decodes whole rows, in parallel.
    fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let band_bytes = self.band as usize * self.row_bytes;
        let task_rows = self.band * (TASK_BYTES / band_bytes).max(1) as u64;
        let tasks = out.par_chunks_mut(task_rows as usize * self.row_bytes).enumerate();
        tasks.try_for_each(|(task, out)| self.read_band(start + task as u64 * task_rows, out))
    }

    fn read_band(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let rows = start..start + (out.len() / self.row_bytes) as u64;
        let columns = self.shape.get(1).copied().unwrap_or(1);
        if out.len() <= 8 * TASK_BYTES || self.chunk_columns >= columns {
            return self.read_box(rows, 0..columns, out);
        }
        let (column_bytes, out) = (self.row_bytes / columns as usize, Mutex::new(out));
        (0..columns.div_ceil(self.chunk_columns)).into_par_iter().try_for_each(|strip| {
            let first = strip * self.chunk_columns;
            let end = columns.min(first + self.chunk_columns);
            let within_row = first as usize * column_bytes..end as usize * column_bytes;
            let mut strip =
                Array::try_zeroed_rows(DType::U8, rows.clone().count(), &[within_row.len()])?;
            self.read_box(rows.clone(), first..end, strip.bytes_mut())?;
            let parts = strip.as_bytes().chunks_exact(within_row.len());
            for (row, part) in out.lock().chunks_exact_mut(self.row_bytes).zip(parts) {
                row[within_row.clone()].copy_from_slice(part);
            }
            Ok(())
        })
    }

    /// The library converts to this machine's byte order, whatever type of that size it is given.
    fn read_box(&self, rows: Range<u64>, columns: Range<u64>, out: &mut [u8]) -> Result<()> {
        let (mut starts, mut counts) = (vec![0; self.shape.len()], self.shape.clone());
        for (axis, range) in [rows, columns].into_iter().enumerate().take(self.shape.len()) {
            (starts[axis], counts[axis]) = (range.start, range.end - range.start);
        }
        let mut read = || match self.element_bytes {
            1 => self.dataset.read_slice_into::<u8>(out, &starts, &counts),
            2 => self.dataset.read_slice_into::<u16>(cast_slice_mut(out), &starts, &counts),
            4 => self.dataset.read_slice_into::<u32>(cast_slice_mut(out), &starts, &counts),
            _ => self.dataset.read_slice_into::<u64>(cast_slice_mut(out), &starts, &counts),
        };
        source::contain("HDF5", || read().map_err(unreadable))
    }
}

struct TensorReader {
    tensor: Tensor,
    /// The band in which the last read ended; in words, to align its elements.
    ahead: Vec<u64>,
    ahead_rows: Range<u64>,
}

impl TensorReader {
    /// Fills as much of `out` as has been decoded already, and returns the rest.
    fn copy_ahead<'a>(&self, start: &mut u64, out: &'a mut [u8]) -> &'a mut [u8] {
        if !self.ahead_rows.contains(start) {
            return out;
        }
        let offset = |row: u64| (row - self.ahead_rows.start) as usize * self.tensor.row_bytes;
        let ready = &bytemuck::cast_slice(&self.ahead)[offset(*start)..offset(self.ahead_rows.end)];
        let (now, later) = out.split_at_mut(out.len().min(ready.len()));
        now.copy_from_slice(&ready[..now.len()]);
        *start += (now.len() / self.tensor.row_bytes) as u64;
        later
    }
}

impl RowReader for TensorReader {
    fn chunk_bytes(&self) -> u64 {
        chunk_bytes(&self.tensor.dataset)
    }

    fn read(&mut self, mut start: u64, out: &mut Array) -> Result<()> {
        let end = start + out.shape()[0] as u64;
        let out = self.copy_ahead(&mut start, out.bytes_mut());
        if out.is_empty() {
            return Ok(());
        }
        let Tensor { band, row_bytes, .. } = self.tensor;
        let mut last_band = start.max(end / band * band);
        self.ahead_rows = last_band..end.next_multiple_of(band).min(self.tensor.shape[0]);
        let ahead_bytes = (self.ahead_rows.end - last_band) as usize * row_bytes;
        if size_of_val(&self.ahead[..]) < ahead_bytes {
            self.ahead = Vec::new();
            self.ahead = memory::zeroed(ahead_bytes.div_ceil(8))?;
        }
        let (whole_bands, rest) = out.split_at_mut((last_band - start) as usize * row_bytes);
        let ahead = &mut cast_slice_mut(&mut self.ahead)[..ahead_bytes];
        let tensor = &self.tensor;
        let (a, b) =
            rayon::join(|| tensor.read(start, whole_bands), || tensor.read(last_band, ahead));
        a.and(b)?;
        self.copy_ahead(&mut last_band, rest);
        Ok(())
    }
}
