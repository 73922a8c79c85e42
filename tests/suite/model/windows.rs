//! What the model says that a batch with a window for each field must be.

use rand::RngExt;
use rand::rngs::StdRng;
use replaydb::{Batch, SamplerOptions, WindowPad};

use super::contents::{CURRENT, NEXT, STATE, assert_observations};
use super::plain::Model;
use crate::support::values;

const NAMES: [&str; 4] = ["observation", "state", "truncated", "next_observation"];

#[derive(Clone, Debug)]
pub struct Windows {
    /// For the first few of [`NAMES`].
    offsets: Vec<Vec<i64>>,
    pad: WindowPad,
}

impl Windows {
    pub fn random(random: &mut StdRng) -> Self {
        let (count, pad) = (random.random_range(3..5), random.random());
        let offsets =
            |_| (0..random.random_range(1..5)).map(|_| random.random_range(-6..9)).collect();
        Self {
            offsets: (0..count).map(offsets).collect(),
            pad: if pad { WindowPad::Edge } else { WindowPad::Zero },
        }
    }

    pub fn configure(&self, options: SamplerOptions) -> SamplerOptions {
        let windows = NAMES.iter().zip(&self.offsets);
        windows.fold(options.window_pad(self.pad), |all, (name, offsets)| {
            all.window(*name, offsets.clone())
        })
    }

    /// Whether each row, or the edge that pads it, is a step that has been written and is live.
    pub fn are_known_at(&self, model: &Model, step: usize) -> bool {
        let episode = &model.episodes[model.steps[step].episode];
        let index = model.around(step).0.len() as i64;
        NAMES.iter().zip(&self.offsets).all(|(&name, offsets)| {
            offsets.iter().all(|offset| match episode.steps.get((index + offset).max(0) as usize) {
                Some(&shown) if !model.steps[shown].is_live => false,
                _ if episode.end.is_some() || index + offset < 0 => true,
                Some(&shown) => name != "next_observation" || model.next_of(shown).is_some(),
                None => false,
            })
        })
    }

    /// Checks a window's mask, and returns the step that each of its rows shows.
    fn shown(&self, window: usize, batch: &Batch, model: &Model) -> Vec<Option<usize>> {
        let (mut shown, mut mask) = (Vec::new(), Vec::new());
        for &id in &batch.ids {
            let mut steps = model.live_steps_of(model.steps[id as usize].episode);
            let index = steps.iter().position(|&step| step as u64 == id).unwrap() as i64;
            steps.retain(|&step| {
                NAMES[window] != "next_observation" || model.next_of(step).is_some()
            });
            for wanted in self.offsets[window].iter().map(|offset| index + offset) {
                let real = usize::try_from(wanted).ok().and_then(|wanted| steps.get(wanted));
                let edge = if wanted < 0 { steps.first() } else { steps.last() };
                let edge =
                    edge.copied().or(Some(id as usize)).filter(|_| self.pad == WindowPad::Edge);
                shown.push(real.copied().or(edge));
                mask.push(real.is_some());
            }
        }
        assert_eq!(batch.masks[NAMES[window]].as_slice::<bool>().unwrap(), mask);
        shown
    }

    pub fn assert_is_right(&self, batch: &Batch, model: &Model) {
        let tags = |window, tag: &dyn Fn(usize) -> u64| {
            self.shown(window, batch, model).into_iter().map(|step| step.map(tag)).collect()
        };
        assert_observations(batch, CURRENT, tags(0, &|step| model.steps[step].observation));
        assert_observations(batch, STATE, tags(1, &|step| model.steps[step].state));
        let truncated = self.shown(2, batch, model).into_iter();
        let truncated =
            truncated.map(|step| step.is_some_and(|step| model.reads_as_truncated(step)));
        assert_eq!(values::<bool>(batch, "truncated"), truncated.collect::<Vec<_>>());
        let rewards = batch.ids.iter().map(|&id| model.steps[id as usize].reward);
        assert_eq!(values::<f32>(batch, "reward"), rewards.collect::<Vec<_>>());
        assert_eq!(batch.get(NEXT[0]).is_some(), self.offsets.len() == NAMES.len());
        if self.offsets.len() == NAMES.len() {
            let next = |step| model.next_of(step).unwrap_or(model.steps[step].observation);
            assert_observations(batch, NEXT, tags(3, &next));
        }
    }
}
