//! Which of a sampler's options go together, and with which tables.

use super::hindsight::Hindsight;
use super::options::{SamplerOptions, Strategy};
use crate::model::limits::{
    MAX_BATCH_STEPS, check_array_name, check_exponent, check_image_size, check_name,
};
use crate::model::{Context, Result, Settings, bail};

impl SamplerOptions {
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.name.iter().try_for_each(|name| check_name("sampler", name))?;
        for (name, value) in [("alpha", self.alpha), ("beta", self.beta), ("epsilon", self.epsilon)]
        {
            value.into_iter().try_for_each(|value| check_exponent(name, value))?;
        }
        self.check_all_take_effect()?;
        if self.is_by_episode() && self.strategy != Strategy::Uniform {
            bail!(InvalidInput, "slicing by episode needs the uniform strategy");
        }
        if self.across_episodes && (self.pad || self.is_by_episode()) {
            bail!(InvalidInput, "across_episodes excludes pad and slicing by episode");
        }
        if self.whole_episodes && (self.slice_length.is_some() || self.hindsight.is_some()) {
            bail!(InvalidInput, "whole_episodes excludes slice_length and hindsight");
        }
        if self.turns.is_some_and(|turns| turns.every == 0) {
            bail!(InvalidInput, "turns must come every 1 or more batches, not every 0");
        }
        if self.ended_only && self.across_episodes {
            bail!(InvalidInput, "across_episodes excludes ended_only");
        }
        self.check_windows()?;
        self.check_goals()?;
        self.resize.iter().try_for_each(|(name, &size)| check_image_size(name, size))?;
        let lengths = [
            ("slice_length", self.slice_length),
            ("stride", self.stride),
            ("n_step", self.n_step),
            ("frame_stack", self.frame_stack),
        ];
        for (name, value) in lengths {
            if let Some(value) =
                value.filter(|&value| !(1..=MAX_BATCH_STEPS).contains(&(value as u64)))
            {
                bail!(InvalidInput, "{name} must be from 1 to {MAX_BATCH_STEPS}, not {value}");
            }
        }
        if !(0.0..=1.0).contains(&self.discount()) {
            bail!(InvalidInput, "gamma must be from 0 to 1, not {}", self.discount());
        }
        self.hindsight.iter().try_for_each(Hindsight::check)
    }

    /// Refuses an option that is given without the one that it belongs to.
    fn check_all_take_effect(&self) -> Result<()> {
        let prioritized = self.has_prioritized_strategy();
        let slices = ("slice_length", self.slice_length.is_some());
        let returns = ("n_step", self.n_step.is_some());
        let options = [
            ("alpha", self.alpha.is_some(), prioritized),
            ("beta", self.beta.is_some(), prioritized),
            ("epsilon", self.epsilon.is_some(), prioritized),
            ("slice_by", self.slice_by.is_some(), slices),
            ("stride", self.stride.is_some(), slices),
            ("pad", self.pad, slices),
            ("across_episodes", self.across_episodes, slices),
            ("gamma", self.gamma.is_some(), returns),
            ("sum_rewards", self.sum_rewards.is_some(), returns),
            ("frame_pad", self.frame_pad.is_some(), ("frame_stack", self.frame_stack.is_some())),
            ("window_pad", self.window_pad.is_some(), ("windows", !self.windows.is_empty())),
            ("turns", self.turns.is_some(), ("seed", self.seed.is_some())),
        ];
        let mut given = options.into_iter().filter(|option| option.1);
        given.try_for_each(|(name, _, needed)| check_needed(name, needed))
    }

    fn has_prioritized_strategy(&self) -> (&'static str, bool) {
        ("strategy=\"prioritized\"", self.strategy == Strategy::Prioritized)
    }

    pub(crate) fn check_new_beta(&self, beta: f64) -> Result<()> {
        check_exponent("beta", beta)?;
        check_needed("beta", self.has_prioritized_strategy())
    }

    fn check_windows(&self) -> Result<()> {
        let mut total = 0;
        for (name, offsets) in &self.windows {
            check_array_name(name)?;
            total += offsets.len();
            if offsets.is_empty() || total > Self::MAX_OFFSETS {
                bail!(
                    InvalidInput,
                    "the window {name:?} must have 1 to {} offsets, which is the limit for all together",
                    Self::MAX_OFFSETS
                );
            }
        }
        Ok(())
    }

    fn check_goals(&self) -> Result<()> {
        if self.goals.len() > Self::MAX_GOALS {
            bail!(InvalidInput, "there are over {} goals, which is the limit", Self::MAX_GOALS);
        }
        if self.hindsight.is_some() && !self.goals.is_empty() {
            bail!(InvalidInput, "goals exclude hindsight; give each a sampler of its own");
        }
        self.goals.iter().try_for_each(|(name, goal)| {
            check_array_name(name).and_then(|()| goal.check().at(|| format!("the goal {name:?}")))
        })
    }

    /// Refuses what a table that removes sampled steps cannot serve.
    pub(crate) fn check_against(&self, table: &Settings) -> Result<()> {
        if table.max_times_sampled.is_some() && (self.is_by_episode() || self.turns.is_some()) {
            let option = if self.is_by_episode() { "slicing by episode" } else { "taking turns" };
            bail!(InvalidInput, "{option} excludes a table with max_times_sampled");
        }
        let offsets = || self.windows.iter().flat_map(|window| &window.1);
        let is_slice = self.slice_length > Some(1);
        let looks_ahead = is_slice || offsets().any(|&offset| offset > 0);
        let (cause, remedy) = if !table.needs_every_step_sampled() || self.whole_episodes {
            return Ok(());
        } else if self.frame_stack > Some(1) || offsets().any(|&offset| offset < 0) {
            (
                "removing a sampled one takes it from the stacks and windows that follow",
                "store what comes before a step as a field of it",
            )
        } else if looks_ahead && self.strategy != Strategy::Fifo {
            (
                "removing a sampled one takes it from the slices and windows before it",
                "use strategy=\"fifo\"",
            )
        } else if self.ended_only {
            ("an episode that is longer than the limiter allows never ends", "leave ended_only out")
        } else if self.stride > Some(1) {
            ("no slice starts between two strides", "leave stride out")
        } else if is_slice && self.across_episodes && self.bootstraps() {
            (
                "slices of returns or goals stop at a last step that has no next observation",
                "pad the slices, and leave across_episodes out",
            )
        } else if is_slice && !(self.pad || self.across_episodes) {
            ("no slice starts at the last steps of an episode", "pad the slices")
        } else {
            return Ok(());
        };
        bail!(
            InvalidInput,
            "its rate limiter needs every step to be sampled, but {cause}, so writes would come to \
             wait for ever; {remedy}"
        )
    }
}

fn check_needed(option: &str, (needed, is_there): (&str, bool)) -> Result<()> {
    if !is_there {
        bail!(
            InvalidInput,
            "{option} has no effect without {needed}; give the sampler that too, or leave {option} out"
        );
    }
    Ok(())
}
