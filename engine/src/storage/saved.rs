//! The plain values that cross the storage seam, and their conversion to and from stored records.

use std::ops::Range;
use std::sync::Arc;

use super::shared::Storage;
use super::store::Extent;
use super::store::records::{
    AddedRecord, BrokenRecord, ClientRecord, FlowRecord, IMAGE_FORMATS, LimiterRecord, LogRecord,
    MovedRecord, PrioritiesRecord, ProgressRecord, RowsRecord, SamplerRecord, SettingsRecord,
    ShuffleRecord, SourceRecord, TableRecord, number_of,
};
use super::store::{ExtentSet, Snapshot};
use crate::model::limits::MAX_LIVE_STEPS;
use crate::model::{
    Context, DefaultPriority, MAX_STEPS, OnDiscontinuity, RateLimiter, Remover, Result, Settings,
    bail,
};

/// A table at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SavedTable {
    /// Empty if it has been deleted.
    pub name: String,
    /// Its position in the database, if it has been read with the others.
    pub number: usize,
    pub settings: Settings,
    /// From the first live step to the next to be written.
    pub held: Range<u64>,
    /// Equal stamps mean equal steps, in whichever file.
    pub stamp: u128,
    /// Earlier stamps whose steps are still as they were, each with its head.
    pub grown_from: Vec<(u128, u64)>,
    /// Those of the fields that have been added.
    pub defaults: Vec<(String, Vec<u8>)>,
    /// For an attached table, where its rows and its episode log are.
    pub source: Option<SourceName>,
    /// Streams whose next row under next-step autoreset is a filler.
    pub fillers_due: Vec<u32>,
    pub samplers: Vec<(String, Cursor)>,
    pub flow: Flow,
    pub touch_clock: Option<u64>,
    /// A restore leaves these alone.
    pub clients: Vec<(u128, ClientSeat)>,
    /// Gets a new value when the table is changed from outside the run.
    pub outside_mark: u64,
    /// Only `salvage` reads it.
    pub broken: BrokenRecord,
    // Where the contents are. Each is for the `catch_up` of what has captured it.
    pub rows: Option<RowsRecord>,
    pub events: LogRecord,
    pub moved: MovedRecord,
    pub priorities: PrioritiesRecord,
    pub times_sampled: LogRecord,
    pub touches: LogRecord,
    pub attributes: Extent,
}

/// A saved table, with the file and the commit that have its contents.
#[derive(Clone, Copy)]
pub(crate) struct TableInFile<'a> {
    pub saved: &'a SavedTable,
    pub storage: &'a Arc<Storage>,
    pub snapshot: &'a Snapshot<'a>,
}

/// Defines a value with the same fields as its record, and the conversions between them.
macro_rules! stored_as {
    ($(
        $(#[$about:meta])*
        $visibility:vis struct $value:ident as $record:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq)]
        $visibility struct $value {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl From<$record> for $value {
            fn from(record: $record) -> Self {
                Self { $($field: record.$field.into(),)* }
            }
        }

        impl From<$value> for $record {
            fn from(value: $value) -> Self {
                Self { $($field: value.$field.into(),)* }
            }
        }
    )*};
}

stored_as! {
    /// Where a sampler is in its sequence of batches.
    #[derive(Copy)]
    pub(crate) struct Cursor as SamplerRecord {
        seed: u64,
        batches: u64,
        initial_beta: f64,
        beta: f64,
        shuffle: Shuffle,
    }

    /// Progress through a permutation of the steps `start..end`.
    #[derive(Copy)]
    pub(crate) struct Shuffle as ShuffleRecord {
        round: u64,
        start: u64,
        end: u64,
        visited: u64,
    }

    /// What a rate limiter counts.
    #[derive(Copy)]
    pub(crate) struct Flow as FlowRecord {
        inserted: u64,
        sampled: u64,
    }

    /// A client of a server that has written to the table.
    #[derive(Copy)]
    pub(crate) struct ClientSeat as ClientRecord {
        /// Which block of streams is its own.
        seat: u32,
        /// The number of its last write that has been made or held back, and what that returned.
        sequence: u64,
        result: [u64; 2],
        /// The number of its last write that has been refused or held back.
        refused: u64,
        /// When it was found to have vanished.
        vanished_unix_seconds: Option<u64>,
    }

    /// A table of another file, with the stamp that it must have.
    pub(crate) struct SourceName as SourceRecord {
        path: String,
        table: String,
        stamp: u128,
    }

    /// How far a bulk write has come in one of its sources.
    pub struct SourceProgress as ProgressRecord {
        /// Where reading goes on.
        part: u64,
        row: u64,
        steps: u64,
        episodes: u64,
        splits: u64,
        cuts: u64,
        /// The episodes that have been given their attributes.
        described: u64,
        /// The length of the episode that has not ended, and its value in the episode column.
        open_steps: u64,
        open_key: Vec<u8>,
        /// Each with the number of episodes that it is about.
        warnings: Vec<(String, u64)>,
    }
}

impl Cursor {
    pub fn new(seed: u64, beta: f64) -> Self {
        Self { seed, initial_beta: beta, beta, ..Self::default() }
    }

    pub fn at_start(self) -> Self {
        Self::new(self.seed, self.initial_beta)
    }
}

impl TableInFile<'_> {
    /// Starts reading the tails, which are many small blobs.
    pub fn ask_for_tails(&self) {
        let SavedTable { rows, events, priorities, .. } = self.saved;
        let columns =
            rows.iter().flat_map(RowsRecord::columns).chain([&events.bytes, &priorities.log.bytes]);
        self.snapshot.ask_for(columns.flat_map(|column| column.tail_log.iter().copied()));
    }
}

impl SavedTable {
    pub fn within<'a>(
        &'a self,
        storage: &'a Arc<Storage>,
        at: &'a Snapshot<'a>,
    ) -> TableInFile<'a> {
        TableInFile { saved: self, storage, snapshot: at }
    }

    pub fn is_deleted(&self) -> bool {
        self.name.is_empty()
    }

    /// As [`Self::has_same_steps`], but it makes no difference whether open episodes have been cut.
    pub fn has_same_contents(&self, other: &Self) -> bool {
        (self.stamp, &self.priorities, &self.times_sampled, self.attributes)
            == (other.stamp, &other.priorities, &other.times_sampled, other.attributes)
            && (self.settings.capacity, self.settings.limiter)
                == (other.settings.capacity, other.settings.limiter)
            && self.mutable_count() == other.mutable_count()
    }

    fn mutable_count(&self) -> usize {
        self.rows.as_ref().map_or(0, |rows| rows.overlays.len())
    }

    /// Whether both have the same steps, episodes and priorities, whatever their samplers.
    pub fn has_same_steps(&self, other: &Self) -> bool {
        self.has_same_contents(other)
            && (&self.rows, &self.events, self.held.start, &self.source)
                == (&other.rows, &other.events, other.held.start, &other.source)
            && (self.moved, &self.touches, self.touch_clock)
                == (other.moved, &other.touches, other.touch_clock)
    }

    /// Whether a table that was loaded from `earlier` can still read all its rows.
    pub fn keeps_rows_of(&self, earlier: &Self) -> bool {
        let runs =
            earlier.rows.iter().flat_map(RowsRecord::columns).flat_map(|column| &column.runs);
        let needed: ExtentSet = runs.map(|run| run.blobs).collect();
        needed.without(&self.rows.iter().flat_map(RowsRecord::extents).collect()).len() == 0
    }
}

macro_rules! convert_table {
    ($table:ident => $to:ident { $($other:tt)* }) => {
        $to {
            name: $table.name,
            stamp: $table.stamp,
            source: $table.source.map(Into::into),
            fillers_due: $table.fillers_due,
            samplers: $table.samplers.into_iter().map(|(name, at)| (name, at.into())).collect(),
            flow: $table.flow.into(),
            touch_clock: $table.touch_clock,
            clients: $table.clients.into_iter().map(|(id, seat)| (id, seat.into())).collect(),
            rows: $table.rows,
            events: $table.events,
            moved: $table.moved,
            priorities: $table.priorities,
            times_sampled: $table.times_sampled,
            touches: $table.touches,
            $($other)*
        }
    };
}

impl From<SavedTable> for TableRecord {
    fn from(table: SavedTable) -> Self {
        let images =
            table.settings.images.iter().map(|(name, as_)| (name.clone(), number_of(*as_)));
        let SavedTable { outside_mark, attributes, defaults, grown_from, broken, .. } = table;
        let images = images.collect();
        let added = AddedRecord { outside_mark, images, attributes, defaults, grown_from, broken };
        let (settings, Range { start: oldest, end: head }) = (table.settings.into(), table.held);
        convert_table!(table => Self { settings, oldest, head, added })
    }
}

impl TableRecord {
    pub(super) fn to_saved(&self) -> Result<SavedTable> {
        self.check_counters()?;
        let (table, mut settings) = (self.clone(), self.settings.to_settings()?);
        let AddedRecord { outside_mark, images, attributes, defaults, grown_from, broken } =
            table.added;
        for (name, number) in images {
            let Some(&format) = IMAGE_FORMATS.get(usize::from(number)) else {
                bail!(Unsupported, "its format of images needs a newer replaydb");
            };
            settings.images.insert(name, format);
        }
        let held = self.oldest..self.head;
        Ok(convert_table!(table => SavedTable {
            number: 0, settings, held, outside_mark, attributes, defaults, grown_from, broken
        }))
    }

    /// Checksums catch damage. This catches a record that was wrong when it was written, before it
    /// can send a read out of bounds.
    pub(super) fn check_counters(&self) -> Result<()> {
        let Self { oldest, head, flow, touch_clock, .. } = *self;
        if head > MAX_STEPS || head.checked_sub(oldest).is_none_or(|span| span > MAX_LIVE_STEPS) {
            bail!(Corrupt, "its steps cannot run from {oldest} to {head}");
        }
        if flow.inserted.max(flow.sampled).max(touch_clock.unwrap_or(0)) >= 1 << 63 {
            bail!(Corrupt, "its counters are malformed");
        }
        let is_possible = |sampler: &SamplerRecord| {
            let ShuffleRecord { round, start, end, visited } = sampler.shuffle;
            end <= head
                && end.checked_sub(start).is_some_and(|len| visited <= len && len <= MAX_LIVE_STEPS)
                && round.max(sampler.batches) < 1 << 63
        };
        if let Some((name, _)) = self.samplers.iter().find(|(_, sampler)| !is_possible(sampler)) {
            bail!(Corrupt, "the position of sampler {name:?} is malformed");
        }
        Ok(())
    }
}

pub(super) fn saved_tables(records: &[TableRecord]) -> Result<Vec<SavedTable>> {
    let saved = |(number, table): (usize, &TableRecord)| {
        Ok(SavedTable { number, ..table.to_saved().at(|| format!("table {:?}", table.name))? })
    };
    records.iter().enumerate().map(saved).collect()
}

/// By their stored numbers.
fn removers(alpha: f64) -> [Remover; 6] {
    use Remover::*;
    [Fifo, Lifo, MinHeap, MaxHeap, Uniform, Prioritized { alpha }]
}

impl From<Settings> for SettingsRecord {
    fn from(settings: Settings) -> Self {
        let Settings { capacity, remover, max_times_sampled, mutable, .. } = settings;
        let remover_alpha = if let Remover::Prioritized { alpha } = remover { alpha } else { 0.0 };
        let limiter = |RateLimiter { samples_per_insert, min_size, least_lead, most_lead }| {
            LimiterRecord { samples_per_insert, min_size, least_lead, most_lead }
        };
        Self {
            capacity,
            remover: removers(remover_alpha).iter().position(|r| *r == remover).unwrap_or(0) as u8,
            remover_alpha,
            max_times_sampled,
            limiter: settings.limiter.map(limiter),
            splits_discontinuities: settings.on_discontinuity == OnDiscontinuity::Split,
            new_steps_get_live_maximum: settings.default_priority == DefaultPriority::LargestLive,
            mutable,
        }
    }
}

impl SettingsRecord {
    fn to_settings(&self) -> Result<Settings> {
        let Some(&remover) = removers(self.remover_alpha).get(usize::from(self.remover)) else {
            bail!(Unsupported, "its remover needs a newer replaydb");
        };
        let limiter = |LimiterRecord { samples_per_insert, min_size, least_lead, most_lead }| {
            RateLimiter { samples_per_insert, min_size, least_lead, most_lead }
        };
        let actions = [OnDiscontinuity::Error, OnDiscontinuity::Split];
        let rules = [DefaultPriority::LargestSeen, DefaultPriority::LargestLive];
        Ok(Settings {
            capacity: self.capacity,
            on_discontinuity: actions[usize::from(self.splits_discontinuities)],
            default_priority: rules[usize::from(self.new_steps_get_live_maximum)],
            remover,
            max_times_sampled: self.max_times_sampled,
            limiter: self.limiter.map(limiter),
            mutable: self.mutable.clone(),
            images: Default::default(),
        })
    }
}

impl Settings {
    /// What decides which steps an import leaves, in words that every release gives alike.
    pub fn eviction_key(&self) -> String {
        let SettingsRecord { capacity, remover, remover_alpha, .. } = self.clone().into();
        format!("{capacity:?} {remover} {remover_alpha}")
    }
}
