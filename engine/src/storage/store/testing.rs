//! What tests need of the store.

use super::blob::Blob;
use super::extents::{Extent, ExtentSet};
use super::file::{Store, closed};
use super::records::{ImportRecord, record_key, root_key};
use super::table_list::TableList;
use crate::model::Result;

impl Store {
    /// Counts from the records as they are read, and not as the writer has.
    pub fn unneeded(&self) -> Result<usize> {
        let snapshot = self.snapshot()?;
        let (root, contents) = (snapshot.root()?, &snapshot.contents);
        let mut needed: Vec<Extent> = vec![root_key(contents.head.root).into()];
        let mut lists = vec![root.tables];
        for &series in root.checkpoints.iter().chain(&root.undo) {
            let checkpoint = snapshot.checkpoint(series)?;
            needed.extend(checkpoint.extents().chain([record_key(series).into()]));
            lists.push(checkpoint.tables);
        }
        if let Some(key) = root.import.map(record_key) {
            needed.extend(snapshot.record::<ImportRecord>(key)?.extents().chain([key.into()]));
        }
        for tables in lists {
            needed.extend(tables.iter().flat_map(|table| table.extents()));
            TableList::of(&tables, |blob| {
                needed.push(Extent::from(blob.key()));
                Ok(())
            })?;
        }
        let needed = ExtentSet::from_iter(needed);
        let segments = contents.segments.0.iter().map(|(key, segment)| key.blobs(segment));
        let records = contents.records.keys().map(|&key| key.into());
        Ok(segments.chain(records).filter(|&blobs| !needed.overlaps(blobs)).count())
    }

    /// Replaces the blob at `position` among all, of which the records come first.
    pub fn forge(
        &self,
        position: usize,
        edit: impl FnOnce(Blob<'static>) -> Result<Blob<'static>>,
    ) -> Result<()> {
        self.write(|transaction| {
            let before = transaction.before.clone();
            let firsts = before.segments.0.iter().filter(|(key, _)| !key.is_spare);
            let in_segments = firsts.flat_map(|(key, segment)| key.blobs(segment).keys());
            let keys: Vec<_> = before.records.keys().copied().chain(in_segments).collect();
            let key = *keys.get(position % keys.len().max(1)).ok_or_else(closed)?;
            let forged = edit(before.blob(key)?)?;
            if let Some(record) = transaction.contents.records.get_mut(&key) {
                *record = [&forged.header(0), &*forged.content].concat().into();
            }
            let swap =
                |blob: Blob<'static>| Ok(if blob.key() == key { forged.clone() } else { blob });
            let has_it = |(own, segment): &(&super::segment::SegmentKey, &_)| {
                ExtentSet::from_iter([own.blobs(segment)]).contains(key)
            };
            let mut segments = before.segments.0.iter().filter(has_it);
            segments.try_for_each(|(own, segment)| {
                transaction.rewrite((*own, *segment), |_| true, &swap)
            })
        })
    }
}
