//! The *contents* of a commit: its records, and the list of its segments. They are small, and are
//! read whole, so that nothing depends on redb's pages afterwards.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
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
        if known.is_empty() {
            contents.head.region().for_each(|part| disk.ask_for(part));
        }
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
        for (key, _, record) in differences(&earlier.records, &self.records) {
            changes.push((tree_key(RECORD, key.series, key.index), record.map(|bytes| &bytes[..])));
        }
        for (key, _, segment) in differences(&earlier.segments.0, &self.segments.0) {
            let kind = if key.is_spare { SPARE_SEGMENT } else { SEGMENT };
            changes.push((tree_key(kind, key.series, key.first), segment.map(bytemuck::bytes_of)));
        }
        changes
    }

    /// The bytes of the file that it uses.
    pub fn used(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments.0.values().map(Segment::bytes).chain(self.used_besides_segments())
    }

    fn used_besides_segments(&self) -> impl Iterator<Item = Range<u64>> {
        self.head.region().chain(Some(0..self.head.format_1_len).filter(|bytes| !bytes.is_empty()))
    }

    /// Those that `earlier` has used, and it does not.
    pub fn freed_since(&self, earlier: &Self) -> Vec<Range<u64>> {
        let segments =
            differences(&earlier.segments.0, &self.segments.0).filter_map(|(_, old, new)| {
                old.filter(|old| new.is_none_or(|new| new.offset != old.offset)).map(Segment::bytes)
            });
        let is_freed = |bytes: &Range<u64>| self.used_besides_segments().all(|own| own != *bytes);
        segments.chain(earlier.used_besides_segments().filter(is_freed)).collect()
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

/// Each key whose value is not the same in both, with its old and its new one.
fn differences<'a, K: Copy + Ord, V: PartialEq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (K, Option<&'a V>, Option<&'a V>)> {
    let (mut old, mut new) = (old.iter().peekable(), new.iter().peekable());
    let all = std::iter::from_fn(move || {
        let key = old.peek().into_iter().chain(new.peek()).map(|entry| *entry.0).min()?;
        let [old, new] = [&mut old, &mut new].map(|side| Some(side.next_if(|e| *e.0 == key)?.1));
        Some((key, old, new))
    });
    all.filter(|(_, old, new)| old != new)
}
