//! Whole episodes as samples. Each is drawn by its first step, and all their steps are then read
//! as if they had been drawn singly.

use super::plan::Plan;
use crate::index::Episodes;
use crate::model::{Batch, Result};

pub(super) struct WholeEpisodes {
    ids: Vec<u64>,
    offsets: Vec<u64>,
}

impl WholeEpisodes {
    /// Also returns their steps.
    pub fn from_firsts(firsts: &[u64], plan: &Plan, all: &Episodes) -> Result<(Vec<u64>, Self)> {
        let stretches = || firsts.iter().map(|&step| all.stretch_of(step).0);
        let count = stretches().map(|stretch| plan.rule.usable(&stretch.outline) as usize).sum();
        plan.check_size(count)?;
        let (mut steps, mut whole) =
            (Vec::with_capacity(count), Self { ids: Vec::new(), offsets: vec![0] });
        for stretch in stretches() {
            let indexes = 0..plan.rule.usable(&stretch.outline);
            all.for_each_run(all.episode(stretch.episode), indexes, |run| steps.extend(run));
            whole.ids.push(all.episode_ids.id_of(stretch.episode));
            whole.offsets.push(steps.len() as u64);
        }
        Ok((steps, whole))
    }

    /// Makes a sample of each episode, in a batch of their steps.
    pub fn describe(self, batch: &mut Batch) {
        let step_ids = batch.step_ids.insert(std::mem::take(&mut batch.ids));
        batch.ids.extend(self.offsets[..self.ids.len()].iter().map(|&row| step_ids[row as usize]));
        (batch.episodes, batch.offsets) = (Some(self.ids), Some(self.offsets));
    }
}

impl Plan {
    /// The steps that count as sampled when these are drawn.
    pub(crate) fn spent_by(&self, drawn: &[u64], all: &Episodes) -> Vec<u64> {
        match self.rule.is_whole {
            true => drawn.iter().flat_map(|&first| all.steps_of(all.episode_of(first))).collect(),
            false => drawn.to_vec(),
        }
    }
}
