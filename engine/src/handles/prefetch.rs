//! Drawing ahead of the trainer. It is speculative: a sampler moves only when a batch is handed
//! over, so a checkpoint never counts a batch that the trainer has not seen.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use super::handover::{Drawn, Unchanged};
use super::mix::Mix;
use super::sampler::Sampler;
use crate::model::{Batch, ErrorKind, Result, memory};

const MAX_DEPTH: usize = 1024;

/// How far ahead [`Batches`] are drawn, and whether they may be stale.
#[derive(Clone, Copy, Debug)]
pub struct Prefetch {
    depth: usize,
    unchanged: Unchanged,
}

impl Prefetch {
    /// Up to `depth` batches ahead. One that a write or an update has overtaken is drawn again, so
    /// the batches are exactly those of calling `sample`.
    pub fn exact(depth: usize) -> Self {
        Self { depth: depth.min(MAX_DEPTH), unchanged: Unchanged::Batch }
    }

    /// Up to `depth` batches ahead, handed over even if the table has changed since. This keeps
    /// the speed when every batch is followed by a write, and gives up exact resume.
    pub fn stale(depth: usize) -> Self {
        Self { unchanged: Unchanged::History, ..Self::exact(depth) }
    }

    /// How far ahead batches may be drawn that nobody checks.
    #[doc(hidden)]
    pub fn stale_depth(self) -> usize {
        if self.unchanged == Unchanged::History { self.depth } else { 0 }
    }
}

/// Exact, and two batches ahead.
impl Default for Prefetch {
    fn default() -> Self {
        Self::exact(2)
    }
}

/// An endless iterator of batches. An error does not end it.
pub struct Batches {
    mix: Mix,
    count: usize,
    prefetch: Prefetch,
    worker: Option<(Receiver<Drawn>, JoinHandle<()>)>,
    /// The last batch that was drawn on request, without its arrays.
    last: Option<Drawn>,
}

impl Batches {
    pub(super) fn new(mix: Mix, count: usize, prefetch: Prefetch) -> Self {
        Self { mix, count, prefetch, worker: None, last: None }
    }

    fn take_prefetched(&mut self) -> Result<Option<Batch>> {
        // The worker stops at an error, which drawing on request then meets and reports.
        let drawn = self.worker.as_ref().and_then(|(queue, _)| queue.recv().ok());
        let Some(mut drawn) = drawn else { return Ok(None) };
        match self.mix.hand_over(&mut drawn, self.prefetch.unchanged) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
            accepted => Ok(accepted?.then_some(drawn.batch)),
        }
    }

    fn draw_on_request(&mut self) -> Result<Batch> {
        self.stop_worker();
        let (mut drawn, ()) = self.mix.draw_when_admitted(self.count, None, || Ok(()))?;
        // While the table changes between batches, exact speculation would all be thrown away.
        let is_quiet = self.last.as_ref().is_none_or(|last| drawn.continues(last));
        // A batch that removes steps changes what the next can be.
        let keeps_steps = |sampler: &Sampler| sampler.table().shared.max_times_sampled.is_none();
        let can_speculate = self.prefetch.depth > 0 && self.mix.samplers.iter().all(keeps_steps);
        if can_speculate && (is_quiet || self.prefetch.unchanged == Unchanged::History) {
            self.start_worker(&drawn);
        }
        let batch = std::mem::take(&mut drawn.batch);
        self.last = Some(drawn);
        Ok(batch)
    }

    fn start_worker(&mut self, after: &Drawn) {
        // A queue that filled the memory would leave none for the trainer.
        if memory::check(after.batch.bytes() * (self.prefetch.depth + 1)).is_err() {
            return;
        }
        // The worker holds one more batch while it waits for room.
        let (sender, queue) = sync_channel(self.prefetch.depth - 1);
        let (mix, count) = (self.mix.clone(), self.count);
        let mut cursors = after.cursors_after();
        let draw_ahead = move || {
            while let Ok(drawn) = mix.draw_at(&cursors, count) {
                cursors = drawn.cursors_after();
                if sender.send(drawn).is_err() {
                    return;
                }
                mix.refresh_betas(&mut cursors);
            }
        };
        // Without the thread, batches are drawn on request.
        let worker = thread::Builder::new().name("replaydb-prefetch".into()).spawn(draw_ahead);
        self.worker = worker.ok().map(|worker| (queue, worker));
    }

    fn stop_worker(&mut self) {
        if let Some((queue, worker)) = self.worker.take() {
            drop(queue);
            let _ = worker.join();
        }
    }
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let ahead = self.mix.check_process().and_then(|()| self.take_prefetched());
        ahead.transpose().or_else(|| Some(self.draw_on_request()))
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        if self.mix.check_process().is_err() {
            // The thread stayed in the parent.
            std::mem::forget(self.worker.take());
        }
        self.stop_worker();
    }
}
