//! RLDS, as TFDS stores it: a record for each episode, with all its steps' values end to end.

mod example;
mod features;
mod last_row;
mod records;
mod shards;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::error::{Context, Result, bail, error};
use engine::model::limits::MAX_SOURCE_ATTRIBUTE_BYTES;
use engine::model::schema::is_within;
use engine::model::{Array, Attributes, DType, Field};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::find::folder_of;
use super::json;
use crate::import::block::{Block, CUT, Span, terminated_if};
use crate::import::episodes::attribute;
use crate::import::options::{LastRow, Options};
use crate::import::source::{Dataset, Opened, Outline, Part, SourceArray};
use example::{Example, List, integers};
use features::{Encoding, Feature};
use last_row::{Judge, Seen};
use records::Run;
use shards::Shard;

pub(super) const FEATURES: &str = "features.json";
pub(super) const INFO: &str = "dataset_info.json";
const FLAGS: [&str; 3] = ["steps/is_first", "steps/is_last", "steps/is_terminal"];
/// Small episodes are read together, up to about this size.
const PART_BYTES: u64 = 1 << 20;
const AS_FINAL: &str = "an episode's last row is its final observation if it has \"is_last\" and no \
    action or reward, and otherwise a step; --last-row step or final reads all alike";
const AS_STEP: &str = "each episode's last row is a step, as it has an action, a reward or no \
    \"is_last\"; --last-row final makes it the final observation";
const DROPPED_REWARD: &str =
    "a reward in an episode's last row was dropped; --last-row step keeps it";
const DROPPED_ACTION: &str =
    "an action in an episode's last row was dropped; --last-row step keeps it";

pub(super) fn is_shard(head: &[u8]) -> bool {
    records::length(head).is_some()
}

pub(super) fn has_shards(folder: &Path) -> bool {
    let mut names =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.any(|name| name.to_string_lossy().contains(".tfrecord"))
}

/// How records are read.
struct Reading {
    /// For each column of the outline.
    columns: Vec<(SourceArray, Encoding)>,
    attributes: Vec<(Field, Encoding)>,
    /// `None` if each episode is judged.
    last_row: Option<LastRow>,
    judge: Judge,
}

/// Consecutive records of a shard.
#[derive(Clone)]
struct Records {
    path: PathBuf,
    first: usize,
    places: Vec<Range<u64>>,
    reading: Arc<Reading>,
}

/// `path` is a dataset's folder, or one of its shards.
pub(super) fn open(path: &Path, mut outline: Outline, options: &Options<'_>) -> Result<Opened> {
    let folder = if path.is_dir() { path } else { folder_of(path) };
    if !folder.join(FEATURES).is_file() {
        bail!(InvalidInput, "it has no {FEATURES} with it, which alone has the types and shapes");
    }
    outline.files.push(folder.join(FEATURES));
    let mut features = features::leaves(&json::read(folder, FEATURES)?);
    if !features.iter().any(|feature| is_within(&feature.key, "steps") && feature.depth > 0) {
        bail!(InvalidInput, "{FEATURES} has no sequence \"steps\", so it is not RLDS");
    }
    let rank = |key: &str| {
        ["steps/observation", "steps/action", "steps/reward"]
            .iter()
            .take_while(|k| !is_within(key, k))
            .count()
    };
    features.sort_by(|a, b| (rank(&a.key), &a.key).cmp(&(rank(&b.key), &b.key)));
    let shards = match path.is_dir() {
        true => shards::of_splits(folder, &mut outline, options)?,
        false => vec![Shard { name: String::new(), path: path.into(), episodes: None }],
    };
    let indexes: Vec<_> =
        shards.par_iter().map(|shard| index(shard).map_err(|e| within(shard, e))).collect();
    let indexes = indexes.into_iter().collect::<Result<Vec<_>>>()?;
    let first =
        shards.iter().zip(&indexes).find_map(|(shard, index)| Some((shard, index.0.first()?)));
    let (shard, first) = first.ok_or_else(|| error!(InvalidInput, "it has no episodes"))?;
    let rows =
        count_rows(&shard.path, first, &features).map_err(|e| within(shard, e.at("record 0")))?;
    let (mut last_row, mut judge) = (options.last_row(), Judge::new(&features)?);
    if last_row.is_none() {
        // The table's fields depend on whether any episode has a final observation.
        let survey = |(shard, index): (&Shard, &(Vec<Range<u64>>, u128))| {
            judge.survey(&shard.path, &index.0).map_err(|e| within(shard, e))
        };
        let seen: Vec<Seen> = shards.par_iter().zip(&indexes).map(survey).collect::<Result<_>>()?;
        let has_finals = judge.conclude(seen.into_iter().fold(Seen::default(), Seen::and));
        outline.notes.push(if has_finals { AS_FINAL } else { AS_STEP }.into());
        last_row = (!has_finals).then_some(LastRow::Step);
    }
    let reading = Arc::new(Reading::new(features, (last_row, judge), &mut outline, options)?);

    let (mut parts, mut hash, mut bytes) = (Vec::new(), Xxh3::new(), 0);
    let row_bytes = (first.end - first.start).div_ceil(rows.max(1) as u64).max(1);
    outline.step_bytes = outline.step_bytes.max(row_bytes as usize);
    for (shard, (places, digest)) in shards.iter().zip(&indexes) {
        hash.update(&digest.to_le_bytes());
        bytes += shard.path.metadata()?.len();
        let mut first = 0;
        for places in places.chunk_by(|a, b| a.start / PART_BYTES == b.end / PART_BYTES) {
            let rows =
                places.iter().map(|place| place.end - place.start).sum::<u64>().div_ceil(row_bytes);
            outline.add_part(&*shard.name, rows);
            outline.steps += rows.saturating_sub(if last_row != Some(LastRow::Step) {
                places.len() as u64
            } else {
                0
            });
            parts.push(Records {
                path: shard.path.clone(),
                first,
                places: places.into(),
                reading: reading.clone(),
            });
            first += places.len();
        }
    }
    (outline.digest, outline.is_estimate) = (Some((hash.digest128(), bytes)), true);
    Ok((outline, Box::new(parts)))
}

fn within(shard: &Shard, error: engine::Error) -> engine::Error {
    if shard.name.is_empty() { error } else { error.at(&shard.name) }
}

fn index(shard: &Shard) -> Result<(Vec<Range<u64>>, u128)> {
    let (places, digest) = records::index(&shard.path)?;
    if let Some(listed) = shard.episodes.filter(|&listed| listed != places.len() as u64) {
        bail!(
            InvalidInput,
            "it has {} records, but {INFO} counts {listed}, so it may be cut off",
            places.len()
        );
    }
    Ok((places, digest))
}

/// The rows of an episode, by its flags or else by any other of its features.
fn rows_of<'a>(
    example: &Example<'_>,
    others: impl Iterator<Item = (&'a str, &'a Field, Encoding)>,
) -> usize {
    let mut lists = FLAGS.iter().filter_map(|flag| Some(example.get(flag)?.len())).chain(
        others.filter_map(|(key, field, encoding)| {
            example.get(key)?.len().checked_div(features::elements(field, encoding))
        }),
    );
    lists.next().unwrap_or(0)
}

fn last_flag(example: &Example<'_>, key: &str) -> bool {
    matches!(example.get(key), Some(List::Integers(runs)) if integers(runs).last().is_some_and(|flag| flag != 0))
}

/// The list of a feature, which must have so many rows.
fn list_of<'a>(
    example: &'a Example<'a>,
    (key, field, encoding): (&str, &Field, Encoding),
    rows: usize,
) -> Result<&'a List<'a>> {
    let list = example.get(key).ok_or_else(|| error!(InvalidInput, "it has no {key:?}"))?;
    let (found, each) = (list.len(), features::elements(field, encoding));
    if Some(found) != each.checked_mul(rows) {
        bail!(
            InvalidInput,
            "{key:?} has {found} values, but {rows} steps of {field} need {each} each"
        );
    }
    Ok(list)
}

fn read_alone(
    example: &Example<'_>,
    field: &Field,
    encoding: Encoding,
    rows: usize,
) -> Result<Array> {
    let list = list_of(example, (&field.name, field, encoding), rows)?;
    let mut array = SourceArray::new("", field.clone()).zeroed(rows)?;
    features::read(list, encoding, &mut array, 0..rows)
        .at(|| format!("{:?}", field.name))
        .map(|()| array)
}

fn is_blank(value: &[u8]) -> bool {
    value.iter().all(|&byte| byte == 0)
}

fn count_rows(path: &Path, place: &Range<u64>, features: &[Feature]) -> Result<usize> {
    let run = Run::read(path, std::slice::from_ref(place))?;
    let example = Example::parse(run.payload(place)?)?;
    let readable = features.iter().filter(|f| f.depth == 1).filter_map(|f| f.content.as_ref().ok());
    Ok(rows_of(&example, readable.map(|(field, encoding)| (&*field.name, field, *encoding))))
}

impl Reading {
    fn new(
        features: Vec<Feature>,
        (last_row, judge): (Option<LastRow>, Judge),
        outline: &mut Outline,
        options: &Options<'_>,
    ) -> Result<Self> {
        let mut reading = Self { columns: Vec::new(), attributes: Vec::new(), last_row, judge };
        for Feature { key, depth, content } in
            features.into_iter().filter(|f| !FLAGS.contains(&&*f.key))
        {
            let Some(name) = key.strip_prefix("steps/") else {
                match content {
                    Ok(single) if depth == 0 && single.0.shape.is_empty() => {
                        reading.attributes.push(single)
                    }
                    _ => outline.leave_out(&key, "neither per step nor a single value"),
                }
                continue;
            };
            match content {
                _ if !outline.wants(options, &key, name) => {}
                Err(reason) => outline.leave_out(&key, reason),
                Ok((field, encoding)) => {
                    let has_final =
                        last_row != Some(LastRow::Step) && is_within(name, "observation");
                    let column = SourceArray::new(&*key, Field { name: name.into(), ..field })
                        .with_final(has_final);
                    outline.add(column.clone())?;
                    reading.columns.push((column, encoding));
                }
            }
        }
        Ok(reading)
    }

    fn features(&self) -> impl Iterator<Item = (&str, &Field, Encoding)> {
        self.columns.iter().map(|(column, encoding)| (&*column.key, &column.field, *encoding))
    }

    /// Checks every list's length first, so that no row is allocated on a mere claim.
    fn measure(&self, example: &Example<'_>) -> Result<usize> {
        let rows = rows_of(example, self.features());
        self.features()
            .try_for_each(|feature| list_of(example, feature, rows).map(drop))
            .map(|()| rows)
    }

    fn read(
        &self,
        example: &Example<'_>,
        arrays: &mut [Array],
        rows: Range<usize>,
    ) -> Result<Span> {
        for ((key, _, encoding), array) in self.features().zip(&mut *arrays) {
            let list = example.get(key).unwrap_or(&List::Empty);
            features::read(list, encoding, array, rows.clone()).at(|| format!("{key:?}"))?;
        }
        let mut attributes = Attributes::new();
        for (field, encoding) in self
            .attributes
            .iter()
            .filter(|f| example.get(&f.0.name).is_some_and(|list| list.len() > 0))
        {
            let as_bytes = || {
                read_alone(example, &Field { dtype: DType::Bytes, ..field.clone() }, *encoding, 1)
            };
            let value = read_alone(example, field, *encoding, 1)
                .or_else(|error| as_bytes().map_err(|_| error))?;
            if value.row(0).len() <= MAX_SOURCE_ATTRIBUTE_BYTES {
                attributes.insert(field.name.clone(), attribute(value.dtype(), value.row(0)));
            }
        }
        let is_terminal = last_flag(example, FLAGS[2]);
        let end = if is_terminal || last_flag(example, FLAGS[1]) {
            terminated_if(is_terminal)
        } else {
            CUT
        };
        let last_value = |key: &str| {
            let mut columns = self.columns.iter().zip(&*arrays);
            columns.find(|(column, _)| column.0.key == key).map(|pair| pair.1.row(rows.end - 1))
        };
        let is_final = match self.last_row {
            Some(last_row) => last_row == LastRow::Final,
            None => self.judge.is_final(example, rows.len(), last_value)?,
        };
        if !is_final {
            return Ok(Span::episode(rows, end).described(attributes));
        }
        let drops = |group: &str| {
            let mut columns = self.columns.iter().zip(&*arrays);
            columns.any(|(c, array)| {
                is_within(&c.0.field.name, group) && !is_blank(array.row(rows.end - 1))
            })
        };
        let warning = [("reward", DROPPED_REWARD), ("action", DROPPED_ACTION)]
            .into_iter()
            .find(|w| drops(w.0));
        Ok(Span::with_final_row(rows.clone(), end)
            .described(attributes)
            .warned(warning.map(|w| w.1)))
    }
}

impl Dataset for Vec<Records> {
    fn part(&self, number: usize, _: &Outline, _: usize) -> Result<Box<dyn Part>> {
        Ok(Box::new(self[number].clone()))
    }
}

impl Part for Records {
    fn read(&mut self, _: usize) -> Result<(Block, bool)> {
        let (run, reading) = (Run::read(&self.path, &self.places)?, &self.reading);
        let place = |index: usize| format!("record {}", self.first + index);
        let parse = |(index, record)| {
            let example = run.payload(record).and_then(Example::parse).at(|| place(index))?;
            Ok((reading.measure(&example).at(|| place(index))?, example))
        };
        let episodes = self.places.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
        let rows = episodes.iter().map(|episode| episode.0).sum();
        let arrays = reading.columns.iter().map(|column| column.0.zeroed(rows));
        let (mut arrays, mut spans, mut start) =
            (arrays.collect::<Result<Vec<_>>>()?, Vec::new(), 0);
        for (index, (len, example)) in episodes.iter().enumerate().filter(|episode| episode.1.0 > 0)
        {
            spans.push(reading.read(example, &mut arrays, start..start + len).at(|| place(index))?);
            start += len;
        }
        Ok((Block { rows, arrays, spans }, true))
    }
}
