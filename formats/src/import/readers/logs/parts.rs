//! A log that has been scanned, and the blocks of each of its files.

use std::sync::Arc;

use engine::model::cast::Number;
use engine::model::{Array, Result, bail};

use super::columns::LogPick;
use super::file::{LogFile, ReadRows};
use super::regroup::Regrouped;
use crate::import::source::{
    Dataset, ListedPart, Listing, Opened, OpenedPart, Part, SourceBlock, Span, spans_within,
};
use crate::values::{numbers, zeroed};

pub(super) struct ScannedLog {
    pub files: Vec<LogFile>,
    pub picks: Vec<LogPick>,
    /// Episodes that the columns do not show, in a log of one part.
    pub spans: Option<Vec<Span>>,
    /// If the rows must move, the one that goes in each place. All files are then one part.
    pub order: Option<Vec<u32>>,
}

impl ScannedLog {
    pub fn opened(self, listing: &mut Listing) -> Opened {
        listing.steps = self.files.iter().map(|file| file.rows).sum();
        let part = |f: &LogFile| ListedPart { name: f.name.clone(), rows: f.rows, runs_on: true };
        match self.order {
            Some(_) => listing.add_part("", listing.steps),
            None => listing.parts = self.files.iter().map(part).collect(),
        }
        Ok(Arc::new(self))
    }

    /// The block for the rows of a part from `start` on.
    pub fn block(&self, start: usize, rows: usize, arrays: Vec<Array>) -> SourceBlock {
        let within = |spans: &Vec<Span>| spans_within(spans, start..start + rows);
        let spans = self.spans.as_ref().map_or_else(|| vec![Span::open(0..rows)], within);
        SourceBlock { rows, arrays, spans }
    }
}

impl Dataset for ScannedLog {
    fn part(self: Arc<Self>, number: usize, listing: &Listing, _: usize) -> OpenedPart {
        Ok(match self.order {
            Some(_) => Box::new(Regrouped::new(self, listing.step_bytes)?),
            None => Box::new(FileRows::open(self, number)?),
        })
    }
}

/// A file's rows, in its own order.
pub(super) struct FileRows {
    log: Arc<ScannedLog>,
    reader: ReadRows,
    rows_read: usize,
    rows: usize,
}

impl FileRows {
    pub fn open(log: Arc<ScannedLog>, number: usize) -> Result<Self> {
        let sources = log.picks.iter().flat_map(|pick| pick.sources.clone()).collect();
        let (reader, rows) = (log.files[number].reader(sources)?, log.files[number].rows as usize);
        Ok(Self { log, reader, rows_read: 0, rows })
    }
}

impl Part for FileRows {
    fn read(&mut self, rows: usize) -> Result<(SourceBlock, bool)> {
        let (picks, start) = (&self.log.picks, self.rows_read);
        if self.rows == 0 {
            let none = |p: &LogPick| Array::try_zeroed_rows(p.field.dtype, 0, &p.field.shape);
            let arrays = picks.iter().map(none).collect::<Result<_>>()?;
            return Ok((self.log.block(start, 0, arrays), true));
        }
        let given = (self.reader)(rows)?.filter(|given| start + given.0 <= self.rows);
        let Some((rows, sources)) = given else {
            let rows = self.rows;
            bail!(InvalidInput, "it does not have {rows} rows, so it is damaged or has changed");
        };
        self.rows_read += rows;
        let mut sources = sources.into_iter();
        let join = |pick: &LogPick| join(pick, rows, sources.by_ref().take(pick.sources.len()));
        let mut arrays = picks.iter().map(join).collect::<Result<Vec<_>>>()?;
        for (number, pick) in picks.iter().enumerate() {
            let Some(other) = pick.unless else { continue };
            let is_set: Vec<_> = numbers(&arrays[other]).map(|flag| flag != 0.0).collect();
            for row in (0..rows).filter(|&row| is_set[row]) {
                Number::Int(0).write(pick.field.dtype, arrays[number].rows_mut(row..row + 1));
            }
        }
        Ok((self.log.block(start, rows, arrays), self.rows_read == self.rows))
    }
}

/// Puts a vector's elements side by side.
fn join(pick: &LogPick, rows: usize, sources: impl Iterator<Item = Array>) -> Result<Array> {
    let mut sources = sources.peekable();
    if let Some(whole) = sources.next_if(|source| source.shape()[1..] == pick.field.shape) {
        return Ok(whole);
    }
    let (dtype, len) = (pick.field.dtype, pick.sources.len());
    let mut vectors = Array::try_zeroed_rows(dtype, rows, &[len])?;
    let size = dtype.size().unwrap_or(1);
    for (element, source) in sources.enumerate() {
        let places = vectors.bytes_mut().chunks_exact_mut(size).skip(element);
        let pairs = places.step_by(len).zip(source.as_bytes().chunks_exact(size));
        pairs.for_each(|(place, value)| place.copy_from_slice(value));
    }
    if !pick.field.is_ragged() {
        return Ok(vectors);
    }
    let mut ragged = zeroed(&pick.field, rows)?;
    (0..rows).for_each(|row| ragged.set_row(row, vectors.row(row)));
    Ok(ragged)
}
