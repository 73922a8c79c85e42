//! The page. Only constants are written unescaped, and text from the data goes through `words`.

mod chart;
mod episodes;
mod fields;
mod findings;
mod samples;
mod unusual;
mod words;

use std::path::Path;

use engine::FORMAT_VERSION;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::facts::{Description, Facts, TableContents, TableFacts};
use crate::containers::head;
use words::{count, grouped};

const STYLE: &str = include_str!("style.css");
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; \
                      base-uri 'none'; form-action 'none'";
const TITLE_ENDING: &str = " · replaydb report";
const MOST_LISTED_TABLES: usize = 200;
const MOST_CHECKPOINTS: usize = 40;
/// The rows of fields on a whole page.
const FIELD_ROWS: usize = 600;

/// Whether `file` starts as [`render`]'s pages do.
pub(super) fn is_at(file: &Path) -> bool {
    let head = head(file).unwrap_or_default();
    let head = String::from_utf8_lossy(&head);
    head.starts_with(DOCTYPE.0)
        && head.contains(POLICY)
        && head.contains(&format!("{TITLE_ENDING}</title>"))
}

pub(super) fn render(facts: &Facts) -> Markup {
    let title = words::plain_name(&facts.name);
    let sections = || (0..).zip(&facts.tables).filter(|(_, table)| has_section(table));
    let field_rows = FIELD_ROWS / sections().count().max(1);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) (TITLE_ENDING) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                (header(facts, &title))
                main {
                    @if facts.tables.len() > 1 { (overview(facts)) }
                    @for (number, table) in sections() {
                        (section(facts, number, table, field_rows))
                    }
                    (checkpoints(facts))
                }
                footer { "replaydb " (env!("CARGO_PKG_VERSION")) ", file format " (FORMAT_VERSION) }
            }
        }
    }
}

fn has_section(table: &TableFacts) -> bool {
    matches!(table.contents, TableContents::Described(_) | TableContents::Blank)
}

fn has_non_finite(table: &TableFacts) -> bool {
    let TableContents::Described(description) = &table.contents else { return false };
    description.values.iter().any(|values| findings::non_finite(values).is_some())
}

fn header(facts: &Facts, title: &str) -> Markup {
    let total = |of: fn(&TableFacts) -> u64| grouped(facts.tables.iter().map(of).sum());
    let tables = match (facts.tables.len() as u64, facts.table_count as u64) {
        (shown, all) if shown < all => format!("{shown} of {}", grouped(all)),
        (_, all) => grouped(all),
    };
    let tiles = [
        ("Tables", tables),
        ("Steps", total(|table| table.steps)),
        ("Episodes", total(|table| table.episodes)),
        ("File on disk", words::bytes(facts.disk_bytes)),
        ("Checkpoints", grouped(facts.checkpoints.len() as u64)),
    ];
    html! {
        header {
            p.eyebrow { "replaydb report · " (words::time(facts.read_at)) " UTC" }
            h1 { bdi { (title) } }
            @if let Some(name) = &facts.at_checkpoint {
                p.note { "As it was at checkpoint " (words::name(name)) "." }
            }
            dl.tiles { @for (label, value) in tiles { div { dt { (label) } dd { (value) } } } }
            @if let [table @ TableFacts { contents: TableContents::Lost { is_missing }, .. }] = &facts.tables[..] {
                p.finding.bad { (loss(table, *is_missing)) }
            }
        }
    }
}

fn overview(facts: &Facts) -> Markup {
    let listed = facts.tables.iter().take(MOST_LISTED_TABLES).enumerate();
    let unlisted = facts.tables.len().saturating_sub(MOST_LISTED_TABLES);
    let has_only_listed =
        facts.tables.iter().any(|t| matches!(t.contents, TableContents::OnlyListed));
    html! {
        section #tables {
            h2 { "Tables" }
            div.scroll { table {
                thead { tr {
                    th { "Table" }
                    @for title in ["Steps", "Episodes", "Mean return", "On disk"] {
                        th.n { (title) }
                    }
                    th {}
                } }
                tbody { @for (number, table) in listed {
                    tr {
                        th scope="row" {
                            @if has_section(table) {
                                a href={ "#table-" (number) } { (words::name(&table.name)) }
                            } @else { (words::name(&table.name)) }
                        }
                        @if let TableContents::Lost { is_missing } = &table.contents {
                            td.wide.bad colspan="5" { (loss(table, *is_missing)) }
                        } @else {
                            td.n { (grouped(table.steps)) }
                            td.n { (grouped(table.episodes)) }
                            (headline(&table.contents))
                            td.remarks {
                                @if has_non_finite(table) { span.tag.bad { "NaN or infinite" } " " }
                                (remarks(table))
                            }
                        }
                    }
                } }
            } }
            @if has_only_listed || unlisted > 0 {
                p.note {
                    @if unlisted > 0 { "Not listed: " (count(unlisted as u64, "more table")) ". " }
                    "Only the first tables are described. " code { "--table NAME" }
                    " describes any other."
                }
            }
        }
    }
}

/// Not the error itself, which has the paths of both files.
fn loss(table: &TableFacts, is_missing: bool) -> Markup {
    html! {
        "The source of table " (words::name(&table.name)) ", "
        (words::name(table.source.as_deref().unwrap_or_default())) ", "
        (if is_missing { "is missing" } else { "has changed or cannot be read" }) ". "
        code { "replaydb info" } " says more."
    }
}

fn headline(contents: &TableContents) -> Markup {
    let TableContents::Described(description) = contents else { return html! { td {} td {} } };
    let returns = description.returns.as_ref().filter(|r| r.distribution.moments.finite > 0);
    let parts = &description.storage.parts;
    html! {
        td.n { @if let Some(returns) = returns {
            @if returns.is_sample { "≈\u{a0}" }
            (words::number(returns.distribution.moments.mean()))
        } }
        (fields::disk_cell(parts))
    }
}

fn remarks(table: &TableFacts) -> Markup {
    html! {
        @if let Some(capacity) = table.capacity {
            (words::percent(table.steps, capacity)) " of a capacity of " (grouped(capacity))
        }
        @if let Some(source) = &table.source {
            "attached from " (words::name(source))
        }
    }
}

fn section(facts: &Facts, number: usize, table: &TableFacts, field_rows: usize) -> Markup {
    html! {
        section id={ "table-" (number) } {
            h2 { span.kind { "Table " } (words::name(&table.name)) }
            p.lede {
                (count(table.steps, "step")) " in " (count(table.episodes, "episode"))
                @if let TableContents::Described(description) = &table.contents {
                    @if description.census.streams > 1 {
                        ", on " (count(description.census.streams as u64, "stream"))
                    }
                }
                @if table.capacity.is_some() || table.source.is_some() { " · " }
                (remarks(table))
            }
            @match &table.contents {
                TableContents::Described(description) => (describe(facts, table, description, field_rows)),
                _ => p.note { "Nothing has been written to it, so it has no fields yet." },
            }
        }
    }
}

fn describe(
    facts: &Facts,
    table: &TableFacts,
    description: &Description,
    field_rows: usize,
) -> Markup {
    html! {
        @if description.census.steps > 0 {
            (findings::render(description))
            (episodes::render(description))
            (samples::frames(&description.frames))
            (unusual::render(facts, table, description))
        }
        (fields::values(description, field_rows))
        (samples::texts(description))
        (fields::storage(description))
    }
}

fn checkpoints(facts: &Facts) -> Markup {
    let older = facts.checkpoints.len().saturating_sub(MOST_CHECKPOINTS);
    html! {
        section #checkpoints {
            h2 { "Checkpoints" }
            @if facts.checkpoints.is_empty() { p.note { "There are none." } } @else {
                div.scroll { table {
                    thead {
                        tr {
                            th { "Newest first" } th.n { "Made (UTC)" } th.n { "Trainer’s state" }
                        }
                    }
                    tbody { @for checkpoint in facts.checkpoints[older..].iter().rev() {
                        tr {
                            th scope="row" { (words::name(&checkpoint.name)) }
                            td.n { (words::time(checkpoint.created)) }
                            (fields::bytes_cell(checkpoint.state_bytes, false))
                        }
                    } }
                } }
            }
            @if older > 0 {
                p.note { "Not listed: " (count(older as u64, "older checkpoint")) "." }
            }
        }
    }
}
