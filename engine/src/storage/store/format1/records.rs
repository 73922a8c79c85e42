//! The records of format 1 whose layouts have changed since, and what they mean today.

use rkyv::{Archive, Deserialize, Serialize};

use crate::model::Result;
use crate::storage::store::blob::Blob;
use crate::storage::store::extents::{Extent, ExtentSet};
use crate::storage::store::records::{
    self, BrokenRecord, CheckpointKind, LineageRecord, Record, TableRecord,
};
use crate::storage::store::snapshot::decode;

/// Stands for the checkpoint that `resume` goes on from, which format 1 does not name.
pub(crate) const UNKNOWN_RESUME_POINT: u64 = u64::MAX;
/// Format 1 does not say who has changed a table, only whether its last writer closed the file.
pub(crate) const MARK_OF_A_CLOSED_FILE: u64 = u64::MAX;
pub(crate) const MARK_OF_A_CRASHED_FILE: u64 = u64::MAX - 1;

#[derive(Archive, Deserialize, Serialize)]
pub(in crate::storage::store) struct RootRecord {
    pub(super) commit: u64,
    epoch: u64,
    writer_is_open: bool,
    next_series: u64,
    held: ExtentSet,
    tables: Vec<TableRecord<()>>,
    checkpoints: Vec<u64>,
    undo: Option<u64>,
    import: Option<u64>,
}

#[derive(Archive, Deserialize, Serialize)]
pub(in crate::storage::store) struct CheckpointRecord {
    name: String,
    created_unix_millis: u64,
    is_initial: bool,
    tables: Vec<TableRecord<()>>,
    state: Extent,
    state_len: u64,
}

/// `None` unless the blob has the layout of format 1.
pub(in crate::storage::store) fn root(blob: &Blob<'_>) -> Option<Result<records::RootRecord>> {
    (blob.encoding == RootRecord::VERSION).then(|| decode::<RootRecord>(blob).map(Into::into))
}

/// `None` unless the blob has the layout of format 1.
pub(in crate::storage::store) fn checkpoint(
    blob: &Blob<'_>,
) -> Option<Result<records::CheckpointRecord>> {
    let is_old = blob.encoding == CheckpointRecord::VERSION;
    is_old.then(|| decode::<CheckpointRecord>(blob).map(Into::into))
}

impl From<RootRecord> for records::RootRecord {
    fn from(old: RootRecord) -> Self {
        let mark = if old.writer_is_open { MARK_OF_A_CRASHED_FILE } else { MARK_OF_A_CLOSED_FILE };
        Self {
            epoch: old.epoch,
            writer_is_open: old.writer_is_open,
            next_series: old.next_series,
            blob_count: old.held.len(),
            table_list: Default::default(),
            tables: old.tables.into_iter().map(|table| table.marked(mark)).collect(),
            checkpoints: old.checkpoints,
            undo: old.undo,
            import: old.import,
            resume_point: Some(UNKNOWN_RESUME_POINT),
            run_client: None,
            lineage: LineageRecord::default(),
        }
    }
}

impl From<CheckpointRecord> for records::CheckpointRecord {
    fn from(old: CheckpointRecord) -> Self {
        // Anyone may have written between two checkpoints, so each gets a mark of its own.
        let mark = 1 << 62 | old.created_unix_millis;
        Self {
            name: old.name,
            created_unix_millis: old.created_unix_millis,
            kind: if old.is_initial { CheckpointKind::Initial } else { CheckpointKind::Trainer },
            is_rotated: false,
            resume_point: Some(UNKNOWN_RESUME_POINT),
            tables: old.tables.into_iter().map(|table| table.marked(mark)).collect(),
            table_list: Default::default(),
            numbers: Vec::new(),
            state: old.state,
            state_len: old.state_len,
            run_state: (!old.is_initial).then_some(old.state),
        }
    }
}

impl TableRecord<()> {
    fn marked(self, outside_mark: u64) -> TableRecord {
        // Nothing else in format 1 removes any step but the oldest.
        let may_remove = self.settings.remover != 0 || self.settings.max_times_sampled.is_some();
        let broken = may_remove.then(BrokenRecord::covering_all).unwrap_or_default();
        TableRecord {
            name: self.name,
            settings: self.settings,
            rows: self.rows,
            events: self.events,
            priorities: self.priorities,
            oldest: self.oldest,
            head: self.head,
            fillers_due: self.fillers_due,
            stamp: self.stamp,
            source: self.source,
            samplers: self.samplers,
            moved: self.moved,
            flow: self.flow,
            times_sampled: self.times_sampled,
            touches: self.touches,
            touch_clock: self.touch_clock,
            clients: self.clients,
            added: records::AddedRecord { outside_mark, broken, ..Default::default() },
        }
    }
}
