//! What the file holds as of its last transaction, and the freeing of blobs that nothing needs.

use std::path::Path;
use std::sync::Arc;

use super::column::Outbox;
use super::commit::Commit;
use super::lineage::place_of;
use super::saved::{SavedTable, saved_tables};
use super::scrub::Scrubber;
use super::shared::Storage;
use super::store::records::{
    CheckpointRecord, ImportRecord, Record, RootRecord, TableRecord, record_key,
};
use super::store::{Extent, ExtentSet, Transaction};
use crate::model::{Author, Context, Result};

/// Whoever holds this may write to the file. Changes to it reach the file at [`Self::write`].
#[derive(Default)]
pub(crate) struct Catalog {
    pub(super) root: RootRecord,
    /// In the order of `root.checkpoints`.
    pub(super) checkpoints: Vec<CheckpointRecord>,
    pub(super) undo: Option<CheckpointRecord>,
    pub(super) import: Option<ImportRecord>,
    /// The blobs that the checkpoints and the undo state need; `None` if they have changed.
    pub(super) saved: Option<ExtentSet>,
    /// Every blob that the last write has needed.
    needed: ExtentSet,
    /// Chunks that tables have spilled and that no commit may refer to yet.
    spilled: Vec<Extent>,
    /// Chunks of episode logs that an earlier opening began, and that so lie after its steps.
    late_chunks: Vec<Extent>,
    /// Earlier series are other openings'.
    first_own_series: u64,
    /// What a write that failed was to store. Nothing else may change until it has been repeated.
    pub unwritten: Option<Outbox<'static>>,
    /// The tables after an undo that gave an error, though it has taken effect.
    pub(super) refused_undo: Option<Vec<TableRecord>>,
    /// Whether the run has made a checkpoint to resume from since it was joined.
    pub run_has_checkpointed: bool,
    opener_is_run: bool,
    /// A hash of the file's path.
    place: u64,
    pub(super) is_changed: bool,
}

impl Catalog {
    /// For the writer of the file at `path`.
    pub fn load(commit: Commit<'_>, path: &Path) -> Result<Self> {
        let (checkpoints, Commit { snapshot, mut root }) = (commit.checkpoint_records()?, commit);
        let undo = root.undo.map(|series| snapshot.checkpoint(series));
        let import = root.import.map(|series| snapshot.record(record_key(series)));
        // The last writer crashed, so ids that it gave out may be given out again.
        root.epoch += u64::from(root.writer_is_open);
        let place = place_of(path);
        root.identify(place);
        Ok(Self {
            checkpoints,
            undo: undo.transpose().at(|| "the undo state")?,
            import: import.transpose().at(|| "the import journal")?,
            first_own_series: root.next_series,
            root,
            place,
            ..Self::default()
        })
    }

    pub fn epoch(&self) -> u64 {
        self.root.epoch
    }

    pub fn begin_epoch(&mut self) -> u64 {
        self.root.epoch += 1;
        self.root.epoch
    }

    /// Whether the file says that a writer has it open. Until the first write, that one crashed.
    pub fn is_left_open(&self) -> bool {
        self.root.writer_is_open
    }

    /// A number that the database shares with its backups and copies.
    pub fn identity(&self) -> u64 {
        let lineage = &self.root.lineage;
        lineage.ancestors.first().map(|first| first.0).or(lineage.identity).unwrap_or(0)
    }

    pub fn tables(&self) -> Result<Vec<SavedTable>> {
        saved_tables(&self.root.tables)
    }

    /// The clients of each table, and the number of each one's last write.
    pub fn last_writes(&self) -> impl Iterator<Item = (u128, u64)> {
        let clients = self.root.tables.iter().flat_map(|table| &table.clients);
        clients.map(|(client, seat)| (*client, seat.sequence))
    }

    /// Keeps the chunks that tables have spilled, until they are next set.
    pub fn keep_spilled(&mut self, outbox: &Outbox<'_>) {
        let all: ExtentSet = self.spilled.iter().chain(&outbox.in_use).copied().collect();
        self.spilled = all.iter().collect();
    }

    /// Comes when every table is about to say again which chunks it uses.
    pub fn forget_spilled(&mut self) {
        self.spilled.clear();
    }

    /// Makes the next write happen even if nothing else has changed.
    pub fn touch(&mut self) {
        self.is_changed = true;
    }

    pub fn set_tables(&mut self, tables: impl Iterator<Item = SavedTable>) {
        for (number, new) in tables.map(TableRecord::from).enumerate() {
            let Some(old) = self.root.tables.get_mut(number) else {
                self.root.tables.push(new);
                self.is_changed = true;
                continue;
            };
            let (was, now) = (&old.events.bytes, &new.events.bytes);
            if was.tail_log.first().is_some_and(|first| first.series < self.first_own_series) {
                let sealed = now.runs.iter().find(|run| run.first_chunk == was.tail_chunk);
                self.late_chunks.extend(sealed.map(|run| run.blobs));
            }
            if *old != new {
                (*old, self.is_changed) = (new, true);
            }
        }
        self.forget_spilled();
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

    /// Frees whatever a bulk write has staged.
    pub fn drop_stage(&mut self, storage: &Storage) {
        self.set_import(storage, None);
    }

    pub(super) fn set_import(&mut self, storage: &Storage, import: Option<ImportRecord>) {
        self.is_changed |= self.import.is_some() || import.is_some();
        self.root.import = import.as_ref().map(|_| storage.new_spared_series());
        self.import = import;
    }

    /// Writes `outbox` and the new records in one transaction, unless nothing has changed. If that
    /// fails, it can be repeated, whether or not it has reached the file.
    pub fn write(
        &mut self,
        storage: &Storage,
        outbox: &mut Outbox,
        is_closing: bool,
    ) -> Result<()> {
        self.is_changed |= !outbox.is_empty() || (is_closing && self.root.writer_is_open);
        if !self.is_changed {
            return Ok(());
        }
        self.root.branch_if_copy(self.place, storage.nonce);
        self.root.next_series = storage.next_series();
        self.root.writer_is_open = !is_closing;
        let written = storage.store.write(|transaction| {
            self.put_records(transaction)?;
            outbox.write_to(transaction, &storage.workers)
        });
        self.is_changed = written.is_err();
        self.saved.take_if(|_| written.is_err());
        if written.is_ok() && !self.late_chunks.is_empty() {
            // This only matters if the file is ever cut off.
            let _ = storage.store.bring_forward(std::mem::take(&mut self.late_chunks).into_iter());
        }
        written
    }

    fn put_records(&mut self, transaction: &mut Transaction) -> Result<()> {
        let RootRecord { checkpoints, undo, import, .. } = &self.root;
        let all = checkpoints.iter().zip(&self.checkpoints).chain(undo.iter().zip(&self.undo));
        let saved = self.saved.take().map_or_else(|| transaction.put_checkpoints(all), Ok)?;
        let mut others =
            [Vec::from_iter(self.saved.insert(saved).iter()), self.spilled.clone()].concat();
        if let Some((key, journal)) = import.map(record_key).zip(self.import.as_ref()) {
            transaction.put_record(&journal.to_blob(key)?)?;
            others.extend(journal.extents().chain([key.into()]));
        }
        self.needed = transaction.put_root(&mut self.root, others.into_iter())?;
        Ok(())
    }

    /// Follows the commit in which a table has adopted a stage. What that has written last goes
    /// where the stage had its own logs and tails, which is before the steps that they describe.
    pub fn bring_forward(&self, storage: &Storage, table: &str) -> Result<()> {
        let Some(table) = self.root.tables.iter().find(|own| own.name == table) else {
            return Ok(());
        };
        let columns = || table.rows.iter().flat_map(|rows| rows.finals.iter().chain(&rows.steps));
        let chunks: u64 =
            columns().flat_map(|column| &column.runs).map(|run| run.blobs.len()).sum();
        let tails = columns().flat_map(|column| column.tail_log.iter().copied());
        match chunks {
            0 => Ok(()),
            _ => storage.store.bring_forward(table.events.bytes.extents().chain(tails)),
        }
    }

    /// Leaves in the file only what the last write needs, and gives the rest back. `report` gets
    /// the share that is done.
    pub fn compact(
        &self,
        storage: &Arc<Storage>,
        mut report: impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        let (snapshot, mut scrubber) = (storage.snapshot()?, Scrubber::default());
        let saved = self.checkpoints.iter().chain(&self.undo).flat_map(|saved| &saved.tables);
        for table in self.root.tables.iter().chain(saved) {
            report(0.0)?;
            scrubber
                .note_table(table, storage, &snapshot)
                .at(|| format!("table {:?}", table.name))?;
        }
        let stale = scrubber.stale_blobs(&snapshot)?;
        drop(snapshot);
        storage.store.compact(&self.needed, (&stale, &|blob| scrubber.scrub(blob)), report)
    }
}
