use std::fmt::{self, Debug};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use engine::model::ids::random_seed;
use engine::model::limits::check_exponent;
use engine::model::{Batch, Context, ErrorKind, Recycler, Result, bail};
use engine::seam::{check_shares, route};
use engine::{Prefetch, SamplerOptions, Strategy};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::batches::Batches;
use super::connection::{Received, SharedConnection};
use super::mapped;
use super::table::Table;
use crate::message::Payload;
use crate::protocol::{Call, Draw, Failure, LentField, NewSampler, PlainCall, Target};
use crate::results;

/// A [`Sampler`](engine::Sampler) on a server. Its methods do as those of the same names there.
///
/// # Errors
/// Each call fails as the embedded one does, and [as any call to a server can](crate#errors).
#[derive(Clone)]
pub struct Sampler(Arc<Inner>);

struct Inner {
    table: Table,
    number: u64,
    options: SamplerOptions,
    /// With these, a server can make one again that has no name.
    batches: AtomicU32,
    beta: Mutex<Option<f64>>,
    recycler: Arc<Recycler>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.table.connection.is_inherited() {
            self.table.connection.dropped_samplers.lock().push(self.number);
        }
    }
}

#[expect(clippy::missing_errors_doc, reason = "the type's docs say it for all its calls")]
impl Sampler {
    pub(super) fn new(table: Table, mut options: SamplerOptions) -> Result<Self> {
        options.check().at(|| table.place())?;
        if options.name.is_none() && options.seed.is_none() {
            options.seed = Some(random_seed()?);
        }
        let (number, (batches, beta, recycler)) =
            (table.connection.next_sampler.fetch_add(1, SeqCst), Default::default());
        let sampler = Self(Arc::new(Inner { table, number, options, batches, beta, recycler }));
        sampler.table().connection.persist(|| sampler.introduce()).map(|()| sampler)
    }

    fn introduce(&self) -> Result<(), Failure> {
        let Inner { table, number, options, batches, beta, .. } = &*self.0;
        let call = Call::NewSampler(Box::new(NewSampler {
            number: *number,
            table: table.name().into(),
            options: options.clone(),
            batches: batches.load(SeqCst),
            beta: *beta.lock(),
            dropped: std::mem::take(&mut *table.connection.dropped_samplers.lock()),
        }));
        table.connection.attempt_after_writes::<()>(&call, &Payload::default()).map(drop)
    }

    fn alone(&self) -> Mix {
        Mix { samplers: vec![self.clone()], shares: None }
    }

    pub(crate) fn send<T: DeserializeOwned>(&self, call: PlainCall) -> Result<T> {
        let call = || Call::Plain { on: Target::Sampler(self.0.number), call: call.clone() };
        Ok(self.alone().ask(call)?.0.result)
    }

    /// The table that it draws from.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// Changes the exponent of the importance weights, from the next batch on.
    pub fn set_beta(&self, beta: f64) -> Result<()> {
        check_exponent("beta", beta)?;
        self.alone().ask::<()>(|| Call::SetBeta { sampler: self.0.number, beta })?;
        match self.0.options.name {
            Some(_) => self.table().connection.has_changes.store(true, SeqCst),
            None => *self.0.beta.lock() = Some(beta),
        }
        Ok(())
    }

    /// Draws `count` samples.
    pub fn sample(&self, count: usize) -> Result<Batch> {
        self.alone().sample(count)
    }

    /// As [`Self::sample`], but waits up to `timeout` for steps that can be drawn.
    pub fn sample_within(&self, count: usize, timeout: Duration) -> Result<Batch> {
        self.alone().sample_within(count, timeout)
    }

    /// An endless iterator of batches of `count`. See [`Batches`].
    pub fn batches(&self, count: usize, prefetch: Prefetch) -> Batches {
        self.alone().batches(count, prefetch)
    }
}

impl Debug for Sampler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Sampler").field(&self.0.table).field(&self.0.options).finish()
    }
}

/// A [`Mix`](engine::Mix) of one client's samplers. Its methods do as those of the same names there.
///
/// # Errors
/// Each call fails as the embedded one does, and [as any call to a server can](crate#errors).
#[derive(Clone, Debug)]
pub struct Mix {
    samplers: Vec<Sampler>,
    /// `None` for a single sampler.
    shares: Option<Vec<f64>>,
}

#[expect(clippy::missing_errors_doc, reason = "the type's docs say it for all its calls")]
impl Mix {
    /// Shares are relative to their sum.
    pub fn new(samplers: impl IntoIterator<Item = (Sampler, f64)>) -> Result<Self> {
        let (samplers, shares): (Vec<Sampler>, Vec<f64>) = samplers.into_iter().unzip();
        check_shares(&shares)?;
        let mix = Self { samplers, shares: Some(shares) };
        if !mix
            .samplers
            .iter()
            .all(|sampler| Arc::ptr_eq(&sampler.table().connection, mix.connection()))
        {
            bail!(InvalidInput, "the samplers of a mix must come from one connection");
        }
        Ok(mix)
    }

    pub(super) fn connection(&self) -> &Arc<SharedConnection> {
        &self.samplers[0].table().connection
    }

    pub(super) fn uses_up_steps(&self) -> bool {
        self.samplers.iter().any(|sampler| sampler.table().info.uses_up_steps)
    }

    /// Whether it makes no difference in which order its batches arrive.
    pub(super) fn has_independent_batches(&self) -> bool {
        let [Sampler(only)] = &self.samplers[..] else { return false };
        matches!(only.options.strategy, Strategy::Uniform | Strategy::Prioritized)
            && !only.table.info.is_metered
    }

    fn ask<T: DeserializeOwned>(&self, call: impl Fn() -> Call) -> Result<Received<T>> {
        let payload = Payload::for_reply_in(&self.samplers[0].0.recycler);
        let attempt = || self.connection().attempt_after_writes(&call(), &payload);
        self.connection().persist(|| match attempt() {
            Err(Failure::UnknownSampler) => {
                self.samplers.iter().try_for_each(Sampler::introduce).and_then(|()| attempt())
            }
            other => other,
        })
    }

    /// Returns the batch with its epoch.
    pub(super) fn draw(
        &self,
        batch_size: usize,
        timeout: Option<Duration>,
    ) -> Result<(Batch, u64)> {
        let (start, connection) = (Instant::now(), self.connection());
        connection.check_usable()?;
        loop {
            let number = self.uses_up_steps().then(|| connection.next_draw.fetch_add(1, SeqCst));
            let settled = number.map(|_| std::mem::take(&mut *connection.settled_draws.lock()));
            let request = || Draw {
                samplers: self.samplers.iter().map(|sampler| sampler.0.number).collect(),
                shares: self.shares.clone(),
                batch_size,
                timeout: timeout.map(|all| all.saturating_sub(start.elapsed()).as_secs_f64()),
                is_local: connection.is_local.load(SeqCst),
                returned: std::mem::take(&mut *connection.returns.lock()),
                number,
                settled: settled.clone().unwrap_or_default(),
            };
            let answer = self.ask::<Vec<LentField>>(|| Call::Draw(request()));
            connection.settled_draws.lock().extend(number);
            let (reply, mut arrays) = answer?;
            connection.ledger.lock().catch_up(reply.epoch);
            for Sampler(sampler) in &self.samplers {
                sampler.batches.fetch_add(1, SeqCst);
                let is_saved = sampler.options.name.is_some() || sampler.table.info.is_metered;
                connection.has_changes.fetch_or(is_saved, SeqCst);
            }
            let map = |lent: &LentField| mapped::borrow(&lent.block, connection);
            let maps = match reply.result.iter().map(map).collect::<Result<Vec<_>>>() {
                // The server has crashed, or this process has been stopped for a long time.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                maps => maps?,
            };
            for (LentField { position, field, .. }, map) in reply.result.into_iter().zip(maps) {
                arrays.insert(position, field, Box::new(map))?;
            }
            let batch = results::into_batch(arrays)?;
            self.samplers[0].0.recycler.limit_to(batch.bytes());
            return Ok((batch, reply.epoch));
        }
    }

    pub(super) fn hand_over(&self, (mut batch, epoch): (Batch, u64)) -> Result<Batch> {
        for ids in batch.step_ids.iter().chain([&batch.ids]) {
            self.connection().ledger.lock().hand_over(epoch, ids.iter().copied());
        }
        for (Sampler(sampler), source) in self.samplers.iter().zip(0..) {
            sampler.options.set_rewards(&mut batch, source).at(|| sampler.table.place())?;
        }
        Ok(batch)
    }

    /// Draws `count` samples.
    pub fn sample(&self, count: usize) -> Result<Batch> {
        self.hand_over(self.draw(count, None)?)
    }

    /// As [`Self::sample`], but waits up to `timeout` for every sampler to have steps to draw.
    pub fn sample_within(&self, count: usize, timeout: Duration) -> Result<Batch> {
        self.hand_over(self.draw(count, Some(timeout))?)
    }

    /// An endless iterator of batches of `count`. See [`Batches`].
    pub fn batches(&self, count: usize, prefetch: Prefetch) -> Batches {
        Batches::new(self.clone(), count, prefetch.stale_depth())
    }

    /// Sends each priority to its id's table, and returns how many of the ids were live.
    pub fn update_priorities(&self, ids: &[u64], priorities: &[f32]) -> Result<usize> {
        let mut tables: Vec<&Table> = self.samplers.iter().map(Sampler::table).collect();
        tables.sort_by_key(|table| table.id_space());
        tables.dedup_by_key(|table| table.id_space());
        let routed = route(&Vec::from_iter(tables.iter().map(|t| t.id_space())), ids, priorities)?;
        routed
            .map(|(table, ids, priorities)| tables[table].update_priorities(&ids, &priorities))
            .sum()
    }
}
