//! Which arrays a batch can have, and which of them its options choose.

use super::Content;
use crate::model::limits::check_array_name;
use crate::model::schema::{REWARD, TERMINATED, TRUNCATED, is_within};
use crate::model::{DType, Field, Result, Schema, bail};
use crate::sampling::options::SamplerOptions;
use crate::storage::Rows;

const DISCOUNT: &str = "discount";
const IS_FIRST: &str = "is_first";
const REWARD_MASK: &str = "reward_mask";

/// An array, before it has a route.
#[derive(Clone)]
pub(super) struct Wanted {
    /// Its name, and the type and shape of one cell.
    pub field: Field,
    pub content: Content,
    /// Whether it comes from what follows a step: a next value or a flag.
    pub is_next: bool,
    /// Whether it is made from each step's lookahead.
    pub is_of_lookahead: bool,
    pub is_stacked: bool,
}

impl Wanted {
    pub fn stored(number: usize, field: &Field, is_next: bool) -> Self {
        let named = if is_next { field.next() } else { field.clone() };
        Self {
            field: named,
            content: Content::Field(number),
            is_next,
            is_of_lookahead: false,
            is_stacked: field.is_observation(),
        }
    }

    pub fn computed(name: &str, content: Content, dtype: DType) -> Self {
        Self {
            field: Field::new(name, dtype, &[]),
            content,
            is_next: matches!(content, Content::Terminated | Content::Truncated { .. }),
            is_of_lookahead: matches!(content, Content::Discount | Content::IsReal),
            is_stacked: false,
        }
    }

    pub fn is_next_value(&self) -> bool {
        self.is_next && matches!(self.content, Content::Field(_))
    }
}

/// The stored fields, their next values if `has_next`, and the flags.
pub(super) fn of_steps(schema: &Schema, has_next: bool, is_as_written: bool) -> Vec<Wanted> {
    let stored = |number, is_next| Wanted::stored(number, &schema.stored()[number], is_next);
    let own = (0..schema.stored().len()).map(|number| stored(number, false));
    let next = schema.next_fields.iter().filter(|_| has_next).map(|&number| stored(number, true));
    let flags =
        [(TERMINATED, Content::Terminated), (TRUNCATED, Content::Truncated { is_as_written })];
    own.chain(next)
        .chain(flags.map(|(name, flag)| Wanted::computed(name, flag, DType::Bool)))
        .collect()
}

/// What a sampler's batches have.
pub(super) fn of_samples(rows: &Rows, options: &SamplerOptions) -> Result<Vec<Wanted>> {
    let schema = rows.schema();
    if options.frame_stack.is_some() && !schema.has_observation() {
        bail!(InvalidInput, "frame stacks need an \"observation\" field");
    }

    let is_plain_slice =
        options.is_sequence() && options.windows.is_empty() && !options.bootstraps();
    let has_next = !is_plain_slice || rows.next_was_given;
    let mut all = of_steps(schema, has_next, false);
    let position = |name| schema.stored().iter().position(|field| field.name == name);
    match position(IS_FIRST) {
        _ if !options.across_episodes => {}
        Some(number) if all[number].field.is_one_number() => {
            all[number].content = Content::IsFirst(Some(number));
        }
        Some(_) => bail!(InvalidInput, "slices across episodes need {IS_FIRST:?} to be a flag"),
        None => all
            .insert(all.len() - 2, Wanted::computed(IS_FIRST, Content::IsFirst(None), DType::Bool)),
    }
    if options.n_step.is_some() {
        let Some(number) = position(REWARD).filter(|&n| all[n].field.width().is_some()) else {
            bail!(InvalidInput, "n-step returns need a numeric {REWARD:?} field");
        };
        let (reward, is_summed) = (&mut all[number], options.sum_rewards != Some(false));
        let sum_type = if reward.field.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        reward.is_of_lookahead = true;
        if is_summed {
            (reward.content, reward.field.dtype) = (Content::Return(number), sum_type);
        }
        all.push(Wanted::computed(DISCOUNT, Content::Discount, sum_type));
        all.extend(
            (!is_summed).then(|| Wanted::computed(REWARD_MASK, Content::IsReal, DType::Bool)),
        );
    }
    within_options(all, options)
}

/// Those of `all` that the options choose.
pub(super) fn within_options(
    mut all: Vec<Wanted>,
    options: &SamplerOptions,
) -> Result<Vec<Wanted>> {
    // Without next values, last steps can be drawn too.
    if !(options.windows.is_empty() || options.fields.is_some() || options.bootstraps()) {
        let is_named = |name: &str| options.windows.iter().any(|window| is_within(name, &window.0));
        all.retain(|array| !array.is_next_value() || is_named(&array.field.name));
    }
    choose(all, options.fields.as_deref())
}

/// Every array, or those that `only` names. A name also takes what is nested under it.
pub(super) fn choose<S: AsRef<str>>(
    mut all: Vec<Wanted>,
    only: Option<&[S]>,
) -> Result<Vec<Wanted>> {
    if let Some(only) = only {
        let is_known =
            |name: &S| all.iter().any(|array| is_within(&array.field.name, name.as_ref()));
        if let Some(unknown) = only.iter().find(|name| !is_known(name)) {
            check_array_name(unknown.as_ref())?;
            let known: Vec<_> = all.iter().map(|array| &array.field.name).collect();
            bail!(InvalidInput, "there is no field {:?}, only {known:?}", unknown.as_ref());
        }
        all.retain(|array| only.iter().any(|name| is_within(&array.field.name, name.as_ref())));
    }
    for name in [DISCOUNT, REWARD_MASK] {
        if all.iter().filter(|array| array.field.name == name).count() < 2 {
            continue;
        } else if only.is_none() {
            bail!(
                InvalidInput,
                "n-step batches have their own {name:?}; choose fields to leave the stored one out"
            );
        }
        // Once fields are chosen, the name means the computed one.
        all.retain(|array| array.field.name != name || array.is_of_lookahead);
    }
    Ok(all)
}
