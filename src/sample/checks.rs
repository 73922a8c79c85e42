//! Which of a sampler's options go together, and with which tables.

use super::{FramePad, SamplerOptions, Strategy};
use crate::error::{Result, bail};
use crate::limits::{MAX_BATCH_STEPS, check_array_name, check_name};
use crate::read::{Span, Window};
use crate::store::records::SettingsRecord;

const DEFAULT_GAMMA: f64 = 0.99;

impl SamplerOptions {
    /// Checks every setting, and returns the shape of a sample.
    pub(crate) fn to_window(&self) -> Result<Window> {
        self.name.iter().try_for_each(|name| check_name("sampler", name))?;
        for (name, value) in [("alpha", self.alpha), ("beta", self.beta), ("epsilon", self.epsilon)]
        {
            value.into_iter().try_for_each(|value| check_exponent(name, value))?;
        }
        self.check_all_take_effect()?;
        if self.is_by_episode() && self.strategy != Strategy::Uniform {
            bail!(InvalidInput, "slicing by episode needs the uniform strategy");
        }
        if self.is_across_episodes && (self.pad || self.is_by_episode()) {
            bail!(InvalidInput, "across_episodes excludes pad and slicing by episode");
        }
        if self.turns.is_some_and(|turns| turns.every == 0) {
            bail!(InvalidInput, "turns must come every 1 or more batches, not every 0");
        }
        self.check_windows()?;
        let span = match (self.slice_length, self.n_step, self.gamma.unwrap_or(DEFAULT_GAMMA)) {
            (Some(_), Some(_), _) => {
                bail!(InvalidInput, "slice_length and n_step exclude each other")
            }
            (Some(len), None, _) => Span::Slice {
                len: length("slice_length", len)?,
                pad: self.pad,
                is_across_episodes: self.is_across_episodes,
            },
            (None, Some(steps), gamma @ 0.0..=1.0) => Span::NStep {
                steps: length("n_step", steps)?,
                gamma,
                sums_rewards: self.sums_rewards.unwrap_or(true),
            },
            (None, Some(_), gamma) => bail!(InvalidInput, "gamma must be from 0 to 1, not {gamma}"),
            (None, None, _) => Span::Transition,
        };
        let window = Window {
            span,
            stack: self.frame_stack.map(|depth| length("frame_stack", depth)).transpose()?,
            pads_stack_with_zeros: self.frame_pad == Some(FramePad::Zero),
            ..Window::STORED
        };
        self.hindsight.iter().try_for_each(|hindsight| hindsight.check(window))?;
        Ok(window)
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
            ("pad", self.pad, slices),
            ("across_episodes", self.is_across_episodes, slices),
            ("gamma", self.gamma.is_some(), returns),
            ("sum_rewards", self.sums_rewards.is_some(), returns),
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

    pub(super) fn check_new_beta(&self, beta: f64) -> Result<()> {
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
            if self.slice_length.or(self.frame_stack).or(self.n_step).is_some()
                || self.hindsight.is_some()
            {
                bail!(
                    InvalidInput,
                    "windows exclude slice_length, n_step, frame_stack and hindsight"
                );
            }
        }
        Ok(())
    }

    /// Refuses what a table that removes sampled steps cannot serve.
    pub(super) fn check_against(&self, table: &SettingsRecord) -> Result<()> {
        if table.max_times_sampled.is_some() && (self.is_by_episode() || self.turns.is_some()) {
            let option = if self.is_by_episode() { "slicing by episode" } else { "taking turns" };
            bail!(InvalidInput, "{option} excludes a table with max_times_sampled");
        }
        let offsets = || self.windows.iter().flat_map(|window| &window.1);
        let is_slice = self.slice_length > Some(1);
        let looks_ahead = is_slice || offsets().any(|&offset| offset > 0);
        let (cause, remedy) = if !table.needs_every_step_sampled() {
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
        } else if is_slice && !(self.pad || self.is_across_episodes) {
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

pub(crate) fn check_exponent(name: &str, value: f64) -> Result<()> {
    if !(value.is_finite() && value >= 0.0) {
        bail!(InvalidInput, "{name} must be finite and not negative, not {value}");
    }
    Ok(())
}

fn length(name: &str, value: usize) -> Result<u32> {
    if !(1..=MAX_BATCH_STEPS).contains(&(value as u64)) {
        bail!(InvalidInput, "{name} must be from 1 to {MAX_BATCH_STEPS}, not {value}");
    }
    Ok(value as u32)
}
