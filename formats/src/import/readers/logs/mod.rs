//! Logs with a step in each row: Parquet, JSON Lines and CSV.
//!
//! Opening a log scans it, which settles each column's type and whether the rows are in the order
//! of their episodes. Its parts then read it again.

mod candidate;
mod cells;
mod columnar;
mod columns;
mod file;
mod gaps;
mod notation;
mod order;
mod pairs;
mod parts;
mod pieces;
mod profile;
mod regroup;
mod survey;
mod text;

pub(super) use columnar::PARQUET_START;
pub(super) use pieces::sequences;

use std::path::{Path, PathBuf};

use engine::model::limits::check_step_count;
use engine::model::{Context, Result, bail};
use rayon::prelude::*;

use super::exported;
use super::names::{self, Named};
use crate::containers::{folder_of, has_ending, head};
use crate::errors::in_order;
use crate::import::source::{Choices, Listing, Opened, Options};
use file::{LogFile, Scan};
use order::Order;
use parts::ScannedLog;
use survey::LogSurvey;

/// The files that are taken from a folder that has no other dataset.
pub(super) const ENDINGS: &[&str] =
    &[".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".jsonl.gz", ".json.gz", ".csv.gz"];

/// Whether its first row has the names of a step.
fn starts_with_step(path: &Path) -> Result<bool> {
    let choices = Choices::default();
    let file = LogFile::open(path, &choices)?;
    let named: Vec<_> = file.first_keys()?.iter().map(|key| Named::new(key, &choices)).collect();
    Ok(names::are_of_steps(&named) || file.manifest()?.is_some())
}

/// Whether a file that is of no other format may be a log.
pub(super) fn recognises(path: &Path) -> bool {
    has_ending(path, ENDINGS) || starts_with_step(path).unwrap_or(false)
}

/// Those of a folder's files that hold steps, or all if none seems to, since options may name their
/// columns. A damaged log is kept, so that it is reported.
pub(super) fn choose(files: Vec<PathBuf>) -> Vec<PathBuf> {
    let may_be_log = |path: &Path| match head(path) {
        Ok(head) => !has_ending(path, &[".json"]) || head.trim_ascii_start().starts_with(b"{"),
        // RLlib leaves empty JSON files, but Parquet always has a footer.
        Err(_) if has_ending(path, &[".parquet"]) => true,
        Err(_) => !path.metadata().is_ok_and(|file| file.len() == 0),
    };
    let verdicts: Vec<_> = files.par_iter().map(|path| starts_with_step(path).ok()).collect();
    if !verdicts.contains(&Some(true)) {
        return files;
    }
    let chosen = |(path, verdict): (PathBuf, Option<bool>)| {
        verdict.unwrap_or_else(|| may_be_log(&path)).then_some(path)
    };
    files.into_iter().zip(verdicts).filter_map(chosen).collect()
}

pub(super) fn open(paths: &[PathBuf], listing: &mut Listing) -> Opened {
    let options = &listing.options.clone();
    let mut files = open_files(paths, &options.choices)?;
    let Some(first) = files.first() else { bail!(InvalidInput, "it has no file") };
    listing.format = first.format();
    listing.step_limit = options.step_limit();
    if let ([_], Some((manifest, rows))) = (paths, first.manifest()?)
        && let Some(manifest) = exported::unless_edited(Some(manifest), rows, listing)
    {
        let picks = columns::of_export(&manifest, listing)?;
        files[0].rows = rows;
        let log =
            ScannedLog { files, picks, spans: Some(exported::spans(&manifest)?), order: None };
        return log.opened(listing);
    }
    listing.notes.extend(first.note());
    if listing.format == "csv" {
        options.columns();
    }

    let (mut survey, mut order) = scan(&mut files, options)?;
    let allows_decimal_comma = files.iter().any(|file| file.notation.allows_decimal_comma);
    if let Some((mark, note)) = notation::thousands(&survey, allows_decimal_comma) {
        listing.notes.push(note);
        files.iter_mut().for_each(|file| file.notation.thousands = Some(mark));
        (survey, order) = scan(&mut files, options)?;
    }
    if survey.rows == 0 {
        bail!(InvalidInput, "it has no rows");
    }
    let picks = columns::choose(&survey, listing)?;
    let (order, spans) = order.settle(&files, listing)?.unzip();
    ScannedLog { files, picks, spans, order }.opened(listing)
}

fn scan(files: &mut [LogFile], options: &Options) -> Result<(LogSurvey, Order)> {
    let (mut survey, mut order) = (LogSurvey::default(), Order::default());
    for file in files {
        let scan = Scan { file, options, reads_values: true };
        let found = scan.run(&mut |marks| order.check(marks, file))?;
        file.rows = found.rows;
        survey.append(found)?;
        check_step_count(survey.rows)?;
    }
    Ok((survey, order))
}

fn open_files(paths: &[PathBuf], choices: &Choices) -> Result<Vec<LogFile>> {
    let open = |path: &PathBuf| {
        if paths.len() == 1 {
            return LogFile::open(path, choices);
        }
        let name = path.strip_prefix(folder_of(&paths[0])).unwrap_or(path).display().to_string();
        let mut file = LogFile::open(path, choices).at(|| &name)?;
        file.name = name;
        Ok(file)
    };
    let files = in_order(paths.par_iter().map(open))?;
    if let Some([a, b]) = files.array_windows().find(|[a, b]| a.format() != b.format()) {
        let ((a, first), (b, second)) = ((&a.name, a.format()), (&b.name, b.format()));
        bail!(InvalidInput, "{a} is {first} and {b} is {second}, so they cannot be joined");
    }
    Ok(files)
}
