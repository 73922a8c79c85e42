use std::time::Duration;

use super::error::{Result, bail};
use super::value::Value;

#[doc(hidden)]
pub type NamedValue<'a> = (&'a str, Value<'a>);

/// One step for [`Table::add`](crate::Table::add).
///
/// ```
/// let (before, after) = ([0.0f32, 0.1], [0.2f32, 0.3]);
/// let step = replaydb::Step::new()
///     .with("observation", &before)
///     .with("action", 1i64)
///     .with("reward", 0.5f32)
///     .with("next_observation", &after)
///     .with("terminated", false);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Step<'a> {
    #[doc(hidden)]
    pub values: Vec<NamedValue<'a>>,
    #[doc(hidden)]
    pub priority: Option<f32>,
    #[doc(hidden)]
    pub stream: u32,
    #[doc(hidden)]
    pub timeout: Option<Duration>,
}

impl<'a> Step<'a> {
    /// A step on stream 0 with no fields yet.
    pub fn new() -> Self {
        Self { values: Vec::with_capacity(8), ..Self::default() }
    }

    /// Adds a field.
    pub fn with(mut self, name: &'a str, value: impl Into<Value<'a>>) -> Self {
        self.values.push((name, value.into()));
        self
    }

    crate::setters! {
        /// Gives the step a priority instead of the table's default.
        fn priority(priority: f32) => priority = Some(priority);
        /// Chooses the stream: one for each environment or actor.
        fn stream(stream: u32) => stream = stream;
        /// The longest to wait for the table's [`RateLimiter`](crate::RateLimiter); by default, for
        /// ever.
        fn timeout(timeout: Duration) => timeout = Some(timeout);
    }
}

/// Several steps. The leading axis of every value is time for
/// [`Table::extend`](crate::Table::extend), and the stream for
/// [`Table::add_vector`](crate::Table::add_vector).
///
/// ```
/// use replaydb::{Steps, Value};
///
/// let observations = [0.0f32; 3 * 17];
/// let steps = Steps::new()
///     .with("observation", Value::from(&observations).with_shape(&[3, 17]))
///     .with("reward", &[0.0f32, 0.0, 1.0])
///     .with("terminated", &[false, false, true]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Steps<'a> {
    #[doc(hidden)]
    pub values: Vec<NamedValue<'a>>,
    #[doc(hidden)]
    pub priorities: Option<&'a [f32]>,
    #[doc(hidden)]
    pub splits: bool,
    #[doc(hidden)]
    pub stream: u32,
    #[doc(hidden)]
    pub timeout: Option<Duration>,
}

impl<'a> Steps<'a> {
    /// Steps on stream 0 with no fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a field, with a row for each step.
    pub fn with(mut self, name: &'a str, values: impl Into<Value<'a>>) -> Self {
        self.values.push((name, values.into()));
        self
    }

    crate::setters! {
        /// Gives each step a priority instead of the table's default.
        fn priorities(priorities: &'a [f32]) => priorities = Some(priorities);
        /// With `true`, this write cuts episodes at discontinuities even in a table that refuses
        /// them.
        fn split_at_discontinuities(splits: bool) => splits = splits;
        /// Chooses the stream: one for each environment or actor.
        fn stream(stream: u32) => stream = stream;
        /// The longest to wait for the table's [`RateLimiter`](crate::RateLimiter); by default, for
        /// ever.
        fn timeout(timeout: Duration) => timeout = Some(timeout);
    }

    /// For an update, which takes nothing but values.
    #[doc(hidden)]
    pub fn check_only_values(&self) -> Result<()> {
        if self.priorities.is_some() {
            bail!(InvalidInput, "update sets no priorities; give them to update_priorities");
        }
        Ok(())
    }
}
