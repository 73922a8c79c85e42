//! Parquet's columns with nulls, at any depth. A missing number is NaN, and a string or list empty.

use std::ops::Range;

use arrow_array::{Array as _, ArrayRef};
use engine::model::cast::Number;
use engine::model::{Array, DType, Field, Result, bail, shape};

use crate::containers::arrow::{Leaves, copy, field_of, string_at, unnest};
use crate::values::zeroed;

/// The runs of values that are not null.
pub(super) fn present(values: &ArrayRef) -> Vec<Range<usize>> {
    match values.logical_nulls() {
        Some(nulls) => nulls.valid_slices().map(|(start, end)| start..end).collect(),
        None => Vec::from_iter((!values.is_empty()).then_some(0..values.len())),
    }
}

fn has_nulls(values: &ArrayRef) -> bool {
    values.logical_null_count() > 0 || has_holes(values)
}

fn has_holes(lists: &ArrayRef) -> bool {
    unnest(lists).is_some_and(|(elements, _)| has_nulls(&elements))
}

/// The first list that is there, but lacks an element.
pub(super) fn first_hole(lists: &ArrayRef) -> Option<usize> {
    let runs = has_holes(lists).then(|| present(lists))?;
    runs.into_iter().flatten().find(|&row| has_holes(&lists.slice(row, 1)))
}

/// What no value has been copied into. A type without NaN has zeros.
pub(super) fn blank(field: &Field, rows: usize) -> Result<Array> {
    let mut array = zeroed(field, rows)?;
    if let Some(size) = field.dtype.size().filter(|_| field.dtype.is_float()) {
        let places = array.bytes_mut().chunks_exact_mut(size);
        places.for_each(|place| Number::Float(f64::NAN).write(field.dtype, place));
    }
    Ok(array)
}

/// The column that has the field's name.
pub(super) fn filled(leaves: &Leaves, field: &Field) -> Result<Array> {
    let (key, values) = (&*field.name, leaves.get(&field.name)?);
    if field.dtype == DType::Text
        && let Ok(integers) = field_of(key, values)
        && integers.is_one_number()
    {
        return digits(&filled(leaves, &integers)?, values, field);
    }
    if !has_nulls(values) {
        return leaves.array(key, field);
    }
    let (mut array, column) = (blank(field, leaves.len)?, Column { key, dtype: field.dtype });
    let in_file = |row| leaves.first + row as u64;
    if !array.has_items() {
        return column.copy(values, &field.shape, array.bytes_mut(), &in_file).map(|()| array);
    }
    for row in present(values).into_iter().flatten() {
        let list = values.slice(row, 1);
        array.items_mut()[row] = match shape::split_ragged(array.shape()).zip(unnest(&list)) {
            Some(((_, inner), (entries, _))) => {
                let mut item = blank(&Field::new(key, field.dtype, inner), entries.len())?;
                column.copy(&entries, inner, item.bytes_mut(), &|_| in_file(row))?;
                item.as_bytes().to_vec()
            }
            None => string_at(values, row).unwrap_or_default().to_vec(),
        };
    }
    Ok(array)
}

/// Integers that are too long for a type with NaN, as text.
fn digits(integers: &Array, values: &ArrayRef, field: &Field) -> Result<Array> {
    let mut texts = zeroed(field, values.len())?;
    for row in present(values).into_iter().flatten() {
        texts.items_mut()[row] =
            Number::read(integers.dtype(), integers.row(row)).to_string().into();
    }
    Ok(texts)
}

struct Column<'a> {
    key: &'a str,
    dtype: DType,
}

impl Column<'_> {
    /// Copies the numbers that are there into `out`, which has room of this shape for each value.
    fn copy(
        &self,
        values: &ArrayRef,
        shape: &[usize],
        out: &mut [u8],
        in_file: &dyn Fn(usize) -> u64,
    ) -> Result<()> {
        let width = out.len() / values.len().max(1);
        for run in present(values) {
            let (values, first) = (values.slice(run.start, run.len()), run.start);
            let out = &mut out[first * width..run.end * width];
            let Some(((&side, inner), (elements, start))) =
                shape.split_first().zip(unnest(&values))
            else {
                let mut numbers = Array::try_zeroed_rows(self.dtype, run.len(), shape)?;
                copy((self.key, &values), &mut numbers, 0, in_file(first))?;
                out.copy_from_slice(numbers.as_bytes());
                continue;
            };
            let lengths = (0..run.len()).map(|list| start(list + 1) - start(list));
            if let Some((list, found)) = lengths.enumerate().find(|list| list.1 != side) {
                let (key, row) = (self.key, in_file(first + list));
                bail!(
                    InvalidInput,
                    "{key:?}, row {row}: a list has {found} elements, where others have {side}"
                );
            }
            self.copy(&elements, inner, out, &|element| in_file(first + element / side))?;
        }
        Ok(())
    }
}
