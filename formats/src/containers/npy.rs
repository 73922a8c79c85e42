//! NumPy's arrays, in an NPZ or in gzip files. They are streamed, never loaded whole.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use engine::model::limits::{MAX_NPZ_ARRAYS, MAX_VALUE_BYTES, check_source_arrays};
use engine::model::{Array, DType, Error, Result, bail, memory};
use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr};

use super::zip::{MemberStream, ZipMember};
use super::{ArrayEntry, ArrayReader, Container, RowReader, text, zip};
use crate::errors;

const MAX_HEADER_BYTES: u32 = 1 << 16;
pub(super) const PICKLED: &str = "pickled, and pickles are never loaded";
const STRUCTURED: &str = "a structured array, which cannot be stored";

pub(crate) struct NpzFile {
    names: Vec<String>,
    members: Vec<ZipMember>,
}

impl NpzFile {
    pub fn open(path: &Path) -> Result<Self> {
        let is_array =
            |(name, member): (String, _)| Some((name.strip_suffix(".npy")?.into(), member));
        let arrays: Vec<_> = zip::members(path, "NPZ")?.into_iter().filter_map(is_array).collect();
        check_source_arrays(arrays.len(), MAX_NPZ_ARRAYS).map(|()| Self::of(arrays))
    }

    /// A file for each array, as `numpy.save` writes it through gzip.
    pub fn of_gzip_files(files: Vec<(String, PathBuf)>) -> Result<Self> {
        let member = |(name, path): (String, PathBuf)| Ok((name, ZipMember::gzip_file(&path)?));
        files.into_iter().map(member).collect::<Result<_>>().map(Self::of)
    }

    fn of(mut arrays: Vec<(String, ZipMember)>) -> Self {
        arrays.sort_by(|a, b| a.0.cmp(&b.0));
        let (names, members) = arrays.into_iter().unzip();
        Self { names, members }
    }
}

impl Container for NpzFile {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn open(&self, name: &str) -> Result<ArrayEntry> {
        let number = self.names.partition_point(|known| **known < *name);
        entry(name.into(), self.members[number].clone())
    }
}

fn unreadable(cause: impl std::error::Error + 'static) -> Error {
    errors::unreadable("a NumPy array", &cause)
}

/// The array's header, and a stream that is at its first element.
fn open(member: &ZipMember) -> Result<(Vec<u8>, MemberStream)> {
    let mut stream = member.open()?;
    let mut start = [0; 12];
    stream.read_exact(&mut start).map_err(unreadable)?;
    let (prefix_bytes, text_bytes) = match start {
        [.., 0 | 1, _, low, high, _, _] => (10, u16::from_le_bytes([low, high]).into()),
        [.., a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d])),
    };
    if text_bytes > MAX_HEADER_BYTES {
        bail!(InvalidInput, "its header is over the limit of {MAX_HEADER_BYTES} bytes");
    }
    let mut header = start.to_vec();
    header.resize((prefix_bytes + text_bytes as usize).max(start.len()), 0);
    stream.read_exact(&mut header[start.len()..]).map_err(unreadable)?;
    Ok((header, stream))
}

/// A plain array's header opens brackets for its dictionary, its shape and a time's unit at most.
fn is_plain(header: &[u8]) -> bool {
    let text = header.get(if header[6] > 1 { 12 } else { 10 }..).unwrap_or_default();
    text.iter().filter(|byte| b"([{".contains(byte)).count() <= 3
}

pub(super) fn number_type(kind: &TypeStr) -> Option<DType> {
    match kind.type_char() {
        TypeChar::Bool => Some(DType::Bool),
        TypeChar::Int => DType::integer(kind.size_field(), true),
        TypeChar::Uint => DType::integer(kind.size_field(), false),
        TypeChar::Float => DType::float(kind.size_field()),
        _ => None,
    }
}

fn entry(name: String, member: ZipMember) -> Result<ArrayEntry> {
    let (header, _) = open(&member)?;
    // The parser's time is exponential in the depth of the brackets.
    if !is_plain(&header) {
        return Ok(Err(STRUCTURED.into()));
    }
    let header =
        errors::contain("a NumPy array", || NpyHeader::from_reader(&*header).map_err(unreadable))?;
    let shape = header.shape().to_vec();
    if header.uses_pickled_array() {
        return Ok(Err(PICKLED.into()));
    }
    let npyz::DType::Plain(kind) = header.dtype() else { return Ok(Err(STRUCTURED.into())) };
    let element_bytes = kind.num_bytes().unwrap_or(usize::MAX);
    let is_short_string = shape.len() <= 1 && element_bytes <= MAX_VALUE_BYTES;
    let dtype = match kind.type_char() {
        TypeChar::ByteStr => is_short_string.then_some(DType::Bytes),
        TypeChar::UnicodeStr => is_short_string.then_some(DType::Text),
        _ => number_type(&kind),
    };
    let Some(dtype) = dtype else {
        let reason = format!("of the type {kind} and shape {shape:?}, which cannot be stored");
        return Ok(Err(reason));
    };
    let claimed =
        shape.iter().try_fold(element_bytes as u64, |bytes, &side| bytes.checked_mul(side));
    let bytes = member.bytes;
    if claimed.is_none_or(|claimed| claimed > bytes) {
        bail!(InvalidInput, "it is cut off: {kind} {shape:?} does not fit its {bytes} bytes");
    }
    let swapped_bytes = match (kind.endianness(), dtype) {
        (Endianness::Big, DType::Text) => 4,
        (Endianness::Big, _) => dtype.size().unwrap_or(1),
        _ => 1,
    };
    let is_fortran = header.order() == Order::Fortran && shape.len() > 1 && claimed != Some(0);
    let (input, string_bytes) = (None, element_bytes);
    let npy = NpyReader { member, shape, element_bytes, swapped_bytes, is_fortran, input };
    let (shape, reader) = (npy.shape.clone(), Box::new(npy));
    Ok(Ok(ArrayReader { name, dtype, shape, reader, string_bytes, chunk_bytes: 0 }))
}

enum NpyInput {
    Rows(MemberStream),
    /// A Fortran-order array, unpacked into a temporary file, since a row is spread all over it.
    Columns(File),
}

struct NpyReader {
    member: ZipMember,
    shape: Vec<u64>,
    element_bytes: usize,
    /// The size of the units whose bytes must be reversed.
    swapped_bytes: usize,
    is_fortran: bool,
    /// With the row that it has reached.
    input: Option<(NpyInput, u64)>,
}

impl NpyReader {
    fn open(&self, start: u64) -> Result<NpyInput> {
        let (_, mut stream) = open(&self.member)?;
        if self.is_fortran {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut (&mut stream).take(self.member.bytes), &mut file).map_err(unreadable)?;
            return self.member.finish(&mut stream).map(|()| NpyInput::Columns(file));
        }
        let skipped =
            start * self.shape.iter().skip(1).product::<u64>() * self.element_bytes as u64;
        io::copy(&mut (&mut stream).take(skipped), &mut io::sink()).map_err(unreadable)?;
        Ok(NpyInput::Rows(stream))
    }

    fn read_raw(&self, input: &mut NpyInput, start: u64, out: &mut [u8]) -> Result<()> {
        match input {
            NpyInput::Rows(stream) => stream.read_exact(out),
            NpyInput::Columns(file) => self.read_columns(file, start, out),
        }
        .map_err(unreadable)?;
        if self.swapped_bytes > 1 {
            out.chunks_exact_mut(self.swapped_bytes).for_each(<[u8]>::reverse);
        }
        Ok(())
    }

    fn read_columns(&self, file: &mut File, start: u64, out: &mut [u8]) -> io::Result<()> {
        let (size, columns) = (self.element_bytes, self.shape[1..].iter().product::<u64>());
        let mut column = vec![0; out.len() / columns.max(1) as usize];
        for index in 0..columns {
            // Taking the row-major index apart from its last axis builds the column-major one.
            let axes = self.shape[1..].iter().rev();
            let (_, stored) =
                axes.fold((index, 0), |(i, to), side| (i / side, to * side + i % side));
            file.seek(SeekFrom::Start((stored * self.shape[0] + start) * size as u64))?;
            file.read_exact(&mut column)?;
            let cells = out.chunks_exact_mut(size).skip(index as usize).step_by(columns as usize);
            cells
                .zip(column.chunks_exact(size))
                .for_each(|(cell, value)| cell.copy_from_slice(value));
        }
        Ok(())
    }
}

impl RowReader for NpyReader {
    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let input = self.input.take().filter(|input| input.1 == start);
        let mut input = input.map_or_else(|| self.open(start), |input| Ok(input.0))?;
        let (end, all) = (start + rows.len() as u64, self.shape.first().copied().unwrap_or(1));
        if out.dtype().size().is_some() {
            self.read_raw(&mut input, start, out.rows_mut(rows))?;
        } else {
            let mut padded = memory::zeroed(self.element_bytes)?;
            for (own, row) in (start..).zip(rows) {
                self.read_raw(&mut input, start, &mut padded)?;
                out.set_row(row, &unpad(&padded, out.dtype(), own)?);
            }
        }
        match &mut input {
            NpyInput::Rows(stream) if end == all => self.member.finish(stream)?,
            _ => self.input = Some((input, end)),
        }
        Ok(())
    }
}

/// NumPy pads strings with zeros, and keeps text as UTF-32.
pub(super) fn unpad(padded: &[u8], dtype: DType, row: u64) -> Result<Vec<u8>> {
    let len = padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    if dtype == DType::Bytes {
        return Ok(padded[..len].to_vec());
    }
    let units = padded[..len.next_multiple_of(4)].as_chunks().0.iter();
    let character = |unit: u32| {
        let place = format_args!("row {row}");
        char::from_u32(unit).ok_or_else(|| text::invalid(place, format_args!("it has U+{unit:X}")))
    };
    let text: Result<String> = units.map(|unit| character(u32::from_le_bytes(*unit))).collect();
    text.map(String::into_bytes)
}
