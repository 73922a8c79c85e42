//! The first pass over a text, which finds what its columns hold.

use engine::model::Result;
use rayon::prelude::*;

use super::{Sink, Syntax, TextChunk, TextChunks};
use crate::import::readers::logs::cells::LogCell;
use crate::import::readers::logs::file::{LogFile, OnMarks, Scan, is_cast_to_text};
use crate::import::readers::logs::order::Mark;
use crate::import::readers::logs::survey::LogSurvey;
use crate::import::readers::names::{Cue, Named};

/// A column, within a chunk.
struct ColumnScan {
    is_parsed: bool,
    is_text: bool,
    cue: Option<Cue>,
    /// In the record at hand.
    values: usize,
}

struct Surveyor<'a> {
    scan: Scan<'a>,
    survey: LogSurvey,
    columns: Vec<ColumnScan>,
    marks: Vec<Mark>,
}

impl<'a> Surveyor<'a> {
    fn of(chunk: &TextChunk, scan: Scan<'a>, syntax: &Syntax) -> Result<Self> {
        let (survey, columns, marks) = Default::default();
        let mut surveyor = Self { scan, survey, columns, marks };
        syntax.parse(chunk, scan.file.notation, &mut surveyor).map(|()| surveyor)
    }
}

impl Sink for Surveyor<'_> {
    fn column(&mut self, key: &str) -> Result<Option<usize>> {
        let number = self.survey.column(key)?;
        if number == self.columns.len() {
            let named = Named::new(key, &self.scan.options.choices);
            let (cue, is_parsed) = self.scan.cue(&named);
            let is_text = is_cast_to_text(&named, self.scan.options);
            self.columns.push(ColumnScan { is_parsed, is_text, cue, values: 0 });
        }
        Ok(self.columns[number].is_parsed.then_some(number))
    }

    fn push(&mut self, column: usize, cell: LogCell<'_>, line: u64) -> Result<()> {
        let own = &mut self.columns[column];
        let cell = if own.is_text { cell.text().map_or(cell, LogCell::Text) } else { cell };
        self.survey.columns[column].1.see(cell, || self.scan.file.place(line));
        let row = self.survey.rows as usize + own.values;
        own.values += 1;
        let (cue, number, text) = match (own.cue, cell) {
            (Some(cue), LogCell::Numbers(numbers, text)) if numbers.elements.len() == 1 => {
                (cue, Some(numbers.elements[0]), text)
            }
            (Some(cue), LogCell::Text(text) | LogCell::Placeholder(text)) => (cue, None, text),
            _ => return Ok(()),
        };
        self.marks.resize(self.marks.len().max(row + 1), Mark::at(line));
        self.marks[row].set(cue, number, text.as_bytes());
        Ok(())
    }

    fn end_record(&mut self, steps: usize, line: u64) -> Result<()> {
        let place = || self.scan.file.place(line);
        for (own, (_, profile)) in self.columns.iter_mut().zip(&mut self.survey.columns) {
            match std::mem::take(&mut own.values) {
                values if values == steps || !own.is_parsed => {}
                0 => profile.see_missing(place),
                values => profile.fail(|| {
                    format!("{} has the wrong number of values: {values}, not {steps}", place())
                }),
            }
        }
        if self.survey.rows == 0 {
            self.survey.first_place = place();
        }
        self.survey.rows += steps as u64;
        self.marks.resize(self.survey.rows as usize, Mark::at(line));
        Ok(())
    }
}

pub(crate) fn first_keys(file: &LogFile, syntax: &Syntax) -> Result<Vec<String>> {
    let first = TextChunks::open(&file.path, syntax).and_then(|mut chunks| chunks.next(1));
    // A header tells what a file is, even if its first row is damaged.
    if let Syntax::Csv(dialect) = syntax {
        let is_empty = first.is_ok_and(|chunks| chunks.is_empty());
        return Ok(if is_empty { Vec::new() } else { dialect.keys.clone() });
    }
    let first = first?;
    let Some(chunk) = first.first() else { return Ok(Vec::new()) };
    let scan = Scan { file, options: &Default::default(), reads_values: false };
    let survey = Surveyor::of(chunk, scan, syntax)?.survey;
    Ok(survey.columns.into_iter().map(|column| column.0).collect())
}

pub(crate) fn scan(scan: Scan<'_>, syntax: &Syntax, on_marks: OnMarks<'_>) -> Result<LogSurvey> {
    let mut chunks = TextChunks::open(&scan.file.path, syntax)?;
    let mut whole = LogSurvey::default();
    let mut round = chunks.next(usize::MAX)?;
    while !round.is_empty() {
        let survey = |chunk| Surveyor::of(chunk, scan, syntax);
        let (next, surveys): (_, Vec<_>) =
            rayon::join(|| chunks.next(usize::MAX), || round.par_iter().map(survey).collect());
        for found in surveys {
            let Surveyor { survey, marks, .. } = found?;
            whole.append(survey)?;
            on_marks(&marks)?;
        }
        round = next?;
    }
    Ok(whole)
}
