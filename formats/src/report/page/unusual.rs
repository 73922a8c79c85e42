//! The episodes that stand out, and the command that removes them.

use engine::model::End;
use maud::{Markup, html};

use super::words::{self, count, grouped, number};
use super::{chart, samples};
use crate::report::facts::{Description, Facts, Portrait, Reason, Shortlist, TableFacts, Unusual};

pub(super) fn render(facts: &Facts, table: &TableFacts, description: &Description) -> Markup {
    let Description { unusual, census, returns, .. } = description;
    let is_sample = returns.as_ref().is_some_and(|returns| returns.is_sample);
    html! {
        h3 { "Unusual episodes" }
        @if unusual.lists.is_empty() {
            p.note {
                @if census.lengths.moments.count() < 2 {
                    "There is only one " @if census.episodes > 1 { "whole " }
                    "episode, so none stands out."
                } @else {
                    "None stands out: all have the same length"
                    @if returns.is_some() { " and return" }
                    @if is_sample { ", as far as they were read" } "."
                }
            }
        } @else {
            div.card.shortlists {
                dl { @for list in &unusual.lists { (shortlist(list, is_sample)) } }
                (removal(facts, table, unusual))
            }
            div.portraits { @for episode in &unusual.episodes { (portrait(unusual, episode)) } }
            p.note { (legend(unusual)) }
        }
    }
}

fn title(reason: Reason) -> &'static str {
    match reason {
        Reason::Shortest => "Shortest",
        Reason::Longest => "Longest",
        Reason::LowestReturn => "Lowest return",
        Reason::ReturnNotFinite => "Return not finite",
    }
}

/// Without separators of thousands, so that they can be pasted.
fn joined(ids: &[u64], separator: &str) -> String {
    Vec::from_iter(ids.iter().map(u64::to_string)).join(separator)
}

fn shortlist(Shortlist { reason, ids, ties }: &Shortlist, is_sample: bool) -> Markup {
    html! {
        div {
            dt { (title(*reason)) }
            dd { span.kind { "episode" @if ids.len() > 1 { "s" } " " } (joined(ids, ", ")) }
            dd.share {
                @if *ties > 0 {
                    "and " (grouped(*ties)) " more"
                    @if *reason != Reason::ReturnNotFinite { " tied with the last" }
                }
                @if is_sample && !matches!(reason, Reason::Shortest | Reason::Longest) {
                    " in the sample"
                }
            }
        }
    }
}

fn removal(facts: &Facts, table: &TableFacts, unusual: &Unusual) -> Markup {
    let mut ids = Vec::from_iter(unusual.lists.iter().flat_map(|list| &list.ids).copied());
    ids.sort_unstable();
    ids.dedup();
    html! {
        @if facts.at_checkpoint.is_some() {
            p.note { "A checkpoint cannot be edited. To remove episodes, report on the database." }
        } @else if table.source.is_some() {
            p.note {
                "An attached table cannot be edited. To remove episodes, report on its source."
            }
        } @else {
            p.note {
                "Unusual is not always bad. This removes all of them, so take out the ids that \
                 should stay. In Python it is " code { "table.remove_episodes(ids)" } "."
            }
            code.command {
                "replaydb remove " (words::argument(&facts.name, "DB", "./"))
                @if table.name != "default" {
                    " --table=" (words::argument(&table.name, "NAME", ""))
                }
                " --episodes " (joined(&ids, ","))
            }
        }
    }
}

fn portrait(unusual: &Unusual, episode: &Portrait) -> Markup {
    let Portrait { id, length, end, total_reward, trace, frames } = episode;
    let read = trace.positions.len() as u64;
    html! {
        figure.card.portrait {
            figcaption { "Episode " (id) }
            p.about {
                @for list in unusual.lists.iter().filter(|list| list.ids.contains(id)) {
                    span.tag.warn { (title(list.reason)) } " "
                }
                span.share {
                    (count((*length).into(), "step"))
                    @if let Some(total) = total_reward { ", return " (number(*total)) }
                    ", " @match end {
                        Some(End { terminated: true, .. }) => "terminated",
                        Some(End { truncated: true, .. }) => "truncated",
                        Some(_) => "cut",
                        None => "open",
                    }
                }
            }
            @if let Some(frames) = frames { (samples::episode_frames(frames)) }
            (chart::actions(&unusual.actions.drawn, trace))
            @if (1..u64::from(*length)).contains(&read) {
                p.note {
                    "Thinned to " (count(read, "step")) ". What lies between them is not drawn."
                }
            }
        }
    }
}

fn legend(Unusual { actions, camera, episodes, .. }: &Unusual) -> Markup {
    let mut values = episodes.iter().flat_map(|episode| &episode.trace.lines).flatten();
    html! {
        @match camera {
            Some((field, true)) => { "Frames are of " (words::name(field.name())) ". " }
            Some((_, false)) => "Frames are not shown, to keep the page small. ",
            None => {}
        }
        @if actions.drawn.is_empty() {
            "There are no plots, since no field " code { "action" }
            " holds numbers of a fixed shape."
        } @else {
            @if actions.dimensions > actions.drawn.len() as u64 {
                "The plots have only the first " (actions.drawn.len()) " of "
                (count(actions.dimensions, "action dimension"))
                @if actions.skips_constant { ", passing over constant ones" } ". "
            }
            "An action’s line has the same scale in each of these episodes, given on its right. "
            @if values.any(|value| !value.is_finite()) { "Magenta is NaN or infinite." }
        }
    }
}
