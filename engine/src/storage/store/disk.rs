//! The open file. redb refuses all work after one failed call, so its handle may be replaced many
//! times while this stays, with the writer's locks.

use std::fmt::{self, Debug};
use std::fs::File;
use std::io;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

use super::failure::explain_io;
use super::header::Header;
use super::rewrites::Rewrites;
use crate::model::paths::refuse_special_file;
use crate::model::{Result, bail};
use crate::system::process::Descriptor;

/// The disk is set to work after each so many bytes, instead of idling until the sync.
const WRITEBACK_BYTES: u64 = 1 << 20;

pub(super) struct Disk {
    /// Declared first, to be dropped before the file.
    descriptor: Descriptor,
    pub file: Box<dyn StorageBackend>,
    pub is_writable: bool,
    /// Whether a call of the present handle has failed.
    pub has_failed: AtomicBool,
    pub written_bytes: AtomicU64,
    /// Makes writes fail, which is the only way to stop redb's compaction.
    pub refuses_writes: AtomicBool,
}

impl Disk {
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        if path.is_dir() {
            bail!(InvalidInput, "it is a folder, and a database is one file; name a file in it");
        }
        refuse_special_file(path)?;
        let file = File::options().read(true).write(is_writable).open(path)?;
        let descriptor = Descriptor::of(&file);
        let file: Box<dyn StorageBackend> = Box::new(FileBackend::new(file));
        #[cfg(feature = "testing")]
        let file = super::intercept::intercepted(path, file);
        let (has_failed, written_bytes, refuses_writes) = Default::default();
        Ok(Self { descriptor, file, is_writable, has_failed, written_bytes, refuses_writes })
    }

    pub fn len(&self) -> Result<u64> {
        self.file.len().map_err(explain_io)
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.file.read(offset, &mut bytes).map_err(explain_io).map(|()| bytes)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // A forked child may share the descriptor, so closing that would not be enough to unlock.
        let _ = self.file.close();
    }
}

/// One redb handle's way to the disk.
pub(super) struct Access {
    disk: Arc<Disk>,
    /// A header that a dead writer left. It reads as if that writer had closed the file.
    abandoned: Option<Header>,
    /// Not kept across handles, since after a failed sync any earlier write may be lost.
    rewrites: Mutex<Rewrites>,
}

type IoResult<T> = Result<T, BackendError>;

impl Access {
    pub fn new(disk: &Arc<Disk>, abandoned: Option<Header>) -> Self {
        Self { disk: disk.clone(), abandoned, rewrites: Mutex::default() }
    }

    fn call<T>(&self, call: impl FnOnce(&dyn StorageBackend) -> IoResult<T>) -> IoResult<T> {
        call(&*self.disk.file).inspect_err(|_| self.disk.has_failed.store(true, SeqCst))
    }
}

macro_rules! forward_locks {
    ($($name:ident -> $result:ty),*) => {$(
        fn $name(&self, start: Bound<u64>, end: Bound<u64>) -> IoResult<$result> {
            self.call(|file| file.$name(start, end))
        }
    )*};
}

impl StorageBackend for Access {
    fn len(&self) -> IoResult<u64> {
        self.call(|file| file.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> IoResult<()> {
        self.call(|file| file.read(offset, out))?;
        if let Some(header) = self.abandoned.as_ref().filter(|h| offset == 0 && h.0 == *out) {
            out.copy_from_slice(&header.as_if_closed().0);
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> IoResult<()> {
        self.rewrites.lock().forget(len..u64::MAX);
        self.call(|file| file.set_len(len))
    }

    fn sync_data(&self) -> IoResult<()> {
        self.call(|file| file.sync_data())
    }

    fn write(&self, offset: u64, data: &[u8]) -> IoResult<()> {
        let before = self.disk.written_bytes.fetch_add(data.len() as u64, SeqCst);
        if before % WRITEBACK_BYTES + data.len() as u64 >= WRITEBACK_BYTES {
            self.disk.descriptor.start_writeback();
        }
        self.call(|file| match self.disk.refuses_writes.load(SeqCst) {
            true => Err(io::Error::other("interrupted").into()),
            false => self.rewrites.lock().write(offset, data, || file.write(offset, data)),
        })
    }

    fn close(&self) -> IoResult<()> {
        // No other writer may get in between two of this one's handles.
        if self.disk.is_writable { Ok(()) } else { self.disk.file.close() }
    }

    forward_locks!(try_lock_range -> bool, try_lock_shared_range -> bool, query_lock_range -> bool);
    forward_locks!(lock_range -> (), lock_shared_range -> (), unlock_range -> ());
}

impl Debug for Access {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.disk.file.fmt(formatter)
    }
}
