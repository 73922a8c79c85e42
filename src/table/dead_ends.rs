//! A queue's steps that none of its samplers can draw, and that would take up its room for good.
//!
//! A *dead end* is the last step of an episode that ended without terminating, and has no next
//! observation. It is no transition, but slices and windows that leave next values out do draw it.
//! So the samplers decide, and a queue that has none keeps it.

use std::sync::{Arc, Weak};

use super::gate::Side;
use super::state::TableState;
use crate::index::Rule;
use crate::rows::Rows;

/// Gives the rule by which a sampler draws from such rows, if it can.
pub(crate) type Consumer = dyn Fn(&Rows) -> Option<Rule> + Send + Sync;

#[derive(Default)]
pub(super) struct Consumers {
    all: Vec<Weak<Consumer>>,
    /// What they do with dead ends, and the layout version that this holds for.
    verdict: Option<(Verdict, u64)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Keep,
    Remove,
    /// Removing one sooner would break off the slices or windows of the steps before it.
    RemoveLast,
}

impl TableState {
    pub fn add_consumer(&mut self, consumer: &Arc<Consumer>) {
        if self.is_consumed_queue() || self.settings.needs_every_step_sampled() {
            self.consumers.all.retain(|consumer| consumer.strong_count() > 0);
            self.consumers.all.push(Arc::downgrade(consumer));
            self.consumers.verdict = None;
        }
    }

    /// Removes the dead ends that no write has, since they came before the samplers.
    pub fn prepare_batch(&mut self) {
        if self.remove_dead_ends() {
            self.settle();
        }
    }

    /// Returns whether there were any, in which case the table must be settled.
    #[inline]
    pub(super) fn remove_dead_ends(&mut self) -> bool {
        !self.consumers.all.is_empty() && self.look_for_dead_ends()
    }

    fn look_for_dead_ends(&mut self) -> bool {
        let verdict = self.verdict();
        let known = self.timeline.dead_ends.take();
        if verdict == Verdict::Keep {
            return false;
        }
        let all = self.episodes();
        let search = || all.iter().filter_map(|(id, _)| all.dead_end_of(id)).collect();
        let (mut steps, live) = (known.unwrap_or_else(search), all.live_steps);
        steps.retain(|&step| {
            let all = self.episodes();
            if !all.is_live(step) {
                return false;
            }
            let must_wait =
                verdict == Verdict::RemoveLast && all.live_len(all.episode_of(step)) > 1;
            if !must_wait {
                self.remove(step);
            }
            must_wait
        });
        self.timeline.dead_ends = Some(steps);
        // To the limiter they were never written.
        let removed = live - self.episodes().live_steps;
        self.flow.inserted = self.flow.inserted.saturating_sub(removed);
        if removed > 0 {
            self.wake(Side::Writers);
        }
        removed > 0
    }

    fn verdict(&mut self) -> Verdict {
        let (Consumers { all, verdict }, layout) = (&mut self.consumers, self.versions.layout);
        let count = all.len();
        all.retain(|consumer| consumer.strong_count() > 0);
        if let Some((known, _)) = verdict.filter(|known| known.1 == layout && all.len() == count) {
            return known;
        }
        let rule = |consumer: &Weak<Consumer>| consumer.upgrade()?(self.rows.as_ref()?);
        let rules: Vec<Rule> = all.iter().filter_map(rule).collect();
        let found = if rules.is_empty() || rules.iter().any(|rule| !rule.needs_next) {
            Verdict::Keep
        } else if rules.iter().any(Rule::looks_ahead) {
            Verdict::RemoveLast
        } else {
            Verdict::Remove
        };
        *verdict = Some((found, layout));
        found
    }
}
