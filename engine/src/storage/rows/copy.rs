//! Appending copies of rows that are already stored.

use super::layout::{Cell, Packing};
use super::prepare::Cells;
use super::{Rows, push};
use crate::model::{Array, DType, Field, Result, bail};
use crate::storage::column::{Column, Fetch, NO_ROW};

impl Rows {
    /// Fields that have next values come from `held`, and the others from `live`, as they are after
    /// any updates. Returns how many bytes that was.
    pub fn copy_steps(&mut self, live: &[u64], held: &[u64]) -> Result<usize> {
        let rows_of = |field: &Field| if field.has_next { held } else { live };
        let mut arrays = self.read_stored(&self.steps, &self.layout.steps, rows_of)?;
        for overlay in &self.overlays {
            if let Some(array) = &mut arrays[overlay.number] {
                let mut fetch = Fetch::default();
                overlay.gather(live, (0, array), &mut fetch)?;
                fetch.finish(std::slice::from_mut(array))?;
            }
        }
        Ok(append(&mut self.steps, &self.layout.steps, &arrays, held.len()))
    }

    /// As [`Self::copy_steps`], for final rows.
    pub fn copy_finals(&mut self, rows: &[u64]) -> Result<usize> {
        let arrays = self.read_stored(&self.finals, &self.layout.finals, |_| rows)?;
        Ok(append(&mut self.finals, &self.layout.finals, &arrays, rows.len()))
    }

    /// For rows that have gone on since a stream's episode was open: has its next values be those of
    /// the step that followed, or with `is_final`, of a final row.
    pub fn set_pending_from(&mut self, stream: u32, row: u64, is_final: bool) -> Result<()> {
        let (columns, packing) = match is_final {
            true => (&self.finals, &self.layout.finals),
            false => (&self.steps, &self.layout.steps),
        };
        if !columns.iter().all(|column| row < column.rows().end) {
            bail!(Corrupt, "its columns do not match its episodes");
        }
        let rows = [row, NO_ROW];
        let arrays =
            self.read_stored(columns, packing, |f| &rows[usize::from(!f.has_next)..][..1])?;
        let values = arrays.iter().map(|array| array.as_ref().map_or(&[][..], |own| own.row(0)));
        self.pending.set(stream, values);
        Ok(())
    }

    /// Forgets the next values of other streams than these.
    pub fn keep_pending_of(&mut self, streams: &[u32]) {
        let others = Vec::from_iter(self.pending.streams().filter(|s| !streams.contains(s)));
        others.into_iter().for_each(|stream| self.discard_episode(stream));
    }

    /// An array for each field that `packing` has, in its stored form.
    fn read_stored<'a>(
        &self,
        columns: &[Column],
        packing: &Packing,
        rows_of: impl Fn(&Field) -> &'a [u64],
    ) -> Result<Vec<Option<Array>>> {
        let read = |(number, field): (usize, &Field)| {
            let Some(Cell { column, offset }) = packing.cells[number] else { return Ok(None) };
            let (rows, width) = (rows_of(field), field.stored_width());
            let mut out = match width {
                Some(width) => Array::try_zeroed_rows(DType::U8, rows.len(), &[width])?,
                None => Array::try_zeroed_rows(DType::Bytes, rows.len(), &[])?,
            };
            let rows = self.fill_defaults(number, rows.into(), &mut out);
            columns[column].read(&rows, (offset, width.unwrap_or(0)), &mut out).map(|()| Some(out))
        };
        self.schema().stored().iter().enumerate().map(read).collect()
    }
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
