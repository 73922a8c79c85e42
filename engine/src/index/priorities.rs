//! Each step's priority, and the extremes among the live ones.

use std::ops::Range;

use super::episodes::Episodes;
use super::paged::Paged;
use super::priority_pages::{Piece, PriorityPages};
use super::pyramid::{MAX, Pyramid};

const GROUP: u64 = 64;
/// From so many steps on, looking at their groups again is cheaper than following each change.
const MANY_STEPS: u64 = 8;

/// A removed step has priority 0.
#[derive(Debug, Default)]
pub(crate) struct Priorities {
    values: PriorityPages,
    /// When each was last set, on the table's own clock, if a heap needs that to break ties.
    pub touches: Paged<u64>,
    /// Each is kept only once something has asked for it.
    least: Option<Extreme<true>>,
    greatest: Option<Extreme<false>>,
    /// Live steps of priority 0; counted while `least` is kept.
    zeros: u64,
}

/// The least or the greatest positive priority.
#[derive(Debug)]
struct Extreme<const LEAST: bool>(Pyramid<MAX>);

impl<const LEAST: bool> Extreme<LEAST> {
    fn new(values: &PriorityPages, held: &Range<u64>) -> Self {
        Self(Pyramid::new(held.start / GROUP..=held.end / GROUP, |g| Self::best_in(values, g)))
    }

    /// Larger for a more extreme priority, and 0 for 0. It is its own inverse.
    #[inline(always)]
    fn rank(bits: u32) -> u32 {
        if LEAST { bits.wrapping_neg() & (u32::MAX >> 1) } else { bits }
    }

    #[inline]
    fn note(&mut self, step: u64, old: f32, new: f32) {
        let [old, new] = [old, new].map(|priority| f64::from(Self::rank(priority.to_bits())));
        let best = self.0.group_value(step / GROUP);
        if new > best || (old == best && new != old) {
            self.0.mark_stale(step / GROUP);
        }
    }

    fn mark_stale(&mut self, steps: &Range<u64>) {
        (steps.start / GROUP..steps.end.div_ceil(GROUP)).for_each(|group| self.0.mark_stale(group));
    }

    fn refresh(&mut self, values: &PriorityPages, held: &Range<u64>) {
        self.0.refresh(
            held.start / GROUP..=held.end / GROUP,
            #[inline(always)]
            |group| Self::best_in(values, group),
        );
    }

    #[inline(always)]
    fn best_in(values: &PriorityPages, group: u64) -> f64 {
        let steps = group * GROUP..group * GROUP + GROUP;
        match values.leading(&steps) {
            // A known length makes for a few vector instructions.
            Piece::Each(all) if all.len() == GROUP as usize => Self::best_of(all),
            _ => values.pieces(steps).map(|p| Self::best_of(p.priorities())).fold(0, i32::max),
        }
        .into()
    }

    #[inline(always)]
    fn best_of(priorities: &[f32]) -> i32 {
        priorities.iter().map(|p| Self::rank(p.to_bits()) as i32).fold(0, i32::max)
    }

    fn get(&self) -> f32 {
        f32::from_bits(Self::rank(self.0.total() as u32))
    }
}

impl Priorities {
    #[inline]
    pub fn prefetch(&self, step: u64) {
        self.values.prefetch(step);
        if let Some(least) = &self.least {
            least.0.prefetch(step / GROUP);
        }
    }

    #[inline]
    pub fn of(&self, step: u64) -> f32 {
        self.values.of(step)
    }

    /// The priorities of a first part of `steps`, which are not empty.
    #[inline]
    pub fn leading(&self, steps: &Range<u64>) -> Piece<'_> {
        self.values.leading(steps)
    }

    /// Every weighted view needs one. Without, as while a table is loaded, nothing depends on the
    /// priorities, and they can simply be overwritten.
    pub(super) fn has_extremes(&self) -> bool {
        self.least.is_some() || self.greatest.is_some()
    }

    /// Changes a live step's priority.
    #[inline]
    pub(super) fn set(&mut self, step: u64, priority: f32) {
        // Adding 0 turns -0 into +0, whose bits sort first.
        let new = priority + 0.0;
        let old = self.values.replace(step, new);
        if let Some(least) = &mut self.least {
            least.note(step, old, new);
            self.zeros = self.zeros + u64::from(new == 0.0) - u64::from(old == 0.0);
        }
        if let Some(greatest) = &mut self.greatest {
            greatest.note(step, old, new);
        }
    }

    pub(super) fn overwrite(&mut self, steps: &[u64], priorities: &[f32]) {
        for (&step, priority) in steps.iter().zip(priorities) {
            self.values.replace(step, priority + 0.0);
        }
    }

    /// Changes the priorities of live steps.
    #[inline]
    pub(super) fn set_range(&mut self, steps: Range<u64>, priority_of: impl Fn(u64) -> f32) {
        if !self.has_extremes() {
            return self.values.set_range(steps, |step| priority_of(step) + 0.0);
        } else if steps.end - steps.start < MANY_STEPS {
            return steps.for_each(|step| self.set(step, priority_of(step)));
        }
        let old_zeros = self.least.as_ref().map_or(0, |_| self.zeros_among(&steps));
        self.values.set_range(steps.clone(), |step| priority_of(step) + 0.0);
        self.zeros += self.least.as_ref().map_or(0, |_| self.zeros_among(&steps));
        self.zeros -= old_zeros;
        self.least.iter_mut().for_each(|least| least.mark_stale(&steps));
        self.greatest.iter_mut().for_each(|greatest| greatest.mark_stale(&steps));
    }

    fn zeros_among(&self, steps: &Range<u64>) -> u64 {
        let zeros_in = |piece| match piece {
            Piece::Equal { priority, len } => len * u64::from(priority == 0.0),
            Piece::Each(all) => all.iter().filter(|&&priority| priority == 0.0).count() as u64,
        };
        self.values.pieces(steps.clone()).map(zeros_in).sum()
    }

    #[inline]
    pub(super) fn insert(&mut self, steps: Range<u64>, priority_of: impl Fn(u64) -> f32) {
        if self.least.is_some() {
            self.zeros += steps.end - steps.start;
        }
        self.set_range(steps, priority_of);
    }

    pub(super) fn remove(&mut self, steps: Range<u64>) {
        self.set_range(steps.clone(), |_| 0.0);
        if self.least.is_some() {
            self.zeros -= steps.end - steps.start;
        }
    }

    pub(super) fn refresh(&mut self, held: &Range<u64>) {
        if let Some(least) = &mut self.least {
            least.refresh(&self.values, held);
        }
        if let Some(greatest) = &mut self.greatest {
            greatest.refresh(&self.values, held);
        }
        self.values.release_before(held.start);
        self.touches.release_before(held.start);
    }

    pub(super) fn track_least(&mut self, episodes: &Episodes) {
        if self.least.is_some() {
            return;
        }
        let held = episodes.held();
        self.least = Some(Extreme::new(&self.values, &held));
        let holes = held.end - held.start - episodes.live_steps;
        self.zeros = self.zeros_among(&held) - holes;
    }

    /// The least live priority, or the least positive one; 0 if there is none.
    pub fn least(&self, including_zero: bool) -> f32 {
        let least = self.least.as_ref().filter(|_| !(including_zero && self.zeros > 0));
        least.map_or(0.0, Extreme::get)
    }

    /// The greatest live priority; 0 if there is none.
    pub(super) fn greatest(&mut self, held: &Range<u64>) -> f32 {
        self.greatest.get_or_insert_with(|| Extreme::new(&self.values, held)).get()
    }
}
