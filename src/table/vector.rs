//! Writes from vector environments: one step on each of many streams.

use std::ops::Range;

use super::state::TableState;
use super::write::{IMPORT_STREAM, check_priorities};
use crate::data::Steps;
use crate::error::{Result, bail};
use crate::rows::{Input, Layout, Prepared};

/// What a vector environment does when one of its episodes ends, in Gymnasium's terms.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Autoreset {
    /// Its following step only resets it. That filler row is dropped.
    NextStep,
    /// It resets at once. Every row is a real step, and an ending row must carry the true final
    /// observation rather than the first of the new episode.
    SameStep,
    /// The caller resets it. Every row is a real step.
    Disabled,
}

impl TableState {
    /// Returns the numbers of the new steps.
    pub fn write_vector(
        &mut self,
        steps: &Steps<'_>,
        autoreset: Autoreset,
        mask: Option<&[bool]>,
    ) -> Result<Range<u64>> {
        let input = Input { values: &steps.values, has_time_axis: true, splits: steps.splits };
        let Some(rows) = &self.rows else {
            return self.write_first(input, |state| state.write_vector(steps, autoreset, mask));
        };
        let write = Prepared::new(&rows.layout, input)?;
        let (len, first) = (write.len, steps.stream);
        if u64::from(first) + len as u64 > u64::from(IMPORT_STREAM) {
            bail!(
                InvalidInput,
                "{len} streams from {first} on pass the last, {}",
                IMPORT_STREAM - 1
            );
        }
        if let Some(mask) = mask.filter(|mask| mask.len() != len) {
            bail!(InvalidInput, "the mask has {} entries for {len} rows", mask.len());
        }
        steps.priorities.iter().try_for_each(|given| check_priorities(given, len, "rows"))?;

        write.check_memory_for_streams()?;
        let has_fillers = autoreset == Autoreset::NextStep;
        let mut kept = Vec::with_capacity(len);
        for (row, stream) in (first..).take(len).enumerate() {
            if mask.is_some_and(|mask| !mask[row]) {
                continue;
            }
            if has_fillers && self.fillers_due.contains(&stream) {
                self.check_filler(input, (&write, &rows.layout), row, stream)?;
                continue;
            }
            let cuts = rows.discontinuities(&write.row(row), stream);
            self.check_continuity(input, &rows.layout, &cuts, row, stream)?;
            kept.push((row, stream, cuts));
        }
        self.admit_write(kept.len() as u64)?;

        let head = self.episodes().head;
        let default =
            if steps.priorities.is_none() { self.default_priority(kept.len() as u64) } else { 0.0 };
        for (row, stream, cuts) in kept {
            let priority = steps.priorities.map(|all| &all[row..=row]);
            self.append(&write.row(row), stream, &cuts, priority, default);
        }
        self.settle();
        for (row, stream) in (first..).take(len).enumerate() {
            self.filler_starts.remove(&stream);
            if has_fillers && write.end_at(row).is_some() {
                self.fillers_due.insert(stream);
                let rows = self.rows.as_ref().filter(|_| mask.is_none_or(|mask| mask[row]));
                let start = rows.and_then(|rows| write.hash_of_next(&rows.layout, row));
                self.filler_starts.extend(start.map(|start| (stream, start)));
            } else {
                self.fillers_due.remove(&stream);
            }
        }
        Ok(head..self.episodes().head)
    }

    /// Refuses to drop a row that is a real step.
    fn check_filler(
        &self,
        input: Input<'_>,
        (write, layout): (&Prepared<'_>, &Layout),
        row: usize,
        stream: u32,
    ) -> Result<()> {
        let must_continue = !(input.splits || self.settings.splits_discontinuities);
        let start = self.filler_starts.get(&stream).filter(|_| must_continue);
        let sign = if write.end_at(row).is_some() {
            "has a flag set"
        } else if start.is_some_and(|&start| start != write.hash_of_current(layout, row)) {
            "does not start from its stream's final observation"
        } else {
            return Ok(());
        };
        bail!(
            InvalidInput,
            "row {row} {sign}, so it is not the filler that follows an end under next-step \
             autoreset; check the mode, and end the episode after a reset"
        )
    }
}
