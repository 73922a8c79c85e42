//! A queue's steps that none of its samplers can draw, and that would take up its room for good.
//!
//! A *dead end* is the last step of an episode that ended without terminating, and has no next
//! observation. It is no transition, but slices and windows that leave next values out do draw it.
//! So the samplers decide, and a queue that has none keeps it.

use std::sync::{Arc, Weak};

use super::episodes::LoggedEpisodes;
use super::steps::StoredSteps;
use crate::index::Rule;
use crate::storage::Rows;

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

impl Consumers {
    pub fn add(&mut self, consumer: &Arc<Consumer>) {
        self.all.retain(|consumer| consumer.strong_count() > 0);
        self.all.push(Arc::downgrade(consumer));
        self.verdict = None;
    }

    /// Returns how many it has removed.
    pub fn remove_dead_ends(&mut self, episodes: &mut LoggedEpisodes, stored: &StoredSteps) -> u64 {
        let (verdict, known) = (self.verdict(stored), episodes.index.dead_ends.take());
        if verdict == Verdict::Keep {
            return 0;
        }
        let all = &episodes.index.episodes;
        let search = || all.iter().filter_map(|(id, _)| all.dead_end_of(id)).collect();
        let (mut steps, live) = (known.unwrap_or_else(search), all.live_steps);
        steps.retain(|&step| {
            let all = &episodes.index.episodes;
            if !all.is_live(step) {
                return false;
            }
            let must_wait =
                verdict == Verdict::RemoveLast && all.live_len(all.episode_of(step)) > 1;
            if !must_wait {
                episodes.remove(step);
            }
            must_wait
        });
        episodes.index.dead_ends = Some(steps);
        live - episodes.live_steps()
    }

    fn verdict(&mut self, stored: &StoredSteps) -> Verdict {
        let (count, layout) = (self.all.len(), stored.versions().layout);
        self.all.retain(|consumer| consumer.strong_count() > 0);
        if let Some((known, _)) = self.verdict.filter(|v| v.1 == layout && self.all.len() == count)
        {
            return known;
        }
        let rule = |consumer: &Weak<Consumer>| consumer.upgrade()?(stored.rows()?);
        let rules: Vec<Rule> = self.all.iter().filter_map(rule).collect();
        let found = if rules.is_empty() || rules.iter().any(|rule| !rule.needs_next) {
            Verdict::Keep
        } else if rules.iter().any(Rule::looks_ahead) {
            Verdict::RemoveLast
        } else {
            Verdict::Remove
        };
        self.verdict.insert((found, layout)).0
    }
}
