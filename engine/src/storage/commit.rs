//! Reading the file's last commit.

use super::saved::{SavedTable, saved_tables};
use super::shared::Storage;
use super::store::Snapshot;
use super::store::records::{CheckpointRecord, ROOT, RootRecord, record_key};
use crate::model::{Context, Result, bail};

/// Keep it briefly: it stops the reuse of freed space.
pub(crate) struct Commit<'a> {
    pub snapshot: Snapshot<'a>,
    pub(super) root: RootRecord,
}

impl Storage {
    pub fn last_commit(&self) -> Result<Commit<'_>> {
        Commit::of(self.snapshot()?)
    }
}

impl<'a> Commit<'a> {
    pub fn of(snapshot: Snapshot<'a>) -> Result<Self> {
        Ok(Self { root: snapshot.record(ROOT)?, snapshot })
    }

    pub fn epoch(&self) -> u64 {
        self.root.epoch
    }

    /// A table's position is its number in step ids.
    pub fn tables(&self) -> Result<Vec<SavedTable>> {
        saved_tables(&self.root.tables)
    }

    pub fn table(&self, name: &str) -> Result<SavedTable> {
        let Some(table) = self.root.tables.iter().find(|table| table.name == name) else {
            let names: Vec<_> = self.root.tables.iter().map(|table| &table.name).collect();
            bail!(NotFound, "it has no table {name:?}, only {names:?}");
        };
        table.to_saved()
    }

    pub(super) fn checkpoint_records(&self) -> Result<Vec<CheckpointRecord>> {
        let read =
            |&series| self.snapshot.record(record_key(series)).at(|| "the record of a checkpoint");
        self.root.checkpoints.iter().map(read).collect()
    }
}
