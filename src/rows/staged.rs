//! Writing for an import, which decides for itself where episodes end.

use std::ops::Range;

use super::{Prepared, Rows, push};
use crate::index::End;
use crate::table::IMPORT_STREAM;

/// Where an episode's final values are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FinalValues {
    Nowhere,
    /// In the next values of this row of the write.
    NextOf(usize),
    /// In this row of the write, which need not be a step.
    Row(usize),
    /// In the next values that an earlier write left.
    Pending,
}

impl Prepared<'_> {
    pub fn has_next(&self) -> bool {
        self.has_next
    }

    /// The flagged rows from `start` on.
    pub fn flags_from(&self, start: usize) -> impl Iterator<Item = (usize, End)> {
        let later = &self.ends[self.ends.partition_point(|end| end.0 <= start)..];
        later.iter().map(|&(stop, end)| (stop - 1, end))
    }
}

impl Rows {
    /// Whether `row` repeats the next values at `previous`.
    #[inline]
    pub fn continues(&self, write: &Prepared<'_>, previous: FinalValues, row: usize) -> bool {
        let mut fields = self.layout.next_fields.iter();
        match (previous, self.pending.get(IMPORT_STREAM)) {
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
        push(&mut self.steps, &self.layout.steps, &write.current, rows);
    }

    /// Returns whether there were any.
    pub fn push_final_values(&mut self, write: &Prepared<'_>, place: FinalValues) -> bool {
        let (cells, row) = match place {
            FinalValues::Nowhere => return false,
            FinalValues::NextOf(row) => (&write.next, row),
            FinalValues::Row(row) => (&write.current, row),
            FinalValues::Pending => return self.push_pending(),
        };
        self.spare_finals_if_few();
        push(&mut self.finals, &self.layout.finals, cells, row..row + 1);
        true
    }

    /// Makes the next values that an earlier write left final, if it left any.
    pub fn push_pending(&mut self) -> bool {
        let is_held = self.pending.get(IMPORT_STREAM).is_some();
        self.finish_episode(IMPORT_STREAM);
        is_held
    }

    /// Keeps the open episode's last next values for the following write.
    pub fn hold(&mut self, write: &Prepared<'_>, place: FinalValues) {
        match place {
            FinalValues::NextOf(row) => {
                self.pending.set(IMPORT_STREAM, write.next.iter().map(|cells| cells.row(row)));
            }
            FinalValues::Pending => {}
            _ => drop(self.pending.take(IMPORT_STREAM)),
        }
    }
}
