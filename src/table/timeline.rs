//! Applies events to the index, whether they come from a write or from the log.

use std::collections::VecDeque;

use crate::index::Index;
use crate::journal::Event;

const FINALS_PER_MARK: u64 = 16;

#[derive(Default)]
pub(crate) struct Timeline {
    pub index: Index,
    /// A head, and how many final rows there were at that head.
    final_marks: VecDeque<(u64, u64)>,
}

impl Timeline {
    /// `priority_at` gives the priority of each step of an [`Event::Steps`].
    #[inline]
    pub fn apply(&mut self, event: Event<'_>, priority_at: impl Fn(usize) -> f32) {
        let index = &mut self.index;
        match event {
            Event::Steps { stream, count, has_next } => {
                index.append(stream, count, has_next, priority_at);
            }
            Event::End { stream, end } => {
                index.end(stream, end);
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
