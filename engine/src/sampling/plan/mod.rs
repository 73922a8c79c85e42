//! The plan: which arrays a batch has, and which steps each is read from. It is worked out once
//! for a sampler, and not for each batch.
//!
//! Every array takes the same way from the drawn step, and leaves out what it does not need:
//!
//! ```text
//! drawn step -> slice -> anchor (itself, horizon or goal) -> window -> lookahead -> stack -> side
//! ```

mod build;
mod contents;
pub(super) mod route;

use std::sync::Arc;

use self::route::{Route, RouteId};
use super::hindsight::Hindsight;
use crate::index::{Rule, ViewKey};
use crate::model::image::Rendering;
use crate::model::limits::check_batch;
use crate::model::{Context, DType, Field, Recycler, Result, Shape, memory, shape};

/// A sample's id, weight and probability, and what drawing it takes.
const BYTES_PER_DRAW: usize = 32;

/// What an array has at each cell of its route. Fields are numbered as in the schema.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Content {
    Field(usize),
    /// A field's discounted sum over each lookahead.
    Return(usize),
    /// Gamma to the power of each lookahead's real length, or 0 if it terminates.
    Discount,
    IsReal,
    Id,
    /// Whether a step is its episode's first. A stored field may say so of other steps too.
    IsFirst(Option<usize>),
    Terminated,
    /// Unless it is as it was written, a cut counts too.
    Truncated {
        is_as_written: bool,
    },
}

#[derive(Debug)]
pub(super) struct PlannedArray {
    pub content: Content,
    pub route: RouteId,
    /// If it is first read as it is stored, and then decoded: the field, and what to make of it.
    pub frames: Option<(Field, Rendering)>,
    pub dtype: DType,
    /// The shape of one sample.
    pub shape: Shape,
}

impl PlannedArray {
    #[inline]
    pub fn has_items(&self) -> bool {
        shape::has_items(self.dtype, &self.shape)
    }
}

#[derive(Debug)]
pub(super) struct Relabelling {
    pub hindsight: Hindsight,
    /// The route to the new goals' steps. Their values are the last output.
    pub goal_steps: RouteId,
    /// The number of the field that they replace.
    pub desired: usize,
    /// The names of the outputs that follow the batch's own. See [`Batch::reward_inputs`].
    pub reward_inputs: Vec<String>,
}

/// Which arrays to read, and how.
#[derive(Debug, Default)]
pub struct Plan {
    /// Each with the axes that it gives a sample.
    pub(super) routes: Vec<(Route, Shape)>,
    /// The first of them are the batch's, and have the `names`.
    pub(super) outputs: Vec<PlannedArray>,
    pub(super) names: Arc<[String]>,
    /// The route to each slice's steps, and whether there can be padding among them.
    pub(super) slice: Option<(RouteId, bool)>,
    /// The name and route of each window, and then of each goal.
    pub(super) masks: Vec<(String, RouteId)>,
    /// The route to the flags that end each of [`Content::Discount`]'s lookaheads.
    pub(super) lookahead_ends: RouteId,
    pub(super) gamma: f64,
    pub(super) relabelling: Option<Relabelling>,
    /// Whether decoded frames go into the cache. A scan would only fill it.
    pub(super) keeps_frames: bool,
    pub(super) leaves_encoded: bool,
    pub(super) recycler: Arc<Recycler>,
    /// Which steps can be read this way.
    pub(crate) rule: Rule,
    /// The only episodes that slices may run on into.
    pub(crate) episodes: Option<Arc<Vec<u64>>>,
    /// The view that random goals come from.
    pub(crate) goal_pool: Option<Arc<ViewKey>>,
    /// That of the layout that it was made for.
    pub(crate) fields_key: u64,
    steps_per_sample: u64,
    pub(crate) bytes_per_sample: u64,
}

impl Plan {
    /// Each encoded field then comes as its items.
    pub(crate) fn leaving_encoded(self) -> Self {
        Self { leaves_encoded: true, ..self }
    }

    /// The name, type and shape of one sample of each array.
    pub(crate) fn fields(&self) -> impl Iterator<Item = Field> {
        self.names.iter().zip(&self.outputs).map(|(name, o)| Field::new(name, o.dtype, &o.shape))
    }

    #[inline]
    pub(crate) fn size(&self, samples: usize) -> Size {
        // An empty batch still has the shape of one sample.
        let times = |each: u64| each.saturating_mul(samples.max(1) as u64);
        Size { samples, steps: times(self.steps_per_sample), bytes: times(self.bytes_per_sample) }
    }

    #[inline]
    pub(crate) fn check_size(&self, samples: usize) -> Result<()> {
        // Hindsight copies the rows that it relabels.
        self.size(samples).check(1 + usize::from(self.relabelling.is_some()))
    }

    /// The length of the axis that a route has added last.
    pub(super) fn last_axis(&self, route: RouteId) -> usize {
        self.routes[route].1.last().copied().unwrap_or(1)
    }
}

/// What the limits count of a batch. Strings' contents are not known until they are read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    pub samples: usize,
    pub steps: u64,
    pub bytes: u64,
}

impl Size {
    pub fn plus(self, other: Self) -> Self {
        Self {
            samples: self.samples.saturating_add(other.samples),
            steps: self.steps.saturating_add(other.steps),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }

    /// Checks the limits, and that there is memory for as many `copies` of the batch.
    #[inline]
    pub fn check(self, copies: usize) -> Result<()> {
        let Self { samples, steps, bytes } = self;
        check_batch(samples, steps, bytes)?;
        let needed = bytes as usize + steps as usize * size_of::<u64>() + samples * BYTES_PER_DRAW;
        memory::check(copies * needed).at(|| format!("a batch of {samples}"))
    }
}
