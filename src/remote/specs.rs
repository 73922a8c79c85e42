//! The settings of tables and samplers, as they travel.

use serde::{Deserialize, Serialize};

use crate::data::{DType, Field, Schema};
use crate::error::{Result, error};
use crate::sample::{
    FramePad, GoalFrom, Hindsight, SamplerOptions, SliceBy, Strategy, Turns, WindowPad,
};
use crate::table::{DefaultPriority, OnDiscontinuity, RateLimiter, Remover, TableOptions};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FieldSpec {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    #[serde(default)]
    has_next: bool,
}

impl FieldSpec {
    pub fn of(field: &Field) -> Self {
        let (name, dtype) = (field.name.clone(), field.dtype.name().into());
        Self { name, dtype, shape: field.shape.clone(), has_next: field.has_next }
    }

    pub fn all_of(schema: &Schema) -> Vec<Self> {
        schema.stored().iter().map(Self::of).collect()
    }

    pub fn into_field(self) -> Result<Field> {
        let dtype = DType::from_name(&self.dtype);
        let dtype = dtype.ok_or_else(|| error!(InvalidInput, "{:?} is not a dtype", self.dtype))?;
        Ok(Field::new(self.name, dtype, &self.shape))
    }

    pub fn into_schema(specs: Vec<Self>) -> Result<Schema> {
        let mut fields = Vec::new();
        for spec in specs {
            let (has_next, field) = (spec.has_next, spec.into_field()?);
            // Marked and not paired with its next form, which would count against the limit.
            fields.push(Field { has_next, ..field });
        }
        Schema::new(fields)
    }
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TableSpec {
    capacity: Option<u64>,
    fields: Option<Vec<FieldSpec>>,
    mutable: Option<Vec<String>>,
    on_discontinuity: Option<OnDiscontinuity>,
    default_priority: Option<DefaultPriority>,
    remover: Option<Remover>,
    keeps_remover_alpha: bool,
    max_times_sampled: Option<u32>,
    /// The arguments of [`RateLimiter::sample_to_insert_range`].
    rate_limiter: Option<(f64, u64, f64, f64)>,
}

impl TableSpec {
    pub fn of(options: TableOptions) -> Self {
        let arguments =
            |RateLimiter(l)| (l.samples_per_insert, l.min_size, l.least_lead, l.most_lead);
        Self {
            capacity: options.capacity,
            fields: options.schema.as_ref().map(FieldSpec::all_of),
            mutable: options.mutable,
            on_discontinuity: options.on_discontinuity,
            default_priority: options.default_priority,
            remover: options.remover,
            keeps_remover_alpha: options.keeps_remover_alpha,
            max_times_sampled: options.max_times_sampled,
            rate_limiter: options.rate_limiter.map(arguments),
        }
    }

    pub fn into_options(self) -> Result<TableOptions> {
        let limiter = |(ratio, size, least, most)| {
            RateLimiter::sample_to_insert_range(ratio, size, least, most)
        };
        let options = TableOptions {
            capacity: self.capacity,
            schema: self.fields.map(FieldSpec::into_schema).transpose()?,
            mutable: None,
            on_discontinuity: self.on_discontinuity,
            default_priority: self.default_priority,
            remover: self.remover,
            keeps_remover_alpha: self.keeps_remover_alpha,
            max_times_sampled: self.max_times_sampled,
            rate_limiter: self.rate_limiter.map(limiter),
        };
        Ok(self.mutable.into_iter().fold(options, TableOptions::mutable))
    }
}

/// Named as in Python.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SamplerSpec {
    name: Option<String>,
    strategy: Strategy,
    seed: Option<u64>,
    alpha: Option<f64>,
    beta: Option<f64>,
    epsilon: Option<f64>,
    turns: Option<Turns>,
    slice_length: Option<usize>,
    slice_by: Option<SliceBy>,
    pad: bool,
    across_episodes: bool,
    windows: Vec<(String, Vec<i64>)>,
    window_pad: Option<WindowPad>,
    episodes: Option<Vec<u64>>,
    n_step: Option<usize>,
    gamma: Option<f64>,
    sum_rewards: Option<bool>,
    frame_stack: Option<usize>,
    frame_pad: Option<FramePad>,
    fields: Option<Vec<String>>,
    hindsight: Option<HindsightSpec>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct HindsightSpec {
    from: GoalFrom,
    share: f64,
    achieved: String,
    desired: String,
    /// Whether the client replaces the rewards.
    has_reward: bool,
}

impl SamplerSpec {
    pub fn of(options: SamplerOptions) -> Self {
        let hindsight = options.hindsight.map(|h| HindsightSpec {
            from: h.from,
            share: h.share,
            achieved: h.achieved,
            desired: h.desired,
            has_reward: h.has_reward,
        });
        Self {
            name: options.name,
            strategy: options.strategy,
            seed: options.seed,
            alpha: options.alpha,
            beta: options.beta,
            epsilon: options.epsilon,
            turns: options.turns,
            slice_length: options.slice_length,
            slice_by: options.slice_by,
            pad: options.pad,
            across_episodes: options.is_across_episodes,
            windows: options.windows,
            window_pad: options.window_pad,
            episodes: options.episodes.map(|ids| ids.to_vec()),
            n_step: options.n_step,
            gamma: options.gamma,
            sum_rewards: options.sums_rewards,
            frame_stack: options.frame_stack,
            frame_pad: options.frame_pad,
            fields: options.fields,
            hindsight,
        }
    }

    pub fn into_options(self) -> SamplerOptions {
        let hindsight = self.hindsight.map(|spec| Hindsight {
            has_reward: spec.has_reward,
            ..Hindsight::new(spec.from).share(spec.share).goals(spec.achieved, spec.desired)
        });
        let options = SamplerOptions {
            name: self.name,
            strategy: self.strategy,
            seed: self.seed,
            alpha: self.alpha,
            beta: self.beta,
            epsilon: self.epsilon,
            turns: self.turns,
            slice_by: self.slice_by,
            fields: self.fields,
            hindsight,
            slice_length: self.slice_length,
            pad: self.pad,
            is_across_episodes: self.across_episodes,
            n_step: self.n_step,
            gamma: self.gamma,
            sums_rewards: self.sum_rewards,
            frame_stack: self.frame_stack,
            frame_pad: self.frame_pad,
            windows: self.windows,
            window_pad: self.window_pad,
            episodes: None,
        };
        self.episodes.into_iter().fold(options, SamplerOptions::episodes)
    }
}
