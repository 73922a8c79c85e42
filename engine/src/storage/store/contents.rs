//! The *contents* of a commit: its records, and the list of its segments. They are small, and are
//! read whole, so that nothing depends on redb's pages afterwards.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;

use super::blob::{Blob, BlobKey};
use super::disk::Disk;
use super::format1;
use super::head::{FirstPage, Head};
use super::pages::{self, BYTES_BY_NUMBER, Page, Roots};
use super::segment::{Segment, SegmentKey, Segments};
use crate::model::{Context, Result, bail, error};

/// The low bits of the upper half of a key in redb's tree.
const SEGMENT: u64 = 0;
const SPARE_SEGMENT: u64 = 1;
const RECORD: u64 = 2;
const COMMIT: u64 = 3;

#[derive(Clone)]
pub(super) struct Contents {
    pub disk: Arc<Disk>,
    pub head: Head,
    /// The first copy of each record, after its header.
    pub records: BTreeMap<BlobKey, Bytes>,
    pub segments: Segments,
    /// Has the blobs that no upgrade has moved yet.
    pub format_1: Option<Arc<format1::Trees>>,
}

/// The pages of the contents that were read last. Most are still the same in the next.
pub(super) type KnownPages = HashMap<Page, Bytes>;

fn tree_key(kind: u64, series: u64, index: u64) -> u128 {
    u128::from(series << 2 | kind) << 64 | u128::from(index)
}

impl Contents {
    pub fn empty(disk: &Arc<Disk>, head: Head) -> Self {
        let (records, segments, format_1) = Default::default();
        Self { disk: disk.clone(), head, records, segments, format_1 }
    }

    /// Fails if a writer has reused a page since `first_page` was read.
    pub fn read(disk: &Arc<Disk>, first_page: &FirstPage, known: &mut KnownPages) -> Result<Self> {
        if format1::is_format_1(first_page) {
            return format1::contents(disk, first_page);
        }
        let mut contents = Self::empty(disk, first_page.head()?);
        let (head, mut used) = (contents.head, KnownPages::new());
        let fetch = &mut |page: Page, widths| {
            let read = || page.verify(head.read_region(disk, page.bytes())?, widths);
            let bytes = known.get(&page).cloned().map_or_else(read, Ok)?;
            known.insert(page, bytes.clone());
            Ok(used.entry(page).or_insert(bytes).clone())
        };
        let roots = Roots::in_header(&head.redb_header)?;
        roots.check_system(fetch)?;
        for tree in pages::tables(roots.user, fetch)? {
            pages::read_tree(tree.root, BYTES_BY_NUMBER, fetch, |key, value| {
                contents.enter(bytemuck::pod_read_unaligned(key), value)
            })?;
        }
        *known = used;
        if head.format_1_len > 0 {
            contents.format_1 =
                Some(format1::Trees::read(disk, first_page, head.format_1_len)?.into());
        }
        Ok(contents)
    }

    fn enter(&mut self, key: u128, value: Bytes) -> Result<()> {
        let (series, index) = ((key >> 66) as u64, key as u64);
        match (key >> 64) as u64 & 3 {
            RECORD => _ = self.records.insert(BlobKey { series, index }, value),
            COMMIT => {}
            kind => {
                let is_within = |s: &Segment| s.offset.saturating_add(s.len) <= self.head.len;
                let segment = bytemuck::try_pod_read_unaligned(&value).ok().filter(is_within);
                let Some(segment) = segment else {
                    bail!(Corrupt, "a segment's entry is malformed")
                };
                let key = SegmentKey { series, is_spare: kind == SPARE_SEGMENT, first: index };
                self.segments.0.insert(key, segment);
            }
        }
        Ok(())
    }

    /// The entries of redb's tree that are not as in `earlier`; `None` for one that has gone.
    pub fn changes_since<'a>(&'a self, earlier: &'a Self) -> Vec<(u128, Option<&'a [u8]>)> {
        // With this every transaction changes the tree, which is how the region knows its sync.
        let mut changes =
            vec![(tree_key(COMMIT, 0, 0), Some(bytemuck::bytes_of(&self.head.commit)))];
        for (key, record) in differences(&earlier.records, &self.records) {
            changes.push((tree_key(RECORD, key.series, key.index), record.map(|bytes| &bytes[..])));
        }
        for (key, segment) in differences(&earlier.segments.0, &self.segments.0) {
            let kind = if key.is_spare { SPARE_SEGMENT } else { SEGMENT };
            changes.push((tree_key(kind, key.series, key.first), segment.map(bytemuck::bytes_of)));
        }
        changes
    }

    pub fn check_length(&self) -> Result<()> {
        let (len, expected) = (self.disk.len()?, self.head.len);
        if len < expected {
            bail!(Corrupt, "the file is cut off: it has {len} bytes of {expected}");
        }
        Ok(())
    }

    /// Whether a segment or the tree has the blob.
    pub fn has(&self, key: BlobKey) -> bool {
        self.records.contains_key(&key) || self.segments.find(key, false).is_some()
    }

    /// One of the copies of a blob.
    pub fn copy(&self, key: BlobKey, is_spare: bool) -> Result<Blob<'static>> {
        if let Some(record) = self.records.get(&key).filter(|_| !is_spare) {
            return Blob::parse(key, 0, record.to_vec());
        }
        match (self.segments.find(key, is_spare), &self.format_1) {
            (Some((segment, slot)), _) => segment.read(&self.disk, slot, key),
            (None, Some(trees)) => trees.copy(key, is_spare),
            (None, None) => Err(error!(Corrupt, "it is missing from the file")),
        }
    }

    pub fn blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        let spare = |cause| match key.has_spare() {
            true => self.copy(key, true).map_err(|_| cause),
            false => Err(cause),
        };
        self.copy(key, false).or_else(spare).at(|| key)
    }
}

fn differences<'a, K: Copy + Ord, V: PartialEq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (K, Option<&'a V>)> {
    let gone = old.keys().filter(|key| !new.contains_key(key)).map(|key| (*key, None));
    let changed = new.iter().filter(|(key, value)| old.get(key) != Some(value));
    gone.chain(changed.map(|(key, value)| (*key, Some(value))))
}
