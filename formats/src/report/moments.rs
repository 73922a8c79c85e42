//! The count, range, mean and spread of numbers that are seen once.

/// NaN and infinite numbers are counted, and left out of the rest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moments {
    pub finite: u64,
    pub nan: u64,
    pub infinite: u64,
    pub min: f64,
    pub max: f64,
    mean: f64,
    squared_deviations: f64,
}

impl Default for Moments {
    fn default() -> Self {
        let (min, max) = (f64::INFINITY, f64::NEG_INFINITY);
        Self { finite: 0, nan: 0, infinite: 0, min, max, mean: 0.0, squared_deviations: 0.0 }
    }
}

impl Moments {
    /// Chan's method, which unlike Welford's needs no division for each number.
    pub fn add(&mut self, numbers: &[f64]) {
        // The sum is scaled as it grows, so that it cannot overflow.
        let (scale, mut count, mut sum) = (1.0 / numbers.len() as f64, 0, 0.0);
        for &number in numbers {
            if number.is_finite() {
                count += 1;
                sum += number * scale;
                self.min = if number < self.min { number } else { self.min };
                self.max = if number > self.max { number } else { self.max };
            } else if number.is_nan() {
                self.nan += 1;
            } else {
                self.infinite += 1;
            }
        }
        if count == 0 {
            return;
        }
        let mean = sum * (numbers.len() as f64 / count as f64);
        let finite = numbers.iter().filter(|number| number.is_finite());
        self.squared_deviations += finite.map(|x| (x - mean) * (x - mean)).sum::<f64>();
        let (share, shift) = (count as f64 / (self.finite + count) as f64, mean - self.mean);
        self.squared_deviations += self.finite as f64 * share * shift * shift;
        self.mean = self.mean * (1.0 - share) + mean * share;
        self.finite += count;
    }

    pub fn not_finite(&self) -> u64 {
        self.nan + self.infinite
    }

    pub fn count(&self) -> u64 {
        self.finite + self.not_finite()
    }

    /// A mean that is within rounding of zero is zero.
    pub fn mean(&self) -> f64 {
        let noise = 1e-13 * self.min.abs().min(self.max.abs());
        if self.mean.abs() < noise { 0.0 } else { self.mean.max(self.min).min(self.max) }
    }

    /// With the count as its divisor.
    pub fn std(&self) -> f64 {
        if self.min < self.max {
            (self.squared_deviations / self.finite as f64).sqrt()
        } else {
            0.0
        }
    }
}
