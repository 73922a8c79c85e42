//! The steps of a source that the table has already, which are counted but not stored.

use std::ops::Range;

/// Some of a source's steps, by their numbers: whole episodes, and the starts of episodes.
#[derive(Debug, Default)]
pub(super) struct KnownSteps {
    /// In order, each with the steps in those before it.
    ranges: Vec<(Range<u64>, u64)>,
    /// The episodes that are known whole.
    pub episodes: u64,
}

impl KnownSteps {
    pub fn everything() -> Self {
        Self { ranges: vec![(0..u64::MAX, 0)], episodes: 0 }
    }

    pub fn push(&mut self, steps: Range<u64>) {
        let before = self.steps();
        match self.ranges.last_mut() {
            _ if steps.is_empty() => {}
            Some((last, _)) if last.end == steps.start => last.end = steps.end,
            _ => self.ranges.push((steps, before)),
        }
    }

    pub fn steps(&self) -> u64 {
        self.ranges.last().map_or(0, |(last, before)| before + last.end - last.start)
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        self.ranges.iter().map(|(range, _)| range)
    }

    /// How many of the first `steps` are not known.
    pub fn lacked_of(&self, steps: u64) -> u64 {
        let begun = &self.ranges[..self.ranges.partition_point(|known| known.0.start < steps)];
        steps - begun.last().map_or(0, |(last, before)| before + last.end.min(steps) - last.start)
    }

    /// The runs of `steps` that are not known.
    pub fn lacked_within(&self, steps: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = &self.ranges[self.ranges.partition_point(|known| known.0.end <= steps.start)..];
        let known =
            later.iter().map(|known| known.0.clone()).take_while(move |h| h.start < steps.end);
        let mut start = steps.start;
        known
            .chain(std::iter::once(steps.end..steps.end))
            .map(move |known| std::mem::replace(&mut start, known.end)..known.start)
            .filter(|lacked| !lacked.is_empty())
    }
}
