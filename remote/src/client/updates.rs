//! The updates that a client has made since its last commit, which has to say if any is not there.
//!
//! They cannot be sent again as writes are, since after a crash their ids may mean other steps.

use engine::model::{Error, Result, error};

use crate::protocol::Hello;

#[derive(Default)]
pub(super) struct Updates {
    launch: u64,
    /// The number of the last one that this launch of the server began with.
    survived: u64,
    /// The number of the last one that it has made and may not have committed; else 0.
    pub pending: u64,
    is_any_lost: bool,
    refusal: Option<Error>,
}

impl Updates {
    pub fn meet(&mut self, server: &Hello) {
        if server.launch != self.launch {
            self.is_any_lost |= self.pending > server.updated;
            (self.launch, self.survived, self.pending) = (server.launch, server.updated, 0);
        }
    }

    pub fn note_made(&mut self, launch: u64, number: u64) {
        match launch == self.launch {
            true => self.pending = self.pending.max(number),
            // Another thread has met the next server first.
            false => self.is_any_lost |= number > self.survived,
        }
    }

    pub fn note_refused(&mut self, refusal: &Error) {
        self.refusal.get_or_insert_with(|| refusal.clone());
    }

    /// `pending` is as it was before the commit.
    pub fn note_commit(&mut self, pending: u64) {
        if self.pending == pending {
            self.pending = 0;
        }
    }

    pub fn report_loss(&mut self, address: &str) -> Result<()> {
        if !std::mem::take(&mut self.is_any_lost) {
            return Ok(());
        }
        // One report is enough for one crash.
        self.refusal = None;
        Err(error!(
            Disconnected,
            "{address}: all else is committed, but the server crashed and lost this client's last \
             updates before that; sample those steps anew to update them, or go on without"
        ))
    }

    pub fn report_refusal(&mut self) -> Result<()> {
        let explain = |error: Error| error.at("all else is committed, but an update has failed");
        self.refusal.take().map_or(Ok(()), |error| Err(explain(error)))
    }
}
