//! Getting a database's tables.

use std::path::Path;
use std::sync::Arc;

use super::table::Table;
use crate::database::Database;
use crate::model::{Context, Result, TableOptions};
use crate::table::{Freshness, SharedTable};

impl Database {
    /// Gets a table, or creates it with no capacity. A read-only database only gets.
    ///
    /// # Errors
    /// `InvalidInput` if the name is empty or too long, and `NotFound` if a read-only database has
    /// no such table.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_with(name, TableOptions::new())
    }

    /// Gets or creates a table.
    ///
    /// # Errors
    /// As [`Self::table`], and `InvalidInput` if `options` are wrong or contradict the stored ones.
    pub fn table_with(&self, name: &str, options: TableOptions) -> Result<Table> {
        Ok(self.handle_of(self.session.table(name, options)?))
    }

    /// Every table, oldest first.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn tables(&self) -> Result<Vec<Table>> {
        self.session.catch_up(Freshness::Latest)?;
        let all = self.session.tables.read();
        let present = all.iter().filter(|shared| !shared.name.is_deleted());
        Ok(present.map(|shared| self.handle_of(shared.clone())).collect())
    }

    pub(crate) fn handle_of(&self, shared: Arc<SharedTable>) -> Table {
        Table { session: self.session.clone(), shared, author: self.author }
    }

    /// Makes `table` of the database at `path` a table of this one, under `name`, without copying
    /// its steps. They are read-only. Priorities, which start as the source's, samplers and
    /// checkpoints are kept here, so any number of runs can share one dataset.
    ///
    /// It has the steps that the source had then, and none that are added there later.
    ///
    /// The table is still attached when this database is opened again. If its source is then
    /// missing, or whenever those steps have changed, using the table is an error. Attaching it again
    /// is harmless, and says where a source has been moved or copied to. A read-only
    /// database can only do that, and does not save the path.
    ///
    /// # Errors
    /// `MissingFile` or `NotFound` if the source is not there. `InvalidInput` if it is empty,
    /// attached itself or not the dataset that it was, or if `name` is another table's.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Import};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let dataset = folder.path().join("dataset.replay");
    /// Database::open(&dataset)?.import("default", Import::new(["../datasets/cartpole.hdf5"]))?;
    ///
    /// let run = Database::open(folder.path().join("run.replay"))?;
    /// let demos = run.attach(&dataset, "default", "demos")?;
    /// assert_eq!(demos.update_priorities(&demos.ids()?[..2], &[5.0, 0.5])?, 2);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn attach(&self, path: impl AsRef<Path>, table: &str, name: &str) -> Result<Table> {
        self.session.catch_up(Freshness::Latest)?;

        let shared = self.session.attach(path.as_ref(), table, name);
        Ok(self.handle_of(shared.at(|| self.session.place_of_table(name))?))
    }
}
