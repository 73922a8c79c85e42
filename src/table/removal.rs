//! Removing steps from anywhere: by the table's remover, and once they have been sampled enough.

use super::authorship::Author;
use super::gate::Side;
use super::options::Remover;
use super::state::TableState;
use crate::index::{Rule, ViewKey, Weighting};
use crate::journal::Event;
use crate::sample::{Strategy, pick};
use crate::store::records::SamplerRecord;

impl TableState {
    /// Brings the table down to `capacity` with a remover other than FIFO.
    pub(super) fn remove_excess(&mut self, capacity: u64) {
        let (strategy, weighting) = match Remover::of(&self.settings) {
            Remover::Fifo => (Strategy::Fifo, None),
            Remover::Lifo => (Strategy::Lifo, None),
            Remover::MinHeap => (Strategy::MinHeap, None),
            Remover::MaxHeap => (Strategy::MaxHeap, None),
            Remover::Uniform => (Strategy::Uniform, None),
            Remover::Prioritized { alpha } => {
                (Strategy::Prioritized, Some(Weighting { alpha, epsilon: 0.0 }))
            }
        };
        let (rule, heap) = (Rule::ANY_STEP, strategy.heap_order());
        let key = ViewKey { rule, one_per_episode: false, weighting, heap, only: None };
        // Each write has a generator of its own, so there is no position to save.
        let mut position = SamplerRecord::new(self.episodes().head, 0.0);
        while self.episodes().live_steps > capacity {
            let index = &mut self.timeline.index;
            index.refresh();
            self.remover_lease.get_or_insert_with(|| index.lease_view(key.clone()).1);
            let Some(view) = index.view(&key) else { return };
            let step = pick(strategy, view, index, &mut position, 1).steps[0];
            self.remove(step);
        }
    }

    /// The step is live, and the table must be settled afterwards.
    pub(super) fn remove(&mut self, step: u64) {
        let episodes = &self.timeline.index.episodes;
        // The table's record says which step is the oldest.
        if step != episodes.oldest {
            self.events.push(Event::Remove { age: episodes.head - step });
        }
        self.timeline.index.remove(step);
    }

    /// Counts a batch of `count` that is handed over. `steps` are its own, if the table limits how
    /// often each is sampled.
    pub fn count_batch(&mut self, author: Author, count: u64, steps: &[u64]) {
        if !steps.is_empty() {
            self.authorship.note_change(author, || self.storage.new_series());
        }
        self.flow.sampled += count;
        let (limit, live) = (self.settings.max_times_sampled, self.episodes().live_steps);
        for &step in steps {
            if !self.episodes().is_live(step) {
                continue;
            }
            let times = self.timeline.index.times_sampled.get_mut(step);
            *times += 1;
            match limit.is_some_and(|limit| *times >= limit.into()) {
                true => self.remove(step),
                false => self.times_sampled_log.note_change(step, live),
            }
        }
        if self.episodes().live_steps != live {
            self.settle();
        }
        self.wake(Side::Writers);
    }

    #[inline]
    pub(super) fn wake(&self, side: Side) {
        if self.settings.limiter.is_some() {
            self.gate.wake(side);
        }
    }

    /// From now on, heaps know in which order steps of equal priority were written or updated.
    pub fn keep_touches(&mut self) {
        self.needs_touches = true;
        self.touch_clock.get_or_insert(0);
    }

    /// Notes that the priorities of live steps have just been set.
    #[inline]
    pub(super) fn touch(&mut self, steps: impl Iterator<Item = u64>) {
        let Some(clock) = &mut self.touch_clock else { return };
        for step in steps {
            *clock += 1;
            self.timeline.index.set_touch(step, *clock);
            self.touch_log.note_change(step, self.timeline.index.episodes.live_steps);
        }
    }
}
