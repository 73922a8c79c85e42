//! A set of steps, as a bit for each of a moving range.

use std::ops::Range;

use super::paged::Paged;

#[derive(Debug, Default)]
pub(super) struct Bits(Paged<u64, 1024>);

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
        if steps.is_empty() {
            return;
        }
        let (first, last) = (steps.start / 64, (steps.end - 1) / 64);
        let mut bits = u64::MAX << (steps.start % 64);
        let filler = if is_member { u64::MAX } else { 0 };
        if first < last {
            self.set_in_word(first, std::mem::replace(&mut bits, u64::MAX), filler);
            self.0.write(first + 1..last, |_, words| words.fill(filler));
        }
        self.set_in_word(last, bits & u64::MAX >> (63 - (steps.end - 1) % 64), filler);
    }

    #[inline(always)]
    fn set_in_word(&mut self, number: u64, bits: u64, filler: u64) {
        let word = self.0.get_mut(number);
        *word = *word & !bits | filler & bits;
    }

    #[inline]
    pub fn release_before(&mut self, step: u64) {
        self.0.release_before(step / 64);
    }
}

/// The first of `steps` whose bit is set in the words that `word` gives, or else their end.
#[inline]
pub(super) fn first_set(steps: Range<u64>, word: impl Fn(u64) -> u64) -> u64 {
    let mut step = steps.start;
    while step < steps.end {
        match word(step / 64) >> (step % 64) {
            0 => step += 64 - step % 64,
            bits => return steps.end.min(step + u64::from(bits.trailing_zeros())),
        }
    }
    steps.end
}
