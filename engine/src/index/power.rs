//! `x.powf(y)` from additions, multiplications and one division.
//!
//! The system's `pow` differs between machines in its last bit, which would let a run resumed on
//! another machine draw other steps. This one is the same everywhere, and vectorises.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use crate::system::cpu::widely_vectorised;

/// Each power is a long chain of operations, so several vectors of them go side by side.
const SIDE_BY_SIDE: usize = 16;
/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// `base` to the power `exponent`, rounded to a positive, finite `f32`; or 0 if `base` is 0.
/// The relative error before rounding is about 1e-11.
#[inline(always)]
pub(crate) fn power(base: f64, exponent: f64) -> f32 {
    finish(base, exponent * log2(base))
}

#[inline(always)]
fn finish(base: f64, logarithm: f64) -> f32 {
    let result = exp2(logarithm.clamp(-126.0, 127.999)) as f32;
    if base > 0.0 { result } else { 0.0 }
}

/// [`power`] of each of `values` as `base` makes it.
pub(crate) fn powers<T: Copy>(
    values: &[T],
    base: impl Fn(T) -> f64,
    exponent: f64,
    out: &mut [f32],
) {
    widely_vectorised(
        #[inline(always)]
        || {
            for (out, values) in out.chunks_mut(SIDE_BY_SIDE).zip(values.chunks(SIDE_BY_SIDE)) {
                let mut bases = [1.0; SIDE_BY_SIDE];
                bases.iter_mut().zip(values).for_each(|(slot, &value)| *slot = base(value));
                let (mut logarithms, mut results) = (bases, [0.0; SIDE_BY_SIDE]);
                for logarithm in &mut logarithms {
                    *logarithm = exponent * log2(*logarithm);
                }
                for lane in 0..SIDE_BY_SIDE {
                    results[lane] = finish(bases[lane], logarithms[lane]);
                }
                out.iter_mut().zip(results).for_each(|(out, result)| *out = result);
            }
        },
    );
}

#[inline(always)]
fn log2(x: f64) -> f64 {
    // x = m * 2^e, with m between the square roots of 1/2 and 2.
    let biased = (x.to_bits() + (1.0f64.to_bits() - FRAC_1_SQRT_2.to_bits())) >> 52;
    let e = f64::from_bits(ROUNDER.to_bits() + biased) - (ROUNDER + 1023.0);
    let m = f64::from_bits(x.to_bits().wrapping_sub(biased.wrapping_sub(1023) << 52));
    // ln m = 2 (s + s^3/3 + s^5/5 + ...)
    let s = (m - 1.0) / (m + 1.0);
    let series = [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];
    e + 2.0 * LOG2_E * s * series.iter().fold(1.0 / 13.0, |sum, term| sum * (s * s) + term)
}

#[inline(always)]
fn exp2(x: f64) -> f64 {
    let shifted = x + ROUNDER;
    let t = (x - (shifted - ROUNDER)) * LN_2;
    let factorials = [40320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let series = factorials.iter().fold(1.0 / 362_880.0, |sum, f| sum * t + 1.0 / f);
    series * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_the_standard_library() {
        let mut random = rand::rngs::StdRng::seed_from_u64(0);
        for _ in 0..100_000 {
            let base = 10f64.powf(random.random_range(-15.0..15.0));
            let exponent = random.random_range(-2.0..2.0);
            let error = f64::from(power(base, exponent)) / base.powf(exponent) - 1.0;
            assert!(error.abs() < 6.1e-8, "{base}^{exponent} is off by {error}");
        }
    }

    #[test]
    fn exact_powers_and_the_ends_of_the_range() {
        assert_eq!([power(16.0, 0.5), power(9.0, 0.5), power(1.0, 0.6)], [4.0, 3.0, 1.0]);
        assert_eq!([power(7.0, 0.0), power(0.0, 0.0), power(0.0, 0.5)], [1.0, 0.0, 0.0]);
        assert!(power(1e38, 4.0).is_finite() && power(1e-38, 4.0) > 0.0);
    }
}
