//! Which clients are there, and what is kept for them in memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::Sampler;
use engine::model::{Result, bail};
use parking_lot::Mutex;

use super::job::KeptAnswer;
use crate::protocol::Failure;

const MOST_SAMPLERS_PER_CLIENT: usize = 1024;
/// As many as it can have calls.
const MOST_KEPT_DRAWS: usize = 64;

/// Held while the batch is drawn.
type KeptDraw = Arc<Mutex<Option<KeptAnswer>>>;

pub(super) struct Attendance {
    grace: Duration,
    started: Instant,
    present: Mutex<HashMap<u128, Presence>>,
    /// Each one's last write that is committed.
    pub durable: Mutex<HashMap<u128, u64>>,
}

struct Presence {
    /// Its open calls, of which one lasts for as long as its connection.
    calls: usize,
    last_seen: Instant,
    samplers: HashMap<u64, Sampler>,
    /// Batches that have used up steps, until the client is known to have them.
    draws: BTreeMap<u64, KeptDraw>,
}

impl Attendance {
    pub fn new(grace: Duration) -> Self {
        let (present, durable) = Default::default();
        Self { grace, started: Instant::now(), present, durable }
    }

    pub fn begin_call(&self, client: u128) {
        let (samplers, draws) = Default::default();
        let absent = || Presence { calls: 0, last_seen: Instant::now(), samplers, draws };
        self.present.lock().entry(client).or_insert_with(absent).calls += 1;
    }

    pub fn end_call(&self, client: u128) {
        if let Some(presence) = self.present.lock().get_mut(&client) {
            (presence.calls, presence.last_seen) = (presence.calls - 1, Instant::now());
        }
    }

    pub fn connected(&self) -> u64 {
        self.present.lock().values().filter(|presence| presence.calls > 0).count() as u64
    }

    pub fn is_connected(&self, client: u128) -> bool {
        self.present.lock().get(&client).is_some_and(|presence| presence.calls > 0)
    }

    pub fn drop_the_absent(&self) {
        self.present.lock().retain(|_, p| p.calls > 0 || p.last_seen.elapsed() < self.grace);
    }

    pub fn has_vanished(&self, client: u128) -> bool {
        self.started.elapsed() >= self.grace && !self.present.lock().contains_key(&client)
    }

    pub fn sampler(&self, client: u128, number: u64) -> Result<Sampler, Failure> {
        let present = self.present.lock();
        let sampler = present.get(&client).and_then(|presence| presence.samplers.get(&number));
        sampler.cloned().ok_or(Failure::UnknownSampler)
    }

    pub fn keep_sampler(&self, client: u128, number: u64, sampler: Sampler) -> Result<()> {
        let mut present = self.present.lock();
        let Some(Presence { samplers, .. }) = present.get_mut(&client) else { return Ok(()) };
        if samplers.len() >= MOST_SAMPLERS_PER_CLIENT {
            bail!(InvalidInput, "a client can have at most {MOST_SAMPLERS_PER_CLIENT} samplers");
        }
        samplers.entry(number).or_insert(sampler);
        Ok(())
    }

    pub fn kept_draw(&self, client: u128, number: u64, settled: &[u64]) -> KeptDraw {
        let mut present = self.present.lock();
        let Some(Presence { draws, .. }) = present.get_mut(&client) else { return Arc::default() };
        settled.iter().for_each(|number| drop(draws.remove(number)));
        if draws.len() > MOST_KEPT_DRAWS {
            draws.pop_first();
        }
        draws.entry(number).or_default().clone()
    }

    pub fn drop_samplers(&self, client: u128, numbers: &[u64]) {
        if let Some(presence) = self.present.lock().get_mut(&client) {
            numbers.iter().for_each(|number| drop(presence.samplers.remove(number)));
        }
    }
}
