//! Minari: an episode of T steps has T + 1 observations, in an HDF5 group or in a table of its own.

mod groups;
mod tables;

use std::path::Path;
use std::sync::Arc;

use engine::model::error::{Context, Result, bail};
use engine::model::schema::is_within;
use engine::model::{Attributes, DType, End, Field, image};
use serde_json::Value as Json;

use super::arrays::runs;
use super::json;
use crate::import::block::{CUT, Span};
use crate::import::containers::{Container, Hdf5};
use crate::import::options::Options;
use crate::import::source::{Opened, Outline};

pub(super) const METADATA: &str = "metadata.json";
pub(super) const HDF5_FILE: &str = "main_data.hdf5";
const FLAGS: [&str; 2] = ["terminations", "truncations"];

/// Whether `folder` is a dataset's `data` folder.
pub(super) fn is_at(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let is_described =
        || json::read(folder, METADATA).is_ok_and(|json| json.get("data_format").is_some());
    has(HDF5_FILE) || (has(METADATA) && (has("0/metadata.json") || is_described()))
}

pub(super) fn open(folder: &Path, mut outline: Outline, options: &Options<'_>) -> Result<Opened> {
    let (described, hdf5) = (folder.join(METADATA), folder.join(HDF5_FILE));
    // Before 0.5 there is no such file.
    let metadata = if described.exists() { json::read(folder, METADATA)? } else { Json::Null };
    outline.files.extend(described.exists().then_some(described));
    let (mut outline, dataset) = if metadata["data_format"].as_str().is_none_or(|f| f == "hdf5") {
        outline.files.push(hdf5.clone());
        let open = || {
            super::find::head(&hdf5)?;
            let file = Arc::new(Hdf5::open(&hdf5, options.follow_links())?);
            groups::open(file.clone(), &metadata, outline, options).map(|opened| (opened, file))
        };
        let ((mut outline, dataset), file) = open().at(|| HDF5_FILE)?;
        outline.files.extend(file.linked_files());
        outline.parts.iter_mut().for_each(|part| part.name = format!("{HDF5_FILE}: {}", part.name));
        (outline, dataset)
    } else {
        tables::open(folder, &metadata, outline, options)?
    };
    let found = outline.parts.len() as u64;
    if let Some(listed) = metadata["total_episodes"].as_u64().filter(|&listed| listed > found) {
        bail!(InvalidInput, "{METADATA} counts {listed} episodes, but there are only {found}");
    }
    if let Some(listed) = metadata["total_steps"].as_u64().filter(|&steps| steps != outline.steps) {
        outline
            .warnings
            .push(format!("{METADATA} counts {listed} steps, but there are {}", outline.steps));
    }
    Ok((outline, dataset))
}

/// A file that is not in a dataset's folder.
pub(super) fn open_hdf5(
    file: Arc<dyn Container>,
    outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    groups::open(file, &Json::Null, outline, options)
}

/// Our name for an array of an episode.
fn name_of(key: &str) -> String {
    let is_known = ["observations", "actions", "rewards"].iter().any(|known| is_within(key, known));
    let (root, rest) = key.split_at(key.find('/').unwrap_or(key.len()));
    let root = if is_known { &root[..root.len() - 1] } else { root };
    format!("{root}{}", rest.replace("/_index_", "/"))
}

/// Whether it has a value at the final observation too.
fn has_final(key: &str) -> bool {
    is_within(key, "observations") || is_within(key, "infos")
}

fn order(key: &str) -> usize {
    ["observations", "actions", "rewards"].iter().take_while(|known| !is_within(key, known)).count()
}

/// The field for frames like `file`, if it is an image. Minari saves grey ones from two axes.
fn image_field(name: &str, file: &[u8]) -> Option<Field> {
    let mut field = image::field_of(name, file).ok().filter(|field| field.dtype == DType::U8)?;
    field.shape.pop_if(|channels| *channels == 1);
    Some(field)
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
