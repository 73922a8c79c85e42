//! The rows of CSV, as `csv_core` divides them into cells.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use engine::model::{Context, Result, bail, error};

use super::stream::{TextStream, check_record_bytes};
use super::{TextChunk, TextRecord};
use crate::import::readers::logs::survey::check_column_count;

/// What the parser gives at a time.
const PIECE_BYTES: usize = 16 << 10;
const PIECE_CELLS: usize = 1 << 10;

pub(super) struct RowReader {
    parser: Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl RowReader {
    pub fn new(separator: u8) -> Self {
        let parser = ReaderBuilder::new().delimiter(separator).build();
        Self { parser, bytes: vec![0; PIECE_BYTES], ends: vec![0; PIECE_CELLS] }
    }

    /// Appends the cells of the next row, without their quotes.
    pub fn next(
        &mut self,
        stream: &mut TextStream,
        chunk: &mut TextChunk,
    ) -> Result<Option<TextRecord>> {
        if !stream.skip_line_ends()? {
            return Ok(None);
        }
        let (line, first_cell, mut len) = (stream.line, chunk.cell_ends.len(), 0);
        let start = chunk.bytes.len();
        loop {
            // At the end of its input the parser would close a quote, which a line end does not.
            let next = stream.peek()?;
            let (input, is_over) = if next.is_empty() { (&b"\n"[..], true) } else { (next, false) };
            let (state, read, written, cells) =
                self.parser.read_record(input, &mut self.bytes, &mut self.ends);
            len += read;
            check_record_bytes(len, line)?;
            check_column_count(chunk.cell_ends.len() - first_cell + cells)
                .at(|| format!("line {line}"))?;
            chunk.bytes.extend_from_slice(&self.bytes[..written]);
            chunk.cell_ends.extend(self.ends[..cells].iter().map(|end| (start + end) as u32));
            stream.advance(if is_over { 0 } else { read });
            if state == ReadRecordResult::Record {
                return Ok(Some(TextRecord { line, indent: 0, end: chunk.cell_ends.len() }));
            }
            if is_over {
                bail!(
                    InvalidInput,
                    "line {line}: a quote is not closed, so the file may be cut off"
                );
            }
        }
    }
}

impl TextChunk {
    /// Where a cell of CSV starts in `bytes`.
    pub(super) fn cell_start(&self, cell: usize) -> usize {
        cell.checked_sub(1).map_or(0, |before| self.cell_ends[before] as usize)
    }

    /// Its cells of CSV, by their numbers.
    pub(super) fn cells<'a>(&'a self) -> Result<impl Fn(usize) -> &'a str> {
        let text = str::from_utf8(&self.bytes).map_err(|cause| error!(InvalidInput, "{cause}"))?;
        Ok(move |cell| &text[self.cell_start(cell)..self.cell_ends[cell] as usize])
    }
}

/// The cells of a stream's next row.
pub(super) fn next_cells(stream: &mut TextStream, separator: u8) -> Result<Vec<String>> {
    let mut chunk = TextChunk::default();
    RowReader::new(separator).next(stream, &mut chunk)?;
    Ok((0..chunk.cell_ends.len()).map(chunk.cells()?).map(Into::into).collect())
}

/// The cells of one line, even if a quote is left open.
pub(super) fn cells_of(line: &[u8], separator: u8) -> Vec<String> {
    let (mut bytes, mut ends) = (vec![0; line.len() + 1], vec![0; line.len() + 1]);
    let mut parser = ReaderBuilder::new().delimiter(separator).build();
    let (state, _, written, cells) = parser.read_record(line, &mut bytes, &mut ends);
    ends.truncate(cells);
    ends.extend((state != ReadRecordResult::Record).then_some(written));
    let starts = [0].into_iter().chain(ends.iter().copied());
    let cell = |(start, &end): (usize, &usize)| str::from_utf8(&bytes[start..end]).ok();
    starts.zip(&ends).filter_map(cell).map(Into::into).collect()
}
