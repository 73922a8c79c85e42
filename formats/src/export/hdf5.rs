//! Writing HDF5 arrays a few rows at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use engine::model::{Array, Context, DType, Error, Result, bail, error};
use rust_hdf5::{DatatypeMessage, H5Dataset, H5File, Hdf5Error};

use super::layout::OutputColumn;

/// Small enough for h5py's chunk cache.
const CHUNK_BYTES: usize = 512 << 10;
const SMALLEST_DEFLATED_BYTES: usize = 4 << 10;
/// What a string takes in its array. Its contents are in the file's heap.
const REFERENCE_BYTES: usize = 16;
const DEFLATE_LEVEL: u32 = 1;
const MAX_WAITING_STRING_BYTES: usize = 4 << 20;
/// A name that no array is given.
const SCRATCH_KEY: &str = "..";

pub(super) struct File(H5File);

/// Makes a file, which `fill` gives its contents.
pub(super) fn write(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let file = File(H5File::options().no_locking().create(path).map_err(failed)?);
    let filled = fill(&file);
    // Also after a failure: dropping it would sync, and print what goes wrong.
    filled.and(file.0.close_no_sync().map_err(failed))
}

/// The groups that these paths lie in, each after its parent.
pub(super) fn groups_of<'a>(keys: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
    keys.flat_map(|key| key.match_indices('/').map(|(end, _)| &key[..end])).collect()
}

impl File {
    pub fn add_group(&self, path: &str, attributes: &[(&str, i128)]) -> Result<()> {
        let group = self.0.create_group(path).map_err(failed)?;
        for &(name, value) in attributes {
            match (i64::try_from(value), u64::try_from(value)) {
                (Ok(value), _) => group.set_attr_numeric(name, &value).map_err(failed)?,
                (_, Ok(value)) => group.set_attr_numeric(name, &value).map_err(failed)?,
                _ => {}
            }
        }
        Ok(())
    }

    pub fn add_text(&self, path: &str, text: &str) -> Result<()> {
        self.0.write_vlen_strings_nd(path, &[text], &[]).map(drop).map_err(failed)
    }

    pub fn add_tensor(&self, path: &str, dtype: DType, shape: &[u64], bytes: &[u8]) -> Result<()> {
        let builder = self.0.new_dataset::<u8>().datatype(datatype(dtype)).shape(shape);
        let dataset = builder.create(path).map_err(failed)?;
        if bytes.is_empty() { Ok(()) } else { dataset.write_raw_bytes(bytes).map_err(failed) }
    }

    /// Puts byte strings into the file's heap, and returns the references to them.
    ///
    /// The library writes such an array only whole. So they become an array of their own, which
    /// forgets them before it is deleted, lest they be deleted with it.
    fn store(&self, items: &[Vec<u8>]) -> rust_hdf5::Result<Vec<u8>> {
        let scratch = self.0.write_vlen_bytes(SCRATCH_KEY, &slices(items))?;
        let references = scratch.read_raw_bytes()?;
        scratch.write_raw_bytes(&vec![0; references.len()])?;
        drop(scratch);
        self.0.delete_dataset(SCRATCH_KEY)?;
        Ok(references)
    }
}

/// How far an array has been written. A tensor with no elements is `Empty`.
enum Partial {
    Empty,
    Tensor { dataset: H5Dataset, chunk: Vec<u8>, chunk_bytes: usize, chunks_written: u64 },
    Text { dataset: H5Dataset, written: u64 },
    Bytes { references: Vec<u8>, waiting: Vec<Vec<u8>>, waiting_bytes: usize },
}

/// An array that is filled from front to back.
pub(super) struct ArrayWriter<'a> {
    file: &'a File,
    column: &'a OutputColumn,
    path: String,
    shape: Vec<u64>,
    rows: Partial,
}

impl<'a> ArrayWriter<'a> {
    /// An array of `len` rows, at `prefix` and the column's key.
    pub fn new(file: &'a File, prefix: &str, column: &'a OutputColumn, len: u64) -> Result<Self> {
        let path = format!("{prefix}{}", column.key);
        let shape: Vec<u64> =
            [len].into_iter().chain(column.shape.iter().map(|&side| side as u64)).collect();
        // Even small arrays are chunked. The library aligns the others, and searches all the gaps
        // that this has left whenever it makes one more.
        let create = |width: usize| {
            // Evenly, since the last chunk takes the room of a whole one.
            let chunk_rows = len.div_ceil(len.div_ceil((CHUNK_BYTES / width).max(1) as u64));
            let (chunk, chunk_bytes) =
                ([&[chunk_rows], &shape[1..]].concat(), chunk_rows as usize * width);
            let mut builder = file.0.new_dataset::<u8>().datatype(datatype(column.dtype));
            if column.is_worth_deflating() && chunk_bytes >= SMALLEST_DEFLATED_BYTES {
                builder = builder.deflate(DEFLATE_LEVEL);
            }
            let dataset = builder.shape(&shape).chunk(&chunk).create(&path);
            dataset.map(|dataset| (dataset, chunk_bytes)).map_err(failed)
        };
        let rows = match column.width() {
            Some(0) => Partial::Empty,
            Some(width) => {
                let (dataset, chunk_bytes) = create(width)?;
                Partial::Tensor { dataset, chunk: Vec::new(), chunk_bytes, chunks_written: 0 }
            }
            None if column.dtype == DType::Text => {
                Partial::Text { dataset: create(REFERENCE_BYTES)?.0, written: 0 }
            }
            None => {
                Partial::Bytes { references: Vec::new(), waiting: Vec::new(), waiting_bytes: 0 }
            }
        };
        Ok(Self { file, column, path, shape, rows })
    }

    pub fn push(&mut self, array: &Array, rows: Range<usize>) -> Result<()> {
        let width = self.column.width().unwrap_or(0);
        let mut bytes = &array.as_bytes()[rows.start * width..rows.end * width];
        match &mut self.rows {
            Partial::Empty => {}
            Partial::Tensor { dataset, chunk, chunk_bytes, chunks_written } => {
                while !bytes.is_empty() {
                    let (now, later) = bytes.split_at(bytes.len().min(*chunk_bytes - chunk.len()));
                    chunk.extend_from_slice(now);
                    bytes = later;
                    if chunk.len() == *chunk_bytes {
                        dataset.write_chunk(*chunks_written, chunk).map_err(failed)?;
                        chunk.clear();
                        *chunks_written += 1;
                    }
                }
            }
            Partial::Text { dataset, written } => {
                let place = |row| format!("{}, row {row} of {:?}", self.column.place(), self.path);
                let items = array.items()[rows].iter().zip(*written..);
                let texts: Vec<&str> =
                    items.map(|(item, row)| text(item).at(|| place(row))).collect::<Result<_>>()?;
                dataset.write_vlen_strings_slice(*written, &texts).map_err(failed)?;
                *written += texts.len() as u64;
            }
            Partial::Bytes { references, waiting, waiting_bytes } => {
                if *waiting_bytes > MAX_WAITING_STRING_BYTES {
                    references.extend(self.file.store(waiting).map_err(failed)?);
                    (*waiting, *waiting_bytes) = (Vec::new(), 0);
                }
                for item in &array.items()[rows] {
                    *waiting_bytes += waiting.push_mut(item.clone()).len() + size_of_val(item);
                }
            }
        }
        Ok(())
    }

    /// Comes after the last row.
    pub fn finish(self) -> Result<()> {
        let Self { file, column, path, shape, rows } = self;
        match rows {
            Partial::Empty => file.add_tensor(&path, column.dtype, &shape, &[]),
            Partial::Tensor { dataset, mut chunk, chunk_bytes, chunks_written }
                if !chunk.is_empty() =>
            {
                chunk.resize(chunk_bytes, 0);
                dataset.write_chunk(chunks_written, &chunk).map_err(failed)
            }
            Partial::Tensor { .. } | Partial::Text { .. } => Ok(()),
            Partial::Bytes { references, waiting, .. } if references.is_empty() => {
                file.0.write_vlen_bytes(&path, &slices(&waiting)).map(drop).map_err(failed)
            }
            Partial::Bytes { mut references, waiting, .. } => {
                references.extend(file.store(&waiting).map_err(failed)?);
                file.add_tensor(&path, DType::Bytes, &shape, &references)
            }
        }
    }
}

fn slices(items: &[Vec<u8>]) -> Vec<&[u8]> {
    items.iter().map(Vec::as_slice).collect()
}

fn text(item: &[u8]) -> Result<&str> {
    if item.contains(&0) {
        bail!(InvalidInput, "HDF5 cannot hold text with a NUL in it; the format parquet can");
    }
    str::from_utf8(item).map_err(|cause| error!(Corrupt, "it is not UTF-8: {cause}"))
}

fn datatype(dtype: DType) -> DatatypeMessage {
    match dtype {
        DType::Bool => DatatypeMessage::bool_type(),
        DType::I8 => DatatypeMessage::i8_type(),
        DType::I16 => DatatypeMessage::i16_type(),
        DType::I32 => DatatypeMessage::i32_type(),
        DType::I64 => DatatypeMessage::i64_type(),
        DType::U8 => DatatypeMessage::u8_type(),
        DType::U16 | DType::BF16 => DatatypeMessage::u16_type(),
        DType::U32 => DatatypeMessage::u32_type(),
        DType::U64 => DatatypeMessage::u64_type(),
        DType::F16 => DatatypeMessage::f16_type(),
        DType::F32 => DatatypeMessage::f32_type(),
        DType::F64 => DatatypeMessage::f64_type(),
        DType::Bytes => DatatypeMessage::vlen_bytes(),
        DType::Text => DatatypeMessage::vlen_string_utf8(),
    }
}

fn failed(cause: Hdf5Error) -> Error {
    error!(Io, "writing HDF5 failed: {cause}")
}
