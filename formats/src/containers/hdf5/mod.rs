//! HDF5 as a container. Nothing else that reads names the HDF5 library.

mod attributes;
mod files;
mod filters;
mod links;
mod strings;

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use engine::model::limits::MAX_VALUE_BYTES;
use engine::model::{Array, Attributes, DType, Error, Result, error};
use parking_lot::Mutex;
use rayon::prelude::*;
use rust_hdf5::format::FormatError;
use rust_hdf5::{ByteOrder, DatatypeMessage, H5Dataset, Hdf5Error};

use super::bands::{BandReader, Chunked, TASK_BYTES};
use super::undecodable::REMEDY;
use super::{ArrayEntry, ArrayReader, Container, text};
use crate::containers::{SourceFile, open_file};
use crate::errors;
use files::Files;
pub(super) use filters::decompress_blosc;
use links::LinkTree;
use strings::StringReader;

const SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";

pub(crate) struct Hdf5(LinkTree);

impl Hdf5 {
    /// Whether the file at `path`, which starts with `head`, is one.
    pub fn recognises(path: &Path, head: &[u8]) -> bool {
        // A user block of 512 bytes, or any larger power of two, may come first.
        let follows_a_user_block = |mut file: SourceFile| {
            let read = |power: u64| {
                let mut bytes = [0; 8];
                file.seek(SeekFrom::Start(1 << power)).ok()?;
                file.read_exact(&mut bytes).ok().map(|()| bytes)
            };
            (9..63).map_while(read).any(|bytes| bytes == SIGNATURE)
        };
        head.starts_with(SIGNATURE) || open_file(path).is_ok_and(follows_a_user_block)
    }

    pub fn open(path: &Path, may_leave_folder: bool) -> Result<Self> {
        errors::contain("HDF5", || LinkTree::new(Files::new(path, may_leave_folder)?).map(Self))
    }
}

impl Container for Hdf5 {
    fn names(&self) -> &[String] {
        &self.0.names
    }

    fn linked_files(&self) -> Vec<PathBuf> {
        self.0.files.others()
    }

    fn open(&self, name: &str) -> Result<ArrayEntry> {
        errors::contain("HDF5", || {
            let dataset = self.0.array(name)?;
            let shape = dataset.shape().map_err(unreadable)?;
            Ok(entry(name.into(), dataset, shape))
        })
    }

    fn attributes(&self, group: &str) -> Result<Attributes> {
        errors::contain("HDF5", || attributes::of(&self.0.group(group)?))
    }
}

fn unreadable(cause: Hdf5Error) -> Error {
    // The library has no kinds of error for these, and calls some damage unsupported too.
    let is_filter =
        |what: &str| ["filter id", "BZIP2", "blosc2"].iter().any(|f| what.starts_with(f));
    match &cause {
        Hdf5Error::Io(cause) => errors::unreadable("HDF5", cause),
        Hdf5Error::Unsupported(what) if what.ends_with("not UTF-8") => {
            text::invalid("a name in it", what)
        }
        Hdf5Error::Format(FormatError::UnsupportedFeature(what)) if is_filter(what) => {
            error!(
                InvalidInput,
                "it is stored with a filter that cannot be read ({what}); {REMEDY}"
            )
        }
        other => errors::unreadable("HDF5", other),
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
        DatatypeMessage::VarLenSequence { ref base } if dtype(base)? == DType::U8 => DType::Bytes,
        _ => return None,
    })
}

/// The elements of a ragged array. The library gives them as they are stored, so only one byte
/// order will do.
fn ragged_dtype(datatype: &DatatypeMessage) -> Option<DType> {
    use DatatypeMessage::{FixedPoint, FloatingPoint, VarLenSequence};
    let VarLenSequence { base } = datatype else { return None };
    let is_little = matches!(
        **base,
        FixedPoint { byte_order: ByteOrder::LittleEndian, .. }
            | FloatingPoint { byte_order: ByteOrder::LittleEndian, .. }
    );
    dtype(base).filter(|dtype| dtype.size() == Some(1) || is_little)
}

fn entry(name: String, dataset: H5Dataset, shape: Vec<u64>) -> ArrayEntry {
    let datatype = dataset.datatype().map_err(|cause| cause.to_string())?;
    let unsupported = || format!("of the type {datatype}, which cannot be stored");
    let plain = dtype(&datatype);
    let dtype = plain.or_else(|| ragged_dtype(&datatype)).ok_or_else(unsupported)?;
    if let Some(filter) = filters::unknown(&dataset) {
        return Ok(ArrayReader::undecodable(name, dtype, shape, &filter));
    }
    // The library decodes a whole chunk to read any part of it.
    let (chunk, element) = (dataset.chunk_dims(), dataset.element_size() as u64);
    let chunk_bytes =
        chunk.as_ref().map_or(0, |c| c.iter().copied().fold(element, u64::saturating_mul));
    let Some(element_bytes) = plain.and_then(DType::size) else {
        let width = match datatype {
            DatatypeMessage::FixedString { size, .. } => size as usize,
            _ => 0,
        };
        if shape.len() > 1 {
            let kind = if plain.is_some() { "texts" } else { "lists" };
            return Err(format!("several {kind} a step, which cannot be stored"));
        }
        if width > MAX_VALUE_BYTES {
            return Err(format!("of texts of {width} bytes, over the limit of {MAX_VALUE_BYTES}"));
        }
        let reader = Box::new(StringReader::new(dataset, dtype, width, shape.clone()));
        return Ok(ArrayReader { name, dtype, shape, reader, string_bytes: width, chunk_bytes });
    };
    let row_bytes = shape.iter().skip(1).fold(element_bytes as u64, |n, &s| n.saturating_mul(s));
    let (row_bytes, chunk) = (row_bytes as usize, chunk.unwrap_or_default());
    let chunk_columns = chunk.get(1).copied().unwrap_or(u64::MAX).max(1);
    let (rows, chunk_rows) =
        (shape.first().copied().unwrap_or(1), chunk.first().copied().unwrap_or(1));
    let tensor =
        TensorReader { dataset, shape: shape.clone(), element_bytes, row_bytes, chunk_columns };
    let reader = Box::new(BandReader::new(tensor, rows, row_bytes, chunk_rows));
    Ok(ArrayReader { name, dtype, shape, reader, string_bytes: 0, chunk_bytes })
}

struct TensorReader {
    dataset: H5Dataset,
    shape: Vec<u64>,
    element_bytes: usize,
    row_bytes: usize,
    /// A chunk's extent along the second axis.
    chunk_columns: u64,
}

impl Chunked for TensorReader {
    fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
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
}

impl TensorReader {
    /// The library converts to this machine's byte order, whatever type of that size it is given.
    fn read_box(&self, rows: Range<u64>, columns: Range<u64>, out: &mut [u8]) -> Result<()> {
        let (mut starts, mut counts) = (vec![0; self.shape.len()], self.shape.clone());
        for (axis, range) in [rows, columns].into_iter().enumerate().take(self.shape.len()) {
            (starts[axis], counts[axis]) = (range.start, range.end - range.start);
        }
        let is_scalar = self.shape.is_empty();
        let mut read = || match self.element_bytes {
            _ if is_scalar => self.dataset.read_raw_bytes().map(|raw| out.copy_from_slice(&raw)),
            1 => self.dataset.read_slice_into::<u8>(out, &starts, &counts),
            2 => self.dataset.read_slice_into::<u16>(cast_slice_mut(out), &starts, &counts),
            4 => self.dataset.read_slice_into::<u32>(cast_slice_mut(out), &starts, &counts),
            _ => self.dataset.read_slice_into::<u64>(cast_slice_mut(out), &starts, &counts),
        };
        errors::contain("HDF5", || read().map_err(unreadable))
    }
}
