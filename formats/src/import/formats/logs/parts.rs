//! A log that has been scanned, and the blocks of each of its files.

use std::sync::Arc;

use engine::model::Array;
use engine::model::cast::Number;
use engine::model::error::{Result, bail};

use super::columns::Pick;
use super::file::{LogFile, Reader};
use super::regroup::Regrouped;
use crate::import::block::{Block, Span, spans_within};
use crate::import::episodes::numbers;
use crate::import::source::{Dataset, Opened, Outline, Part, PartOutline};

pub(super) struct Log {
    pub files: Vec<LogFile>,
    pub picks: Vec<Pick>,
    /// Episodes that the columns do not show, in a log of one part.
    pub spans: Option<Vec<Span>>,
    /// If the rows must move, the one that goes in each place. All files are then one part.
    pub order: Option<Vec<u32>>,
}

impl Log {
    pub fn opened(self, mut outline: Outline) -> Opened {
        outline.steps = self.files.iter().map(|file| file.rows).sum();
        let part = |file: &LogFile| PartOutline {
            name: file.name.clone(),
            rows: file.rows,
            runs_on: true,
        };
        match self.order {
            Some(_) => outline.add_part("", outline.steps),
            None => outline.parts = self.files.iter().map(part).collect(),
        }
        (outline, Box::new(Arc::new(self)))
    }

    /// The block for the rows of a part from `start` on.
    pub fn block(&self, start: usize, rows: usize, arrays: Vec<Array>) -> Block {
        match &self.spans {
            Some(spans) => Block { rows, arrays, spans: spans_within(spans, start..start + rows) },
            None => Block::of_steps(rows, arrays),
        }
    }
}

impl Dataset for Arc<Log> {
    fn part(&self, number: usize, outline: &Outline, _: usize) -> Result<Box<dyn Part>> {
        Ok(match self.order {
            Some(_) => Box::new(Regrouped::new(self.clone(), outline.step_bytes)?),
            None => Box::new(FileRows::open(self.clone(), number)?),
        })
    }
}

/// A file's rows, in its own order.
pub(super) struct FileRows {
    log: Arc<Log>,
    reader: Reader,
    rows_read: usize,
    rows: usize,
}

impl FileRows {
    pub fn open(log: Arc<Log>, number: usize) -> Result<Self> {
        let sources = log.picks.iter().flat_map(|pick| pick.sources.clone()).collect();
        let (reader, rows) = (log.files[number].reader(sources)?, log.files[number].rows as usize);
        Ok(Self { log, reader, rows_read: 0, rows })
    }

    /// About `rows` more rows, with an array for each pick, and whether they are the last.
    pub fn next(&mut self, rows: usize) -> Result<(usize, Vec<Array>, bool)> {
        let picks = &self.log.picks;
        if self.rows == 0 {
            let none = |pick: &Pick| Array::zeroed_rows(pick.field.dtype, 0, &pick.field.shape);
            return Ok((0, picks.iter().map(none).collect(), true));
        }
        let Some((rows, sources)) =
            (self.reader)(rows)?.filter(|given| self.rows_read + given.0 <= self.rows)
        else {
            let rows = self.rows;
            bail!(InvalidInput, "it does not have {rows} rows, so it is damaged or has changed");
        };
        self.rows_read += rows;
        let mut sources = sources.into_iter();
        let join = |pick: &Pick| join(pick, rows, sources.by_ref().take(pick.sources.len()));
        let mut arrays = picks.iter().map(join).collect::<Result<Vec<_>>>()?;
        for (number, pick) in picks.iter().enumerate() {
            let Some(other) = pick.unless else { continue };
            let is_set: Vec<_> = numbers(&arrays[other]).map(|flag| flag != 0.0).collect();
            for row in (0..rows).filter(|&row| is_set[row]) {
                Number::Int(0).write(pick.field.dtype, arrays[number].rows_mut(row..row + 1));
            }
        }
        Ok((rows, arrays, self.rows_read == self.rows))
    }
}

/// Puts a vector's elements side by side.
fn join(pick: &Pick, rows: usize, sources: impl Iterator<Item = Array>) -> Result<Array> {
    let mut sources = sources.peekable();
    if let Some(whole) = sources.next_if(|source| source.shape()[1..] == pick.field.shape) {
        return Ok(whole);
    }
    let mut vectors = Array::try_zeroed_rows(pick.field.dtype, rows, &pick.field.shape)?;
    let size = pick.field.dtype.size().unwrap_or(1);
    for (element, source) in sources.enumerate() {
        let places = vectors.bytes_mut().chunks_exact_mut(size).skip(element);
        let pairs = places.step_by(pick.sources.len()).zip(source.as_bytes().chunks_exact(size));
        pairs.for_each(|(place, value)| place.copy_from_slice(value));
    }
    Ok(vectors)
}

impl Part for FileRows {
    fn read(&mut self, rows: usize) -> Result<(Block, bool)> {
        let start = self.rows_read;
        let (rows, arrays, is_last) = self.next(rows)?;
        Ok((self.log.block(start, rows, arrays), is_last))
    }
}
