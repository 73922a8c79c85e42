//! robomimic and LIBERO: a group `data/demo_<i>` for each episode.

use std::collections::BTreeSet;

use engine::model::schema::is_within;
use engine::model::{Attribute, Attributes, Result, bail};

use super::arrays::Timing::{Final, Following, Own};
use super::arrays::{ArrayGroup, Pick, assemble, picks};
use crate::containers::{ArrayFile, Container};
use crate::import::source::{Done, Listing, Opened, Span, terminated_if};

const DONES: &str = "a demo is terminated if its last \"dones\" is set, and earlier ones end \
    nothing; --done truncated truncates all";
const LIBERO: &str = "LIBERO records each observation after its row's action, so it is paired with \
    the following row's, and the first action is left out; --no-realign takes the rows as they are";
const PROBLEM: &str = "problem_info";

pub(super) fn open(file: &ArrayFile, listing: &mut Listing) -> Opened {
    file.require("robomimic's layout", &["data"])?;
    let demos = chosen_demos(&**file, listing)?;
    let prefixes: Vec<String> = demos.iter().map(|demo| format!("data/{demo}/")).collect();
    let keys: BTreeSet<&str> =
        prefixes.iter().flat_map(|prefix| file.names_after(prefix)).collect();
    let has = |group: &str| keys.iter().any(|key| is_within(key, group));
    let (description, done) = (file.attributes("data")?, listing.options.done());
    let task = task(&description);
    // Its raw demonstrations have no observations, and their states come before their actions.
    let is_libero = description.contains_key(PROBLEM) && has("obs");
    let realigns = !has("next_obs") && listing.options.realign().unwrap_or(is_libero);
    listing.note_if(done.is_none() && keys.contains("dones"), DONES);
    listing.note_if(realigns && listing.options.choices.realign.is_none(), LIBERO);

    let mut groups = Vec::new();
    for (demo, prefix) in demos.iter().zip(&prefixes) {
        let mut group = ArrayGroup::new(file, prefix, &format!("{prefix}actions"))?;
        let dones = format!("{prefix}dones");
        let is_done = file.has(&dones) && file.flags(&dones, group.rows)?.last() == Some(&true);
        let (rows, end) =
            (group.all_rows(), terminated_if(is_done && done != Some(Done::Truncated)));
        let mut attributes = file.attributes(&group.name)?;
        if let Some(&Attribute::Int(count)) = attributes.remove("num_samples").as_ref()
            && count != i128::from(group.rows)
        {
            let (rows, key) = group.stored_rows;
            bail!(InvalidInput, "{key:?} has {rows} rows, but \"num_samples\" is {count}");
        }
        attributes.insert("demo".into(), (*demo).into());
        attributes.extend(task.clone().map(|task| ("task".into(), task.into())));
        let span =
            if realigns { Span::with_final_row(rows, end) } else { Span::episode(rows, end) };
        group.spans = vec![span.described(attributes)];
        groups.push(group);
    }
    let (observed, caused) = if realigns { (Final, Following) } else { (Own, Own) };
    let known = [
        ("obs", "observation", observed),
        ("actions", "action", caused),
        ("rewards", "reward", caused),
        ("next_obs", "next_observation", Own),
        ("dones", "dones", caused),
    ];
    // LIBERO's simulator state is the one before its row's action.
    let other = |key: &str| Some(Pick::extra(key, if key == "states" { caused } else { Own }));
    assemble(listing, picks(keys, &known, other), groups)
}

fn chosen_demos<'a>(file: &'a dyn Container, listing: &mut Listing) -> Result<Vec<&'a str>> {
    let mut demos: Vec<&str> =
        file.names_after("data/").filter_map(|key| Some(key.split_once('/')?.0)).collect();
    demos.dedup();
    alphanumeric_sort::sort_str_slice(&mut demos);
    let masks: Vec<&str> = file.names_after("mask/").collect();
    let Some(splits) = listing.options.splits().filter(|splits| *splits != ["all"]) else {
        let note = format!("all demos are taken; --split takes those of the masks {masks:?}");
        listing.note_if(!masks.is_empty(), &note);
        return Ok(demos);
    };
    let mut named = BTreeSet::new();
    for split in &splits {
        if !masks.contains(&&**split) {
            bail!(InvalidInput, "it has no mask {split:?}, only {masks:?}");
        }
        named.extend(file.values(&format!("mask/{split}"))?.items().iter().cloned());
    }
    demos.retain(|demo| named.contains(demo.as_bytes()));
    if demos.is_empty() {
        bail!(InvalidInput, "the masks {splits:?} name none of its demos");
    }
    if let absent @ 1.. = named.len().saturating_sub(demos.len()) {
        let warning = format!("{absent} of the demos that {splits:?} name are not in the file");
        listing.warnings.push(warning);
    }
    listing.digest = Some((xxhash_rust::xxh3::xxh3_128(demos.join(" ").as_bytes()), 0));
    Ok(demos)
}

fn task(attributes: &Attributes) -> Option<String> {
    let Attribute::Text(problem) = attributes.get(PROBLEM)? else { return None };
    let problem: serde_json::Value = serde_json::from_str(problem).ok()?;
    Some(problem["language_instruction"].as_str()?.into())
}
