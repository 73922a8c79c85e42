//! The calls that change what a table already holds.

use super::table::Table;
use crate::model::{Attributes, RateLimiter, Result, Value};
use crate::table::TableState;

/// Each of these edits is made whole or not at all, and is committed before it returns. It leaves
/// ids and checkpoints as they were, so restoring an earlier checkpoint undoes it.
impl Table {
    /// Removes steps, and returns how many of the ids were live. No sample runs across the gap.
    ///
    /// # Errors
    /// `NotFound` for an id that has never been a step, `InvalidInput` for one of another table, and
    /// `ReadOnly` if the table is attached.
    pub fn remove(&self, ids: &[u64]) -> Result<u64> {
        self.remove_if(ids, || Ok(()))
    }

    /// For a server: as [`Self::remove`], if `check` passes while the table is held.
    #[doc(hidden)]
    pub fn remove_if(&self, ids: &[u64], check: impl FnOnce() -> Result<()>) -> Result<u64> {
        self.edit(|state| check().and_then(|()| state.remove(self.author, ids, self.shared.ids)))
    }

    /// Removes the steps of episodes, and returns how many of the episodes had any. One that is open
    /// stays open.
    ///
    /// # Errors
    /// `NotFound` for an episode that has never begun, and `ReadOnly` if the table is attached.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Steps};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("demos.replay"))?;
    /// let table = db.table("demos")?;
    /// table.extend(&Steps::new().with("action", &[7, 8, 9]).with("terminated", &[true; 3]))?;
    /// db.checkpoint("all", b"")?;
    /// assert_eq!((table.remove_episodes([1])?, table.ids()?), (1, vec![0, 2]));
    /// db.restore("all")?;
    /// assert_eq!(table.len()?, 3);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn remove_episodes(&self, episodes: impl IntoIterator<Item = u64>) -> Result<u64> {
        self.edit(|state| state.remove_episodes(self.author, episodes.into_iter()))
    }

    /// Adds attributes to an episode or, with `None`, to the table. They replace those of their names.
    ///
    /// # Errors
    /// `NotFound` if the episode has no live step, `InvalidInput` if the attributes are over the
    /// limit, and `ReadOnly` if the table is attached.
    pub fn set_attributes(&self, episode: Option<u64>, attributes: &Attributes) -> Result<()> {
        self.edit(|state| state.set_attributes(self.author, episode, attributes))
    }

    /// Changes the capacity, and returns how many steps the [`Remover`](crate::Remover) has taken
    /// to fit it. `None` is no limit.
    ///
    /// # Errors
    /// `InvalidInput` if the capacity is out of range or too small for the rate limiter, and
    /// `ReadOnly` if the table is attached.
    pub fn resize(&self, capacity: Option<u64>) -> Result<u64> {
        self.edit(|state| state.resize(self.author, capacity))
    }

    /// Changes the rate limiter. Its counts start over, as if the table had just reached its minimum
    /// size. Calls that are waiting try again.
    ///
    /// # Errors
    /// `InvalidInput` if it does not fit the capacity, and `ReadOnly` if the table is attached.
    pub fn set_rate_limiter(&self, limiter: Option<RateLimiter>) -> Result<()> {
        self.edit(|state| state.set_rate_limiter(self.author, limiter))
    }

    /// Adds a field of the type and shape of `default`, which is the value of every step that has no
    /// other: those that are there, and later ones that are written without it. If it `is_mutable`,
    /// [`Self::update`] fills it in. For a ragged field, give [one ragged value](Value::ragged).
    ///
    /// # Errors
    /// `InvalidInput` if the table has no fields yet, or has this one, or if it would have next
    /// values; and `ReadOnly` if the table is attached.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Steps};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let table = Database::open(folder.path().join("demos.replay"))?.table("demos")?;
    /// table.extend(&Steps::new().with("action", &[7, 8, 9]))?;
    /// table.add_field("score", -1.0f32, true)?;
    /// table.update(&[1u64], &Steps::new().with("score", &[0.5f32]))?;
    /// assert_eq!(table.get(&[0, 1], None)?.values::<f32>("score")?, [-1.0, 0.5]);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn add_field<'a>(
        &self,
        name: &str,
        default: impl Into<Value<'a>>,
        is_mutable: bool,
    ) -> Result<()> {
        self.edit(|state| state.add_field(self.author, name, &default.into(), is_mutable))
    }

    /// Drops a field, or all that are nested under `name`, with any next values. Later writes must
    /// leave it out. [`Database::compact`](crate::Database::compact) erases its values.
    ///
    /// # Errors
    /// `NotFound` if there is no such field, `InvalidInput` if there is no other, and `ReadOnly` if
    /// the table is attached.
    pub fn drop_field(&self, name: &str) -> Result<()> {
        self.edit(|state| state.drop_field(self.author, name))
    }

    /// Lets [`Self::update`] overwrite a field, or all that are nested under `name`.
    ///
    /// # Errors
    /// `NotFound` if there is no such field, `InvalidInput` if it has next values or is stored as
    /// images, and `ReadOnly` if the table is attached.
    pub fn make_mutable(&self, name: &str) -> Result<()> {
        self.edit(|state| state.make_mutable(self.author, name))
    }

    /// It cuts no open episode, so that a stopped run can be edited and still go on.
    fn edit<T>(&self, edit: impl FnOnce(&mut TableState) -> Result<T>) -> Result<T> {
        let result = self.write(|state| state.steps().check_own().and_then(|()| edit(state)))?;
        self.session.commit().map(|()| result)
    }
}
