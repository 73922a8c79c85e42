//! Where in a file the arrays of steps are: at its root, or in a group for each episode or run.

use engine::model::{Result, bail};

use crate::containers::Container;
use crate::import::readers::names::{Cue, Meaning, Named};
use crate::import::source::{Choices, Listing};

const EPISODE_WORDS: [&str; 7] =
    ["episode", "ep", "eps", "traj", "trajectory", "demo", "demonstration"];
const GROUPS_NAMED: usize = 4;

/// Whether a group or a file is called something like `traj_3`.
pub(super) fn is_episode_name(name: &str) -> bool {
    let word = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let is_numbered = word.len() < name.len();
    let word = word.trim_end_matches(['_', '-', ' ']).rsplit(['_', '-', ' ', '/']).next();
    is_numbered && word.is_some_and(|word| EPISODE_WORDS.contains(&&*word.to_lowercase()))
}

/// The groups around an array, from the root inwards, each as the start of its path.
fn groups_around(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once("").chain(path.match_indices('/').map(|(place, _)| &path[..=place]))
}

fn is_of_steps(key: &str, choices: &Choices) -> bool {
    let named = Named::whole(key, choices);
    matches!(named.role(choices), Some(Meaning::Observation | Meaning::Action))
        || named.cue(choices) == Some(Cue::End)
}

/// The outermost groups that `is_wanted` takes, given a group and the key of an array in it.
fn outermost(file: &dyn Container, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<&str> {
    let found = file.names().iter().filter_map(|path| {
        groups_around(path).enumerate().find(|(_, id)| is_wanted(id, &path[id.len()..]))
    });
    let mut found = Vec::from_iter(found);
    found.dedup();
    let least = found.iter().map(|group| group.0).min();
    found.into_iter().filter(|group| Some(group.0) == least).map(|group| group.1).collect()
}

/// The start of the paths of each group's arrays, in natural order. There is at least one.
pub(super) fn find<'a>(file: &'a dyn Container, listing: &mut Listing) -> Result<Vec<&'a str>> {
    let choices = &listing.options.choices;
    let mut ids = outermost(file, |_, key| is_of_steps(key, choices));
    if ids.is_empty() {
        ids = outermost(file, |id, _| id.trim_end_matches('/').ends_with(char::is_numeric));
    }
    if ids.is_empty() {
        return Ok(vec![""]);
    }
    alphanumeric_sort::sort_str_slice(&mut ids);
    leave_out_others(file, &ids, listing);
    if ids.len() > 1 {
        choose_splits(&mut ids, listing)?;
    }
    Ok(ids)
}

fn leave_out_others(file: &dyn Container, ids: &[&str], listing: &mut Listing) {
    let ids = std::collections::HashSet::<_>::from_iter(ids.iter().copied());
    for path in file.names() {
        if !groups_around(path).any(|id| ids.contains(id)) {
            // An option may name it, to keep it from being taken for a flag.
            listing.options.excludes(path, path);
            listing.leave_out(path, "outside the groups that have steps");
        }
    }
}

fn choose_splits(ids: &mut Vec<&str>, listing: &mut Listing) -> Result<()> {
    let is_in = |id: &str, split: &str| id.split('/').any(|name| name == split);
    let Some(splits) = listing.options.splits().filter(|splits| *splits != ["all"]) else {
        let mut named = Vec::from_iter(ids.iter().filter_map(|id| id.split('/').next()));
        named.retain(|name| !name.ends_with(char::is_numeric));
        named.dedup();
        let note = format!("all groups are taken; --split takes some of {named:?}");
        listing.note_if((2..=GROUPS_NAMED).contains(&named.len()), &note);
        return Ok(());
    };
    if let Some(split) = splits.iter().find(|split| !ids.iter().any(|id| is_in(id, split))) {
        let some = &ids[..ids.len().min(GROUPS_NAMED)];
        bail!(InvalidInput, "it has no group {split:?}, only those such as {some:?}");
    }
    ids.retain(|id| splits.iter().any(|split| is_in(id, split)));
    listing.digest = Some((xxhash_rust::xxh3::xxh3_128(ids.join(" ").as_bytes()), 0));
    Ok(())
}
