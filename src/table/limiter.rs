//! Rate limiters: their settings, and what they admit.

use std::fmt::{self, Debug};

use super::gate::Side;
use super::state::TableState;
use crate::error::{Error, Result, bail, error};
use crate::store::records::{FlowRecord, LimiterRecord, SettingsRecord};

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
#[derive(Clone, Copy, PartialEq)]
#[must_use]
pub struct RateLimiter(pub(crate) LimiterRecord);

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
        Self(LimiterRecord { samples_per_insert, min_size, least_lead, most_lead })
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
        let LimiterRecord { samples_per_insert: ratio, min_size, least_lead, most_lead } = self.0;
        let (capacity, least_range) = (capacity.unwrap_or(u64::MAX), 2.0 * ratio.max(1.0));
        if !(ratio.is_finite() && ratio > 0.0) {
            bail!(InvalidInput, "samples_per_insert must be finite and positive, not {ratio}");
        }
        if min_size == 0 || min_size > capacity {
            bail!(InvalidInput, "{self:?} needs a minimum size from 1 to the table's capacity");
        }
        if self.0.is_queue() {
            let is_held = most_lead <= capacity as f64 || max_times_sampled.is_none();
            if most_lead < 1.0 || !is_held {
                bail!(InvalidInput, "{self:?} needs a size from 1 to the table's capacity");
            }
        } else if least_lead.is_nan() || most_lead.is_nan() || self.0.range() < least_range {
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
}

impl Debug for RateLimiter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LimiterRecord { samples_per_insert: ratio, min_size, least_lead, most_lead } = self.0;
        if *self == Self::min_size(min_size) {
            write!(formatter, "MinSize({min_size})")
        } else if self.0.is_queue() {
            write!(formatter, "Queue({most_lead})")
        } else {
            write!(
                formatter,
                "SampleToInsertRatio({ratio}, {min_size}, ({least_lead}, {most_lead}))"
            )
        }
    }
}

impl LimiterRecord {
    fn is_queue(&self) -> bool {
        (self.samples_per_insert, self.min_size, self.least_lead) == (1.0, 1, 0.0)
            && self.most_lead.fract() == 0.0
            && self.most_lead >= 0.0
    }

    fn range(&self) -> f64 {
        self.most_lead - self.least_lead
    }

    pub(crate) fn can_block_writes(&self) -> bool {
        self.most_lead < f64::MAX
    }

    fn lead(&self, inserted: u64, sampled: u64) -> f64 {
        inserted as f64 * self.samples_per_insert - sampled as f64
    }
}

impl SettingsRecord {
    /// Whether writes come to wait for ever unless every step is sampled until it is removed.
    pub(crate) fn needs_every_step_sampled(&self) -> bool {
        self.limiter.zip(self.max_times_sampled).is_some_and(|(limiter, limit)| {
            limiter.can_block_writes() && limiter.samples_per_insert >= limit.into()
        })
    }
}

impl TableState {
    fn admits(&self, limiter: &LimiterRecord, side: Side, count: u64) -> bool {
        let (FlowRecord { inserted, sampled }, size) = (self.flow, self.episodes().live_steps);
        match side {
            _ if count == 0 => true,
            Side::Writers => {
                size + count <= limiter.min_size
                    || limiter.lead(inserted + count, sampled) <= limiter.most_lead
            }
            Side::Samplers => {
                size >= limiter.min_size
                    && limiter.lead(inserted, sampled.saturating_add(count)) >= limiter.least_lead
            }
        }
    }

    /// Fails with `TimedOut` if a write or a batch of `count` must wait, and with `InvalidInput` if
    /// it would wait for ever.
    #[inline]
    pub fn admit(&self, side: Side, count: u64) -> Result<()> {
        match &self.settings.limiter {
            Some(limiter) if !self.admits(limiter, side, count) => {
                Err(self.refusal(limiter, side, count))
            }
            _ => Ok(()),
        }
    }

    /// Makes a write again that was admitted before a crash. The batches that made room for it have
    /// been forgotten, and their sampler may be the one that is waiting for it.
    #[cfg(feature = "remote")]
    pub fn readmit<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let Some(limiter) = self.settings.limiter.take() else { return write(self) };
        let lead = |state: &Self| limiter.lead(state.flow.inserted, state.flow.sampled);
        let (before, written) = (lead(self), write(self));
        self.settings.limiter = Some(limiter);
        if limiter.can_block_writes() && !self.is_consumed_queue() {
            // From the middle of the range, either side can go next.
            let excess = lead(self) - before.max(limiter.least_lead.midpoint(limiter.most_lead));
            self.flow.sampled += excess.max(0.0).ceil() as u64;
        }
        self.forget_lost_steps();
        self.wake(Side::Samplers);
        written
    }

    /// Whether its lead counts steps that are still there.
    #[inline]
    pub fn is_consumed_queue(&self) -> bool {
        self.settings.max_times_sampled.is_some()
            && self.settings.limiter.is_some_and(|limiter| limiter.is_queue())
    }

    /// A queue would keep room for ever for steps that have left it unsampled.
    #[inline]
    pub fn forget_lost_steps(&mut self) {
        if self.is_consumed_queue() {
            self.flow.inserted =
                self.flow.inserted.min(self.flow.sampled + self.episodes().live_steps);
        }
    }

    /// Whether nothing can be written until something has been sampled.
    pub fn is_full(&self) -> bool {
        let smallest = || self.gate.smallest_waiting(Side::Writers).unwrap_or(1);
        self.settings
            .limiter
            .is_some_and(|limiter| !self.admits(&limiter, Side::Writers, smallest()))
    }

    #[cold]
    fn refusal(&self, limiter: &LimiterRecord, side: Side, count: u64) -> Error {
        let (FlowRecord { inserted, sampled }, size) = (self.flow, self.episodes().live_steps);
        let (name, call) = (RateLimiter(*limiter), side.call());
        let each = if side == Side::Writers { limiter.samples_per_insert } else { 1.0 };
        if count as f64 * each > limiter.range() {
            let most = (limiter.range() / each).floor();
            return error!(
                InvalidInput,
                "{name:?} can admit a {call} of at most {most}, not {count}"
            );
        }
        let state = format!("it has {size} steps, after {inserted} written and {sampled} sampled");
        let (other, waiting) =
            (side.other(), self.gate.smallest_waiting(side.other()).unwrap_or(1));
        if !self.admits(limiter, other, waiting) {
            return error!(
                InvalidInput,
                "under {name:?} a {call} of {count} and a {} of {waiting} would wait for each other; \
                 {state}; make them smaller, or the limiter wider",
                other.call()
            );
        }
        error!(TimedOut, "{name:?} holds back a {call} of {count}; {state}")
    }
}
