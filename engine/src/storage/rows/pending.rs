//! The next values of each open episode's last step. They are dropped when the following step
//! repeats them, and become the final values if the episode ends first.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{Field, Result, error};
use crate::storage::cache::Charge;
use crate::storage::column::{Outbox, read_bytes};
use crate::storage::shared::Storage;
use crate::storage::store::{Extent, Snapshot, spared};

/// Every open episode depends on these bytes, but each commit writes them again.
const LARGEST_WITH_A_SPARE: usize = 256 << 10;

pub(crate) struct Pending {
    /// For each stream, a value for each field of the schema; empty for those without a next form.
    values: BTreeMap<u32, Vec<Vec<u8>>>,
    field_count: usize,
    /// Where the values are in the file, unless they have changed since.
    saved: Option<Extent>,
    bytes: usize,
    charge: Charge,
}

impl Pending {
    pub(super) fn new(storage: &Arc<Storage>, field_count: usize) -> Self {
        let charge = Charge::new(&storage.cache);
        Self { values: BTreeMap::new(), field_count, saved: None, bytes: 0, charge }
    }

    #[inline]
    pub fn get(&self, stream: u32) -> Option<&[Vec<u8>]> {
        self.values.get(&stream).map(Vec::as_slice)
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
        let held = self.values.entry(stream).or_insert_with(|| vec![Vec::new(); self.field_count]);
        for (held, value) in held.iter_mut().zip(values) {
            self.bytes = self.bytes + value.len() - held.len();
            value.clone_into(held);
        }
        self.saved = None;
        self.charge.set(self.bytes);
    }

    #[inline]
    pub(in crate::storage) fn take(&mut self, stream: u32) -> Option<Vec<Vec<u8>>> {
        let values = self.values.remove(&stream)?;
        self.bytes -= values.iter().map(Vec::len).sum::<usize>();
        self.saved = None;
        self.charge.set(self.bytes);
        Some(values)
    }

    /// Saves each stream's number, then each of its values after its length.
    pub(super) fn capture(&mut self, storage: &Storage, outbox: &mut Outbox) -> Extent {
        *self.saved.get_or_insert_with(|| {
            if self.values.is_empty() {
                return Extent::default();
            }
            let mut bytes = Vec::new();
            for (stream, values) in &self.values {
                bytes.extend_from_slice(&stream.to_le_bytes());
                for value in values {
                    bytes.extend_from_slice(&(value.len() as u32).to_le_bytes());
                    bytes.extend_from_slice(value);
                }
            }
            let series = spared(storage.new_series(), bytes.len() <= LARGEST_WITH_A_SPARE);
            outbox.push_series(series, bytes.into())
        })
    }

    pub(super) fn catch_up(
        &mut self,
        extent: Extent,
        fields: &[Field],
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        if self.saved == Some(extent) {
            return Ok(());
        }
        let bytes = read_bytes(snapshot, extent)?;
        let mut rest = bytes.as_slice();
        (self.values, self.bytes) = (BTreeMap::new(), 0);
        while !rest.is_empty() {
            let (stream, values) = take_entry(&mut rest, fields)
                .ok_or_else(|| error!(Corrupt, "the record of open episodes is malformed"))?;
            self.set(stream, values.into_iter());
        }
        self.saved = Some(extent);
        Ok(())
    }
}

fn take_entry<'a>(rest: &mut &'a [u8], fields: &[Field]) -> Option<(u32, Vec<&'a [u8]>)> {
    let number = |rest: &mut &[u8]| Some(u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?));
    let stream = number(rest)?;
    let value = |field: &Field| {
        let len = number(rest)? as usize;
        let fits = !field.has_next || field.stored_width().is_none_or(|width| width == len);
        rest.split_off(..len).filter(|_| fits)
    };
    Some((stream, fields.iter().map(value).collect::<Option<_>>()?))
}
