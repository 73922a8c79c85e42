//! LeRobot v2 and v3: Parquet tables with a row for each frame, and videos beside them.

mod cameras;
mod frames;
mod meta;
mod video;

use std::path::Path;
use std::sync::Arc;

use engine::model::limits::check_step_count;
use engine::model::schema::{ACTION, OBSERVATION, REWARD, is_within};
use engine::model::{Context, DType, Field, Result, bail, image};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::arrays::rank;
use crate::containers::arrow::{self, TableFile};
use crate::errors::in_order;
use crate::import::source::{Done, Listing, Opened, SourceColumn};
use crate::lerobot::{INFO, name_of};
use cameras::Camera;
use frames::{LeRobot, ReadFrom};
use meta::{Meta, MetaEpisode};

const TRUNCATED: &str = "\"next.done\" does not say why an episode ended, so all are truncated; \
    --done terminated takes it for a termination";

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
    listing.attributes = meta.attributes(&mut listing.warnings);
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
        let camera = Camera::open((folder, &episodes), (number, key, &features[*key]), listing)?;
        columns.extend(camera.map(|(column, camera)| (column, ReadFrom::Camera(camera))));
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
