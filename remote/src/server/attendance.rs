//! Which clients are there, and what is kept for them in memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::Sampler;
use engine::model::{Result, bail};
use parking_lot::Mutex;

use super::job::KeptAnswer;
use crate::protocol::{Failure, PING_INTERVAL, PING_TIMEOUT};

const MOST_SAMPLERS_PER_CLIENT: usize = 1024;
/// More than it has threads that draw at once.
const MOST_KEPT_DRAWS: usize = 256;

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
    lines: usize,
    /// How many of them are watches, once it has had one. A line can outlast its client, if it is
    /// busy with a call.
    watches: Option<usize>,
    /// When it last pinged or began a line, or when its last line ended.
    last_seen: Instant,
    samplers: HashMap<u64, Sampler>,
    /// Batches that have used up steps, until the client is known to have them.
    draws: BTreeMap<u64, KeptDraw>,
}

impl Presence {
    fn is_connected(&self) -> bool {
        self.lines > 0 && self.watches != Some(0)
    }
}

impl Attendance {
    pub fn new(grace: Duration) -> Self {
        let (present, durable) = Default::default();
        Self { grace, started: Instant::now(), present, durable }
    }

    pub fn begin_line(&self, client: u128, is_watch: bool) {
        let ((samplers, draws), last_seen) = (Default::default(), Instant::now());
        let absent = Presence { lines: 0, watches: None, last_seen, samplers, draws };
        let mut present = self.present.lock();
        let presence = present.entry(client).or_insert(absent);
        (presence.lines, presence.last_seen) = (presence.lines + 1, last_seen);
        if is_watch {
            *presence.watches.get_or_insert(0) += 1;
        }
    }

    pub fn end_line(&self, client: u128, is_watch: bool) {
        let mut present = self.present.lock();
        let Some(presence) = present.get_mut(&client) else { return };
        presence.lines -= 1;
        presence.watches = presence.watches.map(|watches| watches - usize::from(is_watch));
        if presence.lines == 0 {
            (presence.last_seen, presence.watches) = (Instant::now(), None);
        }
    }

    pub fn hear(&self, client: u128) {
        self.present.lock().entry(client).and_modify(|own| own.last_seen = Instant::now());
    }

    /// Whether it has missed a ping, although its lines seem open.
    pub fn is_silent(&self, client: u128) -> bool {
        let is_heard = |own: &Presence| own.last_seen.elapsed() < PING_INTERVAL + PING_TIMEOUT;
        !self.present.lock().get(&client).is_some_and(is_heard)
    }

    pub fn connected(&self) -> u64 {
        self.present.lock().values().filter(|presence| presence.is_connected()).count() as u64
    }

    pub fn is_connected(&self, client: u128) -> bool {
        self.present.lock().get(&client).is_some_and(Presence::is_connected)
    }

    pub fn drop_the_absent(&self) {
        self.present.lock().retain(|_, p| p.lines > 0 || p.last_seen.elapsed() < self.grace);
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
