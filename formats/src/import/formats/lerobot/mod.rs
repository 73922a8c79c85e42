//! LeRobot v2 and v3: Parquet tables with a row for each frame, and videos beside them.

mod frames;
mod meta;
mod video;

use std::path::Path;
use std::sync::Arc;

use engine::model::error::{Context, ErrorKind, Result, bail};
use engine::model::schema::is_within;
use engine::model::{DType, Field, image};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::arrow::{self, Leaves, TableFile};
use crate::import::options::{Done, Options};
use crate::import::source::{Opened, Outline, SourceArray};
use frames::{Origin, Reading, Tables};
use meta::{Episode, INFO, Meta};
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

pub(super) fn open(folder: &Path, mut outline: Outline, options: &Options<'_>) -> Result<Opened> {
    let mut meta = Meta::open(folder)?;
    let features = meta.info["features"].as_object().cloned().unwrap_or_default();
    let is_camera = |key: &&String| {
        features[*key]["dtype"] == "video" && outline.wants(options, key, &name_of(key))
    };
    let cameras: Vec<&str> = features.keys().filter(is_camera).map(String::as_str).collect();
    let mut episodes = meta.episodes(&cameras)?;
    if let Some(listed) =
        meta.info["total_episodes"].as_u64().filter(|&listed| listed != episodes.len() as u64)
    {
        outline
            .warnings
            .push(format!("{INFO} counts {listed} episodes, but meta lists {}", episodes.len()));
    }
    // So that the start of a dataset can be imported without the rest of its files.
    let most = options
        .choices
        .max_episodes
        .map_or(episodes.len(), |most| episodes.len().min(most as usize));
    let tables = episodes.chunk_by(|a, b| a.table == b.table).scan(0, |end, table| {
        (*end < most).then(|| (std::mem::replace(end, *end + table.len()), table))
    });
    let tables: Vec<(usize, &[Episode])> = tables.collect();
    let checks: Vec<Result<()>> =
        tables.par_iter().map(|table| check_length(folder, table.1)).collect();
    checks.into_iter().collect::<Result<()>>()?;
    let parts: Vec<_> =
        tables.iter().map(|&(start, table)| start..most.min(start + table.len())).collect();
    episodes.truncate(most);
    let Some(first) = episodes.first() else { bail!(InvalidInput, "meta lists no episodes") };

    let tasks = meta.tasks()?;
    outline.files.append(&mut meta.files);
    for part in &parts {
        let (name, rows) =
            (&episodes[part.start].table, episodes[part.clone()].iter().map(|e| e.length).sum());
        outline.add_part(name, rows);
        outline.steps += rows;
        outline.files.push(folder.join(name));
    }
    let (mut columns, keys) =
        table_columns(&folder.join(&first.table), &features, &mut outline, options)
            .at(|| &first.table)?;
    let has = |key: &str| keys.iter().any(|known| known == key);
    for (number, key) in cameras.iter().enumerate() {
        let column = camera_column(
            folder,
            &episodes,
            (number, key),
            &features[*key],
            &mut outline,
            options,
        )?;
        columns.extend(column.map(|column| (column, Origin::Camera(number))));
    }
    if tasks.is_none() && has("task_index") && !has("task") {
        outline.warnings.push("meta has no list of tasks, so steps have no \"task\" text".into());
    }
    let tasks = tasks.filter(|_| has("task_index"));
    if tasks.is_some() && !has("task") && outline.wants(options, "task", "task") {
        columns
            .push((SourceArray::new("task", Field::new("task", DType::Text, &[])), Origin::Task));
    }
    let rank = |name: &str| {
        ["observation", "action", "reward"]
            .iter()
            .take_while(|known| !is_within(name, known))
            .count()
    };
    columns.sort_by_key(|column| rank(&column.0.field.name));
    columns.iter().try_for_each(|column| outline.add(column.0.clone()))?;

    let terminates = options.done() == Some(Done::Terminated);
    if terminates && !has("next.done") {
        bail!(InvalidInput, "it has no \"next.done\", which could mean terminated");
    }
    outline.notes.extend((options.done().is_none() && has("next.done")).then(|| TRUNCATED.into()));
    let has_videos = columns.iter().any(|column| matches!(column.1, Origin::Camera(_)));
    let fps = meta.info["fps"].as_f64().filter(|&fps| fps > 0.0);
    if has_videos && fps.is_none() {
        bail!(InvalidInput, "{INFO} has no \"fps\"");
    }
    let jpeg_quality = has_videos.then(|| options.jpeg_quality()).flatten();
    outline.notes.extend((has_videos && jpeg_quality.is_none()).then(|| PIXELS.into()));
    let (folder, frame_seconds) = (folder.into(), 1.0 / fps.unwrap_or(1.0));
    let reading = Reading {
        folder,
        episodes,
        parts,
        columns,
        tasks,
        terminates,
        frame_seconds,
        jpeg_quality,
    };
    Ok((outline, Box::new(Tables(Arc::new(reading)))))
}

/// `episodes` are those of one table.
fn check_length(folder: &Path, episodes: &[Episode]) -> Result<()> {
    let (name, listed) =
        (&episodes[0].table, episodes.iter().fold(0, |sum: u64, e| sum.saturating_add(e.length)));
    let rows = TableFile::open(&folder.join(name)).at(|| name)?.rows().unwrap_or(0);
    if rows != listed {
        bail!(
            InvalidInput,
            "{name}: it has {rows} rows, but its episodes' \"length\" in meta is {listed}"
        );
    }
    engine::model::limits::check_step_count(rows).at(|| name)
}

type Sourced = (SourceArray, Origin);

/// The wanted columns of a table, and the keys of all.
fn table_columns(
    path: &Path,
    features: &serde_json::Map<String, Json>,
    outline: &mut Outline,
    options: &Options<'_>,
) -> Result<(Vec<Sourced>, Vec<String>)> {
    let (file, mut columns) = (TableFile::open(path)?, Vec::new());
    let leaves: Vec<String> =
        arrow::leaf_fields(file.schema().fields()).into_iter().map(|leaf| leaf.0).collect();
    // An image is a struct of its file's bytes and path.
    let image_of = |leaf: &str| {
        leaf.rsplit_once('/')
            .map(|(key, _)| format!("{key}/bytes"))
            .filter(|bytes| leaves.contains(bytes))
    };
    let mut wanted = Vec::new();
    for leaf in leaves.iter().filter(|&leaf| {
        leaf != "episode_index" && image_of(leaf).is_none_or(|bytes| bytes == *leaf)
    }) {
        let key = leaf.strip_suffix("/bytes").unwrap_or(leaf);
        wanted.extend(outline.wants(options, key, &name_of(key)).then_some((&**leaf, key)));
    }
    let row = Leaves::of(&file.first_row(&wanted.iter().map(|pair| pair.0).collect::<Vec<_>>())?);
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
                outline.leave_out(key, reason);
                continue;
            }
        };
        let declared = features
            .get(key)
            .and_then(|feature| serde_json::from_value(feature["shape"].clone()).ok());
        let declared = Field { shape: declared.unwrap_or(field.shape.clone()), ..field.clone() };
        if field.shape.len() == 1 && !declared.shape.is_empty() && declared.width() == field.width()
        {
            field = declared;
        }
        if field.shape == [1] {
            field.shape.clear();
        }
        columns.push((SourceArray::new(key, field), Origin::Table(leaf.into())));
    }
    let is_absent = |key: &&String| {
        features[*key]["dtype"] != "video" && !leaves.iter().any(|leaf| is_within(leaf, key))
    };
    let absent = features
        .keys()
        .filter(is_absent)
        .map(|key| format!("{key:?} is declared, but has no column"));
    outline.warnings.extend(absent);
    Ok((columns, leaves))
}

fn is_depth_map(feature: &Json) -> bool {
    let says_so = |info: &Json| info["is_depth_map"] == true || info["video.is_depth_map"] == true;
    says_so(&feature["info"]) || says_so(&feature["video_info"])
}

/// `None` for a camera that has no files at all.
fn camera_column(
    folder: &Path,
    episodes: &[Episode],
    (number, key): (usize, &str),
    feature: &Json,
    outline: &mut Outline,
    options: &Options<'_>,
) -> Result<Option<SourceArray>> {
    let mut names: Vec<&String> =
        episodes.iter().map(|episode| &episode.videos[number].0).collect();
    names.dedup();
    let advice = format!("--exclude {} leaves the camera out", name_of(key));
    match names.iter().filter(|name| !folder.join(name).is_file()).collect::<Vec<_>>()[..] {
        [] => outline.files.extend(names.iter().map(|name| folder.join(name))),
        ref missing if missing.len() == names.len() => {
            outline.leave_out(key, "a camera without files");
            outline.warnings.push(format!(
                "the camera {key:?} is declared but has no files, so it is left out"
            ));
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
    let field = Field {
        is_encoded: options.jpeg_quality().is_some(),
        ..Field::new(name_of(key), DType::U8, &video.field.shape)
    };
    Ok(Some(SourceArray::new(key, field)))
}
