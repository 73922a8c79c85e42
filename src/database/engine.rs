//! Opening, committing and closing.
//!
//! Locks are taken in this order: the catalog, the list of tables, tables by number, samplers.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard, RwLock, RwLockWriteGuard};

use super::catalog::Catalog;
use super::follow::Follower;
use super::{Freshness, OpenOptions};
use crate::column::Outbox;
use crate::error::{Context, Error, Result, bail};
use crate::limits::check_name;
use crate::process::Origin;
use crate::rows::Layout;
use crate::storage::{Storage, Workers};
use crate::store::records::{ROOT, RootRecord, TableRecord};
use crate::store::{Blob, Store};
use crate::table::{IdSpace, MAX_TABLES, TableCore, TableOptions, TableState};

pub(crate) struct Engine {
    pub path: PathBuf,
    pub storage: Arc<Storage>,
    pub catalog: Mutex<Catalog>,
    pub tables: RwLock<Vec<Arc<TableCore>>>,
    /// Held for the whole of an import, since the file has room for one import's journal.
    pub importing: Mutex<()>,
    /// `None` for the writer.
    pub(super) follower: Option<Follower>,
    /// A write that failed. Memory and file may disagree after it, so nothing more is done.
    failure: OnceLock<Error>,
    pub origin: Origin,
    is_closed: AtomicBool,
    /// Whether the file records that this writer has it open.
    is_announced: AtomicBool,
}

/// Every table, held still.
pub(super) struct Moment<'a> {
    pub tables: &'a [Arc<TableCore>],
    pub states: Vec<RwLockWriteGuard<'a, TableState>>,
}

impl Moment<'_> {
    /// Makes this moment the catalog's, and hands over what the file lacks for it.
    pub fn capture(&mut self, catalog: &mut Catalog, outbox: &mut Outbox) {
        let tables = self.tables.iter().zip(&mut self.states);
        catalog
            .set_tables(tables.map(|(table, state)| state.capture(&table.name, outbox)).collect());
        catalog.spilled.clear();
    }
}

impl Engine {
    pub(super) fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        let workers = Workers::new(options.threads)?;
        let store =
            if options.read_only { Store::open_reader(path) } else { Store::open_writer(path) }?;
        let root: RootRecord = store.snapshot()?.record(ROOT)?;
        let engine = Self {
            path: path.into(),
            storage: Storage::new(store, options.cache_bytes, workers, root.next_series)?,
            catalog: Mutex::default(),
            tables: RwLock::default(),
            importing: Mutex::default(),
            follower: options.read_only.then(Follower::new),
            failure: OnceLock::new(),
            origin: Origin::default(),
            is_closed: false.into(),
            is_announced: false.into(),
        };
        match &engine.follower {
            Some(follower) => engine.follow(follower)?,
            None => engine.load(root, options.keep_open)?,
        }
        Ok(engine)
    }

    fn load(&self, mut root: RootRecord, keep_open: bool) -> Result<()> {
        let snapshot = self.storage.store.snapshot()?;
        for record in &root.tables {
            let mut state = TableState::new(&self.storage, record.settings.clone());
            state.load(record, &snapshot).at(|| table_place(record))?;
            state.resume_writing(record, keep_open);
            self.create_table(&mut self.tables.write(), &record.name, state)?;
        }
        // The last writer crashed, so ids that it gave out may be given out again.
        root.epoch += u64::from(root.writer_is_open);
        *self.catalog.lock() = Catalog::load(root, &snapshot)?;
        Ok(())
    }

    pub(super) fn create_table(
        &self,
        tables: &mut Vec<Arc<TableCore>>,
        name: &str,
        state: TableState,
    ) -> Result<Arc<TableCore>> {
        if tables.len() == MAX_TABLES {
            bail!(InvalidInput, "a database can have at most {MAX_TABLES} tables");
        }
        if tables.iter().any(|table| table.name == name) {
            bail!(InvalidInput, "another thread has just made a table of this name");
        }
        let (ids, capacity) = (IdSpace::of_table(tables.len()), state.settings.capacity);
        Ok(tables
            .push_mut(TableCore { name: name.into(), ids, capacity, state: state.into() }.into())
            .clone())
    }

    pub fn find_table(&self, name: &str) -> Option<Arc<TableCore>> {
        self.tables.read().iter().find(|table| table.name == name).cloned()
    }

    /// Gets or creates a table.
    pub fn table(&self, name: &str, options: TableOptions) -> Result<Arc<TableCore>> {
        self.catch_up(Freshness::Latest)?;
        let get_or_create = || {
            check_name("table", name)?;
            let settings = options.to_settings()?;
            let mut tables = self.tables.write();
            let table = match tables.iter().find(|table| table.name == name) {
                Some(table) => table.clone(),
                None if self.follower.is_some() => {
                    let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
                    bail!(NotFound, "there is no such table, only {names:?}");
                }
                None => {
                    self.create_table(&mut tables, name, TableState::new(&self.storage, settings))?
                }
            };
            let mut state = table.state.write();
            // A mistyped name is found only at the first write, and must be open to correction.
            if let (Some(names), None, None) = (&options.mutable, &state.rows, &state.attachment) {
                state.settings.mutable.clone_from(names);
            }
            options.check_against(&state.settings)?;
            match (options.schema, state.schema()) {
                (Some(given), Some(stored)) if !given.agrees_with(stored) => {
                    bail!(InvalidInput, "its fields are {stored}, but {given} were given")
                }
                (Some(given), None) if self.follower.is_none() && state.attachment.is_none() => {
                    state.set_layout(Layout::new(given))?
                }
                _ => {}
            }
            Ok(table.clone())
        };
        get_or_create().at(|| self.place_of_table(name))
    }

    /// How an error names a table.
    pub fn place_of_table(&self, name: &str) -> String {
        format!("{}: table {name:?}", self.path.display())
    }

    /// Comes before any lock is taken, since in a forked child it may never be free.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.origin.is_ancestor() {
            bail!(
                Closed,
                "{}: it was opened before this process was forked; a child can open it again read-only, and only one process can write",
                self.path.display()
            );
        }
        Ok(())
    }

    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.check_process()?;
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        if self.is_closed.load(SeqCst) {
            bail!(Closed, "{}: the database is closed", self.path.display());
        }
        Ok(())
    }

    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        if self.follower.is_some() {
            bail!(ReadOnly, "{}: the database is open read-only", self.path.display());
        }
        self.check_usable()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Comes before the first id is given out, so that a crash after that raises the epoch.
    #[inline]
    pub(super) fn announce(&self) -> Result<()> {
        if !self.is_announced.load(SeqCst) {
            let mut catalog = self.lock_catalog()?;
            catalog.touch();
            self.write_blobs(&mut catalog, &[])?;
            self.is_announced.store(true, SeqCst);
        }
        Ok(())
    }

    /// The right to write to the file.
    pub fn lock_catalog(&self) -> Result<MutexGuard<'_, Catalog>> {
        self.check_process()?;
        let catalog = self.catalog.lock();
        self.check_writable().map(|()| catalog)
    }

    pub(super) fn at_one_moment<T>(&self, act: impl FnOnce(&mut Moment<'_>) -> T) -> T {
        let tables = self.tables.read();
        let states = tables.iter().map(|table| table.state.write()).collect();
        act(&mut Moment { tables: &tables, states })
    }

    pub fn commit(&self) -> Result<()> {
        match self.follower {
            Some(_) => self.check_usable(),
            None => self.commit_with(&mut *self.lock_catalog()?),
        }
    }

    /// Tables are held only while their changes are taken, not while those are encoded or written.
    pub fn commit_with(&self, catalog: &mut Catalog) -> Result<()> {
        let mut outbox = Outbox::default();
        self.at_one_moment(|moment| moment.capture(catalog, &mut outbox));
        self.write(catalog, outbox)
    }

    /// Writes sealed chunks without committing the steps in them.
    pub fn spill(&self) -> Result<()> {
        let mut catalog = self.lock_catalog()?;
        let mut outbox = Outbox::default();
        self.tables.read().iter().for_each(|table| table.state.write().spill(&mut outbox));
        catalog.spilled = outbox.in_use().to_vec();
        self.write(&mut catalog, outbox)
    }

    pub(super) fn write(&self, catalog: &mut Catalog, outbox: Outbox<'_>) -> Result<()> {
        self.write_or_close(catalog, outbox, false)
    }

    fn write_or_close(
        &self,
        catalog: &mut Catalog,
        mut outbox: Outbox,
        closing: bool,
    ) -> Result<()> {
        let blobs = match outbox.len() {
            0 => Ok(Vec::new()),
            _ => self.storage.workers.run(|| outbox.encode()),
        };
        blobs
            .and_then(|blobs| catalog.write(&self.storage, &blobs, closing))
            .map_err(|cause| self.fail(cause))?;
        outbox.settle();
        Ok(())
    }

    /// Writes blobs that are already encoded, with the catalog's changes.
    pub fn write_blobs(&self, catalog: &mut Catalog, blobs: &[Blob<'_>]) -> Result<()> {
        catalog.write(&self.storage, blobs, false).map_err(|cause| self.fail(cause))
    }

    pub(super) fn fail(&self, cause: Error) -> Error {
        let path = self.path.display();
        let place = format!("{path}: a write failed, so reopen it to go on from its last commit");
        self.failure.get_or_init(|| cause.at(place)).clone()
    }

    pub fn disk_bytes(&self) -> Result<u64> {
        let metadata = std::fs::metadata(&self.path).at(|| self.path.display())?;
        #[cfg(unix)]
        return Ok(std::os::unix::fs::MetadataExt::blocks(&metadata) * 512);
        #[cfg(not(unix))]
        return Ok(metadata.len());
    }

    pub(super) fn close(&self) -> Result<()> {
        let mut catalog = self.catalog.lock();
        if self.is_closed.swap(true, SeqCst) {
            return Ok(());
        }
        let mut outbox = Outbox::default();
        let is_sound_writer = self.follower.is_none() && self.failure.get().is_none();
        self.at_one_moment(|moment| {
            if is_sound_writer {
                moment.capture(&mut catalog, &mut outbox);
            }
            for state in &mut moment.states {
                state.attachment = None;
                state.clear();
            }
        });
        if is_sound_writer {
            // A failure is kept, and reported below.
            let _ = self.write_or_close(&mut catalog, outbox, true);
        }
        let closed = self.storage.store.close().at(|| self.path.display());
        self.failure.get().map_or(closed, |failure| Err(failure.clone()))
    }
}

pub(super) fn table_place(record: &TableRecord) -> String {
    format!("table {:?}", record.name)
}
