//! RLDS, as TFDS stores it: a record for each episode, with all its steps' values end to end.

mod decode;
mod episodes;
mod example;
mod features;
mod last_row;
mod readable;
mod records;
mod shards;
mod sides;
mod survey;

use std::path::Path;
use std::sync::Arc;

use engine::model::schema::{NEXT_PREFIX, is_within};
use engine::model::{bail, error};
use xxhash_rust::xxh3::Xxh3;

use super::arrays::rank;
use crate::containers::{folder_of, json};
use crate::errors::in_part;
use crate::import::source::{LastRow, Listing, Opened};
use episodes::{Records, Rlds};
use features::Feature;
use last_row::Judge;
use readable::FLAGS;
use records::FOOTER_BYTES;
use shards::Shard;
use sides::Sides;
use survey::{Survey, Surveyed};

pub(super) const FEATURES: &str = "features.json";
pub(super) const INFO: &str = "dataset_info.json";

/// Small episodes are read together, up to about this size.
const PART_BYTES: u64 = 1 << 20;
const UNCHECKED: &str = "only the fields that are taken are fetched, so the records' checksums, \
    which cover them all, are not checked";
const AS_FINAL: &str = "an episode's last row is its final observation if it has \"is_last\" and no \
    action or reward, and otherwise a step; --last-row step or final reads all alike";
const AS_STEP: &str = "each episode's last row is a step, as it has an action, a reward or no \
    \"is_last\"; --last-row final makes it the final observation";

pub(super) fn is_shard(head: &[u8]) -> bool {
    records::length(head).is_some()
}

pub(super) fn has_shards(folder: &Path) -> bool {
    let mut names =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.any(|name| name.to_string_lossy().contains(".tfrecord"))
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
    // Measuring reads every value, so it is only for those that may be wanted.
    let may_be_wanted = |key: &str, name: &str| {
        listing.wants(key, name) || listing.wants(key, name.trim_start_matches(NEXT_PREFIX))
    };
    features.retain(|feature @ Feature { key, .. }| {
        let is_spared =
            feature.unmeasured().is_some() && !may_be_wanted(key, &key["steps/".len()..]);
        !is_spared && !FLAGS.contains(&&**key)
    });
    let (mut last_row, mut judge) = (listing.options.last_row(), Judge::new(&features)?);
    let survey = Survey {
        judge: &judge,
        judges: last_row.is_none(),
        fewest_rows: if last_row == Some(LastRow::Step) { 1 } else { 2 },
        unmeasured: features.iter().filter_map(Feature::unmeasured).collect(),
    };
    let mut surveyed = survey.of_shards(&shards, listing.options.choices.max_episodes)?;
    let unmeasured = features.iter_mut().filter(|feature| feature.unmeasured().is_some());
    for (number, Feature { content, .. }) in unmeasured.enumerate() {
        let mut sides = Sides::Unseen;
        surveyed.iter().for_each(|shard| sides.join(shard.sides[number].clone()));
        *content = content.clone().and_then(|readable| features::measured(readable, sides));
    }
    if last_row.is_none() {
        // The table's fields depend on whether any episode has a final observation.
        let seen = surveyed.iter_mut().flat_map(|shard| std::mem::take(&mut shard.seen));
        let has_finals = judge.conclude(seen.collect());
        listing.notes.push(if has_finals { AS_FINAL } else { AS_STEP }.into());
        last_row = (!has_finals).then_some(LastRow::Step);
    }
    let first =
        shards.iter().zip(&surveyed).find_map(|(shard, own)| Some((shard, own.places.first()?)));
    let (shard, first) = first.ok_or_else(|| error!(InvalidInput, "it has no episodes"))?;
    let mut rlds = Rlds::new(last_row, judge);
    rlds.choose(features, listing)?;
    let rows = rlds.look_at_first(&shard.path, first);
    let rows = rows.map_err(|cause| in_part(&shard.name, cause.at("record 0")))?;
    listing.note_if(rlds.takes_excerpts, UNCHECKED);

    let (mut hash, mut bytes) = (Xxh3::new(), 0);
    let row_bytes = (first.end - first.start).div_ceil(rows.max(1) as u64).max(1);
    listing.step_bytes = listing.step_bytes.max(row_bytes as usize);
    for (shard, Surveyed { places, digest, .. }) in shards.iter().zip(&surveyed) {
        hash.update(&digest.to_le_bytes());
        bytes += places.last().map_or(0, |last| last.end + FOOTER_BYTES);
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
