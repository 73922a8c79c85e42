//! Which steps of an episode a sampler may draw.

use std::ops::Range;

use super::episodes::{Episodes, Outline};
use super::stretch::Stretch;

/// What a sampler needs around a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rule {
    /// Earlier steps that must be live, unless the episode starts sooner.
    pub behind: u32,
    /// Later steps that must be live, unless the episode ends sooner.
    pub ahead: u32,
    /// The same while the newest step has no next values, which the one after it will give.
    pub ahead_without_next: u32,
    /// Steps from the drawn one on.
    pub span: u32,
    /// Only steps whose position in their episode is a multiple of this are drawn.
    pub stride: u32,
    /// Whether the span may pass the end of an ended episode, once, if nothing else reaches it.
    pub allows_short: bool,
    /// Whether each of those steps must have a next observation.
    pub needs_next: bool,
    /// Whether the span runs on into the following episodes of the stream.
    pub is_across_episodes: bool,
    /// Whether the span is all of an ended episode, which has lost no step.
    pub is_whole: bool,
}

impl Rule {
    pub const ANY_STEP: Self = Self {
        behind: 0,
        ahead: 0,
        ahead_without_next: 0,
        span: 1,
        stride: 1,
        allows_short: false,
        needs_next: false,
        is_across_episodes: false,
        is_whole: false,
    };

    #[inline]
    pub(super) fn first_start(&self, episode: &Outline) -> u32 {
        if episode.is_clipped { self.behind } else { 0 }
    }

    /// How many of the episode's live steps a sample may use.
    #[inline]
    pub fn usable(&self, episode: &Outline) -> u32 {
        let is_whole = episode.has_next || episode.end.is_some_and(|end| end.terminated);
        episode.len.saturating_sub(u32::from(self.needs_next && !is_whole))
    }

    /// How many of them a span may cover. Padding must not stand for steps that have been removed,
    /// or are still to come.
    #[inline]
    pub(super) fn ready(&self, episode: &Outline) -> u32 {
        let ahead = if episode.has_next { self.ahead } else { self.ahead_without_next };
        let ahead = if episode.end.is_some() { 0 } else { ahead };
        self.usable(episode).min(episode.len.saturating_sub(ahead))
    }

    /// The indexes, among the episode's live steps, at which a sample fits, whatever the stride.
    #[inline]
    pub(super) fn starts(&self, episode: &Outline) -> Range<u32> {
        if self.is_whole {
            let is_whole = episode.end.is_some() && !episode.is_clipped;
            return 0..self.usable(episode).min(is_whole.into());
        }
        let first = self.first_start(episode);
        let available = self.ready(episode).saturating_sub(first);
        let count = match self.allows_short && episode.end.is_some() {
            true => available.saturating_sub(self.span).saturating_add(self.stride).min(available),
            false => (available + 1).saturating_sub(self.span),
        };
        first..first + count
    }

    /// Whether a sample fits at a live step, whatever the stride.
    pub fn allows(&self, step: u64, all: &Episodes) -> bool {
        let (stretch, index) = all.stretch_of(step);
        self.starts(&stretch.outline).contains(&(index - stretch.first))
    }

    /// The first index from `index` on that the stride allows in `stretch`.
    #[inline]
    pub(super) fn first_at_stride(&self, stretch: &Stretch, index: u32, all: &Episodes) -> u32 {
        if self.stride == 1 {
            return index;
        }
        let position =
            all.position_at(stretch.episode, stretch.first).wrapping_add(index - stretch.first);
        index.saturating_add((self.stride - position % self.stride) % self.stride)
    }

    /// Whether drawing a step depends on those after the next.
    pub fn looks_ahead(&self) -> bool {
        self.span > 1 || self.ahead_without_next > 0 || self.is_whole
    }
}

impl Default for Rule {
    fn default() -> Self {
        Self::ANY_STEP
    }
}
