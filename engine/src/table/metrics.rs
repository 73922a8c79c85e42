//! What a table has done since its database was opened.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const RATE_PERIOD: Duration = Duration::from_secs(5);

const TIME_BETWEEN_READINGS: Duration = Duration::from_millis(500);

/// One table of [`Metrics`](crate::Metrics).
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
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
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Waits {
    /// Calls that have had to wait.
    pub calls: u64,
    /// Their time together.
    pub seconds: f64,
    /// Calls that are waiting now.
    pub waiting: u64,
}

/// A table's counts of steps inserted and sampled at earlier times, oldest first.
pub(super) struct Readings(VecDeque<(Instant, [u64; 2])>);

impl Default for Readings {
    fn default() -> Self {
        Self([(Instant::now(), [0; 2])].into())
    }
}

impl Readings {
    pub fn rates(&mut self, counts: [u64; 2]) -> [f64; 2] {
        if self.0.back().is_none_or(|last| last.0.elapsed() >= TIME_BETWEEN_READINGS) {
            self.0.push_back((Instant::now(), counts));
        }
        while self.0.get(1).is_some_and(|second| second.0.elapsed() >= RATE_PERIOD) {
            self.0.pop_front();
        }
        let (then, earlier) = self.0[0];
        let seconds = then.elapsed().as_secs_f64().max(1e-9);
        [0, 1].map(|kind| counts[kind].saturating_sub(earlier[kind]) as f64 / seconds)
    }
}
