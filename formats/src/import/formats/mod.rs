//! The formats that can be imported, and how each is recognised.

mod arrays;
mod arrow;
mod d3rlpy;
mod d4rl;
mod dqn_replay;
mod exported;
mod final_rows;
mod find;
mod flat;
mod json;
mod lerobot;
mod logs;
mod minari;
mod rlds;
mod robomimic;

pub(crate) use exported::is_export;
pub(super) use find::{Location, find};

use std::sync::Arc;

use engine::model::error::{Result, error};

use super::containers::{Container, Hdf5, Npz, Zarr, member_names};
use super::options::Options;
use super::source::{Opened, Outline};

/// What is at a location, as far as that shows without parsing it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Hdf5,
    Zip,
    Minari,
    Rlds,
    LeRobot,
    Zarr,
    DqnReplay,
    DreamerV3,
    Log,
}

/// The names that users give, and the kind that each implies. A layout of arrays implies none.
const FORMATS: [(&str, Option<Kind>); 17] = [
    ("d4rl", Some(Kind::Hdf5)),
    ("npz", Some(Kind::Zip)),
    ("minari", Some(Kind::Minari)),
    ("rlds", Some(Kind::Rlds)),
    ("lerobot", Some(Kind::LeRobot)),
    ("robomimic", Some(Kind::Hdf5)),
    ("d3rlpy", Some(Kind::Hdf5)),
    ("zarr", Some(Kind::Zarr)),
    ("dqn-replay", Some(Kind::DqnReplay)),
    ("ogbench", None),
    ("episode-npz", None),
    ("vd4rl", None),
    ("dreamerv3", Some(Kind::DreamerV3)),
    ("sb-expert", None),
    ("parquet", Some(Kind::Log)),
    ("jsonl", Some(Kind::Log)),
    ("csv", Some(Kind::Log)),
];

fn names() -> String {
    FORMATS.map(|format| format.0).join(", ")
}

/// The format that the options force, if any.
fn forced(options: &Options<'_>) -> Result<Option<(&'static str, Option<Kind>)>> {
    let find = |name: &String| {
        let format = FORMATS.into_iter().find(|format| format.0.eq_ignore_ascii_case(name));
        format.ok_or_else(|| error!(InvalidInput, "there is no format {name:?}, only {}", names()))
    };
    options.choices.format.as_ref().map(find).transpose()
}

/// The layout of a file of arrays, by their names. What fits none is judged as D4RL's.
fn layout_of(file: &dyn Container, kind: Kind) -> &'static str {
    let has_all = |names: &[&str]| names.iter().all(|name| file.has(name));
    let has_any = |names: &[&str]| names.iter().any(|name| file.has(name));
    let is_numbered = |rest: &str| rest.starts_with(char::is_numeric) && rest.contains('/');
    match kind {
        _ if file.has(crate::manifest::ARRAY_KEY) => None,
        Kind::Hdf5 if file.names_after("episode_").any(is_numbered) => Some("minari"),
        _ if file.names_after("data/").any(|key| key.ends_with("/actions")) => Some("robomimic"),
        _ if has_any(&["episode_terminals", "discrete_action"])
            || has_all(&["columns", "num_episodes"]) =>
        {
            Some("d3rlpy")
        }
        _ if has_all(&["observations", "actions", "rewards", "terminals"]) => None,
        _ if has_all(&["obs", "episode_starts"]) => Some("sb-expert"),
        _ if has_all(&["observation", "step_type"]) => Some("vd4rl"),
        Kind::Zip if has_all(&["is_first", "stepid"]) => Some("dreamerv3"),
        Kind::Zip
            if has_all(&["action", "reward"])
                && has_any(&["discount", "is_first", "is_last", "is_terminal"])
                && !has_any(&["done", "terminated", "next_observation"]) =>
        {
            Some("episode-npz")
        }
        Kind::Zip
            if has_all(&["observations", "terminals"])
                && !has_any(&["reward", "rewards", "timeouts", "next_observations"]) =>
        {
            Some("ogbench")
        }
        _ => None,
    }
    .unwrap_or(if kind == Kind::Zip { "npz" } else { "d4rl" })
}

/// Reads and checks the headers. It runs in the current rayon pool.
pub(super) fn open(location: &Location, options: &Options<'_>) -> Result<Opened> {
    let (Location { path, kind, files, .. }, forced) = (location, forced(options)?.map(|f| f.0));
    let outline = |format| Outline { files: files.clone(), ..Outline::new(format) };
    if matches!(kind, Kind::Minari | Kind::Rlds | Kind::LeRobot | Kind::Zarr) {
        find::refuse_special_files_in(path)?;
    }
    let file: Arc<dyn Container> = match kind {
        Kind::Hdf5 => Arc::new(Hdf5::open(path, options.follow_links())?),
        Kind::Zip => {
            let npz = Npz::open(path)?;
            if npz.names().is_empty() && member_names(path)?.any(|name| name.ends_with(".zarray")) {
                return open(&Location { kind: Kind::Zarr, ..location.clone() }, options);
            }
            Arc::new(npz)
        }
        Kind::Zarr => {
            let (store, mut outline) = (Zarr::open(path)?, outline("zarr"));
            outline.files.extend(store.files());
            let store = Arc::new(store);
            let (mut outline, dataset) = flat::open_zarr(store.clone(), outline, options)?;
            let arrays = outline.columns.iter().map(|column| format!("data/{}", column.key));
            outline.warnings.extend(arrays.filter_map(|name| store.missing_chunks(&name)));
            return Ok((outline, dataset));
        }
        Kind::Minari => return minari::open(path, outline("minari"), options),
        Kind::Rlds => return rlds::open(path, Outline::new("rlds"), options),
        Kind::LeRobot => return lerobot::open(path, outline("lerobot"), options),
        Kind::DqnReplay => {
            let earlier = location.earlier.as_deref();
            return dqn_replay::open(path, earlier, outline("dqn-replay"), options);
        }
        Kind::DreamerV3 => return final_rows::open_dreamer(files, outline("dreamerv3"), options),
        Kind::Log => return logs::open(files, forced, options),
    };
    let format = forced.unwrap_or_else(|| layout_of(&*file, *kind));
    let open_layout = match format {
        "minari" => minari::open_hdf5,
        "dreamerv3" => return final_rows::open_dreamer(files, outline(format), options),
        "robomimic" => robomimic::open,
        "d3rlpy" => d3rlpy::open,
        "sb-expert" => flat::open_stable_baselines,
        "vd4rl" => final_rows::open_vd4rl,
        "episode-npz" => final_rows::open_episode,
        "ogbench" => final_rows::open_ogbench,
        _ => d4rl::open,
    };
    let (mut outline, dataset) = open_layout(file.clone(), outline(format), options)?;
    outline.files.extend(file.linked_files());
    Ok((outline, dataset))
}
