//! What a table keeps in memory about its steps: episodes, priorities, and what each kind of
//! sampler may draw. It knows nothing of the steps' contents.

mod aliases;
mod bits;
mod chain;
mod episodes;
mod events;
mod heap;
mod paged;
mod power;
mod priorities;
mod priority_pages;
mod pyramid;
mod review;
mod rule;
mod runs;
mod stretch;
mod view;

pub(crate) use aliases::Aliases;
pub use episodes::Episodes;
pub(crate) use events::{Event, OpenEpisode, Restatement};
pub(crate) use heap::HeapOrder;
pub(crate) use paged::{Paged, widen};
pub(crate) use power::powers;
pub(crate) use priority_pages::Piece;
pub(crate) use rule::Rule;
pub(crate) use stretch::Stretch;
pub(crate) use view::{View, ViewKey, Weighting};

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use self::episodes::Outline;
use self::priorities::Priorities;
use crate::model::End;

/// Scattered steps are prefetched so many at a time, while the ones before are worked on. The
/// processor drops most of a longer burst.
const STRIDE: usize = 16;

/// Changes take effect on the views' trees at the next [`Index::refresh`].
#[derive(Debug, Default)]
pub(crate) struct Index {
    pub episodes: Episodes,
    pub priorities: Priorities,
    /// Counted only in a table that limits it.
    pub times_sampled: Paged<u64>,
    /// Every live step that ends its episode and is no transition, while a queue looks out for them.
    pub dead_ends: Option<Vec<u64>>,
    /// A head, and how many final rows there were at that head.
    final_marks: VecDeque<(u64, u64)>,
    views: Vec<View>,
}

impl Index {
    pub fn view(&self, key: &ViewKey) -> Option<&View> {
        self.views.iter().find(|view| view.key == *key)
    }

    /// Builds the view if there is none. It is kept up to date for as long as the key that is
    /// returned is held. That shares the view's list of episodes, so comparing them is quick.
    pub fn lease_view(&mut self, key: ViewKey) -> Arc<ViewKey> {
        if let Some(view) = self.view(&key) {
            return view.lease.clone();
        }
        self.drop_unused_views();
        if key.weighting.is_some() || key.heap.is_some() {
            self.priorities.track_least(&self.episodes);
        }
        self.views.push_mut(View::new(key, &self.episodes, &self.priorities)).lease.clone()
    }

    pub fn drop_unused_views(&mut self) {
        self.views.retain(|view| Arc::strong_count(&view.lease) > 1);
    }

    pub fn greatest_priority(&mut self) -> f32 {
        self.priorities.greatest(&self.episodes.held())
    }

    /// Adds steps to the stream's open episode, or to a new one.
    #[inline]
    fn append(
        &mut self,
        stream: u32,
        count: u64,
        has_next: bool,
        priority_at: impl Fn(usize) -> f32,
    ) {
        let id = self.episodes.open_episode(stream).unwrap_or_else(|| {
            let id = self.episodes.next_episode;
            self.episodes.open(stream, id, Outline::default(), 0);
            id
        });
        let (before, head) = (self.outline_for_views(id), self.episodes.head);
        self.episodes.append(id, count, has_next);
        let first = self.episodes.oldest.clamp(head, head + count);
        self.priorities.insert(first..head + count, |step| priority_at((step - head) as usize));
        self.tell_views(id, &before);
    }

    fn end(&mut self, stream: u32, end: End) {
        if let Some(id) = self.episodes.open_episode(stream) {
            let before = self.outline_for_views(id);
            self.episodes.end(id, end);
            self.tell_views(id, &before);
        }
    }

    /// Reading a whole outline waits for the writes to its parts, a fifth of a short episode's time.
    #[inline(always)]
    fn outline_for_views(&self, id: u64) -> Outline {
        if self.views.is_empty() { Outline::default() } else { self.episodes.episode(id).outline }
    }

    fn discard(&mut self, stream: u32) {
        let Some(id) = self.episodes.open_episode(stream) else { return };
        let episode = self.episodes.episode(id);
        for stretch in self.episodes.stretches_at(id, 0..u32::MAX) {
            self.episodes.for_each_run(episode, stretch.indexes(), |steps| {
                self.views.iter_mut().for_each(|view| view.remove(steps.clone()));
                self.priorities.remove(steps);
            });
        }
        let previous = self.episodes.previous_in_stream(id);
        self.episodes.discard(id);
        let is_affected =
            |view: &&mut View| view.key.rule.is_across_episodes && view.key.includes(id);
        for view in self.views.iter_mut().filter(is_affected) {
            if let Some(last) = previous.and_then(|id| view.key.last_included(id, &self.episodes)) {
                let unchanged = self.episodes.episode(last).outline.len;
                if view.needs_review(last, &self.episodes) {
                    view.review((last, unchanged..unchanged), &self.episodes, &self.priorities);
                } else {
                    view.follow_stream((last, unchanged), &self.episodes, &self.priorities);
                }
            }
        }
    }

    /// Removes the oldest steps for as long as `excess` says that there are some too many.
    #[inline]
    pub fn evict(&mut self, excess: impl Fn(&Episodes) -> u64) {
        while self.episodes.live_steps > 0 && excess(&self.episodes) > 0 {
            let (id, count) = self.episodes.oldest_run(excess(&self.episodes));
            let steps = self.episodes.oldest..self.episodes.oldest + u64::from(count);
            self.views.iter_mut().for_each(|view| view.remove(steps.clone()));
            self.priorities.remove(steps);
            let (before, was_broken) =
                (self.episodes.episode(id).outline, self.episodes.is_broken(id));
            self.episodes.evict(id, count);
            for view in &mut self.views {
                match was_broken || view.key.rule.stride > 1 {
                    true => view.review((id, 0..0), &self.episodes, &self.priorities),
                    false => view.follow((&before, count), id, &self.episodes, &self.priorities),
                }
            }
        }
    }

    /// Removes one step, if it is live.
    pub fn remove(&mut self, step: u64) {
        if !self.episodes.is_live(step) {
            return;
        } else if step == self.episodes.oldest {
            return self.evict(|episodes| u64::from(episodes.oldest == step));
        }
        let (id, index) = self.episodes.place_of(step);
        self.priorities.remove(step..step + 1);
        self.episodes.remove(id, step);
        for view in &mut self.views {
            view.remove(step..step + 1);
            view.review((id, index..index + 1), &self.episodes, &self.priorities);
        }
    }

    /// Takes members out of one view, or puts them back.
    pub fn set_members(&mut self, key: &ViewKey, steps: &[u64], are_members: bool) {
        let Some(view) = self.views.iter_mut().find(|view| view.key == *key) else { return };
        for &step in steps {
            match are_members {
                true => view.add(step..step + 1, &self.priorities),
                false => view.remove(step..step + 1),
            }
        }
        view.refresh(&self.episodes.held(), &self.priorities);
    }

    /// Follows a change to the end of an episode.
    #[inline]
    fn tell_views(&mut self, id: u64, before: &Outline) {
        for view in &mut self.views {
            if view.needs_review(id, &self.episodes) {
                view.review((id, before.len..u32::MAX), &self.episodes, &self.priorities);
            } else {
                view.follow((before, 0), id, &self.episodes, &self.priorities);
            }
        }
    }

    /// Says when a step's priority was set, if it is live.
    pub fn set_touch(&mut self, step: u64, clock: u64) {
        if self.episodes.is_live(step) {
            *self.priorities.touches.get_mut(step) = clock;
            self.views.iter_mut().for_each(|view| view.reorder(step..step + 1));
        }
    }

    /// Drops the steps that are not live, with their priorities.
    pub fn keep_live(&self, steps: &mut Vec<u64>, priorities: &mut Vec<f32>) {
        let mut kept = 0;
        for position in 0..steps.len().min(priorities.len()) {
            (steps[kept], priorities[kept]) = (steps[position], priorities[position]);
            kept += usize::from(self.episodes.is_live(steps[kept]));
        }
        steps.truncate(kept);
        priorities.truncate(kept);
    }

    /// Changes the priorities of live steps. Of two changes to one step, the later holds.
    pub fn set_priorities(&mut self, steps: &[u64], priorities: &[f32]) {
        if !self.priorities.has_extremes() {
            return self.priorities.overwrite(steps, priorities);
        }
        let mut later = steps.chunks(STRIDE).skip(1);
        for (steps, priorities) in steps.chunks(STRIDE).zip(priorities.chunks(STRIDE)) {
            for &step in later.next().unwrap_or_default() {
                self.priorities.prefetch(step);
                self.views.iter().for_each(|view| view.prefetch_mass(step));
            }
            self.views.iter_mut().for_each(|view| view.reweigh(steps, priorities));
            steps.iter().zip(priorities).for_each(|(&step, &p)| self.priorities.set(step, p));
        }
    }

    /// Changes the priorities of those of `steps` that are live. `priority_at` takes an offset.
    pub fn set_priority_range(&mut self, steps: Range<u64>, priority_at: impl Fn(usize) -> f32) {
        let mut left = self.held_among(&steps);
        while let Some(live) = self.episodes.first_live(left.clone()) {
            left.start = live.end;
            let priority_of = |step| priority_at((step - steps.start) as usize);
            self.priorities.set_range(live.clone(), priority_of);
            self.views.iter_mut().for_each(|view| view.weigh(live.clone(), &self.priorities));
        }
    }

    /// The same for one priority. Pages that have it already are passed over, views and all.
    pub fn fill_priorities(&mut self, steps: Range<u64>, new: f32) {
        let mut left = self.held_among(&steps);
        while !left.is_empty() {
            let piece = self.priorities.leading(&left);
            let end = left.start + piece.len();
            if !matches!(piece, Piece::Equal { priority, .. } if priority == new) {
                self.set_priority_range(left.start..end, |_| new);
            }
            left.start = end;
        }
    }

    fn held_among(&self, steps: &Range<u64>) -> Range<u64> {
        steps.start.max(self.episodes.oldest)..steps.end.min(self.episodes.head)
    }

    pub fn refresh(&mut self) {
        let held = self.episodes.held();
        self.priorities.refresh(&held);
        self.times_sampled.release_before(held.start);
        self.views.iter_mut().for_each(|view| view.refresh(&held, &self.priorities));
    }
}
