//! The values in an [`Array`], whatever its type.

use std::ops::Range;

use engine::model::cast::Number;
use engine::model::image::label_of;
use engine::model::{Array, Attribute, DType, Field, Result};

/// The least that a string is taken to need.
pub(crate) const STRING_BYTES: usize = 256;

/// What one step's value takes, or is taken to.
pub(crate) fn guessed_width(field: &Field) -> usize {
    field.width().unwrap_or(STRING_BYTES)
}

/// Room for the field's values, or for its image files if it is encoded.
pub(crate) fn zeroed(field: &Field, rows: usize) -> Result<Array> {
    match field.is_encoded {
        true => Array::try_zeroed_rows(DType::Bytes, rows, &[]),
        false => Array::try_zeroed_rows(field.dtype, rows, &field.shape),
    }
}

/// Deals out the rows of `entries` to the items of a ragged array, so many to each.
pub(crate) fn deal(entries: &Array, lengths: &[usize], items: &mut [Vec<u8>]) {
    let mut rest = entries.as_bytes();
    let entry_bytes = rest.len() / entries.shape()[0].max(1);
    for (item, len) in items.iter_mut().zip(lengths) {
        *item = rest.split_off(..len * entry_bytes).unwrap_or_default().to_vec();
    }
}

/// Some rows of an encoded field's items, which have all the packet groups that they name.
pub(crate) fn rows_of_items(items: &Array, rows: Range<usize>, field: &Field) -> Result<Array> {
    let (mut copy, mut last_group) = (items.copy_of_rows(rows.clone())?, None);
    for (item, row) in copy.items_mut().iter_mut().zip(rows) {
        let Some(label) = label_of(item, field) else { continue };
        if last_group.replace(label.group) != Some(label.group) {
            let nearest = items.items()[..=row].iter().rev().chain(&items.items()[row..]);
            *item = label.with(label.group_in(nearest.map(Vec::as_slice)).unwrap_or_default());
        }
    }
    Ok(copy)
}

pub(crate) fn is_blank(value: &[u8]) -> bool {
    value.iter().all(|&byte| byte == 0)
}

/// One value of an [`Array`] of this type.
pub(crate) fn attribute(dtype: DType, bytes: &[u8]) -> Attribute {
    match dtype {
        DType::Text => String::from_utf8_lossy(bytes).into_owned().into(),
        DType::Bytes => bytes.to_vec().into(),
        DType::Bool => (bytes != [0]).into(),
        _ => match Number::read(dtype, bytes) {
            Number::Int(value) => Attribute::Int(value),
            Number::Float(value) => value.into(),
        },
    }
}

/// The values of an array with one number for each row.
pub(crate) fn numbers(array: &Array) -> impl Iterator<Item = f64> {
    let elements = array.as_bytes().chunks_exact(array.dtype().size().unwrap_or(1));
    elements.map(|bytes| Number::read(array.dtype(), bytes).to_f64())
}
