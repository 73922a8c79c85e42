use std::sync::Arc;
use std::time::Duration;

use super::random::Random;
use super::sampler::Receipt;
use super::wait::until_drawn;
use super::{Batches, Prefetch, Sampler};
use crate::database::{Engine, Freshness};
use crate::error::{Context, Result, bail};
use crate::read::{Batch, Size};
use crate::store::records::SamplerRecord;
use crate::table::{Table, check_priorities};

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
pub struct Mix(Members);

impl Mix {
    /// Shares are relative to their sum. The samplers' batches must have the same arrays; choose
    /// fields to make them so.
    pub fn new(samplers: impl IntoIterator<Item = (Sampler, f64)>) -> Result<Self> {
        let (samplers, shares): (Vec<Sampler>, Vec<f64>) = samplers.into_iter().unzip();
        let total: f64 = shares.iter().sum();
        if !(total.is_finite() && total > 0.0) || shares.iter().any(|&share| share < 0.0) {
            bail!(
                InvalidInput,
                "shares must be finite, not negative and not all 0, not {shares:?}"
            );
        }
        for (later, sampler) in samplers.iter().enumerate() {
            if samplers[..later].iter().any(|s| Arc::ptr_eq(s.position(), sampler.position())) {
                bail!(InvalidInput, "sampler {later} is in the mix twice");
            }
        }
        let shares = shares.iter().map(|share| share / total).collect();
        Ok(Self(Members { samplers, shares: Some(shares) }))
    }

    /// Draws `count` samples. Each keeps the weight and probability that its own sampler gave it.
    pub fn sample(&self, count: usize) -> Result<Batch> {
        self.0.check_process()?;
        self.0.hand_over(self.0.sample(count)?.batch)
    }

    /// As [`Self::sample`], but waits up to `timeout` for every sampler to have a step to draw.
    pub fn sample_within(&self, count: usize, timeout: Duration) -> Result<Batch> {
        until_drawn(timeout, || self.sample(count))
    }

    /// An endless iterator of batches of `count`, which a thread draws ahead of time.
    pub fn batches(&self, count: usize, prefetch: Prefetch) -> Batches {
        Batches::new(self.0.clone(), count, prefetch)
    }

    /// Sends each priority to its id's table, and returns how many of the ids were live.
    ///
    /// Ids are unique only within a database, so this fails if an id could be of two tables.
    pub fn update_priorities(&self, ids: &[u64], priorities: &[f32]) -> Result<usize> {
        check_priorities(priorities, ids.len(), "ids")?;
        let tables = self.0.tables();
        let mut routed = vec![(Vec::new(), Vec::new()); tables.len()];
        for (position, (&id, &priority)) in ids.iter().zip(priorities).enumerate() {
            let mut owners = (0..tables.len()).filter(|&table| tables[table].core.ids.contains(id));
            let (Some(owner), None) = (owners.next(), owners.next()) else {
                bail!(
                    InvalidInput,
                    "id {id} at position {position} is not of one table of the mix"
                );
            };
            tables[owner].session.check_writable()?;
            routed[owner].0.push(id);
            routed[owner].1.push(priority);
        }
        let updates = tables.iter().zip(routed).filter(|(_, (ids, _))| !ids.is_empty());
        updates.map(|(table, (ids, priorities))| table.update_priorities(&ids, &priorities)).sum()
    }
}

/// Samplers that move together: those of a mix, or a single one.
#[derive(Clone, Debug)]
pub(super) struct Members {
    samplers: Vec<Sampler>,
    /// They sum to 1. `None` for a single sampler.
    shares: Option<Vec<f64>>,
}

/// A batch that has not moved its samplers yet.
pub(super) struct Drawn {
    pub batch: Batch,
    receipts: Vec<Receipt>,
}

impl Drawn {
    pub fn positions_after(&self) -> Vec<SamplerRecord> {
        self.receipts.iter().map(|receipt| receipt.after).collect()
    }

    /// Whether this was drawn from the same tables as `earlier`, and from where that left off.
    pub fn continues(&self, earlier: &Self) -> bool {
        let mut pairs = self.receipts.iter().zip(&earlier.receipts);
        pairs.all(|(this, that)| (this.versions, this.before) == (that.versions, that.after))
    }
}

impl Members {
    pub fn one(sampler: Sampler) -> Self {
        Self { samplers: vec![sampler], shares: None }
    }

    /// Each table once, in the order in which a commit locks them.
    fn tables(&self) -> Vec<&Table> {
        let mut tables: Vec<&Table> = self.samplers.iter().map(Sampler::table).collect();
        tables.sort_by_key(|table| (std::ptr::from_ref::<Engine>(&table.session), table.core.ids));
        tables.dedup_by_key(|table| Arc::as_ptr(&table.core));
        tables
    }

    pub fn check_process(&self) -> Result<()> {
        self.samplers.iter().try_for_each(|sampler| sampler.table().session.check_process())
    }

    pub fn hand_over(&self, mut batch: Batch) -> Result<Batch> {
        let mut samplers = self.samplers.iter().zip(0..);
        samplers.try_for_each(|(sampler, source)| sampler.set_rewards(&mut batch, source))?;
        Ok(batch)
    }

    fn positions(&self) -> Vec<SamplerRecord> {
        self.samplers.iter().map(|sampler| *sampler.position().lock()).collect()
    }

    pub fn sample(&self, count: usize) -> Result<Drawn> {
        loop {
            let drawn = self.draw_at(&self.positions(), count)?;
            if self.accept(&drawn, Unchanged::Position)? {
                return Ok(drawn);
            }
        }
    }

    pub fn draw_at(&self, positions: &[SamplerRecord], count: usize) -> Result<Drawn> {
        let Some(shares) = &self.shares else {
            let (batch, receipt) = self.samplers[0].draw_at(positions[0], count)?;
            return Ok(Drawn { batch, receipts: vec![receipt] });
        };
        let counts = apportion(shares, count, &positions[0]);
        let mut total = Size::default();
        for (sampler, &count) in self.samplers.iter().zip(&counts).filter(|(_, n)| **n > 0) {
            total = total.plus(sampler.size(count)?);
        }
        // The parts, and the whole that they are joined into.
        total.check(2).at(|| "the mix")?;
        let (mut parts, mut receipts) = (Vec::new(), Vec::new());
        for (source, (sampler, &before)) in self.samplers.iter().zip(positions).enumerate() {
            // A sampler with no share may have an empty table.
            if shares[source] == 0.0 {
                let versions = sampler.relevant_versions(&sampler.table().core.state.read());
                let after = SamplerRecord { batches: before.batches + 1, ..before };
                receipts.push(Receipt { versions, before, after });
                continue;
            }
            let (batch, receipt) = sampler.draw_at(before, counts[source])?;
            parts.push((source as u32, batch));
            receipts.push(receipt);
        }
        Ok(Drawn { batch: Batch::interleave(&parts)?, receipts })
    }

    /// Moves every sampler past `drawn`, or none if what must be `unchanged` is not.
    pub fn accept(&self, drawn: &Drawn, unchanged: Unchanged) -> Result<bool> {
        let tables = self.tables();
        for table in &tables {
            table.session.catch_up(Freshness::Recent)?;
        }
        // With all the tables held, no commit can see some samplers moved and others not.
        let states: Vec<_> = tables.iter().map(|table| table.core.state.read()).collect();
        tables.iter().try_for_each(|table| table.session.check_usable())?;
        let mut members: Vec<_> = self.samplers.iter().zip(&drawn.receipts).collect();
        members.sort_by_key(|(sampler, _)| Arc::as_ptr(sampler.position()));
        let mut positions: Vec<_> =
            members.iter().map(|member| member.0.position().lock()).collect();
        for ((sampler, receipt), position) in members.iter().zip(&positions) {
            let table = tables.iter().position(|t| Arc::ptr_eq(&t.core, &sampler.table().core));
            let versions = sampler.relevant_versions(&states[table.unwrap_or(0)]);
            let is_met = match unchanged {
                Unchanged::Position => {
                    (**position, versions.layout) == (receipt.before, receipt.versions.layout)
                }
                Unchanged::Batch => (**position, versions) == (receipt.before, receipt.versions),
                Unchanged::History => {
                    (position.batches, versions.layout)
                        == (receipt.before.batches, receipt.versions.layout)
                }
            };
            if !is_met {
                return Ok(false);
            }
        }
        for ((_, receipt), position) in members.iter().zip(&mut positions) {
            **position = SamplerRecord { beta: position.beta, ..receipt.after };
        }
        Ok(true)
    }

    /// Gives `positions` the samplers' current betas.
    pub fn refresh_betas(&self, positions: &mut [SamplerRecord]) {
        positions.iter_mut().zip(self.positions()).for_each(|(old, new)| old.beta = new.beta);
    }
}

/// What must still hold for a batch that was drawn earlier to be handed over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unchanged {
    /// Nothing else has used the samplers, and no restore has rewound the ids.
    Position,
    /// Drawing now would give the same batch.
    Batch,
    /// Nothing else has drawn from the samplers, and no restore has rewound the ids.
    History,
}

/// Rounds the running total of the shares at one random offset, which keeps whole shares exact.
fn apportion(shares: &[f64], count: usize, first: &SamplerRecord) -> Vec<usize> {
    let offset = Random::for_batch(!first.seed, first.batches).fraction().clamp(1e-6, 1.0 - 1e-6);
    let (mut running, mut given) = (0.0, 0);
    let rows = |share: &f64| {
        running += share;
        let until = ((running * count as f64 + offset) as usize).min(count);
        until - std::mem::replace(&mut given, until)
    };
    shares.iter().map(rows).collect()
}
