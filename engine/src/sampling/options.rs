//! A sampler's options. They are plain data, and travel to a server as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Debug};

use serde::{Deserialize, Serialize};

use super::goals::Goal;
use super::hindsight::Hindsight;
use crate::index::{Episodes, HeapOrder, Rule, ViewKey, Weighting};
use crate::model::{Batch, IdSet, Result};

const DEFAULT_ALPHA: f64 = 0.6;
const DEFAULT_BETA: f64 = 0.4;
const DEFAULT_EPSILON: f64 = 1e-8;
const DEFAULT_GAMMA: f64 = 0.99;

/// How a sampler chooses steps.
///
/// The last four always take the first step in their order, so they move on only as the table
/// removes steps: see [`TableOptions::max_times_sampled`](crate::TableOptions::max_times_sampled).
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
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
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SliceBy {
    /// All valid starts, so that long episodes are seen more often.
    #[default]
    Start,
    /// Episodes, and then the starts of the one drawn.
    Episode,
}

/// What stands in a frame stack for the time before its episode began.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FramePad {
    /// The episode's first observation.
    #[default]
    Repeat,
    /// Zeros.
    Zero,
}

/// What stands in a window for the steps outside its episode.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WindowPad {
    /// The episode's first or last step.
    #[default]
    Edge,
    /// Zeros.
    Zero,
}

/// Settings for [`Table::sampler`](crate::Table::sampler), which refuses one that is given without
/// the one that it belongs to.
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
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct SamplerOptions {
    #[doc(hidden)]
    pub name: Option<String>,
    #[doc(hidden)]
    pub strategy: Strategy,
    #[doc(hidden)]
    pub seed: Option<u64>,
    pub(crate) alpha: Option<f64>,
    pub(crate) beta: Option<f64>,
    pub(crate) epsilon: Option<f64>,
    pub(crate) turns: Option<Turns>,
    pub(crate) slice_length: Option<usize>,
    pub(crate) slice_by: Option<SliceBy>,
    pub(crate) stride: Option<usize>,
    pub(crate) pad: bool,
    pub(crate) across_episodes: bool,
    pub(crate) whole_episodes: bool,
    pub(crate) windows: Vec<(String, Vec<i64>)>,
    pub(crate) window_pad: Option<WindowPad>,
    pub(crate) episodes: Option<IdSet>,
    pub(crate) ended_only: bool,
    pub(crate) n_step: Option<usize>,
    pub(crate) gamma: Option<f64>,
    pub(crate) sum_rewards: Option<bool>,
    pub(crate) frame_stack: Option<usize>,
    pub(crate) frame_pad: Option<FramePad>,
    pub(crate) fields: Option<Vec<String>>,
    pub(crate) resize: BTreeMap<String, (usize, usize)>,
    pub(crate) channels_first: bool,
    pub(crate) hindsight: Option<Hindsight>,
    pub(crate) goals: BTreeMap<String, Goal>,
}

/// Which batches of a sequence are one sampler's.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Turns {
    pub first: u64,
    pub every: u64,
}

impl SamplerOptions {
    /// The most goals that a sampler can have.
    pub const MAX_GOALS: usize = 64;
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

    crate::setters! {
        /// See [`Strategy`].
        fn strategy(strategy: Strategy) => strategy = strategy;
        /// Makes the draws repeatable. Without it the seed is random.
        fn seed(seed: u64) => seed = Some(seed);
        /// For [`Strategy::Prioritized`], the exponent of a step's mass; 0.6 by default.
        fn alpha(alpha: f64) => alpha = Some(alpha);
        /// A weight is `(mass / least positive live mass) ^ -beta`; 0.4 by default.
        fn beta(beta: f64) => beta = Some(beta);
        /// Added to each priority; 1e-8 by default.
        fn epsilon(epsilon: f64) => epsilon = Some(epsilon);
        /// Takes only the batches `first`, `first + every` and so on of those that the seed gives.
        ///
        /// Samplers in several processes share [shuffled](Strategy::Shuffled) rounds in this way,
        /// if they have one seed and one batch size, and the table does not change during a round.
        fn turns(first: u64, every: u64) => turns = Some(Turns { first, every });
        /// Draws this many consecutive steps of one episode, as arrays of `(n, length, ...)`. A
        /// prioritized slice has its first step's priority.
        fn slice_length(length: usize) => slice_length = Some(length);
        /// See [`SliceBy`].
        fn slice_by(by: SliceBy) => slice_by = Some(by);
        /// Starts slices only at an episode's first step, and at every `stride`th after it.
        fn stride(stride: usize) => stride = Some(stride);
        /// Where no whole slice reaches the end of an ended episode, draws one that is padded with
        /// zeros and masked: for an episode that is shorter than a slice, or for what a stride
        /// leaves.
        fn pad(pad: bool) => pad = pad;
        /// Lets slices run on into the following episodes of their stream, so that short episodes
        /// and last steps are seen as often as any other. `is_first` marks each episode's first
        /// step.
        fn across_episodes(across: bool) => across_episodes = across;
        /// Draws ended episodes that have lost no step, each with its first step's priority. The
        /// arrays have their steps end to end, and [`Batch::offsets`](crate::Batch::offsets) says
        /// where each begins. With `max_times_sampled`, an episode is used up whole.
        fn whole_episodes(whole: bool) => whole_episodes = whole;
        /// See [`WindowPad`].
        fn window_pad(pad: WindowPad) => window_pad = Some(pad);
        /// Draws only from the episodes with these ids.
        fn episodes(ids: impl IntoIterator<Item = u64>)
            => episodes = Some(BTreeSet::from_iter(ids).into());
        /// Draws only from episodes that have ended, so that a final or future goal is not taken
        /// from a part of one.
        fn ended_only(ended_only: bool) => ended_only = ended_only;
        /// With `false`, an n-step `reward` is the window's own rewards, as `(n, steps, ...)`
        /// padded with zeros, and `reward_mask` marks the real ones. This is for trainers that clip
        /// or normalise each before summing.
        fn sum_rewards(sum: bool) => sum_rewards = Some(sum);
        /// Gives samples goals that their episodes reached.
        fn hindsight(hindsight: Hindsight) => hindsight = Some(hindsight);
        /// Returns each observation with those before it, oldest first, as `(n, depth, ...)`.
        fn frame_stack(depth: usize) => frame_stack = Some(depth);
        /// See [`FramePad`].
        fn frame_pad(pad: FramePad) => frame_pad = Some(pad);
        /// Decodes and returns only these arrays. `observation` also takes `observation/...`.
        fn fields(names: impl IntoIterator<Item = impl Into<String>>)
            => fields = Some(names.into_iter().map(Into::into).collect());
        /// Returns images as `(channels, height, width)`: the fields that are stored as files or
        /// video, those that are resized, and `uint8` or `uint16` with a last axis of up to 4.
        fn channels_first(channels_first: bool) => channels_first = channels_first;
    }

    /// Returns an image, or all that are nested under `name`, and their next values, at this size.
    /// `uint8` is blended bilinearly, with antialiasing. Other types take the nearest pixel.
    pub fn resize(mut self, name: impl Into<String>, height: usize, width: usize) -> Self {
        self.resize.insert(name.into(), (height, width));
        self
    }

    /// Returns a field, or all that are nested under `name`, at these offsets from the drawn step,
    /// as `(n, offsets, ...)`. Those outside the episode are padded, and false in
    /// [`Batch::masks`](crate::Batch::masks). A step is not drawn if its window reaches one that has
    /// been removed or is still to come.
    ///
    /// Other fields come at the drawn step. Next values come only if a window or [`Self::fields`]
    /// names them, or with [`Self::n_step`] or hindsight; without them last steps can be drawn too.
    /// With `n_step`, the offsets of next values and flags count from the last transition.
    pub fn window(
        mut self,
        name: impl Into<String>,
        offsets: impl IntoIterator<Item = i64>,
    ) -> Self {
        let (name, offsets) =
            (name.into(), offsets.into_iter().take(Self::MAX_OFFSETS + 1).collect());
        self.windows.retain(|window| window.0 != name);
        self.windows.push((name, offsets));
        self
    }

    /// Gives each step a goal, as the array `name`, or those nested under it. It is stacked and
    /// resized as its field is. [`Batch::masks`](crate::Batch::masks) is true where it is the step
    /// itself.
    pub fn goal(mut self, name: impl Into<String>, goal: Goal) -> Self {
        self.goals.insert(name.into(), goal);
        self
    }

    /// Makes `reward` the discounted sum over the m ≤ `steps` transitions left in the episode. The
    /// next values and the flags are the last one's, and `discount` is `gamma ^ m`, or 0 if it is
    /// terminated. A step that has been removed, or is still to come, shortens it in the same way.
    pub fn n_step(mut self, steps: usize, gamma: f64) -> Self {
        (self.n_step, self.gamma) = (Some(steps), Some(gamma));
        self
    }

    pub(super) fn weighting(&self) -> Option<Weighting> {
        (self.strategy == Strategy::Prioritized).then(|| Weighting {
            alpha: self.alpha.unwrap_or(DEFAULT_ALPHA),
            epsilon: self.epsilon.unwrap_or(DEFAULT_EPSILON),
        })
    }

    pub(crate) fn initial_beta(&self) -> f64 {
        self.beta.unwrap_or(DEFAULT_BETA)
    }

    pub(super) fn is_by_episode(&self) -> bool {
        self.slice_by == Some(SliceBy::Episode)
    }

    /// Whether a sample is consecutive steps.
    pub(super) fn is_sequence(&self) -> bool {
        self.slice_length.is_some() || self.whole_episodes
    }

    /// Whether every step of a sample must be a transition, whatever else it is.
    pub(super) fn bootstraps(&self) -> bool {
        self.n_step.is_some() || self.hindsight.is_some()
    }

    pub(super) fn discount(&self) -> f64 {
        self.gamma.unwrap_or(DEFAULT_GAMMA)
    }

    /// The view of the steps that `rule` allows.
    pub(crate) fn view_key(&self, rule: Rule, episodes: &Episodes) -> ViewKey {
        ViewKey {
            rule,
            one_per_episode: self.is_by_episode(),
            weighting: self.weighting(),
            heap: self.strategy.heap_order(),
            only: self.episodes.as_ref().map(|ids| episodes.episode_ids.numbers_of(&ids.0).into()),
        }
    }

    /// The view of the steps that can be random goals, beside the sampler's `own`.
    pub(crate) fn goal_pool(&self, own: &ViewKey) -> Option<ViewKey> {
        let behind = self.frame_stack.unwrap_or(1) as u32 - 1;
        self.goals.values().any(Goal::may_be_random).then(|| ViewKey {
            rule: Rule { behind, needs_next: own.rule.needs_next, ..Rule::ANY_STEP },
            one_per_episode: false,
            weighting: None,
            heap: None,
            only: own.only.clone(),
        })
    }

    pub(crate) fn depends_on_priorities(&self) -> bool {
        self.weighting().is_some() || self.strategy.heap_order().is_some()
    }

    /// Gives the relabelled samples that came from `source` their rewards. This runs the caller's
    /// code, so it belongs on the caller's thread, with no table locked.
    #[doc(hidden)]
    pub fn set_rewards(&self, batch: &mut Batch, source: u32) -> Result<()> {
        self.hindsight.iter().try_for_each(|h| h.set_rewards(batch, source, self.discount()))
    }

    /// The caller's function must not be dropped while a table is locked.
    pub(crate) fn without_reward_function(&self) -> Self {
        let mut options = self.clone();
        options.hindsight.iter_mut().for_each(|hindsight| hindsight.reward = None);
        options
    }
}

/// Shows what was given, by the names that Python has, and long lists by their length.
impl Debug for SamplerOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let windows =
            self.windows.iter().map(|(name, all)| format!("{name:?}: {} offsets", all.len()));
        let windows = Vec::from_iter(windows).join(", ");
        let settings = [
            ("name", self.name.as_ref().map(shown)),
            ("strategy", Some(chosen(self.strategy))),
            ("seed", self.seed.map(shown)),
            ("alpha", self.alpha.map(shown)),
            ("beta", self.beta.map(shown)),
            ("epsilon", self.epsilon.map(shown)),
            ("turns", self.turns.map(|turns| shown((turns.first, turns.every)))),
            ("slice_length", self.slice_length.map(shown)),
            ("slice_by", self.slice_by.map(chosen)),
            ("stride", self.stride.map(shown)),
            ("pad", self.pad.then(|| shown(true))),
            ("across_episodes", self.across_episodes.then(|| shown(true))),
            ("whole_episodes", self.whole_episodes.then(|| shown(true))),
            ("windows", (!windows.is_empty()).then(|| format!("{{{windows}}}"))),
            ("window_pad", self.window_pad.map(chosen)),
            ("episodes", self.episodes.as_ref().map(|ids| format!("[{} ids]", ids.0.len()))),
            ("ended_only", self.ended_only.then(|| shown(true))),
            ("n_step", self.n_step.map(shown)),
            ("gamma", self.gamma.map(shown)),
            ("sum_rewards", self.sum_rewards.map(shown)),
            ("frame_stack", self.frame_stack.map(shown)),
            ("frame_pad", self.frame_pad.map(chosen)),
            ("fields", self.fields.as_ref().map(shown)),
            ("resize", (!self.resize.is_empty()).then(|| shown(&self.resize))),
            ("channels_first", self.channels_first.then(|| shown(true))),
            ("hindsight", self.hindsight.as_ref().map(|hindsight| chosen(hindsight.from))),
            ("goals", (!self.goals.is_empty()).then(|| shown(self.goals.keys()))),
        ];
        let given =
            settings.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
        formatter.write_str(&Vec::from_iter(given).join(", "))
    }
}

fn shown(value: impl Debug) -> String {
    format!("{value:?}")
}

fn chosen(variant: impl Debug) -> String {
    shown(shown(variant).replace("Heap", "_heap").to_lowercase())
}
