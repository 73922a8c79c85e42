//! An open database: its tables, its catalog, and whether it can be used.
//!
//! Locks are taken in this order: the catalog, the list of tables, tables by number, samplers.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::background::Background;
use super::follow::Follower;
use super::options::OpenOptions;
use crate::model::ids::MAX_TABLES;
use crate::model::limits::check_name;
use crate::model::{Context, Error, IdSpace, Result, TableOptions, bail, error};
use crate::storage::{Catalog, Outbox, SavedTable, Storage, Workers};
use crate::system::process::Origin;
use crate::table::{Clients, Freshness, SharedTable, TableState};

pub(crate) struct Engine {
    pub path: PathBuf,
    pub storage: Arc<Storage>,
    pub catalog: Mutex<Catalog>,
    pub tables: RwLock<Vec<Arc<SharedTable>>>,
    /// Held for the whole of an import, since the file has room for one import's journal.
    pub importing: Mutex<()>,
    /// `None` for the writer.
    pub(super) follower: Option<Follower>,
    pub(super) background: Background,
    /// Whether the catalog holds a write that the disk has refused.
    pub(super) has_unwritten: AtomicBool,
    /// Any other failed write. Memory and file may disagree after it, so nothing more is done.
    pub(super) failure: OnceLock<Error>,
    pub origin: Origin,
    /// As in the catalog. A writer's changes only while every table is held.
    pub epoch: AtomicU64,
    pub(super) is_closed: AtomicBool,
    /// Whether the file records that this writer has it open.
    pub(super) is_announced: AtomicBool,
}

/// Every table, held still.
pub(super) struct Moment<'a> {
    storage: &'a Storage,
    pub tables: &'a [Arc<SharedTable>],
    pub states: Vec<RwLockWriteGuard<'a, TableState>>,
}

impl Moment<'_> {
    /// Makes this moment the catalog's, and returns what the file lacks for it.
    pub fn capture<'a>(&mut self, catalog: &mut Catalog) -> Outbox<'a> {
        let (mut outbox, run) = (self.storage.spills.take(), catalog.run());
        let names = self.tables.iter().map(|table| table.name.in_use().unwrap_or_default());
        catalog.set_tables(names.zip(&mut self.states).map(|(name, state)| SavedTable {
            name: name.into(),
            ..state.capture(run, &mut outbox)
        }));
        outbox
    }

    /// Loads those of the tables that are chosen by their numbers, if that is due.
    pub fn load(&mut self, is_chosen: impl Fn(usize) -> bool) -> Result<()> {
        let all = self.tables.iter().zip(&mut self.states).enumerate();
        all.filter(|all| is_chosen(all.0)).try_for_each(|(_, (table, state))| {
            state.load_if_due().at(|| format!("table {:?}", table.name.get()))
        })
    }

    /// `saved` is that of one of the tables, at any time.
    pub fn state_of(&mut self, saved: &SavedTable) -> &mut TableState {
        &mut self.states[saved.number]
    }
}

impl Engine {
    pub(super) fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        let workers = Workers::new(options.threads)?;

        let engine = Self {
            path: path.into(),
            storage: Storage::open(path, options.read_only, options.cache_bytes, workers)?,
            catalog: Mutex::default(),
            tables: RwLock::default(),
            importing: Mutex::default(),
            follower: options.read_only.then(Follower::default),
            background: Background::default(),
            has_unwritten: false.into(),
            failure: OnceLock::new(),
            origin: Origin::default(),
            epoch: 0.into(),
            is_closed: false.into(),
            is_announced: false.into(),
        };
        options.checkpoint.iter().try_for_each(|name| engine.storage.stay_at_checkpoint(name))?;
        match &engine.follower {
            Some(follower) => engine.follow(follower)?,
            None => engine.load(options.keep_open)?,
        }
        Ok(engine)
    }

    fn load(&self, keep_open: bool) -> Result<()> {
        let commit = self.storage.last_commit()?;
        for saved in &commit.tables()? {
            let state = TableState::opened(saved.within(&self.storage, &commit.snapshot));
            let mut state = state.at(|| table_place(saved))?;

            state.authorship.set_mark(saved.outside_mark);
            (state.is_cut_due, state.authorship.inherited_head) = (!keep_open, saved.held.end);
            state.clients = Clients::saved_in(saved);
            self.create_table(&mut self.tables.write(), &saved.name, state)?;
        }
        let catalog = Catalog::load(commit, &self.path)?;
        self.epoch.store(catalog.epoch(), SeqCst);
        *self.catalog.lock() = catalog;
        Ok(())
    }

    pub(super) fn create_table(
        &self,
        tables: &mut Vec<Arc<SharedTable>>,
        name: &str,
        state: TableState,
    ) -> Result<Arc<SharedTable>> {
        if tables.len() == MAX_TABLES {
            bail!(
                InvalidInput,
                "a database can have at most {MAX_TABLES} tables, with deleted ones"
            );
        }
        if named(tables, name).is_some() {
            bail!(InvalidInput, "another thread has just made a table of this name; try again");
        }
        let (ids, is_writer) = (IdSpace::of_table(tables.len()), self.follower.is_none());
        Ok(tables.push_mut(SharedTable::new(name, ids, state, is_writer).into()).clone())
    }

    pub fn find_table(&self, name: &str) -> Option<Arc<SharedTable>> {
        named(&self.tables.read(), name).cloned()
    }

    /// Gets or creates a table.
    pub fn table(&self, name: &str, options: TableOptions) -> Result<Arc<SharedTable>> {
        self.catch_up(Freshness::Latest)?;
        let get_or_create = || {
            check_name("table", name)?;
            let settings = options.to_settings()?;
            let mut tables = self.tables.write();
            let table = match named(&tables, name) {
                Some(table) => table.clone(),
                None if self.follower.is_some() => return Err(no_such_table(&tables)),
                None => {
                    options.check_for_new_table()?;
                    self.create_table(&mut tables, name, TableState::new(&self.storage, settings))?
                }
            };
            table.state.write().agree_to(options, self.follower.is_none())?;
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

    pub(super) fn at_one_moment<T>(&self, act: impl FnOnce(&mut Moment<'_>) -> T) -> T {
        let tables = self.tables.read();
        let states = tables.iter().map(|table| table.state.write()).collect();
        act(&mut Moment { storage: &self.storage, tables: &tables, states })
    }
}

pub(super) fn table_place(saved: &SavedTable) -> String {
    format!("table {:?}", saved.name)
}

pub(super) fn named<'a>(
    tables: &'a [Arc<SharedTable>],
    name: &str,
) -> Option<&'a Arc<SharedTable>> {
    tables.iter().find(|table| table.name.in_use() == Some(name))
}

pub(super) fn no_such_table(tables: &[Arc<SharedTable>]) -> Error {
    let names = Vec::from_iter(tables.iter().filter_map(|table| table.name.in_use()));
    error!(NotFound, "there is no such table, only {names:?}")
}
