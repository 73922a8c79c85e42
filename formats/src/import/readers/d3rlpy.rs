//! d3rlpy's dumps: flat arrays before version 2, and arrays for each episode since.

use engine::model::{Result, bail};

use super::arrays::Timing::{Final, Following, Own};
use super::arrays::{ArrayGroup, Pick, assemble, picks, runs};
use crate::containers::ArrayFile;
use crate::import::source::{CUT, Listing, Opened, Span, terminated_if};

/// What is about the episodes or the file, and so is no field.
const DESCRIPTIVE: [&str; 4] = ["terminals", "episode_terminals", "discrete_action", "version"];
const UNVERSIONED: &str = "it has no \"version\", so as before d3rlpy 1.1 a step's reward is in \
    the following row, and an episode's last row is its final observation";

pub(super) fn open(file: &ArrayFile, listing: &mut Listing) -> Opened {
    if file.has("num_episodes") {
        return open_episodes(file, listing);
    }
    file.require("a d3rlpy dump", &["observations", "actions", "rewards", "terminals"])?;
    let mut group = ArrayGroup::new(file, "", "observations")?;
    let terminals = file.flags("terminals", group.rows)?;
    let has_ends = file.has("episode_terminals");
    let ends = file.flags(if has_ends { "episode_terminals" } else { "terminals" }, group.rows)?;
    let is_old = !file.has("version");
    for (rows, has_ended) in runs(ends.into_iter()) {
        let end = if has_ended { terminated_if(terminals[rows.end - 1]) } else { CUT };
        let span = if is_old { Span::with_final_row } else { Span::episode };
        group.spans.push(span(rows, end));
    }
    listing.note_if(is_old, UNVERSIONED);
    let known = [
        ("observations", "observation", if is_old { Final } else { Own }),
        ("actions", "action", Own),
        ("rewards", "reward", if is_old { Following } else { Own }),
    ];
    let other = |key: &str| (!DESCRIPTIVE.contains(&key)).then(|| Pick::extra(key, Own));
    assemble(listing, picks(file.names(), &known, other), vec![group])
}

fn open_episodes(file: &ArrayFile, listing: &mut Listing) -> Opened {
    let [count] = file.numbers("num_episodes", |count| count as u64)?[..] else {
        bail!(InvalidInput, "\"num_episodes\" is not one number");
    };
    let group = |number: u64| {
        let mut group = ArrayGroup::new(file, &number.to_string(), &format!("rewards_{number}"))?;
        let terminated = file.flags(&format!("terminated_{number}"), 1)?[0];
        group.name = format!("episode {number}");
        group.spans = vec![Span::episode(group.all_rows(), terminated_if(terminated))];
        Ok(group)
    };
    let groups: Vec<ArrayGroup> = (0..count).map(group).collect::<Result<_>>()?;
    let mut all = Vec::new();
    for column in file.values("columns")?.items().iter().map(|name| String::from_utf8_lossy(name)) {
        let pick = |member: Option<usize>| {
            let is_known = ["observations", "actions", "rewards"].contains(&&*column);
            let name = if is_known { column.trim_end_matches('s') } else { &column };
            let [in_key, in_path] =
                ["/", "_"].map(|by| member.map_or(String::new(), |m| format!("{by}{m}")));
            let pick = Pick::new(&format!("{column}{in_key}"), format!("{name}{in_key}"), Own);
            Pick { around: (format!("{column}_"), in_path), is_optional: !is_known, ..pick }
        };
        let members = (0..).take_while(|member| file.has(&format!("{column}_0_{member}"))).count();
        all.extend((0..members).map(Some).map(pick));
        all.extend((members == 0 && column != "terminated").then(|| pick(None)));
    }
    assemble(listing, all, groups)
}
