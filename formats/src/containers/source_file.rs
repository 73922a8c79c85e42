//! The one way in which a source's files are opened.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use bytes::Bytes;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};

use crate::fetch::FetchedFile;

pub(crate) enum SourceFile {
    Local(File),
    Fetched(FetchedFile),
}

/// Opened in any other way, a file of a URL has only zeros, unless it is [`crate::fetch::OnDisk`].
pub(crate) fn open_file(path: &Path) -> io::Result<SourceFile> {
    match FetchedFile::open(path) {
        Some(file) => Ok(SourceFile::Fetched(file)),
        None => File::open(path).map(SourceFile::Local),
    }
}

impl SourceFile {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::Local(file) => Ok(file.metadata()?.len()),
            Self::Fetched(file) => Ok(file.size()),
        }
    }

    /// A local one shares its position with this one.
    fn copy_at(&self, start: u64) -> io::Result<Self> {
        let mut copy = match self {
            Self::Local(file) => Self::Local(file.try_clone()?),
            Self::Fetched(file) => Self::Fetched(file.clone()),
        };
        copy.seek(SeekFrom::Start(start)).map(|_| copy)
    }
}

impl Read for SourceFile {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Local(file) => file.read(out),
            Self::Fetched(file) => file.read(out),
        }
    }
}

impl Seek for SourceFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        match self {
            Self::Local(file) => file.seek(to),
            Self::Fetched(file) => file.seek(to),
        }
    }
}

impl Length for SourceFile {
    fn len(&self) -> u64 {
        self.size().unwrap_or(0)
    }
}

impl ChunkReader for SourceFile {
    type T = BufReader<Self>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(BufReader::new(self.copy_at(start)?))
    }

    fn get_bytes(&self, start: u64, len: usize) -> ParquetResult<Bytes> {
        match self {
            Self::Local(file) => file.get_bytes(start, len),
            Self::Fetched(file) if start.saturating_add(len as u64) > file.size() => {
                Err(ParquetError::EOF(format!("it lacks the {len} bytes from byte {start}")))
            }
            Self::Fetched(_) => {
                let mut bytes = vec![0; len];
                self.copy_at(start)?.read_exact(&mut bytes)?;
                Ok(bytes.into())
            }
        }
    }
}
