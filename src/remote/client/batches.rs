//! Drawing ahead. One thread asks the server, while another pages in the batch before.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel, sync_channel};
use std::thread::{self, JoinHandle};

use super::sampler::Mix;
use crate::error::{Result, error};
use crate::interrupt::{self, with_interrupts};
use crate::read::Batch;

/// What Linux maps at one fault.
const PAGED_IN_AT_ONCE: usize = 64 << 10;

/// An endless iterator of batches. An error does not end it.
///
/// Only [`Prefetch::stale`](crate::Prefetch::stale) draws ahead, and those batches count as sampled
/// even if they are never taken. Exact ones are drawn on request, since the server alone knows
/// whether they still hold.
pub struct Batches {
    mix: Mix,
    count: usize,
    depth: usize,
    worker: Option<Worker>,
}

struct Worker {
    queue: Receiver<Result<(Batch, u64)>>,
    /// One for each batch that has been asked for and not taken.
    tickets: Receiver<()>,
    is_stopped: Arc<AtomicBool>,
    threads: [JoinHandle<()>; 2],
}

impl Worker {
    /// It stops at an error, so that none goes stale in the queue.
    fn start(mix: Mix, count: usize, depth: usize) -> Result<Self> {
        let ((ticket, tickets), is_stopped) = (sync_channel(depth), Arc::<AtomicBool>::default());
        let ((to_page_in, arrived), (to_take, queue)) = (channel(), channel());
        let watched = is_stopped.clone();
        let check =
            move || if watched.load(SeqCst) { Err("it was dropped".into()) } else { Ok(()) };
        let draw_ahead = move || {
            while ticket.send(()).is_ok() {
                let drawn = mix.draw(count, None);
                let is_last = drawn.is_err();
                if to_page_in.send(drawn).is_err() || is_last {
                    return;
                }
            }
        };
        let pass_on = move || _ = arrived.iter().map(page_in).all(|d| to_take.send(d).is_ok());
        let pager = thread::Builder::new().name("replaydb-page-in".into()).spawn(pass_on)?;
        let drawer = thread::Builder::new().name("replaydb-prefetch".into());
        let drawer = drawer.spawn(|| with_interrupts(check, draw_ahead))?;
        Ok(Self { queue, tickets, is_stopped, threads: [drawer, pager] })
    }

    /// It waits, since a draw that was left behind would take the next step of a queue.
    fn stop(self) {
        self.is_stopped.store(true, SeqCst);
        drop(self.tickets);
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

/// Spares the trainer's thread the page faults of shared memory.
fn page_in(drawn: Result<(Batch, u64)>) -> Result<(Batch, u64)> {
    drawn.inspect(|(batch, _)| {
        for (_, array) in batch.iter() {
            array.as_bytes().iter().step_by(PAGED_IN_AT_ONCE).for_each(|&byte| _ = black_box(byte));
        }
    })
}

impl Batches {
    pub(super) fn new(mix: Mix, count: usize, depth: usize) -> Self {
        Self { mix, count, depth, worker: None }
    }

    fn next_batch(&mut self) -> Result<Batch> {
        self.mix.session().check_usable()?;
        if self.depth == 0 {
            return self.mix.sample(self.count);
        }
        loop {
            let worker = match &self.worker {
                Some(worker) => worker,
                None => {
                    self.worker.insert(Worker::start(self.mix.clone(), self.count, self.depth)?)
                }
            };
            let taken = worker.queue.recv_timeout(interrupt::TURN);
            let failure = match taken.inspect(|_| _ = worker.tickets.try_recv()) {
                // Its ids could no longer be updated.
                Ok(Ok((_, epoch))) if self.mix.session().ledger.lock().epoch() > epoch => continue,
                Ok(Ok(drawn)) => return self.mix.hand_over(drawn),
                Ok(Err(failure)) => failure,
                Err(RecvTimeoutError::Disconnected) => error!(Closed, "prefetching has stopped"),
                Err(RecvTimeoutError::Timeout) => {
                    interrupt::check()?;
                    continue;
                }
            };
            self.worker.take().into_iter().for_each(Worker::stop);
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
        if self.mix.session().is_inherited() {
            // The threads stayed in the parent.
            std::mem::forget(self.worker.take());
        }
        self.worker.take().into_iter().for_each(Worker::stop);
    }
}
