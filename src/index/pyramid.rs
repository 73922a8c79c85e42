//! A tree with eight children a node, one cache line each, over a moving window of groups.
//!
//! Parents are recomputed from their children, never adjusted by differences, and a group's place
//! follows from its number alone. The tree is therefore a pure function of its leaves: it does not
//! drift, and a restored run draws what the original would have.

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use super::paged::Paged;

#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Node([f64; 8]);

/// How a parent follows from its children. Zero stands for "nothing".
pub(crate) trait Combine {
    fn pair(a: f64, b: f64) -> f64;

    #[inline(always)]
    fn all([a, b, c, d, e, f, g, h]: [f64; 8]) -> f64 {
        let pair = Self::pair;
        pair(pair(pair(a, e), pair(c, g)), pair(pair(b, f), pair(d, h)))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Sum;

impl Combine for Sum {
    #[inline(always)]
    fn pair(a: f64, b: f64) -> f64 {
        a + b
    }
}

#[derive(Debug, Default)]
pub(crate) struct Max;

impl Combine for Max {
    #[inline(always)]
    fn pair(a: f64, b: f64) -> f64 {
        if a > b { a } else { b }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pyramid<C> {
    /// Level 0 has an entry for each group, and level n + 1 for each node of level n.
    levels: Vec<Paged<Node, 512>>,
    /// The lowest level at which two nodes cover the window, and the first of the two.
    top: (usize, u64),
    /// Groups whose value has changed since the last [`Self::refresh`].
    stale: Vec<u64>,
    combine: PhantomData<C>,
}

impl<C: Combine> Pyramid<C> {
    #[inline]
    pub fn mark_stale(&mut self, group: u64) {
        if self.stale.last() != Some(&group) {
            self.stale.push(group);
        }
    }

    #[inline]
    pub fn group_value(&self, group: u64) -> f64 {
        let node = self.levels.first().and_then(|level| level.get(group / 8));
        node.map_or(0.0, |node| node.0[group as usize % 8])
    }

    /// Recomputes what is stale. Every group outside `window` must have the value 0.
    #[inline]
    pub fn refresh(&mut self, window: RangeInclusive<u64>, value_of: impl Fn(u64) -> f64) {
        let (mut first, mut last, mut top) = (window.start() / 8, window.end() / 8, 0);
        while last > first + 1 {
            (first, last, top) = (first / 8, last / 8, top + 1);
        }
        while self.levels.len() <= top {
            self.add_level();
        }
        self.top = (top, first);
        for &group in &self.stale {
            self.levels[0].get_mut(group / 8).0[group as usize % 8] = value_of(group);
        }
        for level in 1..self.levels.len() {
            let [below, above] = &mut self.levels[level - 1..=level] else { continue };
            self.stale.iter_mut().for_each(|entry| *entry /= 8);
            self.stale.dedup();
            for &node in &self.stale {
                above.get_mut(node / 8).0[node as usize % 8] = C::all(below.value(node).0);
            }
        }
        self.stale.clear();
        self.stale.shrink_to(4096);
        let mut first = *window.start();
        for level in &mut self.levels {
            first /= 8;
            level.release_before(first);
        }
    }

    /// Only the two nodes over the last window can hold anything.
    #[cold]
    fn add_level(&mut self) {
        let mut level = Paged::<Node, 512>::default();
        if let Some(below) = self.levels.last() {
            let first = self.top.1 >> (3 * (self.levels.len() - 1 - self.top.0));
            for node in [first, first + 1] {
                level.get_mut(node / 8).0[node as usize % 8] = C::all(below.value(node).0);
            }
        }
        self.levels.push(level);
    }

    fn halves(&self) -> [f64; 2] {
        let (level, first) = self.top;
        let half = |node| self.levels.get(level).map_or(0.0, |nodes| C::all(nodes.value(node).0));
        [half(first), half(first + 1)]
    }

    pub fn total(&self) -> f64 {
        let [left, right] = self.halves();
        C::pair(left, right)
    }
}

impl Pyramid<Sum> {
    /// Finds the group in which each running total in `targets` falls, and leaves the remainder
    /// within that group in its place. The total must be positive.
    ///
    /// The whole batch goes down a level at a time, so that its cache misses overlap.
    pub fn descend(&self, targets: &mut [f64], groups: &mut [u64]) {
        let halves = self.halves();
        for (target, node) in targets.iter_mut().zip(&mut *groups) {
            *node = self.top.1 + choose(&halves, target) as u64;
        }
        for level in self.levels[..=self.top.0].iter().rev() {
            groups.iter().for_each(|&node| level.prefetch(node));
            for (target, node) in targets.iter_mut().zip(&mut *groups) {
                *node = *node * 8 + choose(&level.value(*node).0, target) as u64;
            }
        }
    }
}

/// The child in which `target` falls, which is never an empty one.
#[inline(always)]
pub(crate) fn choose<const N: usize>(children: &[f64; N], target: &mut f64) -> usize {
    let mut before = [0.0; N];
    let mut chosen = 0;
    for child in 1..N {
        before[child] = before[child - 1] + children[child - 1];
        chosen += usize::from(before[child] <= *target);
    }
    if children[chosen] == 0.0 {
        // Rounding has carried the target past the end.
        chosen = children.iter().rposition(|&child| child > 0.0).unwrap_or(0);
    }
    *target -= before[chosen];
    chosen
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_moving_window_equals_a_tree_built_afresh_and_a_linear_search() {
        let mut random = rand::rngs::StdRng::seed_from_u64(3);
        let mut values = vec![0.0; 60_000];
        let mut tree = Pyramid::<Sum>::default();
        let (mut start, mut end) = (0, 1);
        while end < 55_000 {
            let grown = end + random.random_range(1..3000);
            let shrunk = random.random_range(start..=(start + 3000).min(grown - 1));
            for group in (end..grown).chain(start..shrunk) {
                values[group] = if group < shrunk { 0.0 } else { random.random_range(1..9).into() };
                tree.mark_stale(group as u64);
            }
            (start, end) = (shrunk, grown);
            let window = start as u64..=end as u64 - 1;
            tree.refresh(window.clone(), |group| values[group as usize]);
            let mut fresh = Pyramid::<Sum>::default();
            window.clone().for_each(|group| fresh.mark_stale(group));
            fresh.refresh(window, |group| values[group as usize]);
            assert_eq!((tree.top, tree.total()), (fresh.top, values.iter().sum()));

            let target = random.random_range(0.0..tree.total());
            let mut running = values.iter().scan(0.0, |sum, value| {
                *sum += value;
                Some(*sum)
            });
            let mut found = [0];
            tree.descend(&mut [target], &mut found);
            assert_eq!(Some(found[0] as usize), running.position(|sum| sum > target));
        }
    }

    #[test]
    fn a_target_past_the_end_takes_the_last_child_that_has_mass() {
        assert_eq!(choose(&[0.0, 2.0, 1.0, 0.0], &mut 3.0), 2);
        assert_eq!(choose(&[0.0, 2.0, 1.0, 0.0], &mut 0.0), 1);
    }
}
