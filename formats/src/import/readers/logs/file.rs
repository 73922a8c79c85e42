//! One file of a log, in whichever format.

use std::path::{Path, PathBuf};

use engine::model::schema::NEXT_PREFIX;
use engine::model::{Array, DType, Error, Field, Result};

use super::notation::Notation;
use super::order::Mark;
use super::survey::LogSurvey;
use super::text::Syntax;
use super::{columnar, text};
use crate::containers::arrow::TableFile;
use crate::containers::{has_ending, head};
use crate::errors::in_part;
use crate::import::readers::names::{Cue, Named};
use crate::import::source::{Choices, Options};
use crate::manifest::Manifest;

/// A scan of one file.
#[derive(Clone, Copy)]
pub(super) struct Scan<'a> {
    pub file: &'a LogFile,
    pub options: &'a Options,
    /// Whether it looks at more than the columns that put the rows in order.
    pub reads_values: bool,
}

impl Scan<'_> {
    /// What a column says about the order, and whether it is looked at.
    pub fn cue(&self, named: &Named) -> (Option<Cue>, bool) {
        let cue = named.cue(&self.options.choices);
        (cue, cue.is_some() || (self.reads_values && named.may_be_wanted(self.options)))
    }

    pub fn run(self, on_marks: OnMarks<'_>) -> Result<LogSurvey> {
        match &self.file.syntax {
            Some(syntax) => text::scan(self, syntax, on_marks),
            None => columnar::scan(self, on_marks),
        }
        .map_err(|error| self.file.blame(error))
    }
}

/// Whether the options keep a column, or the one whose next values it has, as it is written.
pub(super) fn is_cast_to_text(named: &Named, options: &Options) -> bool {
    let own = [&named.key, &named.name].map(String::as_str);
    let current = own.map(|name| name.strip_prefix(NEXT_PREFIX).unwrap_or(name));
    let is_named = |given| {
        [own, current].iter().any(|[key, name]| options.matches(given, key, name).is_some())
    };
    options.choices.casts.iter().any(|(given, dtype)| *dtype == DType::Text && is_named(given))
}

/// A column that is to be read.
#[derive(Clone)]
pub(super) struct LogSource {
    /// With the column's key as its name.
    pub field: Field,
    /// Whether a missing value is NaN or empty, and no error.
    pub may_have_gaps: bool,
}

/// Takes the marks of consecutive rows.
pub(super) type OnMarks<'a> = &'a mut dyn FnMut(&[Mark]) -> Result<()>;

/// Decodes about so many more rows, and gives their number and an array for each source that it was
/// opened with; or nothing at the end.
pub(super) type ReadRows = Box<dyn FnMut(usize) -> Result<Option<(usize, Vec<Array>)>> + Send>;

pub(super) struct LogFile {
    pub path: PathBuf,
    /// For messages; empty if it is the only file.
    pub name: String,
    /// Known after a scan.
    pub rows: u64,
    /// Parquet has none.
    syntax: Option<Syntax>,
    pub notation: Notation,
}

impl LogFile {
    pub fn open(path: &Path, choices: &Choices) -> Result<Self> {
        let forced = choices.format.as_deref().map(str::to_ascii_lowercase);
        let forced = forced.as_deref();
        let has_magic = head(path)?.starts_with(columnar::PARQUET_START);
        let is_parquet = match forced {
            Some(format) => format == "parquet",
            None => has_magic || has_ending(path, &[".parquet"]),
        };
        let syntax = (!is_parquet).then(|| Syntax::of(path, forced, choices)).transpose()?;
        let notation = syntax.as_ref().map(Syntax::notation).unwrap_or_default();
        Ok(Self { path: path.into(), name: String::new(), rows: 0, syntax, notation })
    }

    pub fn format(&self) -> &'static str {
        match self.syntax {
            Some(Syntax::Csv(_)) => "csv",
            Some(Syntax::Json(_)) => "jsonl",
            None => "parquet",
        }
    }

    pub fn note(&self) -> Option<String> {
        match self.syntax.as_ref()? {
            Syntax::Csv(dialect) => dialect.note(),
            Syntax::Json(layout) => layout.note(),
        }
    }

    /// How a message names a line of text, or a row of Parquet.
    pub fn place(&self, number: u64) -> String {
        let unit = if self.syntax.is_some() { "line" } else { "row" };
        match &*self.name {
            "" => format!("{unit} {number}"),
            name => format!("{unit} {number} of {name}"),
        }
    }

    pub fn blame(&self, error: Error) -> Error {
        in_part(&self.name, error)
    }

    /// The manifest and the rows of one of our own exports.
    pub fn manifest(&self) -> Result<Option<(Manifest, u64)>> {
        let None = self.syntax else { return Ok(None) };
        let table = TableFile::open(&self.path)?;
        Ok(Manifest::of_table(&table)?.map(|manifest| (manifest, table.rows().unwrap_or(0))))
    }

    /// The columns of its first row, if it has one.
    pub fn first_keys(&self) -> Result<Vec<String>> {
        match &self.syntax {
            Some(syntax) => text::first_keys(self, syntax),
            None => Ok(columnar::keys_of(&TableFile::open(&self.path)?)),
        }
    }

    pub fn reader(&self, sources: Vec<LogSource>) -> Result<ReadRows> {
        match &self.syntax {
            Some(syntax) => text::reader(self, syntax.clone(), sources),
            None => Ok(columnar::reader(self.path.clone(), sources)),
        }
    }
}
