//! CSV, with whichever separator its header has.

use std::collections::HashSet;
use std::path::Path;

use csv::{ByteRecord, Reader, ReaderBuilder};
use engine::model::limits::check_array_name;
use engine::model::{Context, Result, bail, error};

use super::stream::{TextStream, is_line_end};
use super::{Sink, TextChunk, TextRecord};
use crate::errors::unreadable;
use crate::import::readers::logs::cells::{CellNumbers, LogCell};
use crate::import::readers::logs::survey::check_column_count;
use crate::import::readers::names::Named;
use crate::import::source::Choices;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far the header is looked for, and how much of each line is looked at.
const SEARCHED_LINES: u64 = 32;
const SEARCHED_BYTES: usize = 1 << 20;
const SEARCHED_LINE_BYTES: usize = 16 << 10;

#[derive(Clone, Default)]
pub(crate) struct Dialect {
    separator: u8,
    header_line: u64,
    has_title: bool,
    /// Whether a space follows each separator, and is no part of the cell.
    is_spaced: bool,
    /// As it is written, since a log that was appended to may repeat it.
    header: Vec<u8>,
    pub keys: Vec<String>,
    /// The columns up to the last that has a name.
    named_columns: usize,
}

/// How many of a line's cells are names that we know, and how many are not empty.
fn judge(line: &[u8], separator: u8) -> (usize, usize) {
    let line = String::from_utf8_lossy(&line[..line.len().min(SEARCHED_LINE_BYTES)]);
    let cells = line.split(char::from(separator));
    let cells = cells.map(|cell| cell.trim_matches(['"', '#', ' ', '\t', '\r', '\n']));
    let (cells, choices) = (cells.filter(|cell| !cell.is_empty()), Choices::default());
    let known = cells.clone().filter(|cell| Named::new(cell, &choices).meaning.is_some());
    (known.count(), cells.count())
}

/// The header's line and separator, and whether a title is above it. It is the first line with
/// several known names, or else the first with several cells.
fn find_header(mut stream: TextStream) -> Result<(u64, u8, bool)> {
    let (mut line, mut bytes, mut first_text) = (Vec::new(), 0, None);
    let (mut best, mut best_rank) = (None, (false, false));
    while stream.line <= SEARCHED_LINES && bytes < SEARCHED_BYTES {
        let number = stream.line;
        line.clear();
        let has_more = stream.take_until(&mut line, is_line_end)?;
        bytes += line.len();
        let judged = SEPARATORS.into_iter().rev().map(|mark| (judge(&line, mark), mark));
        let ((known, cells), separator) = judged.max_by_key(|judged| judged.0).unwrap_or_default();
        let is_blank = line.iter().all(|byte| byte.is_ascii_whitespace() || b",;|".contains(byte));
        if !is_blank && !line.starts_with(b"sep=") && !line.starts_with(b"\"sep=") {
            let rank = (known > 1, cells > 1 && !line.starts_with(b"#"));
            let first_text = *first_text.get_or_insert(number);
            if best.is_none() || rank > best_rank {
                (best, best_rank) = (Some((number, separator, first_text < number)), rank);
            }
        }
        if !has_more || best_rank == (true, true) {
            break;
        }
    }
    best.ok_or_else(|| error!(InvalidInput, "it has no header in its first {SEARCHED_LINES} lines"))
}

impl Dialect {
    pub fn of(path: &Path) -> Result<Self> {
        let (header_line, separator, has_title) = find_header(TextStream::open(path)?)?;

        let mut dialect = Self { separator, header_line, has_title, ..Self::default() };
        let header = dialect.skip_header(&mut TextStream::open(path)?)?;
        let (mut cells, mut seen) = (ByteRecord::new(), HashSet::new());
        let read = dialect.reader(&header).read_byte_record(&mut cells);
        read.map_err(|cause| unreadable("CSV", &cause))?;
        for (number, cell) in cells.iter().enumerate() {
            let Ok(mut key) = str::from_utf8(cell).map(str::trim) else {
                bail!(InvalidInput, "line {header_line} is not in UTF-8; save the file as UTF-8");
            };
            if number == 0 {
                // NumPy writes its header as a comment.
                key = key.strip_prefix("# ").unwrap_or(key);
            }
            check_array_name(key)?;
            if key.is_empty() {
                dialect.keys.push(format!("Unnamed: {number}"));
                continue;
            }
            if !seen.insert(key) {
                bail!(InvalidInput, "line {header_line}, the header, has {key:?} twice");
            }
            dialect.keys.push(key.into());
            dialect.named_columns = number + 1;
        }
        dialect.is_spaced = cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        dialect.header = header.trim_ascii().into();
        Ok(dialect)
    }

    pub fn note(&self) -> Option<String> {
        let line = self.header_line;
        self.has_title
            .then(|| format!("the header is in line {line}, and what is above is skipped"))
    }

    /// Returns the header.
    pub(super) fn skip_header(&self, stream: &mut TextStream) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while stream.line < self.header_line && stream.take_until(&mut bytes, is_line_end)? {}
        bytes.clear();
        while bytes.trim_ascii().is_empty() && self.take_row(stream, &mut bytes)? {}
        Ok(bytes)
    }

    /// Appends a row, whose quoted cells may have several lines. Returns false at the end.
    fn take_row(&self, stream: &mut TextStream, out: &mut Vec<u8>) -> Result<bool> {
        // As in the csv crate, a quote opens only at the start of a cell or right after another.
        let (mut is_quoted, mut may_open, mut cells) = (false, true, 1);
        let line = stream.line;
        let has_more = stream.take_until(out, |byte| {
            if byte == b'"' && (is_quoted || may_open) {
                (is_quoted, may_open) = (!is_quoted, true);
            } else if !is_quoted {
                may_open = byte == self.separator;
                cells += usize::from(may_open);
                return is_line_end(byte) || check_column_count(cells).is_err();
            }
            false
        })?;
        check_column_count(cells).at(|| format!("line {line}"))?;
        if is_quoted {
            bail!(InvalidInput, "line {line}: a quote is not closed, so the file may be cut off");
        }
        Ok(has_more)
    }

    /// Appends the next row that has values.
    pub(super) fn next_row(
        &self,
        stream: &mut TextStream,
        out: &mut Vec<u8>,
    ) -> Result<Option<TextRecord>> {
        let is_filler =
            |&byte: &u8| byte.is_ascii_whitespace() || [self.separator, b'"'].contains(&byte);
        loop {
            let (line, start) = (stream.line, out.len());
            let has_more = self.take_row(stream, out)?;
            let row = &out[start..];
            if !row.iter().all(is_filler) && row.trim_ascii() != self.header {
                return Ok(Some(TextRecord { line, indent: 0, end: out.len() }));
            }
            out.truncate(start);
            if !has_more {
                return Ok(None);
            }
        }
    }

    fn reader<'a>(&self, bytes: &'a [u8]) -> Reader<&'a [u8]> {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(self.separator).has_headers(false).flexible(true).from_reader(bytes)
    }

    pub(super) fn parse(&self, chunk: &TextChunk, sink: &mut impl Sink) -> Result<()> {
        let columns = self.keys.iter().map(|key| sink.column(key)).collect::<Result<Vec<_>>>()?;
        let (mut reader, mut cells) = (self.reader(&chunk.bytes), ByteRecord::new());
        let mut numbers = CellNumbers::default();
        for &TextRecord { line, .. } in &chunk.records {
            reader.read_byte_record(&mut cells).map_err(|cause| unreadable("CSV", &cause))?;
            self.check_length(&cells).at(|| format!("line {line}"))?;
            for (cell, column) in cells.iter().zip(&columns) {
                let Some(column) = *column else { continue };
                let cell = cell.strip_prefix(b" ").filter(|_| self.is_spaced).unwrap_or(cell);
                let cell = match str::from_utf8(cell) {
                    Ok(text) => numbers.read_csv(text, self.separator != b','),
                    Err(_) => LogCell::Unfit("text that is not in UTF-8; save the file as UTF-8"),
                };
                sink.push(column, cell, line)?;
            }
            sink.end_record(1, line)?;
        }
        Ok(())
    }

    /// Separators at the end of a row make no difference.
    fn check_length(&self, cells: &ByteRecord) -> Result<()> {
        let (found, expected) = (cells.len(), self.keys.len());
        if let Some(key) = self.keys[..self.named_columns].get(found) {
            bail!(InvalidInput, "it ends before the column {key:?}, so the file may be cut off");
        }
        if found > expected && cells.iter().skip(expected).any(|cell| !cell.trim_ascii().is_empty())
        {
            bail!(
                InvalidInput,
                "it has {found} cells, but the header has {expected}; a value with {:?} in it \
                 needs quotes",
                char::from(self.separator)
            );
        }
        Ok(())
    }
}
