//! The settings of rate limiters.

use std::fmt::{self, Debug};

use serde::{Deserialize, Serialize};

use super::error::{Result, bail};

/// Makes writes and batches wait for each other, as Reverb's limiters of the same names do.
///
/// With `I` steps written and `S` sampled so far, it keeps the *lead*, `I * samples_per_insert - S`,
/// within a range. A write or a batch is admitted whole.
///
/// ```
/// use std::time::Duration;
/// use replaydb::{Database, ErrorKind, RateLimiter, SamplerOptions, Step, Strategy, TableOptions};
///
/// # let folder = tempfile::tempdir()?;
/// let queue = TableOptions::new().rate_limiter(RateLimiter::queue(2)).max_times_sampled(1);
/// let table = Database::open(folder.path().join("run.replay"))?.table_with("queue", queue)?;
/// let add = |n: i32| table.add(&Step::new().with("n", n).timeout(Duration::ZERO));
/// add(0)?;
/// add(1)?;
/// assert_eq!(add(2).unwrap_err().kind(), ErrorKind::TimedOut);
///
/// let sampler = table.sampler(SamplerOptions::new().strategy(Strategy::Fifo))?;
/// assert_eq!(sampler.sample(2)?.values::<i32>("n")?, [0, 1]);
/// assert!(table.is_empty()?);
/// # Ok::<(), replaydb::Error>(())
/// ```
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[must_use]
pub struct RateLimiter {
    pub(crate) samples_per_insert: f64,
    pub(crate) min_size: u64,
    pub(crate) least_lead: f64,
    pub(crate) most_lead: f64,
}

impl RateLimiter {
    /// Batches wait while the table has fewer than `steps`. Writes never wait.
    pub fn min_size(steps: u64) -> Self {
        Self::sample_to_insert_range(1.0, steps, f64::MIN, f64::MAX)
    }

    /// Once the table has `min_size` steps, each further one is sampled `samples_per_insert` times
    /// on average. The lead stays within `error_buffer` of what it was then.
    pub fn sample_to_insert_ratio(
        samples_per_insert: f64,
        min_size: u64,
        error_buffer: f64,
    ) -> Self {
        let middle = samples_per_insert * min_size as f64;
        let (least, most) = (middle - error_buffer, middle + error_buffer);
        Self::sample_to_insert_range(samples_per_insert, min_size, least, most)
    }

    /// As [`Self::sample_to_insert_ratio`], with the lead from `least` to `most`.
    pub fn sample_to_insert_range(
        samples_per_insert: f64,
        min_size: u64,
        least: f64,
        most: f64,
    ) -> Self {
        let [least_lead, most_lead] = [least, most].map(|lead| lead.clamp(f64::MIN, f64::MAX));
        Self { samples_per_insert, min_size, least_lead, most_lead }
    }

    /// One sample for each step written, with writes at most `size` ahead.
    pub fn queue(size: u64) -> Self {
        Self::sample_to_insert_range(1.0, 1, 0.0, size as f64)
    }

    /// The same as [`Self::queue`]. The sampler's strategy decides the order.
    pub fn stack(size: u64) -> Self {
        Self::queue(size)
    }

    /// Refuses settings under which writers and samplers must come to wait for each other.
    pub(super) fn check(self, capacity: Option<u64>, max_times_sampled: Option<u32>) -> Result<()> {
        let Self { samples_per_insert: ratio, min_size, least_lead, most_lead } = self;
        let (capacity, least_range) = (capacity.unwrap_or(u64::MAX), 2.0 * ratio.max(1.0));
        if !(ratio.is_finite() && ratio > 0.0) {
            bail!(InvalidInput, "samples_per_insert must be finite and positive, not {ratio}");
        }
        if min_size == 0 || min_size > capacity {
            bail!(InvalidInput, "{self:?} needs a minimum size from 1 to the table's capacity");
        }
        if self.is_queue() {
            let is_held = most_lead <= capacity as f64 || max_times_sampled.is_none();
            if most_lead < 1.0 || !is_held {
                bail!(InvalidInput, "{self:?} needs a size from 1 to the table's capacity");
            }
        } else if least_lead.is_nan() || most_lead.is_nan() || self.range() < least_range {
            bail!(
                InvalidInput,
                "{self:?} could block writes and batches at once; its range must be at least \
                 {least_range} wide, twice the larger of 1 and samples_per_insert"
            );
        }
        if least_lead > ratio * min_size as f64 {
            bail!(
                InvalidInput,
                "{self:?} would block batches at its minimum size; its range must start at or \
                 below samples_per_insert * min_size"
            );
        }
        Ok(())
    }

    pub(crate) fn is_queue(&self) -> bool {
        (self.samples_per_insert, self.min_size, self.least_lead) == (1.0, 1, 0.0)
            && self.most_lead.fract() == 0.0
            && self.most_lead >= 0.0
    }

    pub(crate) fn range(&self) -> f64 {
        self.most_lead - self.least_lead
    }

    /// Whether a write can ever have to wait for it.
    pub fn can_block_writes(&self) -> bool {
        self.most_lead < f64::MAX
    }

    pub(crate) fn lead(&self, inserted: u64, sampled: u64) -> f64 {
        inserted as f64 * self.samples_per_insert - sampled as f64
    }
}

impl Debug for RateLimiter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { samples_per_insert: ratio, min_size, least_lead, most_lead } = *self;
        if *self == Self::min_size(min_size) {
            write!(formatter, "MinSize({min_size})")
        } else if self.is_queue() {
            write!(formatter, "Queue({most_lead})")
        } else {
            let range = format!("({least_lead}, {most_lead})");
            write!(formatter, "SampleToInsertRatio({ratio}, {min_size}, {range})")
        }
    }
}
