use std::sync::Arc;
use std::time::Duration;

use super::prefetch::{Batches, Prefetch};
use super::sampler::Sampler;
use crate::model::limits::check_priorities;
use crate::model::{Batch, IdSpace, Result, bail};

/// Draws each batch from several samplers, in fixed shares.
///
/// Rows are interleaved evenly, and [`Batch::source`] says where each came from. A share that is
/// not a whole number of rows is rounded up or down, so that it is right on average.
///
/// ```
/// use replaydb::{Database, Mix, SamplerOptions, Steps};
///
/// # let folder = tempfile::tempdir()?;
/// let db = Database::open(folder.path().join("run.replay"))?;
/// let (demos, online) = (db.table("demos")?, db.table("online")?);
/// demos.extend(&Steps::new().with("reward", &[1.0f32]))?;
/// online.extend(&Steps::new().with("reward", &[0.0f32]))?;
///
/// let mix = Mix::new([
///     (demos.sampler(SamplerOptions::new())?, 0.5),
///     (online.sampler(SamplerOptions::new())?, 0.5),
/// ])?;
/// assert_eq!(mix.sample(4)?.values::<f32>("reward")?, [1.0, 0.0, 1.0, 0.0]);
/// # Ok::<(), replaydb::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mix {
    pub(super) samplers: Vec<Sampler>,
    /// They sum to 1. `None` for a sampler on its own.
    pub(super) shares: Option<Vec<f64>>,
}

impl Mix {
    /// Shares are relative to their sum. The samplers' batches must have the same arrays; choose
    /// fields to make them so.
    ///
    /// # Errors
    /// `InvalidInput` for a share that is negative or not finite, if all are 0, or if a sampler or
    /// a table with `max_times_sampled` comes twice.
    pub fn new(samplers: impl IntoIterator<Item = (Sampler, f64)>) -> Result<Self> {
        let (samplers, shares): (Vec<Sampler>, Vec<f64>) = samplers.into_iter().unzip();
        let total = check_shares(&shares)?;
        for (later, sampler) in samplers.iter().enumerate() {
            if samplers[..later].iter().any(|s| Arc::ptr_eq(s.cursor(), sampler.cursor())) {
                bail!(InvalidInput, "sampler {later} is in the mix twice");
            }
            let shared = &sampler.table().shared;
            let is_shared =
                samplers[..later].iter().any(|s| Arc::ptr_eq(&s.table().shared, shared));
            if is_shared && shared.max_times_sampled.is_some() {
                bail!(InvalidInput, "sampler {later} shares a table that has max_times_sampled");
            }
        }
        let shares = shares.iter().map(|share| share / total).collect();
        Ok(Self { samplers, shares: Some(shares) })
    }

    /// Draws `count` samples. Each keeps the weight and probability that its own sampler gave it.
    ///
    /// # Errors
    /// As [`Sampler::sample`], and `InvalidInput` if the samplers' arrays differ.
    pub fn sample(&self, count: usize) -> Result<Batch> {
        Ok(self.sample_reserving(count, None, || Ok(()))?.0)
    }

    /// As [`Self::sample`], but waits up to `timeout` for every sampler to have a step to draw.
    ///
    /// # Errors
    /// As [`Self::sample`], and `TimedOut`.
    pub fn sample_within(&self, count: usize, timeout: Duration) -> Result<Batch> {
        Ok(self.sample_reserving(count, Some(timeout), || Ok(()))?.0)
    }

    /// As [`Sampler::sample_reserving`].
    #[doc(hidden)]
    pub fn sample_reserving<R>(
        &self,
        count: usize,
        timeout: Option<Duration>,
        reserve: impl Fn() -> Result<R>,
    ) -> Result<(Batch, R)> {
        let (drawn, reserved) = self.draw_when_admitted(count, timeout, reserve)?;
        Ok((drawn.batch, reserved))
    }

    /// An endless iterator of batches of `count`, which a thread draws ahead of time.
    pub fn batches(&self, count: usize, prefetch: Prefetch) -> Batches {
        Batches::new(self.clone(), count, prefetch)
    }

    /// Sends each priority to its id's table, and returns how many of the ids were live.
    ///
    /// # Errors
    /// As [`Table::update_priorities`](crate::Table::update_priorities), and `InvalidInput` if an
    /// id could be of two tables, since ids are unique only within a database.
    pub fn update_priorities(&self, ids: &[u64], priorities: &[f32]) -> Result<usize> {
        let tables = self.tables();
        let spaces: Vec<IdSpace> = tables.iter().map(|table| table.shared.ids).collect();
        let routed: Vec<_> = route(&spaces, ids, priorities)?.collect();
        routed.iter().try_for_each(|(table, ..)| tables[*table].session.check_writable())?;
        routed.iter().map(|(table, ids, new)| tables[*table].update_priorities(ids, new)).sum()
    }
}

/// Returns their sum.
#[doc(hidden)]
pub fn check_shares(shares: &[f64]) -> Result<f64> {
    let total: f64 = shares.iter().sum();
    if !(total.is_finite() && total > 0.0) || shares.iter().any(|&share| share < 0.0) {
        bail!(InvalidInput, "shares must be finite, not negative and not all 0, not {shares:?}");
    }
    Ok(total)
}

/// For each of `tables` that has some of the ids: its position, those ids and their priorities.
#[doc(hidden)]
pub fn route(
    tables: &[IdSpace],
    ids: &[u64],
    priorities: &[f32],
) -> Result<impl Iterator<Item = (usize, Vec<u64>, Vec<f32>)> + use<>> {
    check_priorities(priorities, ids.len(), "ids")?;
    let mut routed = Vec::from_iter((0..tables.len()).map(|table| (table, Vec::new(), Vec::new())));
    for (position, (&id, &priority)) in ids.iter().zip(priorities).enumerate() {
        let mut owners = (0..tables.len()).filter(|&table| tables[table].contains(id));
        let (Some(owner), None) = (owners.next(), owners.next()) else {
            bail!(InvalidInput, "id {id} at position {position} is not of one table of the mix");
        };
        routed[owner].1.push(id);
        routed[owner].2.push(priority);
    }
    Ok(routed.into_iter().filter(|(_, ids, _)| !ids.is_empty()))
}
