//! A table's settings: those that a caller gives, and those that it has.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::mem::discriminant;

use serde::{Deserialize, Serialize};

use super::error::{Result, bail};
use super::image::ImageFormat;
use super::limiter::RateLimiter;
use super::limits::{MAX_LIVE_STEPS, check_exponent};
use super::schema::{ImageFormats, Schema};

/// What a write does when a step's `next_<field>` differs from the following step's `<field>`,
/// though neither flag is set.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnDiscontinuity {
    /// Refuses the write, since this usually means that environments are mixed up. The default.
    #[default]
    Error,
    /// Cuts the episode there.
    Split,
}

/// The priority of a step that is written without one.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DefaultPriority {
    /// The largest that the table has ever seen, and at least 1. The default.
    #[default]
    LargestSeen,
    /// The largest among the live steps, or 1 if none is positive.
    LargestLive,
}

/// Which steps a table removes when a write takes it past its capacity. The new ones can be among
/// them.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Remover {
    /// The oldest. The default.
    #[default]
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

/// Settings for [`Database::table_with`](crate::Database::table_with).
///
/// They are set when the table is created. Later, one that is left out keeps its stored value,
/// and one that contradicts it is an error.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct TableOptions {
    capacity: Option<u64>,
    #[serde(rename = "fields")]
    pub(crate) schema: Option<Schema>,
    on_discontinuity: Option<OnDiscontinuity>,
    default_priority: Option<DefaultPriority>,
    remover: Option<Remover>,
    keeps_remover_alpha: bool,
    max_times_sampled: Option<u32>,
    rate_limiter: Option<RateLimiter>,
    pub(crate) mutable: Option<BTreeSet<String>>,
    pub(crate) images: Option<ImageFormats>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    pub capacity: Option<u64>,
    pub on_discontinuity: OnDiscontinuity,
    pub default_priority: DefaultPriority,
    pub remover: Remover,
    pub max_times_sampled: Option<u32>,
    pub limiter: Option<RateLimiter>,
    /// As declared for the first write. Sorted. Each is a field, or a group of them.
    pub mutable: Vec<String>,
    pub images: ImageFormats,
}

impl Settings {
    /// Refuses a capacity that is out of range, or that the rate limiter cannot work with.
    pub fn check_sizes(&self) -> Result<()> {
        if let Some(capacity) = self.capacity.filter(|c| !(1..=MAX_LIVE_STEPS).contains(c)) {
            bail!(InvalidInput, "capacity must be from 1 to {MAX_LIVE_STEPS}, not {capacity}");
        }
        self.limiter.iter().try_for_each(|own| own.check(self.capacity, self.max_times_sampled))
    }

    /// Whether writes come to wait for ever unless every step is sampled until it is removed.
    pub fn needs_every_step_sampled(&self) -> bool {
        self.limiter.zip(self.max_times_sampled).is_some_and(|(limiter, limit)| {
            limiter.can_block_writes() && limiter.samples_per_insert >= limit.into()
        })
    }
}

impl TableOptions {
    /// No capacity, and the schema of the first write.
    pub fn new() -> Self {
        Self::default()
    }

    crate::setters! {
        /// The most steps to keep. Beyond it the [`Remover`] takes some. Unused capacity costs
        /// nothing.
        fn capacity(steps: u64) => capacity = Some(steps);
        /// The fields, into which every write is cast.
        fn schema(schema: Schema) => schema = Some(schema);
        /// The fields that [`Table::update`](crate::Table::update) can overwrite. A name also takes
        /// what is nested under it. Observations, and other fields with next values, cannot be.
        fn mutable(names: impl IntoIterator<Item = impl Into<String>>)
            => mutable = Some(names.into_iter().map(Into::into).collect());
        /// The fields whose frames are stored as files, which are made off the writer's thread. A
        /// name also takes what is nested under it. Such a field also takes files, as
        /// [`Value::bytes`](crate::Value::bytes).
        fn images(formats: impl IntoIterator<Item = (impl Into<String>, ImageFormat)>)
            => images = Some(formats.into_iter().map(|(name, as_)| (name.into(), as_)).collect());
        /// See [`OnDiscontinuity`].
        fn on_discontinuity(action: OnDiscontinuity) => on_discontinuity = Some(action);
        /// See [`DefaultPriority`].
        fn default_priority(rule: DefaultPriority) => default_priority = Some(rule);
        /// See [`Remover`].
        fn remover(remover: Remover) => remover = Some(remover);
        /// For the bindings, where the exponent can be left out: it then applies only to a new
        /// table.
        #[doc(hidden)]
        fn keep_remover_alpha(keeps: bool) => keeps_remover_alpha = keeps;
        /// Removes a step once it has been drawn so often, by all samplers together. Of a slice or
        /// a window, only the drawn step counts. With 0, the default, there is no limit.
        fn max_times_sampled(times: u32) => max_times_sampled = Some(times);
        /// See [`RateLimiter`].
        fn rate_limiter(limiter: RateLimiter) => rate_limiter = Some(limiter);
    }

    /// For a client, which refuses what it can before it asks a server.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.to_settings().map(drop)
    }

    pub(crate) fn to_settings(&self) -> Result<Settings> {
        let mutable = Vec::from_iter(self.mutable.iter().flatten().cloned());
        self.schema.iter().try_for_each(|schema| schema.mutable_fields(&mutable).map(drop))?;
        let images = self.images.clone().unwrap_or_default();
        self.schema.iter().try_for_each(|s| s.clone().with_images(&images, &mutable).map(drop))?;
        if let Some(Remover::Prioritized { alpha }) = self.remover {
            check_exponent("the remover's alpha", alpha)?;
        }
        let max_times_sampled = self.max_times_sampled.filter(|&times| times > 0);
        let settings = Settings {
            capacity: self.capacity,
            on_discontinuity: self.on_discontinuity.unwrap_or_default(),
            default_priority: self.default_priority.unwrap_or_default(),
            remover: self.remover.unwrap_or_default(),
            max_times_sampled,
            limiter: self.rate_limiter,
            mutable,
            images,
        };
        settings.check_sizes().map(|()| settings)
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

    /// `mutable` are the fields that are so now.
    pub(crate) fn check_against(&self, stored: &Settings, mutable: &[String]) -> Result<()> {
        agree_if_set("capacity", self.capacity, stored.capacity)
            .map_err(|cause| cause.advise("leave it out, and call resize to change it"))?;
        agree_if_set("rate limiter", self.rate_limiter, stored.limiter).map_err(|cause| {
            cause.advise("leave it out, and call set_rate_limiter to change it")
        })?;
        let is_kept = |given: &Remover| {
            self.keeps_remover_alpha && discriminant(given) == discriminant(&stored.remover)
        };
        agree("remover", self.remover.filter(|given| !is_kept(given)), stored.remover)?;
        agree("max_times_sampled", self.max_times_sampled, stored.max_times_sampled.unwrap_or(0))?;
        let is_mutable = |name: &String| stored.mutable.contains(name) || mutable.contains(name);
        let given = self.mutable.as_ref().filter(|names| !names.iter().all(is_mutable));
        agree("mutable", given.map(Vec::from_iter), stored.mutable.iter().collect())
            .map_err(|cause| cause.advise("call make_mutable to change it"))?;
        agree("images", self.images.as_ref(), &stored.images)?;
        agree("on_discontinuity", self.on_discontinuity, stored.on_discontinuity)?;
        agree("default_priority", self.default_priority, stored.default_priority)
    }
}

fn agree<T: Debug + PartialEq>(setting: &str, given: Option<T>, stored: T) -> Result<()> {
    match given.filter(|given| *given != stored) {
        Some(given) => bail!(InvalidInput, "its {setting} is {stored:?}, but {given:?} was given"),
        None => Ok(()),
    }
}

fn agree_if_set<T: Debug + PartialEq>(
    name: &str,
    given: Option<T>,
    stored: Option<T>,
) -> Result<()> {
    match (given, stored) {
        (Some(given), None) => bail!(InvalidInput, "it has no {name}, but {given:?} was given"),
        (given, stored) => stored.map_or(Ok(()), |stored| agree(name, given, stored)),
    }
}
