//! The percentiles and the histogram of any number of values, in bounded memory.

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::moments::Moments;

/// Of more values than this, a random sample is kept.
const KEPT_VALUES: usize = 1 << 20;
const VALUES_AT_ONCE: usize = 4096;
const FEWEST_BARS: f64 = 16.0;
const MOST_BARS: f64 = 48.0;
/// With a maximum so many times the median, a linear axis would show little but one bar.
const SKEW_FOR_LOGARITHMS: f64 = 100.0;

pub(super) struct DistributionTally {
    moments: Moments,
    waiting: Vec<f64>,
    kept: Vec<f64>,
    random: Xoshiro256PlusPlus,
}

pub(super) struct Distribution {
    /// Of every value.
    pub moments: Moments,
    /// How many values the rest is worked out from.
    pub kept: u64,
    /// The 5th, 50th and 95th.
    pub percentiles: [f64; 3],
    /// `None` unless the finite values differ.
    pub histogram: Option<Histogram>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    Linear,
    /// Linear, and every value is a whole number.
    Whole,
    /// Bars cover powers of ten, and zeros have none.
    Logarithmic,
}

/// Bar `i` covers from `(first + i) * step` to just before the next.
pub(super) struct Histogram {
    pub scale: Scale,
    pub first: f64,
    pub step: f64,
    pub counts: Vec<u64>,
    /// The zeros of a logarithmic one.
    pub left_out: u64,
}

impl DistributionTally {
    pub fn new() -> Self {
        // A fixed seed, so that the same table gives the same page.
        let random = Xoshiro256PlusPlus::seed_from_u64(0);
        Self { moments: Moments::default(), waiting: Vec::new(), kept: Vec::new(), random }
    }

    pub fn push(&mut self, value: f64) {
        self.waiting.push(value);
        if self.waiting.len() == VALUES_AT_ONCE {
            self.count_waiting();
        }
    }

    fn count_waiting(&mut self) {
        let finite = self.waiting.iter().copied().filter(|value| value.is_finite());
        for (seen, value) in (self.moments.finite..).zip(finite) {
            if self.kept.len() < KEPT_VALUES {
                self.kept.push(value);
            } else if let Some(slot) = self.kept.get_mut(self.random.random_range(..=seen) as usize)
            {
                *slot = value;
            }
        }
        self.moments.add(&self.waiting);
        self.waiting.clear();
    }

    pub fn finish(mut self) -> Distribution {
        self.count_waiting();
        self.kept.sort_unstable_by(f64::total_cmp);
        let (moments, sorted) = (self.moments, &self.kept);
        Distribution {
            moments,
            kept: sorted.len() as u64,
            percentiles: [0.05, 0.5, 0.95].map(|share| quantile(sorted, share)),
            histogram: (moments.min < moments.max).then(|| Histogram::new(sorted, &moments)),
        }
    }
}

/// Interpolates, as NumPy does.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let place = share * sorted.len().saturating_sub(1) as f64;
    match (sorted.get(place as usize), sorted.get(place.ceil() as usize)) {
        (Some(&low), Some(&high)) if low == high => low,
        (Some(low), Some(high)) => low * (1.0 - place.fract()) + high * place.fract(),
        _ => f64::NAN,
    }
}

/// The least of 1, 2 and 5 times a power of ten that is at least `step`.
pub(super) fn round_step(step: f64) -> f64 {
    let power = 10f64.powf(step.max(f64::MIN_POSITIVE).log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= step).unwrap_or(10.0) * power
}

impl Histogram {
    fn new(sorted: &[f64], moments: &Moments) -> Self {
        let (median, positive) =
            (quantile(sorted, 0.5), &sorted[sorted.partition_point(|&value| value <= 0.0)..]);
        let is_skewed = median > 0.0 && moments.max / median >= SKEW_FOR_LOGARITHMS;
        let (scale, drawn, min) = match positive.first() {
            Some(&least) if is_skewed && moments.min >= 0.0 => {
                (Scale::Logarithmic, positive, if moments.min > 0.0 { moments.min } else { least })
            }
            _ if sorted.iter().all(|v| v.fract() == 0.0) => (Scale::Whole, sorted, moments.min),
            _ => (Scale::Linear, sorted, moments.min),
        };
        let place = |value: f64| if scale == Scale::Logarithmic { value.log10() } else { value };
        // Few values in many bars would show no shape.
        let bars = (3.0 * (drawn.len() as f64).sqrt()).clamp(FEWEST_BARS, MOST_BARS);
        let step = round_step(place(moments.max) / bars - place(min) / bars);
        let step = if scale == Scale::Whole { step.max(1.0) } else { step };
        let first = (place(min) / step).floor();
        let bar = |value| ((place(value) / step).floor() - first).min(MOST_BARS + 1.0) as usize;
        let mut counts = vec![0; bar(moments.max) + 1];
        let last = counts.len() - 1;
        drawn.iter().for_each(|&value| counts[bar(value).min(last)] += 1);

        let share = moments.finite as f64 / sorted.len() as f64;
        let among_all = |count: u64| (count as f64 * share).round() as u64;
        let left_out = among_all((sorted.len() - drawn.len()) as u64);
        Self { scale, first, step, counts: counts.into_iter().map(among_all).collect(), left_out }
    }
}
