//! LeRobot v3: one Parquet table of frames, the videos that can be copied, and the `meta` folder.

mod features;
mod frames;
mod meta;
mod tasks;
mod videos;

use std::fs;
use std::path::Path;

use engine::model::{Attribute, Result, bail};
use serde_json::{Value as Json, json};
use walkdir::WalkDir;

use super::exported::Exported;
use super::layout::episode_notes;
use crate::containers::json;
use crate::lerobot::FPS;
use features::Features;
use tasks::Tasks;

/// What is ours in the folder: the files of an export, or how to read the steps from a table.
const OWN_FILE: &str = "meta/replaydb.json";
/// Runs of ids, each as its first and its length in `u64`s, in the order of the frames.
const IDS_FILE: &str = "meta/replaydb.ids";
pub(super) const FOLDERS: [&str; 4] = ["data", "images", "meta", "videos"];

#[derive(Clone, Copy, Default)]
pub(super) struct Settings {
    pub fps: Option<f64>,
    /// Whether the steps stay in the table, for LeRobot to read through the Python package.
    pub is_meta_only: bool,
}

/// Returns the notes.
pub(super) fn write(
    table: &mut Exported<'_>,
    folder: &Path,
    settings: Settings,
) -> Result<Vec<String>> {
    let attributes = table.commit.held().own_attributes()?;
    let fps = settings.fps.or(match attributes.get(FPS) {
        Some(&Attribute::Int(fps)) => Some(fps as f64),
        Some(&Attribute::Float(fps)) => Some(fps),
        _ => None,
    });
    let fps = match fps {
        Some(fps @ 0.001..=1e6) => fps,
        Some(fps) => {
            bail!(InvalidInput, "the frame rate must be from 0.001 to a million, not {fps}")
        }
        None => bail!(InvalidInput, "the table has no frame rate; give one with --fps, or fps="),
    };
    fs::create_dir_all(folder.join("meta"))?;
    table.leaves_encoded = true;
    let mut features = Features::of(table, &attributes);
    let tasks = Tasks::of(table)?;
    if !settings.is_meta_only {
        features.copy_videos(table, folder, fps)?;
        frames::write(table, (&mut features, &tasks), folder, fps)?;
    }
    meta::write(
        table,
        (&features, &tasks, &attributes),
        folder,
        Settings { fps: Some(fps), ..settings },
    )?;
    let own = match settings.is_meta_only {
        true => write_ids(table, folder).map(|()| json!({ "fields": features.fields() }))?,
        false => json!({ "files": files_in(folder) }),
    };
    fs::write(folder.join(OWN_FILE), own.to_string())?;

    let mut notes = episode_notes(table);
    notes.retain(|note| !note.contains("final values") && !note.contains("truncated"));
    notes.extend(features.notes);
    let lacking = [(!table.next.is_empty(), "final values"), (table.has_priorities, "priorities")];
    let lacking = lacking.into_iter().filter(|kind| kind.0);
    notes.extend(lacking.map(|(_, kind)| format!("{kind} are left out, since LeRobot has none")));
    Ok(notes)
}

fn write_ids(table: &Exported<'_>, folder: &Path) -> Result<()> {
    let (held, mut runs) = (table.commit.held(), Vec::<[u64; 2]>::new());
    for episode in &table.episodes {
        let stored = held.episodes.episode(episode.id);
        for index in episode.first..episode.first + episode.len {
            let id = held.id_of(held.episodes.step_at(stored, index));
            match runs.last_mut() {
                Some([first, len]) if *first + *len == id => *len += 1,
                _ => runs.push([id, 1]),
            }
        }
    }
    Ok(fs::write(folder.join(IDS_FILE), bytemuck::cast_slice(&runs))?)
}

/// The name and the size of each.
pub(super) fn all_files(folder: &Path) -> impl Iterator<Item = (String, u64)> {
    let describe = move |file: walkdir::DirEntry| {
        let name = file.path().strip_prefix(folder).ok()?.to_string_lossy().replace('\\', "/");
        Some((name, file.metadata().ok().filter(|file| !file.is_dir())?.len()))
    };
    WalkDir::new(folder).sort_by_file_name().into_iter().flatten().filter_map(describe)
}

/// The size of each but our own, by its name.
fn files_in(folder: &Path) -> Json {
    all_files(folder).filter(|(name, _)| name != OWN_FILE).collect()
}

/// Whether it has exactly the files that an export wrote.
pub(super) fn is_export(folder: &Path) -> bool {
    json::read(folder, OWN_FILE).is_ok_and(|own| own["files"] == files_in(folder))
}
