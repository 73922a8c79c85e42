//! Minari: an episode of T steps has T + 1 observations, in an HDF5 group or in a table of its own.

pub(super) mod groups;
mod tables;

use std::cmp::Ordering;
use std::path::Path;
use std::sync::Arc;

use engine::model::schema::is_within;
use engine::model::{Attributes, Context, End, Result, bail};
use serde_json::Value as Json;

use super::arrays::{rank, runs};
use crate::containers::{ArrayFile, Hdf5, head, json};
use crate::import::source::{CUT, Listing, Opened, Span};

pub(super) const METADATA: &str = "metadata.json";
pub(super) const HDF5_FILE: &str = "main_data.hdf5";
const REQUIRED: [&str; 3] = ["observations", "actions", "rewards"];
const FLAGS: [&str; 2] = ["terminations", "truncations"];

/// Whether `folder` is a dataset's `data` folder.
pub(super) fn is_at(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let is_described =
        || json::read(folder, METADATA).is_ok_and(|json| json.get("data_format").is_some());
    has(HDF5_FILE) || (has(METADATA) && (has("0/metadata.json") || is_described()))
}

pub(super) fn open(folder: &Path, listing: &mut Listing) -> Opened {
    let (described, hdf5) = (folder.join(METADATA), folder.join(HDF5_FILE));
    // Before 0.5 there is no such file.
    let metadata = if described.exists() { json::read(folder, METADATA)? } else { Json::Null };
    listing.files.extend(described.exists().then_some(described));
    let dataset = if metadata["data_format"].as_str().is_none_or(|format| format == "hdf5") {
        head(&hdf5).at(|| HDF5_FILE)?;
        let file: ArrayFile =
            Arc::new(Hdf5::open(&hdf5, listing.options.follow_links()).at(|| HDF5_FILE)?);
        let dataset = groups::open(&file, &metadata, listing).at(|| HDF5_FILE)?;
        listing.files.extend([hdf5].into_iter().chain(file.linked_files()));
        listing.parts.iter_mut().for_each(|part| part.name = format!("{HDF5_FILE}: {}", part.name));
        dataset
    } else {
        tables::open(folder, &metadata, listing)?
    };
    let found = listing.parts.len() as u64;
    if let Some(listed) = metadata["total_episodes"].as_u64().filter(|&listed| listed > found) {
        bail!(InvalidInput, "{METADATA} counts {listed} episodes, but there are only {found}");
    }
    if let Some(listed) = metadata["total_steps"].as_u64().filter(|&steps| steps != listing.steps) {
        let found = listing.steps;
        listing.warnings.push(format!("{METADATA} counts {listed} steps, but there are {found}"));
    }
    Ok(dataset)
}

/// Our name for an array of an episode.
fn name_of(key: &str) -> String {
    let (root, rest) = key.split_at(key.find('/').unwrap_or(key.len()));
    let root = if is_required(key) { &root[..root.len() - 1] } else { root };
    format!("{root}{}", rest.replace("/_index_", "/"))
}

/// Whether it has a value at the final observation too.
fn has_final(key: &str) -> bool {
    is_within(key, "observations") || is_within(key, "infos")
}

/// Whether every episode must have it.
fn is_required(key: &str) -> bool {
    REQUIRED.iter().any(|required| is_within(key, required))
}

fn order(a: &str, b: &str) -> Ordering {
    rank(a, REQUIRED).cmp(&rank(b, REQUIRED)).then(alphanumeric_sort::compare_str(a, b))
}

/// A flag in the middle of an episode divides it.
fn spans(terminations: &[bool], truncations: &[bool], attributes: &Attributes) -> Vec<Span> {
    let end = |row: usize| End { terminated: terminations[row], truncated: truncations[row] };
    let mut pieces = runs((0..terminations.len()).map(|row| end(row) != CUT));
    pieces.extend(pieces.is_empty().then_some((0..0, false)));
    let span = |(rows, is_flagged): (std::ops::Range<usize>, bool)| {
        let end = if is_flagged { end(rows.end - 1) } else { CUT };
        Span::with_final_row(rows.start..rows.end + 1, end).described(attributes.clone())
    };
    pieces.into_iter().map(span).collect()
}

/// Checks the length that an episode states, and drops what its steps already tell.
fn own_attributes(mut attributes: Attributes, steps: u64) -> Result<Attributes> {
    if let Some(engine::Attribute::Int(stated)) = attributes.remove("total_steps")
        && stated != i128::from(steps)
    {
        bail!(InvalidInput, "it has {steps} steps, but its \"total_steps\" is {stated}");
    }
    attributes.retain(|name, _| !name.starts_with("rewards_"));
    Ok(attributes)
}
