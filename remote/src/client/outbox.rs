//! A client's writes: numbered, batched, and kept until they are committed, so that a server that
//! has crashed gets them again.

use std::collections::VecDeque;
use std::time::Duration;

use engine::model::NamedValue;
use engine::model::error::{Error, Result};

use super::link::Payload;
use crate::frame::{Draft, Frame, Head, empty_rows};
use crate::protocol::WriteKind;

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
    pub fn bytes(&self) -> usize {
        let bytes = |(_, v): &NamedValue| {
            v.raw().len() + v.items().iter().map(|item| 8 + item.len()).sum::<usize>()
        };
        self.values().map(bytes).sum()
    }

    /// What it counts as in a batch, which must stay far from all of the server's limits.
    pub fn weight(&self) -> usize {
        let empty = self.values().map(|(_, value)| empty_rows(&value.shape).saturating_mul(8));
        empty.fold(self.bytes(), usize::saturating_add)
    }

    fn values(&self) -> impl Iterator<Item = &NamedValue<'_>> {
        self.fields.iter().chain(self.extras)
    }
}

/// Writes to one table with the same names, types and shapes, each a row.
pub(super) struct Stack {
    table: String,
    kind: WriteKind,
    columns: Vec<Draft>,
    pub rows: usize,
    pub weight: usize,
}

impl Stack {
    pub fn new(write: &Write<'_>) -> Self {
        let heads = write.fields.iter().map(|(name, value)| Head::of(name, value, false));
        let extras = write.extras.iter().map(|(name, value)| Head::of(name, value, true));
        let columns = heads.chain(extras).map(Draft::new).collect();
        Self { table: write.table.into(), kind: write.kind, columns, rows: 0, weight: 0 }
    }

    pub fn fits(&self, write: &Write<'_>) -> bool {
        (&*self.table, self.kind, self.columns.len())
            == (write.table, write.kind, write.values().count())
            && self
                .columns
                .iter()
                .zip(write.values())
                .all(|(c, (name, v))| c.head.describes(name, v))
    }

    pub fn push(&mut self, write: &Write<'_>) {
        (self.rows, self.weight) = (self.rows + 1, self.weight.saturating_add(write.weight()));
        self.columns.iter_mut().zip(write.values()).for_each(|(c, v)| c.push(&v.1));
    }

    fn take(&mut self, sequence: u64) -> Result<Parcel> {
        let finish = |column: &mut Draft| {
            std::mem::replace(column, Draft::new(column.head.clone())).finish()
        };
        let frame =
            Frame { rows: self.rows, columns: self.columns.iter_mut().map(finish).collect() };
        (self.rows, self.weight) = (0, 0);
        let (table, last) = (self.table.clone(), sequence + frame.rows as u64 - 1);
        Ok(Parcel { table, kind: self.kind, sequence, last, payload: Payload::of(&frame)? })
    }
}

pub(super) struct Parcel {
    pub table: String,
    pub kind: WriteKind,
    /// The numbers of its first and last writes.
    pub sequence: u64,
    pub last: u64,
    pub payload: Payload,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// The number of the last write in a parcel.
    pub numbered: u64,
    /// Outlines that the server has accepted. Only the last can hold writes.
    pub stacks: Vec<Stack>,
    /// Not known to be committed, in order.
    pub parcels: VecDeque<Parcel>,
    pub bytes: usize,
    /// The run of the server that has made the first `sent` of them.
    pub run: u64,
    pub sent: usize,
    /// That of a write whose call had already returned.
    pub refusal: Option<Error>,
}

impl Outbox {
    /// An actor has few kinds of writes.
    pub const MOST_STACKS: usize = 8;

    /// Whether all its writes are committed.
    pub fn is_settled(&self) -> bool {
        self.parcels.is_empty()
    }

    pub fn seal(&mut self) -> Result<()> {
        if let Some(stack) = self.stacks.last_mut().filter(|stack| stack.rows > 0) {
            let parcel = stack.take(self.numbered + 1)?;
            (self.numbered, self.bytes) = (parcel.last, self.bytes + parcel.payload.bytes());
            self.parcels.push_back(parcel);
        }
        Ok(())
    }

    pub fn release(&mut self, durable: u64) {
        while self.sent > 0
            && let Some(parcel) = self.parcels.pop_front_if(|parcel| parcel.last <= durable)
        {
            (self.sent, self.bytes) = (self.sent - 1, self.bytes - parcel.payload.bytes());
        }
    }

    pub fn take_back_last(&mut self) {
        self.bytes -= self.parcels.pop_back().map_or(0, |parcel| parcel.payload.bytes());
        self.sent = self.sent.min(self.parcels.len());
    }

    /// `outcome` says what has become of the call that reports it.
    pub fn report_refusal(&mut self, outcome: &str) -> Result<()> {
        let explain = |error: Error| error.at(format!("{outcome} an earlier write was refused"));
        self.refusal.take().map_or(Ok(()), |error| Err(explain(error)))
    }
}
