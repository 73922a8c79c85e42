//! Layouts whose rows are all steps, with the episodes' bounds in an array of their own.

use std::sync::Arc;

use engine::model::error::{Result, bail};

use super::arrays::Timing::Own;
use super::arrays::{Group, Pick, assemble, picks, runs};
use crate::import::block::{Span, TRUNCATED};
use crate::import::containers::Container;
use crate::import::options::Options;
use crate::import::source::{Opened, Outline};

const ALL_TRUNCATED: &str = "it does not say how episodes ended, so all are truncated";
const EPISODE_ENDS: &str = "meta/episode_ends";

pub(super) fn open_stable_baselines(
    file: Arc<dyn Container>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    file.require("an expert file", &["obs", "actions", "episode_starts"])?;
    let mut group = Group::new(&file, "", "obs")?;
    let starts = file.flags("episode_starts", group.rows)?;
    let ends = (0..starts.len()).map(|row| starts.get(row + 1) != Some(&false));
    group.spans = runs(ends).into_iter().map(|run| Span::episode(run.0, TRUNCATED)).collect();
    outline.notes.push(ALL_TRUNCATED.into());
    if file.has("episode_returns") {
        outline.leave_out("episode_returns", "not per step");
    }
    let known =
        [("obs", "observation", Own), ("actions", "action", Own), ("rewards", "reward", Own)];
    let other = |key: &str| {
        (!["episode_starts", "episode_returns"].contains(&key))
            .then(|| Pick::new(key, key, Own).optional())
    };
    let keys = file.names().iter().map(String::as_str);
    assemble(outline, picks(keys, &known, other), vec![group], options)
}

/// diffusion_policy's.
pub(super) fn open_zarr(
    store: Arc<dyn Container>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    store.require("diffusion_policy's layout", &["data", EPISODE_ENDS])?;
    let ends = store.numbers(EPISODE_ENDS, |end| end as i64)?;
    let mut group = Group::new(&store, "", EPISODE_ENDS)?;
    let mut start = 0;
    for (episode, &end) in ends.iter().enumerate() {
        if end < start {
            bail!(
                InvalidInput,
                "{EPISODE_ENDS:?} goes back from {start} to {end} in row {episode}"
            );
        }
        group
            .spans
            .extend((end > start).then(|| Span::episode(start as usize..end as usize, TRUNCATED)));
        start = end;
    }
    (group.id, group.rows, group.stored_rows.0) = ("data/".into(), start as u64, start as u64);
    outline.notes.push(ALL_TRUNCATED.into());
    for key in store.names().iter().filter(|key| !key.starts_with("data/") && *key != EPISODE_ENDS)
    {
        outline.leave_out(key, "not per step");
    }
    let known = [("obs", "observation", Own), ("action", "action", Own), ("reward", "reward", Own)];
    // An `obs` array is the whole observation, and cannot have members too.
    let group_name =
        if store.names_after("data/").any(|key| key == "obs") { "" } else { "observation/" };
    let other = |key: &str| Some(Pick::new(key, format!("{group_name}{key}"), Own));
    assemble(outline, picks(store.names_after("data/"), &known, other), vec![group], options)
}
