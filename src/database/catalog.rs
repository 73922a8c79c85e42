//! What the file holds as of its last transaction, and the freeing of blobs that nothing needs.

use std::time::SystemTime;

use super::run::resume_point;
use crate::column::Outbox;
use crate::error::{Context, Result};
use crate::storage::Storage;
use crate::store::format1::UNKNOWN_RESUME_POINT;
use crate::store::records::{
    CheckpointKind, CheckpointRecord, ImportRecord, Record, RootRecord, TableRecord, record_key,
};
use crate::store::{Blob, Extent, ExtentSet, Snapshot};
use crate::table::Author;

/// Whoever holds this may write to the file. Changes to it reach the file at [`Self::write`].
#[derive(Default)]
pub(crate) struct Catalog {
    pub root: RootRecord,
    /// In the order of `root.checkpoints`.
    checkpoints: Vec<CheckpointRecord>,
    undo: Option<CheckpointRecord>,
    import: Option<ImportRecord>,
    /// The blobs that the checkpoints and the undo state need; `None` if they have changed.
    saved: Option<ExtentSet>,
    /// Chunks that tables have spilled and that no commit may refer to yet.
    pub spilled: Vec<Extent>,
    /// What a write that failed was to store. Nothing else may change until it has been repeated.
    pub unwritten: Option<Outbox<'static>>,
    /// The tables after an undo that gave an error, though it has taken effect.
    pub refused_undo: Option<Vec<TableRecord>>,
    /// Whether the run has made a checkpoint to resume from since it was joined.
    pub run_has_checkpointed: bool,
    opener_is_run: bool,
    /// A hash of the file's path.
    pub place: u64,
    is_changed: bool,
}

pub(super) fn read_checkpoints(
    root: &RootRecord,
    snapshot: &Snapshot<'_>,
) -> Result<Vec<CheckpointRecord>> {
    let read = |&series| snapshot.record(record_key(series)).at(|| "the record of a checkpoint");
    root.checkpoints.iter().map(read).collect()
}

impl Catalog {
    pub fn load(root: RootRecord, snapshot: &Snapshot<'_>) -> Result<Self> {
        let undo = root.undo.map(|series| snapshot.record(record_key(series)));
        let import = root.import.map(|series| snapshot.record(record_key(series)));
        Ok(Self {
            checkpoints: read_checkpoints(&root, snapshot)?,
            undo: undo.transpose().at(|| "the undo state")?,
            import: import.transpose().at(|| "the import journal")?,
            root,
            ..Self::default()
        })
    }

    pub fn checkpoints(&self) -> &[CheckpointRecord] {
        &self.checkpoints
    }

    pub fn undo(&self) -> Option<&CheckpointRecord> {
        self.undo.as_ref()
    }

    pub fn import(&self) -> Option<&ImportRecord> {
        self.import.as_ref()
    }

    /// Makes the next write happen even if nothing else has changed.
    pub fn touch(&mut self) {
        self.is_changed = true;
    }

    pub fn set_tables(&mut self, tables: Vec<TableRecord>) {
        self.is_changed |= tables != self.root.tables;
        self.root.tables = tables;
    }

    pub fn run(&self) -> Option<Author> {
        self.root.run_client.map(Author::Client).or(self.opener_is_run.then_some(Author::Opener))
    }

    pub fn set_run(&mut self, run: Option<Author>) {
        let client = if let Some(Author::Client(client)) = run { Some(client) } else { None };
        self.is_changed |= client != self.root.run_client;
        self.run_has_checkpointed &= run == self.run();
        (self.root.run_client, self.opener_is_run) = (client, run == Some(Author::Opener));
    }

    /// The position of the checkpoint that `resume` goes on from.
    pub fn resume_point(&self) -> Option<usize> {
        resume_point(&self.root, &self.checkpoints)
    }

    /// The trainer's bytes that `resume` would give.
    pub fn run_state(&self) -> Option<Extent> {
        self.checkpoints[self.resume_point()?].run_state
    }

    pub fn set_resume_point(&mut self, series: Option<u64>) {
        self.is_changed |= series != self.root.resume_point;
        self.root.resume_point = series;
    }

    /// The series of the checkpoint that the run was at when the one at `position` had been made.
    /// If that is gone, this one stands in for it.
    pub fn resume_point_after_restoring(&self, position: usize) -> Option<u64> {
        let (series, restored) = (&self.root.checkpoints[..=position], &self.checkpoints[position]);
        match restored.resume_point {
            Some(UNKNOWN_RESUME_POINT) if restored.run_state.is_some() => {
                let with_state = (0..=position).rfind(|&n| self.checkpoints[n].state_len > 0);
                Some(series[with_state.unwrap_or(position)])
            }
            Some(UNKNOWN_RESUME_POINT) => Some(series[position]),
            Some(point) if series.contains(&point) => Some(point),
            _ => restored.run_state.map(|_| series[position]),
        }
    }

    /// `name`, with a number if a checkpoint has it already.
    pub fn unused_name(&self, name: &str) -> String {
        let mut names = [name.into()].into_iter().chain((2..).map(|n| format!("{name}-{n}")));
        names.find(|name| self.checkpoints.iter().all(|c| c.name != *name)).unwrap_or_default()
    }

    pub fn push_checkpoint(
        &mut self,
        storage: &Storage,
        mut checkpoint: CheckpointRecord,
        is_resume_point: bool,
    ) {
        let series = storage.new_spared_series();
        if is_resume_point {
            self.root.resume_point = Some(series);
            checkpoint.run_state =
                Some(checkpoint.state).filter(|_| checkpoint.kind != CheckpointKind::Initial);
        } else {
            checkpoint.run_state = self.run_state();
        }
        self.root.checkpoints.push(series);
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        checkpoint.created_unix_millis = since_1970.as_millis() as u64;
        checkpoint.resume_point = self.root.resume_point;
        self.checkpoints.push(checkpoint);
        (self.saved, self.is_changed) = (None, true);
    }

    pub fn remove_checkpoint(&mut self, position: usize) {
        self.checkpoints.remove(position);
        self.root.checkpoints.remove(position);
        (self.saved, self.is_changed) = (None, true);
    }

    pub fn set_undo(&mut self, storage: &Storage, undo: Option<CheckpointRecord>) {
        self.root.undo = undo.as_ref().map(|_| storage.new_spared_series());
        (self.undo, self.refused_undo) = (undo, None);
        (self.saved, self.is_changed) = (None, true);
    }

    pub fn set_import(&mut self, storage: &Storage, import: Option<ImportRecord>) {
        self.is_changed |= self.import.is_some() || import.is_some();
        self.root.import = import.as_ref().map(|_| storage.new_spared_series());
        self.import = import;
    }

    /// Writes `blobs` and the new records in one transaction, unless nothing has changed. If that
    /// fails, it can be repeated, whether or not it has reached the file.
    pub fn write(&mut self, storage: &Storage, blobs: &[Blob<'_>], is_closing: bool) -> Result<()> {
        self.is_changed |= !blobs.is_empty() || (is_closing && self.root.writer_is_open);
        if !self.is_changed {
            return Ok(());
        }
        let records = self.new_records()?;
        let blobs = || blobs.iter().chain(&records);
        let written = blobs().map(|blob| blob.key().into());
        let present: ExtentSet = self.root.held.iter().chain(written).collect();
        let garbage = present.without(&self.needed());
        let held_before = std::mem::replace(&mut self.root.held, present.without(&garbage));
        self.root.branch_if_copy(self.place, storage.nonce);
        self.root.next_series = storage.next_series();
        self.root.writer_is_open = !is_closing;
        let written = storage.store.write(|transaction| {
            blobs().try_for_each(|blob| transaction.put(blob))?;
            garbage.iter().try_for_each(|extent| transaction.delete(extent))?;
            transaction.put_root(&mut self.root)
        });
        match written {
            Ok(()) => self.is_changed = false,
            Err(_) => self.root.held = held_before,
        }
        written
    }

    fn new_records(&self) -> Result<Vec<Blob<'static>>> {
        let RootRecord { held, checkpoints, undo, import, .. } = &self.root;
        let if_new = |series: &u64| Some(record_key(*series)).filter(|&key| !held.contains(key));
        let saved = checkpoints.iter().zip(&self.checkpoints).chain(undo.iter().zip(&self.undo));
        let saved = saved.filter_map(|(series, record)| Some(record.to_blob(if_new(series)?)));
        let journal = import.as_ref().and_then(if_new).zip(self.import.as_ref());
        saved.chain(journal.map(|(key, record)| record.to_blob(key))).collect()
    }

    pub fn needed(&mut self) -> ExtentSet {
        let saved = self.saved.get_or_insert_with(|| {
            self.checkpoints.iter().chain(&self.undo).flat_map(CheckpointRecord::extents).collect()
        });
        (saved.iter().chain(self.root.extents()))
            .chain(self.import.iter().flat_map(ImportRecord::extents))
            .chain(self.spilled.iter().copied())
            .collect()
    }
}
