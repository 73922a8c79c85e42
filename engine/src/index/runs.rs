//! Each step's place in its episode, kept once for each run: consecutive steps of one episode.
//!
//! A step of interleaved streams is a run of its own.

use std::ops::Range;

use super::bits::Bits;
use super::paged::{Paged, widen};
use crate::model::{Result, memory};

/// The link of a run that no step follows yet.
const LAST: u32 = u32::MAX;
const STEPS_PER_RELEASE: u64 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Membership {
    /// The low bits of the episode's id.
    pub episode: u32,
    /// Counts up along the episode, and may wrap.
    pub position: u32,
}

/// Runs are numbered in order, so a step's follows from counting those that end before it.
#[derive(Debug, Default)]
pub(super) struct Runs {
    /// The steps that do not end their run, in few enough bytes to stay in the processor's cache.
    followed_directly: Bits,
    /// For each word of those, the low bits of the run that its count starts from.
    first_runs: Paged<u32, 2048>,
    /// By run: the distance from its last step to the episode's next.
    links: Paged<u32>,
    /// By run: that of step 0, if the run reached back so far.
    memberships: Paged<Membership>,
    next_run: u64,
    /// The step after the last run.
    end: u64,
    /// From this step on each ends a run, which spares interleaved streams the counting.
    single_from: u64,
    next_release: u64,
}

impl Runs {
    #[inline(always)]
    fn run_of(&self, step: u64) -> u64 {
        if step >= self.single_from {
            return step - (self.end - self.next_run);
        }
        let ends_before = !self.followed_directly.word(step / 64) & !(u64::MAX << (step % 64));
        let low = self.first_runs.value(step / 64).wrapping_add(ends_before.count_ones());
        widen(low, self.next_run.saturating_sub(1 << 32))
    }

    #[inline(always)]
    fn is_followed_directly(&self, step: u64) -> bool {
        step < self.single_from && self.followed_directly.contains(step)
    }

    #[inline]
    pub fn following(&self, step: u64) -> Option<u64> {
        let link =
            if self.is_followed_directly(step) { 1 } else { self.links.value(self.run_of(step)) };
        (link != LAST).then(|| step + u64::from(link))
    }

    /// The step after each, and the places of those that have none. They stay as they are, and so
    /// does a number past the last step.
    #[inline]
    pub fn following_each(&self, steps: &[u64]) -> Result<(Vec<u64>, Vec<usize>)> {
        // Marks a run in place of a step, while its link is on its way from memory.
        const RUN: u64 = 1 << 63;
        let (mut following, mut lasts) = (memory::zeroed(steps.len())?, Vec::new());
        for (next, &step) in following.iter_mut().zip(steps) {
            *next = if self.is_followed_directly(step) {
                step + 1
            } else {
                let run = self.run_of(step);
                self.links.prefetch(run);
                run | RUN
            };
        }
        for (place, (next, &step)) in following.iter_mut().zip(steps).enumerate() {
            if *next & RUN == 0 {
                continue;
            }
            let run = std::mem::replace(next, step) & !RUN;
            match self.links.value(run) {
                LAST => {
                    self.memberships.prefetch(run);
                    memory::push(&mut lasts, place)?;
                }
                link => *next += u64::from(link),
            }
        }
        Ok((following, lasts))
    }

    #[inline]
    pub fn prefetch_membership(&self, step: u64) {
        self.memberships.prefetch(self.run_of(step));
    }

    #[inline(always)]
    pub fn membership(&self, step: u64) -> Membership {
        let Membership { episode, position } = self.memberships.value(self.run_of(step));
        Membership { episode, position: position.wrapping_add(step as u32) }
    }

    /// Adds one or more steps after all others. `previous` is their episode's last step so far.
    #[inline]
    pub fn append(&mut self, steps: Range<u64>, previous: Option<u64>, first: Membership) {
        let joined = previous.filter(|previous| previous + 1 == steps.start);
        if joined.is_none() {
            if let Some(previous) = previous {
                *self.links.get_mut(self.run_of(previous)) = (steps.start - previous) as u32;
            }
            self.start_run(steps.start, first);
        }
        let (followed, run) = (joined.unwrap_or(steps.start)..steps.end - 1, self.next_run - 1);
        if !followed.is_empty() {
            self.single_from = followed.end;
            self.followed_directly.set(followed, true);
        }
        let new_words = steps.start.div_ceil(64)..steps.end.div_ceil(64);
        self.first_runs.write(new_words, |_, first_runs| first_runs.fill(run as u32));
        self.end = steps.end;
    }

    #[inline]
    fn start_run(&mut self, step: u64, Membership { episode, position }: Membership) {
        if step != self.end {
            self.skip_to(step);
        }
        let position = position.wrapping_sub(step as u32);
        *self.memberships.get_mut(self.next_run) = Membership { episode, position };
        *self.links.get_mut(self.next_run) = LAST;
        self.next_run += 1;
    }

    /// The skipped steps in the word of `step` will each be counted as a run.
    #[cold]
    fn skip_to(&mut self, step: u64) {
        let in_word = step % 64;
        if step - in_word < self.end {
            self.next_run += step - self.end;
        } else {
            *self.first_runs.get_mut(step / 64) = self.next_run.wrapping_sub(in_word) as u32;
        }
        self.single_from = step;
    }

    /// `step` is in a run, or after them all.
    #[inline]
    pub fn release_before(&mut self, step: u64) {
        if step < self.next_release {
            return;
        }
        self.next_release = (step + 1).next_multiple_of(STEPS_PER_RELEASE);
        let run = self.run_of(step).min(self.next_run);
        self.links.release_before(run);
        self.memberships.release_before(run);
        self.first_runs.release_before(step / 64);
        self.followed_directly.release_before(step);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn runs_agree_with_an_entry_for_each_step() {
        for seed in 0..12 {
            let mut random = rand::rngs::StdRng::seed_from_u64(seed);
            let (streams, longest) = (1 + seed as usize % 4, [1, 3, 300][seed as usize % 3]);
            // In half of the cases the low bits of steps and runs wrap.
            let mut head = (seed % 2) * ((1 << 32) - 3000);
            let end = u64::saturating_sub(head, 100);
            let mut runs = Runs { next_run: end, end, single_from: end, ..Runs::default() };
            let mut plain = BTreeMap::<u64, (Membership, Option<u64>)>::new();
            let mut lasts = vec![None; streams];
            for round in 1..=10_000 {
                let last = &mut lasts[random.random_range(0..streams)];
                let previous = last.filter(|s| plain.contains_key(s) && random.random_bool(0.9));
                head += if random.random_bool(0.02) { random.random_range(1..150) } else { 0 };
                let steps = head..head + random.random_range(1..=longest);
                let mut next = Membership { episode: round, position: random.random() };
                if let Some((before, link)) = previous.and_then(|step| plain.get_mut(&step)) {
                    next = Membership { position: before.position.wrapping_add(1), ..*before };
                    *link = Some(head);
                }
                runs.append(steps.clone(), previous, next);
                for step in steps.clone() {
                    plain.insert(step, (next, Some(step + 1).filter(|&next| next < steps.end)));
                    next.position = next.position.wrapping_add(1);
                }
                (head, *last) = (steps.end, Some(steps.end - 1));

                plain = plain.split_off(&head.saturating_sub(6000));
                runs.release_before(*plain.keys().next().unwrap());
                let count = if round % 500 == 0 { plain.len() } else { 8 };
                for (&step, &expected) in plain.iter().rev().take(count) {
                    assert_eq!((runs.membership(step), runs.following(step)), expected, "{seed}");
                    let next = vec![expected.1.unwrap_or(step), u64::MAX];
                    let lasts = Vec::from_iter(expected.1.is_none().then_some(0));
                    assert_eq!(runs.following_each(&[step, u64::MAX]).unwrap(), (next, lasts));
                }
            }
        }
    }
}
