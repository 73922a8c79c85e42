//! The stored form of everything but rows and logs. These layouts are the file format: to change
//! one, add a struct with a new [`Record::VERSION`] and keep reading the old.
//! `saved.rs` has what the fields mean.

use rkyv::rancor::Error as RkyvError;
use rkyv::util::AlignedVec;
use rkyv::with::Skip;
use rkyv::{Archive, Deserialize, Serialize};

use super::blob::{Blob, BlobKey};
use super::extents::Extent;
use super::format1;
use super::table_list::TableList;
use crate::model::{Attribute, Attributes, ImageFormat, Result, error};

pub(super) const ROOT_SERIES: u64 = 1;
pub(crate) const FIRST_DATA_SERIES: u64 = 16;

/// Each commit's root has a key of its own, which tells the newest from those left in free space.
pub(super) const fn root_key(commit: u64) -> BlobKey {
    BlobKey { series: ROOT_SERIES, index: commit }
}

/// The record of a checkpoint or of an import has a series to itself.
pub(crate) const fn record_key(series: u64) -> BlobKey {
    BlobKey { series, index: 0 }
}

pub(crate) trait Record: Sized {
    /// Stored as the blob's encoding.
    const VERSION: u8 = 1;
    fn to_bytes(&self) -> Result<Vec<u8>>;
    fn from_bytes(bytes: &[u8]) -> Result<Self>;

    fn to_blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        let bytes = self.to_bytes()?;
        Blob::new(key, Self::VERSION, bytes.len(), bytes.into())
    }
}

macro_rules! records {
    ($($record:ty $(: version $version:literal)?),*) => {$(
        impl Record for $record {
            $(const VERSION: u8 = $version;)?

            fn to_bytes(&self) -> Result<Vec<u8>> {
                let bytes = rkyv::to_bytes::<RkyvError>(self);
                let bytes = bytes.map_err(|cause| error!(InvalidInput, "cannot encode: {cause}"))?;
                Ok(bytes.into_vec())
            }

            fn from_bytes(bytes: &[u8]) -> Result<Self> {
                let mut aligned = AlignedVec::<16>::with_capacity(bytes.len());
                aligned.extend_from_slice(bytes);
                rkyv::from_bytes::<Self, RkyvError>(&aligned)
                    .map_err(|_| error!(Corrupt, "a record is malformed"))
            }
        }
    )*};
}

records!(
    RootRecord: version 2,
    CheckpointRecord: version 2,
    TableRecord,
    Vec<u64>,
    format1::RootRecord,
    format1::CheckpointRecord,
    ImportRecord,
    Vec<(String, AttributeRecord)>
);

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct RootRecord {
    pub epoch: u64,
    /// True from a writer's first transaction until its clean close.
    pub writer_is_open: bool,
    pub next_series: u64,
    /// How many other blobs the commit needs.
    pub blob_count: u64,
    /// A table's position is its number in step ids.
    #[rkyv(with = Skip)]
    pub tables: Vec<TableRecord>,
    /// What the file has in place of `tables`.
    pub table_list: TableList,
    /// The series of their records, oldest first.
    pub checkpoints: Vec<u64>,
    /// That of the tables as they were before the last restore.
    pub undo: Option<u64>,
    pub import: Option<u64>,
    /// That of the checkpoint that `resume` goes on from; `None` before a first run.
    pub resume_point: Option<u64>,
    /// The client of a server that is the run, so that it still is after the server restarts.
    pub run_client: Option<u128>,
    pub lineage: LineageRecord,
}

/// Which database this is, so that a backup replaces only an earlier one of it.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct LineageRecord {
    /// Random, and shared with its backups. `None` in a file of format 1.
    pub identity: Option<u64>,
    /// A hash of the path at which it was last changed. A copy elsewhere is a database of its own.
    pub place: u64,
    /// True until the first change, which makes it a database of its own.
    pub is_backup: bool,
    /// For a backup, the last commit in which the original had blanked rows.
    pub originals_scrub: u64,
    /// The backups and copies that it has grown from: each one's identity, and its root's `next_series`.
    pub ancestors: Vec<(u64, u64)>,
}

#[derive(Archive, Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) enum CheckpointKind {
    /// Made by the command, by an adapter, or to set steps aside. No run resumes from it.
    #[default]
    Outside,
    /// Made by `resume`, before the trainer had any state.
    Initial,
    Trainer,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct CheckpointRecord {
    pub name: String,
    pub created_unix_millis: u64,
    pub kind: CheckpointKind,
    /// Whether `keep_last` counts and deletes it.
    pub is_rotated: bool,
    /// The root's, once this was made.
    pub resume_point: Option<u64>,
    #[rkyv(with = Skip)]
    pub tables: Vec<TableRecord>,
    /// What the file has in place of `tables`.
    pub table_list: TableList,
    /// The number of each table, unless they are all there in order.
    pub numbers: Vec<u32>,
    pub state: Extent,
    pub state_len: u64,
    /// What `resume` gives if it goes on from here: `state`, or that of the resume point of the time.
    pub run_state: Option<Extent>,
}

/// Format 1 has the same layout, with `()` for what has been added.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct TableRecord<Added = AddedRecord> {
    /// Empty once it has been deleted.
    pub name: String,
    pub settings: SettingsRecord,
    /// `None` until there is a schema.
    pub rows: Option<RowsRecord>,
    pub events: LogRecord,
    pub priorities: PrioritiesRecord,
    pub oldest: u64,
    pub head: u64,
    pub fillers_due: Vec<u32>,
    pub stamp: u128,
    pub source: Option<SourceRecord>,
    pub samplers: Vec<(String, SamplerRecord)>,
    pub moved: MovedRecord,
    pub flow: FlowRecord,
    /// How often each step has been sampled, if that is limited.
    pub times_sampled: LogRecord,
    /// When each step's priority was set, by a clock that runs only for tables with heaps.
    pub touches: LogRecord,
    pub touch_clock: Option<u64>,
    pub clients: Vec<(u128, ClientRecord)>,
    pub added: Added,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct AddedRecord {
    pub outside_mark: u64,
    /// The setting: a field or a group of them, and one of the [`IMAGE_FORMATS`].
    pub images: Vec<(String, u8)>,
    pub attributes: Extent,
    /// Those of the fields that have been added.
    pub defaults: Vec<(String, Vec<u8>)>,
    /// Earlier stamps whose steps are still as they were, each with its head.
    pub grown_from: Vec<(u128, u64)>,
    pub broken: BrokenRecord,
}

/// Covers the episodes that hold a removed step. Each bit stands for `per_bit`, from `first` on.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct BrokenRecord {
    pub(in crate::storage) first: u64,
    pub(in crate::storage) per_bit: u64,
    pub(in crate::storage) bits: Vec<u8>,
}

/// By their stored numbers.
pub(crate) const IMAGE_FORMATS: [ImageFormat; 2] = [ImageFormat::Jpeg, ImageFormat::Png];

pub(crate) fn number_of(format: ImageFormat) -> u8 {
    IMAGE_FORMATS.iter().take_while(|&&other| other != format).count() as u8
}

/// The steps and episodes that the last repack gave new numbers, from these on.
#[derive(Archive, Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct MovedRecord {
    pub(in crate::storage) first_step: u64,
    pub(in crate::storage) first_episode: u64,
    pub(in crate::storage) steps: u64,
    /// A `u64` for each of the steps, and then for each of the episodes.
    pub(in crate::storage) ids: Extent,
}

#[derive(Archive, Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct FlowRecord {
    pub inserted: u64,
    pub sampled: u64,
}

#[derive(Archive, Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ClientRecord {
    pub seat: u32,
    pub sequence: u64,
    pub result: [u64; 2],
    pub refused: u64,
    pub vanished_unix_seconds: Option<u64>,
}

#[derive(Archive, Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct SourceRecord {
    pub path: String,
    pub table: String,
    pub stamp: u128,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct SettingsRecord {
    pub capacity: Option<u64>,
    /// From 0 up: FIFO, LIFO, min-heap, max-heap, uniform and prioritized.
    pub remover: u8,
    pub remover_alpha: f64,
    pub max_times_sampled: Option<u32>,
    pub limiter: Option<LimiterRecord>,
    pub splits_discontinuities: bool,
    pub new_steps_get_live_maximum: bool,
    /// Sorted. Each is a field, or a group of them.
    pub mutable: Vec<String>,
}

#[derive(Archive, Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct LimiterRecord {
    pub samples_per_insert: f64,
    pub min_size: u64,
    pub least_lead: f64,
    pub most_lead: f64,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct RowsRecord {
    pub(in crate::storage) fields: Vec<FieldRecord>,
    pub(in crate::storage) next_was_given: bool,
    pub(in crate::storage) steps: Vec<ColumnRecord>,
    pub(in crate::storage) finals: Vec<ColumnRecord>,
    /// The log of the next values of each open episode's last step.
    pub(in crate::storage) pending: Extent,
    pub(in crate::storage) overlays: Vec<OverlayRecord>,
}

/// The overwritten values of one field. From `start` on, a later row overrides an earlier one.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct OverlayRecord {
    pub field: u32,
    pub start: u64,
    pub values: ColumnRecord,
    /// Each row's step, as a `u64`.
    pub owners: ColumnRecord,
}

#[derive(Archive, Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct FieldRecord {
    /// Empty for the bytes that a dropped field has left in a column that it shared.
    pub name: String,
    pub dtype: u8,
    pub shape: Vec<u64>,
    pub has_next: bool,
    /// 0 for plain values, and 1 for items that are pixels, an image file or a frame of a video. From
    /// 2 on the same, where pixels become files of one of the [`IMAGE_FORMATS`].
    pub encoding: u8,
    /// Fields with the same number share a column, side by side in schema order.
    pub group: u32,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ColumnRecord {
    pub runs: Vec<Run>,
    /// The row and chunk numbers at which the unsealed rows start.
    pub tail_row: u64,
    pub tail_chunk: u64,
    /// Blobs that, joined, are the unsealed rows.
    pub tail_log: Vec<Extent>,
    /// 0 until the first rows have shown what suits them.
    pub rows_per_chunk: u32,
}

/// Consecutive chunks of equal length under consecutive keys.
#[derive(Archive, Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Run {
    pub first_row: u64,
    pub first_chunk: u64,
    pub rows_per_chunk: u32,
    pub blobs: Extent,
}

/// A column of bytes, and where to start reading it.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct LogRecord {
    pub(in crate::storage) bytes: ColumnRecord,
    pub(in crate::storage) start: u64,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct PrioritiesRecord {
    pub(in crate::storage) log: LogRecord,
    /// The log offset at which the current pass of restating began.
    pub(in crate::storage) pass_start: u64,
    /// The steps that this pass has still to restate.
    pub(in crate::storage) pass_next: u64,
    pub(in crate::storage) pass_end: u64,
    pub(in crate::storage) largest_seen: f32,
}

#[derive(Archive, Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct SamplerRecord {
    pub seed: u64,
    pub batches: u64,
    pub initial_beta: f64,
    pub beta: f64,
    pub shuffle: ShuffleRecord,
}

#[derive(Archive, Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ShuffleRecord {
    pub round: u64,
    pub start: u64,
    pub end: u64,
    pub visited: u64,
}

/// An import that is staged but not published.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ImportRecord {
    /// A hash of the table, the schema and the sources' contents.
    pub identity: u128,
    pub rows: RowsRecord,
    pub events: LogRecord,
    /// An `f32` for each step, NaN for the table's default; empty if no source has priorities.
    pub priorities: LogRecord,
    /// An entry for each source begun.
    pub sources: Vec<ProgressRecord>,
}

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ProgressRecord {
    pub part: u64,
    pub row: u64,
    pub steps: u64,
    pub episodes: u64,
    pub splits: u64,
    pub cuts: u64,
    pub described: u64,
    pub open_steps: u64,
    pub open_key: Vec<u8>,
    pub warnings: Vec<(String, u64)>,
}

impl ColumnRecord {
    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        self.runs.iter().map(|run| run.blobs).chain(self.tail_log.iter().copied())
    }
}

impl RowsRecord {
    pub fn columns(&self) -> impl Iterator<Item = &ColumnRecord> {
        let overlays = self.overlays.iter().flat_map(|overlay| [&overlay.values, &overlay.owners]);
        self.steps.iter().chain(&self.finals).chain(overlays)
    }

    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        self.columns().flat_map(ColumnRecord::extents).chain([self.pending])
    }
}

impl TableRecord {
    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        let logs = [&self.events, &self.priorities.log, &self.times_sampled, &self.touches];
        let logs = logs.into_iter().flat_map(|log| log.bytes.extents());
        self.rows
            .iter()
            .flat_map(RowsRecord::extents)
            .chain(logs)
            .chain([self.moved.ids, self.added.attributes])
    }
}

impl CheckpointRecord {
    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        self.tables.iter().flat_map(TableRecord::extents).chain([self.state]).chain(self.run_state)
    }
}

impl ImportRecord {
    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        let logs = self.events.bytes.extents().chain(self.priorities.bytes.extents());
        self.rows.extents().chain(logs)
    }
}

/// Mirrors [`Attribute`], so that the public type can grow without moving the format.
#[derive(Archive, Deserialize, Serialize)]
enum AttributeRecord {
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
}

macro_rules! mirror {
    ($value:expr, $from:ident => $to:ident) => {
        match $value {
            $from::Bool(value) => $to::Bool(value),
            $from::Int(value) => $to::Int(value),
            $from::Float(value) => $to::Float(value),
            $from::Text(value) => $to::Text(value),
            $from::Bytes(value) => $to::Bytes(value),
        }
    };
}

/// An episode's attributes, as the episode log and the index hold them.
pub fn encode_attributes(attributes: &Attributes) -> Result<Vec<u8>> {
    let entries = attributes.clone().into_iter();
    let entries = entries.map(|(name, v)| (name, mirror!(v, Attribute => AttributeRecord)));
    entries.collect::<Vec<_>>().to_bytes()
}

pub fn decode_attributes(bytes: &[u8]) -> Result<Attributes> {
    let entries = Vec::<(String, AttributeRecord)>::from_bytes(bytes)?.into_iter();
    Ok(entries.map(|(name, v)| (name, mirror!(v, AttributeRecord => Attribute))).collect())
}
