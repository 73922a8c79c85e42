//! Appending copies of rows that are already stored.

use super::layout::Packing;
use super::prepare::Cells;
use super::{Rows, push};
use crate::model::{Array, DType, Field, Result};
use crate::storage::column::{Column, Fetch};

impl Rows {
    /// Fields that have next values come from `held`, and the others from `live`, as they are after
    /// any updates. Returns how many bytes that was.
    pub fn copy_steps(&mut self, live: &[u64], held: &[u64]) -> Result<usize> {
        let (fields, packing) = (self.layout.schema.stored(), &self.layout.steps);
        let rows_of = |field: &Field| if field.has_next { held } else { live };
        let mut arrays = read(&self.steps, packing, fields, rows_of)?;
        for overlay in &self.overlays {
            if let Some(array) = &mut arrays[overlay.number] {
                let mut fetch = Fetch::default();
                overlay.gather(live, (0, array), &mut fetch)?;
                fetch.finish(std::slice::from_mut(array))?;
            }
        }
        Ok(append(&mut self.steps, packing, &arrays, held.len()))
    }

    /// As [`Self::copy_steps`], for final rows.
    pub fn copy_finals(&mut self, rows: &[u64]) -> Result<usize> {
        let (fields, packing) = (self.layout.schema.stored(), &self.layout.finals);
        let arrays = read(&self.finals, packing, fields, |_| rows)?;
        Ok(append(&mut self.finals, packing, &arrays, rows.len()))
    }
}

/// An array for each field that `packing` has, in its stored form.
fn read<'a>(
    columns: &[Column],
    packing: &Packing,
    fields: &[Field],
    rows_of: impl Fn(&Field) -> &'a [u64],
) -> Result<Vec<Option<Array>>> {
    let read = |(field, cell): (&Field, &Option<_>)| {
        let Some(super::layout::Cell { column, offset }) = *cell else { return Ok(None) };
        let (rows, width) = (rows_of(field), field.stored_width());
        let mut out = match width {
            Some(width) => Array::try_zeroed_rows(DType::U8, rows.len(), &[width])?,
            None => Array::try_zeroed_rows(DType::Bytes, rows.len(), &[])?,
        };
        columns[column].read(rows, (offset, width.unwrap_or(0)), &mut out).map(|()| Some(out))
    };
    fields.iter().zip(&packing.cells).map(read).collect()
}

fn append(
    columns: &mut [Column],
    packing: &Packing,
    arrays: &[Option<Array>],
    rows: usize,
) -> usize {
    let items: Vec<Vec<&[u8]>> = (arrays.iter())
        .map(|array| array.iter().flat_map(Array::items).map(Vec::as_slice).collect())
        .collect();
    let cells: Vec<Cells> = (arrays.iter().zip(&items))
        .map(|(array, items)| match array {
            Some(array) if items.is_empty() => {
                Cells::Fixed(array.as_bytes().into(), array.shape()[1])
            }
            _ => Cells::Items(items),
        })
        .collect();
    push(columns, packing, &cells, 0..rows);
    cells.iter().map(Cells::bytes).sum()
}
