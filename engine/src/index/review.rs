//! Keeping a view up to date where an episode's members are not one range: steps have been
//! removed from its middle, or there is a stride.
//!
//! Whether a step can be drawn depends only on those within its reach, so a change is followed by
//! looking again at the steps near it.

use std::ops::Range;

use super::episodes::Episodes;
use super::priorities::Priorities;
use super::view::View;

impl View {
    /// Whether changes to the episode must be followed by [`Self::review`].
    #[inline]
    pub(super) fn needs_review(&self, id: u64, episodes: &Episodes) -> bool {
        let rule = &self.key.rule;
        rule.stride > 1
            || (episodes.is_any_broken() && (rule.is_across_episodes || episodes.is_broken(id)))
    }

    /// Follows a change to the episode's steps at `changed`.
    pub(super) fn review(
        &mut self,
        (mut id, changed): (u64, Range<u32>),
        episodes: &Episodes,
        priorities: &Priorities,
    ) {
        let rule = self.key.rule;
        let back = rule.ahead_without_next.saturating_add(rule.span + 1);
        let ahead = rule.behind.saturating_add(rule.stride);
        if self.key.includes(id) {
            let near = changed.start.saturating_sub(back)..changed.end.saturating_add(ahead);
            self.review_steps(id, if rule.is_whole { 0..1 } else { near }, episodes, priorities);
        }
        let mut left = if rule.is_across_episodes { back.saturating_sub(changed.start) } else { 0 };
        while left > 0
            && let Some(previous) = episodes.previous_in_stream(id)
            && let Some(earlier) = self.key.last_included(previous, episodes)
        {
            let len = episodes.episode(earlier).outline.len;
            self.review_steps(earlier, len.saturating_sub(left)..len, episodes, priorities);
            (id, left) = (earlier, left.saturating_sub(len));
        }
    }

    fn review_steps(&mut self, id: u64, near: Range<u32>, all: &Episodes, priorities: &Priorities) {
        for stretch in all.stretches_at(id, near.clone()) {
            let (members, own) = (self.key.members_of(&stretch, all), stretch.indexes());
            let first = self.key.rule.first_at_stride(&stretch, own.start.max(near.start), all);
            for index in (first..own.end.min(near.end)).step_by(self.key.rule.stride as usize) {
                let step = all.step_at(all.episode(id), index);
                match (self.contains(step), members.contains(&index)) {
                    (false, true) => self.add(step..step + 1, priorities),
                    (true, false) => self.remove(step..step + 1),
                    _ => {}
                }
            }
        }
    }
}
