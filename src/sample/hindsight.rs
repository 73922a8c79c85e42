//! Hindsight relabelling: a transition is replayed as if its goal had been one that was reached.

use std::fmt::{self, Debug};
use std::sync::Arc;

use super::random::Random;
use crate::data::cast::Number;
use crate::data::schema::{ACTION, NEXT_PREFIX, OBSERVATION, REWARD};
use crate::data::{Array, memory};
use crate::error::{Cause, Error, ErrorKind, Result, bail, error};
use crate::index::{Episodes, Rule};
use crate::limits::check_array_name;
use crate::read::{Batch, Selection, Span, Window};
use crate::rows::Rows;
use crate::store::records::SamplerRecord;
use crate::table::IdSpace;

/// Keeps the choice of goals apart from the choice of steps.
const SEED_SALT: u64 = 0x6869_6e64_7369_6768;

type RewardFunction = dyn Fn(Batch) -> Result<Vec<f64>, Cause> + Send + Sync;

/// Which transition of the same episode gives the new goal, as its next achieved goal.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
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
#[derive(Clone)]
#[must_use]
pub struct Hindsight {
    pub(crate) from: GoalFrom,
    pub(crate) share: f64,
    pub(crate) achieved: String,
    pub(crate) desired: String,
    pub(crate) reward: Option<Arc<RewardFunction>>,
    /// On a server this is set without the function, which its client has.
    pub(crate) has_reward: bool,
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

    /// Gives the new reward of each relabelled sample. It is required if batches have a `reward`.
    ///
    /// It is called once a batch, with only those samples, on the thread that takes the batch. Its
    /// error becomes the `source` of that call's, and the batch does not count as drawn. It may use
    /// the database, except to draw from a table that has `max_times_sampled`.
    pub fn reward(
        mut self,
        compute: impl Fn(Batch) -> Result<Vec<f64>, Cause> + Send + Sync + 'static,
    ) -> Self {
        self.reward = Some(Arc::new(compute));
        self.has_reward = true;
        self
    }

    pub(super) fn check(&self, window: Window) -> Result<()> {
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
        if window.span != Span::Transition || window.stack.is_some() {
            bail!(InvalidInput, "hindsight excludes slice_length, n_step and frame_stack");
        }
        Ok(())
    }

    /// Checks that `selection` can be relabelled, and returns the one that reads the new goals.
    pub(super) fn select_goals(&self, rows: &Rows, selection: &Selection) -> Result<Selection> {
        let schema = &rows.layout.schema;
        let next_achieved = format!("{NEXT_PREFIX}{}", self.achieved);
        if let Some(name) = [&next_achieved, &self.desired].iter().find(|n| !selection.has(n)) {
            let names = selection.names();
            bail!(InvalidInput, "hindsight needs {name:?}, but batches have only {names:?}");
        }
        let [achieved, desired] = [&self.achieved, &self.desired].map(|name| {
            schema.field(name).ok_or_else(|| error!(InvalidInput, "{name:?} is not a stored field"))
        });
        let (achieved, desired) = (achieved?, desired?);
        if (achieved.dtype, &achieved.shape) != (desired.dtype, &desired.shape) {
            let names = (&achieved.name, &desired.name);
            bail!(InvalidInput, "the goals {names:?} must be alike, not {achieved} and {desired}");
        }
        if let Some(reward) = schema.field(REWARD).filter(|_| selection.has(REWARD)) {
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
        let window = Window { span: Span::Transition, ..Window::STORED };
        Selection::new(rows, window, Some(&[next_achieved]))
    }

    /// For each of `steps`, the step that gives its new goal, if it gets one.
    pub(super) fn pick(
        &self,
        steps: &[u64],
        rule: &Rule,
        episodes: &Episodes,
        position: &SamplerRecord,
    ) -> Vec<Option<u64>> {
        let mut random = Random::for_batch(position.seed ^ SEED_SALT, position.batches);
        steps.iter().for_each(|&step| episodes.prefetch_membership(step));
        let goal_step = |&step: &u64| {
            if random.fraction() >= self.share {
                return None;
            }
            let (stretch, index) = episodes.stretch_of(step);
            let episode = episodes.episode(stretch.episode);
            let end = stretch.first + rule.usable(&stretch.outline);
            let first = match self.from {
                GoalFrom::Future => index,
                GoalFrom::Final => end - 1,
                GoalFrom::Episode => stretch.first,
            };
            Some(episodes.step_at(episode, first + random.below((end - first).into()) as u32))
        };
        steps.iter().map(goal_step).collect()
    }

    /// Writes the goals that `goal_steps` reached into the batch.
    pub(super) fn set_goals(
        &self,
        batch: &mut Batch,
        goal_steps: &[Option<u64>],
        (goals, rows, episodes): (&Selection, &Rows, &Episodes),
    ) -> Result<()> {
        let steps = goal_steps.iter().flatten().copied().collect();
        let goals = goals.read(rows, episodes, steps, IdSpace::of_table(0))?;
        let relabelled: Vec<bool> = goal_steps.iter().map(Option::is_some).collect();
        // Strings are copied for both of the fields below.
        memory::check(
            2 * goals
                .arrays
                .iter()
                .filter(|a| a.dtype().size().is_none())
                .map(Array::size)
                .sum::<usize>(),
        )?;
        let next_desired = format!("{NEXT_PREFIX}{}", self.desired);
        for name in [&self.desired, &next_desired] {
            let (Some(array), Some(goals)) = (batch.get_mut(name), goals.arrays.first()) else {
                continue;
            };
            let positions = (0..relabelled.len()).filter(|&row| relabelled[row]);
            positions.enumerate().for_each(|(goal, row)| array.set_row(row, goals.row(goal)));
        }
        batch.relabelled = Some(relabelled);
        Ok(())
    }

    /// Replaces the rewards of the relabelled samples that came from `source`.
    pub(crate) fn set_rewards(&self, batch: &mut Batch, source: u32) -> Result<()> {
        let (Some(compute), Some(relabelled)) = (&self.reward, &batch.relabelled) else {
            return Ok(());
        };
        let is_ours = |row: usize| batch.source.as_ref().is_none_or(|all| all[row] == source);
        let rows: Vec<usize> = (0..batch.len()).filter(|&r| relabelled[r] && is_ours(r)).collect();
        if rows.is_empty() || batch.get(REWARD).is_none() {
            return Ok(());
        }
        let rewards = compute(batch.transitions_at(&rows)).map_err(|cause| {
            Error::caused_by(ErrorKind::InvalidInput, "the reward function failed", cause)
        })?;
        if rewards.len() != rows.len() {
            let (given, asked) = (rewards.len(), rows.len());
            bail!(InvalidInput, "the reward function gave {given} rewards for {asked} samples");
        }
        let Some(array) = batch.get_mut(REWARD) else { return Ok(()) };
        let (dtype, mut cell) = (array.dtype(), array.row(0).to_vec());
        for (row, reward) in rows.into_iter().zip(rewards) {
            if !Number::Float(reward).store(dtype, &mut cell) {
                bail!(
                    InvalidInput,
                    "the reward function gave {reward:?}, which does not fit {dtype}"
                );
            }
            array.set_row(row, &cell);
        }
        Ok(())
    }
}

impl Debug for Hindsight {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, share, achieved, desired, .. } = self;
        formatter.debug_tuple("Hindsight").field(&(from, share, achieved, desired)).finish()
    }
}
