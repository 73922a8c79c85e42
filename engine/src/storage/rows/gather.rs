//! Filling arrays with fields' values, wherever those are held.

use smallvec::SmallVec;

use super::Rows;
use super::layout::Packing;
use crate::model::{Array, Context, Result, memory};
use crate::storage::column::{Column, Target};

/// One array, and where each of its cells comes from. [`NO_ROW`] leaves a cell as it is.
pub(crate) struct Gather<'a> {
    pub field: usize,
    pub steps: &'a [u64],
    /// Final rows; empty if none is needed.
    pub finals: &'a [u64],
    /// A cell, and the stream whose pending next value goes there.
    pub pending: &'a [(usize, u32)],
    /// Strings or image files go into an array of items.
    pub out: &'a mut Array,
}

impl Rows {
    pub fn gather(&self, all: &mut [Gather<'_>]) -> Result<()> {
        let mut not_overwritten = Vec::new();
        for overlay in &self.overlays {
            for (place, one) in
                all.iter_mut().enumerate().filter(|one| one.1.field == overlay.number)
            {
                memory::check(size_of_val(one.steps))?;
                not_overwritten.push((place, overlay.gather(one.steps, one.out)?));
            }
        }
        let steps = all.iter_mut().enumerate().map(|(place, one)| {
            let remaining = not_overwritten.iter().find(|remaining| remaining.0 == place);
            (one.field, remaining.map_or(one.steps, |remaining| &remaining.1), &mut *one.out)
        });
        self.gather_from(&self.steps, &self.layout.steps, steps)?;
        let finals = all.iter_mut().filter(|one| !one.finals.is_empty());
        let finals = finals.map(|one| (one.field, one.finals, &mut *one.out));
        self.gather_from(&self.finals, &self.layout.finals, finals).at(|| "final values")?;
        for one in all {
            for &(cell, stream) in one.pending {
                let Some(values) = self.pending.get(stream) else { continue };
                one.out.set_row(cell, &values[one.field]);
            }
        }
        Ok(())
    }

    /// Fills each array with a field's rows, a column at a time.
    fn gather_from<'a>(
        &self,
        columns: &[Column],
        packing: &Packing,
        arrays: impl Iterator<Item = (usize, &'a [u64], &'a mut Array)>,
    ) -> Result<()> {
        let (fields, mut targets) = (self.schema().stored(), SmallVec::<[Target; 8]>::new());
        for (field, rows, out) in arrays {
            if let Some(cell) = packing.cells[field] {
                let width = fields[field].stored_width().unwrap_or(0);
                targets.push(Target { column: cell.column, rows, offset: cell.offset, width, out });
            }
        }
        targets.sort_by_key(|target| (target.column, target.rows.as_ptr()));
        for targets in targets.chunk_by_mut(|a, b| a.column == b.column) {
            let column = targets[0].column;
            columns[column].gather(targets).at(|| {
                let names = packing.columns[column].fields.iter().map(|&i| &fields[i].name);
                format!("fields {:?}", names.collect::<Vec<_>>())
            })?;
        }
        Ok(())
    }
}
