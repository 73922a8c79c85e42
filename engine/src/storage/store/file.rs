//! Opening and closing the file, and carrying on after a failed read or write.

use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use redb::{ConcurrencyMode, DatabaseError, ReadTransaction, ReadableDatabase};

use super::disk::{Access, Disk};
use super::failure::{contain, explain, explain_io};
use super::header::{Header, read_witness, write_witness};
use super::snapshot::Snapshot;
use super::structure;
use super::transaction::{Transaction, check_header};
use crate::model::{Error, ErrorKind, Result, bail, error};

/// Chunks have a cache of their own, so redb's needs to hold little more than branch pages.
const REDB_CACHE_BYTES: usize = 4 << 20;
/// How long to wait for another process that may be about to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum Handle {
    Writer(redb::Database),
    /// Also a writer's, for as long as the disk refuses even the write that opening takes.
    Reader(redb::ReadOnlyDatabase),
    Failed(Error),
}

impl Handle {
    fn writer(disk: &Arc<Disk>) -> Result<Self> {
        let access = Access::new(disk, None);
        contain(|| builder().create_with_backend(access).map(Self::Writer).map_err(explain))
    }

    fn reader(disk: &Arc<Disk>) -> Result<Self> {
        let mut abandoned = None;
        contain(|| {
            loop {
                let access = Access::new(disk, abandoned.clone());
                match builder().open_read_only_with_backend(access) {
                    // redb wants a repair after a writer's crash, but reading needs none.
                    Err(DatabaseError::RepairAborted) => abandoned = Some(Header::read(disk)?),
                    opened => return opened.map(Self::Reader).map_err(explain),
                }
                // The writer may have died before its last sync. A read-only disk refuses this.
                let _ = disk.file.sync_data();
            }
        })
    }

    pub fn begin_read(&self) -> Result<ReadTransaction> {
        match self {
            Self::Writer(database) => database.begin_read().map_err(explain),
            Self::Reader(database) => database.begin_read().map_err(explain),
            Self::Failed(cause) => Err(cause.clone()),
        }
    }

    pub fn close(self) -> Result<()> {
        contain(|| match self {
            Self::Writer(database) => database.close().map_err(explain),
            Self::Reader(database) => database.close().map_err(explain),
            Self::Failed(_) => Ok(()),
        })
    }
}

pub(super) struct Open {
    pub handle: Handle,
    pub disk: Arc<Disk>,
}

impl Open {
    fn is_fit(&self, to_write: bool) -> bool {
        !self.disk.has_failed.load(SeqCst)
            && match self.handle {
                Handle::Writer(_) => true,
                Handle::Reader(_) => !to_write,
                Handle::Failed(_) => false,
            }
    }

    /// Replaces a handle that is not fit. If it cannot write after that, it may still read.
    pub fn mend(&mut self, to_write: bool) -> Result<()> {
        if to_write && !self.disk.is_writable {
            bail!(ReadOnly, "the database is open read-only");
        }
        if self.is_fit(to_write) {
            return Ok(());
        }
        // The failure has been reported to whoever met it.
        let _ = std::mem::replace(&mut self.handle, Handle::Failed(closed())).close();
        let reopen = |open: fn(&Arc<Disk>) -> Result<Handle>| {
            self.disk.has_failed.store(false, SeqCst);
            open(&self.disk)
        };
        let refusal = match to_write.then(|| reopen(Handle::writer)).transpose() {
            Ok(Some(writer)) => {
                self.handle = writer;
                return Ok(());
            }
            other => other.map(drop),
        };
        self.handle = reopen(Handle::reader).unwrap_or_else(Handle::Failed);
        refusal
    }
}

#[derive(Default)]
pub(crate) struct Store(pub(super) RwLock<Option<Open>>);

impl Store {
    pub fn open_writer(path: &Path) -> Result<Self> {
        Self::open(path, true)
    }

    pub fn open_reader(path: &Path) -> Result<Self> {
        Self::open(path, false)
    }

    /// Whether any process has the file open as a database.
    pub fn is_in_use(path: &Path) -> Result<bool> {
        let file = &Disk::open(path, false)?.file;
        file.query_lock_range(Bound::Unbounded, Bound::Unbounded).map_err(explain_io)
    }

    fn open(path: &Path, is_writable: bool) -> Result<Self> {
        let disk = Arc::new(Disk::open(path, is_writable)?);
        structure::check(&disk)?;
        let witness = read_witness(&disk);
        let handle = patiently(LOCK_PATIENCE, || match is_writable {
            // A failed attempt must not keep locks that the next would wait for elsewhere.
            true => Handle::writer(&disk).inspect_err(|_| drop(disk.file.close())),
            false => Handle::reader(&disk),
        })?;
        let store = Self(RwLock::new(Some(Open { handle, disk })));
        contain(|| store.reading(|handle| check_header(&handle.begin_read()?, witness)))?;
        Ok(store)
    }

    fn fit(&self, to_write: bool) -> Result<MappedRwLockReadGuard<'_, Open>> {
        let mut open = self.0.read();
        if open.as_ref().is_some_and(|open| !open.is_fit(to_write)) {
            drop(open);
            let mut exclusive = self.0.write();
            exclusive.as_mut().map(|open| open.mend(to_write)).transpose()?;
            open = RwLockWriteGuard::downgrade(exclusive);
        }
        RwLockReadGuard::try_map(open, Option::as_ref).map_err(|_| closed())
    }

    /// Runs `read`, and after an I/O error once more, where no failing write can spoil it.
    pub(super) fn reading<T>(&self, read: impl Fn(&Handle) -> Result<T>) -> Result<T> {
        match self.fit(false).and_then(|open| read(&open.handle)) {
            Err(cause) if cause.kind() == ErrorKind::Io => {
                let mut exclusive = self.0.write();
                let open = exclusive.as_mut().ok_or_else(closed)?;
                open.mend(false).and_then(|()| read(&open.handle))
            }
            other => other,
        }
    }

    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        self.reading(|handle| Snapshot::new(self, handle))
    }

    /// Applies `change` atomically. It is durable on return, and may be even after a failure.
    pub fn write(&self, change: impl FnOnce(&mut Transaction<'_>) -> Result<()>) -> Result<()> {
        let open = self.fit(true)?;
        let Handle::Writer(database) = &open.handle else { return Err(closed()) };
        let commit =
            contain(|| Transaction::run(database.begin_write().map_err(explain)?, change))?;
        write_witness(&open.disk, commit);
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        let Some(open) = self.0.write().take() else { return Ok(()) };
        // A spoilt handle only repeats its failure. The file is then as after a crash.
        let is_spoilt = open.disk.has_failed.load(SeqCst);
        let closed = open.handle.close();
        // Snapshots may outlive this, and with them the disk.
        let _ = open.disk.file.close();
        if is_spoilt { Ok(()) } else { closed }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

pub(super) fn closed() -> Error {
    error!(Closed, "the database is closed")
}

pub(super) fn builder() -> redb::Builder {
    let mut builder = redb::Builder::new();
    builder.set_cache_size(REDB_CACHE_BYTES).set_concurrency_mode(ConcurrencyMode::SingleWriter);
    builder
}

pub(super) fn patiently<T>(
    patience: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(cause) if cause.kind() == ErrorKind::Locked && start.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(20));
            }
            other => return other,
        }
    }
}
