//! Sending the outbox's writes, and committing them.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use engine::model::error::{Error, ErrorKind, Result, bail};
use engine::model::interrupt;
use parking_lot::MutexGuard;

use super::link::Payload;
use super::outbox::{Outbox, Parcel, Stack, Write};
use super::session::Session;
use crate::protocol::{Call, Failure, Written};

const BATCH_BYTES: usize = 1 << 20;
/// With more that the server has not committed, the client asks it to.
const MOST_KEPT_BYTES: usize = 64 << 20;
const NOT_MADE: &str = "this call was not made, since";

enum Outcome {
    Batched,
    /// What the server did, and in which epoch.
    Made([u64; 2], u64),
    HeldBack {
        steps: u64,
    },
}

impl Session {
    pub fn lock_outbox(&self) -> Result<MutexGuard<'_, Outbox>> {
        loop {
            match self.outbox.try_lock_for(interrupt::TURN) {
                Some(outbox) => return Ok(outbox),
                None if interrupt::is_in_check() => {
                    bail!(
                        InvalidInput,
                        "{}: a signal handler cannot wait for the call that it has interrupted",
                        self.address
                    )
                }
                None => interrupt::check()?,
            }
        }
    }

    /// Returns what the server did and in which epoch, or `None` if it has been batched.
    ///
    /// It waits only briefly for a rate limiter while it holds the outbox, which others need.
    pub fn write(&self, write: &Write<'_>) -> Result<Option<([u64; 2], u64)>> {
        let deadline = write.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        loop {
            let patience = left().map_or(interrupt::TURN, |left| left.min(interrupt::TURN));
            let steps = match self.offer(write, patience)? {
                Outcome::Batched => return Ok(None),
                Outcome::Made(result, epoch) => return Ok(Some((result, epoch))),
                Outcome::HeldBack { steps } => steps,
            };
            self.persist(|| {
                let (table, timeout) = (write.table.into(), left().map(|left| left.as_secs_f64()));
                let call = Call::AwaitRoom { table, steps, timeout };
                self.attempt_after_writes::<()>(&call, &Payload::default())
            })?;
        }
    }

    fn offer(&self, write: &Write<'_>, patience: Duration) -> Result<Outcome> {
        self.check_size(write.bytes())?;
        let mut outbox = self.lock_outbox()?;
        if outbox.bytes > MOST_KEPT_BYTES {
            self.commit_held(&mut outbox, &Call::Commit, &Payload::default())?;
        }
        self.has_changes.store(true, SeqCst);
        // The first write of an outline is sent at once, so that a wrong field is refused in its call.
        let known = outbox.stacks.iter().rposition(|stack| stack.fits(write));
        let room = BATCH_BYTES.min(self.server.lock().max_request_bytes / 4);
        let is_batched =
            write.may_be_batched && self.options.write_batch > 1 && write.weight() < room;
        let is_last = known.is_some_and(|position| position + 1 == outbox.stacks.len());
        let is_full =
            |stack: &Stack| stack.rows >= self.options.write_batch || stack.weight >= room;
        if !(is_batched && is_last) || outbox.stacks.last().is_some_and(is_full) {
            self.persist(|| self.send_writes(&mut outbox))?;
        }
        outbox.report_refusal(NOT_MADE)?;
        let stack =
            known.map_or_else(|| Stack::new(write), |position| outbox.stacks.remove(position));
        outbox.stacks.push_mut(stack).push(write);
        if is_batched && known.is_some() {
            self.has_batched.store(true, SeqCst);
            return Ok(Outcome::Batched);
        }
        let sent = self.send_own(&mut outbox, patience);
        if sent.is_err() && known.is_none() {
            outbox.stacks.pop();
        } else if outbox.stacks.len() > Outbox::MOST_STACKS {
            outbox.stacks.remove(0);
        }
        sent
    }

    /// Sends the write that has just been stacked, and takes it back unless it is made.
    fn send_own(&self, outbox: &mut Outbox, patience: Duration) -> Result<Outcome> {
        outbox.seal()?;
        let (own, bytes) = outbox.parcels.back().map_or((0, 0), |p| (p.last, p.payload.bytes()));
        let send = || self.send_parcels(outbox, Some((own, patience))).map(|sent| sent.1);
        let sent = self.check_size(bytes).and_then(|()| self.persist(send));
        if !matches!(sent, Ok(Outcome::Made(..))) {
            outbox.take_back_last();
        }
        sent
    }

    /// Sends all that the server lacks, and returns its run.
    pub fn send_writes(&self, outbox: &mut Outbox) -> Result<u64, Failure> {
        outbox.seal()?;
        let (run, _) = self.send_parcels(outbox, None)?;
        self.has_batched.store(false, SeqCst);
        self.supplied_run.store(run, SeqCst);
        Ok(run)
    }

    /// Also returns the outcome of the caller's `own` write, whose refusal is an error. It alone
    /// meets a rate limiter: the others have been admitted, or their tables admit everything.
    fn send_parcels(
        &self,
        outbox: &mut Outbox,
        own: Option<(u64, Duration)>,
    ) -> Result<(u64, Outcome), Failure> {
        let (server, mut outcome) = (*self.server.lock(), Outcome::Batched);
        let patience = |last: u64| own.filter(|own| own.0 == last).map(|own| own.1.as_secs_f64());
        if std::mem::replace(&mut outbox.run, server.run) != server.run {
            // One's own is sent even if it has been made, for its result.
            let is_made = |p: &Parcel| p.last <= server.applied && patience(p.last).is_none();
            outbox.sent = outbox.parcels.partition_point(is_made);
        }
        while let Some(Parcel { table, kind, sequence, last, payload }) =
            outbox.parcels.get(outbox.sent)
        {
            let timeout = patience(*last);
            let call =
                Call::Write { table: table.clone(), kind: *kind, sequence: *sequence, timeout };
            let (written, epoch) = match self.attempt::<Written>(&call, payload, server.run) {
                Ok((reply, _)) => (reply.result, reply.epoch),
                // An older copy of the file is being served.
                Err(Failure::Refused(error)) if error.kind() == ErrorKind::NotFound => {
                    let refusal = Some((error.kind(), error.to_string()));
                    (Written { refusal, ..Written::default() }, 0)
                }
                Err(failure) => return Err(failure),
            };
            match written.refusal.map(|(kind, message)| Error::new(kind, message)) {
                Some(refusal) if timeout.is_some() => return Err(refusal.into()),
                refusal => outbox.refusal = outbox.refusal.take().or(refusal),
            }
            if let Some(steps) = written.held_back {
                return Ok((server.run, Outcome::HeldBack { steps }));
            }
            outcome = Outcome::Made(written.result, epoch);
            outbox.sent += 1;
            outbox.release(written.durable);
        }
        Ok((server.run, outcome))
    }

    /// Returns the run of a server that has all the writes whose calls have returned. It does not
    /// wait for another thread's write or commit unless it must.
    pub fn send_writes_for_reading(&self) -> Result<u64, Failure> {
        let run = self.server.lock().run;
        if !self.has_batched.load(SeqCst) && self.supplied_run.load(SeqCst) == run {
            return Ok(run);
        }
        self.send_writes(&mut *self.lock_outbox()?)
    }

    /// Makes a `call` that commits, on the same run of the server as has all the writes.
    pub fn commit_with(&self, call: &Call, payload: &Payload) -> Result<()> {
        self.check_size(payload.bytes())?;
        let mut outbox = self.lock_outbox()?;
        if !matches!(call, Call::Commit) {
            self.persist(|| self.send_writes(&mut outbox))?;
            outbox.report_refusal(NOT_MADE)?;
        }
        self.commit_held(&mut outbox, call, payload)?;
        outbox.report_refusal("all else is committed, but")?;
        self.updates.lock().report_loss(&self.address)
    }

    fn commit_held(&self, outbox: &mut Outbox, call: &Call, payload: &Payload) -> Result<()> {
        let had_changes = self.has_changes.swap(false, SeqCst);
        let pending = self.updates.lock().pending;
        self.persist(|| self.attempt::<()>(call, payload, self.send_writes(outbox)?))
            .inspect_err(|_| _ = self.has_changes.fetch_or(had_changes, SeqCst))?;
        outbox.release(u64::MAX);
        self.updates.lock().note_commit(pending);
        Ok(())
    }
}
