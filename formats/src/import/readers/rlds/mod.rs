//! RLDS, as TFDS stores it: a record for each episode, with all its steps' values end to end.

mod example;
mod features;
mod last_row;
mod records;
mod shards;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::limits::MAX_SOURCE_ATTRIBUTE_BYTES;
use engine::model::schema::is_within;
use engine::model::{Array, Attributes, Context, Field, Result, bail, error};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::arrays::rank;
use crate::containers::{folder_of, json};
use crate::errors::{in_order, in_part};
use crate::import::source::{
    CUT, Dataset, LastRow, Listing, Opened, OpenedPart, SourceBlock, SourceColumn, Span,
    terminated_if,
};
use crate::values::{attribute, is_blank, zeroed};
use example::Example;
use features::{FLAGS, Feature, Readable, rows_of};
use last_row::{Judge, Seen};
use records::RecordRun;
use shards::Shard;

pub(super) const FEATURES: &str = "features.json";
pub(super) const INFO: &str = "dataset_info.json";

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

struct Rlds {
    parts: Vec<Records>,
    /// For each column of the listing.
    columns: Vec<Readable>,
    attributes: Vec<Readable>,
    /// `None` if each episode is judged.
    last_row: Option<LastRow>,
    judge: Judge,
}

/// Consecutive records of a shard.
struct Records {
    path: PathBuf,
    first: usize,
    places: Vec<Range<u64>>,
}

/// `path` is a dataset's folder, or one of its shards.
pub(super) fn open(path: &Path, listing: &mut Listing) -> Opened {
    let folder = if path.is_dir() { path } else { folder_of(path) };
    if !folder.join(FEATURES).is_file() {
        bail!(InvalidInput, "it has no {FEATURES} with it, which alone has the types and shapes");
    }
    listing.files = vec![folder.join(FEATURES)];
    let mut features = features::leaves(&json::read(folder, FEATURES)?);
    if !features.iter().any(|feature| is_within(&feature.key, "steps") && feature.depth > 0) {
        bail!(InvalidInput, "{FEATURES} has no sequence \"steps\", so it is not RLDS");
    }
    let rank = |key: &str| rank(key, ["steps/observation", "steps/action", "steps/reward"]);
    features.sort_by(|a, b| (rank(&a.key), &a.key).cmp(&(rank(&b.key), &b.key)));
    let shards = match path.is_dir() {
        true => shards::of_splits(folder, listing)?,
        false => vec![Shard { name: String::new(), path: path.into(), episodes: None }],
    };
    let indexes = in_order(shards.par_iter().map(|s| index(s).map_err(|e| in_part(&s.name, e))))?;
    let first =
        shards.iter().zip(&indexes).find_map(|(shard, index)| Some((shard, index.0.first()?)));
    let (shard, first) = first.ok_or_else(|| error!(InvalidInput, "it has no episodes"))?;
    let rows = count_rows(&shard.path, first, &features)
        .map_err(|e| in_part(&shard.name, e.at("record 0")))?;
    let (mut last_row, mut judge) = (listing.options.last_row(), Judge::new(&features)?);
    if last_row.is_none() {
        // The table's fields depend on whether any episode has a final observation.
        let survey = |(shard, index): (&Shard, &(Vec<Range<u64>>, u128))| {
            judge.survey(&shard.path, &index.0).map_err(|e| in_part(&shard.name, e))
        };
        let seen: Vec<Seen> = shards.par_iter().zip(&indexes).map(survey).collect::<Result<_>>()?;
        let has_finals = judge.conclude(seen.into_iter().flatten().collect());
        listing.notes.push(if has_finals { AS_FINAL } else { AS_STEP }.into());
        last_row = (!has_finals).then_some(LastRow::Step);
    }
    let (parts, columns, attributes) = Default::default();
    let mut rlds = Rlds { parts, columns, attributes, last_row, judge };
    rlds.choose(features, listing)?;

    let (mut hash, mut bytes) = (Xxh3::new(), 0);
    let row_bytes = (first.end - first.start).div_ceil(rows.max(1) as u64).max(1);
    listing.step_bytes = listing.step_bytes.max(row_bytes as usize);
    for (shard, (places, digest)) in shards.iter().zip(&indexes) {
        hash.update(&digest.to_le_bytes());
        bytes += shard.path.metadata()?.len();
        let mut first = 0;
        for places in places.chunk_by(|a, b| a.start / PART_BYTES == b.end / PART_BYTES) {
            let rows =
                places.iter().map(|place| place.end - place.start).sum::<u64>().div_ceil(row_bytes);
            listing.add_part(&*shard.name, rows);
            let final_rows = if last_row == Some(LastRow::Step) { 0 } else { places.len() as u64 };
            listing.steps += rows.saturating_sub(final_rows);
            rlds.parts.push(Records { path: shard.path.clone(), first, places: places.into() });
            first += places.len();
        }
    }
    (listing.digest, listing.is_estimate) = (Some((hash.digest128(), bytes)), true);
    Ok(Arc::new(rlds))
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

fn count_rows(path: &Path, place: &Range<u64>, features: &[Feature]) -> Result<usize> {
    let run = RecordRun::read(path, std::slice::from_ref(place))?;
    let example = Example::parse(run.payload(place)?)?;
    let readable = features
        .iter()
        .filter(|f| f.depth > 0 && is_within(&f.key, "steps"))
        .filter_map(|f| f.content.as_ref().ok());
    Ok(rows_of(&example, readable))
}

impl Rlds {
    fn choose(&mut self, features: Vec<Feature>, listing: &mut Listing) -> Result<()> {
        for Feature { key, depth, content } in
            features.into_iter().filter(|f| !FLAGS.contains(&&*f.key))
        {
            let Some(name) = key.strip_prefix("steps/") else {
                match content {
                    Ok(one) if depth == 0 && one.field.shape.is_empty() => {
                        self.attributes.push(one)
                    }
                    _ => listing.leave_out(&key, "neither per step nor a single value"),
                }
                continue;
            };
            match content {
                _ if !listing.wants(&key, name) => {}
                Err(reason) => listing.leave_out(&key, reason),
                Ok(readable) => {
                    let is_observed = is_within(name, "observation");
                    let field = Field { name: name.into(), ..readable.field.clone() };
                    let column = listing.add(SourceColumn::new(&*key, field))?;
                    column.has_final = is_observed && self.last_row != Some(LastRow::Step);
                    self.columns.push(readable);
                }
            }
        }
        Ok(())
    }

    /// Checks every list's length first, so that no row is allocated on a mere claim.
    fn measure(&self, example: &Example<'_>) -> Result<usize> {
        let rows = rows_of(example, self.columns.iter());
        self.columns.iter().try_for_each(|column| column.check(example, rows)).map(|()| rows)
    }

    fn read(&self, example: &Example<'_>, out: &mut [Array], rows: Range<usize>) -> Result<Span> {
        for (column, array) in self.columns.iter().zip(&mut *out) {
            column.read(example, array, rows.clone())?;
        }
        let mut attributes = Attributes::new();
        let is_given =
            |f: &&Readable| example.get(&f.field.name).is_some_and(|list| list.len() > 0);
        for feature in self.attributes.iter().filter(is_given) {
            let (name, value) = (feature.field.name.clone(), feature.read_single(example)?);
            if value.row(0).len() <= MAX_SOURCE_ATTRIBUTE_BYTES {
                attributes.insert(name, attribute(value.dtype(), value.row(0)));
            }
        }
        let is_terminal = example.last_flag(FLAGS[2]);
        let has_ended = is_terminal || example.last_flag(FLAGS[1]);
        let end = if has_ended { terminated_if(is_terminal) } else { CUT };
        let columns = || self.columns.iter().map(|column| &*column.field.name).zip(&*out);
        let last = rows.end - 1;
        let last_value = |key: &str| columns().find(|c| c.0 == key).map(|c| c.1.row(last));
        let is_final = match self.last_row {
            Some(last_row) => last_row == LastRow::Final,
            None => self.judge.is_final(example, rows.len(), last_value)?,
        };
        if !is_final {
            return Ok(Span::episode(rows, end).described(attributes));
        }
        let drops = |group| columns().any(|c| is_within(c.0, group) && !is_blank(c.1.row(last)));
        let warnings = [("steps/reward", DROPPED_REWARD), ("steps/action", DROPPED_ACTION)];
        let warning = warnings.into_iter().find(|w| drops(w.0)).map(|w| w.1);
        Ok(Span::with_final_row(rows, end).described(attributes).warned(warning))
    }
}

impl Dataset for Rlds {
    fn part(self: Arc<Self>, number: usize, _: &Listing, _: usize) -> OpenedPart {
        let Records { path, first, places } = &self.parts[number];
        let run = RecordRun::read(path, places)?;
        let place = |index: usize| format!("record {}", first + index);
        let parse = |(index, record)| {
            let example = run.payload(record).and_then(Example::parse).at(|| place(index))?;
            Ok((self.measure(&example).at(|| place(index))?, example))
        };
        let episodes = places.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
        let rows = episodes.iter().map(|episode| episode.0).sum();
        let arrays = self.columns.iter().map(|column| zeroed(&column.field, rows));
        let (mut arrays, mut spans, mut start) =
            (arrays.collect::<Result<Vec<_>>>()?, Vec::new(), 0);
        for (index, (len, example)) in episodes.iter().enumerate().filter(|episode| episode.1.0 > 0)
        {
            spans.push(self.read(example, &mut arrays, start..start + len).at(|| place(index))?);
            start += len;
        }
        Ok(Box::new(SourceBlock { rows, arrays, spans }))
    }
}
