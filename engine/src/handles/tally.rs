//! The figures of one field, as its rows come.

use xxhash_rust::xxh3::xxh3_64;

use super::statistics::Statistics;
use crate::model::cast::widen;
use crate::model::{Array, Field, Result, bail, memory};

/// The numbers that one field keeps for its quantiles, and the fewest rows that they may be of.
const MOST_SAMPLED_NUMBERS: u64 = 4 << 20;
const FEWEST_SAMPLED_ROWS: u64 = 1000;
/// Of a larger frame, so many pixels count for its channels.
const PIXELS_PER_FRAME: usize = 1 << 14;

pub(super) struct Tally {
    /// Until [`Self::finish`], `std` holds the sums of squared deviations.
    figures: Statistics,
    /// The rows that have been counted. By channel, those are pixels.
    rows: u64,
    /// How many rows a step has.
    rows_per_step: usize,
    /// A row is kept if the hash of its number is at most this.
    threshold: Option<u64>,
    sample: Vec<f64>,
}

impl Tally {
    /// It will get about so many `steps`.
    pub fn new(
        mut field: Field,
        by_channel: bool,
        (steps, quantiles): (u64, &[f64]),
    ) -> Result<Self> {
        // Each entry of a ragged value's first axis counts as a row.
        field.shape.drain(..usize::from(field.is_ragged()));
        let sides = field.shape.drain(..if by_channel { 2 } else { 0 });
        let rows_per_step = sides.product::<usize>();
        let width = field.shape.iter().product::<usize>().max(1) as u64;
        let (rows, room) =
            (steps * rows_per_step.min(PIXELS_PER_FRAME) as u64, MOST_SAMPLED_NUMBERS / width);
        if !quantiles.is_empty() && room < rows.min(FEWEST_SAMPLED_ROWS) {
            bail!(
                InvalidInput,
                "field {:?} is {field}, which is too large for quantiles of each element; choose \
                 other fields or, for an image, by_channel",
                field.name
            );
        }
        // Four results, one widened value and the quantiles for each element.
        memory::check(8 * ((6 + quantiles.len()) * width as usize))?;
        let threshold = (room as f64 / rows as f64 * u64::MAX as f64) as u64;
        let mut figures = Statistics::new(field);
        figures.quantiles = quantiles.iter().map(|&share| (share, Vec::new())).collect();
        let threshold = (!quantiles.is_empty()).then_some(threshold);
        Ok(Self { figures, rows: 0, rows_per_step, threshold, sample: Vec::new() })
    }

    pub fn add(&mut self, steps: &Array, numbers: &mut Vec<f64>) -> Result<()> {
        self.figures.count += steps.shape()[0] as u64;
        let packed = steps.has_items().then(|| steps.packed()).transpose()?;
        self.add_rows(packed.as_ref().map_or(steps, |(values, _)| values), numbers);
        self.thin_out_sample();
        Ok(())
    }

    /// How many rows ragged values have is not known beforehand.
    fn thin_out_sample(&mut self) {
        while self.sample.len() as u64 > 2 * MOST_SAMPLED_NUMBERS {
            let rows = self.sample.chunks(self.figures.mean.len()).zip(self.rows..);
            let kept = rows.filter(|&(_, number)| hash(number).is_multiple_of(2));
            self.sample = kept.flat_map(|(row, _)| row).copied().collect();
            self.threshold = self.threshold.map(|threshold| threshold / 2);
        }
    }

    fn add_rows(&mut self, steps: &Array, numbers: &mut Vec<f64>) {
        let (width, dtype) = (self.figures.mean.len(), steps.dtype());
        let row_bytes = (width * dtype.size().unwrap_or(1)).max(1);
        if self.rows_per_step <= PIXELS_PER_FRAME {
            for bytes in steps.as_bytes().chunks((1 + 4096 / width.max(1)) * row_bytes) {
                widen(bytes, dtype, numbers);
                numbers.chunks_exact(width).for_each(|row| self.add_row(row));
            }
            return;
        }
        for frame in steps.as_bytes().chunks(self.rows_per_step * row_bytes) {
            // One from each stretch, since every kth pixel could miss whole columns.
            let pixel = |number: usize| {
                let [start, end] =
                    [number, number + 1].map(|n| n * self.rows_per_step / PIXELS_PER_FRAME);
                let chosen = start + hash(self.rows + number as u64) as usize % (end - start);
                &frame[chosen * row_bytes..][..row_bytes]
            };
            let pixels = Vec::from_iter((0..PIXELS_PER_FRAME).flat_map(pixel).copied());
            widen(&pixels, dtype, numbers);
            numbers.chunks_exact(width).for_each(|row| self.add_row(row));
        }
    }

    /// Welford's method.
    #[inline]
    fn add_row(&mut self, row: &[f64]) {
        let Statistics { mean, std, min, max, .. } = &mut self.figures;
        self.rows += 1;
        let share = 1.0 / self.rows as f64;
        for ((mean, squares), &value) in mean.iter_mut().zip(std).zip(row) {
            let deviation = value - *mean;
            *mean += deviation * share;
            *squares += deviation * (value - *mean);
        }
        for ((min, max), &value) in min.iter_mut().zip(max).zip(row) {
            *min = if value < *min || value.is_nan() { value } else { *min };
            *max = if value > *max || value.is_nan() { value } else { *max };
        }
        if self.threshold.is_some_and(|threshold| hash(!self.rows) <= threshold) {
            self.sample.extend_from_slice(row);
        }
    }

    pub fn finish(self) -> Statistics {
        let Self { mut figures, rows, sample, .. } = self;
        figures.std.iter_mut().for_each(|squares| *squares = (*squares / rows as f64).sqrt());
        let width = if figures.quantiles.is_empty() { 0 } else { figures.mean.len() };
        for element in 0..width {
            let mut values = Vec::from_iter(sample.iter().skip(element).step_by(width).copied());
            values.sort_unstable_by(f64::total_cmp);
            let is_number = !(values.is_empty() || figures.min[element].is_nan());
            for (share, results) in &mut figures.quantiles {
                results.push(if is_number { quantile(&values, *share) } else { f64::NAN });
            }
        }
        figures
    }
}

fn hash(number: u64) -> u64 {
    xxh3_64(&number.to_le_bytes())
}

/// Between two values it is on the line between them, as NumPy has it by default.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let place = share * (sorted.len() - 1) as f64;
    let (low, high) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    if low == high { low } else { low + (high - low) * place.fract() }
}
