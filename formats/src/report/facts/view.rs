//! Reading a table in parts, while it may be written to, evicted from or restored.

use std::cell::Cell;
use std::ops::Range;

use engine::Table;
use engine::model::{Batch, ErrorKind, Result, Schema};
use engine::seam::{HeldTable, Reading};

pub(super) struct TableView<'a> {
    pub table: &'a Table,
    /// As it was when the report reached the table.
    pub schema: &'a Schema,
    /// The fields that are stored side by side.
    pub groups: Vec<Vec<usize>>,
    pub lacks_decoder: Cell<bool>,
}

impl TableView<'_> {
    /// `None` if a restore has taken the schema away. `look` runs again if it fails, and the writer
    /// may have been the cause.
    ///
    /// Starting over whenever the table is reloaded would never end beside a writer that replaces
    /// all its steps between two commits.
    pub fn hold<T>(&self, mut look: impl FnMut(&HeldTable<'_>) -> Result<T>) -> Result<Option<T>> {
        self.table.hold(|held| (held.schema() == Some(self.schema)).then(|| look(held)).transpose())
    }

    /// As [`Self::hold`]. What `start` has begun to read is finished once the table is let go.
    /// Video that nothing here can decode gives `None` too.
    pub fn read<'p, T>(
        &self,
        mut start: impl FnMut(&HeldTable<'_>) -> Result<(T, Vec<Reading<'p>>)>,
    ) -> Result<Option<(T, Vec<Batch>)>> {
        let finish = |(seen, readings): (T, Vec<Reading<'p>>)| {
            Ok((seen, readings.into_iter().map(Reading::finish).collect::<Result<_>>()?))
        };
        let read = self.table.hold_then(
            |held| (held.schema() == Some(self.schema)).then(|| start(held)).transpose(),
            |started| started.map(finish).transpose(),
        );
        if read.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::Unsupported) {
            self.lacks_decoder.set(true);
            return Ok(None);
        }
        read
    }
}

/// At most `wanted` numbers below `count`, evenly spread from the first to the last.
pub(super) fn spread(count: u64, wanted: u64) -> impl Iterator<Item = u64> {
    let taken = wanted.min(count);
    let gaps = u128::from(taken.saturating_sub(1).max(1));
    (0..taken).map(move |index| (u128::from(index) * u128::from(count - 1) / gaps) as u64)
}

/// The `number`th block of `len` steps in `span`.
pub(super) fn block(span: &Range<u64>, len: u64, number: u64) -> Range<u64> {
    span.start + number * len..span.end.min(span.start + (number + 1) * len)
}
