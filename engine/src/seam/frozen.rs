//! One commit of a table, which stays readable whatever its writer does next.
//!
//! Columns read chunks from the file's newest commit. A key always means the same bytes, so that
//! either gives the right chunk or fails. Only if it fails are the chunks copied out of the commit
//! that is held, which spares the usual reader a second copy of the table.

use std::path::PathBuf;

use super::held::HeldTable;
use crate::handles::Table;
use crate::model::{Batch, Context, ErrorKind, Result};
use crate::sampling::Plan;
use crate::storage::{Commit, SavedTable};
use crate::table::{Freshness, TableState};

pub struct FrozenTable<'a> {
    table: &'a Table,
    state: TableState,
    /// `None` once it has been copied, and for an attached table, whose source must not change.
    commit: Option<(Commit<'a>, SavedTable)>,
    copy_path: PathBuf,
}

impl<'a> FrozenTable<'a> {
    /// The file's last commit. A copy of the table goes to `copy_path`, if need be.
    pub fn new(table: &'a Table, copy_path: PathBuf) -> Result<Self> {
        let storage = &table.session.storage;
        let commit = storage.last_commit()?;
        let saved = commit.table(table.name())?;
        let state = TableState::loaded(saved.within(storage, &commit.snapshot))?;
        state.steps().check_source(Freshness::Latest)?;
        let commit = saved.source.is_none().then_some((commit, saved));
        Ok(Self { table, state, commit, copy_path })
    }

    #[inline]
    pub fn held(&self) -> HeldTable<'_> {
        HeldTable { episodes: self.state.episodes(), table: self.table, state: &self.state }
    }

    /// `heed` is called while a copy is made, and stops that if it fails.
    pub fn read(
        &mut self,
        plan: &Plan,
        steps: &[u64],
        mut heed: impl FnMut() -> Result<()>,
    ) -> Result<Batch> {
        let engine = &self.table.session;
        engine.check_usable()?;
        let cause = match self.held().read(plan, steps.to_vec()) {
            Ok(batch) => return Ok(batch),
            Err(cause) => self.state.steps().explain(cause),
        };
        let newest = engine.storage.snapshot().and_then(|snapshot| snapshot.commit_number()).ok();
        let overtaken =
            self.commit.take().filter(|held| held.0.snapshot.commit_number().ok() != newest);
        let Some((commit, saved)) = overtaken.filter(|_| cause.kind() == ErrorKind::Corrupt) else {
            return Err(cause.at(self.table.place()));
        };
        commit.copy_table(saved.clone(), (&engine.path, &self.copy_path), |_| heed())?;
        let storage = engine.storage.open_other(&self.copy_path)?;
        self.state = TableState::new(&storage, saved.settings.clone());
        self.state.load(saved.within(&storage, &storage.snapshot()?))?;
        self.held().read(plan, steps.to_vec()).at(|| self.table.place())
    }
}
