//! Each step's priority, and the extremes among the live ones.

use std::ops::Range;

use super::episodes::Episodes;
use super::paged::Paged;
use super::pyramid::{MAX, Pyramid};

const GROUP: u64 = 64;

/// A removed step has priority 0.
#[derive(Debug, Default)]
pub(crate) struct Priorities {
    values: Paged<f32>,
    /// When each was last set, on the table's own clock, if a heap needs that to break ties.
    pub touches: Paged<u64>,
    /// Each is kept only once something has asked for it.
    least: Option<Extreme<true>>,
    greatest: Option<Extreme<false>>,
    /// Live steps of priority 0; counted while `least` is kept.
    zeros: u64,
}

/// The least or the greatest positive priority.
#[derive(Debug, Default)]
struct Extreme<const LEAST: bool>(Pyramid<MAX>);

impl<const LEAST: bool> Extreme<LEAST> {
    fn new(values: &Paged<f32>, held: &Range<u64>) -> Self {
        let mut extreme = Self::default();
        (held.start / GROUP..held.end.div_ceil(GROUP)).for_each(|g| extreme.0.mark_stale(g));
        extreme.refresh(values, held);
        extreme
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

    fn refresh(&mut self, values: &Paged<f32>, held: &Range<u64>) {
        self.0.refresh(held.start / GROUP..=held.end / GROUP, |group| {
            let group =
                values.rest_of_page(group * GROUP).map_or(&[][..], |v| &v[..GROUP as usize]);
            group.iter().map(|p| Self::rank(p.to_bits()) as i32).max().unwrap_or(0).into()
        });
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
        self.values.value(step)
    }

    /// A first part of the priorities of `steps`.
    pub fn leading(&self, steps: &Range<u64>) -> &[f32] {
        let zeros = &[0.0; GROUP as usize][(steps.start % GROUP) as usize..];
        let values = self.values.rest_of_page(steps.start).unwrap_or(zeros);
        &values[..values.len().min((steps.end - steps.start) as usize)]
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
        let old = std::mem::replace(self.values.get_mut(step), new);
        if let Some(least) = &mut self.least {
            least.note(step, old, new);
            self.zeros = self.zeros + u64::from(new == 0.0) - u64::from(old == 0.0);
        }
        if let Some(greatest) = &mut self.greatest {
            greatest.note(step, old, new);
        }
    }

    pub(super) fn overwrite(&mut self, steps: &[u64], priorities: &[f32]) {
        steps.iter().zip(priorities).for_each(|(&step, p)| *self.values.get_mut(step) = p + 0.0);
    }

    /// `fill` gives the priorities from a step on, with no -0.
    #[inline]
    pub(super) fn overwrite_range(&mut self, steps: Range<u64>, fill: impl Fn(u64, &mut [f32])) {
        self.values.write(steps, fill);
    }

    /// Changes the priorities of live steps to `priority_at(offset)`.
    #[inline]
    fn set_range(&mut self, steps: Range<u64>, priority_at: impl Fn(usize) -> f32) {
        let start = steps.start;
        if self.has_extremes() {
            return steps.for_each(|step| self.set(step, priority_at((step - start) as usize)));
        }
        self.overwrite_range(steps, |first, values| {
            let offsets = (first - start) as usize..;
            values.iter_mut().zip(offsets).for_each(|(value, i)| *value = priority_at(i) + 0.0);
        });
    }

    #[inline]
    pub(super) fn insert(&mut self, steps: Range<u64>, priority_at: impl Fn(usize) -> f32) {
        if self.least.is_some() {
            self.zeros += steps.end - steps.start;
        }
        self.set_range(steps, priority_at);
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
        let mut steps = episodes.held();
        self.least = Some(Extreme::new(&self.values, &steps));
        let mut positive = 0;
        while !steps.is_empty() {
            let values = self.leading(&steps);
            positive += values.iter().filter(|&&priority| priority > 0.0).count() as u64;
            steps.start += values.len() as u64;
        }
        self.zeros = episodes.live_steps - positive;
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
