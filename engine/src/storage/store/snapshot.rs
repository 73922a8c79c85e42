//! Reading the blobs and records of one commit.

use std::sync::Arc;

use super::blob::{Blob, BlobKey};
use super::contents::Contents;
use super::file::{Role, Store};
use super::format1;
use super::head::FirstPage;
use super::lease::Lease;
use super::records::{CheckpointRecord, Record, RootRecord, record_key, root_key};
use super::scattered::Span;
use super::segment::{Location, SLOT_BYTES};
use super::survey::Survey;
use crate::model::{Context, Error, ErrorKind, Result, bail, error};

/// One committed state of the file. Keep it briefly: it may stop the reuse of freed space.
pub(crate) struct Snapshot<'a> {
    pub(super) contents: Arc<Contents>,
    backing: Backing<'a>,
}

enum Backing<'a> {
    Store(&'a Store, Option<Arc<Lease>>),
    Survey(&'a Survey),
}

/// What a [`Snapshot`] holds, for a read that goes on where no store can be borrowed.
pub(crate) struct Pin(Arc<Contents>, Option<Arc<Lease>>);

impl Store {
    pub fn is_reader(&self) -> bool {
        matches!(self.role, Role::Reader(_))
    }

    /// The commit that this process has seen last.
    pub fn pin(&self) -> Result<Pin> {
        Ok(Pin(self.known()?, None))
    }
}

impl Pin {
    pub fn within<'a>(&self, store: &'a Store) -> Snapshot<'a> {
        Snapshot { contents: self.0.clone(), backing: Backing::Store(store, self.1.clone()) }
    }
}

impl<'a> Snapshot<'a> {
    pub(super) fn new(store: &'a Store, contents: Arc<Contents>, lease: Option<Lease>) -> Self {
        Self { contents, backing: Backing::Store(store, lease.map(Arc::new)) }
    }

    pub(super) fn of_survey(survey: &'a Survey, contents: Arc<Contents>) -> Self {
        Self { contents, backing: Backing::Survey(survey) }
    }

    /// It keeps the commit as this does.
    pub fn into_pin(self) -> Pin {
        let lease = if let Backing::Store(_, lease) = self.backing { lease } else { None };
        Pin(self.contents, lease)
    }

    /// A store that stays at this commit, and can be read for as long as the snapshot can.
    pub fn freeze(&self) -> Store {
        Store { latest: Some(self.contents.clone()).into(), role: Role::Frozen }
    }

    /// Rises with every transaction.
    pub fn commit_number(&self) -> u64 {
        self.contents.head.commit
    }

    /// The last commit that has blanked rows.
    pub fn last_scrub(&self) -> u64 {
        self.contents.head.scrubbed
    }

    /// Whether any of its blobs are still as format 1 has them.
    pub fn has_format_1(&self) -> bool {
        self.contents.format_1.is_some()
    }

    pub fn blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        let store = match self.backing {
            Backing::Store(store, _) => store,
            Backing::Survey(survey) => return survey.blob(key).at(|| key),
        };
        let (mut read, mut tried) = (self.contents.blob(key), self.commit_number());
        // It may have been moved, and a key means the same in every commit.
        while read.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Corrupt)
            && let Ok(newest) = store.newest()
            && std::mem::replace(&mut tried, newest.head.commit) != tried
            && newest.has(key)
        {
            read = newest.blob(key);
        }
        read.map_err(|cause| self.explain(cause))
    }

    /// Tells a read that has lost its commit from one that has met damage.
    pub fn explain(&self, cause: Error) -> Error {
        match &self.backing {
            Backing::Store(store, Some(lease))
                if cause.kind() == ErrorKind::Corrupt
                    && lease.has_lapsed()
                    && store.newest().is_ok_and(|now| now.head.commit != self.commit_number()) =>
            {
                overtaken()
            }
            _ => cause,
        }
    }

    /// Comes after a long read. A compaction that it has slept through may have blanked rows of its
    /// commit, and those pass their checks.
    pub fn check_not_blanked(&self) -> Result<()> {
        let lease = match &self.backing {
            Backing::Store(_, lease) => lease.as_deref(),
            Backing::Survey(survey) => survey.lease.as_ref(),
        };
        if lease.is_some_and(Lease::has_lapsed)
            && let Ok(newest) = FirstPage::read(&self.contents.disk)?.head()
            && newest.scrubbed > self.commit_number()
        {
            return Err(overtaken());
        }
        Ok(())
    }

    /// Starts reading blobs that will all be needed soon.
    pub fn ask_for(&self, blobs: impl Iterator<Item = super::Extent>) {
        let Contents { segments, disk, .. } = &*self.contents;
        blobs
            .flat_map(|blobs| segments.with(blobs))
            .for_each(|segment| disk.ask_for(segment.bytes()));
    }

    /// Where each blob is, and about how large those around it are.
    pub fn locate(&self, keys: &[BlobKey]) -> Vec<(Location, usize)> {
        let (mut found, mut spans) = (vec![(Location::ELSEWHERE, 0); keys.len()], Vec::new());
        let mut positions = Vec::new();
        for (position, &key) in keys.iter().enumerate() {
            if let Some((segment, slot)) = self.contents.segments.find(key, false) {
                found[position].1 = (segment.len / u64::from(segment.blobs)) as usize;
                if let Some((location, _)) = segment.locate_evenly(slot) {
                    found[position].0 = location;
                    continue;
                }
                spans.push(Span { offset: segment.slot_offset(slot), len: SLOT_BYTES as usize });
                positions.push(position);
            }
        }
        self.read_spans(&spans, |index, slot| found[positions[index]].0 = Location::of_slot(slot));
        found
    }

    /// Whether a span that unchecked numbers have led to is worth reading.
    #[inline]
    pub fn has_span(&self, span: Span) -> bool {
        span.offset + span.len as u64 <= self.contents.head.len
    }

    /// Passes a copy of each span to `visit`, in order, unchecked.
    #[inline]
    pub fn read_spans(&self, spans: &[Span], visit: impl FnMut(usize, &[u8])) {
        self.contents.disk.read_spans(spans, self.contents.head.len, visit);
    }

    pub fn root(&self) -> Result<RootRecord> {
        self.root_in(&self.blob(root_key(self.contents.head.root))?)
    }

    /// As the root has it, without reading the tables.
    pub fn next_series(&self) -> Result<u64> {
        let blob = self.blob(root_key(self.contents.head.root))?;
        Ok(format1::root(&blob).unwrap_or_else(|| decode(&blob))?.next_series)
    }

    pub(super) fn root_in(&self, blob: &Blob<'_>) -> Result<RootRecord> {
        format1::root(blob).unwrap_or_else(|| {
            let root: RootRecord = decode(blob)?;
            Ok(RootRecord { tables: root.table_list.read(self)?, ..root })
        })
    }

    pub fn checkpoint(&self, series: u64) -> Result<CheckpointRecord> {
        let blob = self.blob(record_key(series))?;
        format1::checkpoint(&blob).unwrap_or_else(|| {
            let record: CheckpointRecord = decode(&blob)?;
            Ok(CheckpointRecord { tables: record.table_list.read(self)?, ..record })
        })
    }

    pub fn record<R: Record>(&self, key: BlobKey) -> Result<R> {
        decode(&self.blob(key)?)
    }
}

pub(super) fn overtaken() -> Error {
    error!(
        Io,
        "this process was suspended while it read a commit, or its file system gives no locks, \
         and the writer has reused that commit's space; run it again"
    )
}

pub(super) fn decode<R: Record>(blob: &Blob<'_>) -> Result<R> {
    if blob.encoding != R::VERSION {
        bail!(Unsupported, "{} has layout {}, from a newer replaydb", blob.key(), blob.encoding);
    }
    R::from_bytes(&blob.content).at(|| blob.key())
}
