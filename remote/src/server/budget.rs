//! A bound on the memory of replies that their clients have not taken yet.

use std::sync::Arc;
use std::time::Instant;

use engine::model::{Result, bail, interrupt};
use parking_lot::{Condvar, Mutex};

/// A smaller reply is bounded by the number of calls that can be under way.
const UNCOUNTED_BYTES: usize = 1 << 20;

pub(super) struct Budget {
    limit: usize,
    taken: Mutex<usize>,
    freed: Condvar,
}

/// Gives its bytes back when it is dropped.
pub(super) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit: limit.max(UNCOUNTED_BYTES),
            taken: Mutex::default(),
            freed: Condvar::new(),
        })
    }

    pub fn taken(&self) -> usize {
        *self.taken.lock()
    }

    /// Waits until there is room for a reply that is expected to have `bytes`.
    pub fn take(self: &Arc<Self>, bytes: usize, deadline: Option<Instant>) -> Result<Reservation> {
        if bytes > self.limit {
            let limit = self.limit;
            bail!(
                InvalidInput,
                "the reply would have {bytes} bytes; this server's limit is {limit}"
            );
        }
        let bytes = if bytes > UNCOUNTED_BYTES { bytes } else { 0 };
        loop {
            let mut taken = self.taken.lock();
            // Strings can take it past the limit, since their size is known only afterwards.
            if *taken + bytes <= self.limit {
                *taken += bytes;
                return Ok(Reservation { budget: self.clone(), bytes });
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                bail!(
                    TimedOut,
                    "other replies take all the {} bytes that the server allows",
                    self.limit
                );
            }
            self.freed.wait_for(&mut taken, interrupt::TURN);
            drop(taken);
            interrupt::check()?;
        }
    }
}

impl Reservation {
    pub fn correct(&mut self, bytes: usize) {
        let bytes = if bytes > UNCOUNTED_BYTES { bytes } else { 0 };
        if bytes != self.bytes {
            let mut taken = self.budget.taken.lock();
            *taken = *taken + bytes - std::mem::replace(&mut self.bytes, bytes);
            self.budget.freed.notify_all();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.correct(0);
    }
}
