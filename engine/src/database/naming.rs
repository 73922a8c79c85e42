//! Renaming and deleting tables. Each keeps its number, which its ids and the checkpoints have.

use super::Database;
use super::engine::{Moment, named, no_such_table};
use crate::model::limits::check_name;
use crate::model::{Context, Result, bail};

impl Database {
    /// Gives a table another name, and commits. Its ids, samplers and handles stay as they are.
    ///
    /// # Errors
    /// `NotFound` if there is no table `old`, and `InvalidInput` if `new` is another's.
    pub fn rename_table(&self, old: &str, new: &str) -> Result<()> {
        check_name("table", new)?;
        self.change_table(old, |moment, number| {
            if old != new && named(moment.tables, new).is_some() {
                bail!(
                    InvalidInput,
                    "there is a table {new:?} already; delete or rename that first"
                );
            }
            moment.tables[number].name.set(new);
            Ok(())
        })
    }

    /// Deletes a table, and commits. Checkpoints keep what they hold, and restoring one brings it
    /// back. Until then its handles and samplers fail.
    ///
    /// # Errors
    /// `NotFound` if there is no such table.
    pub fn delete_table(&self, name: &str) -> Result<()> {
        self.change_table(name, |moment, number| {
            moment.tables[number].name.set("");
            moment.states[number].delete();
            Ok(())
        })
    }

    fn change_table(
        &self,
        name: &str,
        change: impl FnOnce(&mut Moment<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        check_name("table", name)?;
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let changed = engine.at_one_moment(|moment| {
            let table = named(moment.tables, name).ok_or_else(|| no_such_table(moment.tables))?;
            change(moment, table.ids.table_number())
        });
        changed.at(|| engine.place_of_table(name))?;
        engine.commit_with(catalog)
    }
}
