//! What the file holds as of its last transaction, and the freeing of blobs that nothing needs.

use crate::error::{Context, Result};
use crate::storage::Storage;
use crate::store::records::{
    CHECKPOINT_SERIES, CheckpointRecord, IMPORT, ImportRecord, ROOT, RootRecord, TableRecord, UNDO,
};
use crate::store::{Blob, BlobKey, Extent, ExtentSet, Snapshot, Transaction};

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
    changed_records: Vec<BlobKey>,
    root_changed: bool,
}

pub(super) fn checkpoint_key(index: u64) -> BlobKey {
    BlobKey { series: CHECKPOINT_SERIES, index }
}

pub(super) fn read_checkpoints(
    root: &RootRecord,
    snapshot: &Snapshot<'_>,
) -> Result<Vec<CheckpointRecord>> {
    let read = |&index| snapshot.record(checkpoint_key(index)).at(|| "the record of a checkpoint");
    root.checkpoints.iter().map(read).collect()
}

impl Catalog {
    pub fn load(root: RootRecord, snapshot: &Snapshot<'_>) -> Result<Self> {
        Ok(Self {
            checkpoints: read_checkpoints(&root, snapshot)?,
            undo: root
                .has_undo
                .then(|| snapshot.record(UNDO))
                .transpose()
                .at(|| "the undo state")?,
            import: root
                .has_import
                .then(|| snapshot.record(IMPORT))
                .transpose()
                .at(|| "the import journal")?,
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
        self.root_changed = true;
    }

    pub fn set_tables(&mut self, tables: Vec<TableRecord>) {
        self.root_changed |= tables != self.root.tables;
        self.root.tables = tables;
    }

    pub fn push_checkpoint(&mut self, checkpoint: CheckpointRecord) {
        let index = self.root.checkpoints.last().map_or(0, |last| last + 1);
        self.root.checkpoints.push(index);
        self.checkpoints.push(checkpoint);
        self.changed_records.push(checkpoint_key(index));
        self.saved = None;
    }

    pub fn remove_checkpoint(&mut self, position: usize) {
        self.checkpoints.remove(position);
        self.changed_records.push(checkpoint_key(self.root.checkpoints.remove(position)));
        self.saved = None;
    }

    pub fn set_undo(&mut self, undo: Option<CheckpointRecord>) {
        self.root.has_undo = undo.is_some();
        self.undo = undo;
        self.changed_records.push(UNDO);
        self.saved = None;
    }

    pub fn set_import(&mut self, import: Option<ImportRecord>) {
        if self.import.is_some() || import.is_some() {
            self.root.has_import = import.is_some();
            self.import = import;
            self.changed_records.push(IMPORT);
        }
    }

    /// Writes `blobs` and the changed records in one transaction, unless nothing has changed.
    pub fn write(&mut self, storage: &Storage, blobs: &[Blob<'_>], is_closing: bool) -> Result<()> {
        let is_changed = self.root_changed || !self.changed_records.is_empty() || !blobs.is_empty();
        let must_mark_closed = is_closing && self.root.writer_is_open;
        if !is_changed && !must_mark_closed {
            return Ok(());
        }
        let written = blobs.iter().map(|blob| blob.key().into());
        let present: ExtentSet = self.root.held.iter().chain(written).collect();
        let garbage = present.without(&self.needed());
        self.root.held = present.without(&garbage);
        self.root.next_series = storage.next_series();
        self.root.writer_is_open = !is_closing;
        self.root_changed = false;
        let changed_records = std::mem::take(&mut self.changed_records);
        storage.store.write(|transaction| {
            blobs.iter().try_for_each(|blob| transaction.put(blob))?;
            garbage.iter().try_for_each(|extent| transaction.delete(extent))?;
            changed_records.iter().try_for_each(|&key| self.write_record(key, transaction))?;
            transaction.put_record(ROOT, &self.root)
        })
    }

    fn needed(&mut self) -> ExtentSet {
        let saved = self.saved.get_or_insert_with(|| {
            self.checkpoints.iter().chain(&self.undo).flat_map(CheckpointRecord::extents).collect()
        });
        (saved.iter())
            .chain(self.root.tables.iter().flat_map(TableRecord::extents))
            .chain(self.import.iter().flat_map(ImportRecord::extents))
            .chain(self.spilled.iter().copied())
            .collect()
    }

    fn write_record(&self, key: BlobKey, transaction: &mut Transaction<'_>) -> Result<()> {
        let position = self.root.checkpoints.iter().position(|&index| checkpoint_key(index) == key);
        match (key, &self.undo, &self.import, position) {
            (UNDO, Some(undo), _, _) => transaction.put_record(key, undo),
            (IMPORT, _, Some(import), _) => transaction.put_record(key, import),
            (_, _, _, Some(position)) => transaction.put_record(key, &self.checkpoints[position]),
            _ => transaction.delete(key.into()),
        }
    }
}
