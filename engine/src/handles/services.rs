//! The calls whose work is a service's. The engine only hands over the database or the table.

use std::path::Path;

use crate::database::Database;
use crate::handles::Table;
use crate::model::Result;

/// What [`Database::import`] runs: an `Import`, with the Cargo feature `formats`.
#[doc(hidden)]
pub trait Importer {
    type Summary;

    fn import_into(self, db: &Database, table: &str) -> Result<Self::Summary>;
}

/// What [`Table::export`] runs: an `Export`, with the Cargo feature `formats`.
#[doc(hidden)]
pub trait Exporter {
    type Summary;

    fn export_from(self, table: &Table) -> Result<Self::Summary>;
}

/// What [`Database::report`] runs: `ReportOptions`, with the Cargo feature `formats`.
#[doc(hidden)]
pub trait Reporter {
    fn report_on(self, db: &Database, path: &Path) -> Result<()>;
}

impl Database {
    /// Adds the steps of an `Import`'s datasets to a table, which is created if need be: all of
    /// them or none. If it is interrupted or killed, the same import goes on where it was.
    ///
    /// # Errors
    /// `InvalidInput` if a source cannot be read or does not fit the table, and `Interrupted`.
    pub fn import<I: Importer>(&self, table: &str, import: I) -> Result<I::Summary> {
        import.import_into(self, table)
    }

    /// Commits, and describes the tables and checkpoints in an HTML page, as `ReportOptions` say.
    ///
    /// # Errors
    /// `InvalidInput` if another file is at `path`, `NotFound` for an unknown table, and `Interrupted`.
    pub fn report(&self, path: impl AsRef<Path>, options: impl Reporter) -> Result<()> {
        options.report_on(self, path.as_ref())
    }
}

impl Table {
    /// Adds the steps of datasets.
    ///
    /// # Errors
    /// As [`Database::import`].
    pub fn import_dataset<I: Importer>(&self, import: I) -> Result<I::Summary> {
        import.import_into(&self.database(), self.name())
    }

    /// Commits, and writes the live steps of that commit as an `Export` says.
    ///
    /// # Errors
    /// `InvalidInput` if the format cannot hold the table or another file is in the way,
    /// `NothingToSample` if there are no steps, and `Interrupted`.
    pub fn export<E: Exporter>(&self, export: E) -> Result<E::Summary> {
        export.export_from(self)
    }

    #[doc(hidden)]
    pub fn database(&self) -> Database {
        Database { session: self.session.clone(), author: self.author }
    }
}
