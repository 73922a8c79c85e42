//! Logs in Parquet.

use std::path::{Path, PathBuf};

use arrow_array::{Array as _, ArrayRef};
use arrow_schema::DataType;
use engine::model::cast::Number;
use engine::model::{Array, DType, ErrorKind, Field, Result, shape};

use super::file::{LogFile, LogSource, OnMarks, ReadRows, Scan};
use super::gaps;
use super::order::Mark;
use super::profile::Profile;
use super::survey::LogSurvey;
use crate::containers::arrow::{
    LeafBatches, Leaves, TableFile, ValueCount, field_of, first_missing, list_lengths, string_at,
};
use crate::import::readers::names::{Cue, Meaning, Named};
use crate::values::guessed_width;

pub(crate) const PARQUET_START: &[u8] = b"PAR1";
const SCAN_BYTES: usize = 4 << 20;
/// Strings may be far longer than they are taken to be.
const MAX_ROWS_WITH_STRINGS: usize = 1024;
const MAX_SCAN_ROWS: usize = 1 << 14;
/// What the lists of a batch take, if they are as long as the file's are on average.
const MAX_LIST_BYTES: u64 = 32 << 20;
/// How many lists are measured if the footer shows no sign that their lengths differ.
const SAMPLED_ROWS: usize = 4096;
const MISSED_ADVICE: &str =
    "if the lengths are meant to vary, write the file with a row group that ends at this row";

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
    let (table, keys) = (TableFile::open(path)?, Vec::from_iter(fields.clone().map(Field::name)));
    let most = if has_strings { MAX_ROWS_WITH_STRINGS } else { usize::MAX };
    let bytes = |field: &Field| {
        let size = field.dtype.size().unwrap_or(1) as u64;
        table
            .value_counts(&field.name)
            .into_iter()
            .map(move |count| count.values.saturating_mul(size))
    };
    let lists = fields.filter(|field| !field.shape.is_empty());
    let row_bytes =
        lists.flat_map(bytes).fold(0, u64::saturating_add) / table.rows().unwrap_or(0).max(1);
    let most = most.min((MAX_LIST_BYTES / row_bytes.max(1)) as usize);
    table.batches(&keys, rows.min(most).max(1))
}

/// A column that the scan reads to its end.
struct CheckedField {
    number: usize,
    field: Field,
    cue: Option<Cue>,
}

/// A gap in a step's own values is an error wherever it is found, so they are read only as far
/// as it takes to know their shape.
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
        let element = match values.data_type() {
            DataType::List(element) | DataType::LargeList(element) => Some(element.data_type()),
            _ => None,
        };
        let is_missing = first_missing(values).is_some();
        if is_missing {
            profile.see_missing(|| file.place(0));
        }
        let field = match field_of(key, values) {
            Ok(field) => {
                profile.declare(field.dtype);
                if !is_missing || field.shape.is_empty() {
                    profile.see_shape(&field.shape, || file.place(0));
                }
                field
            }
            Err(_) if values.data_type().is_null() => continue,
            // Lists that are all empty have no type, and take that of the log's other files.
            Err(_) if element == Some(&DataType::Null) => {
                profile.see_shape(&[0], || file.place(0));
                Field::new(key, DType::F64, &[0])
            }
            Err(reason) => {
                profile.fail(|| format!("it is {reason}"));
                continue;
            }
        };
        if field.check().is_err() {
            continue;
        }
        if !is_value {
            checked.push(CheckedField { number, field, cue });
        } else if element.is_some() {
            measure(file, &field, profile)?;
        }
    }
    if !checked.is_empty() {
        check(file, &checked, &mut survey, on_marks)?;
    }
    Ok(survey)
}

/// Reads lists until two differ in length. `first` has the shape of the first.
fn measure(file: &LogFile, first: &Field, profile: &mut Profile) -> Result<()> {
    let each = shape::cells(&first.shape) as u64;
    let is_even = |&ValueCount { rows, values, gaps }: &ValueCount| {
        // An empty list counts as much as one with a single element.
        let expected_gaps = if each == 0 { rows } else { 0 };
        values == rows.saturating_mul(each.max(1))
            && gaps.map_or(each > 1, |gaps| gaps == expected_gaps)
    };
    let counts = TableFile::open(&file.path)?.value_counts(&first.name);
    let seems_even = !counts.is_empty() && counts.iter().all(is_even);
    let rows = SAMPLED_ROWS.min(SCAN_BYTES / guessed_width(first).max(1));
    for leaves in batches(&file.path, [first].into_iter(), rows)? {
        see_lengths(file, &leaves?, &first.name, profile)?;
        if seems_even || profile.is_ragged() {
            break;
        }
    }
    Ok(())
}

fn see_lengths(file: &LogFile, leaves: &Leaves, key: &str, profile: &mut Profile) -> Result<()> {
    let (lists, mut last) = (leaves.get(key)?, None);
    for (row, len) in list_lengths(lists).into_iter().flatten().enumerate() {
        if profile.is_ragged() {
            break;
        }
        if lists.is_valid(row)
            && last.replace(len) != Some(len)
            && let Ok(field) = field_of(key, &lists.slice(row, 1))
        {
            profile.see_shape(&field.shape, || file.place(leaves.first + row as u64));
        }
    }
    Ok(())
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
            let profile = &mut survey.columns[*number].1;
            see_lengths(file, &leaves, &field.name, profile)?;
            let field = &Field::new(&*field.name, field.dtype, &profile.common_shape());
            let column = leaves.get(&field.name)?;
            match gaps::filled(&leaves, field) {
                Ok(values) => {
                    see_values(column, &values, profile, |row| file.place(leaves.first + row));
                    cue.iter().for_each(|&cue| mark(&mut marks, cue, field, (column, &values)));
                }
                Err(error) if error.kind() != ErrorKind::InvalidInput => return Err(error),
                Err(error) => profile.fail(|| {
                    file.blame(error).to_string().replacen(&format!("{:?}, ", field.name), "", 1)
                }),
            }
        }
        on_marks(&marks)?;
    }
    Ok(())
}

/// What decides its type, should any value be missing.
fn see_values(
    column: &ArrayRef,
    values: &Array,
    profile: &mut Profile,
    place: impl Fn(u64) -> String,
) {
    if let Some(row) = first_missing(column) {
        profile.see_missing(|| place(row as u64));
    }
    if let Some(row) = gaps::first_hole(column) {
        profile.see_hole(|| place(row as u64));
    }
    if let dtype @ (DType::I64 | DType::U64) = values.dtype() {
        let all = values.items().iter().map(Vec::as_slice).chain([values.as_bytes()]);
        for bytes in all.flat_map(|bytes| bytes.as_chunks::<8>().0) {
            if let Number::Int(value) = Number::read(dtype, bytes) {
                profile.see_integer(value);
            }
        }
    }
}

fn mark(marks: &mut [Mark], cue: Cue, field: &Field, (column, values): (&ArrayRef, &Array)) {
    for row in gaps::present(column).into_iter().flatten() {
        let (mark, bytes) = (&mut marks[row], values.row(row));
        mark.set(cue, field.is_one_number().then(|| Number::read(field.dtype, bytes)), bytes);
    }
}

/// Whether its lists differ in length after all, in a way that adds up to the same in the footer.
fn was_missed(leaves: &Leaves, field: &Field) -> bool {
    let lengths = leaves.get(&field.name).ok().and_then(list_lengths).unwrap_or_default();
    let has_gaps = leaves.get(&field.name).is_ok_and(|lists| lists.null_count() > 0);
    !field.is_ragged() && !has_gaps && lengths.iter().any(|len| field.shape.first() != Some(len))
}

pub(super) fn reader(path: PathBuf, sources: Vec<LogSource>) -> ReadRows {
    let mut opened = None;
    Box::new(move |rows| {
        let batches = match &mut opened {
            Some(batches) => batches,
            None => opened.insert(batches(&path, sources.iter().map(|s| &s.field), rows)?),
        };
        let Some(leaves) = batches.next().transpose()? else { return Ok(None) };
        let read = |LogSource { field, may_have_gaps }: &LogSource| match leaves.get(&field.name) {
            Ok(_) if *may_have_gaps => gaps::filled(&leaves, field),
            // Another of the log's files has the column.
            Err(_) if *may_have_gaps => gaps::blank(field, leaves.len),
            _ => leaves.array(&field.name, field).map_err(|error| {
                if was_missed(&leaves, field) { error.advise(MISSED_ADVICE) } else { error }
            }),
        };
        let arrays = sources.iter().map(read);
        Ok(Some((leaves.len, arrays.collect::<Result<_>>()?)))
    })
}
