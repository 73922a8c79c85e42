//! Divides a source's rows into episodes, and stages them.

use std::ops::Range;

use super::block::{Block, CUT, Ending, Final, Span};
use super::plan::Planned;
use crate::data::cast::Number;
use crate::data::{Array, Attribute, Attributes, DType};
use crate::error::Result;
use crate::index::End;
use crate::journal::{Event, EventLog};
use crate::rows::{FinalValues, Prepared, Rows};
use crate::store::records::{Record, SourceProgress};
use crate::table::IMPORT_STREAM;

const NO_STEPS: &str = "an episode has a first observation but no step, and is left out";

pub(super) struct Episodes<'a> {
    pub source: &'a Planned,
    pub rows: &'a mut Rows,
    pub events: &'a mut EventLog,
    pub done: &'a mut SourceProgress,
    pub step_limit: u64,
    /// How many episodes this source may have.
    pub most: u64,
}

/// An episode that has been found to end, before its steps are stored.
struct Finished {
    steps: u64,
    end: End,
    final_values: FinalValues,
    attributes: Attributes,
}

fn either(a: End, b: End) -> End {
    End { terminated: a.terminated || b.terminated, truncated: a.truncated || b.truncated }
}

impl Episodes<'_> {
    pub fn is_full(&self) -> bool {
        self.done.episodes >= self.most
    }

    /// Returns the rows that it has stored, which are fewer than the span's once it is full.
    pub fn store(
        &mut self,
        write: &Prepared<'_>,
        block: &Block,
        span: &Span,
    ) -> Result<Range<usize>> {
        let keys = self.source.mapping.episode.map(|column| &block.arrays[column]);
        let mut flags = write.flags_from(span.rows.start).peekable();
        let mut finished = Vec::new();
        let room = (self.most - self.done.episodes) as usize;
        // Where the open episode's last step has its next values.
        let mut last = FinalValues::Pending;
        let (mut stop, mut last_flags) = (span.rows.start, CUT);
        while stop < span.rows.end && finished.len() < room {
            let row = stop;
            if self.done.open_steps > 0 {
                let is_other = keys.is_some_and(|keys| keys.row(row) != self.done.open_key);
                if is_other || !self.rows.continues(write, last, row) {
                    *if is_other { &mut self.done.cuts } else { &mut self.done.splits } += 1;
                    finished.push(self.finish(CUT, last));
                    continue;
                }
            } else if let Some(keys) = keys {
                keys.row(row).clone_into(&mut self.done.open_key);
            }
            (stop, self.done.open_steps) = (row + 1, self.done.open_steps + 1);
            last = if write.has_next() { FinalValues::NextOf(row) } else { FinalValues::Nowhere };
            last_flags = flags.next_if(|flag| flag.0 == row).map_or(CUT, |flag| flag.1);
            last_flags.truncated |= self.done.open_steps == self.step_limit && last_flags == CUT;
            if last_flags != CUT && (stop < span.rows.end || span.ending.is_none()) {
                finished.push(self.finish(last_flags, last));
            }
        }
        if let Some(ending) = span.ending.as_ref().filter(|_| finished.len() < room) {
            finished.extend(self.apply(ending, (last_flags, last), span.rows.end));
        }

        let stored = span.rows.start..stop;
        self.rows.push_steps(write, stored.clone());
        self.rows.next_was_given |= write.has_next();
        self.done.steps += stored.len() as u64;
        for mut episode in finished {
            episode.attributes.extend(span.attributes.clone());
            let has_next = self.rows.push_final_values(write, episode.final_values);
            self.record(episode, has_next)?;
        }
        self.rows.hold(write, if self.done.open_steps > 0 { last } else { FinalValues::Nowhere });
        Ok(stored)
    }

    fn apply(&mut self, ending: &Ending, last: (End, FinalValues), row: usize) -> Option<Finished> {
        if self.done.open_steps == 0 {
            self.warn(NO_STEPS);
            return None;
        }
        ending.warning.into_iter().for_each(|warning| self.warn(warning));
        let has_next_fields = !self.rows.layout.next_fields.is_empty();
        let final_values = match ending.final_values {
            Final::AsGiven => last.1,
            Final::FollowingRow if has_next_fields => FinalValues::Row(row),
            Final::FollowingRow | Final::Missing => FinalValues::Nowhere,
        };
        let episode = self.finish(either(ending.end, last.0), final_values);
        self.done.cuts += u64::from(episode.end == CUT);
        Some(episode)
    }

    fn warn(&mut self, warning: &str) {
        match self.done.warnings.iter_mut().find(|known| known.0 == warning) {
            Some(known) => known.1 += 1,
            None => self.done.warnings.push((warning.into(), 1)),
        }
    }

    fn finish(&mut self, end: End, final_values: FinalValues) -> Finished {
        let mut attributes = Attributes::new();
        if let Some(column) = self.source.mapping.episode.map(|n| &self.source.outline.columns[n]) {
            attributes
                .insert(column.key.clone(), attribute(column.field.dtype, &self.done.open_key));
        }
        Finished { steps: std::mem::take(&mut self.done.open_steps), end, final_values, attributes }
    }

    fn record(&mut self, episode: Finished, has_next: bool) -> Result<()> {
        let Finished { steps, end, mut attributes, .. } = episode;
        if !attributes.is_empty() {
            self.describe(&self.source.attributes())?;
        }
        self.rows.next_was_given |= has_next;
        self.events.push(Event::Steps { stream: IMPORT_STREAM, count: steps, has_next });
        self.events.push(Event::End { stream: IMPORT_STREAM, end });
        self.done.episodes += 1;
        if !attributes.is_empty() {
            attributes.extend(self.source.attributes());
            self.describe(&attributes)?;
        }
        Ok(())
    }

    /// Describes the episodes that have ended since the last call.
    pub fn describe(&mut self, attributes: &Attributes) -> Result<()> {
        let count = self.done.episodes - self.done.described;
        if count > 0 {
            self.events.push(Event::Describe {
                age: count,
                count,
                attributes: &attributes.to_bytes()?,
            });
            self.done.described = self.done.episodes;
        }
        Ok(())
    }

    /// Ends the open episode, if there is one.
    pub fn cut(&mut self) -> Result<()> {
        if self.done.open_steps == 0 {
            return Ok(());
        }
        self.done.cuts += 1;
        let (episode, has_next) =
            (self.finish(CUT, FinalValues::Pending), self.rows.push_pending());
        self.record(episode, has_next)
    }
}

/// One value of an [`Array`] of this type.
pub(crate) fn attribute(dtype: DType, bytes: &[u8]) -> Attribute {
    match dtype {
        DType::Text => String::from_utf8_lossy(bytes).into_owned().into(),
        DType::Bytes => bytes.to_vec().into(),
        DType::Bool => (bytes != [0]).into(),
        _ => match Number::read(dtype, bytes) {
            Number::Int(value) => Attribute::Int(value),
            Number::Float(value) => value.into(),
        },
    }
}

/// The values of an array with one number for each row.
pub(crate) fn numbers(array: &Array) -> impl Iterator<Item = f64> {
    let elements = array.as_bytes().chunks_exact(array.dtype().size().unwrap_or(1));
    elements.map(|bytes| Number::read(array.dtype(), bytes).to_f64())
}
