//! Reading a table in parts, while it may be written to, evicted from or restored.

use std::ops::Range;

use crate::database::Freshness;
use crate::error::Result;
use crate::index::Episodes;
use crate::read::{Batch, Selection, Window};
use crate::rows::{Layout, Rows};
use crate::table::Table;

pub(super) struct Reader<'a> {
    pub table: &'a Table,
    /// As it was when the report reached the table.
    pub layout: &'a Layout,
}

/// The table, held still.
pub(super) struct Held<'a> {
    table: &'a Table,
    pub rows: &'a Rows,
    pub episodes: &'a Episodes,
}

impl Reader<'_> {
    /// `None` if a restore has taken the schema away. `look` runs again if it fails, and the writer
    /// may have been the cause.
    ///
    /// Starting over whenever the table is reloaded would never end beside a writer that replaces
    /// all its steps between two commits.
    pub fn hold<T>(&self, mut look: impl FnMut(&Held<'_>) -> Result<T>) -> Result<Option<T>> {
        self.table.read(Freshness::Recent, |state| {
            let rows = state.rows.as_ref().filter(|rows| rows.layout == *self.layout);
            let held =
                rows.map(|rows| Held { table: self.table, rows, episodes: state.episodes() });
            held.as_ref().map(&mut look).transpose()
        })
    }
}

impl Held<'_> {
    pub fn select(&self, names: &[&str]) -> Result<Selection> {
        Selection::new(self.rows, Window::STORED, Some(names))
    }

    pub fn live(&self, steps: Range<u64>) -> Vec<u64> {
        steps.filter(|&step| self.episodes.is_live(step)).collect()
    }

    pub fn read(&self, selection: &Selection, steps: Vec<u64>) -> Result<Batch> {
        if steps.is_empty() {
            return Ok(Batch::default());
        }
        selection.check_size(steps.len())?;
        selection.read(self.rows, self.episodes, steps, self.table.core.ids)
    }
}

/// At most `wanted` numbers below `count`, evenly spread from the first to the last.
pub(super) fn spread(count: u64, wanted: u64) -> impl Iterator<Item = u64> {
    let taken = wanted.min(count);
    let gaps = u128::from(taken.saturating_sub(1).max(1));
    (0..taken).map(move |index| (u128::from(index) * u128::from(count - 1) / gaps) as u64)
}

/// The `number`th block of `len` steps in `window`.
pub(super) fn block(window: &Range<u64>, len: u64, number: u64) -> Range<u64> {
    window.start + number * len..window.end.min(window.start + (number + 1) * len)
}
