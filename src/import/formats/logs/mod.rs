//! Logs with a step in each row.

use std::path::{Path, PathBuf};

use crate::error::{Result, bail};
use crate::import::options::Options;
use crate::import::source::Opened;

/// The files that are taken from a folder that has no other dataset.
pub(super) const ENDINGS: &[&str] = &[".parquet", ".jsonl", ".json", ".csv"];

/// Whether a file that starts with `head`, and is of no other format, may be a log.
pub(super) fn recognises(_path: &Path, _head: &[u8]) -> bool {
    false
}

/// Those of a folder's files that hold steps.
pub(super) fn choose(files: Vec<PathBuf>) -> Vec<PathBuf> {
    files
}

/// The files of each source: several where episodes run on from one to the next.
pub(super) fn sequences(files: Vec<PathBuf>, _: &Options<'_>) -> Result<Vec<Vec<PathBuf>>> {
    Ok(files.into_iter().map(|file| vec![file]).collect())
}

pub(super) fn open(
    _: &[PathBuf],
    _forced: Option<&'static str>,
    _: &Options<'_>,
) -> Result<Opened> {
    bail!(InvalidInput, "logs cannot be read")
}
