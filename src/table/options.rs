use std::collections::BTreeSet;
use std::fmt::Debug;

use crate::data::Schema;
use crate::error::{Result, bail};
use crate::limits::MAX_LIVE_STEPS;
use crate::rows::mutable_fields;
use crate::store::records::SettingsRecord;

/// What a write does when a step's `next_<field>` differs from the following step's `<field>`,
/// though neither flag is set.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum OnDiscontinuity {
    /// Refuses the write, since this usually means that environments are mixed up. The default.
    Error,
    /// Cuts the episode there.
    Split,
}

/// The priority of a step that is written without one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum DefaultPriority {
    /// The largest that the table has ever seen, and at least 1. The default.
    LargestSeen,
    /// The largest among the live steps, or 1 if none is positive.
    LargestLive,
}

/// Settings for [`Database::table_with`](crate::Database::table_with).
///
/// They are fixed when the table is created. Later, one that is left out keeps its stored value,
/// and one that contradicts it is an error.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TableOptions {
    capacity: Option<u64>,
    pub(crate) schema: Option<Schema>,
    on_discontinuity: Option<OnDiscontinuity>,
    default_priority: Option<DefaultPriority>,
    pub(crate) mutable: Option<Vec<String>>,
}

impl TableOptions {
    /// No capacity, and the schema of the first write.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most steps to keep. Beyond it the oldest are removed. Unused capacity costs nothing.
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

    pub(crate) fn to_settings(&self) -> Result<SettingsRecord> {
        if let Some(capacity) = self.capacity.filter(|c| !(1..=MAX_LIVE_STEPS).contains(c)) {
            bail!(InvalidInput, "capacity must be from 1 to {MAX_LIVE_STEPS}, not {capacity}");
        }
        let mutable = self.mutable.clone().unwrap_or_default();
        self.schema.iter().try_for_each(|schema| mutable_fields(schema, &mutable).map(drop))?;
        Ok(SettingsRecord {
            mutable,
            capacity: self.capacity,
            remover: 0,
            splits_discontinuities: self.on_discontinuity == Some(OnDiscontinuity::Split),
            new_steps_get_live_maximum: self.default_priority == Some(DefaultPriority::LargestLive),
        })
    }

    pub(crate) fn check_against(&self, stored: &SettingsRecord) -> Result<()> {
        match (self.capacity, stored.capacity) {
            (Some(given), None) => bail!(InvalidInput, "it has no capacity, but {given} was given"),
            (given, Some(stored)) => agree("capacity", given, stored)?,
            (None, None) => {}
        }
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
