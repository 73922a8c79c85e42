//! Where writes and batches wait for each other.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::metrics::Waits;
use crate::model::{Error, Result, bail, interrupt};

/// A table without a rate limiter wakes nobody, and its writer may be another process.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Writers,
    Samplers,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Writers { Self::Samplers } else { Self::Writers }
    }

    pub fn call(self) -> &'static str {
        if self == Self::Writers { "write" } else { "batch" }
    }
}

/// Locked after the table, if both are.
#[derive(Default)]
pub(crate) struct Gate {
    queues: Mutex<[Queue; 2]>,
    signals: [Condvar; 2],
}

#[derive(Default)]
struct Queue {
    /// Rises whenever the other side has moved.
    turn: u64,
    /// The sizes of the calls that are waiting.
    sizes: Vec<u64>,
    waits: u64,
    waited: Duration,
}

impl Gate {
    /// To be read before the table is looked at, or while it is held.
    pub fn turn(&self, side: Side) -> u64 {
        self.queues.lock()[side as usize].turn
    }

    pub fn wake(&self, side: Side) {
        self.queues.lock()[side as usize].turn += 1;
        self.signals[side as usize].notify_all();
    }

    pub fn smallest_waiting(&self, side: Side) -> Option<u64> {
        self.queues.lock()[side as usize].sizes.iter().copied().min()
    }

    pub fn waits(&self, side: Side) -> Waits {
        let queue = &self.queues.lock()[side as usize];
        Waits {
            calls: queue.waits,
            seconds: queue.waited.as_secs_f64(),
            waiting: queue.sizes.len() as u64,
        }
    }
}

/// One call's waiting.
pub(crate) struct Wait<'a> {
    gate: Option<&'a Gate>,
    side: Side,
    timeout: Duration,
    /// When it began to wait, and the size that it has in the queue.
    begun: Option<(Instant, u64)>,
}

impl<'a> Wait<'a> {
    /// Without a gate it polls.
    #[inline]
    pub fn new(gate: Option<&'a Gate>, side: Side, timeout: Duration) -> Self {
        Self { gate, side, timeout, begun: None }
    }

    /// Returns when a call of `size`, which met `obstacle` at `turn`, should try again.
    #[cold]
    pub fn pause(&mut self, size: u64, turn: u64, obstacle: Error) -> Result<()> {
        let waited = self.begun.map_or(Duration::ZERO, |(start, _)| start.elapsed());
        let Some(left) = self.timeout.checked_sub(waited).filter(|left| !left.is_zero()) else {
            bail!(TimedOut, "timed out: {obstacle}");
        };
        let (side, start) = (self.side as usize, Instant::now());
        let is_first = self.begun.is_none();
        self.begun.get_or_insert((start, size));
        let Some(gate) = self.gate else {
            std::thread::sleep(left.min(POLL_INTERVAL));
            return interrupt::check();
        };
        let mut queues = gate.queues.lock();
        if is_first {
            queues[side].sizes.push(size);
            queues[side].waits += 1;
        }
        if queues[side].turn == turn {
            gate.signals[side].wait_for(&mut queues, left.min(interrupt::TURN));
        }
        queues[side].waited += start.elapsed();
        drop(queues);
        interrupt::check()
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(gate), Some((_, size))) = (self.gate, self.begun) {
            let sizes = &mut gate.queues.lock()[self.side as usize].sizes;
            if let Some(position) = sizes.iter().position(|&waiting| waiting == size) {
                sizes.swap_remove(position);
            }
        }
    }
}
