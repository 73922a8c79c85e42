//! LeRobot v2 and v3: Parquet tables with a row for each frame, and videos beside them.

mod cameras;
mod columns;
mod depth;
mod ending;
mod frames;
mod intact;
mod meta;
mod tables;
mod video;

use std::path::Path;
use std::sync::Arc;

use engine::model::schema::{ACTION, OBSERVATION, REWARD};
use engine::model::{Context, DType, Field, bail};

use super::arrays::rank;
use crate::import::source::{Listing, Opened, SourceColumn};
use crate::lerobot::{INFO, name_of};
use cameras::Camera;
use ending::Endings;
use frames::{LeRobot, ReadFrom};
use meta::Meta;

pub(super) fn open(folder: &Path, listing: &mut Listing) -> Opened {
    let mut meta = Meta::open(folder)?;
    let features = meta.info["features"].as_object().cloned().unwrap_or_default();
    let is_camera =
        |key: &&String| features[*key]["dtype"] == "video" && listing.wants(key, &name_of(key));
    let cameras: Vec<&str> = features.keys().filter(is_camera).map(String::as_str).collect();
    meta.cameras = cameras.iter().map(|&key| key.into()).collect();
    // So that the start of a dataset can be imported without the rest of its files.
    let most = listing.options.choices.max_episodes.map_or(usize::MAX, |most| most as usize);
    let listed = meta.episodes(most)?;
    let mut intact = tables::locate(&meta, listed, most, &mut listing.warnings);
    cameras::stop_at_unfinished_videos(folder, &mut intact);
    let episodes = intact.into_whole()?;
    let Some(first) = episodes.first() else { bail!(InvalidInput, "meta lists no episodes") };
    let found = episodes.len();
    if let Some(total) = meta.total_episodes().filter(|&n| found < most && n != found as u64) {
        listing.warnings.push(format!("{INFO} counts {total} episodes, but there are {found}"));
    }

    let tasks = meta.tasks()?;
    listing.attributes = meta.attributes(&mut listing.warnings);
    listing.files.append(&mut meta.files);
    let (mut parts, mut end) = (Vec::new(), 0);
    for table in episodes.chunk_by(|a, b| a.table == b.table) {
        let (name, rows) = (&table[0].table, table.iter().map(|episode| episode.length).sum());
        listing.add_part(name, rows);
        listing.steps += rows;
        listing.files.push(folder.join(name));
        end += table.len();
        parts.push(end - table.len()..end);
    }
    let (mut columns, keys) =
        columns::of_table(&folder.join(&first.table), &features, listing).at(|| &first.table)?;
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

    let endings = Endings::new(&keys, listing)?;
    let has_videos = columns.iter().any(|column| matches!(column.1, ReadFrom::Camera(_)));
    let fps = meta.info["fps"].as_f64().filter(|&fps| fps > 0.0);
    if has_videos && fps.is_none() {
        bail!(InvalidInput, "{INFO} has no \"fps\"");
    }
    let (folder, frame_seconds) = (folder.into(), 1.0 / fps.unwrap_or(1.0));
    let dataset = LeRobot { folder, episodes, parts, columns, tasks, endings, frame_seconds };
    Ok(Arc::new(dataset))
}
