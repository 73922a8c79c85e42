//! What the model says that a table's reads and samples must be.

use std::collections::{BTreeMap, BTreeSet};

use replaydb::{
    Attributes, Batch, ErrorKind, FramePad, Sampler, SamplerOptions, SliceBy, StatisticsOptions,
    Strategy, Table,
};

use super::contents::{CURRENT, NEXT, STATE, assert_observations};
use super::plain::Model;
use super::windows::Windows;
use crate::support::{everything, values};

const ALPHA: f64 = 0.7;
const BETA: f64 = 0.5;
const GAMMA: f64 = 0.5;

pub fn assert_same_contents(table: &Table, model: &Model) {
    let live = model.live();
    assert_eq!(table.len().unwrap(), live.len() as u64);
    assert_eq!(table.ids().unwrap(), live.iter().map(|&step| step as u64).collect::<Vec<_>>());

    let describe = |(id, episode): (usize, &super::plain::Episode)| {
        let label = episode.label.map(|label| ("label".into(), label.into()));
        let len = model.live_steps_of(id).len() as u64;
        let total = model.live_steps_of(id).iter().map(|&s| f64::from(model.steps[s].reward)).sum();
        (len > 0).then(|| (id as u64, len, Some(total), episode.end, Attributes::from_iter(label)))
    };
    let expected: Vec<_> = model.episodes.iter().enumerate().filter_map(describe).collect();
    let found = table
        .episodes()
        .unwrap()
        .into_iter()
        .map(|e| (e.id, e.len, e.total_reward, e.end, e.attributes));
    assert_eq!(found.collect::<Vec<_>>(), expected);
    assert_eq!(table.num_episodes().unwrap(), expected.len() as u64);
    let Some(&(newest, ..)) = expected.last() else { return };
    let ids = table.episode(newest, Some(&[])).unwrap().ids;
    assert!(ids.into_iter().eq(model.live_steps_of(newest as usize).into_iter().map(|s| s as u64)));

    let (batch, steps) = (everything(table), || live.iter().map(|&step| &model.steps[step]));
    assert_observations(&batch, CURRENT, steps().map(|step| Some(step.observation)).collect());
    assert_observations(&batch, STATE, steps().map(|step| Some(step.state)).collect());
    let found = table.statistics(StatisticsOptions::new().fields(["reward"])).unwrap().remove(0);
    let rewards = || steps().map(|step| f64::from(step.reward));
    assert_eq!(
        (found.count, found.max[0]),
        (live.len() as u64, rewards().fold(f64::MIN, f64::max))
    );
    assert!((found.mean[0] - rewards().sum::<f64>() / live.len() as f64).abs() < 1e-9);
    assert!(values::<f32>(&batch, "reward").into_iter().eq(steps().map(|step| step.reward)));
    assert!(values::<bool>(&batch, "terminated").into_iter().eq(steps().map(|s| s.terminated)));
    assert!(values::<bool>(&batch, "truncated").into_iter().eq(steps().map(|s| s.truncated)));
    assert_eq!(batch.get(NEXT[0]).is_some(), model.next_was_given);
    if model.next_was_given {
        let next = |&step: &usize| model.next_of(step).or(Some(model.steps[step].observation));
        assert_observations(&batch, NEXT, live.iter().map(next).collect());
    }
}

#[derive(Clone, Debug)]
pub struct Kind {
    pub strategy: Strategy,
    pub epsilon: f64,
    pub n_step: Option<usize>,
    /// The length, and whether short episodes are padded.
    pub slice: Option<(usize, bool)>,
    pub by_episode: bool,
    pub is_across: bool,
    pub windows: Option<Windows>,
    pub only: Option<BTreeSet<usize>>,
    pub stack: Option<(usize, FramePad)>,
}

impl Kind {
    pub fn configure(&self, options: SamplerOptions) -> SamplerOptions {
        let mut options = options.strategy(self.strategy);
        if self.strategy == Strategy::Prioritized {
            options = options.alpha(ALPHA).beta(BETA).epsilon(self.epsilon);
        }
        if let Some(steps) = self.n_step {
            options = options.n_step(steps, GAMMA);
        }
        if let Some((length, pad)) = self.slice {
            options = options.slice_length(length).pad(pad).across_episodes(self.is_across);
        }
        if let Some(windows) = &self.windows {
            options = windows.configure(options);
        }
        if let Some(only) = &self.only {
            options = options.episodes(only.iter().map(|&id| id as u64));
        }
        if let Some((depth, pad)) = self.stack {
            options = options.frame_stack(depth).frame_pad(pad);
        }
        if self.by_episode { options.slice_by(SliceBy::Episode) } else { options }
    }

    fn has_next(&self, model: &Model) -> bool {
        self.windows.is_none() && (self.slice.is_none() || model.next_was_given)
    }

    /// Up to `limit` usable steps from `start` on.
    fn window(&self, model: &Model, start: usize, limit: usize) -> Vec<usize> {
        let episode = |step: usize| model.steps[step].episode;
        let is_chosen = |step| self.only.as_ref().is_none_or(|only| only.contains(&episode(step)));
        (model.stream_from(start))
            .take_while(|&step| model.steps[step].is_live && is_chosen(start))
            .take_while(|&step| self.is_across || episode(step) == episode(start))
            .filter(|&step| is_chosen(step))
            .take_while(|&step| !self.has_next(model) || model.next_of(step).is_some())
            .take(limit)
            .collect()
    }

    fn stack_is_whole(&self, model: &Model, step: usize) -> bool {
        let earlier = model.around(step).0.iter().rev().take(self.stack.map_or(0, |s| s.0 - 1));
        earlier.chain([&step]).all(|&step| model.steps[step].is_live)
    }

    fn can_start_at(&self, model: &Model, step: usize) -> bool {
        let (length, pad) = self.slice.unwrap_or((1, false));
        let is_first = model.around(step).0.iter().all(|&s| !self.stack_is_whole(model, s));
        let available = self.window(model, step, length).len();
        let has_ended = model.episodes[model.steps[step].episode].end.is_some();
        self.stack_is_whole(model, step)
            && self.windows.as_ref().is_none_or(|windows| windows.are_known_at(model, step))
            && (available == length || (pad && has_ended && is_first && available > 0))
    }

    fn mass(&self, model: &Model, step: usize) -> f64 {
        (f64::from(model.steps[step].priority) + self.epsilon).powf(ALPHA)
    }

    /// The chance and the weight of each step that can be drawn.
    pub fn chances(&self, model: &Model) -> BTreeMap<u64, (f64, f64)> {
        let live = model.live();
        let starts: Vec<usize> =
            live.iter().copied().filter(|&s| self.can_start_at(model, s)).collect();
        let mut starts_by_episode = BTreeMap::<usize, f64>::new();
        starts
            .iter()
            .for_each(|&s| *starts_by_episode.entry(model.steps[s].episode).or_default() += 1.0);
        let total: f64 = starts.iter().map(|&step| self.mass(model, step)).sum();
        let masses = live.iter().map(|&step| self.mass(model, step));
        let least = masses.filter(|&mass| mass > 0.0).fold(f64::MAX, f64::min);
        let chance = |step: usize| match self.strategy {
            Strategy::Prioritized if total > 0.0 => {
                (self.mass(model, step) / total, (self.mass(model, step) / least).powf(-BETA))
            }
            _ if self.by_episode => {
                let starts = starts_by_episode[&model.steps[step].episode];
                (1.0 / starts / starts_by_episode.len() as f64, 1.0)
            }
            _ => (1.0 / starts.len() as f64, 1.0),
        };
        starts.iter().map(|&step| (step as u64, chance(step))).collect()
    }

    /// The observations of the stack that ends at `step`.
    fn stack_at(&self, model: &Model, step: Option<usize>) -> Vec<Option<u64>> {
        let (depth, pad) = self.stack.unwrap_or((1, FramePad::Zero));
        let Some(step) = step else { return vec![None; depth] };
        let mut tags: Vec<_> = (model.around(step).0.iter().chain([&step]))
            .map(|&step| Some(model.steps[step].observation))
            .collect();
        tags.splice(0..0, vec![tags[0].filter(|_| pad == FramePad::Repeat); depth]);
        tags.split_off(tags.len() - depth)
    }

    pub fn checked_batch(&self, sampler: &Sampler, model: &Model) -> Option<Batch> {
        match sampler.sample(12) {
            Ok(batch) => {
                self.assert_is_right(&batch, model);
                Some(batch)
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::NothingToSample, "{error}");
                assert!(self.chances(model).is_empty(), "{self:?}: {error}");
                None
            }
        }
    }

    fn assert_is_right(&self, batch: &Batch, model: &Model) {
        let chances = self.chances(model);
        for (row, id) in batch.ids.iter().enumerate() {
            let (chance, weight) = chances[id];
            assert!((batch.probabilities[row] / chance - 1.0).abs() < 1e-6, "chance of {id}");
            assert!((f64::from(batch.weights[row]) / weight - 1.0).abs() < 1e-6, "weight of {id}");
        }
        if let Some(windows) = &self.windows {
            return windows.assert_is_right(batch, model);
        }
        // For each row of the arrays, the steps that it sums over; none for padding.
        let windows_of = |&id: &u64| -> Vec<Vec<usize>> {
            let Some((length, _)) = self.slice else {
                return vec![self.window(model, id as usize, self.n_step.unwrap_or(1))];
            };
            let slice = self.window(model, id as usize, length);
            (0..length).map(|index| Vec::from_iter(slice.get(index).copied())).collect()
        };
        let windows: Vec<Vec<usize>> = batch.ids.iter().flat_map(windows_of).collect();
        self.assert_windows(batch, model, &windows);
        if self.is_across {
            let firsts = windows.iter().map(|window| model.around(window[0]).0.is_empty());
            assert_eq!(values::<bool>(batch, "is_first"), firsts.collect::<Vec<_>>());
        }
        if let Some((_, pad)) = self.slice {
            assert_eq!(batch.mask, pad.then(|| windows.iter().map(|w| !w.is_empty()).collect()));
            let mut pairs = batch.step_ids.as_ref().unwrap().iter().zip(&windows);
            assert!(
                pairs.all(|(&id, window)| window.first().is_none_or(|&step| step as u64 == id))
            );
        }
    }

    fn assert_windows(&self, batch: &Batch, model: &Model, windows: &[Vec<usize>]) {
        let stacks =
            windows.iter().flat_map(|window| self.stack_at(model, window.first().copied()));
        assert_observations(batch, CURRENT, stacks.collect());
        let states =
            windows.iter().map(|window| window.first().map(|&step| model.steps[step].state));
        assert_observations(batch, STATE, states.collect());
        let lasts = || windows.iter().map(|window| window.last().copied());
        if self.has_next(model) {
            let next_stack = |last: Option<usize>| {
                self.stack_at(model, last)
                    .into_iter()
                    .skip(1)
                    .chain([last.and_then(|s| model.next_of(s))])
            };
            assert_observations(batch, NEXT, lasts().flat_map(next_stack).collect());
        }
        let terminated: Vec<bool> =
            lasts().map(|s| s.is_some_and(|s| model.steps[s].terminated)).collect();
        let truncated: Vec<bool> =
            lasts().map(|s| s.is_some_and(|s| model.reads_as_truncated(s))).collect();
        assert_eq!(values::<bool>(batch, "terminated"), terminated);
        assert_eq!(values::<bool>(batch, "truncated"), truncated);
        let discounted =
            |(age, &step): (i32, &usize)| GAMMA.powi(age) as f32 * model.steps[step].reward;
        let rewards = windows.iter().map(|window| (0..).zip(window).map(discounted).sum::<f32>());
        assert_eq!(values::<f32>(batch, "reward"), rewards.collect::<Vec<_>>());
        if self.n_step.is_some() {
            let discount = |(window, &ends): (&Vec<usize>, &bool)| {
                if ends { 0.0 } else { GAMMA.powi(window.len() as i32) as f32 }
            };
            let discounts: Vec<f32> = windows.iter().zip(&terminated).map(discount).collect();
            assert_eq!(values::<f32>(batch, "discount"), discounts);
        }
    }
}
