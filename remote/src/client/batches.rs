//! Drawing ahead, on threads.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread::{self, JoinHandle};

use engine::model::interrupt::with_interrupts;
use engine::model::{Batch, Result, error, interrupt};

use super::sampler::Mix;

/// What Linux maps at one fault.
const PAGED_IN_AT_ONCE: usize = 64 << 10;

/// An endless iterator of batches. An error does not end it.
///
/// Only [`Prefetch::stale`](engine::Prefetch::stale) draws ahead, and those batches count as sampled
/// even if they are never taken. Exact ones are drawn on request, since the server alone knows
/// whether they still hold.
pub struct Batches {
    mix: Mix,
    count: usize,
    depth: usize,
    worker: Option<Prefetcher>,
}

struct Prefetcher {
    queue: Receiver<Result<(Batch, u64)>>,
    is_stopped: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Prefetcher {
    /// It stops at an error, so that none goes stale in the queue.
    fn start(mix: &Mix, count: usize, depth: usize) -> Result<Self> {
        // With two calls under way, the server gathers one batch while the other travels.
        let lanes = if mix.has_independent_batches() { depth.min(2) } else { 1 };
        let ((sender, queue), is_stopped) =
            (sync_channel(depth - lanes), Arc::<AtomicBool>::default());
        let start_lane = |_| {
            let (mix, sender, watched) = (mix.clone(), sender.clone(), is_stopped.clone());
            let check =
                move || if watched.load(SeqCst) { Err("it was dropped".into()) } else { Ok(()) };
            let draw_ahead = move || loop {
                let drawn = mix.draw(count, None).inspect(|(batch, _)| page_in(batch));
                let is_last = drawn.is_err();
                if sender.send(drawn).is_err() || is_last {
                    return;
                }
            };
            let thread = thread::Builder::new().name("replaydb-prefetch".into());
            thread.spawn(|| with_interrupts(check, draw_ahead))
        };
        let threads = (0..lanes).map(start_lane).collect::<Result<_, _>>()?;
        Ok(Self { queue, is_stopped, threads })
    }

    /// It waits, since a draw that was left behind would take the next step of a queue.
    fn stop(self) {
        self.is_stopped.store(true, SeqCst);
        drop(self.queue);
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

/// Whether a batch's ids could no longer be updated, and nothing is lost with it.
fn is_outdated(mix: &Mix, epoch: u64) -> bool {
    !mix.uses_up_steps() && mix.connection().ledger.lock().epoch() > epoch
}

/// Saves the trainer's thread the page faults of shared memory.
fn page_in(batch: &Batch) {
    for (_, array) in batch.iter() {
        array.as_bytes().iter().step_by(PAGED_IN_AT_ONCE).for_each(|&byte| _ = black_box(byte));
    }
}

impl Batches {
    pub(super) fn new(mix: Mix, count: usize, depth: usize) -> Self {
        Self { mix, count, depth, worker: None }
    }

    fn next_batch(&mut self) -> Result<Batch> {
        self.mix.connection().check_usable()?;
        if self.depth == 0 {
            return self.mix.sample(self.count);
        }
        loop {
            let worker = match &self.worker {
                Some(worker) => worker,
                None => self.worker.insert(Prefetcher::start(&self.mix, self.count, self.depth)?),
            };
            let failure = match worker.queue.recv_timeout(interrupt::TURN) {
                Ok(Ok((_, epoch))) if is_outdated(&self.mix, epoch) => continue,
                Ok(Ok(drawn)) => return self.mix.hand_over(drawn),
                Ok(Err(failure)) => failure,
                Err(RecvTimeoutError::Disconnected) => error!(Closed, "prefetching has stopped"),
                Err(RecvTimeoutError::Timeout) => {
                    interrupt::check()?;
                    continue;
                }
            };
            self.worker.take().into_iter().for_each(Prefetcher::stop);
            return Err(failure);
        }
    }
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        Some(self.next_batch())
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        if self.mix.connection().is_inherited() {
            // The threads stayed in the parent.
            std::mem::forget(self.worker.take());
        }
        self.worker.take().into_iter().for_each(Prefetcher::stop);
    }
}
