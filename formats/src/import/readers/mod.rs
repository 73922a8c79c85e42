//! The formats that can be imported, and how each is recognised.

mod any;
mod arrays;
mod d3rlpy;
mod d4rl;
mod database;
mod diffusion;
mod dqn_replay;
mod exported;
mod final_rows;
mod find;
mod image_rows;
mod layouts;
mod lerobot;
mod logs;
mod minari;
mod names;
mod rlds;
mod robomimic;
mod urls;

pub(super) use find::{Location, find};
pub(super) use urls::surroundings;

use std::sync::Arc;

use engine::model::{Result, error};
use serde_json::Value as Json;

use super::source::{Dataset, Listing, Opened, Options};
use crate::containers::{
    ArrayFile, Container, Hdf5, NpzFile, Zarr, member_names, refuse_special_files_in,
};
use any::Layout;

const MISSING_ARRAYS_NAMED: usize = 16;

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
const FORMATS: [(&str, Option<Kind>); 20] = [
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
    ("aloha", None),
    ("arrays", None),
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
            if npz.names().is_empty() && member_names(path)?.any(|name| Zarr::is_marked_by(&name)) {
                return open_as(Kind::Zarr, location, listing);
            }
            Arc::new(npz)
        }
        Kind::Zarr => return open_zarr(location, listing),
        Kind::Minari => return minari::open(path, listing),
        Kind::Rlds => return rlds::open(path, listing),
        Kind::LeRobot => return lerobot::open(path, listing),
        Kind::DqnReplay => return dqn_replay::open(path, earlier.as_deref(), listing),
        Kind::DreamerV3 => return final_rows::open_dreamer(files, listing),
        Kind::Database => return database::open(path, listing),
        Kind::Log => return logs::open(files, listing),
    };
    open_arrays(&file, kind, location, listing)
}

fn open_zarr(location: &Location, listing: &mut Listing) -> Opened {
    let zarr = Arc::new(Zarr::open(&location.path)?);
    listing.files.extend(zarr.files());
    let dataset = open_arrays(&(zarr.clone() as _), Kind::Zarr, location, listing)?;
    let is_taken = |name: &&String| listing.columns.iter().any(|c| name.ends_with(&c.key));
    let missing = zarr.names().iter().filter(is_taken).filter_map(|name| zarr.missing_chunks(name));
    listing.warnings.extend(missing.take(MISSING_ARRAYS_NAMED).collect::<Vec<_>>());
    Ok(dataset)
}

fn open_arrays(file: &ArrayFile, kind: Kind, at: &Location, listing: &mut Listing) -> Opened {
    listing.format = match forced(&listing.options)? {
        Some((name, _)) => name,
        None if listing.options.choices.axes.is_some() => "arrays",
        None => layouts::layout_of(&**file, kind),
    };
    let dataset = match listing.format {
        "minari" => minari::groups::open(file, &Json::Null, listing),
        "dreamerv3" => return final_rows::open_dreamer(&at.files, listing),
        "robomimic" => robomimic::open(file, listing),
        "d3rlpy" => d3rlpy::open(file, listing),
        "zarr" => diffusion::open(file, listing),
        "vd4rl" => final_rows::open_vd4rl(file, listing),
        "episode-npz" => final_rows::open_episode(file, listing),
        "ogbench" => final_rows::open_ogbench(file, listing),
        "d4rl" | "npz" => d4rl::open(file, listing),
        "sb-expert" => any::open(file, Layout::SB_EXPERT, listing),
        "aloha" => any::open(file, Layout::ALOHA, listing),
        _ => any::open(file, Layout::of_file(&at.path), listing),
    };
    listing.files.extend(file.linked_files());
    dataset
}
