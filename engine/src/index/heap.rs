//! A view's members in the order of their priorities.
//!
//! Only the first of each 64 steps is kept in order, which takes under a byte a step.

use std::collections::BTreeSet;
use std::ops::Range;

use super::bits::Bits;
use super::paged::Paged;
use super::priorities::Priorities;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HeapOrder {
    LeastFirst,
    GreatestFirst,
}

/// A step's priority as it sorts, when that was set, and the step.
type HeapKey = (u32, u64, u64);

#[derive(Debug)]
pub(super) struct Heap {
    order: HeapOrder,
    first_by_group: Paged<Option<HeapKey>, 256>,
    firsts: BTreeSet<HeapKey>,
    stale: Vec<u64>,
}

impl Heap {
    pub fn new(order: HeapOrder) -> Self {
        Self { order, first_by_group: Paged::default(), firsts: BTreeSet::new(), stale: Vec::new() }
    }

    pub fn mark_stale(&mut self, steps: Range<u64>) {
        self.stale.extend(steps.start / 64..steps.end.div_ceil(64));
    }

    pub fn refresh(&mut self, oldest: u64, members: &Bits, priorities: &Priorities) {
        self.stale.sort_unstable();
        self.stale.dedup();
        for group in self.stale.drain(..) {
            let first = places(self.order, group, members, priorities).min();
            if let Some(old) = std::mem::replace(self.first_by_group.get_mut(group), first) {
                self.firsts.remove(&old);
            }
            self.firsts.extend(first);
        }
        self.first_by_group.release_before(oldest / 64);
    }

    /// The first `count` members, which lie in the first `count` groups.
    pub fn first(&self, count: usize, members: &Bits, priorities: &Priorities) -> Vec<u64> {
        let groups = self.firsts.iter().take(count).map(|place| place.2 / 64);
        let last = self.firsts.iter().nth(count);
        let mut found: Vec<HeapKey> = groups
            .flat_map(|group| places(self.order, group, members, priorities))
            .filter(|place| last.is_none_or(|last| place < last))
            .collect();
        found.sort_unstable();
        found.iter().take(count).map(|place| place.2).collect()
    }
}

fn places(
    order: HeapOrder,
    group: u64,
    members: &Bits,
    priorities: &Priorities,
) -> impl Iterator<Item = HeapKey> {
    let word = members.word(group);
    (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| {
        // The bits of floats that are not negative sort as the floats do.
        let (step, bits) = (group * 64 + bit, priorities.of(group * 64 + bit).to_bits());
        let rank = if order == HeapOrder::LeastFirst { bits } else { !bits };
        (rank, priorities.touches.value(step), step)
    })
}
