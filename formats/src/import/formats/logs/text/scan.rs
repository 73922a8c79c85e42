//! The first pass over a text, which finds what its columns hold.

use engine::model::error::Result;
use rayon::prelude::*;

use super::{Chunk, Chunks, Sink, Syntax};
use crate::import::formats::logs::cells::Cell;
use crate::import::formats::logs::file::{LogFile, OnMarks, Request};
use crate::import::formats::logs::names::{Cue, Named};
use crate::import::formats::logs::order::Mark;
use crate::import::formats::logs::survey::Survey;
use crate::import::options::Choices;

/// A column, within a chunk.
struct Tally {
    is_parsed: bool,
    cue: Option<Cue>,
    /// In the record at hand.
    values: usize,
}

struct Surveyor<'a> {
    file: &'a LogFile,
    request: Request<'a>,
    survey: Survey,
    tallies: Vec<Tally>,
    marks: Vec<Mark>,
}

impl Sink for Surveyor<'_> {
    fn column(&mut self, key: &str) -> Result<Option<usize>> {
        let number = self.survey.column(key)?;
        if number == self.tallies.len() {
            let Request { choices, wants } = self.request;
            let cue = Named::new(key, choices).cue(choices);
            self.tallies.push(Tally { is_parsed: cue.is_some() || wants(key), cue, values: 0 });
        }
        Ok(self.tallies[number].is_parsed.then_some(number))
    }

    fn push(&mut self, column: usize, cell: Cell<'_>, line: u64) -> Result<()> {
        self.survey.columns[column].1.see(cell, || self.file.place(line));
        let tally = &mut self.tallies[column];
        let row = self.survey.rows as usize + tally.values;
        tally.values += 1;
        let (cue, number, text) = match (tally.cue, cell) {
            (Some(cue), Cell::Numbers(numbers, text)) if numbers.elements.len() == 1 => {
                (cue, Some(numbers.elements[0]), text)
            }
            (Some(cue), Cell::Text(text)) => (cue, None, text),
            _ => return Ok(()),
        };
        self.marks.resize(self.marks.len().max(row + 1), Mark::at(line));
        self.marks[row].set(cue, number, text.as_bytes());
        Ok(())
    }

    fn end_record(&mut self, steps: usize, line: u64) -> Result<()> {
        let place = || self.file.place(line);
        for (tally, (_, profile)) in self.tallies.iter_mut().zip(&mut self.survey.columns) {
            match std::mem::take(&mut tally.values) {
                values if values == steps || !tally.is_parsed => {}
                0 => profile.see(Cell::Null, place),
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

fn survey(
    (file, syntax): (&LogFile, &Syntax),
    request: Request<'_>,
    chunk: &Chunk,
) -> Result<(Survey, Vec<Mark>)> {
    let (survey, tallies, marks) = Default::default();
    let mut surveyor = Surveyor { file, request, survey, tallies, marks };
    syntax.parse(chunk, &mut surveyor)?;
    Ok((surveyor.survey, surveyor.marks))
}

pub(in crate::import::formats::logs) fn first_keys(
    file: &LogFile,
    syntax: &Syntax,
) -> Result<Vec<String>> {
    let first = Chunks::open(&file.path, syntax)?.next(syntax, 1)?;
    let Some(chunk) = first.first() else { return Ok(Vec::new()) };
    let (survey, _) = survey((file, syntax), Request::marks_only(&Choices::default()), chunk)?;
    Ok(survey.columns.into_iter().map(|column| column.0).collect())
}

pub(in crate::import::formats::logs) fn scan(
    file: &LogFile,
    syntax: &Syntax,
    request: Request<'_>,
    on_marks: OnMarks<'_>,
) -> Result<Survey> {
    let (mut chunks, mut whole) = (Chunks::open(&file.path, syntax)?, Survey::default());
    let mut round = chunks.next(syntax, usize::MAX)?;
    while !round.is_empty() {
        let survey = |chunk| survey((file, syntax), request, chunk);
        let (next, surveys): (_, Vec<_>) = rayon::join(
            || chunks.next(syntax, usize::MAX),
            || round.par_iter().map(survey).collect(),
        );
        for found in surveys {
            let (survey, marks) = found?;
            whole.append(survey)?;
            on_marks(&marks)?;
        }
        round = next?;
    }
    Ok(whole)
}
