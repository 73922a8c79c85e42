//! Layouts whose rows are all steps, with the episodes' bounds in an array of their own.

use std::path::Path;
use std::sync::Arc;

use engine::model::bail;

use super::arrays::Timing::Own;
use super::arrays::{ArrayGroup, Pick, assemble, picks, runs};
use crate::containers::{ArrayFile, Zarr};
use crate::import::source::{Listing, Opened, Span, TRUNCATED};

const ALL_TRUNCATED: &str = "it does not say how episodes ended, so all are truncated";
const EPISODE_ENDS: &str = "meta/episode_ends";

/// Stable Baselines'.
pub(super) fn open_expert(file: &ArrayFile, listing: &mut Listing) -> Opened {
    file.require("an expert file", &["obs", "actions", "episode_starts"])?;
    let mut group = ArrayGroup::new(file, "", "obs")?;
    let starts = file.flags("episode_starts", group.rows)?;
    let ends = (0..starts.len()).map(|row| starts.get(row + 1) != Some(&false));
    group.spans = runs(ends).into_iter().map(|run| Span::episode(run.0, TRUNCATED)).collect();
    listing.notes.push(ALL_TRUNCATED.into());
    if file.has("episode_returns") {
        listing.leave_out("episode_returns", "not per step");
    }
    let known =
        [("obs", "observation", Own), ("actions", "action", Own), ("rewards", "reward", Own)];
    let is_field = |key: &str| !["episode_starts", "episode_returns"].contains(&key);
    let other = |key: &str| is_field(key).then(|| Pick::extra(key, Own));
    assemble(listing, picks(file.names(), &known, other), vec![group])
}

/// diffusion_policy's.
pub(super) fn open_zarr(path: &Path, listing: &mut Listing) -> Opened {
    let zarr = Arc::new(Zarr::open(path)?);
    listing.files.extend(zarr.files());
    let store: &ArrayFile = &(zarr.clone() as _);
    store.require("diffusion_policy's layout", &["data", EPISODE_ENDS])?;
    let ends = store.numbers(EPISODE_ENDS, |end| end as i64)?;
    let mut group = ArrayGroup::new(store, "", EPISODE_ENDS)?;
    let mut start = 0;
    for (episode, &end) in ends.iter().enumerate() {
        if end < start {
            bail!(
                InvalidInput,
                "{EPISODE_ENDS:?} goes back from {start} to {end} in row {episode}"
            );
        }
        let rows = start as usize..end as usize;
        group.spans.extend((end > start).then(|| Span::episode(rows, TRUNCATED)));
        start = end;
    }
    (group.id, group.rows, group.stored_rows.0) = ("data/".into(), start as u64, start as u64);
    listing.notes.push(ALL_TRUNCATED.into());
    for key in store.names().iter().filter(|key| !key.starts_with("data/") && *key != EPISODE_ENDS)
    {
        listing.leave_out(key, "not per step");
    }
    let known = [("obs", "observation", Own), ("action", "action", Own), ("reward", "reward", Own)];
    // An `obs` array is the whole observation, and cannot have members too.
    let group_name =
        if store.names_after("data/").any(|key| key == "obs") { "" } else { "observation/" };
    let other = |key: &str| Some(Pick::new(key, format!("{group_name}{key}"), Own));
    let picks = picks(store.names_after("data/"), &known, other);
    let dataset = assemble(listing, picks, vec![group])?;
    let arrays = listing.columns.iter().map(|column| format!("data/{}", column.key));
    listing.warnings.extend(arrays.filter_map(|name| zarr.missing_chunks(&name)));
    Ok(dataset)
}
