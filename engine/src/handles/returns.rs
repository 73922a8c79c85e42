//! The sum of each episode's rewards. Most are read without the table's lock, since that may take
//! the disk long, and only those of episodes that have changed meanwhile are read with it.

use super::statistics::MAX_BLOCK_STEPS;
use super::table::Table;
use crate::model::cast::widen;
use crate::model::schema::REWARD;
use crate::model::{Batch, Field, Result};
use crate::sampling::Plan;
use crate::table::{Freshness, TableState};

/// Sums over the steps before `head`.
#[derive(Default)]
pub(super) struct Returns {
    layout_version: u64,
    head: u64,
    /// Each episode in order, with its sum and how many steps that is over.
    sums: Vec<(u64, f64, u32)>,
}

/// `None` unless the reward is one number.
fn plan_for(state: &TableState) -> Result<Option<Plan>> {
    let rows = state.steps().rows();
    let rows = rows.filter(|rows| rows.schema().field(REWARD).is_some_and(Field::is_one_number));
    rows.map(|rows| Plan::stored(rows, Some(&[REWARD]), false)).transpose()
}

fn rewards_in(batch: &Batch) -> Vec<f64> {
    let mut rewards = Vec::new();
    batch.get(REWARD).into_iter().for_each(|all| widen(all.as_bytes(), all.dtype(), &mut rewards));
    rewards
}

impl Table {
    pub(super) fn read_returns(&self) -> Result<Returns> {
        let (mut returns, plan, held) = self.read(Freshness::Latest, |state| {
            let (all, layout_version) = (state.episodes(), state.versions().layout);
            let sums = all.iter().map(|(id, _)| (id, 0.0, 0)).collect();
            Ok((Returns { layout_version, head: all.head, sums }, plan_for(state)?, all.held()))
        })?;
        let (Some(plan), mut position) = (plan, 0) else { return Ok(returns) };
        for first in held.clone().step_by(MAX_BLOCK_STEPS as usize) {
            let start = |state: &TableState| {
                let (all, block) = (state.episodes(), first..held.end.min(first + MAX_BLOCK_STEPS));
                let is_current = state.versions().layout == returns.layout_version;
                let steps: Vec<u64> =
                    block.filter(|&step| is_current && all.is_live(step)).collect();
                let episodes: Vec<u64> = steps.iter().map(|&step| all.episode_of(step)).collect();
                let started = is_current.then(|| self.shared.start_reading(state, &plan, steps));
                Ok((episodes, started.transpose()?.flatten()))
            };
            let (episodes, batch) =
                self.read_then(Freshness::Recent, start, |(episodes, started)| {
                    Ok((episodes, started.map(|started| started.finish(&plan)).transpose()?))
                })?;
            for (id, reward) in episodes.into_iter().zip(rewards_in(&batch.unwrap_or_default())) {
                if returns.sums.get(position).is_none_or(|sum| sum.0 != id) {
                    position = returns.sums.partition_point(|sum| sum.0 < id);
                }
                if let Some((_, sum, steps)) = returns.sums.get_mut(position) {
                    (*sum, *steps) = (*sum + reward, *steps + 1);
                }
            }
        }
        Ok(returns)
    }

    /// That of each live episode in order, or `None` unless the reward is one number.
    pub(super) fn current_returns(
        &self,
        state: &TableState,
        earlier: &Returns,
    ) -> Result<Option<Vec<f64>>> {
        let (Some(plan), all) = (plan_for(state)?, state.episodes()) else { return Ok(None) };
        let is_current = state.versions().layout == earlier.layout_version;
        let sum = |(id, _)| {
            let known =
                earlier.sums.binary_search_by_key(&id, |sum| sum.0).map(|at| earlier.sums[at]);
            if let (Ok((_, sum, steps)), true) = (known, is_current)
                && steps == all.live_len(id)
                && !all.reaches(id, earlier.head)
            {
                return Ok(sum);
            }
            let (mut steps, mut sum) = (all.steps_of(id).peekable(), 0.0);
            while steps.peek().is_some() {
                let block = steps.by_ref().take(MAX_BLOCK_STEPS as usize).collect();
                if let Some(started) = self.shared.start_reading(state, &plan, block)? {
                    sum = rewards_in(&started.finish(&plan)?).iter().fold(sum, |a, b| a + b);
                }
            }
            Ok(sum)
        };
        all.iter().map(sum).collect::<Result<_>>().map(Some)
    }
}
