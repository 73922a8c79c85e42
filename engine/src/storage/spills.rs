//! Sealed chunks on their way to the file between commits.
//!
//! Tables put them here under their own locks, so the thread that writes them needs none, and can
//! work while a large write goes on.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::Thread;

use parking_lot::Mutex;

use super::column::Outbox;

#[derive(Default)]
pub(crate) struct Spills {
    waiting: Mutex<Outbox<'static>>,
    is_requested: AtomicBool,
    /// The thread that answers requests.
    pub writer: OnceLock<Thread>,
}

impl Spills {
    pub fn add(&self, hand_over: impl FnOnce(&mut Outbox<'static>)) {
        hand_over(&mut self.waiting.lock());
    }

    /// The caller holds the catalog, and must write these before any later chunk.
    pub fn take(&self) -> Outbox<'static> {
        std::mem::take(&mut self.waiting.lock())
    }

    pub fn are_waiting(&self) -> bool {
        !self.waiting.lock().is_empty()
    }

    pub fn request(&self) {
        if !self.is_requested() {
            self.is_requested.store(true, SeqCst);
            self.writer.get().into_iter().for_each(Thread::unpark);
        }
    }

    pub fn is_requested(&self) -> bool {
        self.is_requested.load(SeqCst)
    }

    pub fn end_request(&self) {
        self.is_requested.store(false, SeqCst);
    }
}
