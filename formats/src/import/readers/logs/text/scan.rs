//! The first pass over a text, which finds what its columns hold.

use engine::model::Result;
use rayon::prelude::*;

use super::{Sink, Syntax, TextChunk, TextChunks};
use crate::import::readers::logs::cells::LogCell;
use crate::import::readers::logs::file::{LogFile, OnMarks, Request};
use crate::import::readers::logs::names::{Cue, Named};
use crate::import::readers::logs::order::Mark;
use crate::import::readers::logs::survey::LogSurvey;
use crate::import::source::Choices;

/// A column, within a chunk.
struct ColumnScan {
    is_parsed: bool,
    cue: Option<Cue>,
    /// In the record at hand.
    values: usize,
}

struct Surveyor<'a> {
    file: &'a LogFile,
    request: Request<'a>,
    survey: LogSurvey,
    scans: Vec<ColumnScan>,
    marks: Vec<Mark>,
}

impl<'a> Surveyor<'a> {
    fn of(
        chunk: &TextChunk,
        file: &'a LogFile,
        syntax: &Syntax,
        request: Request<'a>,
    ) -> Result<Self> {
        let (survey, scans, marks) = Default::default();
        let mut surveyor = Self { file, request, survey, scans, marks };
        syntax.parse(chunk, &mut surveyor).map(|()| surveyor)
    }
}

impl Sink for Surveyor<'_> {
    fn column(&mut self, key: &str) -> Result<Option<usize>> {
        let number = self.survey.column(key)?;
        if number == self.scans.len() {
            let Request { choices, wants } = self.request;
            let cue = Named::new(key, choices).cue(choices);
            self.scans.push(ColumnScan { is_parsed: cue.is_some() || wants(key), cue, values: 0 });
        }
        Ok(self.scans[number].is_parsed.then_some(number))
    }

    fn push(&mut self, column: usize, cell: LogCell<'_>, line: u64) -> Result<()> {
        self.survey.columns[column].1.see(cell, || self.file.place(line));
        let scan = &mut self.scans[column];
        let row = self.survey.rows as usize + scan.values;
        scan.values += 1;
        let (cue, number, text) = match (scan.cue, cell) {
            (Some(cue), LogCell::Numbers(numbers, text)) if numbers.elements.len() == 1 => {
                (cue, Some(numbers.elements[0]), text)
            }
            (Some(cue), LogCell::Text(text)) => (cue, None, text),
            _ => return Ok(()),
        };
        self.marks.resize(self.marks.len().max(row + 1), Mark::at(line));
        self.marks[row].set(cue, number, text.as_bytes());
        Ok(())
    }

    fn end_record(&mut self, steps: usize, line: u64) -> Result<()> {
        let place = || self.file.place(line);
        for (scan, (_, profile)) in self.scans.iter_mut().zip(&mut self.survey.columns) {
            match std::mem::take(&mut scan.values) {
                values if values == steps || !scan.is_parsed => {}
                0 => profile.see(LogCell::Null, place),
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
    let first = TextChunks::open(&file.path, syntax)?.next(syntax, 1)?;
    let Some(chunk) = first.first() else { return Ok(Vec::new()) };
    let survey =
        Surveyor::of(chunk, file, syntax, Request::marks_only(&Choices::default()))?.survey;
    Ok(survey.columns.into_iter().map(|column| column.0).collect())
}

pub(crate) fn scan(
    file: &LogFile,
    syntax: &Syntax,
    request: Request<'_>,
    on_marks: OnMarks<'_>,
) -> Result<LogSurvey> {
    let (mut chunks, mut whole) = (TextChunks::open(&file.path, syntax)?, LogSurvey::default());
    let mut round = chunks.next(syntax, usize::MAX)?;
    while !round.is_empty() {
        let survey = |chunk| Surveyor::of(chunk, file, syntax, request);
        let (next, surveys): (_, Vec<_>) = rayon::join(
            || chunks.next(syntax, usize::MAX),
            || round.par_iter().map(survey).collect(),
        );
        for found in surveys {
            let Surveyor { survey, marks, .. } = found?;
            whole.append(survey)?;
            on_marks(&marks)?;
        }
        round = next?;
    }
    Ok(whole)
}
