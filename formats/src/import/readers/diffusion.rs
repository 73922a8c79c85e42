//! diffusion_policy's layout: every row is a step, and the episodes' ends are an array of their own.

use super::any::{ALL_TRUNCATED, Stretches};
use super::arrays::Timing::Own;
use super::arrays::{ArrayGroup, Pick, assemble, picks};
use crate::containers::ArrayFile;
use crate::import::source::{Listing, Opened, Span, TRUNCATED};

pub(super) const EPISODE_ENDS: &str = "meta/episode_ends";

pub(super) fn open(store: &ArrayFile, listing: &mut Listing) -> Opened {
    store.require("diffusion_policy's layout", &["data", EPISODE_ENDS])?;
    let steps = store.numbers(EPISODE_ENDS, |end| end as u64)?.pop().unwrap_or(0);
    let mut group = ArrayGroup::new(store, "", EPISODE_ENDS)?;
    let episodes = Stretches::bounded(store, EPISODE_ENDS, steps as usize)?.rows;
    group.spans = episodes.into_iter().map(|rows| Span::episode(rows, TRUNCATED)).collect();
    (group.id, group.rows, group.stored_rows.0) = ("data/".into(), steps, steps);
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
    assemble(listing, picks(store.names_after("data/"), &known, other), vec![group])
}
