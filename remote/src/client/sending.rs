//! Sending the backlog's writes, and committing them.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use engine::model::{Error, ErrorKind, Result, bail, interrupt};
use parking_lot::MutexGuard;

use super::backlog::{Backlog, Bundle, Parcel, WriteRow};
use super::connection::Connection;
use crate::message::Payload;
use crate::protocol::{Call, Failure, Written};

const BATCH_BYTES: usize = 1 << 20;
/// With more that the server has not committed, the client asks it to.
const MOST_KEPT_BYTES: usize = 64 << 20;
const NOT_MADE: &str = "this call was not made, since";

enum Delivery {
    Batched,
    /// What the server did, and in which epoch.
    Made([u64; 2], u64),
    HeldBack {
        steps: u64,
    },
}

impl Connection {
    pub fn lock_backlog(&self) -> Result<MutexGuard<'_, Backlog>> {
        loop {
            match self.backlog.try_lock_for(interrupt::TURN) {
                Some(backlog) => return Ok(backlog),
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
    /// It waits only briefly for a rate limiter while it holds the backlog, which others need.
    pub fn write(&self, write: &WriteRow<'_>) -> Result<Option<([u64; 2], u64)>> {
        let deadline = write.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        loop {
            let patience = left().map_or(interrupt::TURN, |left| left.min(interrupt::TURN));
            let steps = match self.offer(write, patience)? {
                Delivery::Batched => return Ok(None),
                Delivery::Made(result, epoch) => return Ok(Some((result, epoch))),
                Delivery::HeldBack { steps } => steps,
            };
            self.persist(|| {
                let (table, timeout) = (write.table.into(), left().map(|left| left.as_secs_f64()));
                let call = Call::AwaitRoom { table, steps, timeout };
                self.attempt_after_writes::<()>(&call, &Payload::default())
            })?;
        }
    }

    fn offer(&self, write: &WriteRow<'_>, patience: Duration) -> Result<Delivery> {
        self.check_size(write.bytes())?;
        let mut backlog = self.lock_backlog()?;
        if backlog.bytes > MOST_KEPT_BYTES {
            self.commit_held(&mut backlog, &Call::Commit, &Payload::default())?;
        }
        self.has_changes.store(true, SeqCst);
        // The first write of an outline is sent at once, so that a wrong field is refused in its call.
        let known = backlog.bundles.iter().rposition(|bundle| bundle.fits(write));
        let room = BATCH_BYTES.min(self.server.lock().max_request_bytes / 4);
        // A write that a rate limiter holds back must hold back its caller.
        let is_batched = !backlog.limited_tables.contains(write.table)
            && write.may_be_batched
            && self.options.write_batch > 1
            && write.weight() < room;
        let is_last = known.is_some_and(|position| position + 1 == backlog.bundles.len());
        let is_full =
            |bundle: &Bundle| bundle.rows >= self.options.write_batch || bundle.weight >= room;
        if !(is_batched && is_last) || backlog.bundles.last().is_some_and(is_full) {
            self.persist(|| self.send_writes(&mut backlog))?;
        }
        backlog.report_refusal(NOT_MADE)?;
        let bundle =
            known.map_or_else(|| Bundle::new(write), |position| backlog.bundles.remove(position));
        backlog.bundles.push_mut(bundle).push(write);
        if is_batched && known.is_some() {
            self.has_batched.store(true, SeqCst);
            return Ok(Delivery::Batched);
        }
        let sent = self.send_own(&mut backlog, patience);
        if sent.is_err() && known.is_none() {
            backlog.bundles.pop();
        } else if backlog.bundles.len() > Backlog::MOST_BUNDLES {
            backlog.bundles.remove(0);
        }
        sent
    }

    /// Sends the write that has just been bundled, and takes it back unless it is made.
    fn send_own(&self, backlog: &mut Backlog, patience: Duration) -> Result<Delivery> {
        backlog.seal()?;
        let (own, bytes) = backlog.parcels.back().map_or((0, 0), |p| (p.last, p.payload.bytes()));
        let send = || self.send_parcels(backlog, Some((own, patience))).map(|sent| sent.1);
        let sent = self.check_size(bytes).and_then(|()| self.persist(send));
        if !matches!(sent, Ok(Delivery::Made(..))) {
            backlog.take_back_last();
        }
        sent
    }

    /// Sends all that the server lacks, and returns its launch.
    pub fn send_writes(&self, backlog: &mut Backlog) -> Result<u64, Failure> {
        backlog.seal()?;
        let (launch, _) = self.send_parcels(backlog, None)?;
        self.has_batched.store(false, SeqCst);
        self.supplied_launch.store(launch, SeqCst);
        Ok(launch)
    }

    /// Also returns the outcome of the caller's `own` write, whose refusal is an error. It alone
    /// meets a rate limiter: the others have been admitted, or their tables admit everything.
    fn send_parcels(
        &self,
        backlog: &mut Backlog,
        own: Option<(u64, Duration)>,
    ) -> Result<(u64, Delivery), Failure> {
        let (server, mut outcome) = (*self.server.lock(), Delivery::Batched);
        let patience = |last: u64| own.filter(|own| own.0 == last).map(|own| own.1.as_secs_f64());
        if std::mem::replace(&mut backlog.launch, server.launch) != server.launch {
            // One's own is sent even if it has been made, for its result.
            let is_made = |p: &Parcel| p.last <= server.applied && patience(p.last).is_none();
            backlog.sent = backlog.parcels.partition_point(is_made);
        }
        while let Some(Parcel { to, sequence, last, payload }) = backlog.parcels.get(backlog.sent) {
            let timeout = patience(*last);
            let call = Call::Write { to: to.clone(), sequence: *sequence, timeout };
            let (written, epoch) = match self.attempt::<Written>(&call, payload, server.launch) {
                Ok((reply, _)) => (reply.result, reply.epoch),
                // An older copy of the file is being served.
                Err(Failure::Refused(error)) if error.kind() == ErrorKind::NotFound => {
                    let refusal = Some((error.kind(), error.to_string()));
                    (Written { refusal, ..Written::default() }, 0)
                }
                Err(failure) => return Err(failure),
            };
            match written.can_block_writes {
                true => backlog.limited_tables.insert(to.table.clone()),
                false => backlog.limited_tables.remove(&to.table),
            };
            match written.refusal.map(|(kind, message)| Error::new(kind, message)) {
                Some(refusal) if timeout.is_some() => return Err(refusal.into()),
                refusal => backlog.refusal = backlog.refusal.take().or(refusal),
            }
            if let Some(steps) = written.held_back {
                return Ok((server.launch, Delivery::HeldBack { steps }));
            }
            outcome = Delivery::Made(written.result, epoch);
            backlog.sent += 1;
            backlog.release(written.durable);
        }
        Ok((server.launch, outcome))
    }

    /// Returns the launch of a server that has all the writes whose calls have returned. It does not
    /// wait for another thread's write or commit unless it must.
    pub fn send_writes_for_reading(&self) -> Result<u64, Failure> {
        let launch = self.server.lock().launch;
        if !self.has_batched.load(SeqCst) && self.supplied_launch.load(SeqCst) == launch {
            return Ok(launch);
        }
        self.send_writes(&mut *self.lock_backlog()?)
    }

    /// Makes a `call` that commits, on the same launch of the server as has all the writes.
    pub fn commit_with(&self, call: &Call, payload: &Payload) -> Result<()> {
        self.check_size(payload.bytes())?;
        let mut backlog = self.lock_backlog()?;
        if !matches!(call, Call::Commit) {
            self.persist(|| self.send_writes(&mut backlog))?;
            backlog.report_refusal(NOT_MADE)?;
        }
        self.commit_held(&mut backlog, call, payload)?;
        backlog.report_refusal("all else is committed, but")?;
        self.updates.lock().report_loss(&self.address)
    }

    fn commit_held(&self, backlog: &mut Backlog, call: &Call, payload: &Payload) -> Result<()> {
        let had_changes = self.has_changes.swap(false, SeqCst);
        let pending = self.updates.lock().pending;
        self.persist(|| self.attempt::<()>(call, payload, self.send_writes(backlog)?))
            .inspect_err(|_| _ = self.has_changes.fetch_or(had_changes, SeqCst))?;
        backlog.release(u64::MAX);
        self.updates.lock().note_commit(pending);
        Ok(())
    }
}
