//! What each field takes in the file, by the blobs of its column in the last commit.

use std::cmp::Reverse;

use super::chunk::{Chunk, decode_bytes};
use super::commit::Commit;
use super::rows::Layout;
use super::saved::SourceName;
use super::shared::Storage;
use super::store::records::{ColumnRecord, RootRecord, RowsRecord, TableRecord};
use super::store::{Blob, BlobKey, Snapshot, Store};
use crate::model::schema::NEXT_PREFIX;
use crate::model::{Advance, Context, Field, Result};

/// The blobs that are read of one table. The size of the others is estimated from them.
const BUDGET_BYTES: u64 = 512 << 20;
/// A blob that compresses to nothing still has to be found.
const LEAST_BLOB_BYTES: u64 = 16 << 10;
/// What a chunk puts before each string.
const LENGTH_BYTES: u64 = 4;

#[derive(Default)]
pub struct Footprint {
    /// The largest first.
    pub parts: Vec<FieldFootprint>,
    /// Whether chunks still hold steps that have been removed.
    pub holds_removed_steps: bool,
    /// For each column of steps.
    pub rows: Vec<RowSize>,
}

/// What reading a column's steps decodes.
pub struct RowSize {
    /// For each step, over the whole table.
    pub mean_bytes: u64,
    /// Where rows vary, the size of a value that is not in the column: the default, or the mean
    /// of the updates if that is greater.
    pub apart_bytes: u64,
}

pub struct FieldFootprint {
    pub holding: Holding,
    pub disk_bytes: u64,
    /// As plain arrays; 0 for what is not a field.
    pub raw_bytes: u64,
    /// Whether it is a share, by width, of a column that it has with other fields.
    pub is_shared: bool,
    pub is_estimate: bool,
}

pub enum Holding {
    Field(String),
    FinalValues(String),
    Overwritten(String),
    /// The gaps in columns that dropped fields shared with others.
    Dropped,
    EpisodeLog,
    PriorityLog,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    rows: u64,
    disk_bytes: u64,
    decoded_bytes: u64,
    is_estimate: bool,
}

/// Measures columns, and shares the budget among them.
struct Scales<'a> {
    layout: &'a Layout,
    footprint: Footprint,
    columns: usize,
    done: usize,
    bytes_left: u64,
    advance: Advance<'a>,
}

impl Footprint {
    /// For the table of this name, whose steps may be in a `source`.
    pub(crate) fn measure(
        storage: &Storage,
        (name, layout, source): (&str, &Layout, Option<&SourceName>),
        advance: Advance<'_>,
    ) -> Result<Self> {
        let (Commit { snapshot: own, root }, footprint) =
            (storage.lasting_commit()?, Self::default());
        let Some(record) = find(root, name) else { return Ok(footprint) };
        let columns = layout.steps.columns.len() + layout.finals.columns.len() + 2;
        let mut scales =
            Scales { layout, footprint, columns, done: 0, bytes_left: BUDGET_BYTES, advance };
        let size = scales.weigh(&record.priorities.log.bytes, Some(1), &own)?;
        scales.footprint.parts.push(size.into_part(Holding::PriorityLog));
        match source {
            None => scales.add_steps(&record, &own)?,
            Some(source) => {
                let mut measure = || {
                    let store = Store::open_reader(source.path.as_ref())?;
                    let theirs = store.lasting_snapshot()?;
                    let Some(record) = find(theirs.root()?, &source.table) else { return Ok(()) };
                    scales.add_steps(&record, &theirs)
                };
                measure().at(|| format!("its source {}", source.path))?
            }
        }
        let mut footprint = scales.footprint;
        footprint.parts.retain(|part| part.disk_bytes + part.raw_bytes > 0);
        footprint.parts.sort_by_key(|part| Reverse(part.disk_bytes));
        Ok(footprint)
    }
}

fn find(root: RootRecord, name: &str) -> Option<TableRecord> {
    root.tables.into_iter().find(|table| table.name == name)
}

fn scaled(bytes: u64, times: u64, over: u64) -> u64 {
    (bytes as f64 * times as f64 / over.max(1) as f64).round() as u64
}

impl RowSize {
    /// Of the `held` steps, those that the column lacks are older than its field.
    fn new(size: Weight, width: Option<usize>, fields: &[&Field], held: u64) -> Self {
        if let Some(width) = width {
            return Self { mean_bytes: width as u64, apart_bytes: 0 };
        }
        let default = fields.first().and_then(|field| field.default.as_ref());
        let apart_bytes = default.map_or(0, |default| default.len() as u64);
        let bytes = size.decoded_bytes + apart_bytes * held.saturating_sub(size.rows);
        Self { mean_bytes: bytes / held.max(size.rows).max(1), apart_bytes }
    }
}

impl Weight {
    fn add(&mut self, blob: &Blob<'_>) {
        self.disk_bytes += (blob.content.len() as u64) << u8::from(blob.key().has_spare());
        self.decoded_bytes += u64::from(blob.decoded_len);
    }

    fn into_part(self, holding: Holding) -> FieldFootprint {
        let Self { disk_bytes, is_estimate, .. } = self;
        FieldFootprint { holding, disk_bytes, raw_bytes: 0, is_shared: false, is_estimate }
    }
}

impl Scales<'_> {
    fn add_steps(&mut self, record: &TableRecord, snapshot: &Snapshot<'_>) -> Result<()> {
        let (log, layout) = (self.weigh(&record.events.bytes, Some(1), snapshot)?, self.layout);
        self.footprint.parts.push(log.into_part(Holding::EpisodeLog));
        // A restore may have come in between.
        let is_current = |rows: &&RowsRecord| rows.fields == layout.to_records();
        let Some(rows) = record.rows.as_ref().filter(is_current) else { return Ok(()) };
        let fields = layout.schema.stored();
        let members = |numbers: &[usize]| numbers.iter().map(|&n| &fields[n]).collect::<Vec<_>>();
        let held = record.head.saturating_sub(record.oldest);
        for (column, stored) in layout.steps.columns.iter().zip(&rows.steps) {
            let size = self.weigh(stored, column.width, snapshot)?;
            self.footprint.holds_removed_steps |= size.rows > held;
            let members = members(&column.fields);
            self.footprint.rows.push(RowSize::new(size, column.width, &members, held));
            self.share_out(size, (&members, column.width), |name| Holding::Field(name.into()));
        }
        for (column, stored) in layout.finals.columns.iter().zip(&rows.finals) {
            let size = self.weigh(stored, column.width, snapshot)?;
            let holding = |name: &str| Holding::FinalValues(format!("{NEXT_PREFIX}{name}"));
            self.share_out(size, (&members(&column.fields), column.width), holding);
        }
        for overlay in &rows.overlays {
            let Some(field) = fields.get(overlay.field as usize) else { continue };
            let mut size =
                self.weigh(&overlay.values, field.width().map(|w| w.max(1)), snapshot)?;
            size.disk_bytes += self.weigh(&overlay.owners, Some(1), snapshot)?.disk_bytes;
            if let (None, Some(cell)) = (field.width(), layout.steps.cells[overlay.field as usize])
                && let Some(rows) = self.footprint.rows.get_mut(cell.column)
            {
                rows.mean_bytes += size.decoded_bytes / held.max(size.rows).max(1);
                rows.apart_bytes = rows.apart_bytes.max(size.decoded_bytes / size.rows.max(1));
            }
            self.share_out(size, (&[field], None), |name| Holding::Overwritten(name.into()));
        }
        Ok(())
    }

    fn share_out(
        &mut self,
        size: Weight,
        (fields, row_bytes): (&[&Field], Option<usize>),
        holding: impl Fn(&str) -> Holding,
    ) {
        let used: usize = fields.iter().filter_map(|field| field.width()).sum();
        let row_bytes = row_bytes.unwrap_or(used);
        let share = |width: usize| scaled(size.disk_bytes, width as u64, row_bytes as u64);
        if used < row_bytes {
            let parts = &mut self.footprint.parts;
            let known = parts.iter().position(|part| matches!(part.holding, Holding::Dropped));
            let part = match known {
                Some(known) => &mut parts[known],
                None => parts.push_mut(Weight::default().into_part(Holding::Dropped)),
            };
            part.disk_bytes += share(row_bytes - used);
            part.is_estimate |= size.is_estimate;
            part.is_shared = true;
        }
        for field in fields {
            let mut part = size.into_part(holding(&field.name));
            part.raw_bytes = match field.width() {
                Some(width) => size.rows.saturating_mul(width as u64),
                None => size.decoded_bytes.saturating_sub(LENGTH_BYTES * size.rows),
            };
            if let Some(width) = field.width().filter(|&width| width < row_bytes) {
                part.disk_bytes = share(width);
                part.is_shared = true;
            }
            self.footprint.parts.push(part);
        }
    }

    fn weigh(
        &mut self,
        column: &ColumnRecord,
        width: Option<usize>,
        snapshot: &Snapshot<'_>,
    ) -> Result<Weight> {
        (self.advance)((self.done as f64 / self.columns as f64).min(1.0))?;
        // Mutable fields have further columns, so some is always kept back.
        let budget = self.bytes_left / self.columns.saturating_sub(self.done).max(2) as u64;
        self.done += 1;
        let mut ends = Vec::new();
        for run in &column.runs {
            ends.push(ends.last().unwrap_or(&0) + run.blobs.len());
        }
        let chunks = ends.last().copied().unwrap_or(0);
        let (mut size, mut seen, mut spent) = (Weight::default(), 0, 0);
        for chunk in scattered(chunks) {
            let number = ends.partition_point(|&end| end <= chunk);
            let blobs = column.runs[number].blobs;
            let index = blobs.end - (ends[number] - chunk);
            let blob = snapshot.blob(BlobKey { series: blobs.series, index })?;
            size.add(&blob);
            (seen, spent) = (seen + 1, spent + LEAST_BLOB_BYTES.max(blob.content.len() as u64));
            if spent >= budget {
                break;
            }
        }
        self.bytes_left = self.bytes_left.saturating_sub(spent);
        size.disk_bytes = scaled(size.disk_bytes, chunks, seen);
        size.decoded_bytes = scaled(size.decoded_bytes, chunks, seen);
        size.is_estimate = seen < chunks;

        let mut tail = Chunk::new(width);
        for key in column.tail_log.iter().flat_map(|extent| extent.keys()) {
            let blob = snapshot.blob(key)?;
            size.add(&blob);
            tail.push_stored(&decode_bytes(blob)?)?;
        }
        let sealed = column.runs.first().map_or(0, |run| column.tail_row - run.first_row);
        Ok(Weight { rows: sealed + tail.rows() as u64, ..size })
    }
}

/// The numbers below `count`, in an order of which any beginning is evenly spread.
fn scattered(count: u64) -> impl Iterator<Item = u64> {
    let all = count.max(2).next_power_of_two();
    let mirrored = move |number: u64| number.reverse_bits() >> (u64::BITS - all.ilog2());
    (0..all).map(mirrored).filter(move |&number| number < count)
}
