//! Steps that have been removed from the middle of the table, and the stretches between them.
//!
//! Such a step stays in its episode, as the next values of the one before it, until the front of
//! the table passes it or a repack leaves it behind. No sample leaves its stretch.

use std::collections::BTreeSet;
use std::ops::Range;

use super::bits::Bits;
use super::episodes::{EPISODES_PER_PAGE, Episodes, Outline};
use super::paged::Paged;

#[derive(Debug, Default)]
pub(super) struct Removed {
    pub steps: Bits,
    /// Each after its episode.
    by_episode: BTreeSet<(u64, u64)>,
    pub counts: Paged<u32, EPISODES_PER_PAGE>,
}

impl Removed {
    pub fn insert(&mut self, episode: u64, step: u64) {
        self.steps.set(step..step + 1, true);
        self.by_episode.insert((episode, step));
        *self.counts.get_mut(episode) += 1;
    }

    pub fn forget(&mut self, episode: u64, step: u64) {
        self.steps.set(step..step + 1, false);
        self.by_episode.remove(&(episode, step));
        *self.counts.get_mut(episode) -= 1;
    }

    pub fn forget_episode(&mut self, episode: u64) {
        while let Some(&(_, step)) = self.by_episode.range((episode, 0)..(episode + 1, 0)).next() {
            self.forget(episode, step);
        }
    }
}

/// Live steps that follow one another in an episode, with no live one on either side.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub episode: u64,
    /// The index of its first step in the episode.
    pub first: u32,
    pub outline: Outline,
    /// Whether a removed step follows it.
    pub is_broken_off: bool,
}

impl Stretch {
    pub fn indexes(&self) -> Range<u32> {
        self.first..self.first + self.outline.len
    }

    /// From indexes in the stretch to those in its episode.
    pub(super) fn shift(&self, indexes: Range<u32>) -> Range<u32> {
        self.first.saturating_add(indexes.start)..self.first.saturating_add(indexes.end)
    }
}

impl Episodes {
    /// Whether some episode holds a removed step.
    #[inline]
    pub fn is_any_broken(&self) -> bool {
        !self.removed.by_episode.is_empty()
    }

    #[inline]
    pub fn is_broken(&self, id: u64) -> bool {
        self.removed.counts.value(id) > 0
    }

    /// The broken episodes from `first` on, each once for every removed step that it holds.
    pub(crate) fn broken_from(&self, first: u64) -> impl DoubleEndedIterator<Item = u64> {
        self.removed.by_episode.range((first, 0)..).map(|&(id, _)| id)
    }

    #[inline]
    pub fn live_len(&self, id: u64) -> u32 {
        self.episode(id).outline.len - self.removed.counts.value(id)
    }

    /// An episode that is not broken.
    #[inline(always)]
    pub(super) fn whole(&self, id: u64) -> Stretch {
        let episode = self.episode(id);
        let outline = Outline { end: self.end_of(episode), ..episode.outline };
        Stretch { episode: id, first: 0, outline, is_broken_off: false }
    }

    /// A live step's stretch, and its index in the episode.
    #[inline(always)]
    pub fn stretch_of(&self, step: u64) -> (Stretch, u32) {
        let (id, index) = self.place_of(step);
        (if self.is_broken(id) { self.part_around(id, step) } else { self.whole(id) }, index)
    }

    fn part_around(&self, id: u64, step: u64) -> Stretch {
        let (whole, removed) = (self.whole(id).outline, &self.removed.by_episode);
        let index = |&(_, step): &(u64, u64)| self.place_of(step).1;
        let first = removed.range((id, 0)..(id, step)).next_back().map_or(0, |r| index(r) + 1);
        let end = removed.range((id, step)..(id + 1, 0)).next().map(index);
        let outline = Outline {
            len: end.unwrap_or(whole.len) - first,
            is_clipped: whole.is_clipped || first > 0,
            has_next: whole.has_next || end.is_some(),
            end: whole.end.filter(|_| end.is_none()),
        };
        Stretch { episode: id, first, outline, is_broken_off: end.is_some() }
    }

    /// The stretches of an episode that have a step at one of `indexes`.
    pub fn stretches_at(&self, id: u64, indexes: Range<u32>) -> impl Iterator<Item = Stretch> {
        let episode = self.episode(id);
        let mut left = indexes.start..indexes.end.min(episode.outline.len);
        std::iter::from_fn(move || {
            let mut steps = left.by_ref().map(|index| self.step_at(episode, index));
            let (stretch, _) = self.stretch_of(steps.find(|&s| !self.removed.steps.contains(s))?);
            left.start = stretch.indexes().end;
            Some(stretch)
        })
    }

    /// All stretches, by episode.
    pub fn stretches(&self) -> impl Iterator<Item = Stretch> {
        self.iter().flat_map(|(id, _)| {
            let is_broken = self.is_broken(id);
            let parts = self.stretches_at(id, 0..if is_broken { u32::MAX } else { 0 });
            parts.chain((!is_broken).then(|| self.whole(id)))
        })
    }

    /// An episode's live steps, in order.
    pub fn steps_of(&self, id: u64) -> impl Iterator<Item = u64> {
        let episode = self.episode(id);
        let steps = (0..episode.outline.len).map(|index| self.step_at(episode, index));
        steps.filter(|&step| !self.removed.steps.contains(step))
    }
}
