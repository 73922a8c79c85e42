//! Logs in text. One thread cuts a file into chunks of whole records, and all threads parse those.

mod decode;
mod delimited;
mod header;
mod objects;
mod rows;
mod scan;
mod stream;

pub(super) use decode::reader;
pub(super) use scan::{first_keys, scan};

use std::path::Path;

use engine::model::{Result, bail};

use super::cells::{CellNumbers, LogCell};
use super::notation::Notation;
use crate::containers::has_ending;
use crate::import::source::Choices;
use delimited::Dialect;
use objects::{JsonLayout, Splitter};
use rows::RowReader;
use stream::{TextStream, is_line_end};

/// What one thread parses at a time, and what all of them do.
const CHUNK_BYTES: usize = 256 << 10;
const ROUND_BYTES: usize = 4 << 20;
/// Each chunk has a cost for each column, so a wide file needs larger ones.
const CHUNK_BYTES_PER_COLUMN: usize = 128;

/// Takes the values of a chunk.
trait Sink {
    /// The number that a column's values go under, if they are to be parsed.
    fn column(&mut self, key: &str) -> Result<Option<usize>>;

    fn push(&mut self, column: usize, cell: LogCell<'_>, line: u64) -> Result<()>;

    /// Ends a record, in which each column should have had a value for each of `steps`.
    fn end_record(&mut self, steps: usize, line: u64) -> Result<()>;
}

/// A row of CSV or a JSON object.
#[derive(Clone, Copy)]
struct TextRecord {
    line: u64,
    /// The bytes before it in its first line.
    indent: usize,
    /// Where the next starts, among its chunk's cells of CSV or bytes of JSON.
    end: usize,
}

#[derive(Default)]
struct TextChunk {
    bytes: Vec<u8>,
    /// Where each cell of CSV ends in `bytes`.
    cell_ends: Vec<u32>,
    records: Vec<TextRecord>,
}

impl TextChunk {
    /// About as much as it had in the file.
    fn text_bytes(&self) -> usize {
        self.bytes.len() + self.cell_ends.len()
    }

    fn held_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.cell_ends[..])
    }
}

#[derive(Clone)]
pub(crate) enum Syntax {
    Csv(Dialect),
    Json(JsonLayout),
}

impl Syntax {
    pub fn of(path: &Path, forced: Option<&str>, choices: &Choices) -> Result<Self> {
        let start = TextStream::open(path)?.start();
        if start.iter().take_while(|&&byte| !is_line_end(byte)).any(|&byte| byte == 0) {
            bail!(
                InvalidInput,
                "it has a zero byte, so it is neither UTF-8 text nor UTF-16 with a byte-order mark"
            );
        }
        let start = start.trim_ascii_start();
        let has_object =
            start.strip_prefix(b"[").unwrap_or(start).trim_ascii_start().starts_with(b"{");
        let is_json = match forced {
            Some(format) => format == "jsonl",
            None => has_object || has_ending(path, &[".json", ".jsonl", ".ndjson"]),
        };
        Ok(match is_json {
            true => Self::Json(JsonLayout::of(TextStream::open(path)?)?),
            false => Self::Csv(Dialect::of(path, choices)?),
        })
    }

    /// Before a scan has shown more.
    pub fn notation(&self) -> Notation {
        match self {
            Self::Csv(dialect) => dialect.notation(),
            Self::Json(_) => Notation::default(),
        }
    }

    fn parse(&self, chunk: &TextChunk, notation: Notation, sink: &mut impl Sink) -> Result<()> {
        match self {
            Self::Csv(dialect) => dialect.parse(chunk, CellNumbers::new(notation), sink),
            Self::Json(layout) => layout.parse(chunk, CellNumbers::new(notation), sink),
        }
    }
}

enum Cutter {
    Rows(Box<(Dialect, RowReader)>),
    Objects(Splitter),
}

/// A file's records, from front to back.
struct TextChunks {
    stream: TextStream,
    cutter: Cutter,
    least_text_bytes: usize,
}

impl TextChunks {
    fn open(path: &Path, syntax: &Syntax) -> Result<Self> {
        let Syntax::Csv(dialect) = syntax else {
            let (stream, cutter) = (TextStream::open(path)?, Cutter::Objects(Splitter::default()));
            return Ok(Self { stream, cutter, least_text_bytes: 0 });
        };
        let (stream, rows) = dialect.open(path)?;
        let cutter = Cutter::Rows((dialect.clone(), rows).into());
        Ok(Self { stream, cutter, least_text_bytes: dialect.keys.len() * CHUNK_BYTES_PER_COLUMN })
    }

    /// The next round of chunks, with `records` at most. Empty at the end.
    fn next(&mut self, mut records: usize) -> Result<Vec<TextChunk>> {
        let (mut chunks, mut chunk, mut bytes) = (Vec::new(), TextChunk::default(), 0);
        while records > 0 && bytes < ROUND_BYTES.max(2 * self.least_text_bytes) {
            let record = match &mut self.cutter {
                Cutter::Rows(rows) => {
                    rows.0.next_row((&mut self.stream, &mut rows.1), &mut chunk)?
                }
                Cutter::Objects(objects) => objects.next(&mut self.stream, &mut chunk.bytes)?,
            };
            let Some(record) = record else { break };
            chunk.records.push(record);
            records -= 1;
            if chunk.held_bytes() >= CHUNK_BYTES && chunk.text_bytes() >= self.least_text_bytes {
                bytes += chunk.held_bytes();
                chunks.push(std::mem::take(&mut chunk));
            }
        }
        chunks.extend((!chunk.records.is_empty()).then_some(chunk));
        Ok(chunks)
    }
}
