//! What may be wrong with a table's data, said first and in words.

use engine::model::{DType, shape};
use maud::{Markup, html};

use super::words::{self, count, grouped};
use crate::report::facts::{Description, ElementSet, FieldValues, NumberSummary, Summary};
use crate::report::moments::Moments;
use crate::report::picture::Geometry;

/// Of each kind.
const MOST_FINDINGS: usize = 8;

/// How much of a field never changes.
pub(super) enum Constancy<'a> {
    Whole,
    Some(&'a ElementSet),
}

pub(super) fn non_finite(values: &FieldValues) -> Option<&NumberSummary> {
    match &values.summary {
        Summary::Numbers(numbers) if numbers.moments.not_finite() > 0 => Some(numbers),
        _ => None,
    }
}

/// Final values may well be all alike, and so may some of a picture's pixels.
pub(super) fn constancy(values: &FieldValues) -> Option<Constancy<'_>> {
    match &values.summary {
        _ if values.rows < 2 || values.is_final => None,
        Summary::Texts(texts) => (texts.distinct == 1).then_some(Constancy::Whole),
        Summary::Numbers(NumberSummary { constant, .. }) => match constant.count {
            all if all == elements(values) => Some(Constancy::Whole),
            1.. if Geometry::of(&values.field).is_none() => Some(Constancy::Some(constant)),
            _ => None,
        },
    }
}

/// A ragged value counts as one.
fn elements(values: &FieldValues) -> usize {
    shape::cells(values.field.shape())
}

/// As in `3 NaN and 1 infinite`.
pub(super) fn non_finite_counts(moments: &Moments) -> String {
    let kinds = [(moments.nan, "NaN"), (moments.infinite, "infinite")];
    let present = kinds.iter().filter(|(number, _)| *number > 0);
    let words = present.map(|(number, kind)| format!("{} {kind}", grouped(*number)));
    words.collect::<Vec<_>>().join(" and ")
}

pub(super) fn render(description: &Description) -> Markup {
    let all = &description.values;
    let broken: Vec<_> = all.iter().filter_map(|v| Some((v, non_finite(v)?))).collect();
    let constant: Vec<_> = all.iter().filter_map(|v| Some((v, constancy(v)?))).collect();
    let returns = description.returns.as_ref();
    let broken_return = returns.and_then(|r| Some((r.not_finite.first()?, r.distribution.moments)));
    let is_sample = all.iter().any(|values| values.is_sample && values.field.dtype().is_float());
    let more = |found: usize| count((found - MOST_FINDINGS) as u64, "more field");
    html! {
        ul.findings {
            @for (values, numbers) in broken.iter().take(MOST_FINDINGS) {
                li.finding.bad { (describe_non_finite(values, numbers)) }
            }
            @if broken.len() > MOST_FINDINGS {
                li.finding.bad { "NaN or infinite values are in " (more(broken.len())) "." }
            }
            @if let Some((episode, moments)) = broken_return {
                li.finding.bad {
                    "The return is NaN or infinite in " (count(moments.not_finite(), "episode"))
                    ", first in episode " (episode) "."
                }
            }
            @if broken.is_empty() && !all.is_empty() {
                li.finding.good {
                    "No value is NaN or infinite"
                    @if is_sample { " in the steps that were read" } "."
                }
            }
            @if description.lacks_decoder {
                li.finding.warn {
                    "Video was not read, since no decoder was found. "
                    code { "pip install 'replaydb[video]'" } " brings one."
                }
            }
            @for name in description.undecodable.iter().take(MOST_FINDINGS) {
                li.finding.bad {
                    (words::name(name)) " has frames that cannot be decoded. Its figures leave out \
                    the steps around them."
                }
            }
            @for (values, constancy) in constant.iter().take(MOST_FINDINGS) {
                li.finding.warn { (describe_constant(values, constancy)) }
            }
            @if constant.len() > MOST_FINDINGS {
                li.finding.warn { "Wholly or partly constant: " (more(constant.len())) "." }
            }
        }
    }
}

fn describe_non_finite(values: &FieldValues, numbers: &NumberSummary) -> Markup {
    let is_one = numbers.moments.not_finite() == 1;
    html! {
        (words::name(values.field.name())) " has " (non_finite_counts(&numbers.moments))
        @if values.is_final { " final" }
        @if is_one { " value" } @else { " values" }
        (among_those_read(values))
        @if elements(values) > 1 { ", in " (list(values, &numbers.not_finite)) }
        @if let Some(id) = numbers.first_not_finite {
            @if is_one { ", at step id " } @else { ", first at step id " } (id)
        }
        "."
    }
}

fn describe_constant(values: &FieldValues, constancy: &Constancy<'_>) -> Markup {
    html! {
        (words::name(values.field.name()))
        @match (constancy, &values.summary) {
            (Constancy::Some(constant), _) => {
                " is constant in " (grouped(constant.count as u64)) " of "
                (count(elements(values) as u64, "element")) (among_those_read(values)) ": "
                (list(values, constant))
            }
            (_, Summary::Numbers(NumberSummary { moments, .. })) if moments.min == moments.max => {
                " is constant" (among_those_read(values)) ": always "
                @if values.field.dtype() == DType::Bool { (moments.min != 0.0) }
                @else { (words::number(moments.min)) }
            }
            _ => { " is constant" (among_those_read(values)) }
        }
        "."
    }
}

fn among_those_read(values: &FieldValues) -> &'static str {
    if values.is_sample { " in the steps that were read" } else { "" }
}

fn list(values: &FieldValues, elements: &ElementSet) -> String {
    let noun = if elements.count == 1 { "index" } else { "indexes" };
    let flat = if values.field.shape().len() > 1 { "flat " } else { "" };
    format!("{flat}{noun} {}", words::ranges(&elements.ranges, elements.count))
}
