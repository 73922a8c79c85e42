//! JSON objects, one in each line or all in an array. Each is a step, or one of RLlib's batches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use engine::model::limits::check_array_name;
use engine::model::{Error, Result, bail, error};
use jiter::{Jiter, JiterError, LinePosition, Peek};

use super::stream::{TextStream, is_line_end};
use super::{Sink, TextChunk, TextRecord};
use crate::import::readers::logs::cells::{CellNumbers, LogCell};
use crate::import::readers::names::Named;
use crate::import::source::Choices;

const BATCH_TYPES: [&str; 2] = ["SampleBatch", "MultiAgentBatch"];
const POLICIES: &str = "policy_batches";
/// What a batch has beside its columns.
const BATCH_KEYS: [&str; 2] = ["type", "count"];
const MAX_DEPTH: usize = 64;
const POLICIES_LISTED: usize = 32;

/// Finds where objects start and end, and leaves what is in them to the parser.
#[derive(Default)]
pub(super) struct Splitter {
    is_in_array: bool,
    /// Whether the first object was on one line, so that one that is left open ends with its own.
    has_lines: Option<bool>,
}

impl Splitter {
    /// Appends the next object.
    pub fn next(
        &mut self,
        stream: &mut TextStream,
        out: &mut Vec<u8>,
    ) -> Result<Option<TextRecord>> {
        let start = out.len();
        loop {
            let has_more = stream.take_until(out, |byte| !byte.is_ascii_whitespace())?;
            let (byte, line) = (out.last().filter(|_| has_more).copied(), stream.line);
            out.truncate(start);
            match (byte, self.is_in_array) {
                (Some(b'{'), _) => break,
                (Some(b','), _) => {}
                (Some(b'['), false) | (Some(b']'), true) => self.is_in_array ^= true,
                (None, false) => return Ok(None),
                (None, true) => {
                    bail!(InvalidInput, "line {line}: the array is not closed, so it is cut off")
                }
                (Some(byte), _) => bail!(
                    InvalidInput,
                    "line {line}, column {}: a step is a JSON object, which cannot start with '{}'",
                    stream.indent,
                    byte.escape_ascii()
                ),
            }
        }
        let (line, indent) = (stream.line, stream.indent - 1);
        let has_lines = self.has_lines == Some(true);
        let (mut depth, mut is_in_string, mut is_escaped) = (1, false, false);
        out.push(b'{');
        stream.take_until(out, |byte| {
            match byte {
                _ if is_line_end(byte) => return has_lines || is_in_string,
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => is_in_string ^= true,
                b'{' if !is_in_string => depth += 1,
                b'}' if !is_in_string => depth -= 1,
                _ => {}
            }
            depth == 0
        })?;
        self.has_lines.get_or_insert(!self.is_in_array && stream.line == line);
        Ok(Some(TextRecord { line, indent, end: out.len() }))
    }
}

/// What the objects are, judged by the first.
#[derive(Clone, Default)]
pub(crate) struct JsonLayout {
    has_batches: bool,
    policy: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum JsonFailure {
    Syntax(#[from] JiterError),
    Other(#[from] Error),
}

type Walked = Result<(), JsonFailure>;

impl JsonFailure {
    fn within(self, record: TextRecord, bytes: &[u8]) -> Error {
        let JiterError { error_type, index } = match self {
            Self::Syntax(error) => error,
            Self::Other(error) => return error.at(format!("line {}", record.line)),
        };
        let LinePosition { line, column } = LinePosition::find(bytes, index);
        let column = column + if line == 1 { record.indent } else { 0 };
        let line = record.line + line as u64 - 1;
        error!(
            InvalidInput,
            "line {line}, column {column}: it is not valid JSON, so it may be cut off: {error_type}"
        )
    }
}

impl JsonLayout {
    pub(super) fn of(mut stream: TextStream) -> Result<Self> {
        let mut bytes = Vec::new();
        let Some(record) = Splitter::default().next(&mut stream, &mut bytes)? else {
            return Ok(Self::default());
        };
        let bytes = bytes.trim_ascii_end();
        Self::of_object(bytes).map_err(|failure| failure.within(record, bytes))
    }

    fn of_object(bytes: &[u8]) -> Result<Self, JsonFailure> {
        let (mut json, mut layout) = (Jiter::new(bytes).with_allow_inf_nan(), Self::default());
        let mut next = json.next_object()?.map(str::to_owned);
        while let Some(key) = next {
            match (&*key, json.peek()?) {
                ("type", Peek::String) => {
                    layout.has_batches = BATCH_TYPES.contains(&json.known_str()?);
                }
                (POLICIES, Peek::Object) => {
                    layout.policy = json.clone().known_object()?.map(str::to_owned);
                    json.next_skip()?;
                }
                (_, start) => json.known_skip(start)?,
            }
            next = json.next_key()?.map(str::to_owned);
        }
        Ok(layout)
    }

    pub fn note(&self) -> Option<String> {
        let policy = self.policy.as_ref().filter(|_| self.has_batches)?;
        Some(format!("the steps are those of its one policy, {policy:?}"))
    }

    pub(super) fn parse(
        &self,
        chunk: &TextChunk,
        numbers: CellNumbers,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let (key, line, longest, step, filled) = Default::default();
        let mut walk = ObjectWalk { layout: self, sink, key, numbers, line, longest, step, filled };
        let mut start = 0;
        for &record in &chunk.records {
            let bytes = chunk.bytes[start..record.end].trim_ascii_end();
            (walk.line, walk.longest, start) = (record.line, (false, 0), record.end);
            let mut json = Jiter::new(bytes).with_allow_inf_nan();
            let walked = walk.object(&mut json, self.has_batches, 0);
            walked.and_then(|()| Ok(json.finish()?)).map_err(|f| f.within(record, bytes))?;
            let steps = if self.has_batches { walk.longest.1 } else { 1 };
            walk.sink.end_record(steps, record.line)?;
        }
        Ok(())
    }
}

/// Hands the values of objects to a sink.
struct ObjectWalk<'a, S> {
    layout: &'a JsonLayout,
    sink: &'a mut S,
    /// Of the value at hand, with `/` between its levels.
    key: String,
    numbers: CellNumbers,
    line: u64,
    /// A batch has as many steps as its longest list. Lists with a meaning go first.
    longest: (bool, usize),
    /// Within a batch's list of objects: the one at hand, and the values that each member has had.
    step: Option<usize>,
    filled: BTreeMap<usize, usize>,
}

impl<S: Sink> ObjectWalk<'_, S> {
    /// With `is_batch`, each list in it has a value for each step.
    fn object(&mut self, json: &mut Jiter<'_>, is_batch: bool, depth: usize) -> Walked {
        if depth > MAX_DEPTH {
            let limit = error!(InvalidInput, "objects are nested more than {MAX_DEPTH} deep");
            return Err(limit.into());
        }
        let outer = self.key.len();
        let mut next = json.next_object()?;
        while let Some(member) = next {
            check_array_name(member)?;
            self.key.push_str(if outer > 0 { "/" } else { "" });
            self.key.push_str(member.trim());
            match json.peek()? {
                start if is_batch && BATCH_KEYS.contains(&&*self.key) => json.known_skip(start)?,
                Peek::Object if is_batch && self.key == POLICIES => self.policies(json, depth)?,
                Peek::Array if is_batch => self.list_of_steps(json, depth)?,
                Peek::Object => self.object(json, is_batch, depth + 1)?,
                start => {
                    let column = self.sink.column(&self.key)?;
                    if let Some((column, step)) = column.zip(self.step) {
                        let filled = self.filled.insert(column, step + 1).unwrap_or(0);
                        self.skip(column, filled..step)?;
                    }
                    self.value(json, start, column)?;
                }
            }
            self.key.truncate(outer);
            next = json.next_key()?;
        }
        Ok(())
    }

    fn policies(&mut self, json: &mut Jiter<'_>, depth: usize) -> Walked {
        let mut names = BTreeSet::from_iter(self.layout.policy.clone());
        self.key.clear();
        let mut next = json.known_object()?;
        while let Some(name) = next.filter(|_| names.len() < POLICIES_LISTED) {
            names.insert(name.into());
            self.object(json, true, depth + 1)?;
            next = json.next_key()?;
        }
        if names.len() > 1 {
            let names = Vec::from_iter(names);
            let several = error!(InvalidInput, "it has the steps of several policies, {names:?}");
            return Err(several.advise("write each policy's batches to a file of its own").into());
        }
        Ok(())
    }

    fn list_of_steps(&mut self, json: &mut Jiter<'_>, depth: usize) -> Walked {
        let (mut next, mut steps, mut known_column) = (json.known_array()?, 0, None);
        let (mut objects, mut nulls) = (0, 0);
        while let Some(start) = next {
            objects += usize::from(start == Peek::Object);
            nulls += usize::from(start == Peek::Null);
            if start == Peek::Object {
                self.step = Some(steps);
                self.object(json, false, depth + 1)?;
                self.step = None;
            } else {
                let column = known_column.map_or_else(|| self.sink.column(&self.key), Ok)?;
                self.value(json, start, *known_column.insert(column))?;
            }
            (next, steps) = (json.array_step()?, steps + 1);
        }
        if let Some(Some(own)) = known_column.filter(|_| objects > 0 && nulls + objects == steps) {
            self.skip(own, nulls..steps)?;
        }
        for (column, filled) in std::mem::take(&mut self.filled) {
            self.skip(column, filled..steps)?;
        }
        let has_meaning = Named::new(&self.key, &Choices::default()).meaning.is_some();
        self.longest = self.longest.max((has_meaning, steps));
        Ok(())
    }

    /// These steps of a batch have no value in the column.
    fn skip(&mut self, column: usize, mut steps: Range<usize>) -> Result<()> {
        steps.try_for_each(|_| self.sink.push(column, LogCell::Missing, self.line))
    }

    fn value(&mut self, json: &mut Jiter<'_>, start: Peek, column: Option<usize>) -> Walked {
        let Some(column) = column else { return Ok(json.known_skip(start)?) };
        let cell = match start {
            Peek::Null => json.known_null().map(|()| LogCell::Missing)?,
            Peek::String => self.numbers.read_quoted(json.known_str()?),
            _ => {
                let from = json.current_index();
                json.known_skip(start)?;
                let text = str::from_utf8(json.slice_to_current(from));
                self.numbers.read_json(text.map_err(|cause| error!(InvalidInput, "{cause}"))?)
            }
        };
        Ok(self.sink.push(column, cell, self.line)?)
    }
}
