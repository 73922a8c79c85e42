//! A client's writes: numbered, batched, and kept until they are committed, so that a server that
//! has crashed gets them again.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::link::Payload;
use super::session::Session;
use crate::data::NamedValue;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt;
use crate::remote::frame::{Draft, Frame, Head};
use crate::remote::protocol::{Call, Failure, WriteKind, Written};

const BATCH_BYTES: usize = 1 << 20;
/// With more that the server has not committed, the client asks it to.
const MOST_KEPT_BYTES: usize = 64 << 20;

/// What the server did with a write, and in which epoch.
type Outcome = ([u64; 2], u64);

/// One call of `add`, `extend` or their like.
pub(super) struct Write<'a> {
    pub table: &'a str,
    pub kind: WriteKind,
    pub fields: &'a [NamedValue<'a>],
    pub extras: &'a [NamedValue<'a>],
    pub timeout: Option<Duration>,
    pub may_be_batched: bool,
}

impl Write<'_> {
    fn values(&self) -> impl Iterator<Item = &NamedValue<'_>> {
        self.fields.iter().chain(self.extras)
    }
}

/// Writes to one table with the same names, types and shapes, each a row.
struct Stack {
    table: String,
    kind: WriteKind,
    columns: Vec<Draft>,
    rows: usize,
    bytes: usize,
}

impl Stack {
    fn new(write: &Write<'_>) -> Self {
        let heads = write.fields.iter().map(|(name, value)| Head::of(name, value, false));
        let extras = write.extras.iter().map(|(name, value)| Head::of(name, value, true));
        let columns = heads.chain(extras).map(Draft::new).collect();
        Self { table: write.table.into(), kind: write.kind, columns, rows: 0, bytes: 0 }
    }

    fn fits(&self, write: &Write<'_>) -> bool {
        (&*self.table, self.kind, self.columns.len())
            == (write.table, write.kind, write.values().count())
            && self
                .columns
                .iter()
                .zip(write.values())
                .all(|(c, (name, v))| c.head.describes(name, v))
    }

    fn push(&mut self, write: &Write<'_>) {
        self.rows += 1;
        self.bytes +=
            self.columns.iter_mut().zip(write.values()).map(|(c, v)| c.push(&v.1)).sum::<usize>();
    }

    fn take(&mut self, sequence: u64) -> Result<Parcel> {
        let finish = |column: &mut Draft| {
            std::mem::replace(column, Draft::new(column.head.clone())).finish()
        };
        let frame =
            Frame { rows: self.rows, columns: self.columns.iter_mut().map(finish).collect() };
        (self.rows, self.bytes) = (0, 0);
        let (table, last) = (self.table.clone(), sequence + frame.rows as u64 - 1);
        Ok(Parcel { table, kind: self.kind, sequence, last, payload: Payload::of(&frame)? })
    }
}

struct Parcel {
    table: String,
    kind: WriteKind,
    /// The numbers of its first and last writes.
    sequence: u64,
    last: u64,
    payload: Payload,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// The number of the last write in a parcel.
    numbered: u64,
    /// Outlines that the server has accepted. Only the last can hold writes.
    stacks: Vec<Stack>,
    /// Not known to be committed, in order.
    parcels: VecDeque<Parcel>,
    bytes: usize,
    /// The run of the server that has made the first `sent` of them.
    run: u64,
    sent: usize,
    /// That of a write whose call had already returned.
    refusal: Option<Error>,
}

impl Outbox {
    /// An actor has few kinds of writes.
    const MOST_STACKS: usize = 8;

    /// Whether it has had writes, and all are committed.
    pub fn is_settled(&self) -> bool {
        self.numbered > 0 && self.parcels.is_empty()
    }

    fn seal(&mut self) -> Result<()> {
        if let Some(stack) = self.stacks.last_mut().filter(|stack| stack.rows > 0) {
            let parcel = stack.take(self.numbered + 1)?;
            (self.numbered, self.bytes) = (parcel.last, self.bytes + parcel.payload.bytes());
            self.parcels.push_back(parcel);
        }
        Ok(())
    }

    fn release(&mut self, durable: u64) {
        while self.sent > 0
            && let Some(parcel) = self.parcels.pop_front_if(|parcel| parcel.last <= durable)
        {
            (self.sent, self.bytes) = (self.sent - 1, self.bytes - parcel.payload.bytes());
        }
    }

    fn take_back_last(&mut self) {
        self.bytes -= self.parcels.pop_back().map_or(0, |parcel| parcel.payload.bytes());
        self.sent = self.sent.min(self.parcels.len());
    }

    fn report_refusal(&mut self) -> Result<()> {
        let explain = |error: Error| error.at("an earlier write was refused");
        self.refusal.take().map_or(Ok(()), |error| Err(explain(error)))
    }
}

impl Session {
    /// Another thread may hold it while it waits for a rate limiter.
    pub fn lock_outbox(&self) -> Result<MutexGuard<'_, Outbox>> {
        loop {
            match self.outbox.try_lock_for(interrupt::TURN) {
                Some(outbox) => return Ok(outbox),
                None => interrupt::check()?,
            }
        }
    }

    /// Returns `None` if it has been batched.
    pub fn write(&self, write: &Write<'_>) -> Result<Option<Outcome>> {
        let bytes = |(_, v): &NamedValue| {
            v.raw().len() + v.items().iter().map(|i| 8 + i.len()).sum::<usize>()
        };
        let bytes: usize = write.values().map(bytes).sum();
        self.check_size(bytes)?;
        let mut outbox = self.lock_outbox()?;
        outbox.report_refusal()?;
        if outbox.bytes > MOST_KEPT_BYTES {
            self.commit_held(&mut outbox, &Call::Commit, &Payload::default())?;
        }
        self.has_changes.store(true, SeqCst);
        // The first write of an outline is sent at once, so that a wrong field is refused in its call.
        let known = outbox.stacks.iter().rposition(|stack| stack.fits(write));
        let room = BATCH_BYTES.min(self.server.lock().max_request_bytes / 4);
        let is_batched = write.may_be_batched && self.options.write_batch > 1 && bytes < room;
        let is_last = known.is_some_and(|position| position + 1 == outbox.stacks.len());
        let is_full = |stack: &Stack| stack.rows >= self.options.write_batch || stack.bytes >= room;
        if !(is_batched && is_last) || outbox.stacks.last().is_some_and(is_full) {
            self.persist(|| self.send_writes(&mut outbox, write.timeout))?;
            outbox.report_refusal()?;
        }
        let stack =
            known.map_or_else(|| Stack::new(write), |position| outbox.stacks.remove(position));
        outbox.stacks.push_mut(stack).push(write);
        if is_batched && known.is_some() {
            self.has_batched.store(true, SeqCst);
            return Ok(None);
        }
        let sent = self.send_own(&mut outbox, write.timeout);
        if sent.is_err() && known.is_none() {
            outbox.stacks.pop();
        } else if outbox.stacks.len() > Outbox::MOST_STACKS {
            outbox.stacks.remove(0);
        }
        sent.map(Some)
    }

    /// Sends the write that has just been stacked, and takes it back if that fails.
    fn send_own(&self, outbox: &mut Outbox, timeout: Option<Duration>) -> Result<Outcome> {
        outbox.seal()?;
        let (own, bytes) = outbox.parcels.back().map_or((0, 0), |p| (p.last, p.payload.bytes()));
        let sent = self.check_size(bytes).and_then(|()| {
            self.persist(|| self.send_parcels(outbox, timeout, Some(own)).map(|sent| sent.1))
        });
        let sent = sent.map(Option::unwrap_or_default);
        sent.inspect_err(|_| outbox.take_back_last())
    }

    /// Sends all that the server lacks, and returns its run.
    pub fn send_writes(
        &self,
        outbox: &mut Outbox,
        timeout: Option<Duration>,
    ) -> Result<u64, Failure> {
        outbox.seal()?;
        let (run, _) = self.send_parcels(outbox, timeout, None)?;
        self.has_batched.store(false, SeqCst);
        Ok(run)
    }

    /// Also returns the outcome of the write numbered `own`, whose refusal is an error.
    fn send_parcels(
        &self,
        outbox: &mut Outbox,
        timeout: Option<Duration>,
        own: Option<u64>,
    ) -> Result<(u64, Option<Outcome>), Failure> {
        let (server, mut outcome) = (*self.server.lock(), None);
        if std::mem::replace(&mut outbox.run, server.run) != server.run {
            // One's own is sent even if it has been made, for its result.
            outbox.sent =
                outbox.parcels.partition_point(|p| p.last <= server.applied && Some(p.last) != own);
        }
        while let Some(Parcel { table, kind, sequence, last, payload }) =
            outbox.parcels.get(outbox.sent)
        {
            let (is_own, timeout) = (Some(*last) == own, timeout.map(|t| t.as_secs_f64()));
            let call =
                Call::Write { table: table.clone(), kind: *kind, sequence: *sequence, timeout };
            let (reply, _) = self.attempt::<Written>(&call, payload, server.run)?;
            match reply.result.refusal.map(|(kind, message)| Error::new(kind, message)) {
                Some(refusal) if is_own => return Err(refusal.into()),
                refusal => outbox.refusal = outbox.refusal.take().or(refusal),
            }
            outcome = is_own.then_some((reply.result.result, reply.epoch));
            outbox.sent += 1;
            outbox.release(reply.result.durable);
        }
        Ok((server.run, outcome))
    }

    /// Never waits for a rate limiter, which may be waiting for this very read.
    pub fn send_writes_for_reading(&self) -> Result<(), Failure> {
        let mut outbox = self.outbox.try_lock();
        while outbox.is_none() && self.has_batched.load(SeqCst) {
            interrupt::check()?;
            outbox = self.outbox.try_lock_for(interrupt::TURN);
        }
        match outbox.map(|mut outbox| self.send_writes(&mut outbox, Some(Duration::ZERO))) {
            Some(Err(Failure::Refused(error))) if error.kind() == ErrorKind::TimedOut => Ok(()),
            sent => sent.transpose().map(drop),
        }
    }

    /// Makes a `call` that commits, on the same run of the server as has all the writes.
    pub fn commit_with(&self, call: &Call, payload: &Payload) -> Result<()> {
        self.check_size(payload.bytes())?;
        self.commit_held(&mut *self.lock_outbox()?, call, payload)
    }

    fn commit_held(&self, outbox: &mut Outbox, call: &Call, payload: &Payload) -> Result<()> {
        let had_changes = self.has_changes.swap(false, SeqCst);
        self.persist(|| self.attempt::<()>(call, payload, self.send_writes(outbox, None)?))
            .inspect_err(|_| _ = self.has_changes.fetch_or(had_changes, SeqCst))?;
        outbox.release(u64::MAX);
        outbox.report_refusal()
    }
}
