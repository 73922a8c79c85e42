//! Blanking the rows that no table or checkpoint needs, in blobs that also have rows that one does.
//! Such a blob keeps its key, so no record changes. The rows of an episode log are its bytes, and
//! attributes that are all zeros read as none.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::chunk::{Chunk, decode_bytes, encode_bytes};
use super::column::NO_ROW;
use super::journal::EventLog;
use super::recovery::{includes, merged, ranges_of};
use super::rows::{Layout, Packing, Rows};
use super::shared::Storage;
use super::store::records::{ColumnRecord, TableRecord};
use super::store::{Blob, BlobKey, Extent, ExtentSet, Snapshot};
use crate::index::{Episodes, Event, Index};
use crate::model::Result;

#[derive(Clone, Copy)]
enum Kind {
    /// Of this width.
    Rows(Option<usize>),
    Log,
}

struct Suspect {
    first_row: u64,
    width: Option<usize>,
    /// `None` for what is stored as bytes: a part of a tail, or a chunk of a log.
    rows: Option<usize>,
}

/// The same bytes of each of some rows.
struct Parts {
    rows: Vec<Range<u64>>,
    bytes: Vec<Range<usize>>,
}

#[derive(Default)]
pub(super) struct Scrubber {
    /// For each series, the rows that are needed of it.
    needed: BTreeMap<u64, Vec<Range<u64>>>,
    /// For each series, the rows of which only some fields are needed: the next values of live
    /// steps, or those that have not been dropped.
    partly_needed: BTreeMap<u64, Vec<Parts>>,
    /// The blobs that have a row which some record does not need.
    suspects: BTreeMap<BlobKey, Suspect>,
    /// How many rows each part of a tail has.
    part_rows: BTreeMap<BlobKey, u64>,
}

impl Scrubber {
    pub fn note_table(
        &mut self,
        table: &TableRecord,
        storage: &Arc<Storage>,
        at: &Snapshot<'_>,
    ) -> Result<()> {
        let Some(record) = &table.rows else { return Ok(()) };
        let (mut index, mut rows) =
            (Index::starting_at(table.oldest), Rows::for_record(storage, record, &[])?);
        let (mut described, mut places) = (Vec::new(), Vec::new());
        let replay = |event: Event<'_>| {
            index.replay(event, table.head)?;
            if let Event::Describe { age, count, .. } = event {
                let first = index.episodes.next_episode - age;
                described.push(first..first + count);
            }
            Ok(())
        };
        EventLog::new(storage)
            .catch_up_locating(&table.events, at, replay, |bytes| places.push(bytes))?;
        index.evict(|all| table.oldest.saturating_sub(all.oldest));
        rows.catch_up(record, table.oldest..table.head, at)?;

        let all = &index.episodes;
        let needed = needed_of_log(all, table.events.start, described.into_iter().zip(places));
        self.note_column(&table.events.bytes, Kind::Log, &needed, at)?;

        let (live, following) = (live_steps(all), following_steps(all));
        let (layout, finals) = (&rows.layout, needed_finals(all));
        let mut needed = Vec::new();
        for (number, column) in record.steps.iter().enumerate() {
            let [own, next] = [(&live, false), (&following, true)].map(|(rows, only_next)| {
                self.note_fields((layout, &layout.steps, number), column, only_next, rows)
            });
            needed.push(merged([own, next].concat()));
        }
        for (number, column) in record.finals.iter().enumerate() {
            needed.push(
                self.note_fields((layout, &layout.finals, number), column, true, &finals).into(),
            );
        }
        for overlay in &rows.overlays {
            let mut newest: Vec<u64> = all.steps().map(|step| overlay.row_of(step)).collect();
            newest.sort_unstable();
            let newest = ranges_of(newest.into_iter().take_while(|&row| row != NO_ROW));
            // Which step each row is for must stay, since it is read at every open.
            needed.extend([newest, Vec::from_iter(std::iter::once(0..u64::MAX))]);
        }
        let mut columns = rows.layout.columns_of(record).zip(&needed);
        columns.try_for_each(|((column, width), needed)| {
            self.note_column(column, Kind::Rows(width), needed, at)
        })
    }

    /// Notes that a column's fields are needed of `rows`, or only those with next values. Returns
    /// the rows if that is all that they have.
    fn note_fields<'a>(
        &mut self,
        (layout, packing, number): (&Layout, &Packing, usize),
        column: &ColumnRecord,
        only_next: bool,
        rows: &'a [Range<u64>],
    ) -> &'a [Range<u64>] {
        let (fields, packed) = (layout.schema.stored(), &packing.columns[number]);
        let chosen = packed.fields.iter().filter(|&&field| fields[field].has_next || !only_next);
        if chosen.clone().count() == packed.fields.len() && !packed.has_gaps {
            return rows;
        }
        let bytes = |&field: &usize| {
            let start = packing.cells[field]?.offset;
            Some(start..start + fields[field].stored_width()?)
        };
        let bytes = Vec::from_iter(chosen.filter_map(bytes));
        let series = BTreeSet::from_iter(column.extents().map(|extent| extent.series));
        for series in series.into_iter().filter(|_| !bytes.is_empty()) {
            let all = self.partly_needed.entry(series).or_default();
            match all.iter_mut().find(|parts| parts.bytes == bytes) {
                Some(parts) => parts.rows = merged([&parts.rows, rows].concat()),
                None => all.push(Parts { rows: rows.into(), bytes: bytes.clone() }),
            }
        }
        &[]
    }

    fn note_column(
        &mut self,
        column: &ColumnRecord,
        kind: Kind,
        needed: &[Range<u64>],
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        let width = if let Kind::Rows(width) = kind { width } else { Some(1) };
        for run in &column.runs {
            let rows = u64::from(run.rows_per_chunk);
            let all = run.first_row..run.first_row + rows * run.blobs.len();
            for gap in self.note_rows(run.blobs.series, all, needed) {
                for chunk in
                    (gap.start - run.first_row) / rows..(gap.end - run.first_row).div_ceil(rows)
                {
                    let key = BlobKey { series: run.blobs.series, index: run.blobs.start + chunk };
                    let first_row = run.first_row + chunk * rows;
                    let rows = matches!(kind, Kind::Rows(_)).then_some(rows as usize);
                    self.suspects.insert(key, Suspect { first_row, width, rows });
                }
            }
        }
        let mut first_row = column.tail_row;
        for key in column.tail_log.iter().flat_map(|extent| extent.keys()) {
            let count = || Ok(tail_part(snapshot.blob(key)?, width)?.rows() as u64);
            let rows: Result<u64> = self.part_rows.get(&key).copied().map_or_else(count, Ok);
            let end = first_row + *self.part_rows.entry(key).or_insert(rows?);
            if !self.note_rows(key.series, first_row..end, needed).is_empty() {
                self.suspects.insert(key, Suspect { first_row, width, rows: None });
            }
            first_row = end;
        }
        Ok(())
    }

    /// Notes which of `rows` are `needed`, and returns the others.
    fn note_rows(
        &mut self,
        series: u64,
        rows: Range<u64>,
        needed: &[Range<u64>],
    ) -> Vec<Range<u64>> {
        let later = needed[needed.partition_point(|range| range.end <= rows.start)..].iter();
        let (mut gaps, mut start) = (Vec::new(), rows.start);
        for range in later.take_while(|range| range.start < rows.end) {
            let within = range.start.max(rows.start)..range.end.min(rows.end);
            gaps.push(std::mem::replace(&mut start, within.end)..within.start);
            self.needed.entry(series).or_default().push(within);
        }
        gaps.push(start..rows.end);
        merged(gaps)
    }

    /// The blobs that [`Self::scrub`] would change. It comes after all tables have been noted.
    pub fn stale_blobs(&mut self, snapshot: &Snapshot<'_>) -> Result<ExtentSet> {
        self.needed.values_mut().for_each(|rows| *rows = merged(std::mem::take(rows)));
        let mut stale = Vec::new();
        for &key in self.suspects.keys() {
            let blob = snapshot.blob(key)?;
            stale.extend(
                (self.scrub(blob.clone())?.content != blob.content).then_some(Extent::from(key)),
            );
        }
        Ok(stale.into_iter().collect())
    }

    pub fn scrub(&self, blob: Blob<'static>) -> Result<Blob<'static>> {
        let key = blob.key();
        let Some(&Suspect { first_row, width, rows }) = self.suspects.get(&key) else {
            return Ok(blob);
        };
        let blank = |chunk| self.blank(chunk, key.series, first_row);
        match rows {
            Some(rows) => {
                let chunk = blank(Chunk::decode(blob, width, rows)?)?;
                chunk.to_frames().unwrap_or(chunk).encode(key)
            }
            None => Ok(encode_bytes(key, blank(tail_part(blob, width)?)?.bytes())?.into_owned()),
        }
    }

    /// The same rows, plain, with only what is needed of them.
    fn blank(&self, chunk: Chunk, series: u64, first_row: u64) -> Result<Chunk> {
        let needed = self.needed.get(&series).map_or(&[][..], Vec::as_slice);
        let whole_rows = chunk.with_only(|row| includes(needed, first_row + row as u64));
        let Some((all, width)) = self.partly_needed.get(&series).zip(chunk.width()) else {
            return Ok(whole_rows);
        };
        let mut bytes = whole_rows.bytes().to_vec();
        for parts in all {
            let partly = chunk.with_only(|row| includes(&parts.rows, first_row + row as u64));
            for (kept, row) in bytes.chunks_mut(width).zip(partly.bytes().chunks(width)) {
                for at in parts.bytes.iter().cloned().flatten().filter(|&at| at < width) {
                    kept[at] |= row[at];
                }
            }
        }
        let mut blanked = Chunk::new(Some(width));
        blanked.push_stored(&bytes).map(|()| blanked)
    }
}

fn tail_part(blob: Blob<'_>, width: Option<usize>) -> Result<Chunk> {
    let mut part = Chunk::new(width);
    part.push_stored(&decode_bytes(blob)?).map(|()| part)
}

/// All of an episode log from `start` on, but for attributes that have been replaced, or whose
/// episodes have gone. `described` has the episodes and the bytes of each entry for attributes.
fn needed_of_log(
    all: &Episodes,
    start: u64,
    described: impl Iterator<Item = (Range<u64>, Range<u64>)>,
) -> Vec<Range<u64>> {
    let described = Vec::from_iter(described);
    // Only an entry for one episode replaces an earlier one.
    let for_one = described.iter().filter(|(ids, _)| ids.end - ids.start == 1);
    let newest = BTreeMap::from_iter(for_one.map(|(ids, bytes)| (ids.start, bytes.start)));
    let (mut needed, mut from) = (Vec::new(), start);
    for (ids, bytes) in &described {
        let is_replaced = |id: u64| newest.get(&id).is_some_and(|&other| other > bytes.start);
        if !ids.clone().any(|id| (all.live_len(id) > 0 || all.is_open(id)) && !is_replaced(id)) {
            needed.push(std::mem::replace(&mut from, bytes.end)..bytes.start);
        }
    }
    needed.push(from..u64::MAX);
    needed
}

fn live_steps(all: &Episodes) -> Vec<Range<u64>> {
    if all.has_holes() { ranges_of(all.steps()) } else { merged(Vec::from_iter([all.held()])) }
}

/// The removed steps that have the next values of live ones.
fn following_steps(all: &Episodes) -> Vec<Range<u64>> {
    let broken_off = all.stretches().filter(|stretch| stretch.is_broken_off);
    ranges_of(broken_off.map(|s| all.step_at(all.episode(s.episode), s.indexes().end)))
}

fn needed_finals(all: &Episodes) -> Vec<Range<u64>> {
    let ended = all.stretches().filter(|s| s.outline.has_next && s.outline.end.is_some());
    ranges_of(ended.map(|stretch| all.final_row(all.episode(stretch.episode))))
}
