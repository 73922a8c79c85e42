//! The open file.

use std::fs::File;
use std::io;
use std::ops::{Bound, Range};
use std::path::{Path, PathBuf};

use redb::StorageBackend;
use redb::backends::FileBackend;

use super::mount::{is_not_offered, try_sync_folder_of};
use super::scattered::Scattered;
use crate::model::paths::refuse_special_file;
use crate::model::{Error, Result, bail, error, memory};
use crate::system::process::Descriptor;

/// The bytes that a writer locks. They are those that redb locks in a file of format 1.
const WRITER_BYTES: Range<u64> = 1 << 62..(1 << 62) + 896;
const ZEROS_PER_WRITE: u64 = 1 << 20;

pub(super) struct Disk {
    /// Declared first, to be dropped before the file.
    pub descriptor: Descriptor,
    /// redb's portable calls, of which tests have a version of their own.
    file: Box<dyn StorageBackend>,
    /// `None` if a test stands in for the file.
    pub scattered: Option<Scattered>,
    path: PathBuf,
    /// The file, opened again. It holds no lock, since a map would keep that alive in a fork.
    identity: same_file::Handle,
}

impl Disk {
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        if path.is_dir() {
            bail!(InvalidInput, "it is a folder, and a database is one file; name a file in it");
        }
        refuse_special_file(path)?;
        let identity = same_file::Handle::from_path(path)?;
        let file = File::options().read(true).write(is_writable).open(path)?;
        if same_file::Handle::from_file(file.try_clone()?)? != identity {
            return Self::open(path, is_writable);
        }
        let descriptor = Descriptor::of(&file);
        let file: Box<dyn StorageBackend> = Box::new(FileBackend::new(file));
        let scattered = Some(Scattered::new(identity.as_file().try_clone()?));
        #[cfg(feature = "testing")]
        let (file, scattered) = match super::intercept::of(path) {
            Some(wrap) => (wrap(file), None),
            None => (file, scattered),
        };
        Ok(Self { descriptor, file, scattered, path: std::path::absolute(path)?, identity })
    }

    /// The same file with locks of its own, unless it has been moved.
    pub fn reopen(&self) -> Option<FileBackend> {
        let file = File::open(&self.path).ok()?;
        let is_same = same_file::Handle::from_file(file.try_clone().ok()?).ok()? == self.identity;
        is_same.then(|| FileBackend::new(file))
    }

    pub fn len(&self) -> Result<u64> {
        self.file.len().map_err(explain)
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = memory::zeroed(len)?;
        self.read_into(offset, &mut bytes).map(|()| bytes)
    }

    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read(offset, out).map_err(explain)
    }

    /// As much of `bytes` as the file has, with zeros for each page that cannot be read.
    pub fn read_leniently(&self, bytes: Range<u64>) -> Result<Vec<u8>> {
        let mut all =
            memory::zeroed(bytes.end.min(self.len()?).saturating_sub(bytes.start) as usize)?;
        if self.read_into(bytes.start, &mut all).is_err() {
            let to_boundary = (4096 - bytes.start as usize % 4096).min(all.len());
            let (first, rest) = all.split_at_mut(to_boundary);
            let mut offset = bytes.start;
            for page in [first].into_iter().chain(rest.chunks_mut(4096)) {
                let _ = self.read_into(offset, page).inspect_err(|_| page.fill(0));
                offset += page.len() as u64;
            }
        }
        Ok(all)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write(offset, bytes).map_err(explain)
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(explain)
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(explain)
    }

    /// Makes those of `bytes` that the file has zeros, which take no room if the system allows.
    pub fn erase(&self, bytes: Range<u64>) -> Result<()> {
        let bytes = bytes.start..bytes.end.min(self.len()?);
        if bytes.is_empty() || (self.scattered.is_some() && self.descriptor.punch_hole(&bytes)) {
            return Ok(());
        }
        for start in bytes.clone().step_by(ZEROS_PER_WRITE as usize) {
            let present = self.read(start, ZEROS_PER_WRITE.min(bytes.end - start) as usize)?;
            if present.iter().any(|&byte| byte != 0) {
                self.write(start, &vec![0; present.len()])?;
            }
        }
        Ok(())
    }

    /// `None` if the file system has no locks.
    pub fn try_lock_for_writing(&self) -> Result<Option<bool>> {
        let (start, end) = bounds(WRITER_BYTES);
        match self.file.try_lock_range(start, end).map_err(io::Error::from) {
            Err(error) if is_not_offered(&error) => Ok(None),
            taken => taken.map(Some).map_err(explain),
        }
    }

    /// Any other failure, such as a folder that may not be listed, says nothing of the file system.
    pub fn can_sync_folder(&self) -> bool {
        let sync = || try_sync_folder_of(&self.path.canonicalize()?);
        self.scattered.is_none() || sync().unwrap_or(true)
    }

    pub fn is_at(&self, path: &Path) -> bool {
        same_file::Handle::from_path(path).is_ok_and(|found| found == self.identity)
    }

    /// Whether another opening of the file has locked any of `bytes`.
    pub fn is_locked(&self, bytes: Range<u64>) -> Result<bool> {
        let (start, end) = bounds(bytes);
        self.file.query_lock_range(start, end).map_err(explain)
    }

    /// A forked child may share the descriptor, so closing that would not be enough.
    pub fn unlock(&self) {
        let _ = self.file.close();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.unlock();
    }
}

pub(super) fn bounds(bytes: Range<u64>) -> (Bound<u64>, Bound<u64>) {
    (Bound::Included(bytes.start), Bound::Excluded(bytes.end))
}

fn explain(error: impl Into<io::Error>) -> Error {
    match error.into() {
        error if error.kind() == io::ErrorKind::UnexpectedEof => {
            error!(Corrupt, "the file is cut off")
        }
        error => error.into(),
    }
}
