//! Reading the file's last commit.

use super::saved::{SavedTable, saved_tables};
use super::shared::Storage;
use super::store::Snapshot;
use super::store::records::{CheckpointRecord, RootRecord};
use crate::model::{Context, ErrorKind, Result, bail};

/// The second holds its commit, so only a process that is suspended again and again needs more.
const ATTEMPTS: usize = 4;

/// Keep it briefly: it may stop the reuse of freed space.
pub(crate) struct Commit<'a> {
    pub snapshot: Snapshot<'a>,
    pub(super) root: RootRecord,
}

impl Storage {
    pub fn last_commit(&self) -> Result<Commit<'_>> {
        Commit::of(self.snapshot()?)
    }

    /// For a long read: a writer in another process keeps its blobs too.
    pub fn lasting_commit(&self) -> Result<Commit<'_>> {
        Commit::of(self.store.lasting_snapshot()?)
    }

    /// Has `read` load from the last commit. That asks nothing of the file's writer unless the
    /// writer has overtaken it once.
    pub fn with_last_commit<T>(&self, mut read: impl FnMut(Commit<'_>) -> Result<T>) -> Result<T> {
        let (mut commit, mut attempts) = (self.last_commit()?, 1);
        loop {
            let number = commit.snapshot.commit_number();
            let cause = match read(commit) {
                Err(cause) if matches!(cause.kind(), ErrorKind::Corrupt | ErrorKind::Io) => cause,
                other => return other,
            };
            commit = self.lasting_commit().map_err(|_| cause.clone())?;
            if commit.snapshot.commit_number() == number || attempts == ATTEMPTS {
                return Err(cause);
            }
            attempts += 1;
        }
    }
}

impl<'a> Commit<'a> {
    pub fn of(snapshot: Snapshot<'a>) -> Result<Self> {
        Ok(Self { root: snapshot.root()?, snapshot })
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
        let read = |&series| self.snapshot.checkpoint(series).at(|| "the record of a checkpoint");
        self.root.checkpoints.iter().map(read).collect()
    }
}
