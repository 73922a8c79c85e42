//! D4RL's layout, in whatever container: arrays with a row for each step, episodes end to end.

use rayon::prelude::*;

use crate::data::schema::is_within;
use crate::data::{Array, DType, Field};
use crate::error::{Context, Result, bail};
use crate::import::source::{Outline, Source};
use crate::limits::{MAX_SOURCE_CHUNK_BYTES, check_array_count, check_step_count};

const REQUIRED: [&str; 4] = ["observations", "actions", "rewards", "terminals"];
/// The least that a string is taken to need.
const STRING_BYTES: usize = 256;
/// D4RL's names and ours, in the order that the fields take.
const RENAMED: [(&str, &str); 6] = [
    ("observations", "observation"),
    ("actions", "action"),
    ("rewards", "reward"),
    ("terminals", "terminated"),
    ("timeouts", "truncated"),
    ("next_observations", "next_observation"),
];

/// Reads one array from front to back.
pub(super) trait RowReader: Send {
    /// Fills `out` with the rows from `start` on.
    fn read(&mut self, start: u64, out: &mut Array) -> Result<()>;

    /// For strings, how long one is expected to be.
    fn string_bytes(&self) -> usize {
        0
    }

    /// The most that it decodes at once, however few rows are asked for.
    fn chunk_bytes(&self) -> u64 {
        0
    }
}

/// One array of a container.
pub(super) struct Entry {
    pub name: String,
    pub shape: Vec<u64>,
    /// Or the reason why its elements cannot be read.
    pub rows: Result<(DType, Box<dyn RowReader>), String>,
}

pub(super) struct FlatSource {
    outline: Outline,
    /// The container's name and the reader for each field.
    readers: Vec<(String, Box<dyn RowReader>)>,
}

/// The position of the entry's D4RL key in [`RENAMED`].
fn known_key(entry: &Entry) -> Option<usize> {
    RENAMED.iter().position(|(key, _)| is_within(&entry.name, key))
}

impl FlatSource {
    pub fn new(mut entries: Vec<Entry>) -> Result<Self> {
        check_layout(&entries)?;
        entries.sort_by_cached_key(|e| (known_key(e).unwrap_or(RENAMED.len()), e.name.clone()));
        let first_name = entries[0].name.clone();
        if let Err(reason) = &entries[0].rows {
            bail!(InvalidInput, "{first_name:?} is {reason}");
        }
        let Some(&steps) = entries[0].shape.first() else {
            bail!(InvalidInput, "{first_name:?} is a scalar, not a row for each step");
        };
        check_step_count(steps).at(|| format!("{first_name:?}"))?;
        let is_metadata = |entry: &Entry| is_within(&entry.name, "metadata");
        let mut outline = Outline { steps, ..Outline::default() };
        if entries.iter().any(is_metadata) {
            outline.left_out.push("metadata (not per step)".into());
        }
        let mut readers = Vec::new();
        for entry in entries.into_iter().filter(|entry| !is_metadata(entry)) {
            let (key, Entry { name, shape, rows }) = (known_key(&entry), entry);
            let is_per_step = key.is_some() || (is_within(&name, "infos") && !shape.is_empty());
            match rows {
                Err(reason) if key.is_some() => bail!(InvalidInput, "{name:?} is {reason}"),
                Err(reason) => outline.left_out.push(format!("{name} ({reason})")),
                Ok((dtype, reader)) if shape.first() == Some(&steps) => {
                    let rename = |key: usize| name.replacen(RENAMED[key].0, RENAMED[key].1, 1);
                    let row_shape: Vec<usize> = shape[1..].iter().map(|&s| s as usize).collect();
                    let field = Field::new(key.map_or(name.clone(), rename), dtype, &row_shape);
                    field.check()?;
                    check_array_count(outline.fields.len() + 1)?;
                    let chunk_bytes = reader.chunk_bytes();
                    if chunk_bytes > MAX_SOURCE_CHUNK_BYTES {
                        bail!(
                            InvalidInput,
                            "{name:?} has chunks of {chunk_bytes} bytes; the limit is \
                             {MAX_SOURCE_CHUNK_BYTES}"
                        );
                    }
                    outline.chunk_bytes = outline.chunk_bytes.max(chunk_bytes as usize);
                    outline.step_bytes +=
                        field.width().unwrap_or(reader.string_bytes().max(STRING_BYTES));
                    outline.fields.push(field);
                    readers.push((name, reader));
                }
                Ok(_) if is_per_step => {
                    let rows = shape.first().unwrap_or(&0);
                    bail!(InvalidInput, "{name:?} has {rows} rows, but {first_name:?} has {steps}")
                }
                Ok(_) => outline.left_out.push(format!("{name} (shape {shape:?}, not per step)")),
            }
        }
        Ok(Self { outline, readers })
    }
}

fn check_layout(entries: &[Entry]) -> Result<()> {
    let has = |key: &&str| entries.iter().any(|entry| is_within(&entry.name, key));
    if let Some(missing) = REQUIRED.iter().find(|key| !has(key)) {
        let some: Vec<_> = entries.iter().take(12).map(|entry| &entry.name).collect();
        let more = if entries.len() > some.len() { " and more" } else { "" };
        bail!(
            InvalidInput,
            "it has no {missing:?}, which D4RL's layout needs; it has {some:?}{more}"
        );
    }
    if has(&"episode_terminals") {
        bail!(InvalidInput, "it is a d3rlpy dump, whose \"terminals\" do not mean what D4RL's do");
    }
    Ok(())
}

impl Source for FlatSource {
    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn read(&mut self, start: u64, count: usize) -> Result<Vec<Array>> {
        let read = |((name, reader), field): (&mut (String, Box<dyn RowReader>), &Field)| {
            let place = || format!("{name:?}, rows {start} to {}", start + count as u64);
            let mut array = Array::try_zeroed_rows(field.dtype, count, &field.shape).at(place)?;
            reader.read(start, &mut array).at(place)?;
            Ok(array)
        };
        let arrays: Vec<_> =
            self.readers.par_iter_mut().zip(&self.outline.fields).map(read).collect();
        // Collected in two steps, so that the error does not depend on which thread was first.
        arrays.into_iter().collect()
    }
}
