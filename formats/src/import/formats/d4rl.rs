//! D4RL's layout, in whatever container: arrays with a row for each step, episodes end to end.

use std::sync::Arc;

use engine::model::error::Result;
use engine::model::schema::is_within;

use super::arrays::Timing::Own;
use super::arrays::{Group, Pick, Timing, assemble, picks};
use super::exported;
use crate::import::block::Span;
use crate::import::containers::Container;
use crate::import::options::Options;
use crate::import::source::{Opened, Outline};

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

pub(super) fn open(
    file: Arc<dyn Container>,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    file.require("D4RL's layout", &["observations", "actions", "rewards", "terminals"])?;
    let mut group = Group::new(&file, "", "observations")?;
    outline.step_limit = options.step_limit();
    let has_other_ends = options.episode_column().is_some() || outline.step_limit.is_some();
    let keys = file.names().iter().map(String::as_str);
    if let Some(manifest) = exported::manifest_in(&*file)?
        .and_then(|m| exported::unless_edited(m, group.rows, &mut outline))
    {
        let mut all: Vec<Pick> = manifest
            .fields
            .iter()
            .map(|field| exported::pick(field, Own))
            .collect::<Result<_>>()?;
        all.extend(KNOWN[3..5].iter().map(|&(key, name, timing)| Pick::new(key, name, timing)));
        all.extend(manifest.priority.iter().map(|key| Pick::new(key, key, Own)));
        group.spans = exported::spans(&manifest)?;
        return assemble(outline, all, vec![group], options);
    }
    if file.has("metadata") {
        outline.leave_out("metadata", "not per step");
    }
    if !file.has("timeouts") && !has_other_ends {
        outline.notes.push(NO_TIMEOUTS.into());
    }
    let other = |key: &str| {
        let is_per_step = is_within(key, "infos")
            && file.entry(key).is_ok_and(|entry| !entry.shape.is_empty() && entry.rows.is_ok());
        let pick = Pick { is_optional: !is_per_step, ..Pick::new(key, key, Own) };
        (!is_within(key, "metadata")).then_some(pick)
    };
    group.spans = vec![Span::open(group.all_rows())];
    assemble(outline, picks(keys, &KNOWN, other), vec![group], options)
}
