//! Checkpoints. One is a copy of the tables' records, which pins the blobs that they list, so it
//! costs a commit and shares all its data with the tables and with other checkpoints.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use super::Database;
use super::catalog::{Catalog, Restore, read_checkpoints};
use super::engine::{Engine, Moment, table_place};
use crate::column::{Outbox, read_bytes};
use crate::error::{Context, Result, bail, error};
use crate::limits::check_name;
use crate::store::records::{CheckpointRecord, ROOT, TableRecord};

const INITIAL_NAME: &str = "initial";

/// One entry of [`Database::checkpoints`].
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Its name.
    pub name: String,
    /// When it was made.
    pub created: SystemTime,
    /// The length of the trainer's bytes.
    pub state_bytes: u64,
}

/// Settings for [`Database::restore_with`] and [`Database::resume_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RestoreOptions {
    pub(crate) name: Option<String>,
    pub(crate) tables: Option<Vec<String>>,
    pub(crate) keep_open: bool,
}

impl RestoreOptions {
    /// All the tables of the newest checkpoint.
    pub fn newest() -> Self {
        Self::default()
    }

    /// All the tables of the checkpoint with this name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// Restores only these tables, with their samplers.
    pub fn tables<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.tables = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Leaves open episodes open, for a trainer that also restores its environments. The run then
    /// goes on exactly as if it had never stopped.
    pub fn keep_open(mut self, keep_open: bool) -> Self {
        self.keep_open = keep_open;
        self
    }
}

impl Database {
    /// Commits, and keeps that moment under `name` with the trainer's own `state`. An older
    /// checkpoint of that name is replaced.
    ///
    /// ```
    /// use replaydb::{Database, Step};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// let table = db.table("online")?;
    /// table.add(&Step::new().with("reward", 1.0f32))?;
    /// db.checkpoint("step-1", b"the trainer's own bytes")?;
    ///
    /// table.add(&Step::new().with("reward", 2.0f32))?;
    /// assert_eq!(db.restore("step-1")?, b"the trainer's own bytes");
    /// assert_eq!(table.len()?, 1);
    /// db.undo_restore()?;
    /// assert_eq!(table.len()?, 2);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn checkpoint(&self, name: &str, state: &[u8]) -> Result<()> {
        self.checkpoint_keeping_last(name, state, usize::MAX)
    }

    /// As [`Self::checkpoint`], and deletes all but the newest `keep_last` in the same transaction.
    pub fn checkpoint_keeping_last(
        &self,
        name: &str,
        state: &[u8],
        keep_last: usize,
    ) -> Result<()> {
        check_name("checkpoint", name)?;
        if keep_last == 0 {
            bail!(InvalidInput, "keep_last must be at least 1, to keep the new checkpoint");
        }
        let named = CheckpointRecord { name: name.into(), ..CheckpointRecord::default() };
        self.session.checkpoint(&mut *self.session.lock_catalog()?, named, state, keep_last)
    }

    /// The checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.session.check_usable()?;
        let read = || {
            let snapshot = self.session.storage.store.snapshot()?;
            read_checkpoints(&snapshot.record(ROOT)?, &snapshot)
        };
        let info = |record: CheckpointRecord| CheckpointInfo {
            name: record.name,
            created: SystemTime::UNIX_EPOCH + Duration::from_millis(record.created_unix_millis),
            state_bytes: record.state_len,
        };
        Ok(read().at(|| self.session.path.display())?.into_iter().map(info).collect())
    }

    /// Deletes a checkpoint, and frees what only it held.
    pub fn delete_checkpoint(&self, name: &str) -> Result<()> {
        let mut catalog = self.session.lock_catalog()?;
        let position =
            find(catalog.checkpoints(), Some(name)).at(|| self.session.path.display())?;
        catalog.remove_checkpoint(position);
        self.session.write(&mut catalog, Outbox::default())
    }

    /// Puts the tables and their named samplers back as they were at a checkpoint, durably, and
    /// returns the trainer's bytes. Open episodes are cut.
    ///
    /// Steps evicted since come back. Tables created since are left alone, and samplers created
    /// since start over. Later checkpoints stay valid, and so do table and sampler values.
    pub fn restore(&self, name: &str) -> Result<Vec<u8>> {
        self.restore_with(&RestoreOptions::named(name))
    }

    /// As [`Self::restore`], with more choices.
    pub fn restore_with(&self, options: &RestoreOptions) -> Result<Vec<u8>> {
        let mut catalog = self.session.lock_catalog()?;
        Ok(self.session.restore(&mut catalog, options)?.unwrap_or_default())
    }

    /// Goes back to the state that the last restore displaced, which is kept until the next
    /// checkpoint or restore. This counts as a restore, so it can be undone in turn.
    pub fn undo_restore(&self) -> Result<()> {
        let mut catalog = self.session.lock_catalog()?;
        let Some(undo) = catalog.undo() else {
            let path = self.session.path.display();
            bail!(NotFound, "{path}: there has been no restore since the last checkpoint");
        };
        let tables = undo.tables.clone();
        self.session.replace_tables(&mut catalog, &tables, None)
    }

    /// Restores the newest checkpoint and returns the trainer's bytes, or `None` on a first run.
    ///
    /// A first run gets a checkpoint named `initial`, so that it starts over cleanly if it is
    /// killed before it makes its own. Create the tables first, so that they are part of it.
    pub fn resume(&self) -> Result<Option<Vec<u8>>> {
        self.resume_with(&RestoreOptions::newest())
    }

    /// As [`Self::resume`], with more choices.
    pub fn resume_with(&self, options: &RestoreOptions) -> Result<Option<Vec<u8>>> {
        let mut catalog = self.session.lock_catalog()?;
        if !catalog.checkpoints().is_empty() || options.name.is_some() {
            return self.session.restore(&mut catalog, options);
        }
        let name = INITIAL_NAME.into();
        let initial = CheckpointRecord { name, is_initial: true, ..CheckpointRecord::default() };
        self.session.checkpoint(&mut catalog, initial, &[], usize::MAX).map(|()| None)
    }
}

/// The position of the checkpoint with this name, or of the newest.
pub(super) fn find(checkpoints: &[CheckpointRecord], name: Option<&str>) -> Result<usize> {
    let names: Vec<&str> = checkpoints.iter().map(|c| c.name.as_str()).collect();
    let position = names.iter().rposition(|&known| name.is_none_or(|name| name == known));
    position.ok_or_else(|| match name {
        Some(name) => error!(NotFound, "there is no checkpoint {name:?}, only {names:?}"),
        None => error!(NotFound, "there are no checkpoints"),
    })
}

impl Engine {
    fn checkpoint(
        &self,
        catalog: &mut Catalog,
        named: CheckpointRecord,
        state: &[u8],
        keep_last: usize,
    ) -> Result<()> {
        let mut outbox = Outbox::default();
        self.at_one_moment(|moment| moment.capture(catalog, &mut outbox));
        if let Ok(replaced) = find(catalog.checkpoints(), Some(&named.name)) {
            catalog.remove_checkpoint(replaced);
        }
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        catalog.push_checkpoint(
            &self.storage,
            CheckpointRecord {
                created_unix_millis: since_1970.as_millis() as u64,
                tables: catalog.root.tables.clone(),
                state: outbox.push_series(self.storage.new_series(), state.into()),
                state_len: state.len() as u64,
                ..named
            },
        );
        while catalog.checkpoints().len() > keep_last {
            catalog.remove_checkpoint(0);
        }
        catalog.set_undo(&self.storage, None);
        self.write(catalog, outbox)
    }

    /// Returns the trainer's bytes, or `None` for the initial checkpoint.
    fn restore(&self, catalog: &mut Catalog, options: &RestoreOptions) -> Result<Option<Vec<u8>>> {
        let position =
            find(catalog.checkpoints(), options.name.as_deref()).at(|| self.path.display())?;
        let CheckpointRecord { name, mut tables, state, is_initial, .. } =
            catalog.checkpoints()[position].clone();
        let place = || format!("{}: checkpoint {name:?}", self.path.display());
        if let Some(chosen) = &options.tables {
            if let Some(unknown) = chosen.iter().find(|c| tables.iter().all(|t| t.name != **c)) {
                bail!(NotFound, "{} has no table {unknown:?}", place());
            }
            tables.retain(|table| chosen.contains(&table.name));
        }
        let state = read_bytes(&self.storage.store.snapshot()?, state).at(place)?;
        self.replace_tables(catalog, &tables, Some(options))?;
        Ok((!is_initial).then_some(state))
    }

    /// Without `options`, this is an undo.
    fn replace_tables(
        &self,
        catalog: &mut Catalog,
        by: &[TableRecord],
        options: Option<&RestoreOptions>,
    ) -> Result<()> {
        let (is_undo, keep_open) = (options.is_none(), options.is_none_or(|o| o.keep_open));
        let describe = |catalog: &Catalog| Restore {
            is_undo,
            replaced: by.iter().map(|table| table.name.clone()).collect(),
            outcome: catalog.root.tables.clone(),
        };
        self.at_one_moment(|moment| {
            // Committed first, so that the old index can be freed before the new one is built.
            let mut outbox = Outbox::default();
            moment.capture(catalog, &mut outbox);
            self.write(catalog, outbox)?;
            // Trying again after an error must not displace what the first attempt has saved.
            let is_repeated =
                catalog.refused_restore.take().is_some_and(|r| r == describe(catalog));
            if is_repeated && is_undo {
                return Ok(());
            }
            let mut displaced = catalog.root.tables.clone();
            displaced.retain(|table| by.iter().any(|other| other.name == table.name));

            if let Err(cause) = self.load_tables(moment, by, Some(&displaced), keep_open) {
                self.load_tables(moment, &displaced, None, true).map_err(|e| self.fail(e))?;
                return Err(cause.at(self.path.display()));
            }
            let mut outbox = Outbox::default();
            moment.capture(catalog, &mut outbox);
            if !is_repeated {
                let undo = CheckpointRecord { tables: displaced, ..Default::default() };
                catalog.set_undo(&self.storage, Some(undo));
            }
            catalog.root.epoch += 1;
            self.epoch.store(catalog.root.epoch, SeqCst);
            catalog.touch();
            let written = self.write(catalog, outbox);
            written.inspect_err(|_| catalog.refused_restore = Some(describe(catalog)))
        })
    }

    /// `loaded` says what the same tables hold now, if that is known.
    fn load_tables(
        &self,
        moment: &mut Moment<'_>,
        records: &[TableRecord],
        loaded: Option<&[TableRecord]>,
        keep_open: bool,
    ) -> Result<()> {
        let snapshot = self.storage.store.snapshot()?;
        for (table, state) in moment.tables.iter().zip(&mut moment.states) {
            let Some(position) = records.iter().position(|r| r.name == table.name) else {
                continue;
            };
            let record = &records[position];
            if !loaded.and_then(|all| all.get(position)).is_some_and(|l| l.has_same_steps(record)) {
                state.load(record, &snapshot).at(|| table_place(record))?;
            }
            state.resume_writing(record, keep_open);
        }
        Ok(())
    }
}
