//! An open database: its tables, its catalog, and whether it can be used.
//!
//! Locks are taken in this order: the catalog, the list of tables, tables by number, samplers.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::catalog::Catalog;
use super::follow::Follower;
use super::lineage::place_of;
use super::{Freshness, OpenOptions};
use crate::column::Outbox;
use crate::error::{Context, Error, Result, bail};
use crate::limits::check_name;
use crate::process::Origin;
use crate::rows::Layout;
use crate::storage::{Storage, Workers};
use crate::store::Store;
use crate::store::records::{ROOT, RootRecord, TableRecord};
use crate::table::{Authorship, IdSpace, MAX_TABLES, TableCore, TableOptions, TableState};

pub(crate) struct Engine {
    pub path: PathBuf,
    pub storage: Arc<Storage>,
    pub catalog: Mutex<Catalog>,
    pub tables: RwLock<Vec<Arc<TableCore>>>,
    /// Held for the whole of an import, since the file has room for one import's journal.
    pub importing: Mutex<()>,
    /// `None` for the writer.
    pub(super) follower: Option<Follower>,
    /// Whether the catalog holds a write that the disk has refused.
    pub(super) has_unwritten: AtomicBool,
    /// Any other failed write. Memory and file may disagree after it, so nothing more is done.
    pub(super) failure: OnceLock<Error>,
    pub origin: Origin,
    /// A writer's, as in the catalog. It changes only while every table is held.
    pub epoch: AtomicU64,
    pub(super) is_closed: AtomicBool,
    /// Whether the file records that this writer has it open.
    pub(super) is_announced: AtomicBool,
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
        let run = catalog.run();
        let records = tables.map(|(table, state)| TableRecord {
            outside_mark: state.authorship.mark(run),
            ..state.capture(&table.name, outbox)
        });
        catalog.set_tables(records.collect());
        catalog.spilled.clear();
    }

    /// `record` is that of one of the tables, at any time.
    pub fn state_of(&mut self, record: &TableRecord) -> &mut TableState {
        let number = self.tables.iter().take_while(|table| table.name != record.name).count();
        &mut self.states[number]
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
            has_unwritten: false.into(),
            failure: OnceLock::new(),
            origin: Origin::default(),
            epoch: 0.into(),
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
            state.resume_writing(record);
            (state.is_cut_due, state.inherited_head) = (!keep_open, record.head);
            state.authorship = Authorship::with_mark(record.outside_mark);
            state.clients = record.clients.iter().copied().collect();
            self.create_table(&mut self.tables.write(), &record.name, state)?;
        }
        // The last writer crashed, so ids that it gave out may be given out again.
        root.epoch += u64::from(root.writer_is_open);
        self.epoch.store(root.epoch, SeqCst);
        let mut catalog = Catalog::load(root, &snapshot)?;
        catalog.place = place_of(&self.path);
        catalog.root.identify(catalog.place);
        *self.catalog.lock() = catalog;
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
            bail!(InvalidInput, "another thread has just made a table of this name; try again");
        }
        let (ids, is_writer) = (IdSpace::of_table(tables.len()), self.follower.is_none());
        Ok(tables.push_mut(TableCore::new(name, ids, state, is_writer).into()).clone())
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
                    options.check_for_new_table()?;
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
                    bail!(
                        InvalidInput,
                        "its fields are {stored}, but {given} were given; leave the schema out, or name a new table"
                    )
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
            bail!(Closed, "{}: the database is closed; open it again", self.path.display());
        }
        Ok(())
    }

    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        if self.follower.is_some() {
            bail!(
                ReadOnly,
                "{}: the database is open read-only; to change it, open it for writing or connect to its server",
                self.path.display()
            );
        }
        self.check_usable()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub(super) fn at_one_moment<T>(&self, act: impl FnOnce(&mut Moment<'_>) -> T) -> T {
        let tables = self.tables.read();
        let states = tables.iter().map(|table| table.state.write()).collect();
        act(&mut Moment { tables: &tables, states })
    }

    pub fn disk_bytes(&self) -> Result<u64> {
        let metadata = std::fs::metadata(&self.path).at(|| self.path.display())?;
        #[cfg(unix)]
        return Ok(std::os::unix::fs::MetadataExt::blocks(&metadata) * 512);
        #[cfg(not(unix))]
        return Ok(metadata.len());
    }
}

pub(super) fn table_place(record: &TableRecord) -> String {
    format!("table {:?}", record.name)
}
