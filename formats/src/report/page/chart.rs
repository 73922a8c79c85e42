//! Charts. The marks are SVG that scales and the labels are HTML, so text keeps its size.

use maud::{Markup, html};

use super::words::{self, count, grouped, number, number_in_steps};
use crate::report::distribution::{Histogram, Scale, round_step};
use crate::report::facts::{Dimension, Trace, TrendPoint};

const MOST_TICKS: f64 = 7.0;
const AXIS_CHARACTERS: usize = 32;
/// Of 100. A single outlier must be seen.
const LOWEST_BAR: f64 = 2.0;
/// Fewer bars are not widened to fill the chart.
const FEWEST_SLOTS: usize = 8;

pub(super) fn histogram(histogram: &Histogram, noun: &str) -> Markup {
    let Histogram { scale, first, step, ref counts, .. } = *histogram;
    let (tallest, slots) =
        (counts.iter().copied().max().unwrap_or(0), counts.len().max(FEWEST_SLOTS));
    let margin = (slots - counts.len()) as f64 / 2.0;
    let edge = |bar: usize| (first + bar as f64) * step;
    let label = |value: f64| match scale {
        Scale::Whole => number_in_steps(value, 1.0),
        Scale::Linear => number_in_steps(value, step),
        Scale::Logarithmic => number(10f64.powf(value)),
    };
    let covers = |bar: usize| match scale {
        Scale::Whole if step == 1.0 => label(edge(bar)),
        Scale::Whole => format!("{} to {}", label(edge(bar)), label(edge(bar + 1) - 1.0)),
        _ => format!("{} to {}", label(edge(bar)), label(edge(bar + 1))),
    };
    html! {
        div.plot {
            span.top { (count(tallest, noun)) }
            svg viewBox={ "0 0 " (slots) " 100" } preserveAspectRatio="none" role="img"
                aria-label="Histogram" {
                @for (bar, &size) in counts.iter().enumerate().filter(|(_, size)| **size > 0) {
                    @let height = (100.0 * size as f64 / tallest as f64).max(LOWEST_BAR);
                    rect x=(format!("{:.2}", margin + bar as f64 + 0.06)) width=".88"
                        y=(format!("{:.1}", 100.0 - height)) height=(format!("{height:.1}")) {
                        title { (covers(bar)) ": " (count(size, noun)) }
                    }
                }
            }
        }
        div.axis { @for (bar, label) in ticks(histogram) {
            span style=(format!("left:{:.1}%", 100.0 * (margin + bar) / slots as f64)) { (label) }
        } }
    }
}

/// Round values, each with its place in bars from the left.
fn ticks(histogram: &Histogram) -> Vec<(f64, String)> {
    let Histogram { scale, first, step, ref counts, .. } = *histogram;
    // A bar for one whole number has it in its middle.
    let middle = if scale == Scale::Whole && step == 1.0 { 0.5 } else { 0.0 };
    let bars = counts.len() as f64 - 2.0 * middle;
    let mut spacing = round_step(step * (bars / MOST_TICKS));
    if scale != Scale::Linear {
        spacing = spacing.max(1.0);
    }
    let lowest = (first * step / spacing - 1e-9).ceil();
    let values = (0..=MOST_TICKS as usize).map(|tick| (lowest + tick as f64) * spacing);
    let tick = |value: f64| match scale {
        Scale::Logarithmic => (value / step - first, number(10f64.powf(value))),
        _ => (value / step - first + middle, number_in_steps(value, spacing)),
    };
    let mut ticks: Vec<_> =
        values.map(tick).filter(|tick| (-1e-6..=bars + middle + 1e-6).contains(&tick.0)).collect();
    // Long labels would run into each other on a narrow screen.
    if ticks.len() > 3 && ticks.iter().any(|tick| ticks.len() * tick.1.len() > AXIS_CHARACTERS) {
        ticks = ticks.into_iter().step_by(2).collect();
    }
    ticks
}

/// How far below the top of a chart a value is, of 100.
fn depth(value: f64, (low, high): (f64, f64)) -> f64 {
    // Halved, so that no difference overflows.
    let range = high / 2.0 - low / 2.0;
    if range > 0.0 { 100.0 - 100.0 * ((value / 2.0 - low / 2.0) / range) } else { 50.0 }
}

/// The mean as a line, inside a band from the least to the greatest.
pub(super) fn trend(points: &[TrendPoint]) -> Markup {
    let [first, .., last] = points else { return html! {} };
    let low = points.iter().map(|point| point.min).fold(f64::MAX, f64::min);
    let high = points.iter().map(|point| point.max).fold(f64::MIN, f64::max);
    let place = |point: &TrendPoint, value: f64| {
        format!("{},{:.1} ", point.part - first.part, depth(value, (low, high)))
    };
    let line =
        |value: fn(&TrendPoint) -> f64| points.iter().map(move |point| place(point, value(point)));
    let band: String = line(|point| point.max).chain(line(|point| point.min).rev()).collect();
    html! {
        div.plot.trend {
            span.high { (number(high)) }
            svg viewBox={ "0 0 " (last.part - first.part) " 100" } preserveAspectRatio="none"
                role="img" aria-label="Return by episode" {
                polygon points=(band) {}
                polyline points=(line(|point| point.mean).collect::<String>()) {}
            }
            span.low { (number(low)) }
        }
        div.axis.trend {
            span { "episode " (grouped(first.first_episode)) }
            span { "episode " (grouped(last.last_episode)) }
        }
    }
}

/// A line for each dimension, one below the other, since their units may differ.
pub(super) fn actions(dimensions: &[Dimension], trace: &Trace) -> Markup {
    let Some((first, last)) = trace.positions.first().zip(trace.positions.last()) else {
        return html! {};
    };
    let lanes = dimensions.iter().zip(&trace.lines);
    html! {
        div.lanes {
            @for (Dimension { field, index, range }, values) in lanes {
                @let (line, gaps) = paths(values, range.unwrap_or_default());
                span.label {
                    (words::name(field.name())) @if !field.is_one_number() { "[" (index) "]" }
                }
                svg viewBox={ "-.5 0 " (values.len()) " 100" } preserveAspectRatio="none"
                    role="img" aria-label="Action by step" {
                    path.line d=(line) {}
                    @if !gaps.is_empty() { path.gaps d=(gaps) {} }
                }
                span.range { @if let Some((low, high)) = range {
                    (number(*low)) @if low < high { " to " (number(*high)) }
                } }
            }
            div.steps { span { "step " (first) } @if last > first { span { "step " (last) } } }
        }
    }
}

/// The finite values as a line, and upright marks where the others interrupt it.
fn paths(values: &[f64], range: (f64, f64)) -> (String, String) {
    let (mut line, mut gaps, mut is_joined) = (String::new(), String::new(), false);
    for (x, &value) in values.iter().enumerate() {
        let y = depth(value, range);
        match (value.is_finite(), is_joined) {
            (true, true) => line += &format!(" {x},{y:.0}"),
            // A point comes twice, so that it is a dot if no other follows.
            (true, false) => line += &format!("M{x},{y:.0} {x},{y:.0}"),
            (false, _) => gaps += &format!("M{x},0v99"),
        }
        is_joined = value.is_finite();
    }
    (line, gaps)
}
