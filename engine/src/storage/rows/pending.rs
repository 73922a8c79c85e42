//! The next values of each open episode's last step. They are dropped when the following step
//! repeats them, and become the final values if the episode ends first.
//!
//! The file has them as a log, to which a commit adds the streams that have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{Field, Result, error};
use crate::storage::cache::Charge;
use crate::storage::column::{Outbox, read_bytes};
use crate::storage::shared::Storage;
use crate::storage::store::{BlobKey, Extent, Snapshot, spared};

/// Every open episode depends on these bytes, but they are written again and again.
const LARGEST_WITH_A_SPARE: usize = 256 << 10;
/// In place of a length: the stream has no values any more.
const GONE: u32 = u32::MAX;

pub(crate) struct Pending {
    /// For each stream, a value for each field of the schema; empty for those without a next form.
    values: BTreeMap<u32, Values>,
    /// The streams that have lost their values since the last capture, if that matters to the log.
    gone: BTreeSet<u32>,
    field_count: usize,
    /// The log, as it was last captured or read.
    saved: Extent,
    /// How much may be added to the log before it is cheaper to start a new one. Nothing may be
    /// added to one that was read, since others may have gone on with it.
    room: usize,
    is_changed: bool,
    bytes: usize,
    charge: Charge,
}

struct Values {
    fields: Vec<Vec<u8>>,
    is_changed: bool,
}

impl Pending {
    pub(super) fn new(storage: &Arc<Storage>, field_count: usize) -> Self {
        let (values, gone, saved, room, is_changed, bytes) = Default::default();
        let charge = Charge::new(&storage.cache);
        Self { values, gone, field_count, saved, room, is_changed, bytes, charge }
    }

    #[inline]
    pub fn get(&self, stream: u32) -> Option<&[Vec<u8>]> {
        self.values.get(&stream).map(|values| values.fields.as_slice())
    }

    pub fn streams(&self) -> impl Iterator<Item = u32> {
        self.values.keys().copied()
    }

    #[inline]
    pub(in crate::storage) fn set<'a>(
        &mut self,
        stream: u32,
        values: impl Iterator<Item = &'a [u8]>,
    ) {
        let new = || Values { fields: vec![Vec::new(); self.field_count], is_changed: true };
        let held = self.values.entry(stream).or_insert_with(new);
        for (held, value) in held.fields.iter_mut().zip(values) {
            self.bytes = self.bytes + value.len() - held.len();
            value.clone_into(held);
        }
        (held.is_changed, self.is_changed) = (true, true);
        self.charge.set(self.bytes);
    }

    #[inline]
    pub(in crate::storage) fn take(&mut self, stream: u32) -> Option<Vec<Vec<u8>>> {
        let values = self.values.remove(&stream)?.fields;
        self.bytes -= values.iter().map(Vec::len).sum::<usize>();
        self.gone.extend(Some(stream).filter(|_| self.room > 0));
        self.is_changed = true;
        self.charge.set(self.bytes);
        Some(values)
    }

    /// Makes `change` to each stream's list of values, for fields that have come or gone.
    pub(super) fn change_fields(&mut self, change: impl Fn(&mut Vec<Vec<u8>>)) {
        let mut blank = vec![Vec::new(); self.field_count];
        change(&mut blank);
        self.values.values_mut().for_each(|values| change(&mut values.fields));
        self.bytes = self.values.values().flat_map(|values| &values.fields).map(Vec::len).sum();
        self.charge.set(self.bytes);
        (self.field_count, self.room, self.is_changed) = (blank.len(), 0, true);
    }

    /// Has the next capture start a new log, without the values that have been replaced.
    pub(super) fn fold(&mut self) {
        (self.room, self.is_changed) = (0, self.is_changed || self.saved.len() > 1);
    }

    /// An entry is a stream's number, then each of its values after its length.
    fn entries(&self, are_all: bool) -> Vec<u8> {
        let gone = self.gone.iter().filter(|_| !are_all);
        let mut bytes: Vec<u8> =
            gone.flat_map(|&stream| [stream, GONE]).flat_map(u32::to_le_bytes).collect();
        for (stream, values) in
            self.values.iter().filter(|(_, values)| are_all || values.is_changed)
        {
            bytes.extend_from_slice(&stream.to_le_bytes());
            for value in &values.fields {
                bytes.extend_from_slice(&(value.len() as u32).to_le_bytes());
                bytes.extend_from_slice(value);
            }
        }
        bytes
    }

    pub(super) fn capture(&mut self, storage: &Storage, outbox: &mut Outbox) -> Extent {
        if !std::mem::take(&mut self.is_changed) {
            return self.saved;
        }
        let changes = Some(self.entries(false)).filter(|changes| changes.len() < self.room);
        if let Some(changes) = changes.filter(|_| !self.values.is_empty()) {
            self.room -= changes.len();
            let next = BlobKey { series: self.saved.series, index: self.saved.end };
            self.saved.end = outbox.push_blobs(next, changes.into()).end;
        } else {
            let all = self.entries(true);
            let series = spared(storage.new_series(), all.len() <= LARGEST_WITH_A_SPARE);
            self.room = all.len();
            self.saved = if all.is_empty() {
                Extent::default()
            } else {
                outbox.push_series(series, all.into())
            };
        }
        self.note_saved();
        self.saved
    }

    fn note_saved(&mut self) {
        self.values.values_mut().for_each(|values| values.is_changed = false);
        (self.gone, self.is_changed) = (BTreeSet::new(), false);
    }

    pub(super) fn catch_up(
        &mut self,
        log: Extent,
        fields: &[Field],
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        let goes_on =
            !self.is_changed && self.saved == Extent { end: self.saved.end.min(log.end), ..log };
        let bytes = read_bytes(
            snapshot,
            if goes_on { Extent { start: self.saved.end, ..log } } else { log },
        )?;
        if !goes_on {
            (self.values, self.bytes) = (BTreeMap::new(), 0);
        }
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let malformed = || error!(Corrupt, "the record of open episodes is malformed");
            match take_entry(&mut rest, fields).ok_or_else(malformed)? {
                (stream, Some(values)) => self.set(stream, values.into_iter()),
                (stream, None) => drop(self.take(stream)),
            }
        }
        (self.saved, self.room) = (log, 0);
        self.note_saved();
        Ok(())
    }
}

fn take_entry<'a>(rest: &mut &'a [u8], fields: &[Field]) -> Option<(u32, Option<Vec<&'a [u8]>>)> {
    let number = |rest: &mut &[u8]| Some(u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?));
    let stream = number(rest)?;
    if let Some(later) = rest.strip_prefix(&GONE.to_le_bytes()) {
        *rest = later;
        return Some((stream, None));
    }
    let value = |field: &Field| {
        let len = number(rest)? as usize;
        let fits = !field.has_next || field.stored_width().is_none_or(|width| width == len);
        rest.split_off(..len).filter(|_| fits)
    };
    Some((stream, Some(fields.iter().map(value).collect::<Option<_>>()?)))
}
