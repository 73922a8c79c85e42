//! The source of an attached table: a table in another file, as it was when it was first attached.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::poll::{Freshness, Poll};
use super::stamp::head_under;
use crate::model::{Context, Result, bail};
use crate::storage::{Commit, SavedTable, SourceName, Storage};

pub(crate) struct Source {
    pub name: SourceName,
    pub(super) storage: Arc<Storage>,
    poll: Poll,
    /// The other file's last transaction that is known to have left the table alone.
    checked_commit: AtomicU64,
    /// What the attached table has been loaded from, and so still reads its rows by.
    pub(super) loaded: Mutex<SavedTable>,
}

impl Source {
    /// Opens a table of the file at `path`, which must have had `stamp` if that is given.
    pub fn open(own: &Storage, path: &Path, table: &str, stamp: Option<u128>) -> Result<Arc<Self>> {
        let open = || {
            let absolute = std::path::absolute(path)?.into_os_string().into_string();
            let Ok(absolute) = absolute else { bail!(InvalidInput, "its path is not UTF-8") };
            let storage = own.open_other(path)?;
            let stamp = stamp.unwrap_or(find(&storage.last_commit()?, table, stamp)?.0.stamp);
            let (poll, checked_commit, loaded) = Default::default();
            let name = SourceName { path: absolute, table: table.into(), stamp };
            Ok(Arc::new(Self { name, storage, poll, checked_commit, loaded }))
        };
        open().at(|| format!("its source {}", path.display()))
    }

    pub(super) fn place(&self) -> String {
        format!("its source {}", self.name.path)
    }

    /// Fails unless `commit` still has the same steps. Also returns where those end.
    pub(super) fn table_in(&self, commit: &Commit<'_>) -> Result<(SavedTable, u64)> {
        find(commit, &self.name.table, Some(self.name.stamp))
    }

    pub(super) fn check(&self, freshness: Freshness) -> Result<()> {
        if self.poll.is_due(freshness) {
            let snapshot = self.storage.snapshot()?;
            let number = snapshot.commit_number();
            if number != self.checked_commit.load(Relaxed) {
                self.poll.hasten();
                let commit = Commit::of(snapshot)?;
                if !self.table_in(&commit)?.0.keeps_rows_of(&self.loaded.lock()) {
                    bail!(InvalidInput, "the same steps have been written anew; attach it again");
                }
                self.storage.vouch_for(&commit.snapshot);
                self.checked_commit.store(number, Relaxed);
            }
            self.poll.postpone();
        }
        Ok(())
    }
}

fn find(commit: &Commit<'_>, name: &str, stamp: Option<u128>) -> Result<(SavedTable, u64)> {
    let table = commit.table(name)?;
    if let Some(source) = &table.source {
        bail!(InvalidInput, "its table {name:?} is itself attached; attach {}", source.path);
    }
    let Some(head) = head_under(stamp.unwrap_or(table.stamp), &table) else {
        bail!(
            InvalidInput,
            "its table {name:?} has changed since it was first attached, or is another dataset; \
             restore it, or attach it under another name"
        );
    };
    if table.held.is_empty() {
        bail!(InvalidInput, "its table {name:?} has no steps, or none that are committed yet");
    }
    Ok((table, head))
}
