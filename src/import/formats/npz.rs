//! NumPy's NPZ as a container of flat arrays. Members are streamed, never loaded whole.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use zip::{CompressionMethod, ZipArchive};

use super::d4rl::{Entry, FlatSource, RowReader};
use crate::data::{Array, DType, memory};
use crate::error::{Context, Error, Result, bail, error};
use crate::import::source::{self, Format, Source};
use crate::limits::{MAX_VALUE_BYTES, check_source_arrays};

const MAX_HEADER_BYTES: u32 = 1 << 16;
/// Deflate cannot do better.
const MAX_INFLATION: u64 = 1032;

pub(super) struct FlatNpz;

impl Format for FlatNpz {
    fn name(&self) -> &'static str {
        "npz"
    }

    fn recognises(&self, _: &Path, head: &[u8]) -> bool {
        head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06")
    }

    fn open(&self, path: &Path, _: usize) -> Result<Box<dyn Source>> {
        let mut archive = ZipArchive::new(BufReader::new(File::open(path)?)).map_err(unreadable)?;
        check_source_arrays(archive.len())?;
        let (mut entries, file_bytes) = (Vec::new(), path.metadata()?.len());
        for index in 0..archive.len() {
            let file = archive.by_index_raw(index).map_err(unreadable)?;
            let name = file.name().map_err(unreadable)?;
            let Some(name) = name.strip_suffix(".npy").filter(|n| !n.starts_with("__MACOSX/"))
            else {
                continue;
            };
            let is_deflated = match file.compression() {
                CompressionMethod::Stored if !file.encrypted() => false,
                CompressionMethod::Deflated if !file.encrypted() => true,
                _ => bail!(InvalidInput, "{name:?} is encrypted, or compressed as NumPy does not"),
            };
            // The directory's sizes are only claims too.
            let stored_bytes = file.compressed_size().min(file_bytes);
            let most_bytes =
                stored_bytes.saturating_mul(if is_deflated { MAX_INFLATION } else { 1 });
            let member = Member {
                path: path.into(),
                offset: file.data_start().unwrap_or(0),
                stored_bytes,
                bytes: file.size().min(most_bytes),
                crc: file.crc32(),
                is_deflated,
            };
            entries.push(entry(name, member).at(|| format!("{name:?}"))?);
        }
        Ok(Box::new(FlatSource::new(entries)?))
    }
}

fn unreadable(cause: impl std::error::Error + 'static) -> Error {
    source::unreadable("NPZ", &cause)
}

/// Where one array is. The ZIP library lends out only one member at a time, and ours are read side
/// by side.
struct Member {
    path: PathBuf,
    offset: u64,
    stored_bytes: u64,
    bytes: u64,
    crc: u32,
    is_deflated: bool,
}

type Stream = CrcReader<Box<dyn Read + Send>>;

impl Member {
    /// The array's header, and a stream that is at its first element.
    fn open(&self) -> Result<(Vec<u8>, Stream)> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let stored = BufReader::with_capacity(64 << 10, file.take(self.stored_bytes));
        let mut stream: Stream = CrcReader::new(match self.is_deflated {
            true => Box::new(DeflateDecoder::new(stored)),
            false => Box::new(stored),
        });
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

    /// Checks a stream whose last element has been read.
    fn finish(&self, stream: &mut Stream) -> Result<()> {
        io::copy(stream, &mut io::sink()).map_err(unreadable)?;
        if stream.crc().sum() != self.crc {
            bail!(InvalidInput, "its checksum does not match, so the file is damaged");
        }
        Ok(())
    }
}

/// A plain array's header opens brackets for its dictionary, its shape and a time's unit at most.
fn is_plain(header: &[u8]) -> bool {
    let text = header.get(if header[6] > 1 { 12 } else { 10 }..).unwrap_or_default();
    text.iter().filter(|byte| b"([{".contains(byte)).count() <= 3
}

fn entry(name: &str, member: Member) -> Result<Entry> {
    let (header, _) = member.open()?;
    // The parser's time is exponential in the depth of the brackets.
    if !is_plain(&header) {
        let rows = Err("a structured array, which cannot be stored".into());
        return Ok(Entry { name: name.into(), shape: Vec::new(), rows });
    }
    let header = source::contain("NPZ", || NpyHeader::from_reader(&*header).map_err(unreadable))?;
    let shape = header.shape().to_vec();
    let entry = |rows| Ok(Entry { name: name.into(), shape: shape.clone(), rows });
    if header.uses_pickled_array() {
        return entry(Err("pickled, and pickles are never loaded".into()));
    }
    let npyz::DType::Plain(kind) = header.dtype() else {
        return entry(Err("a structured array, which cannot be stored".into()));
    };
    let element_bytes = kind.num_bytes().unwrap_or(usize::MAX);
    let is_short_string = shape.len() <= 1 && (1..=MAX_VALUE_BYTES).contains(&element_bytes);
    let dtype = match kind.type_char() {
        TypeChar::Bool => Some(DType::Bool),
        TypeChar::Int => DType::integer(kind.size_field(), true),
        TypeChar::Uint => DType::integer(kind.size_field(), false),
        TypeChar::Float => DType::float(kind.size_field()),
        TypeChar::ByteStr => is_short_string.then_some(DType::Bytes),
        TypeChar::UnicodeStr => is_short_string.then_some(DType::Text),
        _ => None,
    };
    let Some(dtype) = dtype else {
        return entry(Err(format!(
            "of the type {kind} and shape {shape:?}, which cannot be stored"
        )));
    };
    let claimed =
        shape.iter().try_fold(element_bytes as u64, |bytes, &side| bytes.checked_mul(side));
    if claimed.is_none_or(|claimed| claimed > member.bytes) {
        bail!(
            InvalidInput,
            "it is cut off: {kind} {shape:?} does not fit its {} bytes",
            member.bytes
        );
    }
    let swapped_bytes = match (kind.endianness(), dtype) {
        (Endianness::Big, DType::Text) => 4,
        (Endianness::Big, _) => dtype.size().unwrap_or(1),
        _ => 1,
    };
    let is_fortran = header.order() == Order::Fortran && shape.len() > 1 && claimed != Some(0);
    let reader = NpyReader {
        member,
        shape: shape.clone(),
        element_bytes,
        swapped_bytes,
        is_fortran,
        input: None,
    };
    entry(Ok((dtype, Box::new(reader))))
}

enum Input {
    Rows(Stream),
    /// A Fortran-order array, unpacked into a temporary file, since a row is spread all over it.
    Columns(File),
}

struct NpyReader {
    member: Member,
    shape: Vec<u64>,
    element_bytes: usize,
    /// The size of the units whose bytes must be reversed.
    swapped_bytes: usize,
    is_fortran: bool,
    input: Option<Input>,
}

impl NpyReader {
    fn open(&self, start: u64) -> Result<Input> {
        let (_, mut stream) = self.member.open()?;
        if self.is_fortran {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut (&mut stream).take(self.member.bytes), &mut file).map_err(unreadable)?;
            return self.member.finish(&mut stream).map(|()| Input::Columns(file));
        }
        let skipped = start * self.shape[1..].iter().product::<u64>() * self.element_bytes as u64;
        io::copy(&mut (&mut stream).take(skipped), &mut io::sink()).map_err(unreadable)?;
        Ok(Input::Rows(stream))
    }

    fn read_raw(&self, input: &mut Input, start: u64, out: &mut [u8]) -> Result<()> {
        match input {
            Input::Rows(stream) => stream.read_exact(out),
            Input::Columns(file) => self.read_columns(file, start, out),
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
    fn string_bytes(&self) -> usize {
        self.element_bytes
    }

    fn read(&mut self, start: u64, out: &mut Array) -> Result<()> {
        let mut input = self.input.take().map_or_else(|| self.open(start), Ok)?;
        let rows = out.shape()[0];
        if out.dtype().size().is_some() {
            self.read_raw(&mut input, start, out.bytes_mut())?;
        } else {
            let mut padded = memory::zeroed(self.element_bytes)?;
            for row in 0..rows {
                self.read_raw(&mut input, start, &mut padded)?;
                out.set_row(row, &unpad(&padded, out.dtype())?);
            }
        }
        match &mut input {
            Input::Rows(stream) if start + rows as u64 == self.shape[0] => {
                self.member.finish(stream)?
            }
            _ => self.input = Some(input),
        }
        Ok(())
    }
}

/// NumPy pads strings with zeros, and keeps text as UTF-32.
fn unpad(padded: &[u8], dtype: DType) -> Result<Vec<u8>> {
    let len = padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    if dtype == DType::Bytes {
        return Ok(padded[..len].to_vec());
    }
    let units = padded[..len.next_multiple_of(4)].as_chunks().0.iter();
    let text: Option<String> =
        units.map(|unit| char::from_u32(u32::from_le_bytes(*unit))).collect();
    text.map(String::into_bytes).ok_or_else(|| error!(InvalidInput, "a text is not valid Unicode"))
}
