//! Reads one array's rows. Chunks are always decoded whole, since for a part of one the library
//! checks neither its checksum nor its length.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use engine::model::limits::{MAX_SOURCE_CHUNK_BYTES, MAX_VALUE_BYTES};
use engine::model::{Array, Context, DType, Error, Result, bail, memory};
use zarrs::array::{
    ArrayBytes, ArrayError, ArrayShardedExt, ArrayShardedReadableExt, ArrayShardedReadableExtCache,
    ArraySubset, ArrayToBytesCodecTraits, CodecError, CodecOptions, Indexer,
};
use zarrs::storage::StorageError;

use super::description::Description;
use super::store::Folder;
use crate::containers::bands::{BandReader, Chunked};
use crate::containers::npy::unpad;
use crate::containers::{ArrayReader, RowReader, text};
use crate::errors::{contain, unreadable};

/// How many of a chunk the library may hold at once. It would abort if it lacked the memory.
const COPIES: usize = 3;

pub(super) struct ZarrArray {
    array: zarrs::array::Array<Folder>,
    folder: Arc<Folder>,
    dtype: DType,
    /// Their indices, if the chunks within shards are read one by one. Else a shard is a chunk.
    shards: Option<ArrayShardedReadableExtCache>,
    file_shape: Vec<NonZeroU64>,
    chunk_shape: Vec<NonZeroU64>,
    /// For strings of any length, the least that one takes.
    element_bytes: usize,
}

fn damaged(cause: impl std::error::Error + 'static) -> Error {
    unreadable("Zarr", &cause)
}

/// Our own errors come back as they were.
fn failure(cause: impl Into<ArrayError>) -> Error {
    use {ArrayError as A, CodecError as C, StorageError::IOError};
    let cause = cause.into();
    let own = match &cause {
        A::StorageError(IOError(io))
        | A::CodecError(C::StorageError(IOError(io)) | C::IOError(io)) => {
            io.get_ref().and_then(|inner| inner.downcast_ref::<Error>()).cloned()
        }
        _ => None,
    };
    own.unwrap_or_else(|| damaged(cause))
}

fn product(sides: &[u64], element_bytes: usize) -> u64 {
    sides.iter().copied().fold(element_bytes as u64, u64::saturating_mul)
}

impl ZarrArray {
    pub fn new(folder: Folder, description: &Description) -> Result<Self> {
        let (folder, metadata) = (Arc::new(folder), description.metadata()?);
        let array = zarrs::array::Array::new_with_metadata(folder.clone(), "/", metadata);
        let array = array.map_err(damaged)?;
        let file_shape = array.chunk_shape(&vec![0; array.dimensionality()]).map_err(failure)?;
        let inner = array.subchunk_shape();
        let inner = inner.filter(|_| array.is_exclusively_sharded() && folder.can_seek());
        let chunk_shape = inner.as_ref().unwrap_or(&file_shape).clone();
        let divides = |(a, b): (&NonZeroU64, &NonZeroU64)| a.get().is_multiple_of(b.get());
        if file_shape.len() != chunk_shape.len()
            || !file_shape.iter().zip(&chunk_shape).all(divides)
        {
            bail!(InvalidInput, "chunks of {chunk_shape:?} do not divide shards of {file_shape:?}");
        }
        let shards = inner.map(|_| ArrayShardedReadableExtCache::new(&array));
        let element_bytes = array.data_type().fixed_size();
        let element_bytes = element_bytes.unwrap_or(size_of::<usize>() + array.fill_value().size());
        let dtype = description.dtype;
        Ok(Self { array, folder, dtype, shards, file_shape, chunk_shape, element_bytes })
    }

    /// How many files it has, if none has been left out.
    pub fn file_count(&self) -> u64 {
        product(self.array.chunk_grid_shape(), 1)
    }

    fn chunk_sides(&self) -> Vec<u64> {
        self.chunk_shape.iter().map(|side| side.get()).collect()
    }

    fn chunk_rows(&self) -> u64 {
        self.chunk_shape.first().map_or(1, |side| side.get())
    }

    fn chunk_bytes(&self) -> u64 {
        product(&self.chunk_sides(), self.element_bytes)
    }

    fn row_bytes(&self) -> usize {
        product(self.array.shape().get(1..).unwrap_or_default(), self.element_bytes) as usize
    }

    pub fn into_reader(self, name: &str) -> ArrayReader {
        let (dtype, shape, chunk_bytes) =
            (self.dtype, self.array.shape().to_vec(), self.chunk_bytes());
        let (string_bytes, reader): (_, Box<dyn RowReader>) = if dtype.size().is_none() {
            (self.element_bytes, Box::new(StringReader { array: self, last: None }))
        } else {
            let (row_bytes, chunk_rows) = (self.row_bytes(), self.chunk_rows());
            let rows = shape.first().copied().unwrap_or(1);
            (0, Box::new(BandReader::new(self, rows, row_bytes, chunk_rows)))
        };
        ArrayReader { name: name.into(), dtype, shape, reader, string_bytes, chunk_bytes }
    }

    /// `None` stands for the fill value.
    fn chunk(&self, index: &[u64]) -> Result<Option<ArrayBytes<'static>>> {
        let corner = index.iter().zip(&self.chunk_shape).map(|(index, side)| index * side.get());
        let file = corner.zip(&self.file_shape).map(|(start, &side)| start / side);
        let key = self.array.chunk_key(&Vec::from_iter(file));
        let (shape, kind, fill) =
            (&self.chunk_shape, self.array.data_type(), self.array.fill_value());
        // Chunks are decoded side by side already, and a panic is caught only on this thread.
        let options = CodecOptions::default().with_concurrent_target(1);
        let decode = || {
            memory::check((self.chunk_bytes() as usize).saturating_mul(COPIES))?;
            if let Some(shards) = &self.shards {
                let chunk: ArrayBytes<'_> =
                    self.array.retrieve_subchunk_opt(shards, index, &options).map_err(failure)?;
                chunk.validate(product(&self.chunk_sides(), 1), kind).map_err(failure)?;
                return Ok(Some(chunk));
            }
            let codecs = self.array.codecs();
            let most = codecs.encoded_representation(shape, kind, fill).map_err(failure)?;
            let most = most.size().unwrap_or(MAX_SOURCE_CHUNK_BYTES);
            let Some(packed) = self.folder.read(key.as_str(), most)? else { return Ok(None) };
            memory::check(packed.len())?;
            let chunk = codecs.decode(packed.into(), shape, kind, fill, &options);
            Ok(Some(chunk.map_err(failure)?.into_owned()))
        };
        contain("Zarr", decode).at(|| format!("chunk {key}"))
    }

    /// Copies what the chunk at `index` has of `wanted` to `out`, which is all of that.
    fn copy_chunk(&self, index: &[u64], wanted: &ArraySubset, out: &mut [u8]) -> Result<()> {
        let (sides, size) = (self.chunk_sides(), self.element_bytes);
        let corner: Vec<u64> = index.iter().zip(&sides).map(|(index, side)| index * side).collect();
        let whole = ArraySubset::new_with_start_shape(corner.clone(), sides.clone());
        let common = whole.map_err(damaged)?.overlap(wanted).map_err(damaged)?;
        let runs = |start: &[u64], shape: &[u64]| {
            let part = common.relative_to(start).map_err(damaged)?;
            let runs = part.iter_contiguous_byte_ranges(shape, size).map_err(damaged)?;
            Ok::<_, Error>(runs.map(|run| run.start as usize..run.end as usize))
        };
        let targets = runs(wanted.start(), wanted.shape())?;
        let Some(chunk) = self.chunk(index)? else {
            targets.for_each(|run| self.fill(&mut out[run]));
            return Ok(());
        };
        let chunk = chunk.into_fixed().map_err(damaged)?;
        let (mut sources, mut source) = (runs(&corner, &sides)?, &[][..]);
        for mut run in targets {
            while !run.is_empty() {
                if source.is_empty() {
                    let Some(next) = sources.next() else { return Ok(()) };
                    source = &chunk[next];
                }
                let (now, later) = source.split_at(source.len().min(run.len()));
                out[run.start..][..now.len()].copy_from_slice(now);
                (run.start, source) = (run.start + now.len(), later);
            }
        }
        Ok(())
    }

    fn fill(&self, out: &mut [u8]) {
        let fill = self.array.fill_value().as_ne_bytes();
        out.chunks_exact_mut(fill.len()).for_each(|element| element.copy_from_slice(fill));
    }
}

impl Chunked for ZarrArray {
    fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let mut ranges: Vec<Range<u64>> = self.array.shape().iter().map(|&side| 0..side).collect();
        let Some(rows) = ranges.first_mut() else {
            match self.chunk(&[])? {
                Some(scalar) => out.copy_from_slice(&scalar.into_fixed().map_err(damaged)?),
                None => self.fill(out),
            }
            return Ok(());
        };
        *rows = start..start + (out.len() / self.row_bytes()) as u64;
        let chunks = ranges.iter().zip(self.chunk_sides());
        let chunks: Vec<_> = chunks.map(|(r, side)| r.start / side..r.end.div_ceil(side)).collect();
        let wanted = ArraySubset::new_with_ranges(&ranges);
        let indices = ArraySubset::new_with_ranges(&chunks).indices();
        indices.into_iter().try_for_each(|index| self.copy_chunk(&index, &wanted, out))
    }
}

/// Reads texts or byte strings, one a row.
struct StringReader {
    array: ZarrArray,
    /// The chunk in which the last read ended, with its number.
    last: Option<(u64, Option<ArrayBytes<'static>>)>,
}

impl StringReader {
    fn string(&mut self, row: u64) -> Result<Vec<u8>> {
        let Self { array, last } = self;
        let (number, own) = (row / array.chunk_rows(), (row % array.chunk_rows()) as usize);
        let (_, chunk) = match last {
            Some(last) if last.0 == number => last,
            _ => last.insert((number, array.chunk(&[number][..array.chunk_shape.len()])?)),
        };
        let stored = match chunk {
            Some(ArrayBytes::Fixed(all)) => {
                &all[own * array.element_bytes..][..array.element_bytes]
            }
            Some(ArrayBytes::Variable(all)) => {
                &all.bytes()[all.offsets()[own]..all.offsets()[own + 1]]
            }
            _ => array.array.fill_value().as_ne_bytes(),
        };
        if array.array.data_type().is_fixed() {
            return unpad(stored, array.dtype, row);
        }
        if stored.len() > MAX_VALUE_BYTES {
            bail!(
                InvalidInput,
                "row {row} has {} bytes; the limit is {MAX_VALUE_BYTES}",
                stored.len()
            );
        }
        if array.dtype == DType::Text {
            text::checked(stored, || format!("row {row}"))?;
        }
        memory::check(stored.len()).map(|()| stored.to_vec())
    }
}

impl RowReader for StringReader {
    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        for (row, item) in (start..).zip(&mut out.items_mut()[rows]) {
            *item = self.string(row)?;
        }
        Ok(())
    }
}
