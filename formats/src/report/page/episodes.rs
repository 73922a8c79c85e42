//! How episodes ended, and the distributions of their lengths and returns and of the priorities.

use maud::{Markup, html};

use super::chart;
use super::words::{count, grouped, number, percent};
use crate::report::distribution::{Distribution, Scale};
use crate::report::facts::{Census, Description, ReturnSummary};

pub(super) fn render(description: &Description) -> Markup {
    let Description { census, returns, .. } = description;
    let partial = census.episodes - census.whole;
    let mut cards = vec![("Episode length", "episode", &census.lengths, html! {})];
    cards.extend(
        returns.iter().map(|r| ("Return", "episode", &r.distribution, sampling(r, census))),
    );
    cards.push(("Priority", "step", &census.priorities, html! {}));
    let (drawn, flat): (Vec<_>, Vec<_>) =
        cards.into_iter().partition(|card| card.2.histogram.is_some());
    html! {
        h3 { "Episodes and priorities" }
        div.summaries {
            (ends(census))
            @for (title, noun, values, remark) in flat { (card(title, noun, values, remark)) }
        }
        div.charts {
            @for (title, noun, values, remark) in drawn { (card(title, noun, values, remark)) }
            @if let Some(returns) = returns { (trend(returns)) }
        }
        @if partial > 0 || returns.is_none() {
            p.note {
                @if census.whole == 0 {
                    "Every episode is open or has lost steps, so lengths and returns are \
                     of the steps that are here. "
                } @else if partial > 0 {
                    "Lengths and returns leave out what is open or has lost steps: "
                    (count(partial, "episode")) ". "
                }
                @if returns.is_none() {
                    "There are no returns, since no field " code { "reward" } " holds one number."
                }
            }
        }
    }
}

fn ends(census: &Census) -> Markup {
    let [terminated, truncated, cut, open] = census.ends;
    let all = [("terminated", terminated), ("truncated", truncated), ("cut", cut), ("open", open)];
    html! {
        figure.card {
            figcaption { "How episodes ended" }
            div.stack { @for (end, episodes) in all.iter().filter(|(_, episodes)| *episodes > 0) {
                span class=(end) style={ "flex-grow:" (episodes) } {}
            } }
            dl.legend { @for (end, episodes) in all {
                div.none[episodes == 0] {
                    dt { i class=(end) {} (end) }
                    dd { (grouped(episodes)) }
                    @if episodes > 0 { dd.share { (percent(episodes, census.episodes)) } }
                }
            } }
            @if cut > 0 {
                p.note {
                    "A cut episode ended with neither flag: on request, at a reopen, at the end of \
                     an imported file or at a discontinuity."
                }
            }
        }
    }
}

fn sampling(returns: &ReturnSummary, census: &Census) -> Markup {
    html! {
        @if returns.is_sample {
            "The table is large, so this is a sample: "
            (grouped(returns.distribution.moments.count())) " of "
            (count(census.lengths.moments.count(), "episode")) ". "
        }
    }
}

fn trend(returns: &ReturnSummary) -> Markup {
    html! {
        @if returns.trend.len() > 2 && returns.distribution.histogram.is_some() {
            figure.card {
                figcaption { "Return, oldest to newest" }
                (chart::trend(&returns.trend))
                p.note {
                    "Episodes are placed by their first step. "
                    @if returns.trend.iter().any(|point| point.count > 1) {
                        "The line is the mean of neighbours, and the band their range."
                    }
                }
            }
        }
    }
}

fn card(title: &str, noun: &str, distribution: &Distribution, remark: Markup) -> Markup {
    let Distribution { moments, kept, percentiles: [low, median, high], histogram } = distribution;
    let figures = [
        ("min", moments.min),
        ("5%", *low),
        ("median", *median),
        ("mean", moments.mean()),
        ("95%", *high),
        ("max", moments.max),
    ];
    let notes = html! {
        (remark)
        @if moments.not_finite() > 0 {
            "NaN or infinite, and left out: " (count(moments.not_finite(), noun)) ". "
        }
        @if let Some(histogram) = histogram {
            @if histogram.scale == Scale::Logarithmic { "The axis is logarithmic. " }
            @if histogram.left_out > 0 {
                "Zero, and so not drawn: " (count(histogram.left_out, noun)) ". "
            }
            @if *kept < moments.finite {
                "Bars and percentiles are estimated from " (grouped(*kept)) " of "
                (count(moments.finite, noun)) "."
            }
        }
    };
    html! {
        figure.card {
            figcaption { (title) }
            @if let Some(histogram) = histogram {
                (chart::histogram(histogram, noun))
                dl.figures { @for (label, value) in figures {
                    div { dt { (label) } dd { (number(value)) } }
                } }
            } @else if moments.finite > 0 {
                p.single {
                    b { (number(moments.min)) } " for "
                    @if moments.finite > 1 { "all " }
                    (count(moments.finite, noun))
                }
            } @else {
                p.single { "Nothing to draw" }
            }
            @if !notes.0.is_empty() { p.note { (notes) } }
        }
    }
}
