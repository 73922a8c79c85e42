//! The rows with which vector environments fill the step that only resets one of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{Result, Schema, bail};
use crate::storage::Prepared;

/// What a vector environment does when one of its episodes ends, in Gymnasium's terms.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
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

#[derive(Clone, Default)]
pub(crate) struct Fillers {
    /// Streams whose next row under next-step autoreset is a filler.
    due: BTreeSet<u32>,
    /// Hashes of the final values that those fillers start from, where this opening has seen them.
    starts: BTreeMap<u32, u64>,
}

impl Fillers {
    pub(super) fn due_on(streams: &[u32]) -> Self {
        Self { due: streams.iter().copied().collect(), starts: BTreeMap::new() }
    }

    pub(super) fn due(&self) -> Vec<u32> {
        self.due.iter().copied().collect()
    }

    pub(super) fn is_due(&self, stream: u32) -> bool {
        self.due.contains(&stream)
    }

    /// Follows a row of a vector environment. An `end` has the hash of its final values, if any.
    pub(super) fn follow(&mut self, stream: u32, end: Option<Option<u64>>) {
        self.starts.remove(&stream);
        self.starts.extend(end.flatten().map(|start| (stream, start)));
        match end {
            Some(_) => self.due.insert(stream),
            None => self.due.remove(&stream),
        };
    }

    #[inline]
    pub(super) fn cancel(&mut self, stream: u32) {
        self.due.remove(&stream);
    }

    pub(super) fn forget(&mut self, streams: Range<u32>) {
        self.due.retain(|stream| !streams.contains(stream));
    }

    /// Puts the chosen streams back as they were `earlier`.
    pub fn put_back(&mut self, earlier: &Self, is_chosen: impl Fn(&u32) -> bool) {
        self.due.retain(|stream| !is_chosen(stream));
        self.due.extend(earlier.due.iter().copied().filter(is_chosen));
    }

    /// Refuses to drop a row that is a real step.
    pub(super) fn check(
        &self,
        (write, schema): (&Prepared<'_>, &Schema),
        row: usize,
        stream: u32,
        splits: bool,
    ) -> Result<()> {
        let start = self.starts.get(&stream).filter(|_| !splits);
        let sign = if write.end_at(row).is_some() {
            "has a flag set"
        } else if start.is_some_and(|&start| start != write.hash_of_current(schema, row)) {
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
