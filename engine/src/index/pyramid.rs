//! A tree with eight children a node, one cache line each, over a moving range of groups.
//!
//! Parents are recomputed from their children, never adjusted by differences, and a group's place
//! follows from its number alone. The tree is therefore a pure function of its leaves: it does not
//! drift, and a restored run draws what the original would have.

use std::ops::RangeInclusive;

use super::paged::Paged;
use crate::system::cpu::vectorised;

#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Children([f64; 8]);

/// How a parent follows from its children: as their sum, or else as the greatest.
#[inline(always)]
fn pair<const SUMS: bool>(a: f64, b: f64) -> f64 {
    match SUMS {
        true => a + b,
        false if a > b => a,
        false => b,
    }
}

#[inline(always)]
pub(super) fn combine<const SUMS: bool>([a, b, c, d, e, f, g, h]: [f64; 8]) -> f64 {
    let pair = pair::<SUMS>;
    pair(pair(pair(a, e), pair(c, g)), pair(pair(b, f), pair(d, h)))
}

pub(super) const SUM: bool = true;
pub(super) const MAX: bool = false;

type Level = Paged<Children, 512>;

/// The lowest level at which two nodes cover `held`, and the first of the two.
#[inline]
fn top_over(held: &RangeInclusive<u64>) -> (usize, u64) {
    let (mut first, mut last, mut level) = (held.start() / 8, held.end() / 8, 0);
    while last > first + 1 {
        (first, last, level) = (first / 8, last / 8, level + 1);
    }
    (level, first)
}

fn level_of(entries: RangeInclusive<u64>, value_of: impl Fn(u64) -> f64) -> Level {
    let mut level = Level::default();
    level.write(entries.start() / 8..entries.end() / 8 + 1, |first, nodes| {
        vectorised(
            #[inline(always)]
            || {
                for (children, node) in nodes.iter_mut().zip(first..) {
                    for child in 0..8 {
                        children.0[child] = value_of(node * 8 + child as u64);
                    }
                }
            },
        );
    });
    level
}

/// Zero stands for "nothing".
#[derive(Debug, Default)]
pub(crate) struct Pyramid<const SUMS: bool> {
    /// Level 0 has an entry for each group, and level n + 1 for each node of level n.
    levels: Vec<Level>,
    /// What [`top_over`] gives for the held range.
    top: (usize, u64),
    /// Groups whose value has changed since the last [`Self::refresh`].
    stale: Vec<u64>,
}

impl<const SUMS: bool> Pyramid<SUMS> {
    /// Every group outside `held` must have the value 0.
    pub fn new(held: RangeInclusive<u64>, value_of: impl Fn(u64) -> f64) -> Self {
        let (top, mut levels) = (top_over(&held), vec![level_of(held.clone(), value_of)]);
        for level in 1..=top.0 {
            let nodes = held.start() >> (3 * level)..=held.end() >> (3 * level);
            let below = &levels[level - 1];
            levels.push(level_of(nodes, |node| combine::<SUMS>(below.value(node).0)));
        }
        Self { levels, top, stale: Vec::new() }
    }

    #[inline]
    pub fn mark_stale(&mut self, group: u64) {
        if self.stale.last() != Some(&group) {
            self.stale.push(group);
        }
    }

    #[inline]
    pub fn prefetch(&self, group: u64) {
        self.levels.iter().take(1).for_each(|level| level.prefetch(group / 8));
    }

    #[inline]
    pub fn group_value(&self, group: u64) -> f64 {
        let node = self.levels.first().and_then(|level| level.get(group / 8));
        node.map_or(0.0, |node| node.0[group as usize % 8])
    }

    /// Recomputes what is stale. Every group outside `held` must have the value 0.
    #[inline]
    pub fn refresh(&mut self, held: RangeInclusive<u64>, value_of: impl Fn(u64) -> f64) {
        let top = top_over(&held);
        while self.levels.len() <= top.0 {
            self.add_level();
        }
        self.top = top;
        vectorised(
            #[inline(always)]
            || {
                for &group in &self.stale {
                    self.levels[0].get_mut(group / 8).0[group as usize % 8] = value_of(group);
                }
            },
        );
        for level in 1..self.levels.len() {
            let [below, above] = &mut self.levels[level - 1..=level] else { continue };
            self.stale.iter_mut().for_each(|entry| *entry /= 8);
            self.stale.dedup();
            // Near the top a batch touches each node many times, so all are recomputed once.
            let (first, last) = (held.start() >> (3 * level), held.end() >> (3 * level));
            if self.stale.len() as u64 > last - first + 1 {
                self.stale.retain(|node| !(first..=last).contains(node));
                self.stale.extend(first..=last);
            }
            for &node in &self.stale {
                above.get_mut(node / 8).0[node as usize % 8] = combine::<SUMS>(below.value(node).0);
            }
        }
        self.stale.clear();
        self.stale.shrink_to(4096);
        let mut first = *held.start();
        for level in &mut self.levels {
            first /= 8;
            level.release_before(first);
        }
    }

    /// Only the two nodes over the last held range can hold anything.
    #[cold]
    fn add_level(&mut self) {
        let mut level = Level::default();
        if let Some(below) = self.levels.last() {
            let first = self.top.1 >> (3 * (self.levels.len() - 1 - self.top.0));
            for node in [first, first + 1] {
                level.get_mut(node / 8).0[node as usize % 8] = combine::<SUMS>(below.value(node).0);
            }
        }
        self.levels.push(level);
    }

    fn halves(&self) -> [f64; 2] {
        let (level, first) = self.top;
        let half =
            |node| self.levels.get(level).map_or(0.0, |nodes| combine::<SUMS>(nodes.value(node).0));
        [half(first), half(first + 1)]
    }

    pub fn total(&self) -> f64 {
        let [left, right] = self.halves();
        pair::<SUMS>(left, right)
    }
}

impl Pyramid<SUM> {
    /// Finds the group in which each target, from 0 to the total, falls, and leaves the remainder
    /// within that group in its place. The total must be positive.
    ///
    /// The whole batch goes down a level at a time, so that its cache misses overlap. `prefetch`
    /// is told of each group as soon as it is known.
    pub fn descend(&self, targets: &mut [f64], groups: &mut [u64], prefetch: impl Fn(u64)) {
        let halves = self.halves();
        groups.fill(0);
        descend_once(targets, groups, |_| &halves, |_| {});
        groups.iter_mut().for_each(|node| *node += self.top.1);
        for level in (1..=self.top.0).rev() {
            let below = &self.levels[level - 1];
            descend_once(targets, groups, self.children_at(level), |node| below.prefetch(node));
        }
        descend_once(targets, groups, self.children_at(0), prefetch);
    }

    #[inline(always)]
    fn children_at<'a>(&'a self, level: usize) -> impl Fn(u64) -> &'a [f64; 8] {
        let nodes = &self.levels[level];
        |node| nodes.get(node).map_or(&[0.0; 8], |node| &node.0)
    }
}

/// Draws that descend side by side, so that the compiler gives each a vector lane.
const LANES: usize = 4;

/// Replaces each node by the child in which its target falls, which is never an empty one, and the
/// target by its remainder within that child.
pub(crate) fn descend_once<'a, T: Copy + Into<f64> + 'a, const N: usize>(
    targets: &mut [f64],
    nodes: &mut [u64],
    children_of: impl Fn(u64) -> &'a [T; N],
    prefetch: impl Fn(u64),
) {
    let ((targets, last_targets), (nodes, last_nodes)) =
        (targets.as_chunks_mut(), nodes.as_chunks_mut());
    vectorised(
        #[inline(always)]
        || {
            for (targets, nodes) in targets.iter_mut().zip(nodes) {
                choose::<T, N, LANES>(targets, nodes, &children_of);
                nodes.iter().for_each(|&node| prefetch(node));
            }
        },
    );
    for (target, node) in last_targets.iter_mut().zip(last_nodes) {
        choose(std::array::from_mut(target), std::array::from_mut(node), &children_of);
    }
}

#[inline(always)]
fn choose<'a, T: Copy + Into<f64> + 'a, const N: usize, const L: usize>(
    targets: &mut [f64; L],
    nodes: &mut [u64; L],
    children_of: &impl Fn(u64) -> &'a [T; N],
) {
    let children: [_; L] = std::array::from_fn(|lane| children_of(nodes[lane]));
    let (mut sums, mut before) = ([0.0; L], [0.0; L]);
    // The compiler would take integers out of their lanes. From 2^52 on, a float's low bits count.
    let mut chosen = [(1u64 << 52) as f64; L];
    #[expect(clippy::needless_range_loop, reason = "it indexes within each lane")]
    for child in 0..N - 1 {
        let masses: [f64; L] = std::array::from_fn(|lane| children[lane][child].into());
        for lane in 0..L {
            sums[lane] += masses[lane];
            // A mask, since a branch here would be mispredicted half the time.
            let is_passed = u64::from(sums[lane] <= targets[lane]).wrapping_neg();
            before[lane] += f64::from_bits(masses[lane].to_bits() & is_passed);
            chosen[lane] += f64::from_bits(1f64.to_bits() & is_passed);
        }
    }
    for lane in 0..L {
        targets[lane] -= before[lane];
        nodes[lane] = nodes[lane] * N as u64 + chosen[lane].to_bits() % N as u64;
    }
    for (node, children) in nodes.iter_mut().zip(children) {
        if children[*node as usize % N].into() == 0.0 {
            // Rounding has carried the target past the end.
            let last = children.iter().rposition(|&mass| mass.into() > 0.0).unwrap_or(0);
            *node = *node / N as u64 * N as u64 + last as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_moving_window_equals_a_tree_built_afresh_and_shares_out_its_total() {
        let mut random = rand::rngs::StdRng::seed_from_u64(3);
        let mut values = vec![0.0; 60_000];
        let mut tree = Pyramid::<SUM>::default();
        let (mut start, mut end) = (0, 1);
        while end < 55_000 {
            let grown = end + random.random_range(1..3000);
            let shrunk = random.random_range(start..=(start + 3000).min(grown - 1));
            for group in (end..grown).chain(start..shrunk) {
                values[group] = if group < shrunk { 0.0 } else { random.random_range(1..9).into() };
                tree.mark_stale(group as u64);
            }
            (start, end) = (shrunk, grown);
            let held = start as u64..=end as u64 - 1;
            tree.refresh(held.clone(), |group| values[group as usize]);
            let fresh = Pyramid::<SUM>::new(held, |group| values[group as usize]);
            assert_eq!((tree.top, tree.total()), (fresh.top, values.iter().sum()));

            // The values are whole, so each group must take as many whole targets as its value.
            for tree in [&tree, &fresh] {
                let mut targets: Vec<f64> = (0..tree.total() as u32).map(f64::from).collect();
                let (mut groups, mut hits) = (vec![0; targets.len()], vec![0.0; values.len()]);
                tree.descend(&mut targets, &mut groups, |_| {});
                groups.iter().for_each(|&group| hits[group as usize] += 1.0);
                assert!(hits == values);
            }
        }
    }

    #[test]
    fn a_target_past_the_end_takes_a_child_that_has_mass() {
        for only in 0..8 {
            let children: [f64; 8] = std::array::from_fn(|child| f64::from(child == only));
            let mut nodes = [0; 5];
            descend_once(&mut [0.0, 0.5, 1.0, 1.5, 1.5], &mut nodes, |_| &children, |_| {});
            assert_eq!(nodes, [only as u64; 5]);
        }
    }
}
