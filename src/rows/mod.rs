//! The contents of a table's steps, with each next value stored once.
//!
//! A live table and a staged import both write through this, and both learn from it, as events,
//! where episodes end.

mod copy;
mod flags;
mod layout;
mod overlay;
mod pending;
mod prepare;
#[cfg(feature = "formats")]
mod staged;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use layout::{Layout, Packing, Role};
pub(crate) use overlay::mutable_fields;
pub(crate) use prepare::{Input, Prepared, check_fits, check_outline, conform};
#[cfg(feature = "formats")]
pub(crate) use staged::FinalValues;

use crate::column::{Column, Outbox};
use crate::error::{Result, bail};
use crate::index::End;
use crate::journal::Event;
use crate::storage::Storage;
use crate::store::Snapshot;
use crate::store::records::RowsRecord;
use overlay::Overlay;
use pending::Pending;
use prepare::Cells;

/// In longer episodes final values take little room, and one chunk of them serves very many steps.
const STEPS_PER_FINAL_FOR_A_SPARE: u64 = 32;

/// A place where a next value differs from the following step's, though no flag is set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Discontinuity {
    /// The row of the write that does not continue the one before it.
    pub row: usize,
    pub field: usize,
}

pub(crate) struct Rows {
    pub storage: Arc<Storage>,
    pub layout: Layout,
    pub steps: Vec<Column>,
    /// A row for each episode that ended with next values, in the order of their ends.
    pub finals: Vec<Column>,
    pub pending: Pending,
    /// One for each mutable field.
    pub overlays: Vec<Overlay>,
    /// Whether any write has come with next values.
    pub next_was_given: bool,
}

impl Rows {
    pub fn new(storage: &Arc<Storage>, layout: Layout, is_cached: bool) -> Self {
        let columns = |packing: &Packing| {
            packing.columns.iter().map(|c| Column::new(storage, c.width, is_cached)).collect()
        };
        Self {
            storage: storage.clone(),
            steps: columns(&layout.steps),
            finals: columns(&layout.finals),
            pending: Pending::new(storage, layout.schema.stored().len()),
            overlays: Vec::new(),
            next_was_given: false,
            layout,
        }
    }

    pub fn make_mutable(&mut self, numbers: impl IntoIterator<Item = usize>) {
        let overlay =
            |number| Overlay::new(&self.storage, number, &self.layout.schema.stored()[number]);
        self.overlays = numbers.into_iter().map(overlay).collect();
    }

    pub fn discontinuities(&self, write: &Prepared<'_>, stream: u32) -> Vec<Discontinuity> {
        let mut found = Vec::new();
        let fields = &self.layout.next_fields;
        if let Some(pending) = self.pending.get(stream).filter(|_| write.len > 0) {
            let differs = fields.iter().find(|&&f| pending[f] != write.current[f].row(0));
            found.extend(differs.map(|&field| Discontinuity { row: 0, field }));
        }
        let mut ends = write.ends.iter().peekable();
        for row in (1..write.len).take_while(|_| write.has_next) {
            if ends.next_if(|end| end.0 == row).is_none() {
                let differs =
                    |f: &&usize| write.next[**f].row(row - 1) != write.current[**f].row(row);
                found
                    .extend(fields.iter().find(differs).map(|&field| Discontinuity { row, field }));
            }
        }
        found
    }

    /// Stores a write, and cuts the stream's episode at each of `cuts`.
    pub fn append(
        &mut self,
        write: &Prepared<'_>,
        stream: u32,
        cuts: &[Discontinuity],
        mut emit: impl FnMut(Event<'_>),
    ) {
        if write.len == 0 {
            return;
        }
        let mut cuts = cuts.iter().map(|cut| (cut.row, End::default())).peekable();
        if cuts.next_if(|cut| cut.0 == 0).is_some() {
            self.finish_episode(stream);
            emit(Event::End { stream, end: End::default() });
        }
        push(&mut self.steps, &self.layout.steps, &write.current, 0..write.len);
        self.next_was_given |= write.has_next;
        let (has_next, mut flagged, mut start) = (write.has_next, write.ends.iter().peekable(), 0);
        while let Some((stop, end)) = cuts
            .next_if(|cut| flagged.peek().is_none_or(|flag| cut.0 < flag.0))
            .or_else(|| flagged.next().copied())
        {
            if has_next {
                self.spare_finals_if_few();
                push(&mut self.finals, &self.layout.finals, &write.next, stop - 1..stop);
            }
            emit(Event::Steps { stream, count: (stop - start) as u64, has_next });
            emit(Event::End { stream, end });
            start = stop;
        }
        if start < write.len {
            emit(Event::Steps { stream, count: (write.len - start) as u64, has_next });
        }
        if start < write.len && has_next {
            self.pending.set(stream, write.next.iter().map(|cells| cells.row(write.len - 1)));
        } else {
            self.pending.take(stream);
        }
    }

    /// Keeps the stream's pending next values, if any, as its episode's final ones.
    pub fn finish_episode(&mut self, stream: u32) {
        let Some(values) = self.pending.take(stream) else { return };
        self.spare_finals_if_few();
        for (column, layout) in self.finals.iter_mut().zip(&self.layout.finals.columns) {
            match layout.width {
                Some(_) => column.push_row(layout.fields.iter().map(|&f| values[f].as_slice())),
                None => column.push_item(&values[layout.fields[0]]),
            }
        }
    }

    fn spare_finals_if_few(&mut self) {
        let steps = self.steps.first().map_or(0, |column| column.rows().end);
        for column in &mut self.finals {
            column.set_spared(column.rows().end <= steps / STEPS_PER_FINAL_FOR_A_SPARE);
        }
    }

    pub fn discard_episode(&mut self, stream: u32) {
        self.pending.take(stream);
    }

    /// Appends staged rows of the same layout, all of whose episodes have ended.
    pub fn adopt(&mut self, staged: &Self) {
        self.next_was_given |= staged.next_was_given;
        let theirs = staged.steps.iter().chain(&staged.finals);
        self.columns().zip(theirs).for_each(|(column, staged)| column.adopt(staged));
    }

    fn columns(&mut self) -> impl Iterator<Item = &mut Column> {
        self.steps.iter_mut().chain(&mut self.finals)
    }

    /// The unwritten bytes of rows that are not cached.
    pub fn staged_bytes(&self) -> usize {
        self.steps.iter().chain(&self.finals).map(Column::staged_bytes).sum()
    }

    pub fn spill(&mut self, outbox: &mut Outbox) {
        self.columns().for_each(|column| column.spill(outbox));
        self.overlays.iter_mut().for_each(|overlay| overlay.spill(outbox));
    }

    pub fn capture(&mut self, outbox: &mut Outbox) -> RowsRecord {
        self.spare_finals_if_few();
        RowsRecord {
            fields: self.layout.to_records(),
            next_was_given: self.next_was_given,
            steps: self.steps.iter_mut().map(|column| column.capture(outbox)).collect(),
            finals: self.finals.iter_mut().map(|column| column.capture(outbox)).collect(),
            pending: self.pending.capture(&self.storage, outbox),
            overlays: self.overlays.iter_mut().map(|overlay| overlay.capture(outbox)).collect(),
        }
    }

    /// Moves on to `record`: from empty, or from an earlier record of the same history.
    pub fn catch_up(
        &mut self,
        record: &RowsRecord,
        steps: Range<u64>,
        snapshot: &Snapshot<'_>,
    ) -> Result<()> {
        if (record.steps.len(), record.finals.len()) != (self.steps.len(), self.finals.len()) {
            bail!(Corrupt, "its columns do not match its fields");
        }
        self.next_was_given = record.next_was_given;
        for (column, record) in self.columns().zip(record.steps.iter().chain(&record.finals)) {
            column.catch_up(record, snapshot)?;
        }
        let numbers = || record.overlays.iter().map(|overlay| overlay.field as usize);
        if numbers().any(|number| number >= self.layout.schema.stored().len()) {
            bail!(Corrupt, "its mutable fields are not among its fields");
        }
        if !numbers().eq(self.overlays.iter().map(|overlay| overlay.number)) {
            self.make_mutable(numbers());
        }
        for (overlay, record) in self.overlays.iter_mut().zip(&record.overlays) {
            overlay.catch_up(record, &steps, snapshot)?;
        }
        self.pending.catch_up(record.pending, self.layout.schema.stored(), snapshot)
    }
}

#[inline]
fn push(columns: &mut [Column], packing: &Packing, cells: &[Cells<'_>], rows: Range<usize>) {
    for (column, layout) in columns.iter_mut().zip(&packing.columns) {
        match (&cells[layout.fields[0]], layout.fields.len()) {
            (cells, _) if layout.width.is_none() => {
                rows.clone().for_each(|row| column.push_item(cells.row(row)));
            }
            (Cells::Fixed(bytes, width), 1) => {
                column.push_rows(&bytes[rows.start * width..rows.end * width]);
            }
            _ => {
                for row in rows.clone() {
                    column.push_row(layout.fields.iter().map(|&field| cells[field].row(row)));
                }
            }
        }
    }
}
