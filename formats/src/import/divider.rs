//! Divides a source's rows into episodes, and stages those that the table lacks.

use std::ops::Range;

use engine::model::{Attributes, End, Result};
use engine::seam::{FinalValues, Prepared, SourceProgress, Stage};

use super::known::KnownSteps;
use super::planned::Planned;
use super::source::{CUT, Ending, Final, SourceBlock, SourceColumn, Span};
use super::waves::Decoded;
use crate::manifest::{FINGERPRINT, SOURCE};
use crate::values::attribute;

const NO_STEPS: &str = "an episode has a first observation but no step, and is left out";

pub(super) struct Divider<'a> {
    pub source: &'a Planned,
    /// The steps that are counted, but not stored.
    pub known: &'a KnownSteps,
    pub stage: &'a mut Stage,
    pub done: &'a mut SourceProgress,
    /// How many episodes this source may have.
    pub most: u64,
    /// Gets the length and the end of each episode that is known whole.
    pub on_known: &'a mut dyn FnMut(u64, End) -> Result<()>,
}

/// An episode that has been found to end, before its steps are stored.
struct Finished {
    /// By their numbers in the source.
    steps: Range<u64>,
    /// Whether a next value ended it.
    is_split: bool,
    end: End,
    final_values: FinalValues,
    clipped_at: Option<u32>,
    attributes: Attributes,
}

fn either(a: End, b: End) -> End {
    End { terminated: a.terminated || b.terminated, truncated: a.truncated || b.truncated }
}

impl Divider<'_> {
    pub fn is_full(&self) -> bool {
        self.done.episodes >= self.most
    }

    /// Stores a block. `on_steps` gets each run of its rows that are steps, and the first's number.
    pub fn take(
        &mut self,
        decoded: &Decoded,
        mut on_steps: impl FnMut(&mut Stage, Range<usize>, u64) -> Result<()>,
    ) -> Result<()> {
        let (Decoded { part, ends_part, block, .. }, source) = (decoded, self.source);
        let values = source.mapping.values(block);
        let write = (block.rows > 0).then(|| self.stage.prepare(&values)).transpose()?;
        for (write, span) in write.iter().cycle().zip(&block.spans) {
            let first = self.done.steps;
            let rows = self.store(write, block, span)?;
            on_steps(self.stage, rows, first)?;
        }
        let ends_source = *ends_part && part + 1 == source.listing.parts.len();
        if ends_source || (*ends_part && !source.listing.parts[*part].runs_on) {
            self.cut()?;
        }
        if ends_source || self.is_full() {
            self.describe(&source.attributes())?;
        }
        Ok(())
    }

    /// Returns the rows that it has taken, which are fewer than the span's once it is full.
    fn store(
        &mut self,
        write: &Prepared<'_>,
        block: &SourceBlock,
        span: &Span,
    ) -> Result<Range<usize>> {
        let keys = self.source.mapping.episode.map(|column| &block.arrays[column]);
        let mut flags = write.flags_from(span.rows.start).peekable();
        let (mut finished, first) = (Vec::new(), self.done.steps);
        let step_limit = self.source.listing.step_limit.unwrap_or(u64::MAX);
        let room = (self.most - self.done.episodes) as usize;
        // Where the open episode's last step has its next values.
        let mut last = FinalValues::Pending;
        let (mut stop, mut last_flags) = (span.rows.start, CUT);
        while stop < span.rows.end && finished.len() < room {
            let row = stop;
            if self.done.open_steps > 0 {
                let is_other = keys.is_some_and(|keys| keys.row(row) != self.done.open_key);
                if is_other || !self.stage.continues(write, last, row) {
                    finished.push(Finished { is_split: !is_other, ..self.finish(CUT, last) });
                    continue;
                }
            } else if let Some(keys) = keys {
                keys.row(row).clone_into(&mut self.done.open_key);
            }
            (stop, self.done.open_steps) = (row + 1, self.done.open_steps + 1);
            self.done.steps += 1;
            last = if write.has_next { FinalValues::NextOf(row) } else { FinalValues::Nowhere };
            last_flags = flags.next_if(|flag| flag.0 == row).map_or(CUT, |flag| flag.1);
            last_flags.truncated |= self.done.open_steps == step_limit && last_flags == CUT;
            if last_flags != CUT && (stop < span.rows.end || span.ending.is_none()) {
                finished.push(self.finish(last_flags, last));
            }
        }
        if let Some(ending) = span.ending.as_ref().filter(|_| finished.len() < room) {
            finished.extend(self.apply(ending, (last_flags, last), span.rows.end));
        }

        for lacked in self.known.lacked_within(first..self.done.steps) {
            let row = |step: u64| span.rows.start + (step - first) as usize;
            self.stage.push_steps(write, row(lacked.start)..row(lacked.end));
        }
        for mut episode in finished {
            episode.attributes.extend(span.attributes.clone());
            self.record(episode, Some(write))?;
        }
        let pending = if self.done.open_steps > 0 { last } else { FinalValues::Nowhere };
        self.stage.hold(Some(write), pending);
        Ok(span.rows.start..stop)
    }

    fn apply(&mut self, ending: &Ending, last: (End, FinalValues), row: usize) -> Option<Finished> {
        if self.done.open_steps == 0 {
            self.warn(NO_STEPS);
            return None;
        }
        ending.warning.into_iter().for_each(|warning| self.warn(warning));
        let has_next_fields = self.stage.has_next_fields();
        let final_values = match ending.final_values {
            Final::AsGiven => last.1,
            Final::FollowingRow if has_next_fields => FinalValues::Row(row),
            Final::FollowingRow | Final::Missing => FinalValues::Nowhere,
        };
        let finished = self.finish(either(ending.end, last.0), final_values);
        Some(Finished { clipped_at: ending.clipped_at, ..finished })
    }

    fn warn(&mut self, warning: &str) {
        match self.done.warnings.iter_mut().find(|known| known.0 == warning) {
            Some(known) => known.1 += 1,
            None => self.done.warnings.push((warning.into(), 1)),
        }
    }

    fn finish(&mut self, end: End, final_values: FinalValues) -> Finished {
        let mut attributes = Attributes::new();
        if let Some(column) = self.source.mapping.episode {
            let SourceColumn { key, field, .. } = &self.source.listing.columns[column];
            attributes.insert(key.clone(), attribute(field.dtype, &self.done.open_key));
        }
        let steps = self.done.steps - std::mem::take(&mut self.done.open_steps)..self.done.steps;
        Finished { steps, is_split: false, end, final_values, clipped_at: None, attributes }
    }

    fn record(&mut self, episode: Finished, write: Option<&Prepared<'_>>) -> Result<()> {
        let Finished { steps, is_split, end, final_values, clipped_at, mut attributes } = episode;
        let count = self.known.lacked_of(steps.end) - self.known.lacked_of(steps.start);
        if count == 0 {
            if self.done.described < self.done.episodes {
                self.describe(&self.source.attributes())?;
            }
            self.done.episodes += 1;
            self.done.described += 1;
            return (self.on_known)(steps.end - steps.start, end);
        }
        *if is_split { &mut self.done.splits } else { &mut self.done.cuts } +=
            u64::from(end == CUT);

        if !attributes.is_empty() {
            self.describe(&self.source.attributes())?;
        }
        clipped_at.into_iter().for_each(|position| self.stage.clip_episode(position));
        self.stage.end_episode(count, end, write, final_values);
        self.done.episodes += 1;
        if !attributes.is_empty() {
            // An episode that has come from a database still says where that had it from.
            let origin =
                attributes.remove_entry(SOURCE).filter(|_| attributes.contains_key(FINGERPRINT));
            attributes.extend(self.source.attributes().into_iter().chain(origin));
            self.describe(&attributes)?;
        }
        Ok(())
    }

    /// Describes the episodes that have ended since the last call.
    fn describe(&mut self, attributes: &Attributes) -> Result<()> {
        let count = self.done.episodes - self.done.described;
        if count > 0 {
            self.stage.describe(count, attributes)?;
            self.done.described = self.done.episodes;
        }
        Ok(())
    }

    /// Ends the open episode, if there is one.
    fn cut(&mut self) -> Result<()> {
        if self.done.open_steps == 0 {
            return Ok(());
        }
        let episode = self.finish(CUT, FinalValues::Pending);
        self.record(episode, None)?;
        // Those of an episode that is known are still there.
        self.stage.hold(None, FinalValues::Nowhere);
        Ok(())
    }
}
