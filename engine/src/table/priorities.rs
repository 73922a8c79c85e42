//! The part of a table that sets priorities, and logs them.

use std::sync::Arc;

use crate::index::Index;
use crate::model::{Remover, Result, Settings};
use crate::storage::{Outbox, PriorityLog, SavedTable, Storage, TableInFile, TallyLog};

pub(super) struct LoggedPriorities {
    log: PriorityLog,
    /// Of when each priority was set, by which heaps order equal ones.
    touch_log: TallyLog,
    /// `None` unless a heap has needed it.
    touch_clock: Option<u64>,
    /// Whether a heap needs it, even after a restore to a time when none did.
    needs_touches: bool,
    version: u64,
    /// Since the database was opened.
    updated: u64,
}

impl LoggedPriorities {
    pub fn new(storage: &Arc<Storage>, settings: &Settings) -> Self {
        let needs_touches = matches!(settings.remover, Remover::MinHeap | Remover::MaxHeap);
        let (log, touch_log) = (PriorityLog::new(storage), TallyLog::new(storage));
        let touch_clock = needs_touches.then_some(0);
        Self { log, touch_log, touch_clock, needs_touches, version: 0, updated: 0 }
    }

    /// Forgets what has been logged.
    pub fn clear(&mut self, storage: &Arc<Storage>) {
        (self.log, self.touch_log) = (PriorityLog::new(storage), TallyLog::new(storage));
        self.touch_clock = self.needs_touches.then_some(0);
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn updated(&self) -> u64 {
        self.updated
    }

    pub fn largest_seen(&self) -> f32 {
        self.log.largest_seen
    }

    pub fn forget_largest(&mut self) {
        self.log.largest_seen = 1.0;
    }

    pub fn keep_touches(&mut self) {
        self.needs_touches = true;
        self.resume_writing();
    }

    pub fn resume_writing(&mut self) {
        self.touch_clock = self.touch_clock.or(self.needs_touches.then_some(0));
    }

    /// Follows a write of the steps from `first` on, which may have been `given` priorities.
    #[inline]
    pub fn note_new_steps(&mut self, index: &mut Index, first: u64, given: &[f32]) {
        self.log.note_seen(given);
        self.touch(index, first..index.episodes.head);
    }

    #[inline]
    fn touch(&mut self, index: &mut Index, steps: impl Iterator<Item = u64>) {
        let Some(clock) = &mut self.touch_clock else { return };
        for step in steps {
            *clock += 1;
            index.set_touch(step, *clock);
            self.touch_log.note_change(step, index.episodes.live_steps);
        }
    }

    /// Returns how many of the steps were live. The priorities have been checked.
    pub fn update(&mut self, index: &mut Index, steps: &[u64], priorities: &[f32]) -> usize {
        if !steps.iter().all(|&step| index.episodes.is_live(step)) {
            let (mut steps, mut priorities) = (steps.to_vec(), priorities.to_vec());
            index.keep_live(&mut steps, &mut priorities);
            return self.update(index, &steps, &priorities);
        }
        index.set_priorities(steps, priorities);
        self.touch(index, steps.iter().copied());
        index.refresh();
        self.log.note_changes(steps, priorities, index.episodes.live_steps);
        self.updated += steps.len() as u64;
        self.version += 1;
        steps.len()
    }

    /// Follows a repack, after which the `moved` steps of `old` are the first of `new`.
    pub fn carry_over(&mut self, old: &Index, moved: &[u64], new: &mut Index) {
        let first = new.episodes.step_ids.first;
        let priority_at = |offset: usize| old.priorities.of(moved[offset]);
        new.set_priority_range(first..first + moved.len() as u64, priority_at);
        if self.touch_clock.is_some() {
            let live = moved.iter().zip(first..).filter(|(was, _)| old.episodes.is_live(**was));
            live.for_each(|(&was, step)| new.set_touch(step, old.priorities.touches.value(was)));
        }
        self.log.note_all_changed();
        self.touch_log.note_all_changed();
    }

    pub fn capture(&mut self, saved: &mut SavedTable, index: &Index, outbox: &mut Outbox) {
        saved.touches = self.touch_log.capture(&index.priorities.touches, &index.episodes, outbox);
        (saved.priorities, saved.touch_clock) = (self.log.capture(index, outbox), self.touch_clock);
    }

    /// The index must already have the steps of `table`.
    pub fn catch_up(&mut self, table: TableInFile<'_>, index: &mut Index) -> Result<()> {
        let TableInFile { saved, snapshot, .. } = table;
        self.log.catch_up(&saved.priorities, snapshot, index)?;
        self.touch_log.catch_up(&saved.touches, snapshot, |step, at| index.set_touch(step, at))?;
        self.touch_clock = saved.touch_clock;
        self.version += 1;
        Ok(())
    }

    /// Starts with the priorities of a table in another file.
    pub fn take_from(&mut self, theirs: TableInFile<'_>, index: &mut Index) -> Result<()> {
        let mut log = PriorityLog::new(theirs.storage);
        log.catch_up(&theirs.saved.priorities, theirs.snapshot, index)?;
        self.log.largest_seen = log.largest_seen;
        index.refresh();
        Ok(())
    }
}
