//! A client's writes: numbered, batched, and kept until they are committed, so that a server that
//! has crashed gets them again.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use engine::model::{Error, NamedValue, Result};
use engine::seam::WriteKind;

use crate::message::{Payload, outline_of};
use crate::protocol::Destination;
use crate::sheet::{GrowingArray, Head, Sheet, empty_rows};

/// One call of `add`, `extend` or their like.
pub(super) struct WriteRow<'a> {
    pub table: &'a str,
    pub kind: WriteKind,
    pub splits: bool,
    pub fields: &'a [NamedValue<'a>],
    pub extras: &'a [NamedValue<'a>],
    pub timeout: Option<Duration>,
    pub may_be_batched: bool,
}

impl WriteRow<'_> {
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
pub(super) struct Bundle {
    to: Destination,
    columns: Vec<GrowingArray>,
    pub rows: usize,
    pub weight: usize,
    /// That of the last parcel, with its number of rows.
    outline: (usize, Bytes),
}

impl Bundle {
    pub fn new(write: &WriteRow<'_>) -> Self {
        let heads = write.fields.iter().map(|(name, value)| Head::of(name, value, false));
        let extras = write.extras.iter().map(|(name, value)| Head::of(name, value, true));
        let columns = heads.chain(extras).map(|head| GrowingArray::new(head.into())).collect();
        let to = Destination { table: write.table.into(), kind: write.kind, splits: write.splits };
        Self { to, columns, rows: 0, weight: 0, outline: Default::default() }
    }

    pub fn fits(&self, write: &WriteRow<'_>) -> bool {
        let (Self { to, columns, .. }, values) = (self, || write.values());
        (&*to.table, to.kind, to.splits) == (write.table, write.kind, write.splits)
            && columns.len() == values().count()
            && columns.iter().zip(values()).all(|(c, (name, value))| c.head.describes(name, value))
    }

    pub fn push(&mut self, write: &WriteRow<'_>) {
        (self.rows, self.weight) = (self.rows + 1, self.weight.saturating_add(write.weight()));
        self.columns.iter_mut().zip(write.values()).for_each(|(c, v)| c.push(&v.1));
    }

    fn take(&mut self, sequence: u64) -> Result<Parcel> {
        let sheet = Sheet {
            rows: self.rows,
            columns: self.columns.iter_mut().map(GrowingArray::take).collect(),
        };
        (self.rows, self.weight) = (0, 0);
        let (to, last) = (self.to.clone(), sequence + sheet.rows as u64 - 1);
        if self.outline.0 != sheet.rows {
            self.outline = (sheet.rows, outline_of(&sheet)?);
        }
        let payload = Payload::with_outline(&sheet, self.outline.1.clone());
        Ok(Parcel { to, sequence, last, payload })
    }
}

pub(super) struct Parcel {
    pub to: Destination,
    /// The numbers of its first and last writes.
    pub sequence: u64,
    pub last: u64,
    pub payload: Payload,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// The number of the last write in a parcel.
    pub numbered: u64,
    /// Outlines that the server has accepted. Only the last can hold writes.
    pub bundles: Vec<Bundle>,
    /// Not known to be committed, in order.
    pub parcels: VecDeque<Parcel>,
    pub bytes: usize,
    /// The launch of the server that has made the first `sent` of them.
    pub launch: u64,
    pub sent: usize,
    /// That of a write whose call had already returned.
    pub refusal: Option<Error>,
    /// Those whose writes could have to wait, as of the last write to each.
    pub limited_tables: BTreeSet<String>,
}

impl Backlog {
    /// An actor has few kinds of writes.
    pub const MOST_BUNDLES: usize = 8;

    /// Whether all its writes are committed.
    pub fn is_settled(&self) -> bool {
        self.parcels.is_empty()
    }

    pub fn seal(&mut self) -> Result<()> {
        if let Some(bundle) = self.bundles.last_mut().filter(|bundle| bundle.rows > 0) {
            let parcel = bundle.take(self.numbered + 1)?;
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
