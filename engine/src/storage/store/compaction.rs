//! Moving segments towards the start of the file. Each move is a transaction like any other, so a
//! kill loses nothing, and readers find the blobs again by their keys.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::blob::{Blob, BlobKey};
use super::extents::ExtentSet;
use super::file::{Role, Store, closed};
use super::segment::{SLOT_BYTES, Segment, SegmentKey};
use super::transaction::Transaction;
use super::writer::Writer;
use crate::model::{Context, Result, bail};

const BYTES_PER_TRANSACTION: u64 = 32 << 20;
/// How long to wait for a long read, which keeps freed space from being used.
const READER_PATIENCE: Duration = Duration::from_secs(10);

/// Gives a blob without the rows that nothing needs.
pub(crate) type Scrub<'a> = &'a dyn Fn(Blob<'static>) -> Result<Blob<'static>>;

impl Transaction {
    /// Writes the segment's blobs that `keeps` to new ones.
    pub(super) fn rewrite(
        &mut self,
        (key, segment): (SegmentKey, Segment),
        keeps: impl Fn(BlobKey) -> bool,
        scrub: Scrub<'_>,
    ) -> Result<()> {
        self.fills_small_holes = true;
        self.close_room(key.series, key.is_spare)?;
        self.contents.segments.0.remove(&key);
        for (blob, slot) in key.blobs(&segment).keys().zip(0..).filter(|blob| keeps(blob.0)) {
            let other_copy = |cause| self.before.copy(blob, !key.is_spare).map_err(|_| cause);
            let read = segment.read(&self.contents.disk, slot, blob).or_else(other_copy);
            self.append(&scrub(read.at(|| blob)?)?, key.is_spare)?;
        }
        self.close_room(key.series, key.is_spare).map(drop)
    }

    /// Moves the segment if it fits in holes before it, and returns whether it has.
    fn lower(&mut self, key: SegmentKey) -> Result<bool> {
        let Some(&segment) = self.contents.segments.0.get(&key) else { return Ok(false) };
        let blobs = u64::from(segment.blobs);
        // Each hole that is used needs a table.
        let table = SLOT_BYTES * u64::from(segment.slots);
        let size = (segment.len - table).div_ceil(blobs) + table.max(2 * SLOT_BYTES);
        let fits = self.holes.count_before(segment.offset, size) >= blobs
            || self.holes.count_before(segment.offset, segment.len + table) > 0;
        if fits {
            self.rewrite((key, segment), |_| true, &Ok)?;
        }
        Ok(fits)
    }
}

impl Store {
    /// Moves the segments that have any of `blobs` to earlier holes, which those that come first
    /// get first.
    pub fn bring_forward(&self, blobs: impl Iterator<Item = super::Extent>) -> Result<()> {
        let contents = self.known()?;
        let segments_of = |extent| {
            let extent = ExtentSet::from_iter([extent]);
            let all = contents.segments.0.iter();
            all.filter(move |(key, segment)| extent.overlaps(key.blobs(segment))).map(|all| *all.0)
        };
        // What a transaction has moved, it cannot read.
        let mut seen = BTreeSet::new();
        let keys = Vec::from_iter(blobs.flat_map(segments_of).filter(|&key| seen.insert(key)));
        drop(contents);
        self.write(|transaction| keys.iter().try_for_each(|&key| transaction.lower(key).map(drop)))
    }

    /// Leaves only the `needed` blobs, as near to the start of the file as they fit, and erases all
    /// else. The `stale` ones go through `scrub`. `report` gets the share that is done.
    pub fn compact(
        &self,
        needed: &ExtentSet,
        (stale, scrub): (&ExtentSet, Scrub<'_>),
        mut report: impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        // `salvage` may go back to a commit in free space, which would take blanks for its steps.
        self.trim(|| report(0.0))?;
        let contents = self.known()?;
        let is_dirty = |(key, segment): &(&SegmentKey, &Segment)| {
            let blobs = key.blobs(segment);
            let is_record =
                contents.records.contains_key(&BlobKey { series: key.series, index: key.first });
            stale.overlaps(blobs)
                || !(is_record || ExtentSet::from_iter([blobs]).without(needed).len() == 0)
        };
        let dirty: Vec<_> =
            contents.segments.0.iter().filter(is_dirty).map(|(k, s)| (*k, *s)).collect();
        drop(contents);
        self.in_transactions(
            dirty,
            |share| report(0.2 * share),
            |transaction, (key, segment)| {
                if stale.overlaps(key.blobs(&segment)) {
                    transaction.contents.head.scrubbed = transaction.contents.head.commit;
                }
                transaction
                    .rewrite((key, segment), |key| needed.contains(key), scrub)
                    .map(|()| true)
            },
        )?;
        self.shorten(|share| report(0.2 + 0.8 * share))
    }

    /// Moves everything towards the start of the file, and gives the free space back.
    pub(super) fn shorten(&self, mut report: impl FnMut(f64) -> Result<()>) -> Result<()> {
        // The region has records that were removed. Its successor must end up at the front.
        let is_in_front = self.known()?.head.region_parts[0] == 0;
        for &(start, end) in if is_in_front { &[(0.0, 0.9), (0.9, 1.0)][..] } else { &[(0.0, 1.0)] }
        {
            self.alone(|| report(start))?.release_rooms();
            self.write(|transaction| {
                transaction.renews_region = true;
                Ok(())
            })?;
            self.pack(|share| report(start + (end - start) * share))?;
        }
        self.trim(|| report(1.0))
    }

    /// Moves segments from the end of the file into its holes.
    fn pack(&self, report: impl FnMut(f64) -> Result<()>) -> Result<()> {
        let mut all: Vec<_> = self.known()?.segments.0.iter().map(|(k, s)| (*k, *s)).collect();
        all.sort_unstable_by_key(|(_, segment)| std::cmp::Reverse(segment.offset));
        self.in_transactions(all, report, |transaction, (key, _)| transaction.lower(key))
    }

    /// `change` returns whether it has written the segment.
    fn in_transactions(
        &self,
        segments: Vec<(SegmentKey, Segment)>,
        mut report: impl FnMut(f64) -> Result<()>,
        change: impl Fn(&mut Transaction, (SegmentKey, Segment)) -> Result<bool>,
    ) -> Result<()> {
        let total: u64 = segments.iter().map(|(_, segment)| segment.len).sum();
        let (mut left, mut done) = (segments.into_iter().peekable(), 0);
        while left.peek().is_some() {
            drop(self.alone(|| report(done as f64 / total as f64))?);
            self.write(|transaction| {
                let mut written = 0;
                while let Some((key, segment)) = left.next_if(|_| written < BYTES_PER_TRANSACTION) {
                    written += u64::from(change(transaction, (key, segment))?) * segment.len;
                    done += segment.len;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Gives the free space back to the file system, and so erases what it had.
    pub fn trim(&self, report: impl FnMut() -> Result<()>) -> Result<()> {
        let mut writer = self.alone(report)?;
        writer.release_rooms();
        let before = self.known()?;
        let holes = writer.holes(&before);
        let mut inner = holes.iter().filter(|hole| hole.end <= holes.end());
        inner.try_for_each(|hole| before.disk.erase(hole))?;
        writer.shorten_to(holes.end(), &before, |after| *self.latest.write() = Some(after))
    }

    /// The writer, once nobody reads an earlier commit. `heed` is called meanwhile.
    fn alone(&self, mut heed: impl FnMut() -> Result<()>) -> Result<MutexGuard<'_, Writer>> {
        let (Role::Writer(writer), start) = (&self.role, Instant::now()) else {
            return Err(closed());
        };
        loop {
            heed()?;
            let mut writer = writer.lock();
            if !writer.is_held_back() {
                return Ok(writer);
            }
            drop(writer);
            if start.elapsed() >= READER_PATIENCE {
                bail!(
                    Locked,
                    "a long read, such as a backup, is under way; try again when it is done"
                );
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
