//! A set of steps, as a bit for each of a moving range.

use std::ops::Range;

use super::paged::Paged;

#[derive(Debug, Default)]
pub(super) struct Bits(Paged<u64, 512>);

impl Bits {
    /// The bits of the 64 steps from `64 * number` on.
    #[inline(always)]
    pub fn word(&self, number: u64) -> u64 {
        self.0.value(number)
    }

    #[inline(always)]
    pub fn contains(&self, step: u64) -> bool {
        self.word(step / 64) >> (step % 64) & 1 == 1
    }

    #[inline(always)]
    pub fn prefetch(&self, step: u64) {
        self.0.prefetch(step / 64);
    }

    #[inline]
    pub fn set(&mut self, steps: Range<u64>, is_member: bool) {
        let mut step = steps.start;
        while step < steps.end {
            let count = (64 - step % 64).min(steps.end - step);
            let bits = u64::MAX >> (64 - count) << (step % 64);
            let word = self.0.get_mut(step / 64);
            *word = if is_member { *word | bits } else { *word & !bits };
            step += count;
        }
    }

    #[inline]
    pub fn release_before(&mut self, step: u64) {
        self.0.release_before(step / 64);
    }
}
