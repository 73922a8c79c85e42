//! The calls that change what a table already holds.

use super::table::Table;
use crate::model::{Attributes, Result};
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

    /// It cuts no open episode, so that a stopped run can be edited and still go on.
    fn edit<T>(&self, edit: impl FnOnce(&mut TableState) -> Result<T>) -> Result<T> {
        let result = self.write(|state| state.steps().check_own().and_then(|()| edit(state)))?;
        self.session.commit().map(|()| result)
    }
}
