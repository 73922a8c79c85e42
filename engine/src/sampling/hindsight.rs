//! Hindsight relabelling: a transition is replayed as if its goal had been one that was reached.

use std::fmt::{self, Debug};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::draw::Random;
use crate::index::{Episodes, Rule};
use crate::model::cast::Number;
use crate::model::error::Cause;
use crate::model::limits::check_array_name;
use crate::model::schema::{ACTION, NEXT_PREFIX, OBSERVATION, REWARD};
use crate::model::{Array, Batch, Error, ErrorKind, IdSpace, Result, Schema, bail, error, memory};
use crate::storage::{Cursor, NO_ROW};

/// Keeps the choice of goals apart from the choice of steps.
const SEED_SALT: u64 = 0x6869_6e64_7369_6768;

type RewardFunction = dyn Fn(Batch) -> Result<Vec<f64>, Cause> + Send + Sync;

/// Which transition of the same episode gives the new goal, as its next achieved goal. All the steps
/// that a sample has of one episode get the same goal.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GoalFrom {
    /// The drawn one or any after it.
    Future,
    /// The last; of an open episode, the last so far.
    Final,
    /// Any that is live.
    Episode,
}

/// Settings for [`SamplerOptions::hindsight`](crate::SamplerOptions::hindsight).
///
/// ```
/// use replaydb::{GoalFrom, Hindsight, SamplerOptions};
///
/// let hindsight = Hindsight::new(GoalFrom::Future).reward(|relabelled| {
///     let achieved = relabelled.values::<i64>("next_observation/achieved_goal")?;
///     let desired = relabelled.values::<i64>("observation/desired_goal")?;
///     Ok(achieved.iter().zip(desired).map(|(a, d)| if a == d { 0.0 } else { -1.0 }).collect())
/// });
/// let options = SamplerOptions::new().hindsight(hindsight);
/// ```
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Hindsight {
    pub(super) from: GoalFrom,
    pub(super) share: f64,
    pub(super) achieved: String,
    pub(super) desired: String,
    #[serde(skip)]
    pub(super) reward: Option<Arc<RewardFunction>>,
    /// On a server this is set without the function, which its client has.
    pub(super) has_reward: bool,
}

impl Hindsight {
    /// Where goal environments put the goal that a step has reached.
    pub const ACHIEVED_GOAL: &str = "observation/achieved_goal";
    /// Where they put the goal that it aims for.
    pub const DESIRED_GOAL: &str = "observation/desired_goal";

    /// Relabels four samples in five, with the fields that goal environments have.
    pub fn new(from: GoalFrom) -> Self {
        let (achieved, desired) = (Self::ACHIEVED_GOAL.into(), Self::DESIRED_GOAL.into());
        Self { from, share: 0.8, achieved, desired, reward: None, has_reward: false }
    }

    /// The chance that a sample is relabelled.
    pub fn share(mut self, share: f64) -> Self {
        self.share = share;
        self
    }

    /// The two fields, instead of [`Self::ACHIEVED_GOAL`] and [`Self::DESIRED_GOAL`].
    pub fn goals(mut self, achieved: impl Into<String>, desired: impl Into<String>) -> Self {
        (self.achieved, self.desired) = (achieved.into(), desired.into());
        self
    }

    /// Gives the new reward of each relabelled transition. It is required if batches have a `reward`.
    ///
    /// It is called once a batch, on the thread that takes the batch, with a row for each transition
    /// whose reward a relabelled sample needs: a single step, without stacks or windows. Its error
    /// becomes the `source` of that call's, and the batch does not count as drawn. It may use the
    /// database, except to draw from a table that has `max_times_sampled`.
    pub fn reward(
        mut self,
        compute: impl Fn(Batch) -> Result<Vec<f64>, Cause> + Send + Sync + 'static,
    ) -> Self {
        self.reward = Some(Arc::new(compute));
        self.has_reward = true;
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        check_array_name(&self.achieved).and(check_array_name(&self.desired))?;
        let Self { achieved, desired, .. } = self;
        if [achieved, OBSERVATION, ACTION, REWARD, Self::ACHIEVED_GOAL].contains(&&**desired) {
            bail!(
                InvalidInput,
                "hindsight would overwrite {desired:?} with new goals; goal_fields are the achieved \
                 goal and then the desired one, which must be a field of its own, such as {:?}",
                Self::DESIRED_GOAL
            );
        }
        if !(0.0..=1.0).contains(&self.share) {
            bail!(InvalidInput, "the hindsight share must be from 0 to 1, not {}", self.share);
        }

        Ok(())
    }

    /// Checks that batches with these `names` can be relabelled. Returns the numbers of the achieved
    /// goal and of the desired one.
    pub(super) fn goal_fields(&self, schema: &Schema, names: &[String]) -> Result<[usize; 2]> {
        let next_achieved = format!("{NEXT_PREFIX}{}", self.achieved);
        if let Some(name) = [&next_achieved, &self.desired].iter().find(|n| !names.contains(n)) {
            bail!(InvalidInput, "hindsight needs {name:?}, but batches have only {names:?}");
        }
        let number = |name: &String| {
            let found = schema.stored().iter().position(|field| field.name == *name);
            found.ok_or_else(|| error!(InvalidInput, "{name:?} is not a stored field"))
        };
        let numbers = [number(&self.achieved)?, number(&self.desired)?];
        let [achieved, desired] = numbers.map(|number| &schema.stored()[number]);
        if (achieved.dtype, &achieved.shape) != (desired.dtype, &desired.shape) {
            let names = (&achieved.name, &desired.name);
            bail!(InvalidInput, "the goals {names:?} must be alike, not {achieved} and {desired}");
        }
        if let Some(reward) =
            schema.field(REWARD).filter(|_| names.iter().any(|name| name == REWARD))
        {
            if !self.has_reward {
                bail!(
                    InvalidInput,
                    "hindsight needs a reward function, or fields without {REWARD:?}"
                );
            }
            if !reward.is_one_number() {
                bail!(InvalidInput, "hindsight needs one number as the {REWARD:?}, not {reward}");
            }
        } else if self.has_reward {
            bail!(
                InvalidInput,
                "the reward function has no effect, since batches have no {REWARD:?}; store that \
                 field and keep it in fields, or leave compute_reward out"
            );
        }
        Ok(numbers)
    }

    /// For each of `steps`, of which a sample has `each`, the step that gives its new goal, or
    /// [`NO_ROW`]. A slice gets another goal in each episode that it runs on into.
    pub(super) fn pick(
        &self,
        (steps, each): (&[u64], usize),
        rule: &Rule,
        episodes: &Episodes,
        cursor: &Cursor,
    ) -> Result<Vec<u64>> {
        let mut random = Random::for_batch(cursor.seed ^ SEED_SALT, cursor.batches);
        steps.iter().step_by(each).for_each(|&step| episodes.prefetch_membership(step));
        let mut goals = memory::collect(std::iter::repeat_n(NO_ROW, steps.len()))?;
        for (steps, goals) in steps.chunks(each).zip(goals.chunks_mut(each)) {
            if random.fraction() >= self.share {
                continue;
            }
            let mut last = None;
            for (&step, goal) in steps.iter().zip(goals).filter(|(step, _)| **step != NO_ROW) {
                let (stretch, index) = episodes.stretch_of(step);
                let end = stretch.first + rule.usable(&stretch.outline);
                let first = match self.from {
                    GoalFrom::Future => index,
                    GoalFrom::Final => end - 1,
                    GoalFrom::Episode => stretch.first,
                };
                last.take_if(|(episode, _)| *episode != stretch.episode);
                (_, *goal) = *last.get_or_insert_with(|| {
                    let index = first + random.below((end - first).into()) as u32;
                    (stretch.episode, episodes.step_at(episodes.episode(stretch.episode), index))
                });
            }
        }
        Ok(goals)
    }

    /// Replaces the rewards of the relabelled samples that came from `source`.
    pub(super) fn set_rewards(&self, batch: &mut Batch, source: u32, gamma: f64) -> Result<()> {
        let Some(compute) = &self.reward else { return Ok(()) };
        let (transitions, cells, cell_count) = relabelled_transitions(batch, source)?;
        if cells.is_empty() {
            return Ok(());
        }
        let rewards = compute(transitions).map_err(|cause| {
            Error::caused_by(ErrorKind::InvalidInput, "the reward function failed", cause)
        })?;
        if rewards.len() != cells.len() {
            let (given, asked) = (rewards.len(), cells.len());
            bail!(InvalidInput, "the reward function gave {given} rewards for {asked} samples");
        }
        let Some(array) = batch.get_mut(REWARD) else { return Ok(()) };
        // A return is made of several cells, and any other reward of one.
        let (dtype, run) = (array.dtype(), cell_count / array.shape().iter().product::<usize>());
        let (mut bytes, mut rewards) = (vec![0; dtype.size().unwrap_or(0)], &rewards[..]);
        for cells in cells.chunk_by(|a, b| a / run == b / run) {
            let own = rewards.split_off(..cells.len()).unwrap_or_default();
            let reward = discounted_sum(own.iter().copied(), gamma);
            if !Number::Float(reward).store(dtype, &mut bytes) {
                bail!(
                    InvalidInput,
                    "the reward function gave {reward:?}, which does not fit {dtype}"
                );
            }
            array.set_row(cells[0] / run, &bytes);
        }
        Ok(())
    }
}

#[inline]
pub(super) fn discounted_sum(rewards: impl DoubleEndedIterator<Item = f64>, gamma: f64) -> f64 {
    rewards.rev().reduce(|later, reward| reward + gamma * later).unwrap_or(0.0)
}

/// The transitions that need new rewards, which cells of the batch they are, and how many it has.
/// This takes the source's reward inputs out of the batch.
fn relabelled_transitions(batch: &mut Batch, source: u32) -> Result<(Batch, Vec<usize>, usize)> {
    let prefix = format!("{source}/");
    let taken = Vec::from_iter(batch.reward_inputs.extract_if(.., |i| i.0.starts_with(&prefix)));
    let inputs = taken.iter().map(|(name, array)| (&name[prefix.len()..], array));
    let (ids, axes, arrays): (&[u64], _, Vec<_>) = match inputs.clone().find(|i| i.0.is_empty()) {
        Some((_, ids)) => {
            (ids.as_slice()?, ids.shape().len(), inputs.filter(|i| !i.0.is_empty()).collect())
        }
        None => match &batch.step_ids {
            Some(step_ids) => (step_ids, 2, batch.iter().collect()),
            None => (&batch.ids, 1, batch.iter().collect()),
        },
    };
    let (each, relabelled) = (ids.len() / batch.len().max(1), batch.relabelled.iter().flatten());
    let is_ours = |row: usize| batch.source.as_ref().is_none_or(|all| all[row] == source);
    let rows =
        relabelled.enumerate().filter(|&(row, &is_relabelled)| is_relabelled && is_ours(row));
    let cells = rows.flat_map(|(row, _)| row * each..(row + 1) * each);
    let cells = Vec::from_iter(cells.filter(|&cell| !IdSpace::is_padding(ids[cell])));

    let take = |(_, array): &(&str, &Array)| {
        let mut rows = Array::try_zeroed_rows(array.dtype(), cells.len(), &array.shape()[axes..])?;
        for (row, &cell) in cells.iter().enumerate() {
            rows.set_row(row, array.cell(cell, ids.len()));
        }
        Ok(rows)
    };
    let transitions = Batch {
        ids: cells.iter().map(|&cell| ids[cell]).collect(),
        names: arrays.iter().map(|array| array.0.into()).collect(),
        arrays: arrays.iter().map(take).collect::<Result<_>>()?,
        ..Batch::default()
    };
    Ok((transitions, cells, ids.len()))
}

impl Debug for Hindsight {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, share, achieved, desired, .. } = self;
        formatter.debug_tuple("Hindsight").field(&(from, share, achieved, desired)).finish()
    }
}
