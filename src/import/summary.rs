use std::path::PathBuf;
use std::time::Duration;

use crate::data::Schema;

/// How far an import has come.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ImportProgress {
    /// Hashing the sources, to recognise those that are already in the table.
    Checking {
        /// Bytes hashed.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// Decoding and storing.
    Importing {
        /// Steps read, in this run or an earlier one.
        done: u64,
        /// Steps in all.
        total: u64,
    },
}

/// What an import did, or what it would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImportSummary {
    /// The table's fields.
    pub schema: Schema,
    /// Each file, in the order of its steps.
    pub sources: Vec<SourceSummary>,
    /// Steps that an interrupted run had already staged.
    pub resumed_steps: u64,
    /// Steps, old or new, that the table's capacity pushed out.
    pub evicted_steps: u64,
    /// The time that this run took.
    pub elapsed: Duration,
}

impl ImportSummary {
    /// The sources that were not skipped.
    pub fn imported(&self) -> impl Iterator<Item = &SourceSummary> {
        self.sources.iter().filter(|source| !source.is_skipped)
    }

    /// The steps imported.
    pub fn steps(&self) -> u64 {
        self.imported().map(|source| source.steps).sum()
    }

    /// The episodes imported; 0 in a preview.
    pub fn episodes(&self) -> u64 {
        self.imported().map(|source| source.episodes).sum()
    }
}

/// One file of an [`ImportSummary`]. A preview reads no rows, so it finds no episodes or splits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceSummary {
    /// The file.
    pub path: PathBuf,
    /// The name of its format.
    pub format: &'static str,
    /// Its size.
    pub file_bytes: u64,
    /// Whether a file with the same content is already in the table, or earlier in this import.
    pub is_skipped: bool,
    /// Its steps.
    pub steps: u64,
    /// Its episodes.
    pub episodes: u64,
    /// How often an episode was cut because a next observation differed from the following row.
    pub splits: u64,
    /// Whether its last row has neither flag, so that its last episode was cut.
    pub ends_unflagged: bool,
    /// Each field whose type was changed, and how.
    pub casts: Vec<String>,
    /// Each entry that was not imported, and why.
    pub left_out: Vec<String>,
}
