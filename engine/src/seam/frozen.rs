//! One commit of a table, which stays readable whatever its writer does next.

use super::held::{HeldTable, Reading};
use crate::handles::Table;
use crate::model::{Batch, Context, Result};
use crate::sampling::Plan;
use crate::storage::Commit;
use crate::table::{Freshness, TableState};

pub struct FrozenTable<'a> {
    table: &'a Table,
    state: TableState,
    commit: Commit<'a>,
}

impl<'a> FrozenTable<'a> {
    /// The file's last commit.
    pub fn new(table: &'a Table) -> Result<Self> {
        let commit = table.session.storage.lasting_commit()?;
        let (saved, snapshot) = (commit.table(table.name())?, &commit.snapshot);
        let storage = table.session.storage.frozen_at(snapshot);
        let state = TableState::loaded(saved.within(&storage, snapshot))?;
        state.steps().check_source(Freshness::Latest)?;
        Ok(Self { table, state, commit })
    }

    #[inline]
    pub fn held(&self) -> HeldTable<'_> {
        HeldTable { episodes: self.state.episodes(), table: self.table, state: &self.state }
    }

    pub fn read(&self, plan: &Plan, steps: &[u64]) -> Result<Batch> {
        self.table.session.check_usable()?;
        let explain = |cause| self.commit.snapshot.explain(self.state.steps().explain(cause));
        let read = self.held().start_reading(plan, steps.to_vec());
        let read = read.and_then(Reading::finish).map_err(explain);
        let checked =
            read.and_then(|batch| self.commit.snapshot.check_not_blanked().map(|()| batch));
        checked.at(|| self.table.place())
    }
}
