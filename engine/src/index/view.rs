//! The steps that one kind of sampler may draw, kept up to date by every write.

use std::ops::Range;
use std::sync::Arc;

use super::STRIDE;
use super::bits::Bits;
use super::episodes::{Episodes, Outline};
use super::heap::{Heap, HeapOrder};
use super::paged::Paged;
use super::power::{power, powers};
use super::priorities::Priorities;
use super::priority_pages::Piece;
use super::pyramid::{Pyramid, SUM, combine, descend_once};
use super::rule::Rule;
use super::stretch::Stretch;

/// Masses that share a cache line and an entry of the tree.
const LEAF: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Weighting {
    pub alpha: f64,
    pub epsilon: f64,
}

impl Weighting {
    #[inline(always)]
    pub fn mass(self, priority: f32) -> f32 {
        power(f64::from(priority) + self.epsilon, self.alpha)
    }

    fn weigh(self, priorities: &[f32], masses: &mut [f32]) {
        powers(priorities, |priority| f64::from(priority) + self.epsilon, self.alpha, masses);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ViewKey {
    pub rule: Rule,
    /// Holds only each episode's first start, so that a draw is uniform over episodes.
    pub one_per_episode: bool,
    pub weighting: Option<Weighting>,
    pub heap: Option<HeapOrder>,
    /// The sorted numbers of the only episodes to draw from.
    pub only: Option<Arc<Vec<u64>>>,
}

impl ViewKey {
    #[inline]
    pub fn includes(&self, episode: u64) -> bool {
        self.only.as_ref().is_none_or(|ids| ids.binary_search(&episode).is_ok())
    }

    /// The indexes, in its episode, among which are the stretch's steps that can be drawn: the
    /// first, and then one at every stride.
    pub fn starts_of(&self, stretch: &Stretch, episodes: &Episodes) -> Range<u32> {
        let fitting = stretch.shift(match self.rule.is_across_episodes {
            true => self.members_in_chain(stretch, episodes),
            false => self.rule.starts(&stretch.outline),
        });
        self.rule.first_at_stride(stretch, fitting.start, episodes)..fitting.end
    }

    pub(super) fn members_of(&self, stretch: &Stretch, episodes: &Episodes) -> Range<u32> {
        self.members_among(self.starts_of(stretch, episodes))
    }

    fn members_among(&self, starts: Range<u32>) -> Range<u32> {
        let first_only = starts.end.min(starts.start.saturating_add(1));
        starts.start..if self.one_per_episode { first_only } else { starts.end }
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Leaf([f32; LEAF as usize]);

impl Leaf {
    #[inline(always)]
    fn total(&self) -> f64 {
        combine::<SUM>(std::array::from_fn(|i| f64::from(self.0[i]) + f64::from(self.0[i + 8])))
    }
}

#[derive(Debug)]
pub(crate) struct View {
    pub key: ViewKey,
    /// Each sampler that uses the view holds a clone.
    pub(super) lease: Arc<ViewKey>,
    members: Bits,
    counts: Pyramid<SUM>,
    /// Empty without a weighting. A step that is not a member has mass 0.
    leaves: Paged<Leaf, 1024>,
    masses: Pyramid<SUM>,
    heap: Option<Heap>,
}

impl View {
    pub(super) fn new(key: ViewKey, episodes: &Episodes, priorities: &Priorities) -> Self {
        let (members, counts, leaves, masses) = Default::default();
        let (heap, lease) = (key.heap.map(Heap::new), Arc::new(key.clone()));
        let mut view = Self { key: key.clone(), lease, members, counts, leaves, masses, heap };
        for stretch in episodes.stretches().filter(|stretch| key.includes(stretch.episode)) {
            let (episode, members) =
                (episodes.episode(stretch.episode), key.members_of(&stretch, episodes));
            let mut add = |indexes| {
                episodes.for_each_run(episode, indexes, |steps| view.members.set(steps, true))
            };
            match key.rule.stride {
                1 => add(members),
                stride => members.step_by(stride as usize).for_each(|index| add(index..index + 1)),
            }
        }
        let held = episodes.held();
        let count = |word| view.members.word(word).count_ones().into();
        view.counts = Pyramid::new(held.start / 64..=held.end / 64, count);
        if let Some(weighting) = key.weighting {
            view.set_masses(held.clone(), weighting, priorities);
            let total = |leaf| view.leaves.get(leaf).map_or(0.0, Leaf::total);
            view.masses = Pyramid::new(held.start / LEAF..=held.end / LEAF, total);
        }
        view.reorder(held.clone());
        view.refresh(&held, priorities);
        view
    }

    pub fn len(&self) -> u64 {
        self.counts.total() as u64
    }

    #[inline]
    pub fn contains(&self, step: u64) -> bool {
        self.members.contains(step)
    }

    pub fn total_mass(&self) -> f64 {
        self.masses.total()
    }

    /// Finds the member that each whole number below [`Self::len`] stands for.
    pub fn select(&self, ranks: &mut [f64], steps: &mut [u64]) {
        self.counts.descend(ranks, steps, |word| self.members.prefetch(word * 64));
        for (rank, step) in ranks.iter().zip(steps) {
            let word = (0..*rank as u32).fold(self.members.word(*step), |w, _| w & (w - 1));
            *step = *step * 64 + u64::from(word.trailing_zeros());
        }
    }

    /// Finds the step in whose mass each target falls, and replaces the target by that mass.
    pub fn select_by_mass(&self, targets: &mut [f64], steps: &mut [u64]) {
        self.masses.descend(targets, steps, |leaf| self.leaves.prefetch(leaf));
        let masses = |leaf| self.leaves.get(leaf).map_or(&[0.0; LEAF as usize], |leaf| &leaf.0);
        descend_once(targets, steps, masses, |_| {});
        for (target, step) in targets.iter_mut().zip(steps) {
            *target = masses(*step / LEAF)[(*step % LEAF) as usize].into();
        }
    }

    /// The first `count` members of a view that has a heap.
    pub fn top_of_heap(&self, count: usize, priorities: &Priorities) -> Option<Vec<u64>> {
        Some(self.heap.as_ref()?.first(count, &self.members, priorities))
    }

    #[inline]
    pub(super) fn reorder(&mut self, steps: Range<u64>) {
        if let Some(heap) = &mut self.heap {
            heap.mark_stale(steps);
        }
    }

    fn mark(&mut self, steps: Range<u64>, is_member: bool) {
        self.reorder(steps.clone());
        (steps.start / 64..steps.end.div_ceil(64)).for_each(|word| self.counts.mark_stale(word));
        self.members.set(steps, is_member);
    }

    /// Recomputes the masses of consecutive steps.
    pub(super) fn weigh(&mut self, steps: Range<u64>, priorities: &Priorities) {
        self.reorder(steps.clone());
        let Some(weighting) = self.key.weighting else { return };
        (steps.start / LEAF..steps.end.div_ceil(LEAF))
            .for_each(|leaf| self.masses.mark_stale(leaf));
        self.set_masses(steps, weighting, priorities);
    }

    #[inline]
    fn set_masses(&mut self, mut steps: Range<u64>, weighting: Weighting, priorities: &Priorities) {
        // Steps that were never updated share a priority, so most need no power.
        let mut last = (f32::NAN, 0.0);
        while !steps.is_empty() {
            let (leaf, start) = (steps.start / LEAF, (steps.start % LEAF) as usize);
            let given = priorities.leading(&(steps.start..steps.end.min((leaf + 1) * LEAF)));
            let masses = &mut self.leaves.get_mut(leaf).0[start..start + given.len() as usize];
            match given {
                Piece::Each(given) if given.iter().any(|&priority| priority != last.0) => {
                    weighting.weigh(given, masses);
                    last = (given[0], masses[0]);
                }
                Piece::Equal { priority, .. } if priority != last.0 => {
                    last = (priority, weighting.mass(priority));
                    masses.fill(last.1);
                }
                _ => masses.fill(last.1),
            }
            let members = self.members.word(steps.start / 64) >> (steps.start % 64);
            if (members.trailing_ones() as usize) < masses.len() {
                let outside = masses.iter_mut().enumerate().filter(|(i, _)| members >> i & 1 == 0);
                outside.for_each(|(_, mass)| *mass = 0.0);
            }
            steps.start += given.len();
        }
    }

    #[inline(always)]
    pub(super) fn prefetch_mass(&self, step: u64) {
        self.leaves.prefetch(step / LEAF);
    }

    /// Gives up to [`STRIDE`] scattered steps the masses of their new priorities.
    #[inline]
    pub(super) fn reweigh(&mut self, steps: &[u64], priorities: &[f32]) {
        let Some(weighting) = self.key.weighting else {
            return steps.iter().for_each(|&step| self.reorder(step..step + 1));
        };
        let mut masses = [0.0; STRIDE];
        weighting.weigh(priorities, &mut masses);
        for (&step, mass) in steps.iter().zip(masses) {
            if self.contains(step) {
                self.leaves.get_mut(step / LEAF).0[(step % LEAF) as usize] = mass;
                self.masses.mark_stale(step / LEAF);
            }
        }
    }

    pub(super) fn add(&mut self, steps: Range<u64>, priorities: &Priorities) {
        self.mark(steps.clone(), true);
        self.weigh(steps, priorities);
    }

    pub(super) fn remove(&mut self, steps: Range<u64>) {
        self.mark(steps.clone(), false);
        if self.key.weighting.is_some() {
            for step in steps {
                self.leaves.get_mut(step / LEAF).0[(step % LEAF) as usize] = 0.0;
                self.masses.mark_stale(step / LEAF);
            }
        }
    }

    /// Follows a change to an episode that was `before`, and has since lost `evicted` steps.
    pub(super) fn follow(
        &mut self,
        (before, evicted): (&Outline, u32),
        id: u64,
        episodes: &Episodes,
        priorities: &Priorities,
    ) {
        let (episode, rule) = (episodes.episode(id), self.key.rule);
        if !self.key.includes(id) {
            return;
        } else if rule.is_across_episodes && evicted > 0 {
            return self.follow_eviction(id, episodes);
        } else if rule.is_across_episodes {
            let unchanged = rule.ready(before).min(rule.ready(&episode.outline));
            return self.follow_stream((id, unchanged), episodes, priorities);
        }
        let old = self.key.members_among(rule.starts(before));
        let old = old.start.saturating_sub(evicted)..old.end.saturating_sub(evicted);
        let new = self.key.members_among(rule.starts(&episode.outline));
        for gone in difference(&old, &new) {
            episodes.for_each_run(episode, gone, |steps| self.remove(steps));
        }
        for added in difference(&new, &old) {
            episodes.for_each_run(episode, added, |steps| self.add(steps, priorities));
        }
    }

    pub(super) fn refresh(&mut self, held: &Range<u64>, priorities: &Priorities) {
        if let Some(heap) = &mut self.heap {
            heap.refresh(held.start, &self.members, priorities);
        }
        let count = |word| self.members.word(word).count_ones().into();
        self.counts.refresh(held.start / 64..=held.end / 64, count);
        self.members.release_before(held.start);
        if self.key.weighting.is_some() {
            let total = |leaf| self.leaves.get(leaf).map_or(0.0, Leaf::total);
            self.masses.refresh(held.start / LEAF..=held.end / LEAF, total);
            self.leaves.release_before(held.start / LEAF);
        }
    }
}

/// The parts of `a` before and after `b`.
fn difference(a: &Range<u32>, b: &Range<u32>) -> [Range<u32>; 2] {
    [a.start..a.end.min(b.start), a.start.max(b.end)..a.end]
}
