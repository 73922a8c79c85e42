//! Zarr v2 as a container: a folder or a ZIP, with a file for each chunk.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::cast::Number;
use engine::model::limits::MAX_RANK;
use engine::model::{Context, Result, bail, memory};
use npyz::{Endianness, TypeStr};
use serde::Deserialize;
use serde_json::Value as Json;
use walkdir::WalkDir;

use super::bands::{BandReader, Chunked};
use super::npy::number_type;
use super::zip::ZipMember;
use super::{ArrayEntry, ArrayReader, Container, blosc, zip};
use crate::containers::open_file;
use crate::errors::unreadable;

const HEADER: &str = "/.zarray";
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// What a codec may add to a chunk that it cannot compress, beside a small share of it.
const CODEC_BYTES: u64 = 1 << 16;

enum Stored {
    File(PathBuf),
    Member(ZipMember),
}

impl Stored {
    fn read(&self, most_bytes: u64) -> Result<Vec<u8>> {
        let len = match self {
            Self::File(path) => path.metadata()?.len(),
            Self::Member(member) => member.bytes,
        };
        if len > most_bytes {
            bail!(InvalidInput, "it has {len} bytes, where there can be {most_bytes}");
        }
        let mut bytes = memory::zeroed(len as usize)?;
        match self {
            Self::File(path) => open_file(path)?.read_exact(&mut bytes)?,
            Self::Member(member) => {
                let mut stream = member.open()?;
                stream.read_exact(&mut bytes).map_err(|cause| unreadable("ZIP", &cause))?;
                member.finish(&mut stream)?;
            }
        }
        Ok(bytes)
    }
}

pub(crate) struct Zarr {
    names: Vec<String>,
    store: Arc<BTreeMap<String, Stored>>,
}

impl Zarr {
    pub fn open(path: &Path) -> Result<Self> {
        let mut store = BTreeMap::new();
        if path.is_dir() {
            for entry in WalkDir::new(path).follow_links(true) {
                let file = entry.map_err(std::io::Error::from)?.into_path();
                let levels = file.strip_prefix(path).unwrap_or(&file).iter();
                let key = levels.map(|level| level.to_string_lossy()).collect::<Vec<_>>().join("/");
                store.extend(file.is_file().then_some((key, Stored::File(file))));
            }
        } else {
            let members = zip::members(path, "Zarr")?;
            // A folder that was zipped by hand has its own name in front of every key.
            let roots = members.iter().filter_map(|member| member.0.strip_suffix(".zgroup"));
            let root = roots.min_by_key(|root| root.len()).unwrap_or_default().to_owned();
            for (key, member) in members {
                store.extend(
                    key.strip_prefix(&root).map(|key| (key.into(), Stored::Member(member))),
                );
            }
        }
        if store.contains_key("zarr.json") {
            bail!(InvalidInput, "it is Zarr v3; save it with zarr_format=2");
        }
        let mut names: Vec<String> =
            store.keys().filter_map(|key| Some(key.strip_suffix(HEADER)?.into())).collect();
        names.sort_unstable();
        let is_chunk = |file: &str| file.split('.').all(|index| index.parse::<u64>().is_ok());
        let is_described = |key: &str| {
            key.match_indices('/')
                .any(|(end, _)| names.binary_search_by(|n| (**n).cmp(&key[..end])).is_ok())
        };
        for (key, (folder, file)) in
            store.keys().filter_map(|key| Some((key, key.rsplit_once('/')?)))
        {
            if is_chunk(file) && !is_described(key) {
                bail!(InvalidInput, "{folder:?} has chunks, but its .zarray is missing");
            }
        }
        Ok(Self { names, store: store.into() })
    }

    fn header(&self, name: &str) -> Result<ZarrHeader> {
        let Some(stored) = self.store.get(&format!("{name}{HEADER}")) else {
            bail!(InvalidInput, "it has no .zarray");
        };
        let json = stored.read(MAX_HEADER_BYTES).at(|| ".zarray")?;
        let header: ZarrHeader = serde_json::from_slice(&json)
            .map_err(|cause| unreadable("Zarr", &cause))
            .at(|| ".zarray")?;
        let ZarrHeader { shape, chunks, .. } = &header;
        if chunks.len() != shape.len() || chunks.contains(&0) || shape.len() > MAX_RANK + 1 {
            bail!(InvalidInput, ".zarray: chunks of {chunks:?} do not fit the shape {shape:?}");
        }
        Ok(header)
    }

    /// A warning if an array lacks chunks. Zarr allows that, but so does a copy that was cut short.
    pub fn missing_chunks(&self, name: &str) -> Option<String> {
        let (ZarrHeader { shape, chunks, fill_value, .. }, prefix) =
            (self.header(name).ok()?, format!("{name}/"));
        let all = shape.iter().zip(chunks).map(|(side, chunk)| side.div_ceil(chunk));
        let all = all.fold(1, u64::saturating_mul);
        let files =
            self.store.range(prefix.clone()..).map_while(|(key, _)| key.strip_prefix(&prefix));
        let missing =
            all.saturating_sub(files.filter(|file| !file.starts_with('.')).count() as u64);
        (missing > 0).then(|| {
            format!("{name:?} lacks {missing} of its {all} chunks, which read as its fill value, {fill_value}")
        })
    }

    /// The files of a folder that belong to arrays.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.store.iter().filter_map(|(key, stored)| match stored {
            Stored::File(path) if !key.ends_with(".DS_Store") => Some(path.clone()),
            _ => None,
        })
    }
}

#[derive(Deserialize)]
struct ZarrHeader {
    shape: Vec<u64>,
    chunks: Vec<u64>,
    dtype: Json,
    order: char,
    compressor: Option<Codec>,
    filters: Option<Vec<Codec>>,
    fill_value: Json,
    dimension_separator: Option<String>,
}

#[derive(Deserialize)]
struct Codec {
    id: String,
}

impl Container for Zarr {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn open(&self, name: &str) -> Result<ArrayEntry> {
        Ok(self.reader(name, self.header(name)?))
    }
}

impl Zarr {
    fn reader(&self, name: &str, header: ZarrHeader) -> ArrayEntry {
        let kind = header.dtype.as_str().and_then(|text| text.parse::<TypeStr>().ok());
        let Some((dtype, kind)) = kind.and_then(|kind| Some((number_type(&kind)?, kind))) else {
            return Err(format!("of the type {}, which cannot be stored", header.dtype));
        };
        let is_unknown = |codec: &&Codec| !["blosc", "zstd", "zlib", "gzip"].contains(&&*codec.id);
        let mut unknown =
            header.filters.iter().flatten().chain(header.compressor.iter().filter(is_unknown));
        if let Some(Codec { id }) = unknown.next() {
            return Err(format!(
                "encoded by {id:?}, which cannot be read; --exclude leaves it out"
            ));
        }
        let mut fill = vec![0; dtype.size().unwrap_or(1)];
        let value = match &header.fill_value {
            Json::Bool(value) => Number::Int((*value).into()),
            Json::String(text) => Number::Float(text.parse().unwrap_or(0.0)),
            other => match other.as_number().and_then(serde_json::Number::as_i128) {
                Some(whole) => Number::Int(whole),
                None => Number::Float(other.as_f64().unwrap_or(0.0)),
            },
        };
        value.write(dtype, &mut fill);
        let bytes_of =
            |sides: &[u64]| sides.iter().copied().fold(fill.len() as u64, u64::saturating_mul);
        let (Some(&rows), Some(&chunk_rows)) = (header.shape.first(), header.chunks.first()) else {
            return Err("a scalar".into());
        };
        let (row_bytes, chunk_bytes) =
            (bytes_of(&header.shape[1..]) as usize, bytes_of(&header.chunks));
        let is_swapped = kind.endianness() == Endianness::Big;
        let (store, folder, shape) = (self.store.clone(), name.into(), header.shape.clone());
        let array = ZarrArray { store, folder, header, fill, is_swapped, row_bytes, chunk_bytes };
        let reader = Box::new(BandReader::new(array, rows, row_bytes, chunk_rows));
        Ok(ArrayReader { name: name.into(), dtype, shape, reader, string_bytes: 0, chunk_bytes })
    }
}

struct ZarrArray {
    store: Arc<BTreeMap<String, Stored>>,
    folder: String,
    header: ZarrHeader,
    /// One element of a chunk that has no file.
    fill: Vec<u8>,
    is_swapped: bool,
    row_bytes: usize,
    chunk_bytes: u64,
}

/// Calls `visit` with each index from `starts` up to `ends`, the last axis changing fastest.
fn each_index(
    starts: &[u64],
    ends: &[u64],
    mut visit: impl FnMut(&[u64]) -> Result<()>,
) -> Result<()> {
    let mut index = starts.to_vec();
    loop {
        visit(&index)?;
        let Some(axis) = (0..index.len()).rfind(|&axis| index[axis] + 1 < ends[axis]) else {
            return Ok(());
        };
        index[axis] += 1;
        index[axis + 1..].copy_from_slice(&starts[axis + 1..]);
    }
}

/// The position of an element, from the index and the extent of each axis, slowest first.
fn position(axes: impl Iterator<Item = (u64, u64)>) -> usize {
    axes.fold(0, |position, (index, side)| position * side + index) as usize
}

impl ZarrArray {
    fn decode(&self, stored: &Stored) -> Result<Vec<u8>> {
        let packed = stored.read(self.chunk_bytes + self.chunk_bytes / 8 + CODEC_BYTES)?;
        let Some(Codec { id }) = &self.header.compressor else { return Ok(packed) };
        let len = self.chunk_bytes as usize;
        let mut chunk = memory::with_capacity(len + 1)?;
        let stream: Box<dyn Read> = match &**id {
            "blosc" => return blosc::decompress(&packed, len),
            "zstd" => Box::new(zstd::Decoder::with_buffer(&*packed)?),
            "zlib" => Box::new(flate2::bufread::ZlibDecoder::new(&*packed)),
            _ => Box::new(flate2::bufread::GzDecoder::new(&*packed)),
        };
        let read = stream.take(len as u64 + 1).read_to_end(&mut chunk);
        read.map(|_| chunk).map_err(|cause| unreadable(id, &cause))
    }

    fn chunk(&self, index: &[u64]) -> Result<Vec<u8>> {
        let separator = self.header.dimension_separator.as_deref().unwrap_or(".");
        let key = index.iter().map(u64::to_string).collect::<Vec<_>>().join(separator);
        let Some(stored) = self.store.get(&format!("{}/{key}", self.folder)) else {
            memory::check(self.chunk_bytes as usize)?;
            return Ok(self.fill.repeat(self.chunk_bytes as usize / self.fill.len()));
        };
        let mut chunk = self.decode(stored).at(|| format!("chunk {key}"))?;
        if chunk.len() as u64 != self.chunk_bytes {
            let (len, whole) = (chunk.len(), self.chunk_bytes);
            bail!(InvalidInput, "chunk {key} is cut off or damaged: it has {len} of {whole} bytes");
        }
        if self.is_swapped {
            chunk.chunks_exact_mut(self.fill.len()).for_each(<[u8]>::reverse);
        }
        Ok(chunk)
    }
}

impl Chunked for ZarrArray {
    fn read(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let (ZarrHeader { shape, chunks, order, .. }, size) = (&self.header, self.fill.len());
        let (mut starts, mut ends) = (vec![0; shape.len()], shape.clone());
        (starts[0], ends[0]) = (start, start + (out.len() / self.row_bytes) as u64);
        let axes = || 0..shape.len();
        let first_chunk: Vec<u64> = axes().map(|a| starts[a] / chunks[a]).collect();
        let end_chunk: Vec<u64> = axes().map(|a| ends[a].div_ceil(chunks[a])).collect();
        // The elements from this axis on are consecutive, both in a chunk and in `out`.
        let run_axis = match order {
            'C' => axes().rfind(|&a| a == 0 || chunks[a] != shape[a]).unwrap_or(0),
            _ => shape.len(),
        };
        each_index(&first_chunk, &end_chunk, |index| {
            let (chunk, corner) = (self.chunk(index)?, |a: usize| index[a] * chunks[a]);
            let from: Vec<u64> = axes().map(|a| starts[a].max(corner(a))).collect();
            let mut to: Vec<u64> = axes().map(|a| ends[a].min(corner(a) + chunks[a])).collect();
            let run =
                size * (run_axis..shape.len()).map(|a| to[a] - from[a]).product::<u64>() as usize;
            (run_axis..shape.len()).for_each(|a| to[a] = from[a] + 1);
            each_index(&from, &to, |element| {
                let in_chunk = axes().map(|a| (element[a] - corner(a), chunks[a]));
                let source =
                    if *order == 'C' { position(in_chunk) } else { position(in_chunk.rev()) };
                let target = position(axes().map(|a| (element[a] - starts[a], shape[a])));
                out[target * size..][..run].copy_from_slice(&chunk[source * size..][..run]);
                Ok(())
            })
        })
    }
}
