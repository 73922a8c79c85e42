//! Randomness that a saved run can rely on: xoshiro256++, and our own mappings from its bits.
//!
//! Each batch has a generator of its own, made from the seed and the batch's number, so a
//! sampler's cursor is one counter. `tests/suite/golden.rs` pins the results.

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
const SHUFFLE_ROUNDS: usize = 8;

/// SplitMix64's output function.
#[inline]
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Unrelated words for each pair of a seed and a counter.
fn words<const N: usize>(seed: u64, counter: u64) -> [u64; N] {
    std::array::from_fn(|word| {
        let of_seed = scramble(seed.wrapping_add(GOLDEN_RATIO.wrapping_mul(word as u64 + 1)));
        scramble(of_seed.wrapping_add(scramble(counter)))
    })
}

pub(crate) struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn for_batch(seed: u64, batch: u64) -> Self {
        Self(Xoshiro256PlusPlus::from_seed(bytemuck::cast(words::<4>(seed, batch))))
    }

    /// A number below `bound`. For bounds below 2^32 the bias is under 2^-32.
    #[inline]
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.0.next_u64()) * u128::from(bound)) >> 64) as u64
    }

    /// A number from 0 up to, but not including, 1.
    #[inline]
    pub fn fraction(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as i64 as f64 / (1u64 << 53) as f64
    }
}

/// A random order of `0..len` that takes no memory: a Feistel network over the next power of
/// four, applied again until the result is in range.
pub(super) struct Permutation {
    keys: [u64; SHUFFLE_ROUNDS],
    half_bits: u32,
    len: u64,
}

impl Permutation {
    pub fn new(seed: u64, round: u64, len: u64) -> Self {
        // Narrower halves give visibly uneven orders.
        let half_bits = len.next_power_of_two().ilog2().div_ceil(2).max(3);
        Self { keys: words(!seed, round), half_bits, len }
    }

    /// `position` must be below `len`.
    #[inline]
    pub fn at(&self, mut position: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        loop {
            let (mut left, mut right) = (position >> self.half_bits, position & mask);
            for key in self.keys {
                (left, right) = (right, left ^ (scramble(right ^ key) & mask));
            }
            position = left << self.half_bits | right;
            if position < self.len {
                return position;
            }
        }
    }
}
