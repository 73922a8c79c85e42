//! HDF5 as a container. Nothing else that reads names the HDF5 library.

mod files;
mod links;

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;
use engine::model::limits::{MAX_SOURCE_ATTRIBUTE_BYTES, MAX_VALUE_BYTES};
use engine::model::{Array, Attribute, Attributes, DType, Error, Result, bail, memory};
use parking_lot::Mutex;
use rayon::prelude::*;
use rust_hdf5::{ByteOrder, Complex64, DatatypeMessage, H5Attribute, H5Dataset, Hdf5Error};

use super::bands::{BandReader, Chunked, TASK_BYTES};
use super::{ArrayEntry, ArrayReader, Container, RowReader};
use crate::containers::{SourceFile, open_file};
use crate::errors;
use files::Files;
use links::LinkTree;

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
        errors::contain("HDF5", || {
            let group = self.0.group(group)?;
            let read =
                |name: String| attribute(&group.attr(&name).ok()?).map(|value| (name, value));
            Ok(group.attr_names().map_err(unreadable)?.into_iter().filter_map(read).collect())
        })
    }
}

/// `None` for an array, a long text, or a type that attributes do not have.
fn attribute(stored: &H5Attribute) -> Option<Attribute> {
    if stored.shape().ok()?.iter().any(|&side| side != 1) {
        return None;
    }

    match dtype(&stored.datatype().ok()?)? {
        DType::Text => {
            let text = stored.read_strings_lossy().ok()?.pop()?;
            (text.len() <= MAX_SOURCE_ATTRIBUTE_BYTES).then(|| text.into())
        }
        DType::Bool => Some((stored.read_raw().ok()? != [0]).into()),
        dtype if dtype.is_float() => Some(stored.read_numeric_as::<f64>().ok()?.pop()?.into()),
        _ => stored.read_numeric_as::<i128>().ok()?.pop().map(Attribute::Int),
    }
}

fn unreadable(cause: Hdf5Error) -> Error {
    match &cause {
        Hdf5Error::Io(cause) => errors::unreadable("HDF5", cause),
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
        let reader =
            Box::new(StringReader { dataset, dtype, width, shape: shape.clone(), all: None });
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

/// Reads texts, byte strings or ragged values.
struct StringReader {
    dataset: H5Dataset,
    dtype: DType,
    /// 0 for strings of any length.
    width: usize,
    shape: Vec<u64>,
    /// The library reads byte strings only all at once.
    all: Option<Vec<Vec<u8>>>,
}

impl StringReader {
    /// Checks the lengths that texts claim. Any number of rows may point at one long text.
    fn check_lengths(&self, starts: &[u64], counts: &[u64]) -> Result<()> {
        // The library's only type of the size of such a pointer, whose first 32 bits are the length.
        if self.width > 0 || self.dataset.element_size() != size_of::<Complex64>() {
            return Ok(());
        }
        let pointers = match starts {
            [] => self.dataset.read_raw::<Complex64>(),
            _ => self.dataset.read_slice::<Complex64>(starts, counts),
        };
        let pointers = pointers.map_err(unreadable)?;
        let size = self.dtype.size().unwrap_or(1);
        let lengths = pointers.iter().map(|pointer| pointer.re.to_bits() as u32 as usize * size);
        if let Some(length) = lengths.clone().find(|&length| length > MAX_VALUE_BYTES) {
            let kind = if self.is_ragged() { "list" } else { "text" };
            bail!(InvalidInput, "a {kind} has {length} bytes; the limit is {MAX_VALUE_BYTES}");
        }
        // The library holds them as they are stored, as bytes and as text.
        memory::check(3 * lengths.sum::<usize>())
    }
}

impl RowReader for StringReader {
    fn is_ragged(&self) -> bool {
        self.dtype.size().is_some()
    }

    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let axes = self.shape.len();
        let (starts, counts) = (&[start][..axes], &[rows.len() as u64][..axes]);
        errors::contain("HDF5", || {
            if out.dtype() == DType::Text {
                self.check_lengths(starts, counts)?;
                let texts = match axes {
                    0 => self.dataset.read_strings(),
                    _ => self.dataset.read_strings_slice(starts, counts),
                };
                let texts = texts.map_err(unreadable)?.into_iter().map(String::into_bytes);
                out.items_mut()[rows].iter_mut().zip(texts).for_each(|(item, text)| *item = text);
                return Ok(());
            }
            if self.all.is_none() {
                self.check_lengths(&[0][..axes], &self.shape)?;
                let all = self.dataset.read_vlen_bytes().map_err(unreadable)?;
                let (dtype, size) = (self.dtype, self.dtype.size().unwrap_or(1));
                if let Some(row) = all.iter().position(|item| !item.len().is_multiple_of(size)) {
                    bail!(
                        InvalidInput,
                        "row {row} is no whole number of {dtype}, so it is damaged"
                    );
                }
                self.all = Some(all);
            }
            let stored = self.all.iter_mut().flatten().skip(start as usize);
            out.items_mut()[rows].iter_mut().zip(stored).for_each(|(a, b)| std::mem::swap(a, b));
            Ok(())
        })
    }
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
