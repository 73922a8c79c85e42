//! What the commands share in printing.

use std::io::{self, Write};

use replaydb::visible::{escaped, is_hidden};
use replaydb::{Field, Schema};
use serde_json::{Value, json};

pub type Outcome = Result<Report, Box<dyn std::error::Error>>;

/// A command's result, for people and for programs.
pub struct Report {
    pub lines: Vec<String>,
    pub json: Value,
    /// Why the command fails, although it has a result to print.
    pub failure: Option<String>,
}

impl Report {
    pub fn new(lines: Vec<String>, json: Value) -> Self {
        Self { lines, json, failure: None }
    }
}

/// Names come from users' files, so control characters in them are shown and not obeyed.
pub fn line(mut out: impl Write, text: &str) -> io::Result<()> {
    writeln!(out, "{}", escaped(text))
}

/// The same for JSON, in escapes that a parser undoes.
pub fn document(mut out: impl Write, json: &Value) -> io::Result<()> {
    let mut shown = String::new();
    for character in format!("{json:#}").chars() {
        // Within a string, a line's end is already an escape.
        if character == '\n' || !is_hidden(character) {
            shown.push(character);
            continue;
        }
        let mut units = [0; 2];
        shown
            .extend(character.encode_utf16(&mut units).iter().map(|unit| format!("\\u{unit:04x}")));
    }
    writeln!(out, "{shown}")
}

pub fn notice(text: &str) {
    // With stderr closed there is nowhere to say so.
    let _ = line(io::stderr(), text);
}

/// As in `1,024 steps` and `1 step`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

/// Indented lines of two aligned columns.
pub fn columns<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().map(|(name, rest)| (escaped(name), rest)).collect();
    let width = rows.iter().map(|row| row.0.chars().count()).max().unwrap_or(0);
    rows.iter().map(|(name, rest)| format!("  {name:width$}  {rest}")).collect()
}

pub fn field_lines(schema: &Schema) -> Vec<String> {
    columns(schema.fields().iter().map(|field| (field.name(), field.to_string())))
}

pub fn fields_json(schema: Option<&Schema>) -> Value {
    let entry = |field: &Field| {
        let sides = field.shape().iter().map(|&side| (side != Field::VARIABLE).then_some(side));
        (
            field.name().to_owned(),
            json!({"dtype": field.dtype().name(), "shape": Vec::from_iter(sides)}),
        )
    };
    schema.iter().flat_map(|schema| schema.fields()).map(entry).collect()
}
