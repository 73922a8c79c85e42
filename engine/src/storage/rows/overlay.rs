//! The values of a mutable field that have been overwritten.
//!
//! They are appended to a column of their own, and each step points at its newest. Once most rows
//! are obsolete, each update also moves the live ones among a few of the oldest to the end, so that
//! the front can be dropped.

use std::ops::Range;
use std::sync::Arc;

use crate::index::{Episodes, Paged};
use crate::model::{Array, DType, Field, Result, bail};
use crate::storage::column::{Column, Fetch, NO_ROW, Outbox, Purpose, Target};
use crate::storage::shared::Storage;
use crate::storage::store::Snapshot;
use crate::storage::store::records::OverlayRecord;

/// A pointer is 0, or 1 more than its row modulo this.
const POINTER_CYCLE: u64 = u32::MAX as u64;
const ROWS_PER_LIVE_STEP: u64 = 2;
/// With this rate the column peaks at 2.25 rows a live step, even if its front is all live.
const CLEANED_PER_UPDATED: u64 = 4;
const CLEANING_BLOCK_BYTES: usize = 1 << 20;

pub(crate) struct Overlay {
    /// The field's number in the schema.
    pub number: usize,
    field: Field,
    values: Column,
    /// The step of each row. It is kept apart, so that opening reads no values.
    owners: Column,
    /// Rows before this one are obsolete.
    start: u64,
    pointers: Paged<u32>,
    /// No step from this one on has been overwritten.
    untouched: u64,
}

impl Overlay {
    pub fn new(storage: &Arc<Storage>, number: usize, field: &Field) -> Self {
        let name = format!("field {:?}", field.name);
        Self {
            number,
            field: field.clone(),
            values: Column::new(storage, field.width().map(|width| width.max(1)), Purpose::Table)
                .named(name.clone()),
            owners: Column::new(storage, Some(size_of::<u64>()), Purpose::Table)
                .named(name)
                .with_spare(),
            start: 0,
            pointers: Paged::default(),
            untouched: 0,
        }
    }

    fn end(&self) -> u64 {
        self.owners.rows().end
    }

    /// [`NO_ROW`] if the step still has the value that it was written with.
    #[inline]
    pub fn row_of(&self, step: u64) -> u64 {
        match u64::from(self.pointers.value(step)) {
            0 => NO_ROW,
            pointer => {
                self.start
                    + (pointer - 1 + POINTER_CYCLE - self.start % POINTER_CYCLE) % POINTER_CYCLE
            }
        }
    }

    fn point(&mut self, step: u64, row: u64) {
        *self.pointers.get_mut(step) = (row % POINTER_CYCLE) as u32 + 1;
        self.untouched = self.untouched.max(step + 1);
    }

    /// Fills in the steps that have been overwritten, and returns the others in their places.
    pub fn gather(
        &self,
        steps: &[u64],
        (array, out): (usize, &mut Array),
        fetch: &mut Fetch,
    ) -> Result<Vec<u64>> {
        let mut rows: Vec<u64> = steps.iter().map(|&step| self.row_of(step)).collect();
        let width = self.field.width().unwrap_or(0);
        self.values.gather(
            &mut [Target { column: 0, array, rows: &rows, offset: 0, width, out }],
            fetch,
        )?;
        for (row, &step) in rows.iter_mut().zip(steps) {
            *row = if *row == NO_ROW { step } else { NO_ROW };
        }
        Ok(rows)
    }

    pub fn push(&mut self, step: u64, value: &[u8]) {
        match self.field.width() {
            Some(0) => return,
            Some(_) => self.values.push_rows(1, value),
            None => self.values.push_item(value),
        }
        self.point(step, self.end());
        self.owners.push_rows(1, &step.to_le_bytes());
    }

    /// Comes before `incoming` rows are pushed. It changes no step's value.
    pub fn make_room(&mut self, incoming: u64, episodes: &Episodes) -> Result<()> {
        let held = self.end() - self.start;
        if held + incoming + CLEANING_BLOCK_BYTES as u64 >= POINTER_CYCLE {
            bail!(InvalidInput, "{:?} has too many overwritten values", self.field.name);
        }
        if held + incoming <= ROWS_PER_LIVE_STEP * episodes.live_steps {
            return Ok(());
        }
        let stop = self.start + held.min(CLEANED_PER_UPDATED * incoming);
        let block = (CLEANING_BLOCK_BYTES / self.field.width().unwrap_or(4096).max(8)).max(1);
        while self.start < stop {
            let rows: Vec<u64> = (self.start..stop).take(block).collect();
            let owners = read(&self.owners, &Field::new("", DType::U64, &[]), &rows)?;
            let owned = owners.as_slice::<u64>()?.iter().copied().zip(rows.iter().copied());
            let is_live =
                |&(step, row): &(u64, u64)| episodes.is_live(step) && self.row_of(step) == row;
            let (steps, live_rows): (Vec<u64>, Vec<u64>) = owned.filter(is_live).unzip();
            let values = read(&self.values, &self.field, &live_rows)?;
            steps.iter().enumerate().for_each(|(row, &step)| self.push(step, values.row(row)));
            self.start_at(self.start + rows.len() as u64);
        }
        Ok(())
    }

    fn start_at(&mut self, row: u64) {
        self.start = row;
        self.values.drop_before(row);
        self.owners.drop_before(row);
    }

    /// Follows eviction.
    pub fn drop_steps_before(&mut self, oldest: u64) {
        self.pointers.release_before(oldest);
        if self.untouched <= oldest {
            self.start_at(self.end());
        }
    }

    pub fn seal_early(&mut self) {
        self.values.seal_early();
    }

    pub fn spill(&mut self, outbox: &mut Outbox) {
        self.values.spill(outbox);
        self.owners.spill(outbox);
    }

    pub fn capture(&mut self, outbox: &mut Outbox) -> OverlayRecord {
        let (values, owners) = (self.values.capture(outbox), self.owners.capture(outbox));
        OverlayRecord { field: self.number as u32, start: self.start, values, owners }
    }

    /// Moves on to `record`. Whatever was live in rows that it has missed is in later ones too.
    pub fn catch_up(
        &mut self,
        record: &OverlayRecord,
        steps: &Range<u64>,
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        let mut row = self.end().max(record.start);
        self.values.catch_up(&record.values, snapshot)?;
        self.owners.catch_up(&record.owners, snapshot)?;
        let holds_its_rows = |rows: Range<u64>| {
            rows.start <= record.start && record.start <= rows.end && rows.end == self.end()
        };
        if ![self.values.rows(), self.owners.rows()].into_iter().all(holds_its_rows) {
            bail!(Corrupt, "the updates of field {:?} are malformed", self.field.name);
        }
        self.start = record.start;
        self.pointers.release_before(steps.start);
        while row < self.end() {
            for step in self.owners.bytes_from(row, snapshot)?.as_chunks().0 {
                let step = u64::from_le_bytes(*step);
                if steps.contains(&step) {
                    self.point(step, row);
                }
                row += 1;
            }
        }
        Ok(())
    }
}

fn read(column: &Column, field: &Field, rows: &[u64]) -> Result<Array> {
    let mut out = Array::try_zeroed_rows(field.dtype, rows.len(), &field.shape)?;
    column.read(rows, (0, field.width().unwrap_or(0)), &mut out).map(|()| out)
}
