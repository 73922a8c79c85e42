//! Events: the one way in which episodes change, whether by a write or by replaying the log.

use super::Index;
use super::episodes::Outline;
use crate::model::{End, MAX_STEPS, Result, bail};

const FINALS_PER_MARK: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event<'a> {
    /// Steps join the stream's open episode, or open one. The last may have its next values.
    Steps {
        stream: u32,
        count: u64,
        has_next: bool,
    },
    End {
        stream: u32,
        end: End,
    },
    Discard {
        stream: u32,
    },
    /// Encoded attributes for `count` episodes, of which the first was opened `age` episodes ago.
    Describe {
        age: u64,
        count: u64,
        attributes: &'a [u8],
    },
    /// Final rows that belong to no episode, since `salvage` has left theirs out or a repack is
    /// under way.
    SkipFinals {
        count: u64,
    },
    /// Steps that belong to no episode, since a repack is under way.
    Skip {
        count: u64,
    },
    /// The step that is `age` before the head is removed.
    Remove {
        age: u64,
    },
    /// An episode that a repack has moved begins, with no steps yet.
    Open {
        stream: u32,
        is_clipped: bool,
        has_next: bool,
    },
    /// The stream's next episode does not follow its last.
    Break {
        stream: u32,
    },
    /// Steps of the stream's open episode that a repack has left behind.
    Omit {
        stream: u32,
        count: u32,
    },
    /// It counts only at the start of the log.
    Restate(&'a Restatement),
}

#[derive(Debug)]
pub(crate) struct Restatement {
    pub head: u64,
    pub next_episode: u64,
    pub next_final_row: u64,
    pub open: Vec<OpenEpisode>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenEpisode {
    pub stream: u32,
    pub id: u64,
    /// Whether its last step has its next values.
    pub has_next: bool,
    /// Of the step that is to come.
    pub position: u32,
}

impl Index {
    /// For replaying a log, of whose steps those before `oldest` are only counted.
    pub fn starting_at(oldest: u64) -> Self {
        let mut index = Self::default();
        index.episodes.oldest = oldest;
        index
    }

    /// Applies an event from a log that leads to `head`.
    #[inline]
    pub fn replay(&mut self, event: Event<'_>, head: u64) -> Result<()> {
        self.check(event, head).map(|()| self.apply(event, |_| 0.0))
    }

    /// Refuses an event that no writer would have logged here.
    #[inline]
    pub fn check(&self, event: Event<'_>, head: u64) -> Result<()> {
        let episodes = &self.episodes;
        let is_possible = match event {
            Event::Steps { count, .. } | Event::Skip { count } => {
                (1..=head.saturating_sub(episodes.head)).contains(&count)
            }
            Event::Remove { age } => (1..=episodes.head).contains(&age),
            Event::Open { stream, .. } | Event::Break { stream } => {
                episodes.open_episode(stream).is_none()
            }
            Event::End { stream, .. } | Event::Discard { stream } | Event::Omit { stream, .. } => {
                episodes.open_episode(stream).is_some()
            }
            Event::Describe { age, count, .. } => count <= age && age <= episodes.next_episode,
            Event::SkipFinals { count } => count <= head.saturating_sub(episodes.next_final_row),
            Event::Restate(restated) => {
                let ids =
                    std::collections::BTreeSet::from_iter(restated.open.iter().map(|open| open.id));
                restated.next_final_row <= restated.head
                    && restated.next_episode <= 4 * MAX_STEPS
                    && restated.head <= episodes.oldest
                    && restated.open.is_sorted_by(|a, b| a.stream < b.stream)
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
    #[inline(always)]
    pub fn apply(&mut self, event: Event<'_>, priority_at: impl Fn(usize) -> f32) {
        match event {
            Event::Steps { stream, count, has_next } => {
                self.append(stream, count, has_next, priority_at);
            }
            Event::End { stream, end } => {
                let id = self.dead_ends.as_ref().and_then(|_| self.episodes.open_episode(stream));
                self.end(stream, end);
                if let Some((id, steps)) = id.zip(self.dead_ends.as_mut()) {
                    steps.extend(self.episodes.dead_end_of(id));
                }
                let finals = self.episodes.next_final_row;
                if finals >= self.final_marks.back().map_or(0, |mark| mark.1) + FINALS_PER_MARK {
                    self.final_marks.push_back((self.episodes.head, finals));
                }
            }
            Event::Discard { stream } => self.discard(stream),
            Event::Describe { age, count, attributes } => {
                let first = self.episodes.next_episode.saturating_sub(age);
                self.episodes.describe(first..first.saturating_add(count), attributes);
            }
            Event::SkipFinals { count } => self.episodes.next_final_row += count,
            Event::Skip { count } => self.episodes.skip(count),
            Event::Remove { age } => self.remove(self.episodes.head - age),
            Event::Open { stream, is_clipped, has_next } => {
                let outline = Outline { has_next, is_clipped, ..Outline::default() };
                self.episodes.open(stream, self.episodes.next_episode, outline, 0);
            }
            Event::Omit { stream, count } => self.episodes.omit(stream, count),
            Event::Break { stream } => self.episodes.break_stream(stream),
            Event::Restate(restated) => {
                for &OpenEpisode { stream, id, has_next, position } in &restated.open {
                    let outline = Outline { has_next, is_clipped: true, ..Outline::default() };
                    self.episodes.open(stream, id, outline, position);
                }
                self.episodes.head = restated.head;
                self.episodes.next_episode = restated.next_episode;
                self.episodes.next_final_row = restated.next_final_row;
            }
        }
    }

    /// A final row before which none belongs to a live step, if that has moved on.
    #[inline]
    pub fn newly_unneeded_finals(&mut self) -> Option<u64> {
        let oldest = self.episodes.oldest;
        let marks = std::iter::from_fn(|| self.final_marks.pop_front_if(|mark| mark.0 <= oldest));
        marks.last().map(|mark| mark.1)
    }
}
