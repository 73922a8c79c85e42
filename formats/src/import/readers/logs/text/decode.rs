//! The second pass over a text, which fills arrays of the types that the first has found.

use std::collections::HashMap;

use engine::model::cast::Number;
use engine::model::{Array, DType, Error, Field, Result, error, memory};
use rayon::prelude::*;

use super::{Sink, Syntax, TextChunk, TextChunks};
use crate::errors::in_order;
use crate::import::readers::logs::cells::LogCell;
use crate::import::readers::logs::file::{LogFile, LogSource, ReadRows};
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
    sources: &'a [LogSource],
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

impl DecodedValues {
    /// Adds so many values that are missing.
    fn pad(&mut self, count: usize, source: &LogSource, line: u64) -> Result<()> {
        let field = &source.field;
        match field.width() {
            _ if !source.may_have_gaps => return Err(changed(line)),
            None => self.items.resize(self.items.len() + count, Vec::new()),
            Some(width) if field.dtype == DType::F64 => {
                let (start, len) = (self.bytes.len(), count.saturating_mul(width));
                memory::check(len)?;
                self.bytes.resize(start + len, 0);
                let places = self.bytes[start..].chunks_exact_mut(size_of::<f64>());
                places.for_each(|place| Number::Float(f64::NAN).write(field.dtype, place));
            }
            Some(_) => return Err(changed(line)),
        }
        self.count += count;
        Ok(())
    }
}

impl Sink for TextDecoder<'_> {
    fn column(&mut self, key: &str) -> Result<Option<usize>> {
        Ok(self.numbers.get(key).copied())
    }

    fn push(&mut self, column: usize, cell: LogCell<'_>, line: u64) -> Result<()> {
        let (source, values) = (&self.sources[column], &mut self.values[column]);
        let field = &source.field;
        match (cell, field.dtype.size()) {
            (LogCell::Missing, _) | (LogCell::Placeholder(_), Some(_)) => {
                return values.pad(1, source, line);
            }
            (_, None) => values.items.push(cell.text().unwrap_or_default().into()),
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
        values.count += 1;
        Ok(())
    }

    fn end_record(&mut self, steps: usize, line: u64) -> Result<()> {
        for (values, source) in self.values.iter_mut().zip(self.sources) {
            match values.count - self.rows {
                count if count == steps => {}
                0 => values.pad(steps, source, line)?,
                _ => return Err(changed(line)),
            }
        }
        self.rows += steps;
        Ok(())
    }
}

pub(crate) fn reader(file: &LogFile, syntax: Syntax, sources: Vec<LogSource>) -> Result<ReadRows> {
    let (mut chunks, notation) = (TextChunks::open(&file.path, &syntax)?, file.notation);
    let numbers = sources.iter().map(|source| source.field.name.clone()).zip(0..).collect();
    Ok(Box::new(move |rows| {
        let decode = |chunk: &TextChunk| {
            let values = vec![DecodedValues::default(); sources.len()];
            let mut decoder = TextDecoder { sources: &sources, numbers: &numbers, values, rows: 0 };
            syntax.parse(chunk, notation, &mut decoder).map(|()| decoder)
        };
        let mut decoded = in_order(chunks.next(rows)?.par_iter().map(decode))?;
        if decoded.is_empty() {
            return Ok(None);
        }
        let rows = decoded.iter().map(|decoder| decoder.rows).sum();
        let mut arrays = Vec::new();
        for (number, LogSource { field, .. }) in sources.iter().enumerate() {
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
