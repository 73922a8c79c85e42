//! Everything that one table holds in memory, and how it is saved and loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use super::authorship::{Author, Authorship};
use super::check::check_counters;
use super::dead_ends::Consumers;
use super::gate::Gate;
use super::options::Remover;
use super::repack::{Repack, read_aliases};
use super::source::Attachment;
use super::timeline::Timeline;
use crate::column::Outbox;
use crate::data::Schema;
use crate::database::Freshness;
use crate::error::{Result, bail};
use crate::index::{Episodes, Index};
use crate::journal::{EventLog, PriorityLog, TallyLog};
use crate::rows::{Layout, Rows, mutable_fields};
use crate::storage::Storage;
use crate::store::Snapshot;
use crate::store::records::{
    ClientRecord, FlowRecord, MovedRecord, SamplerRecord, SettingsRecord, TableRecord,
};

/// Counters that rise with each change and never rewind, to tell whether work done earlier holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Versions {
    /// Which fields a batch has, and the views: rises with a new schema, a reload or a repack.
    pub layout: u64,
    pub steps: u64,
    pub priorities: u64,
}

/// Since the database was opened.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub inserted: u64,
    pub priorities_updated: u64,
}

pub(crate) struct TableState {
    pub(super) storage: Arc<Storage>,
    pub settings: SettingsRecord,
    /// `None` until there is a schema.
    pub rows: Option<Rows>,
    pub timeline: Timeline,
    pub(super) events: EventLog,
    pub(super) priority_log: PriorityLog,
    pub(super) times_sampled_log: TallyLog,
    pub(super) touch_log: TallyLog,
    /// `None` unless a heap has needed it.
    pub(super) touch_clock: Option<u64>,
    /// Whether a heap needs it, even after a restore to a time when none did.
    pub(super) needs_touches: bool,
    /// Keeps the view that the remover picks from.
    pub(super) remover_lease: Option<Arc<()>>,
    pub(super) consumers: Consumers,
    pub(super) repack: Option<Box<Repack>>,
    /// `None` until what the last repack has moved is in the file.
    pub(super) moved: Option<MovedRecord>,
    pub(super) flow: FlowRecord,
    pub gate: Arc<Gate>,
    /// The size of the last write that was put to the rate limiter.
    pub last_write_len: u64,
    pub tally: Tally,
    pub clients: BTreeMap<u128, ClientRecord>,
    /// Streams whose next row under next-step autoreset is a filler.
    pub(super) fillers_due: BTreeSet<u32>,
    /// Hashes of the final values that those fillers start from, where this opening has seen them.
    pub(super) filler_starts: BTreeMap<u32, u64>,
    /// The named samplers.
    pub samplers: BTreeMap<String, Arc<Mutex<SamplerRecord>>>,
    pub versions: Versions,
    /// `Some` if the rows and the episode log are another file's.
    pub attachment: Option<Attachment>,
    pub authorship: Authorship,
    /// Steps before this were there when the database was opened.
    pub inherited_head: u64,
    /// Whether its open episodes are to be cut before the next write or batch.
    pub is_cut_due: bool,
    /// Stands for the steps as they were at a version of them.
    stamp: (u128, u64),
}

impl TableState {
    pub fn new(storage: &Arc<Storage>, settings: SettingsRecord) -> Self {
        let needs_touches = matches!(Remover::of(&settings), Remover::MinHeap | Remover::MaxHeap);
        Self {
            storage: storage.clone(),
            settings,
            rows: None,
            timeline: Timeline::default(),
            events: EventLog::new(storage),
            priority_log: PriorityLog::new(storage),
            times_sampled_log: TallyLog::new(storage),
            touch_log: TallyLog::new(storage),
            touch_clock: needs_touches.then_some(0),
            needs_touches,
            remover_lease: None,
            consumers: Consumers::default(),
            repack: None,
            moved: Some(MovedRecord::default()),
            flow: FlowRecord::default(),
            gate: Arc::default(),
            last_write_len: 0,
            tally: Tally::default(),
            clients: BTreeMap::new(),
            fillers_due: BTreeSet::new(),
            filler_starts: BTreeMap::new(),
            samplers: BTreeMap::new(),
            versions: Versions::default(),
            attachment: None,
            authorship: Authorship::default(),
            inherited_head: 0,
            is_cut_due: false,
            stamp: (0, 0),
        }
    }

    #[inline]
    pub fn index(&self) -> &Index {
        &self.timeline.index
    }

    #[inline]
    pub fn episodes(&self) -> &Episodes {
        &self.timeline.index.episodes
    }

    pub fn schema(&self) -> Option<&Schema> {
        self.rows.as_ref().map(|rows| &rows.layout.schema)
    }

    pub fn set_layout(&mut self, layout: Layout) -> Result<()> {
        let mutable = mutable_fields(&layout.schema, &self.settings.mutable)?;
        self.rows.insert(Rows::new(&self.storage, layout, true)).make_mutable(mutable);
        self.versions.layout += 1;
        Ok(())
    }

    /// Frees the steps and the index. The settings, the attachment, and who uses the table stay.
    pub fn clear(&mut self) {
        let old = std::mem::replace(self, Self::new(&self.storage, self.settings.clone()));
        (self.samplers, self.attachment) = (old.samplers, old.attachment);
        (self.gate, self.tally, self.clients) = (old.gate, old.tally, old.clients);
        (self.needs_touches, self.authorship) = (old.needs_touches, old.authorship);
        (self.is_cut_due, self.consumers) = (old.is_cut_due, old.consumers);
        self.inherited_head = old.inherited_head;
        self.versions = Versions { layout: old.versions.layout + 1, ..old.versions };
    }

    /// A number that other steps have not had, in this file or another.
    pub(super) fn stamp(&mut self) -> u128 {
        if self.stamp.1 != self.versions.steps {
            self.restamp(
                self.stamp.0,
                u128::from(self.storage.nonce) << 64 | u128::from(self.storage.new_series()),
            );
        }
        self.stamp.0
    }

    /// Declares the steps to be the result of making `change` to those of an `earlier` stamp.
    pub(super) fn restamp(&mut self, earlier: u128, change: u128) {
        self.keep_stamp(xxh3_128(bytemuck::bytes_of(&[earlier, change])));
    }

    pub(super) fn keep_stamp(&mut self, stamp: u128) {
        self.stamp = (stamp, self.versions.steps);
    }

    /// Makes `change`, and notes who has. Cutting an episode does not count: it keeps the stamp.
    #[inline]
    pub(super) fn change_as<T>(
        &mut self,
        author: Author,
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let before = self.versions;
        let result = change(self);
        let has_new_steps =
            self.versions.steps != before.steps && self.versions.steps != self.stamp.1;
        if has_new_steps || self.versions.priorities != before.priorities {
            self.authorship.note_change(author, || self.storage.new_series());
        }
        result
    }

    /// Hands over sealed chunks, so that memory stays bounded between commits.
    pub fn spill(&mut self, outbox: &mut Outbox) {
        if self.attachment.is_none() {
            self.rows.iter_mut().for_each(|rows| rows.spill(outbox));
            self.events.spill(outbox);
        }
    }

    /// Hands over all that is not in the file, and describes this moment.
    pub fn capture(&mut self, name: &str, outbox: &mut Outbox) -> TableRecord {
        self.timeline.index.drop_unused_views();
        if let Some(Attachment::Lost { saved, record, .. }) = &self.attachment {
            return TableRecord { source: Some(record.clone()), ..*saved.clone() };
        }
        let Index { episodes, priorities, times_sampled, .. } = &self.timeline.index;
        let mut record = TableRecord {
            times_sampled: self.times_sampled_log.capture(times_sampled, episodes, outbox),
            touches: self.touch_log.capture(&priorities.touches, episodes, outbox),
            touch_clock: self.touch_clock,
            flow: self.flow,
            clients: self.clients.iter().map(|(&id, &client)| (id, client)).collect(),
            name: name.into(),
            settings: self.settings.clone(),
            priorities: self.priority_log.capture(&self.timeline.index, outbox),
            oldest: self.episodes().oldest,
            head: self.episodes().head,
            fillers_due: self.fillers_due.iter().copied().collect(),
            samplers: self.samplers.iter().map(|(name, s)| (name.clone(), *s.lock())).collect(),
            source: self.attachment.as_ref().map(|attachment| attachment.record().clone()),
            ..TableRecord::default()
        };
        if record.source.is_none() {
            record.rows = self.rows.as_mut().map(|rows| rows.capture(outbox));
            record.moved = self.capture_aliases(outbox);
            (record.events, record.stamp) = (self.events.capture(outbox), self.stamp());
        }
        record
    }

    /// Replaces the steps and priorities by those of `record`.
    pub fn load(&mut self, record: &TableRecord, snapshot: &Snapshot<'_>) -> Result<()> {
        self.clear();
        if let Some(source) = &record.source {
            check_counters(record)?;
            return self.load_attached(record, source, snapshot);
        }
        self.timeline = Timeline::starting_at(record.oldest);
        self.replay(record, snapshot).inspect_err(|_| self.clear())?;
        // Salvage may have left steps out.
        self.forget_lost_steps();
        Ok(())
    }

    /// Moves on to a later `record` of the same history, reading only what is new if it can.
    pub fn follow(&mut self, record: &TableRecord, snapshot: &Snapshot<'_>) -> Result<()> {
        let followed = match &self.attachment {
            Some(Attachment::Open(_)) if self.check_source(Freshness::Latest).is_ok() => {
                self.replay_priorities(record, snapshot)
            }
            None if self.episodes().head > record.oldest
                && self.moved == Some(record.moved)
                && self.events.can_catch_up(&record.events) =>
            {
                self.replay(record, snapshot)
            }
            _ => return self.load_as_follower(record, snapshot),
        };
        followed.inspect_err(|_| self.clear())
    }

    /// As [`Self::load`], and if a source is unusable, looks wherever the writer now has it.
    pub fn load_as_follower(
        &mut self,
        record: &TableRecord,
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        if self.check_source(Freshness::Latest).is_err() {
            self.attachment = None;
        }
        self.load(record, snapshot)
    }

    fn replay(&mut self, record: &TableRecord, snapshot: &Snapshot<'_>) -> Result<()> {
        self.replay_steps(record, snapshot, &self.storage.clone())?;
        self.replay_priorities(record, snapshot)
    }

    /// `storage` is that of the file that `record` is from.
    pub(super) fn replay_steps(
        &mut self,
        record: &TableRecord,
        snapshot: &Snapshot<'_>,
        storage: &Arc<Storage>,
    ) -> Result<()> {
        if record.settings.remover >= Remover::KINDS {
            bail!(Unsupported, "its remover needs a newer replaydb");
        }
        check_counters(record)?;
        let is_first_load = self.episodes().head == 0;
        if let (Some(stored), None) = (&record.rows, &self.rows) {
            self.rows = Some(Rows::new(storage, Layout::from_records(&stored.fields)?, true));
            self.versions.layout += 1;
        }
        if let (Some(stored), Some(rows)) = (&record.rows, &mut self.rows) {
            self.versions.layout += u64::from(rows.next_was_given != stored.next_was_given);
            rows.catch_up(stored, record.oldest..record.head, snapshot)?;
        }
        let timeline = &mut self.timeline;
        if self.moved.replace(record.moved) != Some(record.moved) {
            let episodes = &mut timeline.index.episodes;
            [episodes.step_ids, episodes.episode_ids] = read_aliases(record, snapshot)?;
        }
        self.events
            .catch_up(&record.events, snapshot, |event| timeline.replay(event, record.head))?;
        timeline.index.evict(|episodes| record.oldest.saturating_sub(episodes.oldest));
        if timeline.index.episodes.window() != (record.oldest..record.head) {
            bail!(Corrupt, "its episode log does not lead to its steps");
        }
        timeline.newly_unneeded_finals();
        self.check_rows(is_first_load)?;
        self.versions.steps += 1;
        self.keep_stamp(record.stamp);
        Ok(())
    }

    pub(super) fn replay_priorities(
        &mut self,
        record: &TableRecord,
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        let index = &mut self.timeline.index;
        self.priority_log.catch_up(&record.priorities, snapshot, index)?;
        self.touch_log.catch_up(&record.touches, snapshot, |step, at| index.set_touch(step, at))?;
        self.times_sampled_log.catch_up(&record.times_sampled, snapshot, |step, times| {
            if index.episodes.is_live(step) {
                *index.times_sampled.get_mut(step) = times.min(u32::MAX.into());
            }
        })?;
        self.touch_clock = record.touch_clock;
        index.refresh();
        self.versions.priorities += 1;
        Ok(())
    }
}
