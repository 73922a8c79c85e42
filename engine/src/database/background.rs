//! The thread that commits at intervals and writes sealed chunks in between.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::engine::Engine;
use crate::model::Result;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

/// A follower's is never started.
#[derive(Default)]
pub(super) struct Background {
    stop: AtomicBool,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Background {
    pub fn start(engine: &Arc<Engine>, interval: Option<Duration>) -> Result<()> {
        let shared = engine.clone();
        let builder = thread::Builder::new().name("replaydb-commit".into());
        let handle = builder.spawn(move || serve(&shared, interval))?;
        engine.storage.spills.writer.get_or_init(|| handle.thread().clone());
        *engine.background.handle.lock() = Some(handle);
        Ok(())
    }

    pub fn stop(&self) {
        self.stop.store(true, SeqCst);
        if let Some(handle) = self.handle.lock().take() {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

/// The engine keeps a failure, and the next write meets it.
fn serve(engine: &Engine, interval: Option<Duration>) {
    let interval = interval.map_or(Duration::MAX, |interval| interval.max(SHORTEST_INTERVAL));
    let (spills, mut last_commit) = (&engine.storage.spills, Instant::now());
    while !engine.background.stop.load(SeqCst) {
        let until_commit = interval.saturating_sub(last_commit.elapsed());
        if until_commit.is_zero() {
            last_commit = Instant::now();
            if engine.commit().is_err() {
                // Attempts that follow each other at once would keep every other call waiting.
                last_commit = Instant::now();
            }
        } else if spills.is_requested() {
            let written = if spills.are_waiting() { engine.write_spills() } else { engine.spill() };
            if written.is_err() || !spills.are_waiting() {
                spills.end_request();
            }
        } else {
            thread::park_timeout(until_commit);
        }
    }
}
