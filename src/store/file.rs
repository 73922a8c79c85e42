//! Creating, opening, repairing and closing the file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use redb::backends::FileBackend;
use redb::{ConcurrencyMode, DatabaseError, ReadTransaction, ReadableDatabase};

use super::records::{ROOT, RootRecord};
use super::transaction::check_format;
use super::{Snapshot, Transaction};
use crate::error::{Error, Result, bail, error};
use crate::process::{ClosedInChildren, Descriptor};

/// Chunks have a cache of their own, so redb's needs to hold little more than branch pages.
const REDB_CACHE_BYTES: usize = 4 << 20;
const REDB_RECOVERY_REQUIRED: u8 = 2;
/// How long to wait for another process that may only be repairing the file.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum Handle {
    Writer(redb::Database),
    Reader(redb::ReadOnlyDatabase),
}

impl Handle {
    pub fn begin_read(&self) -> Result<ReadTransaction> {
        Ok(match self {
            Self::Writer(database) => database.begin_read().map_err(explain)?,
            Self::Reader(database) => database.begin_read().map_err(explain)?,
        })
    }
}

pub(crate) struct Store(RwLock<Option<(ClosedInChildren, Handle)>>);

impl Store {
    /// Makes an empty database unless there is a file with something in it.
    pub fn create_if_absent(path: &Path) -> Result<()> {
        let is_empty_file = match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() && metadata.len() == 0 => true,
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            other => return Ok(other.map(drop)?),
        };
        let path = if is_empty_file { fs::canonicalize(path)? } else { std::path::absolute(path)? };
        // Of two processes that find an empty file, the second must not replace the first's.
        let empty_file = is_empty_file.then(|| File::open(&path)).transpose()?;
        if let Some(file) =
            empty_file.as_ref().filter(|file| file.metadata().is_ok_and(|m| m.len() == 0))
        {
            file.lock()?;
        }
        if is_empty_file && fs::metadata(&path)?.len() > 0 {
            return Ok(());
        }
        let folder = path.parent().unwrap_or(&path);
        if !folder.is_dir() {
            bail!(MissingFile, "the folder {} does not exist", folder.display());
        }
        // Built under another name, so that a kill cannot leave half a database at `path`.
        let draft = tempfile::Builder::new()
            .prefix(".replaydb-")
            .make_in(folder, |path| File::create_new(path))?
            .into_temp_path();
        let database = builder().create(&draft).map_err(explain)?;
        Transaction::run(database.begin_write().map_err(explain)?, |transaction| {
            transaction.put_record(ROOT, &RootRecord::default())
        })?;
        database.close().map_err(explain)?;
        let published =
            if is_empty_file { draft.persist(&path) } else { draft.persist_noclobber(&path) };
        match published {
            Err(race) if race.error.kind() == io::ErrorKind::AlreadyExists => {}
            other => other.map_err(|failure| failure.error)?,
        }
        sync_folder_of(&path)
    }

    pub fn open_writer(path: &Path) -> Result<Self> {
        // Given an empty file, redb would make a database of its own.
        if fs::metadata(path)?.len() == 0 {
            bail!(InvalidInput, "not a replaydb database");
        }
        Self::checked(patiently(|| {
            let file = File::options().read(true).write(true).open(path)?;
            Ok((
                Descriptor::of(&file),
                Handle::Writer(builder().create_with_backend(FileBackend::new(file))?),
            ))
        })?)
    }

    pub fn open_reader(path: &Path) -> Result<Self> {
        check_length(path)?;
        let open = || {
            let file = File::open(path)?;
            let descriptor = Descriptor::of(&file);
            let database = builder().open_read_only_with_backend(FileBackend::new(file))?;
            Ok((descriptor, Handle::Reader(database)))
        };
        Self::checked(patiently(|| match open() {
            // The last writer crashed, and only a writable open can repair the file.
            Err(DatabaseError::RepairAborted) => {
                builder().open(path)?.close()?;
                open()
            }
            other => other,
        })?)
    }

    fn checked((descriptor, handle): (Descriptor, Handle)) -> Result<Self> {
        check_format(&handle.begin_read()?)?;
        Ok(Self(RwLock::new(Some((descriptor.close_in_children(), handle)))))
    }

    fn handle(&self) -> Result<MappedRwLockReadGuard<'_, Handle>> {
        RwLockReadGuard::try_map(self.0.read(), |open| open.as_ref().map(|open| &open.1))
            .map_err(|_| error!(Closed, "the database is closed"))
    }

    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        Snapshot::new(self.handle()?)
    }

    /// Applies `change` atomically. It is durable on return.
    pub fn write(&self, change: impl FnOnce(&mut Transaction<'_>) -> Result<()>) -> Result<()> {
        match &*self.handle()? {
            Handle::Writer(database) => {
                // redb can panic on a damaged page. As an error, that stops all further commits.
                let run = AssertUnwindSafe(|| {
                    Transaction::run(database.begin_write().map_err(explain)?, change)
                });
                catch_unwind(run)
                    .unwrap_or_else(|_| bail!(Corrupt, "a page of the file is damaged"))
            }
            Handle::Reader(_) => bail!(ReadOnly, "the database is open read-only"),
        }
    }

    pub fn close(&self) -> Result<()> {
        match self.0.write().take().map(|open| open.1) {
            Some(Handle::Writer(database)) => database.close().map_err(explain),
            Some(Handle::Reader(database)) => database.close().map_err(explain),
            None => Ok(()),
        }
    }
}

/// Makes a rename to `path` durable.
pub(crate) fn sync_folder_of(path: &Path) -> Result<()> {
    if let Some(folder) = std::path::absolute(path)?.parent().filter(|_| cfg!(unix)) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}

fn builder() -> redb::Builder {
    let mut builder = redb::Builder::new();
    builder.set_cache_size(REDB_CACHE_BYTES).set_concurrency_mode(ConcurrencyMode::SingleWriter);
    builder
}

/// redb compares the file's length with its header only when it opens for writing.
fn check_length(path: &Path) -> Result<()> {
    let header = || -> Option<[u32; 8]> {
        let mut header = [0u32; 8];
        File::open(path).ok()?.read_exact(bytemuck::cast_slice_mut(&mut header)).ok()?;
        header[0].to_le_bytes().eq(b"redb").then_some(header)
    };
    let Some(before) = header() else { return Ok(()) };
    let [.., page_bytes, region_header, region_data, regions, trailing] = before.map(u128::from);
    let last_region = if trailing > 0 { region_header + trailing } else { 0 };
    let expected = page_bytes * (1 + regions * (region_header + region_data) + last_region);
    let len = fs::metadata(path)?.len();
    // While a writer is open, or after its crash, redb goes by the length and not by the header.
    let is_closed = before[2].to_le_bytes()[1] & REDB_RECOVERY_REQUIRED == 0;
    if is_closed && u128::from(len) < expected && header() == Some(before) {
        bail!(Corrupt, "the file is cut off: it has {len} bytes of {expected}");
    }
    Ok(())
}

fn patiently<T>(open: impl Fn() -> Result<T, DatabaseError>) -> Result<T> {
    let start = Instant::now();
    loop {
        match open() {
            Err(DatabaseError::DatabaseAlreadyOpen) if start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(20));
            }
            other => return other.map_err(explain),
        }
    }
}

/// Not a `From`, which would make redb's types part of the public API.
pub(super) fn explain(error: impl Into<redb::Error>) -> Error {
    match error.into() {
        redb::Error::DatabaseAlreadyOpen => error!(
            Locked,
            "another process has it open for writing; a database has one writer at a time, and \
             any number of read-only processes"
        ),
        redb::Error::Io(error) => match error.kind() {
            io::ErrorKind::InvalidData => error!(InvalidInput, "not a replaydb database"),
            io::ErrorKind::UnexpectedEof => error!(Corrupt, "the file is cut off"),
            _ => error.into(),
        },
        redb::Error::Corrupted(cause) => error!(Corrupt, "the file is damaged or cut off: {cause}"),
        other => error!(Io, "{other}"),
    }
}
