//! Filling arrays with fields' values, wherever those are held.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Rows;
use super::layout::Packing;
use crate::model::{Array, Result, memory};
use crate::storage::column::{Column, Fetch, Target};

/// One array, and where each of its cells comes from. [`NO_ROW`] leaves a cell as it is.
pub(crate) struct Gather<'a> {
    pub field: usize,
    /// The place of `out` among the arrays that [`Fetch::finish`] will get.
    pub array: usize,
    pub steps: &'a [u64],
    /// Final rows; empty if none is needed.
    pub finals: &'a [u64],
    /// A cell, and the stream whose pending next value goes there.
    pub pending: &'a [(usize, u32)],
    /// Strings or image files go into an array of items.
    pub out: &'a mut Array,
}

impl Rows {
    /// Copies the values that are in memory. The others are in what it returns.
    pub fn gather(&self, all: &mut [Gather<'_>]) -> Result<Fetch> {
        let (mut narrowed, mut fetch) = (Vec::new(), Fetch::default());
        for (place, one) in all.iter_mut().enumerate() {
            let overlay = self.overlays.iter().find(|overlay| overlay.number == one.field);
            if overlay.is_some() || self.schema().stored()[one.field].default.is_some() {
                memory::check(size_of_val(one.steps))?;
                let unchanged =
                    overlay.map(|own| own.gather(one.steps, (one.array, one.out), &mut fetch));
                let unchanged = unchanged.transpose()?.map_or(one.steps.into(), Cow::Owned);
                narrowed.push((place, self.fill_defaults(one.field, unchanged, one.out)));
            }
        }
        let steps = all.iter_mut().enumerate().map(|(place, one)| {
            let remaining = narrowed.iter().find(|remaining| remaining.0 == place);
            let steps = remaining.map_or(one.steps, |remaining| &remaining.1);
            (one.field, steps, one.array, &mut *one.out)
        });
        self.gather_from(&self.steps, &self.layout.steps, steps, &mut fetch)?;
        let finals = all.iter_mut().filter(|one| !one.finals.is_empty());
        let finals = finals.map(|one| (one.field, one.finals, one.array, &mut *one.out));
        self.gather_from(&self.finals, &self.layout.finals, finals, &mut fetch)?;
        for one in all {
            for &(cell, stream) in one.pending {
                let Some(values) = self.pending.get(stream) else { continue };
                one.out.set_row(cell, &values[one.field]);
            }
        }
        Ok(fetch)
    }

    /// Fills each array with a field's rows, a column at a time.
    fn gather_from<'a>(
        &self,
        columns: &[Column],
        packing: &Packing,
        arrays: impl Iterator<Item = (usize, &'a [u64], usize, &'a mut Array)>,
        fetch: &mut Fetch,
    ) -> Result<()> {
        let (fields, mut targets) = (self.schema().stored(), SmallVec::<[Target; 8]>::new());
        for (field, rows, array, out) in arrays {
            if let Some(cell) = packing.cells[field] {
                let width = fields[field].stored_width().unwrap_or(0);
                targets.push(Target {
                    column: cell.column,
                    array,
                    rows,
                    offset: cell.offset,
                    width,
                    out,
                });
            }
        }
        targets.sort_by_key(|target| (target.column, target.rows.as_ptr()));
        for targets in targets.chunk_by_mut(|a, b| a.column == b.column) {
            columns[targets[0].column].gather(targets, fetch)?;
        }
        Ok(())
    }
}
