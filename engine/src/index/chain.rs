//! Views whose slices run on from one episode into the next of its stream.
//!
//! An episode's members are still one range, but where it ends depends on the episodes after it.

use std::ops::Range;

use super::episodes::{Episodes, Outline};
use super::priorities::Priorities;
use super::stretch::Stretch;
use super::view::{View, ViewKey};

impl ViewKey {
    /// The start of the episode that slices run on into.
    fn sequel(&self, stretch: &Stretch, episodes: &Episodes) -> Option<Stretch> {
        let Stretch { episode, outline, is_broken_off, .. } = stretch;
        let is_whole = !is_broken_off && self.rule.usable(outline) == outline.len;
        let next = is_whole.then(|| episodes.next_among(*episode, self.only.as_deref()))??;
        episodes.stretches_at(next, 0..1).next()
    }

    /// `id`, or else the nearest episode before it on its stream that may be drawn.
    pub(super) fn last_included(&self, id: u64, episodes: &Episodes) -> Option<u64> {
        std::iter::successors(Some(id), |&id| episodes.previous_in_stream(id))
            .find(|&id| self.includes(id))
    }

    /// The indexes of the stretch's steps that can be drawn.
    pub(super) fn members_in_chain(&self, stretch: &Stretch, episodes: &Episodes) -> Range<u32> {
        let (mut reach, mut last) = (0, *stretch);
        while reach < self.rule.span
            && let Some(next) = self.sequel(&last, episodes)
        {
            reach += self.rule.ready(&next.outline).min(self.rule.span);
            last = next;
        }
        self.members_with(&stretch.outline, reach)
    }

    /// `reach` counts the usable steps after the episode, or at least a slice's worth of them.
    fn members_with(&self, outline: &Outline, reach: u32) -> Range<u32> {
        let (first, usable) = (self.rule.first_start(outline), self.rule.ready(outline));
        first..usable.saturating_sub((self.rule.span - 1).saturating_sub(reach)).max(first)
    }
}

impl View {
    /// Follows a change to the end of a stream, whose last episode in the view is now `id`. `unchanged` of that
    /// episode's steps were usable before and still are.
    pub(super) fn follow_stream(
        &mut self,
        (mut id, mut unchanged): (u64, u32),
        episodes: &Episodes,
        priorities: &Priorities,
    ) {
        let (span, mut reach) = (self.key.rule.span, 0);
        loop {
            let episode = episodes.episode(id);
            let members = self.key.members_with(&episode.outline, reach);
            let is_member = |index: &u32| self.contains(episodes.step_at(episode, *index));
            let added = members.clone().rev().take_while(|index| !is_member(index)).count() as u32;
            let gone = (members.end..episode.outline.len).take_while(is_member).count() as u32;
            episodes.for_each_run(episode, members.end - added..members.end, |steps| {
                self.add(steps, priorities)
            });
            episodes
                .for_each_run(episode, members.end..members.end + gone, |steps| self.remove(steps));

            let earlier = episodes.previous_in_stream(id).filter(|_| unchanged < span - 1);
            let earlier = earlier.and_then(|earlier| self.key.last_included(earlier, episodes));
            let runs_on = |&id: &u64| self.key.sequel(&episodes.whole(id), episodes).is_some();
            let Some(earlier) = earlier.filter(runs_on) else { return };
            reach = reach.saturating_add(self.key.rule.ready(&episode.outline));
            unchanged = unchanged.saturating_add(episodes.episode(earlier).outline.len);
            id = earlier;
        }
    }

    /// Follows an eviction, after which the first steps of the episode lack their frame stacks.
    pub(super) fn follow_eviction(&mut self, id: u64, episodes: &Episodes) {
        let episode = episodes.episode(id);
        let first = self.key.rule.first_start(&episode.outline).min(episode.outline.len);
        episodes.for_each_run(episode, 0..first, |steps| self.remove(steps));
    }
}
