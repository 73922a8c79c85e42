//! How often a reader looks for another process's commits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Looking at the file costs about as much as a batch, so samplers do it only this often.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Freshness {
    /// As of the writer's last commit.
    Latest,
    /// At most [`POLL_INTERVAL`] behind it.
    Recent,
}

/// When to look at a file again.
pub(crate) struct Poll {
    opened: Instant,
    /// In microseconds since `opened`.
    next: AtomicU64,
}

impl Default for Poll {
    fn default() -> Self {
        Self { opened: Instant::now(), next: 0.into() }
    }
}

impl Poll {
    #[inline]
    pub fn is_due(&self, freshness: Freshness) -> bool {
        freshness == Freshness::Latest || self.micros_in(Duration::ZERO) >= self.next.load(Relaxed)
    }

    pub fn hasten(&self) {
        self.next.store(0, Relaxed);
    }

    pub fn postpone(&self) {
        self.next.store(self.micros_in(POLL_INTERVAL), Relaxed);
    }

    fn micros_in(&self, delay: Duration) -> u64 {
        (self.opened.elapsed() + delay).as_micros() as u64
    }
}
