//! What a database has done since it was opened.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::database::Database;
use crate::error::Result;
use crate::table::{Side, Table};

const RATE_WINDOW: Duration = Duration::from_secs(5);
const TIME_BETWEEN_READINGS: Duration = Duration::from_millis(500);

/// The result of [`Database::metrics`]. Counts are since the database was opened.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct Metrics {
    /// The memory that decoded steps take.
    pub cache_bytes: u64,
    /// Values, each one field of one step, that were read from the cache.
    pub cache_hits: u64,
    /// Values that had to be read from the file.
    pub cache_misses: u64,
    /// By name.
    pub tables: BTreeMap<String, TableMetrics>,
    /// `None` unless a client asked.
    pub server: Option<ServerMetrics>,
}

/// One table of [`Metrics`].
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct TableMetrics {
    /// Its live steps.
    pub steps: u64,
    /// Steps written or imported.
    pub inserted: u64,
    /// Samples handed over.
    pub sampled: u64,
    /// Priorities of live steps that were set.
    pub priorities_updated: u64,
    /// Since the last reading that is over five seconds old. A server takes them all the time.
    pub inserted_per_second: f64,
    /// Over the same time.
    pub sampled_per_second: f64,
    /// How writes have waited for the rate limiter.
    pub insert_waits: Waits,
    /// How batches have.
    pub sample_waits: Waits,
}

/// The waits on one side of a rate limiter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct Waits {
    /// Calls that have had to wait.
    pub calls: u64,
    /// Their time together.
    pub seconds: f64,
    /// Calls that are waiting now.
    pub waiting: u64,
}

/// A server's part of [`Metrics`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct ServerMetrics {
    /// Since it started.
    pub uptime_seconds: f64,
    /// Those that are connected.
    pub clients: u64,
    /// The memory of large replies that are on their way.
    pub reply_bytes: u64,
    /// The memory that is shared with clients on the server's machine.
    pub shared_bytes: u64,
}

/// A table's counts of steps inserted and sampled at earlier times, oldest first.
pub(crate) struct Readings(VecDeque<(Instant, [u64; 2])>);

impl Default for Readings {
    fn default() -> Self {
        Self([(Instant::now(), [0; 2])].into())
    }
}

impl Readings {
    fn rates(&mut self, counts: [u64; 2]) -> [f64; 2] {
        if self.0.back().is_none_or(|last| last.0.elapsed() >= TIME_BETWEEN_READINGS) {
            self.0.push_back((Instant::now(), counts));
        }
        while self.0.get(1).is_some_and(|second| second.0.elapsed() >= RATE_WINDOW) {
            self.0.pop_front();
        }
        let (then, earlier) = self.0[0];
        let seconds = then.elapsed().as_secs_f64().max(1e-9);
        [0, 1].map(|kind| counts[kind].saturating_sub(earlier[kind]) as f64 / seconds)
    }
}

impl Database {
    /// Counts and rates of writes and samples, cache hits, and waits for rate limiters.
    pub fn metrics(&self) -> Result<Metrics> {
        let tables = self.tables()?.iter().map(|t| (t.name().into(), t.metrics())).collect();
        let cache = &self.session.storage.cache;
        let ((cache_hits, cache_misses), bytes) = (cache.hits_and_misses(), cache.used_bytes());
        Ok(Metrics { cache_bytes: bytes as u64, cache_hits, cache_misses, tables, server: None })
    }
}

impl Table {
    fn metrics(&self) -> TableMetrics {
        let state = self.core.state.read();
        let waits = |side| {
            let (calls, time, waiting) = state.gate.waits(side);
            Waits { calls, seconds: time.as_secs_f64(), waiting }
        };
        let (inserted, sampled) = (state.tally.inserted, self.core.sampled.load(Relaxed));
        let rates = self.core.readings.lock().rates([inserted, sampled]);
        TableMetrics {
            steps: state.episodes().live_steps,
            inserted,
            sampled,
            priorities_updated: state.tally.priorities_updated,
            inserted_per_second: rates[0],
            sampled_per_second: rates[1],
            insert_waits: waits(Side::Writers),
            sample_waits: waits(Side::Samplers),
        }
    }
}
