//! CSV, with whichever separator its first row has.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use engine::model::limits::check_array_name;
use engine::model::{Context, Result, bail, error};

use super::header::{FirstRow, are_numbered, notation_of};
use super::rows::{RowReader, next_cells};
use super::stream::{TextStream, is_line_end};
use super::{Sink, TextChunk, TextRecord};
use crate::import::readers::logs::cells::CellNumbers;
use crate::import::readers::logs::notation::Notation;
use crate::import::readers::logs::survey::check_column_count;
use crate::import::source::Choices;

#[derive(Clone)]
pub(crate) struct Dialect {
    first: FirstRow,
    /// Whether a space follows each separator, and is no part of the cell.
    is_spaced: bool,
    /// Its cells, if it has one, since a log that was appended to may repeat it.
    header: Option<Vec<String>>,
    /// None if neither a header nor the user names them.
    pub keys: Vec<String>,
    /// The columns up to the last that has a name.
    named_columns: usize,
}

fn open_at(path: &Path, line: u64) -> Result<TextStream> {
    let mut stream = TextStream::open(path)?;
    while stream.line < line && stream.take_until(&mut Vec::new(), is_line_end)? {}
    Ok(stream)
}

/// Files that are put end to end each bring their byte-order mark.
fn bare(name: &[u8]) -> &[u8] {
    name.strip_prefix("\u{feff}".as_bytes()).unwrap_or(name).trim_ascii()
}

impl Dialect {
    pub fn of(path: &Path, choices: &Choices) -> Result<Self> {
        let given = choices.columns.as_ref();
        let first = FirstRow::find(TextStream::open(path)?, given.map(Vec::len))?;
        let cells = next_cells(&mut open_at(path, first.line)?, first.separator)?;
        let is_spaced = cells.iter().skip(1).all(|cell| cell.starts_with(' '));
        let mut dialect =
            Self { first, is_spaced, header: None, keys: Vec::new(), named_columns: 0 };
        let (line, is_header) = (first.line, first.is_header(&cells, choices));
        if let Some(names) = given {
            check_fit(names, &cells, is_header, line)?;
            dialect.name_columns(names, "--columns")?;
        } else if is_header {
            dialect.name_columns(&cells, &format!("line {line}, the header,"))?;
            dialect.header = Some(cells);
        }
        Ok(dialect)
    }

    fn name_columns(&mut self, names: &[String], origin: &str) -> Result<()> {
        check_column_count(names.len())?;
        let mut seen = HashSet::new();
        for (number, name) in names.iter().enumerate() {
            let mut key = name.trim();
            if number == 0 {
                // NumPy writes its header as a comment.
                key = key.strip_prefix("# ").unwrap_or(key);
            }
            check_array_name(key)?;
            if key.is_empty() {
                self.keys.push(format!("Unnamed: {number}"));
                continue;
            }
            if !seen.insert(key) {
                bail!(InvalidInput, "{origin} has {key:?} twice");
            }
            self.keys.push(key.into());
            self.named_columns = number + 1;
        }
        Ok(())
    }

    pub fn notation(&self) -> Notation {
        notation_of(self.first.separator)
    }

    pub fn note(&self) -> Option<String> {
        let (line, row) = (self.first.line, self.header.as_ref().map_or("first row", |_| "header"));
        (self.first.has_title)
            .then(|| format!("the {row} is in line {line}, and what is above is skipped"))
    }

    /// The text from the first row on.
    pub(super) fn open(&self, path: &Path) -> Result<(TextStream, RowReader)> {
        let FirstRow { line, separator, .. } = self.first;
        if self.keys.is_empty() {
            bail!(
                InvalidInput,
                "it has no header, since line {line} has numbers; name its columns in order, as in \
                 --columns obs_0,obs_1,action,reward,terminated,truncated"
            );
        }
        Ok((open_at(path, line)?, RowReader::new(separator)))
    }

    /// Appends the next row that has values, and is not the header.
    pub(super) fn next_row(
        &self,
        (stream, rows): (&mut TextStream, &mut RowReader),
        chunk: &mut TextChunk,
    ) -> Result<Option<TextRecord>> {
        let (start, first_cell) = (chunk.bytes.len(), chunk.cell_ends.len());
        while let Some(record) = rows.next(stream, chunk)? {
            let is_blank = chunk.bytes[start..].iter().all(u8::is_ascii_whitespace);
            if !is_blank && !self.repeats_header(chunk, first_cell..record.end) {
                return Ok(Some(record));
            }
            chunk.bytes.truncate(start);
            chunk.cell_ends.truncate(first_cell);
        }
        Ok(None)
    }

    fn repeats_header(&self, chunk: &TextChunk, cells: Range<usize>) -> bool {
        let cell = |cell| &chunk.bytes[chunk.cell_start(cell)..chunk.cell_start(cell + 1)];
        let is_same = |(own, name): (&[u8], &String)| bare(own) == bare(name.as_bytes());
        let header = self.header.as_ref().filter(|header| header.len() == cells.len());
        header.is_some_and(|header| cells.map(cell).zip(header).all(is_same))
    }

    pub(super) fn parse(
        &self,
        chunk: &TextChunk,
        mut numbers: CellNumbers,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let columns = self.keys.iter().map(|key| sink.column(key)).collect::<Result<Vec<_>>>()?;
        let (cell, mut start) = (chunk.cells()?, 0);
        for &TextRecord { line, end, .. } in &chunk.records {
            let cells = (std::mem::replace(&mut start, end)..end).map(&cell);
            self.check_length(cells.clone()).at(|| format!("line {line}"))?;
            for (cell, column) in cells.zip(&columns) {
                let Some(column) = *column else { continue };
                let cell = cell.strip_prefix(' ').filter(|_| self.is_spaced).unwrap_or(cell);
                sink.push(column, numbers.read_csv(cell), line)?;
            }
            sink.end_record(1, line)?;
        }
        Ok(())
    }

    /// Separators at the end of a row make no difference.
    fn check_length<'a>(&self, cells: impl ExactSizeIterator<Item = &'a str>) -> Result<()> {
        let (found, expected) = (cells.len(), self.keys.len());
        if let Some(key) = self.keys[..self.named_columns].get(found) {
            bail!(InvalidInput, "it ends before the column {key:?}, so the file may be cut off");
        }
        if found > expected && cells.skip(expected).any(|cell| !cell.trim_ascii().is_empty()) {
            let origin = self.header.as_ref().map_or("--columns", |_| "the header");
            bail!(
                InvalidInput,
                "it has {found} cells, but {origin} has {expected}; a value with {:?} in it needs \
                 quotes",
                char::from(self.first.separator)
            );
        }
        Ok(())
    }
}

/// Refuses `--columns` unless the first row is a step, with a cell for each name.
fn check_fit(names: &[String], cells: &[String], is_header: bool, line: u64) -> Result<()> {
    if is_header {
        let header = error!(InvalidInput, "--columns was given, but line {line} is a header");
        return Err(header.advise("leave the option out, and change names with --rename"));
    }
    if are_numbered(cells) {
        bail!(
            InvalidInput,
            "line {line} counts from 0, so it may be a step or pandas' header for columns without \
             names; delete it if it is a header, or else write the names above it"
        );
    }
    let has_more = cells.iter().skip(names.len()).any(|cell| !cell.trim().is_empty());
    if has_more || cells.len() < names.len() {
        let (names, cells) = (names.len(), cells.len());
        bail!(
            InvalidInput,
            "--columns has {names} names, but line {line} has {cells} cells; name each column, \
             and leave some out with --exclude"
        );
    }
    Ok(())
}
