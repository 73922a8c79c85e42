//! The kinds of file that datasets come in, whatever their contents mean. Those of named arrays
//! are all a [`Container`].

pub(crate) mod arrow;
mod bands;
mod files;
mod hdf5;
pub(crate) mod json;
mod lines;
pub(crate) mod mp4;
mod npy;
mod source_file;
mod text;
mod undecodable;
pub(crate) mod unicode;
mod zarr;
mod zip;

pub(crate) use files::*;
pub(crate) use hdf5::Hdf5;
pub(crate) use lines::Lines;
pub(crate) use npy::NpzFile;
pub(crate) use source_file::{SourceFile, open_file};
pub(crate) use zarr::Zarr;
pub(crate) use zip::member_names;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use engine::model::limits::{MAX_SOURCE_CHUNK_BYTES, MAX_VALUE_BYTES, check_step_count};
use engine::model::schema::is_within;
use engine::model::{Array, Attributes, Context, DType, Field, Result, bail, cast, error};

use crate::values::{numbers, zeroed};

/// Reads one array, best from front to back.
pub(crate) trait RowReader: Send {
    /// Fills `rows` of `out` with the array's rows from `start` on.
    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()>;

    /// Fails if no row could be read, for lack of a decoder.
    fn check_codecs(&self) -> Result<()> {
        Ok(())
    }

    /// What it would keep between reads, so as to decode nothing twice.
    fn buffer_bytes(&self) -> usize {
        0
    }

    fn limit_buffer(&mut self, _bytes: usize) {}

    /// Whether each row is a list of numbers with a length of its own.
    fn is_ragged(&self) -> bool {
        false
    }
}

/// An array, or the reason why its elements cannot be read.
pub(crate) type ArrayEntry = Result<ArrayReader, String>;

/// One array of a container.
pub(crate) struct ArrayReader {
    name: String,
    dtype: DType,
    pub shape: Vec<u64>,
    pub reader: Box<dyn RowReader>,
    /// For strings, how long one is expected to be.
    pub string_bytes: usize,
    /// The most that it decodes at once, however few rows are asked for.
    pub chunk_bytes: u64,
}

impl ArrayReader {
    /// What one of its rows holds.
    pub fn field(&self, name: &str) -> Field {
        // No side that a header claims may pass for the one that varies.
        let sides = self.shape.iter().skip(1).map(|&side| (side as usize).min(Field::VARIABLE - 1));
        let shape = Vec::from_iter(sides.chain(self.reader.is_ragged().then_some(Field::VARIABLE)));
        Field::new(name, self.dtype, &shape)
    }

    /// Where all its byte strings have the same length, they may be the rows of a matrix.
    pub fn may_have_byte_strings(&self) -> bool {
        let is_matrix = matches!(self.shape[..], [_, width] if width <= MAX_VALUE_BYTES as u64);
        self.dtype == if is_matrix { DType::U8 } else { DType::Bytes }
    }

    pub fn check_chunks(&self) -> Result<()> {
        let (name, bytes, limit) = (&self.name, self.chunk_bytes, MAX_SOURCE_CHUNK_BYTES);
        if bytes > limit {
            bail!(InvalidInput, "{name:?} has chunks of {bytes} bytes; the limit is {limit}");
        }
        self.reader.check_codecs().at(|| format!("{name:?}"))
    }

    /// As [`RowReader::read`], into an array of any type that the numbers fit, or of byte strings.
    pub fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let (count, from, to) = (rows.len(), self.dtype, out.dtype());
        let read = || {
            if from == to {
                return self.reader.read(start, out, rows);
            }
            let mut stored = zeroed(&self.field(""), count)?;
            self.reader.read(start, &mut stored, 0..count)?;
            if (from, to) == (DType::U8, DType::Bytes) {
                rows.enumerate().for_each(|(own, row)| out.set_row(row, stored.row(own)));
            } else if stored.has_items() {
                for (item, given) in out.items_mut()[rows].iter_mut().zip(stored.items()) {
                    *item = cast::convert(given, from, to)?;
                }
            } else {
                out.rows_mut(rows).copy_from_slice(&cast::convert(stored.as_bytes(), from, to)?);
            }
            Ok(())
        };
        read().at(|| format!("{:?}, rows {start} to {}", self.name, start + count as u64))
    }
}

pub(crate) type ArrayFile = Arc<dyn Container>;

pub(crate) trait Container: Send + Sync {
    /// The paths of its arrays, sorted.
    fn names(&self) -> &[String];

    /// Reads the header of one of those.
    fn open(&self, name: &str) -> Result<ArrayEntry>;

    /// The other files that hold some of the arrays that have been opened.
    fn linked_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The single values, none of them long, that are attached to a group.
    fn attributes(&self, _group: &str) -> Result<Attributes> {
        Ok(Attributes::new())
    }
}

impl dyn Container + '_ {
    /// The paths that start with `prefix`, without it.
    pub fn names_after<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let later = &self.names()[self.names().partition_point(|name| **name < *prefix)..];
        later.iter().map_while(move |name| name.strip_prefix(prefix))
    }

    /// Whether it has an array or a group of this name.
    pub fn has(&self, name: &str) -> bool {
        self.names_after(name).any(|rest| is_within(rest, ""))
    }

    /// The path of the array of this name, or of the first in the group of this name.
    pub fn first_within(&self, name: &str) -> String {
        let rest = self.names_after(name).find(|rest| is_within(rest, ""));
        format!("{name}{}", rest.unwrap_or_default())
    }

    pub fn entry(&self, name: &str) -> Result<ArrayEntry> {
        if self.names().binary_search_by(|known| (**known).cmp(name)).is_err() {
            bail!(InvalidInput, "it has no array {name:?}");
        }
        let entry = self.open(name).at(|| format!("{name:?}"))?;
        Ok(entry.map_err(|reason| format!("{name:?} is {reason}")))
    }

    pub fn reader(&self, name: &str) -> Result<ArrayReader> {
        self.entry(name)?.map_err(|reason| error!(InvalidInput, "{reason}"))
    }

    /// Whether it has an array of this name, with rows that can be read.
    pub fn has_rows(&self, name: &str) -> bool {
        self.reader(name).is_ok_and(|array| !array.shape.is_empty())
    }

    /// Refuses a container that lacks one of the arrays or groups that `layout` needs.
    pub fn require(&self, layout: &str, names: &[&str]) -> Result<()> {
        let Some(missing) = names.iter().find(|name| !self.has(name)) else { return Ok(()) };
        let some = &self.names()[..self.names().len().min(12)];
        let more = if self.names().len() > some.len() { " and more" } else { "" };
        bail!(InvalidInput, "it has no {missing:?}, which {layout} needs; it has {some:?}{more}")
    }

    /// The length of an array that has a row for each step.
    pub fn rows_of(&self, name: &str) -> Result<u64> {
        let Some(&rows) = self.reader(name)?.shape.first() else {
            bail!(InvalidInput, "{name:?} is a scalar, not a row for each step");
        };
        check_step_count(rows).at(|| format!("{name:?}")).map(|()| rows)
    }

    /// An array with one value in each row. A scalar comes as one row.
    pub fn values(&self, name: &str) -> Result<Array> {
        values_of(name, self.reader(name)?)
    }

    /// Applies `meaning` to the number in each row.
    pub fn numbers<T>(&self, name: &str, meaning: impl Fn(f64) -> T) -> Result<Vec<T>> {
        numbers_of(name, self.reader(name)?, meaning)
    }

    /// As [`Self::numbers`], for an array that must have so many rows.
    pub fn flags_by(&self, name: &str, rows: u64, is_set: fn(f64) -> bool) -> Result<Vec<bool>> {
        let array = self.reader(name)?;
        let found = array.shape.first().copied().unwrap_or(1);
        if found != rows {
            bail!(InvalidInput, "{name:?} has {found} rows, but there should be {rows}");
        }
        numbers_of(name, array, is_set)
    }

    /// Whatever is not zero is true.
    pub fn flags(&self, name: &str, rows: u64) -> Result<Vec<bool>> {
        self.flags_by(name, rows, |number| number != 0.0)
    }
}

fn values_of(name: &str, array: ArrayReader) -> Result<Array> {
    let shape = &array.shape;
    if shape.iter().skip(1).any(|&side| side != 1) {
        bail!(InvalidInput, "{name:?} has the shape {shape:?}, not one number a step");
    }
    if array.reader.is_ragged() {
        bail!(InvalidInput, "{name:?} is {}, not one number a step", array.field(name));
    }
    array.check_chunks()?;
    let rows = shape.first().copied().unwrap_or(1);
    let ArrayReader { dtype, mut reader, .. } = array;
    let mut read = || {
        check_step_count(rows)?;
        let mut values = Array::try_zeroed_rows(dtype, rows as usize, &[])?;
        reader.read(0, &mut values, 0..rows as usize).map(|()| values)
    };
    read().at(|| format!("{name:?}"))
}

fn numbers_of<T>(name: &str, array: ArrayReader, meaning: impl Fn(f64) -> T) -> Result<Vec<T>> {
    let array = values_of(name, array)?;
    if array.dtype().size().is_none() {
        bail!(InvalidInput, "{name:?} is {}, not numbers", array.dtype());
    }
    if array.dtype().is_float()
        && let Some(row) = numbers(&array).position(f64::is_nan)
    {
        bail!(InvalidInput, "{name:?} is NaN in row {row}");
    }
    Ok(numbers(&array).map(meaning).collect())
}
