use std::sync::Arc;

use super::Hindsight;
use crate::error::{Result, bail};
use crate::index::{HeapOrder, Weighting, sorted_set};
use crate::limits::{MAX_BATCH_STEPS, check_array_name, check_name};
use crate::read::{FieldWindows, Selection, Span, Window};
use crate::rows::Rows;
use crate::store::records::SettingsRecord;

/// How a sampler chooses steps.
///
/// The last four always take the first step in their order, so they move on only as the table
/// removes steps: see [`TableOptions::max_times_sampled`](crate::TableOptions::max_times_sampled).
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Strategy {
    /// Independently, each with the same chance.
    #[default]
    Uniform,
    /// Independently, each in proportion to its mass, `(priority + epsilon) ^ alpha`. If every
    /// mass is 0, uniformly.
    Prioritized,
    /// Each once in a random order, then again. Steps written during a round join the next one.
    Shuffled,
    /// The oldest.
    Fifo,
    /// The newest.
    Lifo,
    /// That of the greatest priority; of equals, the one whose priority was set longest ago.
    MaxHeap,
    /// That of the least priority, with ties as for [`Self::MaxHeap`].
    MinHeap,
}

impl Strategy {
    pub(super) fn is_ordered(self) -> bool {
        matches!(self, Self::Fifo | Self::Lifo | Self::MaxHeap | Self::MinHeap)
    }

    pub(crate) fn heap_order(self) -> Option<HeapOrder> {
        match self {
            Self::MaxHeap => Some(HeapOrder::GreatestFirst),
            Self::MinHeap => Some(HeapOrder::LeastFirst),
            _ => None,
        }
    }
}

/// What a slice sampler is uniform over.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum SliceBy {
    /// All valid starts, so that long episodes are seen more often.
    #[default]
    Start,
    /// Episodes, and then the starts of the one drawn.
    Episode,
}

/// What stands in a frame stack for the time before its episode began.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum FramePad {
    /// The episode's first observation.
    #[default]
    Repeat,
    /// Zeros.
    Zero,
}

/// What stands in a window for the steps outside its episode.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum WindowPad {
    /// The nearest live step of the episode.
    #[default]
    Edge,
    /// Zeros.
    Zero,
}

/// Settings for [`Table::sampler`](crate::Table::sampler).
///
/// ```
/// use replaydb::{SamplerOptions, Strategy};
///
/// let rainbow = SamplerOptions::named("learner")
///     .strategy(Strategy::Prioritized)
///     .alpha(0.5)
///     .n_step(3, 0.99)
///     .frame_stack(4)
///     .seed(0);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SamplerOptions {
    pub(crate) name: Option<String>,
    pub(crate) strategy: Strategy,
    pub(crate) seed: Option<u64>,
    pub(crate) beta: f64,
    pub(crate) slice_by: SliceBy,
    pub(crate) fields: Option<Vec<String>>,
    pub(crate) hindsight: Option<Hindsight>,
    pub(crate) weighting: Weighting,
    pub(crate) slice_length: Option<usize>,
    pub(crate) pad: bool,
    pub(crate) is_across_episodes: bool,
    pub(crate) windows: FieldWindows,
    pub(crate) episodes: Option<Arc<Vec<u64>>>,
    pub(crate) n_step: Option<(usize, f64)>,
    pub(crate) sums_rewards: bool,
    pub(crate) frame_stack: Option<usize>,
    pub(crate) frame_pad: FramePad,
}

impl Default for SamplerOptions {
    fn default() -> Self {
        Self {
            name: None,
            strategy: Strategy::default(),
            seed: None,
            beta: 0.4,
            slice_by: SliceBy::default(),
            fields: None,
            hindsight: None,
            weighting: Weighting { alpha: 0.6, epsilon: 1e-8 },
            slice_length: None,
            pad: false,
            is_across_episodes: false,
            windows: FieldWindows::default(),
            episodes: None,
            n_step: None,
            sums_rewards: true,
            frame_stack: None,
            frame_pad: FramePad::default(),
        }
    }
}

impl SamplerOptions {
    /// The most offsets that a sampler's windows can have between them.
    pub const MAX_OFFSETS: usize = 1 << 20;

    /// Uniform transitions from a sampler that is not saved.
    pub fn new() -> Self {
        Self::default()
    }

    /// A sampler whose position and `beta` are saved with commits and checkpoints. Asked for
    /// again, it goes on where it was. A read-only database has none.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// See [`Strategy`].
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.strategy = strategy;
        self
    }

    /// Makes the draws repeatable. Without it the seed is random.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The exponent of a step's mass; 0.6 by default.
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.weighting.alpha = alpha;
        self
    }

    /// A weight is `(mass / least positive live mass) ^ -beta`; 0.4 by default.
    pub fn beta(mut self, beta: f64) -> Self {
        self.beta = beta;
        self
    }

    /// Added to each priority; 1e-8 by default.
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.weighting.epsilon = epsilon;
        self
    }

    /// Draws this many consecutive steps of one episode, as arrays of `(n, length, ...)`. A
    /// prioritized slice has its first step's priority.
    pub fn slice_length(mut self, length: usize) -> Self {
        self.slice_length = Some(length);
        self
    }

    /// See [`SliceBy`].
    pub fn slice_by(mut self, by: SliceBy) -> Self {
        self.slice_by = by;
        self
    }

    /// Draws episodes shorter than a slice too, padded with zeros and masked.
    pub fn pad(mut self, pad: bool) -> Self {
        self.pad = pad;
        self
    }

    /// Lets slices run on into the following episodes of their stream, so that short episodes and
    /// last steps are seen as often as any other. `is_first` marks each episode's first step.
    pub fn across_episodes(mut self, across: bool) -> Self {
        self.is_across_episodes = across;
        self
    }

    /// Returns a field, or all that are nested under `name`, at these offsets from the drawn step,
    /// as `(n, offsets, ...)`. Those outside the episode are padded, and false in
    /// [`Batch::masks`](crate::Batch::masks).
    ///
    /// Other fields come at the drawn step. Next values come only if a window or
    /// [`Self::fields`] names them, so every step can be drawn.
    pub fn window(
        mut self,
        name: impl Into<String>,
        offsets: impl IntoIterator<Item = i64>,
    ) -> Self {
        let (name, offsets) =
            (name.into(), offsets.into_iter().take(Self::MAX_OFFSETS + 1).collect());
        self.windows.offsets.retain(|window| window.0 != name);
        self.windows.offsets.push((name, offsets));
        self
    }

    /// See [`WindowPad`].
    pub fn window_pad(mut self, pad: WindowPad) -> Self {
        self.windows.pads_with_zeros = pad == WindowPad::Zero;
        self
    }

    /// Draws only from the episodes with these ids.
    pub fn episodes(mut self, ids: impl IntoIterator<Item = u64>) -> Self {
        self.episodes = Some(sorted_set(ids).into());
        self
    }

    /// Makes `reward` the discounted sum over the m ≤ `steps` transitions left in the episode. The
    /// next values and the flags are the last one's, and `discount` is `gamma ^ m`, or 0 if it is
    /// terminated.
    pub fn n_step(mut self, steps: usize, gamma: f64) -> Self {
        self.n_step = Some((steps, gamma));
        self
    }

    /// With `false`, an n-step `reward` is the window's own rewards, as `(n, steps, ...)` padded
    /// with zeros, and `reward_mask` marks the real ones. This is for trainers that clip or
    /// normalise each before summing.
    pub fn sum_rewards(mut self, sum: bool) -> Self {
        self.sums_rewards = sum;
        self
    }

    /// Gives transitions goals that their episodes reached.
    pub fn hindsight(mut self, hindsight: Hindsight) -> Self {
        self.hindsight = Some(hindsight);
        self
    }

    /// Returns each observation with those before it, oldest first, as `(n, depth, ...)`.
    pub fn frame_stack(mut self, depth: usize) -> Self {
        self.frame_stack = Some(depth);
        self
    }

    /// See [`FramePad`].
    pub fn frame_pad(mut self, pad: FramePad) -> Self {
        self.frame_pad = pad;
        self
    }

    /// Decodes and returns only these arrays. `observation` also takes `observation/...`.
    pub fn fields<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.fields = Some(names.into_iter().map(Into::into).collect());
        self
    }

    pub(super) fn weighting(&self) -> Option<Weighting> {
        (self.strategy == Strategy::Prioritized).then_some(self.weighting)
    }

    /// The arrays of a batch, and those that hindsight reads its goals from.
    pub(super) fn select(
        &self,
        rows: &Rows,
        window: Window,
    ) -> Result<(Selection, Option<Selection>)> {
        let windows = Some(&self.windows).filter(|windows| !windows.offsets.is_empty());
        let selection = Selection::with_windows(rows, window, self.fields.as_deref(), windows)?;
        let goals =
            self.hindsight.as_ref().map(|h| h.select_goals(rows, &selection)).transpose()?;
        Ok((selection, goals))
    }

    /// Refuses what a table that removes sampled steps cannot serve.
    pub(super) fn check_against(&self, table: &SettingsRecord) -> Result<()> {
        let Some(limit) = table.max_times_sampled else { return Ok(()) };
        if self.slice_by == SliceBy::Episode {
            bail!(InvalidInput, "slicing by episode excludes a table with max_times_sampled");
        }
        let needs_every_step = table
            .limiter
            .is_some_and(|l| l.can_block_writes() && l.samples_per_insert >= limit.into());
        if needs_every_step && self.frame_stack > Some(1) {
            bail!(
                InvalidInput,
                "its rate limiter needs every step to be sampled, but removing a sampled one takes \
                 a frame from the stacks that follow, so writes would come to wait for ever"
            );
        }
        let reaches_all = self.pad || (self.is_across_episodes && self.strategy == Strategy::Fifo);
        if needs_every_step && self.slice_length > Some(1) && !reaches_all {
            bail!(
                InvalidInput,
                "its rate limiter needs every step to be sampled, but no slice starts at the last \
                 steps of an episode, so writes would come to wait for ever; pad the slices"
            );
        }
        Ok(())
    }

    fn check_windows(&self) -> Result<()> {
        if self.windows.offsets.is_empty() && self.windows.pads_with_zeros {
            bail!(InvalidInput, "window_pad needs windows");
        }
        let mut total = 0;
        for (name, offsets) in &self.windows.offsets {
            check_array_name(name)?;
            total += offsets.len();
            if offsets.is_empty() || total > Self::MAX_OFFSETS {
                bail!(
                    InvalidInput,
                    "the window {name:?} must have 1 to {} offsets, which is the limit for all together",
                    Self::MAX_OFFSETS
                );
            }
            if self.slice_length.or(self.frame_stack).is_some()
                || self.n_step.is_some()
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

    /// Checks every setting, and returns the shape of a sample.
    pub(crate) fn to_window(&self) -> Result<Window> {
        self.name.iter().try_for_each(|name| check_name("sampler", name))?;
        check_exponent("alpha", self.weighting.alpha)?;
        check_exponent("beta", self.beta)?;
        check_exponent("epsilon", self.weighting.epsilon)?;
        if self.slice_by == SliceBy::Episode && self.strategy != Strategy::Uniform {
            bail!(InvalidInput, "slicing by episode needs the uniform strategy");
        }
        if !self.sums_rewards && self.n_step.is_none() {
            bail!(InvalidInput, "sum_rewards needs n_step");
        }
        if self.is_across_episodes && (self.pad || self.slice_by == SliceBy::Episode) {
            bail!(InvalidInput, "across_episodes excludes pad and slicing by episode");
        }
        self.check_windows()?;
        let span = match (self.slice_length, self.n_step) {
            (Some(_), Some(_)) => bail!(InvalidInput, "slice_length and n_step exclude each other"),
            (Some(len), None) => Span::Slice {
                len: length("slice_length", len)?,
                pad: self.pad,
                is_across_episodes: self.is_across_episodes,
            },
            _ if self.pad || self.slice_by == SliceBy::Episode || self.is_across_episodes => {
                bail!(InvalidInput, "pad, slice_by and across_episodes need a slice_length")
            }
            (None, Some((steps, gamma @ 0.0..=1.0))) => Span::NStep {
                steps: length("n_step", steps)?,
                gamma,
                sums_rewards: self.sums_rewards,
            },
            (None, Some((_, gamma))) => {
                bail!(InvalidInput, "gamma must be from 0 to 1, not {gamma}")
            }
            (None, None) => Span::Transition,
        };
        let stack = self.frame_stack.map(|depth| length("frame_stack", depth)).transpose()?;
        let window = Window {
            span,
            stack,
            pads_stack_with_zeros: self.frame_pad == FramePad::Zero,
            ..Window::STORED
        };
        self.hindsight.iter().try_for_each(|hindsight| hindsight.check(window))?;
        Ok(window)
    }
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
