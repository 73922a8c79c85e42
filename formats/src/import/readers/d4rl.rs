//! D4RL's layout, in whatever container: arrays with a row for each step, episodes end to end.

use engine::model::Result;
use engine::model::schema::is_within;

use super::arrays::Timing::Own;
use super::arrays::{ArrayGroup, Pick, Timing, assemble, picks};
use super::exported;
use crate::containers::ArrayFile;
use crate::import::source::{Listing, Opened, Span};
use crate::manifest::Manifest;

const KNOWN: [(&str, &str, Timing); 6] = [
    ("observations", "observation", Own),
    ("actions", "action", Own),
    ("rewards", "reward", Own),
    ("terminals", "terminated", Own),
    ("timeouts", "truncated", Own),
    ("next_observations", "next_observation", Own),
];
const NO_TIMEOUTS: &str =
    "it has no \"timeouts\", so only \"terminals\" end episodes; --step-limit truncates them";

pub(super) fn open(file: &ArrayFile, listing: &mut Listing) -> Opened {
    file.require("D4RL's layout", &["observations", "actions", "rewards", "terminals"])?;
    let mut group = ArrayGroup::new(file, "", "observations")?;
    listing.step_limit = listing.options.step_limit();
    let has_other_ends = listing.options.episode_column().is_some() || listing.step_limit.is_some();
    let manifest = Manifest::of_arrays(&**file)?;
    if let Some(manifest) = exported::unless_edited(manifest, group.rows, listing) {
        let listed = manifest.fields.iter().map(|field| exported::pick(field, Own));
        let mut all: Vec<Pick> = listed.collect::<Result<_>>()?;
        all.extend(KNOWN[3..5].iter().map(|&(key, name, timing)| Pick::new(key, name, timing)));
        all.extend(manifest.priority.iter().map(|key| Pick::new(key, key, Own)));
        group.spans = exported::spans(&manifest)?;
        return assemble(listing, all, vec![group]);
    }
    if file.has("metadata") {
        listing.leave_out("metadata", "not per step");
    }
    listing.note_if(!file.has("timeouts") && !has_other_ends, NO_TIMEOUTS);
    let other = |key: &str| {
        let is_per_step = is_within(key, "infos") && file.has_rows(key);
        let pick = Pick { is_optional: !is_per_step, ..Pick::new(key, key, Own) };
        (!is_within(key, "metadata")).then_some(pick)
    };
    group.spans = vec![Span::open(group.all_rows())];
    assemble(listing, picks(file.names(), &KNOWN, other), vec![group])
}
