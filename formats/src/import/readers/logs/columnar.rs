//! Logs in Parquet.

use std::path::{Path, PathBuf};

use engine::model::cast::Number;
use engine::model::{Array, ErrorKind, Field, Result};

use super::file::{LogFile, OnMarks, ReadRows, Scan};
use super::names::{Cue, Meaning, Named};
use super::order::Mark;
use super::survey::LogSurvey;
use crate::containers::arrow::{LeafBatches, TableFile, field_of, string_at};
use crate::values::guessed_width;

pub(super) const MAGIC: &[u8] = b"PAR1";
const SCAN_BYTES: usize = 4 << 20;
/// Strings may be far longer than they are taken to be.
const MAX_ROWS_WITH_STRINGS: usize = 1024;
const MAX_SCAN_ROWS: usize = 1 << 14;

/// None if it has no rows.
pub(super) fn keys_of(table: &TableFile) -> Vec<String> {
    if table.rows() > Some(0) { table.keys() } else { Vec::new() }
}

fn batches<'f>(
    path: &Path,
    fields: impl Iterator<Item = &'f Field> + Clone,
    rows: usize,
) -> Result<LeafBatches> {
    let has_strings = fields.clone().any(|field| field.width().is_none());
    let keys: Vec<&str> = fields.map(Field::name).collect();
    let most = if has_strings { MAX_ROWS_WITH_STRINGS } else { usize::MAX };
    TableFile::open(path)?.batches(&keys, rows.clamp(1, most))
}

/// A column that the scan reads to its end.
struct CheckedField {
    number: usize,
    field: Field,
    cue: Option<Cue>,
}

/// A gap in a step's own values is an error wherever it is found, so only their first row is read.
pub(super) fn scan(scan: Scan<'_>, on_marks: OnMarks<'_>) -> Result<LogSurvey> {
    let (file, choices) = (scan.file, &scan.options.choices);
    let (table, mut survey) = (TableFile::open(&file.path)?, LogSurvey::default());
    let (keys, rows) = (keys_of(&table), table.rows().unwrap_or(0));
    let mut wanted = Vec::new();
    for key in &keys {
        let (number, named) = (survey.column(key)?, Named::new(key, choices));
        if let (cue, true) = scan.cue(&named) {
            let is_value = named.role(choices).is_some_and(Meaning::is_value);
            wanted.push((key.as_str(), number, cue, is_value));
        }
    }
    (survey.rows, survey.first_place) = (rows, file.place(0));
    if wanted.is_empty() {
        return Ok(survey);
    }
    let keys: Vec<&str> = wanted.iter().map(|column| column.0).collect();
    let (first_row, mut checked) = (table.first_row(&keys)?, Vec::new());
    for (key, number, cue, is_value) in wanted {
        let (values, profile) = (first_row.get(key)?, &mut survey.columns[number].1);
        profile.see_string(string_at(values, 0).unwrap_or_default());
        match field_of(key, values) {
            Ok(field) => {
                profile.declare(&field, file.place(0));
                let is_checked = !is_value && field.check().is_ok();
                checked.extend(is_checked.then_some(CheckedField { number, field, cue }));
            }
            Err(reason) => profile.fail(|| format!("it is {reason}")),
        }
    }
    if !checked.is_empty() {
        check(file, &checked, &mut survey, on_marks)?;
    }
    Ok(survey)
}

fn check(
    file: &LogFile,
    columns: &[CheckedField],
    survey: &mut LogSurvey,
    on_marks: OnMarks<'_>,
) -> Result<()> {
    let fields = columns.iter().map(|column| &column.field);
    let row_bytes: usize = fields.clone().map(guessed_width).sum();
    let rows = MAX_SCAN_ROWS.min(SCAN_BYTES / row_bytes.max(1));
    for leaves in batches(&file.path, fields, rows)? {
        let leaves = leaves?;
        let mut marks: Vec<_> = (leaves.first..).take(leaves.len).map(Mark::at).collect();
        for CheckedField { number, field, cue } in columns {
            match (leaves.array(&field.name, field), cue) {
                (Ok(values), Some(cue)) => mark(&mut marks, *cue, field, &values),
                (Ok(_), None) => {}
                (Err(error), _) if error.kind() != ErrorKind::InvalidInput => return Err(error),
                (Err(error), _) => survey.columns[*number].1.fail(|| {
                    file.blame(error).to_string().replacen(&format!("{:?}, ", field.name), "", 1)
                }),
            }
        }
        on_marks(&marks)?;
    }
    Ok(())
}

fn mark(marks: &mut [Mark], cue: Cue, field: &Field, values: &Array) {
    for (row, mark) in marks.iter_mut().enumerate() {
        let bytes = values.row(row);
        mark.set(cue, field.is_one_number().then(|| Number::read(field.dtype, bytes)), bytes);
    }
}

pub(super) fn reader(path: PathBuf, fields: Vec<Field>) -> ReadRows {
    let mut opened = None;
    Box::new(move |rows| {
        let batches = match &mut opened {
            Some(batches) => batches,
            None => opened.insert(batches(&path, fields.iter(), rows)?),
        };
        let Some(leaves) = batches.next().transpose()? else { return Ok(None) };
        let arrays = fields.iter().map(|field| leaves.array(&field.name, field));
        Ok(Some((leaves.len, arrays.collect::<Result<_>>()?)))
    })
}
