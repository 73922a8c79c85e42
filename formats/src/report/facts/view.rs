//! Reading a table in parts, while it may be written to, evicted from or restored.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;

use engine::Table;
use engine::model::{Batch, ErrorKind, Field, Result, Schema};
use engine::seam::{Episodes, HeldTable, Reading};

pub(super) struct TableView<'a> {
    pub table: &'a Table,
    /// As it was when the report reached the table.
    pub schema: &'a Schema,
    /// The fields that are stored side by side.
    pub groups: Vec<Vec<usize>>,
    /// For each group, what reading a step of it decodes, on average.
    pub step_bytes: Vec<u64>,
    pub lacks_decoder: Cell<bool>,
    /// The fields that have a frame which the decoder has refused.
    pub undecodable: RefCell<BTreeSet<String>>,
}

impl TableView<'_> {
    fn matches(&self, held: &HeldTable<'_>) -> bool {
        held.schema() == Some(self.schema) && held.groups() == self.groups
    }

    /// `None` if the fields have changed meanwhile. `look` runs again if it fails, and the writer
    /// may have been the cause.
    ///
    /// Starting over whenever the table is reloaded would never end beside a writer that replaces
    /// all its steps between two commits.
    pub fn hold<T>(&self, mut look: impl FnMut(&HeldTable<'_>) -> Result<T>) -> Result<Option<T>> {
        self.table.hold(|held| self.matches(held).then(|| look(held)).transpose())
    }

    /// As [`Self::hold`]. What `start` has begun to read is finished once the table is let go.
    /// Frames of `field`, the first that is read, give `None` too if they cannot be decoded.
    pub fn read<'p, T>(
        &self,
        field: &Field,
        mut start: impl FnMut(&HeldTable<'_>) -> Result<(T, Vec<Reading<'p>>)>,
    ) -> Result<Option<(T, Vec<Batch>)>> {
        let finish = |(seen, readings): (T, Vec<Reading<'p>>)| {
            Ok((seen, readings.into_iter().map(Reading::finish).collect::<Result<_>>()?))
        };
        let read = self.table.hold_then(
            |held| self.matches(held).then(|| start(held)).transpose(),
            |started| started.map(finish).transpose(),
        );
        match read.as_ref().map_err(|cause| cause.kind()) {
            Err(ErrorKind::Unsupported) => self.lacks_decoder.set(true),
            Err(ErrorKind::InvalidInput) if field.is_encoded => {
                self.undecodable.borrow_mut().insert(field.name.clone());
            }
            _ => return read,
        }
        Ok(None)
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

/// At most `wanted` of `steps`, evenly spread.
pub(super) fn thinned(steps: &[u64], wanted: usize) -> Vec<u64> {
    spread(steps.len() as u64, wanted as u64).map(|index| steps[index as usize]).collect()
}

/// The number that a step has now, unless it has gone.
pub(super) fn live_number(episodes: &Episodes, step_id: u64) -> Option<u64> {
    episodes.step_ids.number_of(step_id).filter(|&step| episodes.is_live(step))
}
