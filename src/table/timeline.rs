//! Applies events to the index, whether they come from a write or from the log.

use std::collections::VecDeque;

use super::MAX_STEPS;
use crate::error::{Result, bail};
use crate::index::{Index, sorted_set};
use crate::journal::Event;

const FINALS_PER_MARK: u64 = 16;

#[derive(Default)]
pub(crate) struct Timeline {
    pub index: Index,
    /// Every live [dead end](super::dead_ends), while a queue looks out for them.
    pub(super) dead_ends: Option<Vec<u64>>,
    /// A head, and how many final rows there were at that head.
    final_marks: VecDeque<(u64, u64)>,
}

impl Timeline {
    /// For replaying a log, of whose steps those before `oldest` are only counted.
    pub fn starting_at(oldest: u64) -> Self {
        let mut timeline = Self::default();
        timeline.index.episodes.oldest = oldest;
        timeline
    }

    /// Applies an event from a log that leads to `head`.
    #[inline]
    pub fn replay(&mut self, event: Event<'_>, head: u64) -> Result<()> {
        self.check(event, head).map(|()| self.apply(event, |_| 0.0))
    }

    /// Refuses an event that no writer would have logged here.
    #[inline]
    pub fn check(&self, event: Event<'_>, head: u64) -> Result<()> {
        let episodes = &self.index.episodes;
        let is_possible = match event {
            Event::Steps { count, .. } | Event::Skip { count } => {
                (1..=head.saturating_sub(episodes.head)).contains(&count)
            }
            Event::Remove { age } => (1..=episodes.head).contains(&age),
            Event::Open { stream, .. } | Event::Break { stream } => {
                episodes.open_episode(stream).is_none()
            }
            Event::End { stream, .. } | Event::Discard { stream } => {
                episodes.open_episode(stream).is_some()
            }
            Event::Describe { age, count, .. } => count <= age && age <= episodes.next_episode,
            Event::SkipFinals { count } => count <= head.saturating_sub(episodes.next_final_row),
            Event::Restate(restated) => {
                let ids = sorted_set(restated.open.iter().map(|open| open.1));
                restated.next_final_row <= restated.head
                    && restated.next_episode <= 4 * MAX_STEPS
                    && restated.head <= episodes.oldest
                    && restated.open.is_sorted_by(|a, b| a.0 < b.0)
                    && ids.len() == restated.open.len()
                    && ids.last().is_none_or(|&id| id < restated.next_episode)
            }
        };
        if !is_possible {
            bail!(Corrupt, "its episode log has an impossible entry at step {}", episodes.head);
        }
        Ok(())
    }

    /// `priority_at` gives the priority of each step of an [`Event::Steps`].
    #[inline]
    pub fn apply(&mut self, event: Event<'_>, priority_at: impl Fn(usize) -> f32) {
        let index = &mut self.index;
        match event {
            Event::Steps { stream, count, has_next } => {
                index.append(stream, count, has_next, priority_at);
            }
            Event::End { stream, end } => {
                let id = self.dead_ends.as_ref().and_then(|_| index.episodes.open_episode(stream));
                index.end(stream, end);
                if let Some((id, steps)) = id.zip(self.dead_ends.as_mut()) {
                    steps.extend(index.episodes.dead_end_of(id));
                }
                let finals = index.episodes.next_final_row;
                if finals >= self.final_marks.back().map_or(0, |mark| mark.1) + FINALS_PER_MARK {
                    self.final_marks.push_back((index.episodes.head, finals));
                }
            }
            Event::Discard { stream } => index.discard(stream),
            Event::Describe { age, count, attributes } => {
                let first = index.episodes.next_episode.saturating_sub(age);
                index.describe(first..first.saturating_add(count), attributes);
            }
            Event::SkipFinals { count } => index.episodes.next_final_row += count,
            Event::Skip { count } => index.episodes.skip(count),
            Event::Remove { age } => index.remove(index.episodes.head - age),
            Event::Open { stream, is_clipped, has_next } => {
                index.open(stream, is_clipped, has_next)
            }
            Event::Break { stream } => index.episodes.break_stream(stream),
            Event::Restate(restated) => {
                restated.open.iter().for_each(|&(stream, id, next)| index.reopen(stream, id, next));
                index.episodes.head = restated.head;
                index.episodes.next_episode = restated.next_episode;
                index.episodes.next_final_row = restated.next_final_row;
            }
        }
    }

    /// A final row before which none belongs to a live step, if that has moved on.
    #[inline]
    pub fn newly_unneeded_finals(&mut self) -> Option<u64> {
        let oldest = self.index.episodes.oldest;
        let marks = std::iter::from_fn(|| self.final_marks.pop_front_if(|mark| mark.0 <= oldest));
        marks.last().map(|mark| mark.1)
    }
}
