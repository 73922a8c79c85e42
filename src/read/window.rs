//! Which steps belong to each sample: its slice or n-step window, its stacks, and what follows.

use crate::column::NO_ROW;
use crate::data::memory;
use crate::error::Result;
use crate::index::{End, Episodes, Rule};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Span {
    /// One step as it was written.
    Stored,
    Transition,
    NStep {
        steps: u32,
        gamma: f64,
        sums_rewards: bool,
    },
    Slice {
        len: u32,
        pad: bool,
        is_across_episodes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub span: Span,
    /// The depth of observation stacks.
    pub stack: Option<u32>,
    pub pads_stack_with_zeros: bool,
    /// Whether stored steps have next values even if no write has given any.
    pub always_has_next: bool,
}

impl Window {
    pub const STORED: Self = Self {
        span: Span::Stored,
        stack: None,
        pads_stack_with_zeros: false,
        always_has_next: false,
    };
}

/// Where the next values of a list of steps are.
#[derive(Debug, Default)]
pub(super) struct Successors {
    /// [`NO_ROW`] where the values are in one of the other two.
    pub steps: Vec<u64>,
    /// Final rows; empty if none is needed.
    pub finals: Vec<u64>,
    /// A position, and the stream whose pending values go there.
    pub pending: Vec<(usize, u32)>,
    /// A position whose step ends its episode.
    pub ends: Vec<(usize, End)>,
}

impl Successors {
    pub fn of(steps: &[u64], episodes: &Episodes) -> Result<Self> {
        let directly = |&step: &u64| step + u64::from(episodes.is_followed_directly(step));
        let (mut following, mut lasts) = (memory::collect(steps.iter().map(directly))?, Vec::new());
        for (position, (next, &step)) in following.iter_mut().zip(steps).enumerate() {
            if *next != step {
                continue;
            }
            match episodes.following(step) {
                Some(later) => *next = later,
                None => {
                    episodes.prefetch_membership(step);
                    memory::push(&mut lasts, position)?;
                }
            }
        }
        let mut found = Self { steps: following, ..Self::default() };
        for position in lasts {
            let episode = episodes.episode(episodes.episode_of(steps[position]));
            if let Some(end) = episodes.end_of(episode) {
                memory::push(&mut found.ends, (position, end))?;
            }
            if !episode.outline.has_next {
                continue;
            }
            found.steps[position] = NO_ROW;
            if episode.outline.end.is_none() {
                memory::push(&mut found.pending, (position, episode.stream))?;
                continue;
            }
            if found.finals.is_empty() {
                found.finals = memory::collect(std::iter::repeat_n(NO_ROW, steps.len()))?;
            }
            found.finals[position] = episodes.final_row(episode);
        }
        Ok(found)
    }

    /// The same values as the newest frames of stacks, given the stacks of the steps themselves.
    pub fn stacked(&self, stacks: &[u64], depth: usize) -> Result<Self> {
        let mut steps = memory::with_capacity(stacks.len())?;
        for (stack, &next) in stacks.chunks_exact(depth).zip(&self.steps) {
            steps.extend(stack[1..].iter().chain([&next]));
        }
        let mut finals = memory::with_capacity(self.finals.len() * depth)?;
        for &row in &self.finals {
            finals.extend(std::iter::repeat_n(NO_ROW, depth - 1).chain([row]));
        }
        let newest = |&(position, stream): &(usize, u32)| ((position + 1) * depth - 1, stream);
        let pending = memory::collect(self.pending.iter().map(newest))?;
        Ok(Self { steps, finals, pending, ends: Vec::new() })
    }
}

/// `len` entries for each start: the usable steps of its episode or stream from there on, then
/// [`NO_ROW`].
pub(super) fn runs_from(
    starts: &[u64],
    len: u32,
    (rule, only): (&Rule, Option<&Vec<u64>>),
    episodes: &Episodes,
) -> Result<Vec<u64>> {
    starts.iter().for_each(|&start| episodes.prefetch_membership(start));
    let mut steps = memory::with_capacity(starts.len() * len as usize)?;
    for &start in starts {
        let (mut place, mut left) = (Some(episodes.stretch_of(start)), len);
        while let Some((stretch, index)) = place {
            let (id, episode) = (stretch.episode, episodes.episode(stretch.episode));
            let count = (stretch.first + rule.usable(&stretch.outline) - index).min(left);
            episodes.for_each_run(episode, index..index + count, |run| steps.extend(run));
            left -= count;
            let runs_on = rule.is_across_episodes && left > 0;
            let next = runs_on.then(|| episodes.next_among(id, only)).flatten();
            place = next.and_then(|next| episodes.stretches_at(next, 0..1).next()).zip(Some(0));
        }
        steps.extend(std::iter::repeat_n(NO_ROW, left as usize));
    }
    Ok(steps)
}

/// `depth` entries for each step: those before it in its episode, oldest first, then itself.
pub(super) fn stacks(
    steps: &[u64],
    depth: u32,
    pads_with_zeros: bool,
    all: &Episodes,
) -> Result<Vec<u64>> {
    steps.iter().for_each(|&step| all.prefetch_membership(step));
    let mut stacks = memory::with_capacity(steps.len() * depth as usize)?;
    for &step in steps {
        if step == NO_ROW {
            stacks.extend(std::iter::repeat_n(NO_ROW, depth as usize));
            continue;
        }
        let (id, index) = all.place_of(step);
        let episode = all.episode(id);
        let padding = if pads_with_zeros { NO_ROW } else { all.step_at(episode, 0) };
        let earlier = |back| index.checked_sub(back).map_or(padding, |i| all.step_at(episode, i));
        stacks.extend((0..depth).rev().map(earlier));
    }
    Ok(stacks)
}
