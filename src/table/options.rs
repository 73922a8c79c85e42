use std::collections::BTreeSet;
use std::fmt::Debug;

use super::RateLimiter;
use crate::data::Schema;
use crate::error::{Result, bail};
use crate::limits::MAX_LIVE_STEPS;
use crate::rows::mutable_fields;
use crate::sample::check_exponent;
use crate::store::records::SettingsRecord;

/// What a write does when a step's `next_<field>` differs from the following step's `<field>`,
/// though neither flag is set.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum OnDiscontinuity {
    /// Refuses the write, since this usually means that environments are mixed up. The default.
    Error,
    /// Cuts the episode there.
    Split,
}

/// The priority of a step that is written without one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum DefaultPriority {
    /// The largest that the table has ever seen, and at least 1. The default.
    LargestSeen,
    /// The largest among the live steps, or 1 if none is positive.
    LargestLive,
}

/// Which steps a table removes when a write takes it past its capacity. The new ones can be among
/// them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "remote", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "remote", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Remover {
    /// The oldest. The default.
    Fifo,
    /// The newest.
    Lifo,
    /// That of the least priority; of equals, the one whose priority was set longest ago.
    MinHeap,
    /// That of the greatest priority, with ties as for [`Self::MinHeap`].
    MaxHeap,
    /// Any, each with the same chance.
    Uniform,
    /// Any, each in proportion to `priority ^ alpha`.
    Prioritized {
        /// The exponent.
        alpha: f64,
    },
}

impl Remover {
    pub(super) const KINDS: u8 = 6;

    /// By their stored numbers.
    pub(crate) fn all(alpha: f64) -> [Self; Self::KINDS as usize] {
        use Remover::*;
        [Fifo, Lifo, MinHeap, MaxHeap, Uniform, Prioritized { alpha }]
    }

    pub(crate) fn of(settings: &SettingsRecord) -> Self {
        let all = Self::all(settings.remover_alpha);
        all.get(usize::from(settings.remover)).copied().unwrap_or(Self::Fifo)
    }

    pub(crate) fn to_stored(self) -> (u8, f64) {
        let alpha = if let Self::Prioritized { alpha } = self { alpha } else { 0.0 };
        let is_alike =
            |other: &Self| std::mem::discriminant(other) == std::mem::discriminant(&self);
        (Self::all(alpha).iter().position(is_alike).unwrap_or(0) as u8, alpha)
    }
}

/// Settings for [`Database::table_with`](crate::Database::table_with).
///
/// They are fixed when the table is created. Later, one that is left out keeps its stored value,
/// and one that contradicts it is an error.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TableOptions {
    pub(crate) capacity: Option<u64>,
    pub(crate) schema: Option<Schema>,
    pub(crate) on_discontinuity: Option<OnDiscontinuity>,
    pub(crate) default_priority: Option<DefaultPriority>,
    pub(crate) remover: Option<Remover>,
    pub(crate) keeps_remover_alpha: bool,
    pub(crate) max_times_sampled: Option<u32>,
    pub(crate) rate_limiter: Option<RateLimiter>,
    pub(crate) mutable: Option<Vec<String>>,
}

impl TableOptions {
    /// No capacity, and the schema of the first write.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most steps to keep. Beyond it the [`Remover`] takes some. Unused capacity costs nothing.
    pub fn capacity(mut self, steps: u64) -> Self {
        self.capacity = Some(steps);
        self
    }

    /// The fields, into which every write is cast.
    pub fn schema(mut self, schema: Schema) -> Self {
        self.schema = Some(schema);
        self
    }

    /// The fields that [`Table::update`](crate::Table::update) can overwrite. A name also takes
    /// what is nested under it. Observations, and other fields with next values, cannot be.
    pub fn mutable<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        let names: BTreeSet<String> = names.into_iter().map(Into::into).collect();
        self.mutable = Some(names.into_iter().collect());
        self
    }

    /// See [`OnDiscontinuity`].
    pub fn on_discontinuity(mut self, action: OnDiscontinuity) -> Self {
        self.on_discontinuity = Some(action);
        self
    }

    /// See [`DefaultPriority`].
    pub fn default_priority(mut self, rule: DefaultPriority) -> Self {
        self.default_priority = Some(rule);
        self
    }

    /// See [`Remover`].
    pub fn remover(mut self, remover: Remover) -> Self {
        self.remover = Some(remover);
        self
    }

    /// For the bindings, where the exponent can be left out: it then applies only to a new table.
    #[doc(hidden)]
    pub fn keep_remover_alpha(mut self, keeps: bool) -> Self {
        self.keeps_remover_alpha = keeps;
        self
    }

    /// Removes a step once it has been drawn so often, by all samplers together. Of a slice or a
    /// window, only the drawn step counts. With 0, the default, there is no limit.
    pub fn max_times_sampled(mut self, times: u32) -> Self {
        self.max_times_sampled = Some(times);
        self
    }

    /// See [`RateLimiter`].
    pub fn rate_limiter(mut self, limiter: RateLimiter) -> Self {
        self.rate_limiter = Some(limiter);
        self
    }

    pub(crate) fn to_settings(&self) -> Result<SettingsRecord> {
        if let Some(capacity) = self.capacity.filter(|c| !(1..=MAX_LIVE_STEPS).contains(c)) {
            bail!(InvalidInput, "capacity must be from 1 to {MAX_LIVE_STEPS}, not {capacity}");
        }
        let mutable = self.mutable.clone().unwrap_or_default();
        self.schema.iter().try_for_each(|schema| mutable_fields(schema, &mutable).map(drop))?;
        let (remover, remover_alpha) = self.remover.unwrap_or(Remover::Fifo).to_stored();
        check_exponent("the remover's alpha", remover_alpha)?;
        let max_times_sampled = self.max_times_sampled.filter(|&times| times > 0);
        self.rate_limiter.iter().try_for_each(|l| l.check(self.capacity, max_times_sampled))?;
        Ok(SettingsRecord {
            mutable,
            capacity: self.capacity,
            remover,
            remover_alpha,
            max_times_sampled,
            limiter: self.rate_limiter.map(|limiter| limiter.0),
            splits_discontinuities: self.on_discontinuity == Some(OnDiscontinuity::Split),
            new_steps_get_live_maximum: self.default_priority == Some(DefaultPriority::LargestLive),
        })
    }

    /// A table that exists may have the capacity that is left out here.
    pub(crate) fn check_for_new_table(&self) -> Result<()> {
        if self.remover.is_some() && self.capacity.is_none() {
            bail!(
                InvalidInput,
                "remover has no effect without capacity; give the table that too, or leave remover out"
            );
        }
        Ok(())
    }

    pub(crate) fn check_against(&self, stored: &SettingsRecord) -> Result<()> {
        match (self.capacity, stored.capacity) {
            (Some(given), None) => bail!(InvalidInput, "it has no capacity, but {given} was given"),
            (given, Some(stored)) => agree("capacity", given, stored)?,
            (None, None) => {}
        }
        match (self.rate_limiter, stored.limiter.map(RateLimiter)) {
            (Some(given), None) => {
                bail!(InvalidInput, "it has no rate limiter, but {given:?} was given")
            }
            (given, Some(stored)) => agree("rate limiter", given, stored)?,
            (None, None) => {}
        }
        let is_kept =
            |given: &Remover| self.keeps_remover_alpha && given.to_stored().0 == stored.remover;
        agree("remover", self.remover.filter(|given| !is_kept(given)), Remover::of(stored))?;
        agree("max_times_sampled", self.max_times_sampled, stored.max_times_sampled.unwrap_or(0))?;
        agree("mutable", self.mutable.as_ref(), &stored.mutable)?;
        let actions = [OnDiscontinuity::Error, OnDiscontinuity::Split];
        let action = actions[usize::from(stored.splits_discontinuities)];
        agree("on_discontinuity", self.on_discontinuity, action)?;
        let rules = [DefaultPriority::LargestSeen, DefaultPriority::LargestLive];
        let rule = rules[usize::from(stored.new_steps_get_live_maximum)];
        agree("default_priority", self.default_priority, rule)
    }
}

fn agree<T: Debug + PartialEq>(setting: &str, given: Option<T>, stored: T) -> Result<()> {
    match given.filter(|given| *given != stored) {
        Some(given) => bail!(InvalidInput, "its {setting} is {stored:?}, but {given:?} was given"),
        None => Ok(()),
    }
}
