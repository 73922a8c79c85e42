//! The part of a table that knows which steps are live, and how they form episodes.

use std::sync::Arc;

use super::later::Later;
use crate::index::{Aliases, Event, Index};
use crate::model::{Result, bail};
use crate::storage::{BrokenRecord, EventLog, MovedIds, Outbox, SavedTable, Storage, TableInFile};

pub(super) struct LoggedEpisodes {
    /// Only what is not logged here changes directly: priorities, views, and the oldest step.
    pub index: Index,
    log: EventLog,
    moved: MovedIds,
    /// The first step that has been removed or altered since this was last taken.
    pub first_altered: Option<u64>,
}

impl LoggedEpisodes {
    /// Steps before `oldest` will only be counted. `storage` is that of the file that has the log.
    pub fn new(storage: &Arc<Storage>, oldest: u64) -> Self {
        let (index, log) = (Index::starting_at(oldest), EventLog::new(storage));
        Self { index, log, moved: MovedIds::none(), first_altered: None }
    }

    pub fn live_steps(&self) -> u64 {
        self.index.episodes.live_steps
    }

    pub fn record(&mut self, event: Event<'_>) {
        self.record_from(0, event, |_| 0.0);
    }

    /// `priority_at` gives the priority of each new step, by its distance from the step `first`.
    #[inline(always)]
    pub fn record_from(
        &mut self,
        first: u64,
        event: Event<'_>,
        priority_at: impl Fn(usize) -> f32,
    ) {
        let done = (self.index.episodes.head - first) as usize;
        self.index.apply(event, |offset| priority_at(done + offset));
        self.log.push(event);
    }

    /// The step is live, and the table must be settled afterwards.
    pub fn remove(&mut self, step: u64) {
        // A saved table says which step is its oldest.
        if step != self.index.episodes.oldest {
            self.log.push(Event::Remove { age: self.index.episodes.head - step });
        }
        self.index.remove(step);
        self.note_altered(step);
    }

    pub fn note_altered(&mut self, step: u64) {
        self.first_altered = Some(self.first_altered.map_or(step, |first| first.min(step)));
    }

    /// Comes before a change to an episode as a whole.
    pub fn note_altered_episode(&mut self, number: u64) {
        let all = &self.index.episodes;
        if all.episode(number).outline.len > 0 {
            self.note_altered(all.step_at(all.episode(number), 0));
        }
    }

    /// Gives the steps and the episodes the ids that they had before a repack.
    pub fn set_aliases(&mut self, steps: Aliases, episodes: Aliases) {
        (self.index.episodes.step_ids, self.index.episodes.episode_ids) = (steps, episodes);
        self.moved = MovedIds::UNSAVED;
    }

    /// Follows a change. Returns the first final row that is needed, if that has moved on.
    #[inline]
    pub fn settle(&mut self) -> Option<u64> {
        self.index.refresh();
        self.log.maintain(&self.index.episodes);
        self.index.newly_unneeded_finals()
    }

    /// Comes before a compaction, after which no later commit may bring removed attributes back.
    pub fn start_afresh(&mut self) {
        self.log.seal_early();
    }

    pub fn seal_if_long(&mut self) {
        self.log.seal_if_long();
    }

    pub fn spill(&mut self, outbox: &mut Outbox) {
        self.log.spill(outbox);
    }

    pub fn capture(&mut self, saved: &mut SavedTable, storage: &Storage, outbox: &mut Outbox) {
        saved.moved = self.moved.capture(&self.index.episodes, storage, outbox);
        saved.events = self.log.capture(outbox);
        saved.broken = BrokenRecord::of(&self.index.episodes);
    }

    /// Whether `saved` has every event that has come since.
    pub fn can_catch_up(&self, saved: &SavedTable) -> bool {
        self.index.episodes.head > saved.held.start
            && self.moved.is_at(&saved.moved)
            && self.log.can_catch_up(&saved.events)
    }

    /// Up to `head`, which for an attached table may be an earlier one of its source.
    pub fn catch_up(&mut self, table: TableInFile<'_>, head: u64) -> Result<Option<Later>> {
        let (Self { index, log, moved, .. }, TableInFile { saved, snapshot, .. }) = (self, table);
        moved.catch_up(table, &mut index.episodes)?;
        let (has_grown, mut later) = (head < saved.held.end, None);
        log.catch_up(&saved.events, snapshot, |event| {
            let adds =
                || matches!(event, Event::Steps { .. } | Event::Skip { .. } | Event::Open { .. });
            if has_grown && (later.is_some() || (index.episodes.head == head && adds())) {
                later.get_or_insert_with(|| Later::after(&index.episodes)).note(event);
                return Ok(());
            }
            index.replay(event, head)
        })?;
        index.evict(|episodes| saved.held.start.saturating_sub(episodes.oldest));
        if index.episodes.held() != (saved.held.start..head) {
            bail!(Corrupt, "its episode log does not lead to its steps");
        }
        index.newly_unneeded_finals();
        Ok(later)
    }
}
