//! The `meta` folder.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use engine::model::{Attribute, Attributes, DType, Result};
use engine::{Statistics, StatisticsOptions};
use serde_json::{Map, Value as Json, json};

use super::Settings;
use super::features::{DONE, Feature, Features, INDEXES, TIMESTAMP, describe_array, parsed};
use super::tasks::Tasks;
use super::videos::FILES_PER_FOLDER;
use crate::export::exported::Exported;
use crate::export::parquet::{TableWriter, failed};
use crate::lerobot::{FEATURES, INFO, ROBOT_TYPE, STATISTICS, STATS, TASK_TABLE};

const EPISODES: &str = "meta/episodes/chunk-000/file-000.parquet";
const QUANTILES: [f64; 5] = [0.01, 0.1, 0.5, 0.9, 0.99];
/// Has pandas take the texts for the index, by which LeRobot looks tasks up.
const TASKS_FOR_PANDAS: &str = r#"{"index_columns": ["task"], "column_indexes": [], "columns": [
    {"name": "task_index", "field_name": "task_index", "pandas_type": "int64", "numpy_type": "int64", "metadata": null},
    {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": null}]}"#;

pub(super) fn write(
    table: &Exported<'_>,
    (features, tasks, attributes): (&Features, &Tasks, &Attributes),
    folder: &Path,
    Settings { fps, is_meta_only }: Settings,
) -> Result<()> {
    let fps = fps.unwrap_or(1.0);
    let rate = if fps.fract() == 0.0 { json!(fps as u64) } else { json!(fps) };
    let (sources, mut described, mut statistics) =
        (parsed(attributes, STATISTICS), Map::new(), Map::new());
    let declared = parsed(attributes, FEATURES);
    // A source's figures no longer hold once steps have come or gone.
    let holds = |given: &&Json| given["count"][0].as_u64().is_none_or(|n| n == table.steps());
    for feature in features.all.iter().filter(|feature| feature.key != TIMESTAMP) {
        let is_video =
            feature.video.is_some() || (is_meta_only && feature.source["dtype"] == "video");
        // A camera's are of a sample anyway, and new ones would take decoding every frame.
        let given = sources.get(&feature.key).filter(|given| match feature.is_image {
            true => is_video || !feature.is_depth(),
            false => holds(given),
        });
        described.insert(feature.key.clone(), feature.describe(is_video, given.is_some(), &rate));
        let own = given
            .cloned()
            .map_or_else(|| statistics_of(table, feature), |given| Ok(Some(given)))?;
        statistics.extend(own.map(|own| (feature.key.clone(), own)));
    }
    let scalars = features.adds_done.then_some((DONE, "bool")).into_iter();
    for (key, dtype) in
        scalars.chain([(TIMESTAMP, "float32")]).chain(INDEXES.map(|key| (key, "int64")))
    {
        described.insert(key.into(), describe_array(&declared[key], dtype, &[]));
        statistics.extend(sources.get(key).filter(holds).map(|given| (key.into(), given.clone())));
    }
    // A policy takes its cameras in this order.
    let place = |key: &String| declared.as_object()?.keys().position(|known| known == key);
    let mut described = Vec::from_iter(described);
    described.sort_by_cached_key(|(key, _)| place(key).unwrap_or(usize::MAX));
    let robot = attributes.get(ROBOT_TYPE);
    let mut info = json!({
        "codebase_version": "v3.0",
        "robot_type": robot.and_then(|robot| if let Attribute::Text(text) = robot { Some(text) } else { None }),
        "fps": rate,
        "total_episodes": table.episodes.len(),
        "total_frames": table.steps(),
        "total_tasks": tasks.texts.len(),
        "chunks_size": FILES_PER_FOLDER,
        "splits": { "train": format!("0:{}", table.episodes.len()) },
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": Map::from_iter(described),
    });
    if is_meta_only {
        info["storage_format"] = "replaydb".into();
    }
    fs::write(folder.join(INFO), format!("{info:#}"))?;
    fs::write(folder.join(STATS), format!("{:#}", Json::Object(statistics)))?;
    let texts: ArrayRef = Arc::new(StringArray::from_iter_values(&tasks.texts));
    let columns =
        vec![("task_index".into(), integers(0..tasks.texts.len() as i64)), ("task".into(), texts)];
    write_table(&folder.join(TASK_TABLE), columns, Some(("pandas", TASKS_FOR_PANDAS.into())))?;
    write_table(&folder.join(EPISODES), episode_columns(table, features, tasks, fps), None)
}

fn integers(values: impl Iterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

fn write_table(
    path: &Path,
    columns: Vec<(String, ArrayRef)>,
    note: Option<(&str, String)>,
) -> Result<()> {
    let mut batch = RecordBatch::try_from_iter(columns).map_err(failed)?;
    batch.schema_metadata_mut().extend(note.clone().map(|(key, text)| (key.to_owned(), text)));
    let mut writer = TableWriter::create(path, batch.schema())?;
    writer.write(&batch).and_then(|()| writer.close(note))
}

fn episode_columns(
    table: &Exported<'_>,
    features: &Features,
    tasks: &Tasks,
    fps: f64,
) -> Vec<(String, ArrayRef)> {
    let lengths = || table.episodes.iter().map(|episode| i64::from(episode.len));
    let ends = || lengths().scan(0, |end, len| Some(std::mem::replace(end, *end + len) + len));
    let mut texts = ListBuilder::new(StringBuilder::new());
    tasks.of_episodes.iter().for_each(|own| texts.append_value(own.iter().map(Some)));
    let mut columns = vec![
        ("episode_index".into(), integers(0..table.episodes.len() as i64)),
        ("tasks".into(), Arc::new(texts.finish()) as ArrayRef),
        ("length".into(), integers(lengths())),
        ("dataset_from_index".into(), integers(ends().zip(lengths()).map(|(end, len)| end - len))),
        ("dataset_to_index".into(), integers(ends())),
    ];
    for place in ["data", "meta/episodes"] {
        let names = ["chunk_index", "file_index"].map(|name| format!("{place}/{name}"));
        columns.extend(names.map(|name| (name, integers(lengths().map(|_| 0)))));
    }
    for (key, video) in features.all.iter().filter_map(|f| Some((&f.key, f.video.as_ref()?))) {
        let files = || video.starts.iter().map(|start| start.0);
        let seconds = |share: i64| -> ArrayRef {
            let frames =
                video.starts.iter().zip(lengths()).map(|(at, len)| i64::from(at.1) + share * len);
            Arc::new(Float64Array::from_iter_values(frames.map(|frame| frame as f64 / fps)))
        };
        let own = [
            ("chunk_index", integers(files().map(|file| (file / FILES_PER_FOLDER) as i64))),
            ("file_index", integers(files().map(|file| (file % FILES_PER_FOLDER) as i64))),
            ("from_timestamp", seconds(0)),
            ("to_timestamp", seconds(1)),
        ];
        columns.extend(own.map(|(name, values)| (format!("videos/{key}/{name}"), values)));
    }
    columns
}

/// Images have figures by channel, as `[channels, 1, 1]`, and colours run from 0 to 1.
fn statistics_of(table: &Exported<'_>, feature: &Feature) -> Result<Option<Json>> {
    /// Any more elements leave too few steps for quantiles.
    const MOST_ELEMENTS: usize = 4096;
    let Feature { field, is_image, .. } = feature;
    if field.dtype == DType::Text {
        return Ok(None);
    }
    let has_quantiles = *is_image || field.shape.iter().product::<usize>() <= MOST_ELEMENTS;
    let options = StatisticsOptions::new().fields([field.name()]).by_channel(*is_image);
    let all = table
        .live
        .statistics(options.quantiles(QUANTILES.into_iter().filter(|_| has_quantiles)))?;
    let Some(Statistics { count, mean, std, min, max, quantiles, .. }) = all.first() else {
        return Ok(None);
    };
    let scale = if *is_image && field.dtype == DType::U8 { 255.0 } else { 1.0 };
    let shape = if *is_image { &[mean.len(), 1, 1][..] } else { &field.shape };
    let nested = |values: &Vec<f64>| {
        let flat = Vec::from_iter(values.iter().map(|value| json!(value / scale)));
        let nest = |all: Vec<Json>, &side: &usize| all.chunks(side).map(Json::from).collect();
        Json::from(shape.iter().skip(1).rev().fold(flat, nest))
    };
    let mut figures = json!({
        "min": nested(min), "max": nested(max), "mean": nested(mean), "std": nested(std), "count": [count],
    });
    for (share, values) in quantiles {
        figures[format!("q{:02.0}", share * 100.0)] = nested(values);
    }
    Ok(Some(figures))
}
