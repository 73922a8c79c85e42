//! Reading the file's last commit.

use super::checkpoints::find;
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
        self.commit_of(self.snapshot()?)
    }

    /// For a long read: a writer in another process keeps its blobs too.
    pub fn lasting_commit(&self) -> Result<Commit<'_>> {
        self.commit_of(self.store.lasting_snapshot()?)
    }

    /// From now on, each commit reads as if it had only this checkpoint, and its tables.
    pub fn stay_at_checkpoint(&self, name: &str) -> Result<()> {
        let (position, ids) = self.with_last_commit(|commit| {
            Ok((find(&commit.checkpoint_records()?, Some(name))?, commit.root.checkpoints))
        })?;
        self.checkpoint.get_or_init(|| (ids[position], name.into()));
        Ok(())
    }

    /// The one that it stays at.
    pub fn checkpoint_name(&self) -> Option<&str> {
        self.checkpoint.get().map(|(_, name)| &**name)
    }

    fn commit_of<'a>(&self, snapshot: Snapshot<'a>) -> Result<Commit<'a>> {
        let mut commit = Commit::of(snapshot)?;
        if let Some((id, name)) = self.checkpoint.get() {
            if !commit.root.checkpoints.contains(id) {
                bail!(
                    NotFound,
                    "checkpoint {name:?} has been deleted or replaced since it was opened"
                );
            }
            let record = commit.snapshot.checkpoint(*id).at(|| format!("checkpoint {name:?}"))?;
            commit.root.go_back_to(*id, &record);
            commit.root.epoch = 0;
        }
        Ok(commit)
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
        let Some(table) = self.root.tables.iter().find(|t| t.name == name && !name.is_empty())
        else {
            let names = self.root.tables.iter().map(|table| &table.name);
            let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
            bail!(NotFound, "it has no table {name:?}, only {names:?}");
        };
        table.to_saved()
    }

    pub(super) fn checkpoint_records(&self) -> Result<Vec<CheckpointRecord>> {
        let read = |&series| self.snapshot.checkpoint(series).at(|| "the record of a checkpoint");
        self.root.checkpoints.iter().map(read).collect()
    }
}
