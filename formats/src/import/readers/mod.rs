//! The formats that can be imported, and how each is recognised.

mod arrays;
mod d3rlpy;
mod d4rl;
mod database;
mod dqn_replay;
mod exported;
mod final_rows;
mod find;
mod flat;
mod lerobot;
mod logs;
mod minari;
mod names;
mod rlds;
mod robomimic;

pub(super) use find::{Location, find};

use std::sync::Arc;

use engine::model::{Result, error};
use serde_json::Value as Json;

use super::source::{Dataset, Listing, Opened, Options};
use crate::containers::{
    ArrayFile, Container, Hdf5, NpzFile, member_names, refuse_special_files_in,
};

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
    Database,
}

/// The names that users give, and the kind that each implies. A layout of arrays implies none.
const FORMATS: [(&str, Option<Kind>); 18] = [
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
    ("replaydb", Some(Kind::Database)),
];

fn names() -> String {
    FORMATS.map(|format| format.0).join(", ")
}

/// The format that the options force, if any.
fn forced(options: &Options) -> Result<Option<(&'static str, Option<Kind>)>> {
    let find = |name: &String| {
        let format = FORMATS.into_iter().find(|format| format.0.eq_ignore_ascii_case(name));
        format.ok_or_else(|| error!(InvalidInput, "there is no format {name:?}, only {}", names()))
    };
    options.choices.format.as_ref().map(find).transpose()
}

/// The layout of a file of arrays, by their names. `None` if it is to be judged as D4RL's.
fn layout_of(file: &dyn Container, kind: Kind) -> Option<&'static str> {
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
}

/// Reads and checks the headers. It runs in the current rayon pool.
pub(super) fn open(at: &Location, options: Arc<Options>) -> Result<(Listing, Arc<dyn Dataset>)> {
    let mut listing = Listing { options, files: at.files.clone(), ..Listing::default() };
    open_as(at.kind, at, &mut listing).map(|dataset| (listing, dataset))
}

fn open_as(kind: Kind, location: &Location, listing: &mut Listing) -> Opened {
    let Location { path, files, earlier, .. } = location;
    listing.format =
        FORMATS.iter().find(|format| format.1 == Some(kind)).map_or("", |first| first.0);
    if matches!(kind, Kind::Minari | Kind::Rlds | Kind::LeRobot | Kind::Zarr) {
        refuse_special_files_in(path)?;
    }
    let file: ArrayFile = match kind {
        Kind::Hdf5 => Arc::new(Hdf5::open(path, listing.options.follow_links())?),
        Kind::Zip => {
            let npz = NpzFile::open(path)?;
            if npz.names().is_empty() && member_names(path)?.any(|name| name.ends_with(".zarray")) {
                return open_as(Kind::Zarr, location, listing);
            }
            Arc::new(npz)
        }
        Kind::Zarr => return flat::open_zarr(path, listing),
        Kind::Minari => return minari::open(path, listing),
        Kind::Rlds => return rlds::open(path, listing),
        Kind::LeRobot => return lerobot::open(path, listing),
        Kind::DqnReplay => return dqn_replay::open(path, earlier.as_deref(), listing),
        Kind::DreamerV3 => return final_rows::open_dreamer(files, listing),
        Kind::Database => return database::open(path, listing),
        Kind::Log => return logs::open(files, listing),
    };
    let forced = forced(&listing.options)?.map(|format| format.0);
    listing.format = forced.or_else(|| layout_of(&*file, kind)).unwrap_or(listing.format);
    let dataset = match listing.format {
        "minari" => minari::groups::open(&file, &Json::Null, listing),
        "dreamerv3" => return final_rows::open_dreamer(files, listing),
        "robomimic" => robomimic::open(&file, listing),
        "d3rlpy" => d3rlpy::open(&file, listing),
        "sb-expert" => flat::open_expert(&file, listing),
        "vd4rl" => final_rows::open_vd4rl(&file, listing),
        "episode-npz" => final_rows::open_episode(&file, listing),
        "ogbench" => final_rows::open_ogbench(&file, listing),
        _ => d4rl::open(&file, listing),
    };
    listing.files.extend(file.linked_files());
    dataset
}
