//! LeRobot v2 and v3: Parquet tables with a row for each frame, and videos beside them.

mod frames;
mod meta;
mod video;

use std::path::Path;
use std::sync::Arc;

use engine::model::limits::check_step_count;
use engine::model::schema::{ACTION, OBSERVATION, REWARD, is_within};
use engine::model::{Context, DType, ErrorKind, Field, Result, bail, image};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::arrays::rank;
use crate::containers::arrow::{self, TableFile};
use crate::errors::in_order;
use crate::import::source::{Done, Listing, Opened, SourceColumn};
use frames::{Camera, LeRobot, ReadFrom};
use meta::{INFO, Meta, MetaEpisode};
use video::Video;

const TRUNCATED: &str = "\"next.done\" does not say why an episode ended, so all are truncated; \
    --done terminated takes it for a termination";
const PIXELS: &str = "video frames are stored as pixels; --jpeg-quality 90 makes them smaller";

fn name_of(key: &str) -> String {
    match key.split_once('.') {
        Some(("observation" | "action", _)) => key.replace('.', "/"),
        Some(("next", name @ ("reward" | "done" | "success"))) => name.into(),
        _ => key.into(),
    }
}

pub(super) fn open(folder: &Path, listing: &mut Listing) -> Opened {
    let mut meta = Meta::open(folder)?;
    let features = meta.info["features"].as_object().cloned().unwrap_or_default();
    let is_camera =
        |key: &&String| features[*key]["dtype"] == "video" && listing.wants(key, &name_of(key));
    let cameras: Vec<&str> = features.keys().filter(is_camera).map(String::as_str).collect();
    let mut episodes = meta.episodes(&cameras)?;
    let found = episodes.len() as u64;
    if let Some(listed) = meta.info["total_episodes"].as_u64().filter(|&listed| listed != found) {
        listing.warnings.push(format!("{INFO} counts {listed} episodes, but meta lists {found}"));
    }
    // So that the start of a dataset can be imported without the rest of its files.
    let most = found.min(listing.options.choices.max_episodes.unwrap_or(found)) as usize;
    let tables = episodes.chunk_by(|a, b| a.table == b.table).scan(0, |end, table| {
        (*end < most).then(|| (std::mem::replace(end, *end + table.len()), table))
    });
    let tables: Vec<(usize, &[MetaEpisode])> = tables.collect();
    in_order(tables.par_iter().map(|table| check_length(folder, table.1)))?;
    let parts: Vec<_> =
        tables.iter().map(|&(start, table)| start..most.min(start + table.len())).collect();
    episodes.truncate(most);
    let Some(first) = episodes.first() else { bail!(InvalidInput, "meta lists no episodes") };

    let tasks = meta.tasks()?;
    listing.files.append(&mut meta.files);
    for part in &parts {
        let (name, rows) =
            (&episodes[part.start].table, episodes[part.clone()].iter().map(|e| e.length).sum());
        listing.add_part(name, rows);
        listing.steps += rows;
        listing.files.push(folder.join(name));
    }
    let (mut columns, keys) =
        table_columns(&folder.join(&first.table), &features, listing).at(|| &first.table)?;
    let has = |key: &str| keys.iter().any(|known| known == key);
    for (number, key) in cameras.iter().enumerate() {
        let mut names: Vec<&str> = episodes.iter().map(|e| &*e.videos[number].0).collect();
        names.dedup();
        let column = camera_column(folder, &names, (key, &features[*key]), listing)?;
        let camera = || Camera { number, jpeg_quality: listing.options.jpeg_quality() };
        columns.extend(column.map(|column| (column, ReadFrom::Camera(camera()))));
    }
    if tasks.is_none() && has("task_index") && !has("task") {
        listing.warnings.push("meta has no list of tasks, so steps have no \"task\" text".into());
    }
    let tasks = tasks.filter(|_| has("task_index"));
    if tasks.is_some() && !has("task") && listing.wants("task", "task") {
        let column = SourceColumn::new("task", Field::new("task", DType::Text, &[]));
        columns.push((column, ReadFrom::Task));
    }
    columns.sort_by_key(|column| rank(&column.0.field.name, [OBSERVATION, ACTION, REWARD]));
    columns.iter().try_for_each(|column| listing.add(column.0.clone()).map(drop))?;

    let terminates = listing.options.done() == Some(Done::Terminated);
    if terminates && !has("next.done") {
        bail!(InvalidInput, "it has no \"next.done\", which could mean terminated");
    }
    listing.note_if(listing.options.done().is_none() && has("next.done"), TRUNCATED);
    let has_videos = columns.iter().any(|column| matches!(column.1, ReadFrom::Camera(_)));
    let fps = meta.info["fps"].as_f64().filter(|&fps| fps > 0.0);
    if has_videos && fps.is_none() {
        bail!(InvalidInput, "{INFO} has no \"fps\"");
    }
    listing.note_if(has_videos && listing.options.jpeg_quality().is_none(), PIXELS);
    let (folder, frame_seconds) = (folder.into(), 1.0 / fps.unwrap_or(1.0));
    let dataset = LeRobot { folder, episodes, parts, columns, tasks, terminates, frame_seconds };
    Ok(Arc::new(dataset))
}

/// `episodes` are those of one table.
fn check_length(folder: &Path, episodes: &[MetaEpisode]) -> Result<()> {
    let (name, listed) =
        (&episodes[0].table, episodes.iter().fold(0, |sum: u64, e| sum.saturating_add(e.length)));
    let rows = TableFile::open(&folder.join(name)).at(|| name)?.rows().unwrap_or(0);
    if rows != listed {
        bail!(
            InvalidInput,
            "{name}: it has {rows} rows, but its episodes' \"length\" in meta is {listed}"
        );
    }
    check_step_count(rows).at(|| name)
}

type Sourced = (SourceColumn, ReadFrom);

/// The wanted columns of a table, and the keys of all.
fn table_columns(
    path: &Path,
    features: &serde_json::Map<String, Json>,
    listing: &mut Listing,
) -> Result<(Vec<Sourced>, Vec<String>)> {
    let (file, mut columns) = (TableFile::open(path)?, Vec::new());
    let leaves = file.keys();
    // An image is a struct of its file's bytes and path.
    let is_beside_image = |leaf: &String| {
        let bytes = leaf.rsplit_once('/').map(|(key, _)| format!("{key}/bytes"));
        bytes.is_some_and(|bytes| bytes != *leaf && leaves.contains(&bytes))
    };
    let mut wanted = Vec::new();
    for leaf in leaves.iter().filter(|&leaf| leaf != "episode_index" && !is_beside_image(leaf)) {
        let key = leaf.strip_suffix("/bytes").unwrap_or(leaf);
        wanted.extend(listing.wants(key, &name_of(key)).then_some((&**leaf, key)));
    }
    let row = file.first_row(&wanted.iter().map(|pair| pair.0).collect::<Vec<_>>())?;
    for (leaf, key) in wanted {
        let (name, values) = (name_of(key), row.get(leaf)?);
        let mut field = match arrow::field_of(&name, values) {
            _ if leaf != key => {
                let Some(file) = arrow::string_at(values, 0) else {
                    bail!(
                        InvalidInput,
                        "{key:?} has no image's bytes in row 0; --exclude leaves it out"
                    );
                };
                image::field_of(&name, file).at(|| format!("{key:?}, row 0"))?
            }
            Ok(field) => field,
            Err(reason) => {
                listing.leave_out(key, reason);
                continue;
            }
        };
        let shape_of = |feature: &Json| serde_json::from_value(feature["shape"].clone()).ok();
        let declared = features.get(key).and_then(shape_of);
        let declared = Field { shape: declared.unwrap_or(field.shape.clone()), ..field.clone() };
        if field.shape.len() == 1 && !declared.shape.is_empty() && declared.width() == field.width()
        {
            field = declared;
        }
        if field.shape == [1] {
            field.shape.clear();
        }
        columns.push((SourceColumn::new(key, field), ReadFrom::Table(leaf.into())));
    }
    for (key, feature) in features {
        if feature["dtype"] != "video" && !leaves.iter().any(|leaf| is_within(leaf, key)) {
            listing.warnings.push(format!("{key:?} is declared, but has no column"));
        }
    }
    Ok((columns, leaves))
}

fn is_depth_map(feature: &Json) -> bool {
    let says_so = |info: &Json| info["is_depth_map"] == true || info["video.is_depth_map"] == true;
    says_so(&feature["info"]) || says_so(&feature["video_info"])
}

/// `names` are those of the camera's videos. `None` if none of them is there.
fn camera_column(
    folder: &Path,
    names: &[&str],
    (key, feature): (&str, &Json),
    listing: &mut Listing,
) -> Result<Option<SourceColumn>> {
    let advice = format!("--exclude {} leaves the camera out", name_of(key));
    match names.iter().filter(|name| !folder.join(name).is_file()).collect::<Vec<_>>()[..] {
        [] => listing.files.extend(names.iter().map(|name| folder.join(name))),
        ref missing if missing.len() == names.len() => {
            listing.leave_out(key, "a camera without files");
            let warning =
                format!("the camera {key:?} is declared but has no files, so it is left out");
            listing.warnings.push(warning);
            return Ok(None);
        }
        [name, ..] => bail!(InvalidInput, "{name} is missing; {advice}"),
    }
    let advise = |error: engine::Error| match error.kind() {
        ErrorKind::MissingFile => error.advise(&format!("or {advice}")),
        _ => error,
    };
    let video = Video::open(&folder.join(names[0]), 0.0, 1).map_err(advise).at(|| names[0])?;
    if video.is_deep_grey || is_depth_map(feature) {
        bail!(
            InvalidInput,
            "the camera {key:?} is a depth video, whose values would be lost in 8-bit pixels; \
             {advice}, and imports the other fields"
        );
    }
    let (name, is_encoded) = (name_of(key), listing.options.jpeg_quality().is_some());
    Ok(Some(SourceColumn::new(key, Field { name, is_encoded, ..video.field.clone() })))
}
