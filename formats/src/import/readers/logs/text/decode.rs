//! The second pass over a text, which fills arrays of the types that the first has found.

use std::collections::HashMap;
use std::path::Path;

use engine::model::{Array, Error, Field, Result, error};
use rayon::prelude::*;

use super::{Sink, Syntax, TextChunk, TextChunks};
use crate::errors::in_order;
use crate::import::readers::logs::cells::LogCell;
use crate::import::readers::logs::file::ReadRows;
use crate::values::zeroed;

/// One field's values, within a chunk.
#[derive(Clone, Default)]
struct DecodedValues {
    count: usize,
    bytes: Vec<u8>,
    /// Texts, or ragged values.
    items: Vec<Vec<u8>>,
}

struct TextDecoder<'a> {
    fields: &'a [Field],
    numbers: &'a HashMap<String, usize>,
    values: Vec<DecodedValues>,
    rows: usize,
}

/// The first pass has seen every value.
fn changed(line: u64) -> Error {
    error!(InvalidInput, "line {line} changed during the import")
}

fn fits(shape: &[usize], field: &Field) -> bool {
    shape == field.shape
        || (field.is_ragged() && (shape == [0] || shape.get(1..) == field.shape.get(1..)))
}

impl Sink for TextDecoder<'_> {
    fn column(&mut self, key: &str) -> Result<Option<usize>> {
        Ok(self.numbers.get(key).copied())
    }

    fn push(&mut self, column: usize, cell: LogCell<'_>, line: u64) -> Result<()> {
        let (field, values) = (&self.fields[column], &mut self.values[column]);
        values.count += 1;
        match (cell, field.dtype.size()) {
            (LogCell::Blank, None) => values.items.push(Vec::new()),
            (LogCell::Text(text) | LogCell::Numbers(_, text), None) => {
                values.items.push(text.into())
            }
            (LogCell::Numbers(numbers, _), Some(size)) if fits(&numbers.shape, field) => {
                let bytes = match field.is_ragged() {
                    true => values.items.push_mut(Vec::new()),
                    false => &mut values.bytes,
                };
                let start = bytes.len();
                bytes.resize(start + numbers.elements.len() * size, 0);
                let places = bytes[start..].chunks_exact_mut(size);
                numbers.elements.iter().zip(places).for_each(|(n, out)| n.write(field.dtype, out));
            }
            _ => return Err(changed(line)),
        }
        Ok(())
    }

    fn end_record(&mut self, steps: usize, line: u64) -> Result<()> {
        self.rows += steps;
        match self.values.iter().all(|values| values.count == self.rows) {
            true => Ok(()),
            false => Err(changed(line)),
        }
    }
}

pub(crate) fn reader(path: &Path, syntax: Syntax, fields: Vec<Field>) -> Result<ReadRows> {
    let mut chunks = TextChunks::open(path, &syntax)?;
    let numbers = fields.iter().map(|field| field.name.clone()).zip(0..).collect();
    Ok(Box::new(move |rows| {
        let decode = |chunk: &TextChunk| {
            let values = vec![DecodedValues::default(); fields.len()];
            let mut decoder = TextDecoder { fields: &fields, numbers: &numbers, values, rows: 0 };
            syntax.parse(chunk, &mut decoder).map(|()| decoder)
        };
        let mut decoded = in_order(chunks.next(&syntax, rows)?.par_iter().map(decode))?;
        if decoded.is_empty() {
            return Ok(None);
        }
        let rows = decoded.iter().map(|decoder| decoder.rows).sum();
        let mut arrays = Vec::new();
        for (number, field) in fields.iter().enumerate() {
            let pieces = decoded.iter_mut().map(|d| std::mem::take(&mut d.values[number]));
            arrays.push(concatenate(field, rows, pieces)?);
        }
        Ok(Some((rows, arrays)))
    }))
}

fn concatenate(
    field: &Field,
    rows: usize,
    pieces: impl Iterator<Item = DecodedValues>,
) -> Result<Array> {
    let (mut array, mut row) = (zeroed(field, rows)?, 0);
    if array.has_items() {
        let items = pieces.flat_map(|piece| piece.items);
        array.items_mut().iter_mut().zip(items).for_each(|(place, item)| *place = item);
        return Ok(array);
    }
    for DecodedValues { count, bytes, .. } in pieces {
        array.rows_mut(row..row + count).copy_from_slice(&bytes);
        row += count;
    }
    Ok(array)
}
