//! The contents of a table's steps, with each next value stored once.
//!
//! A live table and a staged import both write through this, and both learn from it, as events,
//! where episodes end.

mod copy;
mod fields;
mod flags;
mod gather;
mod layout;
mod overlay;
mod pending;
mod prepare;

pub(crate) use gather::Gather;
pub(crate) use layout::{Layout, Packing};
pub use prepare::{Input, Prepared, check_fits, check_outline};

use std::ops::Range;
use std::sync::Arc;

use self::layout::ColumnLayout;
use self::overlay::Overlay;
use self::pending::Pending;
use self::prepare::{Cells, CellsByField, conform};
use super::column::{Column, Outbox, Purpose};
use super::shared::Storage;
use super::store::Snapshot;
use super::store::records::RowsRecord;
use crate::index::{Episodes, Event};
use crate::model::{Context, End, Field, NamedValue, Result, Role, Schema, bail, memory, shape};

/// In longer episodes final values take little room, and one chunk of them serves very many steps.
const STEPS_PER_FINAL_FOR_A_SPARE: u64 = 32;
const ROWS_TO_PACK_BY_FIELD: usize = 8;
/// Where so many rows in a row continue each other, one comparison shows it.
const ROWS_COMPARED_TOGETHER: usize = 128;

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
    pub(super) steps: Vec<Column>,
    /// A row for each episode that ended with next values, in the order of their ends.
    pub(super) finals: Vec<Column>,
    pub(super) pending: Pending,
    /// One for each mutable field.
    pub(super) overlays: Vec<Overlay>,
    /// Whether any write has come with next values.
    pub next_was_given: bool,
}

impl Rows {
    pub fn new(storage: &Arc<Storage>, layout: Layout) -> Self {
        Self::with_purpose(storage, layout, Purpose::Table)
    }

    pub(super) fn with_purpose(storage: &Arc<Storage>, layout: Layout, purpose: Purpose) -> Self {
        let columns = |packing: &Packing, what: &str| {
            let column = |column| new_column(storage, purpose, (&layout, column), what);
            packing.columns.iter().map(column).collect()
        };
        Self {
            storage: storage.clone(),
            steps: columns(&layout.steps, ""),
            finals: columns(&layout.finals, "final values: "),
            pending: Pending::new(storage, layout.schema.stored().len()),
            overlays: Vec::new(),
            next_was_given: false,
            layout,
        }
    }

    /// Empty rows that can catch up with `record`.
    pub fn for_record(
        storage: &Arc<Storage>,
        record: &RowsRecord,
        defaults: &[(String, Vec<u8>)],
    ) -> Result<Self> {
        let layout = Layout::from_records(&record.fields)?.with_defaults(defaults)?;
        let mut rows = Self::new(storage, layout);
        rows.take_up_overlays(record)?;
        Ok(Self { next_was_given: record.next_was_given, ..rows })
    }

    pub fn schema(&self) -> &Schema {
        &self.layout.schema
    }

    /// The numbers of the fields that can be overwritten.
    pub fn mutable(&self) -> impl Iterator<Item = usize> {
        self.overlays.iter().map(|overlay| overlay.number)
    }

    /// Their names.
    pub fn mutable_names(&self) -> Vec<String> {
        self.mutable().map(|number| self.schema().stored()[number].name.clone()).collect()
    }

    /// Those that are mutable already keep their updates.
    pub fn make_mutable(&mut self, numbers: impl IntoIterator<Item = usize>) {
        for number in numbers {
            if self.mutable().all(|known| known != number) {
                let field = &self.layout.schema.stored()[number];
                self.overlays.push(Overlay::new(&self.storage, number, field));
            }
        }
    }

    pub fn discontinuities(&self, write: &Prepared<'_>, stream: u32) -> Vec<Discontinuity> {
        let mut found = Vec::new();
        let fields = &self.layout.schema.next_fields;
        if let Some(pending) = self.pending.get(stream).filter(|_| write.len > 0) {
            let differs = fields.iter().find(|&&f| pending[f] != write.current[f].row(0));
            found.extend(differs.map(|&field| Discontinuity { row: 0, field }));
        }
        let stops = write.ends.iter().map(|end| end.0).chain([write.len]);
        let mut start = 0;
        for stop in stops.take_while(|_| write.has_next && write.len > 1) {
            let firsts = std::mem::replace(&mut start, stop) + 1..stop;
            for first in firsts.step_by(ROWS_COMPARED_TOGETHER) {
                let rows = first..stop.min(first + ROWS_COMPARED_TOGETHER);
                let any_differs = |&field: &usize| {
                    write.next[field].rows(first - 1..rows.end - 1)
                        != write.current[field].rows(rows.clone())
                };
                if !fields.iter().any(any_differs) {
                    continue;
                }
                for row in rows {
                    let differs =
                        |f: &&usize| write.next[**f].row(row - 1) != write.current[**f].row(row);
                    let field = fields.iter().find(differs);
                    found.extend(field.map(|&field| Discontinuity { row, field }));
                }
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
        // Consecutive rows that each end an episode, as those of shuffled steps do.
        let mut lasts = 0..0;
        while let Some((stop, end)) = cuts
            .next_if(|cut| flagged.peek().is_none_or(|flag| cut.0 < flag.0))
            .or_else(|| flagged.next().copied())
        {
            if lasts.end + 1 != stop {
                self.push_next_as_finals(write, std::mem::replace(&mut lasts, stop - 1..stop));
            }
            lasts.end = stop;
            emit(Event::Steps { stream, count: (stop - start) as u64, has_next });
            emit(Event::End { stream, end });
            start = stop;
        }
        self.push_next_as_finals(write, lasts);
        if start < write.len {
            emit(Event::Steps { stream, count: (write.len - start) as u64, has_next });
        }
        if start < write.len && has_next {
            self.pending.set(stream, write.next.iter().map(|cells| cells.row(write.len - 1)));
        } else {
            self.pending.take(stream);
        }
    }

    #[inline]
    fn push_next_as_finals(&mut self, write: &Prepared<'_>, rows: Range<usize>) {
        if write.has_next && !rows.is_empty() {
            self.push_finals(&write.next, rows);
        }
    }

    /// `rows` is not empty.
    #[inline]
    pub(super) fn push_finals(&mut self, cells: &[Cells<'_>], rows: Range<usize>) {
        self.spare_finals_if_few(rows.len() - 1);
        push(&mut self.finals, &self.layout.finals, cells, rows);
    }

    /// Keeps the stream's pending next values, if any, as its episode's final ones.
    pub fn finish_episode(&mut self, stream: u32) {
        let Some(values) = self.pending.take(stream) else { return };
        let cells = values.iter().map(|value| Cells::Fixed(value.into(), value.len()));
        self.push_finals(&CellsByField::from_iter(cells), 0..1);
    }

    /// It counts so many `coming` ones too.
    fn spare_finals_if_few(&mut self, coming: usize) {
        let steps = self.steps.first().map_or(0, |column| column.rows().end);
        for column in &mut self.finals {
            let finals = column.rows().end + coming as u64;
            column.set_spared(finals <= steps / STEPS_PER_FINAL_FOR_A_SPARE);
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

    /// Overwrites mutable fields of those of `steps` that are live, and returns how many are. Each
    /// value's shape starts with `leading`.
    pub fn update(
        &mut self,
        (steps, leading): (&[u64], &[usize]),
        values: &[NamedValue<'_>],
        episodes: &Episodes,
    ) -> Result<usize> {
        let mut changes = Vec::new();
        for (name, value) in values {
            let is_named = |number| self.schema().role(name) == Some(Role::Current(number));
            let Some(overlay) = self.mutable().position(is_named) else {
                let names = self.mutable_names();
                bail!(
                    InvalidInput,
                    "field {name:?} is not mutable, only {names:?}; see make_mutable and add_field"
                );
            };
            let Some(shape) = value.shape.strip_prefix(leading).filter(|_| value.fills_its_shape())
            else {
                let given = shape::shown(&value.shape);
                bail!(
                    InvalidInput,
                    "field {name:?} has shape {given}, but the ids have {leading:?}"
                );
            };
            let field = &self.schema().stored()[self.overlays[overlay].number];
            // Its updates are stored as pixels.
            let field = &Field { is_encoded: false, ..field.clone() };
            changes.push((overlay, conform(value, shape, field).at(|| format!("field {name:?}"))?));
        }
        let bytes: usize = changes.iter().map(|(_, cells)| cells.bytes() + 16 * steps.len()).sum();
        memory::check(2 * bytes)?;
        let live: Vec<usize> =
            (0..steps.len()).filter(|&row| episodes.is_live(steps[row])).collect();
        for (overlay, _) in &changes {
            self.overlays[*overlay].make_room(live.len() as u64, episodes)?;
        }
        for (overlay, cells) in &changes {
            live.iter().for_each(|&row| self.overlays[*overlay].push(steps[row], cells.row(row)));
        }
        Ok(live.len())
    }

    #[inline]
    pub fn drop_steps_before(&mut self, oldest: u64) {
        self.steps.iter_mut().for_each(|column| column.drop_before(oldest));
        self.overlays.iter_mut().for_each(|overlay| overlay.drop_steps_before(oldest));
    }

    pub fn drop_finals_before(&mut self, row: u64) {
        self.finals.iter_mut().for_each(|column| column.drop_before(row));
    }

    /// The step after the last that is stored together with `step` in a column, if that is sealed.
    pub fn chunk_end(&self, column: usize, step: u64) -> Option<u64> {
        self.steps[column].chunk_end(step)
    }

    /// Whether the columns have what `episodes` refer to. With `every_episode`, this takes time in
    /// proportion to the table.
    pub fn check_against(&self, episodes: &Episodes, every_episode: bool) -> Result<()> {
        let first_final = self.finals.iter().map(|column| column.rows().start).max().unwrap_or(0);
        let has_finals = || {
            let ended =
                episodes.iter().filter(|(_, e)| e.outline.has_next && e.outline.end.is_some());
            ended.map(|(_, episode)| episodes.final_row(episode)).all(|row| row >= first_final)
        };
        // An attached table may be an earlier state of its source.
        let ends_at = |column: &Column, end| match episodes.is_frozen {
            true => column.rows().end >= end,
            false => column.rows().end == end,
        };
        let has_steps = |(column, layout): (&Column, &ColumnLayout)| {
            let was_added = self.schema().stored()[layout.fields[0]].default.is_some();
            (was_added || column.rows().start <= episodes.oldest) && ends_at(column, episodes.head)
        };
        let agree = self.steps.iter().zip(&self.layout.steps.columns).all(has_steps)
            && self.finals.iter().all(|column| ends_at(column, episodes.next_final_row))
            && (!every_episode || has_finals())
            && episodes.streams_with_pending_values().eq(self.pending.streams());
        if !agree {
            bail!(Corrupt, "its columns do not match its episodes");
        }
        Ok(())
    }

    /// Comes before a compaction, after which no later commit may bring removed rows back.
    pub fn start_afresh(&mut self) {
        self.columns().for_each(Column::seal_early);
        self.overlays.iter_mut().for_each(Overlay::seal_early);
        self.pending.fold();
    }

    /// Returns whether the table is large enough for that to matter.
    pub fn seal_long_tails(&mut self) -> bool {
        let is_large = self.steps.iter().any(Column::is_large);
        self.columns().filter(|_| is_large).for_each(Column::seal_if_long);
        is_large
    }

    pub fn seal_tails_worth_a_chunk(&mut self) {
        self.columns().for_each(Column::seal_if_worth_a_chunk);
    }

    pub fn spill(&mut self, outbox: &mut Outbox) {
        self.columns().for_each(|column| column.spill(outbox));
        self.overlays.iter_mut().for_each(|overlay| overlay.spill(outbox));
    }

    pub fn capture(&mut self, outbox: &mut Outbox) -> RowsRecord {
        self.spare_finals_if_few(0);
        RowsRecord {
            fields: self.layout.to_records(),
            next_was_given: self.next_was_given,
            steps: self.steps.iter_mut().map(|column| column.capture(outbox)).collect(),
            finals: self.finals.iter_mut().map(|column| column.capture(outbox)).collect(),
            pending: self.pending.capture(&self.storage, outbox),
            overlays: self.overlays.iter_mut().map(|overlay| overlay.capture(outbox)).collect(),
        }
    }

    fn take_up_overlays(&mut self, record: &RowsRecord) -> Result<()> {
        let numbers = || record.overlays.iter().map(|overlay| overlay.field as usize);
        // Later ones are added at the end.
        if !self.mutable().eq(numbers().take(self.overlays.len())) {
            self.overlays.clear();
        }
        let count = self.schema().stored().len();
        self.make_mutable(numbers().filter(|&number| number < count));
        if !self.mutable().eq(numbers()) {
            bail!(Corrupt, "its mutable fields are not among its fields");
        }
        Ok(())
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
        self.take_up_overlays(record)?;
        for (overlay, record) in self.overlays.iter_mut().zip(&record.overlays) {
            overlay.catch_up(record, &steps, snapshot)?;
        }
        self.pending.catch_up(record.pending, self.layout.schema.stored(), snapshot)
    }
}

/// `what` starts its name in errors.
fn new_column(
    storage: &Arc<Storage>,
    purpose: Purpose,
    (layout, ColumnLayout { width, fields, .. }): (&Layout, &ColumnLayout),
    what: &str,
) -> Column {
    let stored = layout.schema.stored();
    let names = Vec::from_iter(fields.iter().map(|&field| &stored[field].name));
    let column = Column::new(storage, *width, purpose);
    column.named(format!("{what}fields {names:?}")).of_field(&stored[fields[0]])
}

#[inline]
pub(super) fn push(
    columns: &mut [Column],
    packing: &Packing,
    cells: &[Cells<'_>],
    rows: Range<usize>,
) {
    for (column, layout) in columns.iter_mut().zip(&packing.columns) {
        match (&cells[layout.fields[0]], layout.fields.len()) {
            (Cells::Items(items), _) => column.push_items(items, rows.clone()),
            (cells, _) if layout.width.is_none() => {
                rows.clone().for_each(|row| column.push_item(cells.row(row)));
            }
            (Cells::Fixed(bytes, width), 1) if !layout.has_gaps => {
                column.push_rows(rows.len(), &bytes[rows.start * width..rows.end * width]);
            }
            _ if rows.len() >= ROWS_TO_PACK_BY_FIELD || layout.has_gaps => {
                let fields = layout.fields.iter().filter_map(|&field| {
                    let Cells::Fixed(bytes, width) = &cells[field] else { return None };
                    let offset = packing.cells[field]?.offset;
                    Some((&bytes[rows.start * width..], offset..offset + width))
                });
                column.push_fields(rows.len(), fields);
            }
            _ => {
                for row in rows.clone() {
                    column.push_row(layout.fields.iter().map(|&field| cells[field].row(row)));
                }
            }
        }
    }
}
