//! Which layout a file of arrays has, by their names and shapes.

use super::Kind;
use crate::containers::Container;
use crate::manifest::ARRAY_KEY;

/// Ends of episodes that D4RL's layout would take for plain fields.
const OTHER_ENDS: [&str; 7] =
    ["truncations", "truncateds", "timeout", "done", "dones", "episode_starts", "episode_ends"];

/// The shape of the array `name`, or of the first under that name.
fn shape_of(file: &dyn Container, name: &str) -> Option<Vec<u64>> {
    file.reader(&file.first_within(name)).ok().map(|array| array.shape)
}

fn rows_of(file: &dyn Container, name: &str) -> Option<u64> {
    shape_of(file, name)?.first().copied()
}

/// Whether it has one flag for each step, and no more observations than those.
fn is_flat(file: &dyn Container) -> bool {
    let flags = shape_of(file, "terminals").unwrap_or_default();
    flags.iter().skip(1).all(|&side| side == 1)
        && (flags.is_empty() || rows_of(file, "observations") <= flags.first().copied())
}

fn is_minari(file: &dyn Container) -> bool {
    let is_numbered = |rest: &&str| rest.starts_with(char::is_numeric);
    let mut rests = file.names_after("episode_").filter(is_numbered);
    rests.find_map(|rest| rest.strip_suffix("/terminations")).is_some_and(|number| {
        let rows = |key| rows_of(file, &format!("episode_{number}/{key}"));
        let attributes = file.attributes(&format!("episode_{number}")).unwrap_or_default();
        attributes.contains_key("total_steps") || rows("observations") > rows("rewards")
    })
}

fn is_robomimic(file: &dyn Container) -> bool {
    file.names_after("data/").find_map(|key| key.strip_suffix("/actions")).is_some_and(|demo| {
        let path = |key| format!("data/{demo}/{key}");
        let others = ["observation", "observations", "terminated", "terminals"];
        let one_more = rows_of(file, &path("actions")).map(|rows| rows.saturating_add(1));
        !others.into_iter().any(|key| file.has(&path(key)))
            && (one_more.is_none() || rows_of(file, &path("obs")) != one_more)
    })
}

pub(super) fn layout_of(file: &dyn Container, kind: Kind) -> &'static str {
    let has_all = |names: &[&str]| names.iter().all(|name| file.has(name));
    let has_any = |names: &[&str]| names.iter().any(|name| file.has(name));
    let d4rl = if kind == Kind::Zip { "npz" } else { "d4rl" };
    match kind {
        _ if file.has(ARRAY_KEY) => d4rl,
        Kind::Zarr if file.has(super::diffusion::EPISODE_ENDS) => "zarr",
        Kind::Hdf5 if is_minari(file) => "minari",
        _ if is_robomimic(file) => "robomimic",
        _ if has_any(&["episode_terminals", "discrete_action"])
            || has_all(&["columns", "num_episodes"]) =>
        {
            "d3rlpy"
        }
        _ if has_all(&["observations", "actions", "rewards", "terminals"]) => {
            let has_other_ends = !file.has("timeouts") && has_any(&OTHER_ENDS);
            if is_flat(file) && !has_other_ends { d4rl } else { "arrays" }
        }
        _ if has_all(&["obs", "episode_starts"]) => "sb-expert",
        _ if has_all(&["observation", "step_type"]) => "vd4rl",
        _ if has_all(&["action", "observations/qpos"]) => "aloha",
        Kind::Zip if has_all(&["is_first", "stepid"]) => "dreamerv3",
        Kind::Zip
            if has_all(&["action", "reward"])
                && has_any(&["discount", "is_first", "is_last", "is_terminal"])
                && !has_any(&["done", "terminated", "next_observation"]) =>
        {
            "episode-npz"
        }
        Kind::Zip
            if has_all(&["observations", "terminals"])
                && !has_any(&["reward", "rewards", "timeouts", "next_observations"])
                && is_flat(file) =>
        {
            "ogbench"
        }
        _ => "arrays",
    }
}
