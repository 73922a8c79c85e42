//! The two tables of fields: their values, and their storage.

use std::collections::BTreeMap;

use engine::model::Field;
use engine::model::schema::NEXT_PREFIX;
use engine::seam::{FieldFootprint, Holding};
use maud::{Markup, html};

use super::findings::{Constancy, constancy, non_finite, non_finite_counts};
use super::words::{self, count, grouped, number, percent};
use crate::report::facts::{Description, FieldValues, NumberSummary, Summary, Texts};

const MOST_STORAGE_ROWS: usize = 24;

pub(super) fn values(description: &Description, most_rows: usize) -> Markup {
    let by_name: BTreeMap<(&str, bool), &FieldValues> =
        description.values.iter().map(|v| ((v.field.name(), v.is_final), v)).collect();
    let mut rows: Vec<(&Field, Option<&FieldValues>)> = Vec::new();
    for field in description.schema.fields() {
        rows.push((field, by_name.get(&(field.name(), false)).copied()));
        let finals = by_name.get(&(&format!("{NEXT_PREFIX}{}", field.name()), true)).copied();
        rows.extend(finals.map(|finals| (&finals.field, Some(finals))));
    }
    let unlisted = rows.len().saturating_sub(most_rows);
    if unlisted > 0 {
        rows.sort_by_key(|(_, values)| values.and_then(non_finite).is_none());
        rows.truncate(most_rows);
    }
    html! {
        h3 { "Fields" }
        div.scroll { table.fields {
            thead { tr {
                th { "Field" } th { "Type" }
                @for title in ["Min", "Max", "Mean", "Std"] { th.n { (title) } }
                th { "Notes" }
            } }
            tbody { @for (field, values) in rows { (row(description, field, values)) } }
        } }
        @if !description.values.is_empty() {
            p.note {
                @if unlisted > 0 {
                    "Not listed, but checked: " (count(unlisted as u64, "more field")) ". "
                }
                "The figures are over all of a field’s finite elements together. "
                @if description.values.iter().any(|values| values.is_final) {
                    "Final values are those after an episode’s last step; every other next value \
                     is the following step’s. "
                }
                @if description.values.iter().any(|values| values.is_sample) {
                    "The table is large, so some fields were read only in evenly spread blocks."
                }
            }
        } @else if unlisted > 0 {
            p.note { "Not listed: " (count(unlisted as u64, "more field")) "." }
        }
    }
}

fn row(description: &Description, field: &Field, values: Option<&FieldValues>) -> Markup {
    html! {
        tr {
            th scope="row" { (words::name(field.name())) }
            td.type { (field) }
            @match values.map(|values| &values.summary) {
                Some(Summary::Numbers(numbers)) if numbers.moments.finite > 0 => {
                    @let all = numbers.moments;
                    @for value in [all.min, all.max, all.mean(), all.std()] {
                        td.n { (number(value)) }
                    }
                }
                Some(Summary::Texts(texts)) => td.span colspan="4" { (variety(texts)) },
                _ => td.span colspan="4" { @if field.is_flag() { "kept with each episode’s end" } },
            }
            td.tags {
                @if let Some(values) = values { (tags(values, description.census.steps)) }
                @if description.mutable.iter().any(|name| name == field.name()) {
                    span.tag { "mutable" }
                }
            }
        }
    }
}

fn variety(texts: &Texts) -> String {
    let lengths = match texts.lengths.unwrap_or_default() {
        (shortest, longest) if shortest == longest => count(longest as u64, "byte"),
        (shortest, longest) => {
            format!("{} to {}", grouped(shortest as u64), count(longest as u64, "byte"))
        }
    };
    let over = if texts.has_more_distinct { "over " } else { "" };
    format!("{over}{}, of {lengths}", count(texts.distinct as u64, "value"))
}

fn tags(values: &FieldValues, steps: u64) -> Markup {
    html! {
        @if let Summary::Numbers(NumberSummary { lengths: Some(all), .. }) = &values.summary {
            span.tag {
                "length " (number(all.min))
                @if all.min < all.max { " to " (number(all.max)) ", mean " (number(all.mean())) }
            } " "
        }
        @if let Some(numbers) = non_finite(values) {
            span.tag.bad { (non_finite_counts(&numbers.moments)) } " "
        }
        @match constancy(values) {
            Some(Constancy::Whole) => { span.tag.warn { "constant" } " " }
            Some(Constancy::Some(elements)) => {
                span.tag.warn { (count(elements.count as u64, "constant element")) } " "
            }
            None => {}
        }
        @if values.is_final {
            span.tag { (count(values.rows, "final value")) @if values.is_sample { " read" } } " "
        } @else if values.is_sample {
            span.tag title=(count(values.rows, "step")) { (percent(values.rows, steps)) " read" }
            " "
        }
    }
}

pub(super) fn bytes_cell(bytes: u64, is_rough: bool) -> Markup {
    html! { td.n title=(count(bytes, "byte")) { @if is_rough { "≈\u{a0}" } (words::bytes(bytes)) } }
}

pub(super) fn disk_cell(parts: &[FieldFootprint]) -> Markup {
    let bytes = parts.iter().map(|part| part.disk_bytes).sum();
    bytes_cell(bytes, parts.iter().any(|part| part.is_estimate))
}

pub(super) fn storage(Description { storage, schema, .. }: &Description) -> Markup {
    let parts = &storage.parts[..];
    let (listed, others) = parts.split_at(parts.len().min(MOST_STORAGE_ROWS));
    let total: u64 = parts.iter().map(|part| part.disk_bytes).sum();
    html! {
        @if !parts.is_empty() {
            h3 { "Storage" }
            div.scroll { table.storage {
                thead { tr {
                    th { "Part" } th.n { "On disk" } th.n { "Raw" } th.n { "Ratio" }
                    th.meter colspan="2" { "Share" }
                } }
                tbody {
                    @for part in listed {
                        (storage_row(label(&part.holding), std::slice::from_ref(part), total))
                    }
                    @if !others.is_empty() {
                        @let label = html! { (count(others.len() as u64, "smaller part")) };
                        (storage_row(label, others, total))
                    }
                }
                tfoot { (storage_row(html! { "Total" }, parts, total)) }
            } }
            p.note {
                "Raw is the size as plain arrays. "
                @if parts.iter().any(|part| part.is_shared) {
                    "Narrow fields (†) are stored and compressed side by side, so their bytes on \
                     disk are their column’s, divided by width. "
                }
                @if parts.iter().any(|part| part.is_estimate) {
                    "Sizes with ≈ are estimated from a sample of the chunks. "
                }
                @if parts.iter().any(|part| (1..part.disk_bytes).contains(&part.raw_bytes)) {
                    "A ratio under 1 comes from bookkeeping, or from a spare copy. "
                }
                @if schema.stored().iter().any(|field| field.default.is_some()) {
                    "Neither size includes an added field’s default in the steps before it. "
                }
                @if storage.holds_removed_steps {
                    "Both sizes include removed steps that share a chunk with live ones. "
                }
                "The file also has its own structure, free pages, and what only checkpoints hold."
            }
        }
    }
}

fn label(holding: &Holding) -> Markup {
    html! {
        @match holding {
            Holding::Field(name) => (words::name(name)),
            Holding::FinalValues(name) => { (words::name(name)) " " span.tag { "final values" } }
            Holding::Overwritten(name) => { (words::name(name)) " " span.tag { "updates" } }
            Holding::Dropped => "Left by dropped fields",
            Holding::EpisodeLog => "Episodes, flags and attributes",
            Holding::PriorityLog => "Priorities",
        }
    }
}

fn storage_row(label: Markup, parts: &[FieldFootprint], total: u64) -> Markup {
    let disk: u64 = parts.iter().map(|part| part.disk_bytes).sum();
    let raw: u64 = parts.iter().map(|part| part.raw_bytes).sum();
    html! {
        tr {
            th scope="row" {
                (label) @if let [FieldFootprint { is_shared: true, .. }] = parts { sup { "†" } }
            }
            (disk_cell(parts))
            @if raw > 0 && disk > 0 {
                (bytes_cell(raw, false))
                td.n { (format!("{:.1}×", raw as f64 / disk as f64)) }
            } @else {
                td.n { "–" } td.n { "–" }
            }
            td.meter {
                span style=(format!("width:{:.1}%", 100.0 * disk as f64 / total.max(1) as f64)) {}
            }
            td.n.portion { (percent(disk, total)) }
        }
    }
}
