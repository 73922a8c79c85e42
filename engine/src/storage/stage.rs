//! Steps that belong to no table yet. A bulk write stores them over many transactions, and decides
//! for itself where episodes end.

use std::ops::Range;
use std::sync::Arc;

use super::catalog::Catalog;
use super::column::{Column, Log, Outbox, Purpose};
use super::journal::EventLog;
use super::rows::{Input, Layout, Prepared, Rows, push};
use super::saved::SourceProgress;
use super::shared::Storage;
use super::store::records::{ImportRecord, encode_attributes};
use crate::index::Event;
use crate::model::{Attributes, End, IMPORT_STREAM, NamedValue, Result, memory};

const BYTES_PER_TRANSACTION: usize = 12 << 20;

/// Where an episode's final values are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinalValues {
    Nowhere,
    /// In the next values of this row of the write.
    NextOf(usize),
    /// In this row of the write, which need not be a step.
    Row(usize),
    /// In the next values that an earlier write left.
    Pending,
}

pub struct Stage {
    pub(crate) rows: Rows,
    events: EventLog,
    /// An `f32` for each step, or none at all.
    priorities: Log,
}

/// The events of a stage, in 16 bytes each, since a file may have millions of episodes.
pub(crate) enum StagedEvent {
    OpenClipped,
    Omit(u32),
    Steps(u64, bool),
    End(End),
    Describe(Box<(u64, Vec<u8>)>),
}

impl StagedEvent {
    pub fn as_event(&self) -> Event<'_> {
        let stream = IMPORT_STREAM;
        match *self {
            Self::OpenClipped => Event::Open { stream, is_clipped: true, has_next: false },
            Self::Omit(count) => Event::Omit { stream, count },
            Self::Steps(count, has_next) => Event::Steps { stream, count, has_next },
            Self::End(end) => Event::End { stream, end },
            Self::Describe(ref of) => Event::Describe { age: of.0, count: of.0, attributes: &of.1 },
        }
    }
}

impl Stage {
    pub fn has_next_fields(&self) -> bool {
        !self.rows.schema().next_fields.is_empty()
    }

    /// Checks and casts rows. The leading axis of each value is time.
    pub fn prepare<'a>(&self, values: &'a [NamedValue<'a>]) -> Result<Prepared<'a>> {
        Prepared::new(self.rows.schema(), Input { values, has_time_axis: true, splits: true })
    }

    /// Whether `row` repeats the next values at `previous`.
    #[inline]
    pub fn continues(&self, write: &Prepared<'_>, previous: FinalValues, row: usize) -> bool {
        let mut fields = self.rows.schema().next_fields.iter();
        match (previous, self.rows.pending.get(IMPORT_STREAM)) {
            (FinalValues::NextOf(before), _) => {
                fields.all(|&f| write.next[f].row(before) == write.current[f].row(row))
            }
            (FinalValues::Pending, Some(held)) => {
                fields.all(|&f| held[f] == write.current[f].row(row))
            }
            _ => true,
        }
    }

    pub fn push_steps(&mut self, write: &Prepared<'_>, rows: Range<usize>) {
        push(&mut self.rows.steps, &self.rows.layout.steps, &write.current, rows);
        self.rows.next_was_given |= write.has_next;
    }

    /// Every step has one, or none has. NaN stands for the table's default.
    #[inline]
    pub fn push_priorities(&mut self, priorities: &[f32]) {
        self.priorities.push(bytemuck::cast_slice(priorities));
    }

    /// Says that the next episode has lost the steps before this position.
    pub fn clip_episode(&mut self, position: u32) {
        self.events.push(StagedEvent::OpenClipped.as_event());
        self.events.push(StagedEvent::Omit(position).as_event());
    }

    /// Makes an episode of the next `count` steps.
    pub fn end_episode(
        &mut self,
        count: u64,
        end: End,
        write: Option<&Prepared<'_>>,
        place: FinalValues,
    ) {
        let (rows, stream) = (&mut self.rows, IMPORT_STREAM);
        let mut push_final = |cells, row| {
            rows.push_finals(cells, row..row + 1);
            true
        };
        let has_next = match (place, write) {
            (FinalValues::NextOf(row), Some(write)) => push_final(&write.next, row),
            (FinalValues::Row(row), Some(write)) => push_final(&write.current, row),
            (FinalValues::Pending, _) => {
                let is_held = rows.pending.get(stream).is_some();
                rows.finish_episode(stream);
                is_held
            }
            _ => false,
        };
        rows.next_was_given |= has_next;
        self.events.push(Event::Steps { stream, count, has_next });
        self.events.push(Event::End { stream, end });
    }

    /// Keeps the open episode's last next values for the following write, and drops any others.
    pub fn hold(&mut self, write: Option<&Prepared<'_>>, place: FinalValues) {
        match (place, write) {
            (FinalValues::NextOf(row), Some(write)) => {
                self.rows.pending.set(IMPORT_STREAM, write.next.iter().map(|cells| cells.row(row)));
            }
            (FinalValues::Pending, _) => {}
            _ => self.rows.discard_episode(IMPORT_STREAM),
        }
    }

    /// Gives the last `count` episodes their attributes.
    pub fn describe(&mut self, count: u64, attributes: &Attributes) -> Result<()> {
        let attributes = &encode_attributes(attributes)?;
        self.events.push(Event::Describe { age: count, count, attributes });
        Ok(())
    }

    /// Whether enough whole chunks are only in memory for a transaction.
    pub fn is_worth_saving(&self) -> bool {
        let columns = self.rows.steps.iter().chain(&self.rows.finals);
        columns.map(Column::staged_bytes).sum::<usize>() >= BYTES_PER_TRANSACTION
    }

    pub(crate) fn new(storage: &Arc<Storage>, layout: Layout) -> Self {
        let rows = Rows::with_purpose(storage, layout, Purpose::Stage);
        Self { rows, events: EventLog::new(storage), priorities: Log::new(storage) }
    }

    /// Takes up what the file has staged, if that is of `identity`. Returns how far it had come.
    pub(crate) fn resume(
        &mut self,
        catalog: &Catalog,
        identity: u128,
    ) -> Result<Vec<SourceProgress>> {
        let is_own = |journal: &&ImportRecord| {
            journal.identity == identity && journal.rows.fields == self.rows.layout.to_records()
        };
        let Some(journal) = catalog.import.as_ref().filter(is_own) else { return Ok(Vec::new()) };
        let storage = self.rows.storage.clone();
        let snapshot = storage.snapshot()?;
        self.rows.catch_up(&journal.rows, 0..0, &snapshot)?;
        self.events.catch_up(&journal.events, &snapshot, |_| Ok(()))?;
        self.priorities.catch_up(&journal.priorities, &snapshot)?;
        Ok(journal.sources.iter().cloned().map(Into::into).collect())
    }

    /// Hands over what is not in the file, and returns what makes the catalog name it.
    pub(crate) fn capture(
        &mut self,
        identity: u128,
        sources: &[SourceProgress],
        outbox: &mut Outbox,
    ) -> impl FnOnce(&mut Catalog) + use<> {
        self.rows.seal_tails_worth_a_chunk();
        let journal = ImportRecord {
            identity,
            rows: self.rows.capture(outbox),
            events: self.events.capture(outbox),
            priorities: self.priorities.capture(outbox),
            sources: sources.iter().cloned().map(Into::into).collect(),
        };
        outbox.end_table();
        let storage = self.rows.storage.clone();
        move |catalog| catalog.set_import(&storage, Some(journal))
    }

    /// Its events and priorities, which must all have been saved. They are read in full, so that a
    /// failure cannot leave a table with half of them.
    pub(crate) fn read_back(&mut self) -> Result<(Vec<StagedEvent>, Vec<f32>)> {
        let (storage, mut events) = (&self.rows.storage, Vec::new());
        let snapshot = storage.snapshot()?;
        let saved = self.events.capture(&mut Outbox::default());
        EventLog::new(storage).catch_up(&saved, &snapshot, |event| {
            events.extend(match event {
                Event::Open { .. } => Some(StagedEvent::OpenClipped),
                Event::Omit { count, .. } => Some(StagedEvent::Omit(count)),
                Event::Steps { count, has_next, .. } => Some(StagedEvent::Steps(count, has_next)),
                Event::End { end, .. } => Some(StagedEvent::End(end)),
                Event::Describe { count, attributes, .. } => {
                    Some(StagedEvent::Describe(Box::new((count, attributes.into()))))
                }
                _ => None,
            });
            Ok(())
        })?;
        let (saved, mut log) = (self.priorities.capture(&mut Outbox::default()), Log::new(storage));
        let mut priorities = memory::zeroed(self.priorities.end() as usize / size_of::<f32>())?;
        let mut reader = log.catch_up(&saved, &snapshot)?;
        for piece in bytemuck::cast_slice_mut::<f32, u8>(&mut priorities).chunks_mut(1 << 20) {
            piece.copy_from_slice(reader.take(piece.len())?);
        }
        Ok((events, priorities))
    }
}
