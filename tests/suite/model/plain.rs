//! A table as plainly as it can be written: a list of every step ever added, searched in full.

use std::collections::{BTreeMap, BTreeSet};

use replaydb::EndReason;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub episode: usize,
    /// The contents of the observation are a function of this tag.
    pub observation: u64,
    pub next: Option<u64>,
    /// A tag like the observation. This and the reward are mutable.
    pub state: u64,
    pub reward: f32,
    pub terminated: bool,
    pub truncated: bool,
    pub priority: f32,
    pub is_live: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    /// Live or not.
    pub steps: Vec<usize>,
    pub end: Option<EndReason>,
    pub label: Option<i64>,
    /// The next on its stream.
    pub sequel: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub steps: Vec<Step>,
    pub episodes: Vec<Episode>,
    /// Each stream's latest episode.
    latest: BTreeMap<u32, usize>,
    pub fillers_due: BTreeSet<u32>,
    pub capacity: usize,
    largest_priority: f32,
    pub next_was_given: bool,
}

impl Model {
    pub fn new(capacity: usize) -> Self {
        let (steps, episodes, latest, fillers_due) = Default::default();
        Self {
            steps,
            episodes,
            latest,
            fillers_due,
            capacity,
            largest_priority: 1.0,
            next_was_given: false,
        }
    }

    pub fn live(&self) -> Vec<usize> {
        (0..self.steps.len()).filter(|&step| self.steps[step].is_live).collect()
    }

    pub fn live_steps_of(&self, episode: usize) -> Vec<usize> {
        self.episodes[episode].steps.iter().copied().filter(|&s| self.steps[s].is_live).collect()
    }

    fn open_episode(&self, stream: u32) -> Option<usize> {
        self.latest.get(&stream).copied().filter(|&episode| self.episodes[episode].end.is_none())
    }

    /// What the stream's next observation has been announced to be.
    pub fn announced(&self, stream: u32) -> Option<u64> {
        self.steps[*self.episodes[self.open_episode(stream)?].steps.last()?].next
    }

    /// `steps` have their priorities, or NaN for the default.
    pub fn write(&mut self, stream: u32, steps: &[Step]) {
        self.fillers_due.remove(&stream);
        for step in steps {
            if self.announced(stream).is_some_and(|next| next != step.observation) {
                self.cut(stream);
            }
            let episode = self.open_episode(stream).unwrap_or_else(|| {
                self.episodes.push(Episode::default());
                self.episodes.len() - 1
            });
            if let Some(earlier) = self.latest.insert(stream, episode).filter(|&e| e != episode) {
                self.episodes[earlier].sequel = Some(episode);
            }
            self.episodes[episode].steps.push(self.steps.len());
            self.episodes[episode].end = match (step.terminated, step.truncated) {
                (true, _) => Some(EndReason::Terminated),
                (_, true) => Some(EndReason::Truncated),
                _ => None,
            };
            self.largest_priority = self.largest_priority.max(step.priority);
            let priority =
                if step.priority.is_nan() { self.largest_priority } else { step.priority };
            self.next_was_given |= step.next.is_some();
            self.steps.push(Step { episode, priority, ..step.clone() });
        }
        self.resize(self.capacity);
    }

    pub fn resize(&mut self, capacity: usize) {
        self.capacity = capacity;
        let live = self.live();
        live.iter().rev().skip(self.capacity).for_each(|&step| self.steps[step].is_live = false);
    }

    pub fn cut(&mut self, stream: u32) {
        if let Some(episode) = self.open_episode(stream) {
            self.episodes[episode].end = Some(EndReason::Cut);
        }
    }

    pub fn cut_all(&mut self) {
        self.latest.clone().into_keys().for_each(|stream| self.cut(stream));
        self.fillers_due.clear();
    }

    pub fn clear(&mut self) {
        self.cut_all();
        self.steps.iter_mut().for_each(|step| step.is_live = false);
        self.largest_priority = 1.0;
    }

    /// Ends and labels the stream's latest episode, if it is open or has a live step.
    /// Returns whether the call succeeds: it does without one, if that might have been evicted.
    pub fn label(&mut self, stream: u32, label: i64) -> bool {
        let is_present =
            |&e: &usize| self.episodes[e].end.is_none() || !self.live_steps_of(e).is_empty();
        let Some(episode) = self.latest.get(&stream).copied().filter(is_present) else {
            return self.steps.iter().any(|step| !step.is_live);
        };
        self.cut(stream);
        self.episodes[episode].label = Some(label);
        true
    }

    pub fn discard(&mut self, stream: u32) -> usize {
        let Some(episode) = self.open_episode(stream) else { return 0 };
        let steps = self.live_steps_of(episode);
        steps.iter().for_each(|&step| self.steps[step].is_live = false);
        self.cut(stream);
        steps.len()
    }

    pub fn give_all_the_default_priority(&mut self) {
        self.steps.iter_mut().for_each(|step| step.priority = self.largest_priority);
    }

    pub fn update(&mut self, step: usize, priority: f32) -> bool {
        let Some(step) = self.steps.get_mut(step).filter(|step| step.is_live) else { return false };
        step.priority = priority;
        self.largest_priority = self.largest_priority.max(priority);
        true
    }

    /// The steps of its episode before it, and those from it on.
    pub fn around(&self, step: usize) -> (&[usize], &[usize]) {
        let steps = &self.episodes[self.steps[step].episode].steps;
        steps.split_at(steps.iter().position(|&other| other == step).unwrap())
    }

    /// The steps of its stream from it on, live or not.
    pub fn stream_from(&self, step: usize) -> impl Iterator<Item = usize> {
        let sequel = |&episode: &usize| self.episodes[episode].sequel;
        let later = std::iter::successors(sequel(&self.steps[step].episode), sequel);
        self.around(step).1.iter().chain(later.flat_map(|e| &self.episodes[e].steps)).copied()
    }

    /// The next observation of a step that is a transition.
    pub fn next_of(&self, step: usize) -> Option<u64> {
        let Step { observation, next, terminated, .. } = self.steps[step];
        let following = self.around(step).1.get(1).map(|&step| self.steps[step].observation);
        following.or(next).or(terminated.then_some(observation))
    }

    pub fn reads_as_truncated(&self, step: usize) -> bool {
        let is_cut = self.episodes[self.steps[step].episode].end == Some(EndReason::Cut);
        self.steps[step].truncated || (is_cut && self.around(step).1.len() == 1)
    }
}
