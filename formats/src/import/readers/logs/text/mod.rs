//! Logs in text. One thread cuts a file into chunks of whole records, and all threads parse those.

mod decode;
mod delimited;
mod objects;
mod scan;
mod stream;

pub(super) use decode::reader;
pub(super) use scan::{first_keys, scan};

use std::path::Path;

use engine::model::{Result, bail};

use super::cells::LogCell;
use crate::containers::has_ending;
use delimited::Dialect;
use objects::{JsonLayout, Splitter};
use stream::TextStream;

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
    /// In its chunk, where the next starts.
    end: usize,
}

#[derive(Default)]
struct TextChunk {
    bytes: Vec<u8>,
    records: Vec<TextRecord>,
}

#[derive(Clone)]
pub(crate) enum Syntax {
    Csv(Dialect),
    Json(JsonLayout),
}

impl Syntax {
    pub fn of(path: &Path, forced: Option<&str>) -> Result<Self> {
        let start = TextStream::open(path)?.start()?;
        if start.contains(&0) {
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
            false => Self::Csv(Dialect::of(path)?),
        })
    }

    fn parse(&self, chunk: &TextChunk, sink: &mut impl Sink) -> Result<()> {
        match self {
            Self::Csv(dialect) => dialect.parse(chunk, sink),
            Self::Json(layout) => layout.parse(chunk, sink),
        }
    }
}

/// A file's records, from front to back.
struct TextChunks {
    stream: TextStream,
    objects: Splitter,
}

impl TextChunks {
    fn open(path: &Path, syntax: &Syntax) -> Result<Self> {
        let mut stream = TextStream::open(path)?;
        if let Syntax::Csv(dialect) = syntax {
            dialect.skip_header(&mut stream)?;
        }
        Ok(Self { stream, objects: Splitter::default() })
    }

    /// The next round of chunks, with `records` at most. Empty at the end.
    fn next(&mut self, syntax: &Syntax, mut records: usize) -> Result<Vec<TextChunk>> {
        let chunk_bytes = match syntax {
            Syntax::Csv(dialect) => CHUNK_BYTES.max(dialect.keys.len() * CHUNK_BYTES_PER_COLUMN),
            Syntax::Json(_) => CHUNK_BYTES,
        };
        let (mut chunks, mut chunk, mut bytes) = (Vec::new(), TextChunk::default(), 0);
        while records > 0 && bytes < ROUND_BYTES.max(2 * chunk_bytes) {
            let record = match syntax {
                Syntax::Csv(dialect) => dialect.next_row(&mut self.stream, &mut chunk.bytes)?,
                Syntax::Json(_) => self.objects.next(&mut self.stream, &mut chunk.bytes)?,
            };
            let Some(record) = record else { break };
            chunk.records.push(record);
            records -= 1;
            if chunk.bytes.len() >= chunk_bytes {
                bytes += chunk.bytes.len();
                chunks.push(std::mem::take(&mut chunk));
            }
        }
        chunks.extend((!chunk.records.is_empty()).then_some(chunk));
        Ok(chunks)
    }
}
