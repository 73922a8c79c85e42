//! Attached tables, whose steps are in another file and whose priorities and samplers are not.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::state::TableState;
use crate::database::{Freshness, Poll};
use crate::error::{Context, Error, ErrorKind, Result, bail};
use crate::journal::{EventLog, PriorityLog};
use crate::storage::Storage;
use crate::store::records::{
    ROOT, RootRecord, RowsRecord, SettingsRecord, SourceRecord, TableRecord,
};
use crate::store::{ExtentSet, Snapshot, Store};

/// A table in another file, as it was when it was first attached.
pub(crate) struct Source {
    pub record: SourceRecord,
    storage: Arc<Storage>,
    poll: Poll,
    /// The other file's last transaction that is known to have left the table alone.
    checked_commit: AtomicU64,
    /// The blobs that the loaded table still has to read from.
    chunks: Mutex<ExtentSet>,
}

pub(crate) enum Attachment {
    Open(Arc<Source>),
    /// The table is unusable, and is saved as it was found until it is attached again.
    Lost {
        saved: Box<TableRecord>,
        record: SourceRecord,
        cause: Error,
    },
}

impl Attachment {
    pub fn record(&self) -> &SourceRecord {
        match self {
            Self::Open(source) => &source.record,
            Self::Lost { record, .. } => record,
        }
    }
}

impl Source {
    /// Opens a table of the file at `path`, which must have `stamp` if that is given.
    pub fn open(own: &Storage, path: &Path, table: &str, stamp: Option<u128>) -> Result<Arc<Self>> {
        let open = || {
            let absolute = std::path::absolute(path)?.into_os_string().into_string();
            let Ok(absolute) = absolute else { bail!(InvalidInput, "its path is not UTF-8") };
            let storage = own.for_other_file(Store::open_reader(path)?);
            let found = find(&storage.store.snapshot()?, table, stamp)?;
            let record = SourceRecord { path: absolute, table: table.into(), stamp: found.stamp };
            Ok(Arc::new(Self {
                record,
                storage,
                poll: Poll::new(),
                checked_commit: 0.into(),
                chunks: Mutex::default(),
            }))
        };
        open().at(|| format!("its source {}", path.display()))
    }

    pub fn place(&self) -> String {
        format!("its source {}", self.record.path)
    }

    fn check(&self, freshness: Freshness) -> Result<()> {
        if self.poll.is_due(freshness) {
            let snapshot = self.storage.store.snapshot()?;
            let commit = snapshot.commit_number()?;
            if commit != self.checked_commit.load(Relaxed) {
                self.poll.hasten();
                let table = find(&snapshot, &self.record.table, Some(self.record.stamp))?;
                if self.chunks.lock().without(&table.extents().collect()).iter().next().is_some() {
                    bail!(InvalidInput, "the same steps have been written anew; attach it again");
                }
                self.checked_commit.store(commit, Relaxed);
            }
            self.poll.postpone();
        }
        Ok(())
    }
}

fn find(snapshot: &Snapshot<'_>, name: &str, stamp: Option<u128>) -> Result<TableRecord> {
    let RootRecord { mut tables, .. } = snapshot.record(ROOT)?;
    let Some(position) = tables.iter().position(|table| table.name == name) else {
        let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
        bail!(NotFound, "it has no table {name:?}, only {names:?}");
    };
    let table = tables.swap_remove(position);
    if let Some(source) = &table.source {
        bail!(InvalidInput, "its table {name:?} is itself attached; attach {}", source.path);
    }
    if stamp.is_some_and(|stamp| stamp != table.stamp) {
        bail!(
            InvalidInput,
            "its table {name:?} has changed since it was first attached, or is another dataset; \
             restore it, or attach it under another name"
        );
    }
    if table.oldest == table.head {
        bail!(InvalidInput, "its table {name:?} has no steps, or none that are committed yet");
    }
    Ok(table)
}

impl TableState {
    /// Fails if the table's source is missing or has changed.
    #[inline]
    pub fn check_source(&self, freshness: Freshness) -> Result<()> {
        match &self.attachment {
            None => Ok(()),
            Some(Attachment::Open(source)) => source.check(freshness).at(|| source.place()),
            Some(Attachment::Lost { cause, .. }) => Err(cause.clone()),
        }
    }

    #[inline]
    pub fn check_own_steps(&self) -> Result<()> {
        match &self.attachment {
            None => Ok(()),
            Some(attached) => {
                bail!(ReadOnly, "its steps are read-only, in {}", attached.record().path)
            }
        }
    }

    /// A table with the source's steps and priorities.
    pub fn attached_to(storage: &Arc<Storage>, source: Arc<Source>) -> Result<Self> {
        let mut state = Self::new(storage, SettingsRecord::default());
        state.load_source(&source, true).at(|| source.place())?;
        Ok(state)
    }

    /// The table must be loaded again after this.
    pub fn replace_source(&mut self, source: Arc<Source>) {
        self.attachment = Some(Attachment::Open(source));
    }

    fn load_source(&mut self, source: &Arc<Source>, takes_priorities: bool) -> Result<()> {
        let snapshot = source.storage.store.snapshot()?;
        let record = find(&snapshot, &source.record.table, Some(source.record.stamp))?;
        let episodes = &mut self.timeline.index.episodes;
        (episodes.oldest, episodes.is_frozen) = (record.oldest, true);
        self.events = EventLog::new(&source.storage);
        self.replay_steps(&record, &snapshot, &source.storage)?;
        if takes_priorities {
            let mut theirs = PriorityLog::new(&source.storage);
            theirs.catch_up(&record.priorities, &snapshot, &mut self.timeline.index)?;
            self.priority_log.largest_seen = theirs.largest_seen;
            self.timeline.index.refresh();
        }
        let runs = record.rows.iter().flat_map(RowsRecord::columns).flat_map(|column| &column.runs);
        *source.chunks.lock() = runs.map(|run| run.blobs).collect();
        self.attachment = Some(Attachment::Open(source.clone()));
        Ok(())
    }

    /// Loads an empty table from `saved`. If its source fails, it reports that whenever it is used.
    pub(super) fn load_attached(
        &mut self,
        saved: &TableRecord,
        named: &SourceRecord,
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        // A restore does not undo a move.
        let record = self.attachment.as_ref().map_or(named, Attachment::record).clone();
        let source = match &self.attachment {
            Some(Attachment::Open(source)) => Ok(source.clone()),
            _ => {
                Source::open(&self.storage, record.path.as_ref(), &record.table, Some(record.stamp))
            }
        };
        let loaded =
            source.and_then(|source| self.load_source(&source, false).at(|| source.place()));
        let replayed =
            if loaded.is_ok() { self.replay_priorities(saved, snapshot) } else { Ok(()) };
        if let Err(cause) = loaded.and(replayed.clone()) {
            self.clear();
            self.attachment = Some(Attachment::Lost { saved: saved.clone().into(), record, cause });
        }
        replayed
    }

    /// Names the source in the failure of a read, since that is where the steps are.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        match (&self.attachment, self.check_source(Freshness::Latest)) {
            (_, Err(changed)) => changed,
            (Some(Attachment::Open(source)), _)
                if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Io) =>
            {
                error.at(source.place())
            }
            _ => error,
        }
    }
}
