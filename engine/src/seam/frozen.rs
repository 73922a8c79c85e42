//! One commit of a table, which stays readable whatever its writer does next.

use super::held::{HeldTable, Reading};
use crate::handles::Table;
use crate::model::{Batch, Context, Result};
use crate::sampling::Plan;
use crate::storage::Pin;
use crate::table::{Freshness, TableState};

pub struct FrozenTable {
    table: Table,
    state: TableState,
    commit: Pin,
    /// Equal only for equal steps.
    pub stamp: u128,
}

impl FrozenTable {
    /// The file's last commit.
    pub fn new(table: &Table) -> Result<Self> {
        table.shared.check_present(&table.shared.state.read(), Freshness::Latest)?;
        let commit = table.session.storage.lasting_commit()?;
        let (saved, snapshot) = (commit.table(table.name())?, &commit.snapshot);
        let storage = table.session.storage.frozen_at(snapshot);
        let state = TableState::loaded(saved.within(&storage, snapshot))?;
        state.steps().check_source(Freshness::Latest)?;
        let stamp = saved.source.map_or(saved.stamp, |source| source.stamp);
        Ok(Self { table: table.clone(), state, commit: commit.snapshot.into_pin(), stamp })
    }

    #[inline]
    pub fn held(&self) -> HeldTable<'_> {
        HeldTable { episodes: self.state.episodes(), table: &self.table, state: &self.state }
    }

    pub fn read(&self, plan: &Plan, steps: &[u64]) -> Result<Batch> {
        self.table.session.check_usable()?;
        let snapshot = self.table.session.storage.pinned(&self.commit);
        let explain = |cause| snapshot.explain(self.state.steps().explain(cause));
        let read = self.held().start_reading(plan, steps.to_vec());
        let read = read.and_then(Reading::finish).map_err(explain);
        let checked = read.and_then(|batch| snapshot.check_not_blanked().map(|()| batch));
        checked.at(|| self.table.place())
    }
}
