//! The thread that commits at intervals and writes sealed chunks in between.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::engine::Engine;
use crate::model::error::Result;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Requests {
    spill: AtomicBool,
    stop: AtomicBool,
}

pub(super) struct Background {
    requests: Arc<Requests>,
    thread: Thread,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Background {
    pub fn start(engine: Arc<Engine>, interval: Option<Duration>) -> Result<Self> {
        let requests = Arc::<Requests>::default();
        let shared = requests.clone();
        let run = move || serve(&engine, &shared, interval);
        let handle = thread::Builder::new().name("replaydb-commit".into()).spawn(run)?;
        Ok(Self { requests, thread: handle.thread().clone(), handle: Some(handle).into() })
    }

    pub fn request_spill(&self) {
        if !self.requests.spill.load(SeqCst) {
            self.requests.spill.store(true, SeqCst);
            self.thread.unpark();
        }
    }

    pub fn stop(&self) {
        self.requests.stop.store(true, SeqCst);
        self.thread.unpark();
        if let Some(handle) = self.handle.lock().take() {
            let _ = handle.join();
        }
    }
}

/// The engine keeps a failure, and the next write meets it.
fn serve(engine: &Engine, requests: &Requests, interval: Option<Duration>) {
    let interval = interval.map_or(Duration::MAX, |interval| interval.max(SHORTEST_INTERVAL));
    let mut last_commit = Instant::now();
    while !requests.stop.load(SeqCst) {
        let until_commit = interval.saturating_sub(last_commit.elapsed());
        if until_commit.is_zero() {
            last_commit = Instant::now();
            if engine.commit().is_err() {
                // Attempts that follow each other at once would keep every other call waiting.
                last_commit = Instant::now();
            }
        } else if requests.spill.load(SeqCst) {
            let _ = engine.spill();
            requests.spill.store(false, SeqCst);
        } else {
            thread::park_timeout(until_commit);
        }
    }
}
