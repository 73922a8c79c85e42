//! Checking a column's blobs, and standing in for damaged ones so that the rest can be loaded.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::Load;
use super::findings::{merged, ranges_of};
use crate::model::{Advance, Error, ErrorKind, Result, bail};
use crate::storage::cache::Cache;
use crate::storage::chunk::{Chunk, decode_bytes, encode_bytes};
use crate::storage::column::{Outbox, check_record};
use crate::storage::shared::{Storage, Workers};
use crate::storage::store::records::{ColumnRecord, Run};
use crate::storage::store::{BlobKey, Extent, ExtentSet, Store, Survey};

const CHUNKS_PER_WAVE: usize = 64;

/// Tells damage, which is a finding, from what must end the examination.
pub(super) fn split_damage<T>(result: Result<T>) -> Result<Result<T>> {
    // A bad sector is an I/O error, and a malformed field is invalid input.
    let is_damage =
        |kind| matches!(kind, ErrorKind::Corrupt | ErrorKind::Io | ErrorKind::InvalidInput);
    match result {
        Err(error) if !is_damage(error.kind()) => Err(error),
        other => Ok(other),
    }
}

pub(super) struct Examiner<'a> {
    pub survey: &'a Survey,
    /// Gives out the series of new blobs. It has no file.
    pub storage: Arc<Storage>,
    pub load: Load,
    /// Tables and checkpoints share most of their chunks, and each is read once.
    checked: ExtentSet,
    /// Other blobs whose checksums are known to be right.
    sound: ExtentSet,
    /// Each with the rows that it has lost. The survey has a chunk in its place.
    damaged: BTreeMap<BlobKey, (Error, Vec<Range<u64>>)>,
    /// How many blobs have been read, of how many.
    done: u64,
    total: u64,
    report: Advance<'a>,
}

/// A column that can be loaded.
pub(super) struct Mended {
    pub record: ColumnRecord,
    pub lost: Vec<Range<u64>>,
    /// That of the first.
    pub cause: Option<Error>,
}

impl<'a> Examiner<'a> {
    pub fn new(survey: &'a Survey, load: Load, report: Advance<'a>) -> Result<Self> {
        let (root, (checked, sound, damaged)) = (&survey.root, Default::default());
        let storage = Storage::new(
            Store::default(),
            Cache::new(0, 0),
            Workers::new(None)?,
            root.next_series,
        )?;
        let total = root.blob_count.max(1);
        Ok(Self { survey, storage, load, checked, sound, damaged, done: 0, total, report })
    }

    pub fn advance(&mut self, blobs: u64) -> Result<()> {
        self.done += blobs;
        (self.report)((self.done as f64 / self.total as f64).min(1.0))
    }

    /// Adds the blobs of mended records to the survey's.
    pub fn keep(&self, outbox: Outbox<'_>) -> Result<()> {
        outbox.into_blobs()?.into_iter().for_each(|blob| self.survey.add(blob));
        Ok(())
    }

    pub fn first_damage(&mut self, blobs: &ExtentSet) -> Result<Option<Error>> {
        if let Some((_, (cause, _))) = self.damaged.iter().find(|(key, _)| blobs.contains(**key)) {
            return Ok(Some(cause.clone()));
        }
        let unread = blobs.without(&self.checked).without(&self.sound);
        for key in unread.keys() {
            self.advance(1)?;
            if let Err(cause) = self.survey.snapshot().blob(key) {
                return Ok(Some(cause));
            }
        }
        self.sound.add(&unread);
        Ok(None)
    }

    /// Decodes the sealed chunks, and leaves the record as it is.
    fn check_chunks(&mut self, record: &ColumnRecord, width: Option<usize>) -> Result<Mended> {
        check_record(record, width)?;
        let blobs: ExtentSet = record.runs.iter().map(|run| run.blobs).collect();
        if blobs.len() > self.survey.root.blob_count {
            bail!(Corrupt, "it needs chunks that the file does not keep");
        }
        let (mut lost, mut first_cause) = (Vec::new(), None);
        for run in &record.runs {
            self.check_run(run, width)?;
            let key = |index| BlobKey { series: run.blobs.series, index };
            for (key, (cause, within)) in
                self.damaged.range(key(run.blobs.start)..key(run.blobs.end))
            {
                let rows = u64::from(run.rows_per_chunk);
                let first = run.first_row + (key.index - run.blobs.start) * rows;
                lost.extend(within.iter().map(|rows| first + rows.start..first + rows.end));
                first_cause.get_or_insert_with(|| cause.clone());
            }
        }
        self.checked.add(&blobs);
        Ok(Mended { record: record.clone(), lost: merged(lost), cause: first_cause })
    }

    fn check_run(&mut self, run: &Run, width: Option<usize>) -> Result<()> {
        let (survey, rows) = (self.survey, run.rows_per_chunk as usize);
        let unchecked = ExtentSet::from_iter([run.blobs]).without(&self.checked);
        let mut keys = unchecked.keys().peekable();
        while keys.peek().is_some() {
            let wave: Vec<BlobKey> = keys.by_ref().take(CHUNKS_PER_WAVE).collect();
            let decode = |key: &BlobKey| {
                survey.snapshot().blob(*key).and_then(|b| Chunk::decode(b, width, rows)).map(drop)
            };
            let results: Vec<_> =
                self.storage.workers.run(|| wave.par_iter().map(decode).collect());
            for (&key, result) in wave.iter().zip(results) {
                if let Err(cause) = split_damage(result)? {
                    let (left, lost) = Chunk::of_remains(key, &survey.remains(key), (width, rows));
                    // Blanks take no room once they are compressed.
                    survey.add(if lost.len() == rows {
                        encode_bytes(key, left.bytes())?
                    } else {
                        left.encode(key)?
                    });
                    self.damaged
                        .insert(key, (cause, ranges_of(lost.into_iter().map(|row| row as u64))));
                }
            }
            self.advance(wave.len() as u64)?;
        }
        Ok(())
    }

    /// The blobs of the tail log, each of which has whole rows.
    fn tail(&mut self, record: &ColumnRecord, width: Option<usize>) -> Result<Vec<Result<Chunk>>> {
        let blobs: ExtentSet = record.tail_log.iter().copied().collect();
        if blobs.len() > self.survey.root.blob_count {
            bail!(Corrupt, "it needs rows that the file does not keep");
        }
        self.advance(blobs.without(&self.checked).len())?;
        let read = |key| {
            let (mut part, blob) = (Chunk::new(width), self.survey.snapshot().blob(key)?);
            part.push_stored(&decode_bytes(blob)?).map(|()| part)
        };
        let keys = record.tail_log.iter().flat_map(|extent| extent.keys());
        keys.map(|key| split_damage(read(key))).collect()
    }

    /// The column up to its first damage.
    pub fn prefix(&mut self, record: &ColumnRecord, width: Option<usize>) -> Result<Mended> {
        let Mended { mut record, lost, cause } = self.check_chunks(record, width)?;
        if let Some(first) = lost.first() {
            record.runs.retain(|run| run.first_row <= first.start);
            if let Some(last) = record.runs.last_mut() {
                let chunks = (first.start - last.first_row) / u64::from(last.rows_per_chunk);
                last.blobs.end = last.blobs.start + chunks;
                record.tail_row = last.first_row + chunks * u64::from(last.rows_per_chunk);
                record.tail_chunk = last.first_chunk + chunks;
            }
            record.runs.retain(|run| run.blobs.len() > 0);
            record.tail_log.clear();
            return Ok(Mended { record, lost, cause });
        }
        let parts = self.tail(&record, width)?;
        let sound = parts.iter().take_while(|part| part.is_ok()).count();
        if sound < parts.len() {
            let keys = record.tail_log.iter().flat_map(|extent| extent.keys());
            record.tail_log = keys.take(sound).map(Extent::from).collect();
        }
        Ok(Mended { record, lost, cause: cause.or(parts.into_iter().find_map(Result::err)) })
    }

    /// How many rows a column has, or at least has if its tail is damaged.
    pub fn known_end(&mut self, record: &ColumnRecord, width: Option<usize>) -> Result<u64> {
        let sound = self.tail(record, width)?.into_iter().map_while(Result::ok);
        Ok(record.tail_row.saturating_add(sound.map(|part| part.rows() as u64).sum()))
    }

    /// Puts zeros in the lost rows. The column has `end` rows, or if not `is_exact`, is to be
    /// given that many.
    pub fn mend(
        &mut self,
        record: &ColumnRecord,
        width: Option<usize>,
        (end, is_exact): (u64, bool),
    ) -> Result<Mended> {
        let Mended { mut record, mut lost, mut cause } = self.check_chunks(record, width)?;
        let parts = self.tail(&record, width)?;

        if let Some(damage) = parts.iter().find_map(|part| part.as_ref().err()) {
            cause.get_or_insert_with(|| damage.clone());
            let front: Vec<&Chunk> = parts.iter().map_while(|part| part.as_ref().ok()).collect();
            // What follows the damage can be placed only by counting back from the end.
            let back = parts.iter().rev().map_while(|part| part.as_ref().ok());
            let back: Vec<&Chunk> = back.filter(|_| is_exact).collect();
            let rows = |parts: &[&Chunk]| parts.iter().map(|part| part.rows() as u64).sum::<u64>();
            let gap = record.tail_row + rows(&front)..end.saturating_sub(rows(&back));
            let missing = gap.end.checked_sub(gap.start).and_then(|rows| u32::try_from(rows).ok());
            let Some(missing) = missing.filter(|&rows| Chunk::can_hold(width, rows)) else {
                bail!(Corrupt, "a column's last rows do not lead to row {end}");
            };
            let blank = Chunk::blank(width, missing as usize);
            let all = front.into_iter().chain([&blank]).chain(back.into_iter().rev());
            let bytes = all.map(Chunk::bytes).collect::<Vec<_>>().concat();
            let key = BlobKey { series: self.storage.new_series(), index: 0 };
            self.survey.add(encode_bytes(key, &bytes)?);
            record.tail_log = vec![key.into()];
            lost.push(gap);
        }
        Ok(Mended { record, lost: merged(lost), cause })
    }
}
