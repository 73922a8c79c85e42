//! Which arrays a batch has. This is worked out once for a sampler, not for each batch.

use std::sync::Arc;

use super::offsets::{FieldWindow, FieldWindows};
use super::window::{Span, Window};
use crate::data::schema::{NEXT_PREFIX, REWARD, TERMINATED, TRUNCATED, is_within};
use crate::data::{DType, Field, Shape, Spares, memory};
use crate::error::{Context, Result, bail};
use crate::index::Rule;
use crate::limits::{check_array_name, check_batch};
use crate::rows::Rows;

const DISCOUNT: &str = "discount";
const IS_FIRST: &str = "is_first";
const REWARD_MASK: &str = "reward_mask";
/// A sample's id, weight and probability, and what drawing it takes.
const BYTES_PER_DRAW: usize = 32;

/// Fields are numbered as in the schema.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Content {
    Current(usize),
    Next(usize),
    /// The discounted sum of a field over an n-step window.
    Return(usize),
    /// A field at each step of an n-step window.
    Rewards(usize),
    /// Whether each step of an n-step window is real.
    RewardMask,
    Discount,
    /// Whether a step is its episode's first. A stored field may say so of other steps too.
    First(Option<usize>),
    Terminated,
    Truncated,
}

#[derive(Debug)]
pub(super) struct Output {
    pub content: Content,
    pub is_stacked: bool,
    /// Its place among the selection's windows.
    pub window: Option<usize>,
    /// Its field, if that is stored as image files.
    pub encoded: Option<usize>,
    pub dtype: DType,
    /// The shape of one sample.
    pub shape: Shape,
}

#[derive(Debug)]
pub(crate) struct Selection {
    pub(super) window: Window,
    pub(super) names: Arc<[String]>,
    pub(super) outputs: Vec<Output>,
    pub(super) windows: Vec<FieldWindow>,
    pub(super) spares: Arc<Spares>,
    /// Which steps can be read this way.
    pub rule: Rule,
    /// The only episodes that slices may run on into.
    pub episodes: Option<Arc<Vec<u64>>>,
    steps_per_sample: u64,
    pub bytes_per_sample: u64,
}

impl Selection {
    /// Takes every array, or those that `only` names. A name also takes what is nested under it.
    pub fn new<S: AsRef<str>>(rows: &Rows, window: Window, only: Option<&[S]>) -> Result<Self> {
        Self::with_windows(rows, window, only, None)
    }

    /// With `windows`, next values come only if they are named, so that last steps can be drawn.
    pub fn with_windows<S: AsRef<str>>(
        rows: &Rows,
        window: Window,
        only: Option<&[S]>,
        windows: Option<FieldWindows<'_>>,
    ) -> Result<Self> {
        let mut outputs = available(rows, window)?;
        if let Some(windows) = windows.filter(|_| only.is_none()) {
            let is_named =
                |name: &str| windows.offsets.iter().any(|window| is_within(name, &window.0));
            outputs.retain(|(name, o)| !matches!(o.content, Content::Next(_)) || is_named(name));
        }
        if let Some(only) = only {
            let is_known = |name: &S| outputs.iter().any(|o| is_within(&o.0, name.as_ref()));
            if let Some(unknown) = only.iter().find(|name| !is_known(name)) {
                check_array_name(unknown.as_ref())?;
                let known: Vec<_> = outputs.iter().map(|output| &output.0).collect();
                bail!(InvalidInput, "there is no field {:?}, only {known:?}", unknown.as_ref());
            }
            outputs.retain(|output| only.iter().any(|name| is_within(&output.0, name.as_ref())));
        }
        for (name, computed) in [(DISCOUNT, Content::Discount), (REWARD_MASK, Content::RewardMask)]
        {
            if outputs.iter().filter(|output| output.0 == name).count() < 2 {
                continue;
            }
            if only.is_none() {
                bail!(
                    InvalidInput,
                    "n-step batches have their own {name:?}; choose fields to leave the stored one out"
                );
            }
            // Once fields are chosen, the name means the computed one.
            outputs.retain(|output| output.0 != name || output.1.content == computed);
        }
        let windows = windows.map_or(Ok(Vec::new()), |windows| windows.apply(&mut outputs))?;
        let (names, outputs): (Vec<String>, Vec<Output>) = outputs.into_iter().unzip();
        let needs_next =
            outputs.iter().any(|o| matches!(o.content, Content::Next(_)) && o.window.is_none());
        let depth = window.stack.unwrap_or(1);
        let single =
            Rule { behind: depth - 1, needs_next: has_transitions(rows), ..Rule::ANY_STEP };
        let (rule, steps) = match window.span {
            Span::Slice { len, pad, is_across_episodes } => (
                Rule { span: len, allows_short: pad, needs_next, is_across_episodes, ..single },
                len.into(),
            ),
            Span::NStep { steps, .. } => (single, steps.into()),
            _ if windows.is_empty() => (single, 1),
            _ => (
                windows.iter().fold(Rule { needs_next, ..single }, |rule, w| w.widen(rule)),
                windows.iter().map(|w| w.offsets.len() as u64).sum(),
            ),
        };
        let bytes = |output: &Output| {
            let size = output.dtype.size().unwrap_or(size_of::<Vec<u8>>()) as u64;
            output.shape.iter().fold(size, |bytes, &side| bytes.saturating_mul(side as u64))
        };
        Ok(Self {
            window,
            names: names.into(),
            windows,
            spares: Arc::default(),
            episodes: None,
            rule,
            steps_per_sample: u64::from(depth) * steps,
            bytes_per_sample: outputs.iter().map(bytes).fold(0, u64::saturating_add),
            outputs,
        })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The name, type and shape of one sample of each array.
    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.names.iter().zip(&self.outputs).map(|(name, o)| Field::new(name, o.dtype, &o.shape))
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    #[inline]
    pub fn size(&self, samples: usize) -> Size {
        // An empty batch still has the shape of one sample.
        let times = |each: u64| each.saturating_mul(samples.max(1) as u64);
        Size { samples, steps: times(self.steps_per_sample), bytes: times(self.bytes_per_sample) }
    }

    pub fn check_size(&self, samples: usize) -> Result<()> {
        self.size(samples).check(1)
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

/// Whether a sampled step comes with next values, and so must have them.
fn has_transitions(rows: &Rows) -> bool {
    !rows.layout.next_fields.is_empty()
}

fn available(rows: &Rows, window: Window) -> Result<Vec<(String, Output)>> {
    let schema = &rows.layout.schema;
    if window.stack.is_some() && !schema.has_observation() {
        bail!(InvalidInput, "frame stacks need an \"observation\" field");
    }
    let (has_next, slice_len, is_n_step) = match window.span {
        Span::Stored => (rows.next_was_given || window.always_has_next, None, false),
        Span::Slice { len, .. } => (rows.next_was_given, Some(len), false),
        Span::Transition => (true, None, false),
        Span::NStep { .. } => (true, None, true),
    };
    let output = |content, field: &Field| {
        let stack = window.stack.filter(|_| field.is_observation());
        let leading = slice_len.into_iter().chain(stack).map(|side| side as usize);
        let shape = leading.chain(field.shape.iter().copied()).collect();
        let encoded = match content {
            Content::Current(number) | Content::Next(number) if field.is_encoded => Some(number),
            _ => None,
        };
        let (is_stacked, dtype) = (stack.is_some(), field.dtype);
        Output { content, is_stacked, window: None, encoded, dtype, shape }
    };
    let scalar =
        |name: &str, content, dtype| (name.into(), output(content, &Field::new(name, dtype, &[])));
    let sum_type = match schema.field(REWARD).map(Field::dtype) {
        Some(DType::F64) => DType::F64,
        None | Some(DType::Bytes | DType::Text) if is_n_step => {
            bail!(InvalidInput, "n-step returns need a numeric {REWARD:?} field")
        }
        _ => DType::F32,
    };
    let unsummed = match window.span {
        Span::NStep { steps, sums_rewards: false, .. } => Some(steps as usize),
        _ => None,
    };
    let mut outputs = Vec::new();
    for (number, field) in schema.stored().iter().enumerate() {
        let mut current = output(Content::Current(number), field);
        if let Some(steps) = unsummed.filter(|_| field.name == REWARD) {
            current.content = Content::Rewards(number);
            current.shape.insert(0, steps);
        } else if is_n_step && field.name == REWARD {
            current = Output { content: Content::Return(number), dtype: sum_type, ..current };
        }
        outputs.push((field.name.clone(), current));
    }
    for &number in rows.layout.next_fields.iter().filter(|_| has_next) {
        let field = &schema.stored()[number];
        outputs
            .push((format!("{NEXT_PREFIX}{}", field.name), output(Content::Next(number), field)));
    }
    if let Span::Slice { is_across_episodes: true, .. } = window.span {
        match schema.stored().iter().position(|field| field.name == IS_FIRST) {
            Some(number) if schema.stored()[number].is_one_number() => {
                outputs[number].1.content = Content::First(Some(number));
            }
            Some(_) => bail!(InvalidInput, "slices across episodes need {IS_FIRST:?} to be a flag"),
            None => outputs.push(scalar(IS_FIRST, Content::First(None), DType::Bool)),
        }
    }
    outputs.push(scalar(TERMINATED, Content::Terminated, DType::Bool));
    outputs.push(scalar(TRUNCATED, Content::Truncated, DType::Bool));
    outputs.extend(is_n_step.then(|| scalar(DISCOUNT, Content::Discount, sum_type)));
    outputs.extend(unsummed.map(|steps| {
        let mask = Field::new(REWARD_MASK, DType::Bool, &[steps]);
        (REWARD_MASK.into(), output(Content::RewardMask, &mask))
    }));
    Ok(outputs)
}
