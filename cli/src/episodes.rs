//! `episodes`: a row for each, with a column for each attribute.

use std::collections::BTreeSet;

use replaydb::{Attribute, Attributes, Database, EndReason, EpisodeInfo};
use serde_json::{Value, json};

use crate::arguments::OneTable;
use crate::output::{Outcome, Report};

const COLUMNS: [&str; 5] = ["id", "length", "total_reward", "end", "clipped"];

pub fn run(OneTable { db, table }: &OneTable) -> Outcome {
    let episodes = Database::options().read_only(true).open(db)?.table(table)?.episodes()?;
    let names = BTreeSet::from_iter(episodes.iter().flat_map(|episode| episode.attributes.keys()));
    let headings = names.iter().map(|name| format!("attributes/{name}"));
    let mut lines = vec![line(COLUMNS.map(String::from).into_iter().chain(headings))?];
    let mut entries = Vec::new();
    for EpisodeInfo { id, len, total_reward, end, is_clipped, attributes, .. } in &episodes {
        let end = end.map(EndReason::name);
        let own =
            [json!(id), json!(len), json!(total_reward.map(number)), json!(end), json!(is_clipped)];
        let others = names.iter().map(|&name| attributes.get(name).map_or(Value::Null, to_json));
        lines.push(line(own.iter().cloned().chain(others).map(cell))?);
        let attributes = attributes_json(attributes);
        entries.push(Value::from_iter(
            COLUMNS.into_iter().zip(own).chain([("attributes", attributes)]),
        ));
    }
    Ok(Report::new(lines, json!({"episodes": entries})))
}

/// JSON has no NaN or infinity, and null would hide them.
fn number(value: f64) -> Value {
    if value.is_finite() { json!(value) } else { json!(value.to_string()) }
}

pub fn attributes_json(attributes: &Attributes) -> Value {
    Value::from_iter(attributes.iter().map(|(name, value)| (name, to_json(value))))
}

pub fn to_json(attribute: &Attribute) -> Value {
    match attribute {
        Attribute::Bool(value) => json!(value),
        Attribute::Int(value) => serde_json::to_value(value).unwrap_or(value.to_string().into()),
        Attribute::Float(value) => number(*value),
        Attribute::Text(text) => json!(text),
        Attribute::Bytes(bytes) => json!(bytes.escape_ascii().to_string()),
    }
}

fn cell(value: Value) -> String {
    // A spreadsheet would run these as formulas.
    let is_formula = |text: &str| text.starts_with(['=', '+', '-', '@']) && text != "-inf";
    match value {
        Value::Null => String::new(),
        Value::String(text) if is_formula(text.trim_start()) => format!("'{text}"),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

fn line(cells: impl Iterator<Item = String>) -> csv::Result<String> {
    let mut bytes = Vec::new();
    csv::Writer::from_writer(&mut bytes).write_record(cells)?;
    bytes.pop();
    Ok(String::from_utf8_lossy(&bytes).into())
}
