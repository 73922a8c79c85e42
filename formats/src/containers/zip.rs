//! The members of a ZIP archive. The ZIP library lends out only one at a time, and ours are read
//! side by side.

use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::path::Path;
use std::sync::Arc;

use engine::model::limits::{MAX_SOURCE_ARRAYS, check_source_arrays};
use engine::model::paths::refuse_special_file;
use engine::model::{Context, Result, bail};
use flate2::CrcReader;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder};
use zip::{CompressionMethod, ZipArchive};

use crate::containers::{SourceFile, open_file};
use crate::errors::unreadable;

/// Deflate cannot do better.
const MAX_INFLATION: u64 = 1032;

#[derive(Clone, Copy, PartialEq)]
enum ZipPacking {
    Stored,
    Deflated,
    /// A file of its own, which checks its own checksum.
    Gzip,
}

#[derive(Clone)]
pub(super) struct ZipMember {
    path: Arc<Path>,
    offset: u64,
    stored_bytes: u64,
    /// No more than its stored bytes can hold.
    pub bytes: u64,
    crc: u32,
    packing: ZipPacking,
}

pub(super) type MemberStream = CrcReader<Box<dyn Read + Send>>;

pub(super) fn members(path: &Path, container: &str) -> Result<Vec<(String, ZipMember)>> {
    let unreadable = |cause| unreadable(container, &cause);
    let mut archive = ZipArchive::new(BufReader::new(open_file(path)?)).map_err(unreadable)?;
    check_source_arrays(archive.len(), MAX_SOURCE_ARRAYS)?;
    let (mut members, file_bytes, path) = (Vec::new(), path.metadata()?.len(), Arc::from(path));
    for index in 0..archive.len() {
        let file = archive.by_index_raw(index).map_err(unreadable)?;
        let name = file.name().map_err(unreadable)?;
        if name.starts_with("__MACOSX/") {
            continue;
        }
        let (packing, inflation) = match file.compression() {
            CompressionMethod::Stored if !file.encrypted() => (ZipPacking::Stored, 1),
            CompressionMethod::Deflated if !file.encrypted() => {
                (ZipPacking::Deflated, MAX_INFLATION)
            }
            _ => bail!(InvalidInput, "{name:?} is encrypted, or compressed as NumPy does not"),
        };
        // The directory's sizes are only claims too.
        let stored_bytes = file.compressed_size().min(file_bytes);
        let member = ZipMember {
            path: Arc::clone(&path),
            offset: file.data_start().unwrap_or(0),
            stored_bytes,
            bytes: file.size().min(stored_bytes.saturating_mul(inflation)),
            crc: file.crc32(),
            packing,
        };
        members.push((name.into(), member));
    }
    Ok(members)
}

pub(crate) fn member_names(path: &Path) -> Result<impl Iterator<Item = String>> {
    Ok(members(path, "NPZ")?.into_iter().map(|member| member.0))
}

impl ZipMember {
    pub fn gzip_file(path: &Path) -> Result<Self> {
        refuse_special_file(path).at(|| path.display())?;
        let stored_bytes = path.metadata()?.len();
        let (bytes, packing) = (stored_bytes.saturating_mul(MAX_INFLATION), ZipPacking::Gzip);
        Ok(Self { path: path.into(), offset: 0, stored_bytes, bytes, crc: 0, packing })
    }

    /// Whether it is not compressed.
    pub fn is_stored(&self) -> bool {
        self.packing == ZipPacking::Stored
    }

    /// Its bytes as they are in the file, from `start` on.
    pub fn stored_from(&self, start: u64) -> Result<Take<SourceFile>> {
        let mut file = open_file(&self.path)?;
        file.seek(SeekFrom::Start(self.offset.saturating_add(start)))?;
        Ok(file.take(self.stored_bytes.saturating_sub(start)))
    }

    pub fn open(&self) -> Result<MemberStream> {
        let stored = BufReader::with_capacity(64 << 10, self.stored_from(0)?);
        Ok(CrcReader::new(match self.packing {
            ZipPacking::Stored => Box::new(stored),
            ZipPacking::Deflated => Box::new(DeflateDecoder::new(stored)),
            ZipPacking::Gzip => Box::new(MultiGzDecoder::new(stored)),
        }))
    }

    /// Checks a stream of which all that matters has been read.
    pub fn finish(&self, stream: &mut MemberStream) -> Result<()> {
        io::copy(stream, &mut io::sink()).map_err(|cause| unreadable("compressed data", &cause))?;
        if self.packing != ZipPacking::Gzip && stream.crc().sum() != self.crc {
            bail!(InvalidInput, "its checksum does not match, so the file is damaged");
        }
        Ok(())
    }
}
