//! Which arrays a batch has. This is worked out once for a sampler, not for each batch.

use std::sync::Arc;

use super::window::{Span, Window};
use crate::data::schema::{NEXT_PREFIX, REWARD, TERMINATED, TRUNCATED, is_within};
use crate::data::{DType, Field, Shape};
use crate::error::{Result, bail};
use crate::index::Rule;
use crate::limits::{MAX_BATCH_BYTES, MAX_BATCH_STEPS};
use crate::rows::Rows;

const DISCOUNT: &str = "discount";
const REWARD_MASK: &str = "reward_mask";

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
    Terminated,
    Truncated,
}

#[derive(Debug)]
pub(super) struct Output {
    pub content: Content,
    pub is_stacked: bool,
    pub dtype: DType,
    /// The shape of one sample.
    pub shape: Shape,
}

#[derive(Debug)]
pub(crate) struct Selection {
    pub(super) window: Window,
    pub(super) names: Arc<[String]>,
    pub(super) outputs: Vec<Output>,
    /// Which steps can be read this way.
    pub rule: Rule,
    steps_per_sample: u64,
    bytes_per_sample: u64,
}

impl Selection {
    /// Takes every array, or those that `only` names. A name also takes what is nested under it.
    pub fn new<S: AsRef<str>>(rows: &Rows, window: Window, only: Option<&[S]>) -> Result<Self> {
        let mut outputs = available(rows, window)?;
        if let Some(only) = only {
            let is_known = |name: &S| outputs.iter().any(|o| is_within(&o.0, name.as_ref()));
            if let Some(unknown) = only.iter().find(|name| !is_known(name)) {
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
        let (names, outputs): (Vec<String>, Vec<Output>) = outputs.into_iter().unzip();
        let has_next = outputs.iter().any(|output| matches!(output.content, Content::Next(_)));
        let (span, allows_short, needs_next, steps) = match window.span {
            Span::Slice { len, pad } => (len, pad, has_next, len),
            Span::NStep { steps, .. } => (1, false, has_transitions(rows), steps),
            Span::Stored | Span::Transition => (1, false, has_transitions(rows), 1),
        };
        let depth = window.stack.unwrap_or(1);
        let bytes = |output: &Output| {
            let size = output.dtype.size().unwrap_or(size_of::<Vec<u8>>()) as u64;
            output.shape.iter().fold(size, |bytes, &side| bytes.saturating_mul(side as u64))
        };
        Ok(Self {
            window,
            names: names.into(),
            rule: Rule { behind: depth - 1, span, allows_short, needs_next },
            steps_per_sample: u64::from(steps) * u64::from(depth),
            bytes_per_sample: outputs.iter().map(bytes).fold(0, u64::saturating_add),
            outputs,
        })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    pub fn check_size(&self, samples: usize) -> Result<()> {
        let steps = self.steps_per_sample.saturating_mul(samples as u64);
        let bytes = self.bytes_per_sample.saturating_mul(samples as u64);
        if steps > MAX_BATCH_STEPS || bytes > MAX_BATCH_BYTES {
            bail!(
                InvalidInput,
                "a batch of {samples} has {steps} steps in {bytes} bytes; the limits are \
                 {MAX_BATCH_STEPS} and {MAX_BATCH_BYTES}"
            );
        }
        Ok(())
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
        Span::Stored => (rows.next_was_given, None, false),
        Span::Slice { len, .. } => (rows.next_was_given, Some(len), false),
        Span::Transition => (true, None, false),
        Span::NStep { .. } => (true, None, true),
    };
    let output = |content, field: &Field| {
        let stack = window.stack.filter(|_| field.is_observation());
        let leading = slice_len.into_iter().chain(stack).map(|side| side as usize);
        let shape = leading.chain(field.shape.iter().copied()).collect();
        Output { content, is_stacked: stack.is_some(), dtype: field.dtype, shape }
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
    outputs.push(scalar(TERMINATED, Content::Terminated, DType::Bool));
    outputs.push(scalar(TRUNCATED, Content::Truncated, DType::Bool));
    outputs.extend(is_n_step.then(|| scalar(DISCOUNT, Content::Discount, sum_type)));
    outputs.extend(unsummed.map(|steps| {
        let mask = Field::new(REWARD_MASK, DType::Bool, &[steps]);
        (REWARD_MASK.into(), output(Content::RewardMask, &mask))
    }));
    Ok(outputs)
}
