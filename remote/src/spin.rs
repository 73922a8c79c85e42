//! Staying awake for a message that is about to come.
//!
//! Waking a core takes longer than a small call does, on a virtual machine five times as long.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const LONGEST_SPIN: Duration = Duration::from_micros(80);
/// So a line whose messages are slow to come wastes under 0.1 µs on each.
const LONGEST_REST: u32 = 1024;

/// The lines of this process that are waiting for a message.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// One line's record of whether spinning pays.
#[derive(Default)]
pub(super) struct Spinner {
    /// How many waits it sleeps through after a spin in vain, and how many of those are left.
    rest: u32,
    left: u32,
}

/// Counts its line as waiting.
pub(super) struct Waiting;

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, Relaxed);
    }
}

impl Spinner {
    /// Begins a wait. It does not spin beside many other lines, whose threads need the cores.
    pub fn begin(&mut self, has_come: impl Fn() -> bool) -> Waiting {
        if WAITING.fetch_add(1, Relaxed) >= cores() / 2 {
            return Waiting;
        }
        if self.left > 0 {
            self.left -= 1;
            return Waiting;
        }
        let start = Instant::now();
        while !has_come() {
            if start.elapsed() >= LONGEST_SPIN {
                self.rest = (2 * self.rest + 1).min(LONGEST_REST);
                self.left = self.rest;
                return Waiting;
            }
        }
        self.rest /= 2;
        Waiting
    }
}

fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}
