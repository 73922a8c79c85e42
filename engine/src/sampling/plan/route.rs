//! Routes: how the steps that an array needs follow from the drawn ones.

use std::iter::repeat_n;

use crate::index::{Episodes, Rule};
use crate::model::{End, Result, memory};
use crate::sampling::goals::Goal;
use crate::storage::NO_ROW;

/// A route's place in its plan. It comes after those that it starts from.
pub(in crate::sampling) type RouteId = usize;

pub(in crate::sampling) const DRAWN: RouteId = 0;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::sampling) enum Route {
    Drawn,
    /// Each step becomes several.
    Along(RouteId, Axis),
    /// The last real step of each lookahead.
    Horizon(RouteId),
    /// The step whose next achieved goal is each step's new goal.
    Relabel(RouteId),
    /// The step that is each one's goal, and the goal's place among the sampler's.
    Goal(RouteId, Goal, usize),
    /// Where each step's next values and flags are.
    Next(RouteId),
    /// Each stack without its oldest frame, and with its step's next value as the newest.
    NextStack {
        stacks: RouteId,
        next: RouteId,
    },
}

/// Offsets from a step. Slices, lookaheads, windows and stacks differ only in this.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::sampling) struct Axis {
    /// Consecutive offsets, as the first and how many there are.
    pub offsets: Vec<(i64, u32)>,
    /// Whether the episode's first or last step stands for those outside it, and not zeros.
    pub pads_with_edge: bool,
    /// Whether a last step that has no next values counts as outside.
    pub needs_next: bool,
    /// Whether offsets past the episode's end go on into those that follow on its stream.
    pub crosses_episodes: bool,
    pub has_mask: bool,
}

/// Where a route leads for one batch, cell by cell.
#[derive(Debug, Default)]
pub(in crate::sampling) struct Located {
    /// [`NO_ROW`] for padding, and where the values are in one of the next two.
    pub steps: Vec<u64>,
    /// Final rows; empty if none is needed.
    pub finals: Vec<u64>,
    /// A cell, and the stream whose pending values go there.
    pub pending: Vec<(usize, u32)>,
    /// A cell whose step ends its episode.
    pub ends: Vec<(usize, End)>,
    /// For an axis that has one, 1 where the step is real; for a goal, where it is its own.
    pub mask: Vec<u8>,
}

impl From<Vec<u64>> for Located {
    fn from(steps: Vec<u64>) -> Self {
        Self { steps, ..Self::default() }
    }
}

impl Axis {
    pub fn from_offsets(offsets: &[i64]) -> Self {
        let runs = offsets.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        Self { offsets: runs.map(|run| (run[0], run.len() as u32)).collect(), ..Self::default() }
    }

    pub fn consecutive(first: i64, count: usize) -> Self {
        Self { offsets: vec![(first, count as u32)], ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.offsets.iter().map(|run| run.1 as usize).sum()
    }

    /// `only` has the episodes that it may cross into.
    pub fn locate(
        &self,
        origins: &[u64],
        all: &Episodes,
        only: Option<&Vec<u64>>,
    ) -> Result<Located> {
        origins.iter().for_each(|&origin| all.prefetch_membership(origin));
        origins
            .iter()
            .filter(|&&origin| origin != NO_ROW)
            .for_each(|&o| all.prefetch_episode_of(o));
        let (len, rule) = (self.len(), Rule { needs_next: self.needs_next, ..Rule::ANY_STEP });
        let mut steps = memory::with_capacity(origins.len() * len)?;
        let mut mask = memory::zeroed(if self.has_mask { origins.len() * len } else { 0 })?;
        for &origin in origins {
            if origin == NO_ROW {
                steps.extend(repeat_n(NO_ROW, len));
                continue;
            }
            let (stretch, index) = all.stretch_of(origin);
            let episode = all.episode(stretch.episode);
            let (first, end) = (stretch.first, stretch.first + rule.usable(&stretch.outline));
            let padding =
                |edge| if self.pads_with_edge { all.step_at(episode, edge) } else { NO_ROW };
            for &(offset, count) in &self.offsets {
                let (start, stop) =
                    (offset.saturating_add(index.into()), steps.len() + count as usize);
                let before = i64::from(first).saturating_sub(start).clamp(0, count.into());
                if before > 0 {
                    steps.extend(repeat_n(padding(first), before as usize));
                }
                let [from, to] = [start, start.saturating_add(count.into())]
                    .map(|index| index.clamp(first.into(), end.into()) as u32);
                let real = steps.len()..steps.len() + (to - from) as usize;
                mask.get_mut(real).into_iter().for_each(|mask| mask.fill(1));
                all.for_each_run(episode, from..to, |run| steps.extend(run));

                let mut id = stretch.episode;
                while self.crosses_episodes
                    && steps.len() < stop
                    && let Some(next) = all.next_among(id, only)
                    && let Some(stretch) = all.stretches_at(next, 0..1).next()
                {
                    let count = rule.usable(&stretch.outline).min((stop - steps.len()) as u32);
                    all.for_each_run(all.episode(next), 0..count, |run| steps.extend(run));
                    id = next;
                }
                if steps.len() < stop {
                    steps.resize(stop, padding(end.saturating_sub(1).max(first)));
                }
            }
        }
        Ok(Located { mask, ..steps.into() })
    }
}

/// The real steps of a lookahead, which has its padding last.
#[inline]
pub(in crate::sampling) fn real_len(lookahead: &[u64]) -> usize {
    lookahead.partition_point(|&step| step != NO_ROW)
}

impl Located {
    pub fn horizons(&self, len: usize) -> Result<Self> {
        let last = |lookahead: &[u64]| lookahead[real_len(lookahead).saturating_sub(1)];
        memory::collect(self.steps.chunks_exact(len).map(last)).map(Self::from)
    }

    pub fn next(&self, episodes: &Episodes) -> Result<Self> {
        let steps = &self.steps;
        let (following, lasts) = episodes.following_each(steps)?;
        let mut found = Self::from(following);
        for cell in lasts {
            let episode = episodes.episode(episodes.episode_of(steps[cell]));
            if let Some(end) = episodes.end_of(episode) {
                memory::push(&mut found.ends, (cell, end))?;
            }
            if !episode.outline.has_next {
                continue;
            }
            found.steps[cell] = NO_ROW;
            if episode.outline.end.is_none() {
                memory::push(&mut found.pending, (cell, episode.stream))?;
                continue;
            }
            if found.finals.is_empty() {
                found.finals = memory::collect(repeat_n(NO_ROW, steps.len()))?;
            }
            found.finals[cell] = episodes.final_row(episode);
        }
        Ok(found)
    }

    /// These next values as the newest frames of stacks, given the stacks of the steps themselves.
    pub fn after_stacks(&self, stacks: &[u64], depth: usize) -> Result<Self> {
        let mut steps = memory::with_capacity(stacks.len())?;
        for (stack, &next) in stacks.chunks_exact(depth).zip(&self.steps) {
            steps.extend(stack[1..].iter().chain([&next]));
        }
        let mut finals = memory::with_capacity(self.finals.len() * depth)?;
        for &row in &self.finals {
            finals.extend(repeat_n(NO_ROW, depth - 1).chain([row]));
        }
        let newest = |&(cell, stream): &(usize, u32)| ((cell + 1) * depth - 1, stream);
        let pending = memory::collect(self.pending.iter().map(newest))?;
        Ok(Self { finals, pending, ..steps.into() })
    }
}
