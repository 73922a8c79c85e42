//! Goals for goal-conditioned learning: other steps' values, which come beside a sample's own.

use serde::{Deserialize, Serialize};

use super::draw::{Picker, Random};
use super::options::Strategy;
use super::plan::route::Located;
use crate::index::{Index, ViewKey};
use crate::model::limits::check_array_name;
use crate::model::schema::OBSERVATION;
use crate::model::{Result, bail, memory};
use crate::storage::{Cursor, NO_ROW};

/// Keeps the choice of goals apart from the choice of steps.
const SEED_SALT: u64 = 0x676f_616c_7300_0000;
/// How far the three chances may be from 1 together, as when each is 0.333333.
const TOLERANCE: f64 = 1e-5;

/// How a goal is chosen, for [`SamplerOptions::goal`](crate::SamplerOptions::goal).
///
/// ```
/// use replaydb::{Goal, SamplerOptions};
///
/// let options = SamplerOptions::new()
///     .goal("value_goal", Goal::new().current(0.2).future(0.5).random(0.3).gamma(0.99))
///     .goal("actor_goal", Goal::new().future(1.0));
/// ```
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Goal {
    current: f64,
    future: f64,
    random: f64,
    gamma: Option<f64>,
    field: Option<String>,
}

impl Goal {
    /// One whose three chances are still 0. They must add up to 1.
    pub fn new() -> Self {
        Self::default()
    }

    crate::setters! {
        /// The chance that it is the step itself.
        fn current(chance: f64) => current = chance;
        /// The chance that it is a later step of the episode. A last step has only itself.
        fn future(chance: f64) => future = chance;
        /// The chance that it is a step of any of the sampler's episodes.
        fn random(chance: f64) => random = chance;
        /// A future goal is `k ≥ 1` steps on with a chance of `(1 - gamma) * gamma ^ (k - 1)`, or the
        /// last step if that is sooner. Without this, it is the step nearest to a uniform time
        /// between the next and the last.
        fn gamma(gamma: f64) => gamma = Some(gamma);
        /// The field, or all that are nested under a name, that it is a value of; `observation` by
        /// default.
        fn field(name: impl Into<String>) => field = Some(name.into());
    }

    pub(super) fn field_name(&self) -> &str {
        self.field.as_deref().unwrap_or(OBSERVATION)
    }

    pub(super) fn may_be_random(&self) -> bool {
        self.random > 0.0
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { current, future, random, gamma, .. } = *self;
        let are_chances = [current, future, random].iter().all(|p| (0.0..=1.0).contains(p));
        if !are_chances || (current + future + random - 1.0).abs() > TOLERANCE {
            bail!(
                InvalidInput,
                "current, future and random must be chances that add up to 1, not {current}, \
                 {future} and {random}"
            );
        }
        match gamma {
            Some(gamma) if !(0.0..=1.0).contains(&gamma) => {
                bail!(InvalidInput, "gamma must be from 0 to 1, not {gamma}")
            }
            Some(_) if future == 0.0 => {
                bail!(InvalidInput, "gamma has no effect without a chance of future; leave it out")
            }
            _ => check_array_name(self.field_name()),
        }
    }

    /// The goal of each of `steps`, with a mask of those that are their own. `number` is its place
    /// among the sampler's goals, and `pool` the view that random ones come from.
    pub(super) fn pick(
        &self,
        steps: &[u64],
        (index, pool): (&Index, Option<&ViewKey>),
        (number, cursor): (usize, &Cursor),
    ) -> Result<Located> {
        let mut random =
            Random::for_batch(cursor.seed ^ (SEED_SALT + number as u64), cursor.batches);
        let (all, powers) = (&index.episodes, self.gamma.map(squares));
        let mut goals = memory::collect(steps.iter().copied())?;
        let mut anywhere = memory::with_capacity(steps.len())?;
        steps.iter().for_each(|&step| all.prefetch_membership(step));
        for goal in goals.iter_mut().filter(|step| **step != NO_ROW) {
            let kind = random.fraction() * (self.current + self.future + self.random);
            if kind < self.random {
                anywhere.push(goal);
            } else if kind < self.random + self.future {
                let (stretch, own) = all.stretch_of(*goal);
                let last = stretch.first + stretch.outline.len - 1;
                let (next, fraction) = (last.min(own + 1), random.fraction());
                let further = match &powers {
                    Some(powers) => exponent_above(fraction, powers),
                    None => (fraction * f64::from(last - next)).round() as u32,
                };
                *goal = all.step_at(all.episode(stretch.episode), next + further.min(last - next));
            }
        }
        if !anywhere.is_empty() {
            let Some(view) = pool.and_then(|key| index.view(key)).filter(|view| view.len() > 0)
            else {
                bail!(NothingToSample, "no step can be a random goal");
            };
            let picker = Picker { strategy: Strategy::Uniform, view, index, count: anywhere.len() };
            anywhere.into_iter().zip(picker.uniform(&mut random)).for_each(|(goal, to)| *goal = to);
        }
        let is_own = |(&step, &goal): (&u64, &u64)| u8::from(step == goal && step != NO_ROW);
        Ok(Located { mask: memory::collect(steps.iter().zip(&goals).map(is_own))?, ..goals.into() })
    }
}

/// `gamma` to the powers 1, 2, 4 and so on, for as long as that is above any fraction but 0.
fn squares(gamma: f64) -> Vec<f64> {
    let all = std::iter::successors(Some(gamma), |power| Some(power * power));
    all.take(32).take_while(|&power| power > f64::EPSILON / 2.0).collect()
}

/// The greatest exponent whose power is above `fraction`. A logarithm would differ between systems.
fn exponent_above(fraction: f64, squares: &[f64]) -> u32 {
    let (mut exponent, mut power) = (0, 1.0);
    for (bit, square) in squares.iter().enumerate().rev() {
        if power * square > fraction {
            (exponent, power) = (exponent | 1 << bit, power * square);
        }
    }
    exponent
}
