//! The database: the public handle here, and what it owns in the submodules.

mod attach;
mod background;
mod backup;
mod catalog;
mod checkpoint;
mod commit;
mod compact;
mod draft;
mod engine;
mod follow;
mod lineage;
mod options;
mod restore;
mod rewind;
mod run;
mod session;

use std::fmt::{self, Debug};
use std::path::Path;
use std::sync::Arc;

pub use backup::BackupOptions;
#[cfg(feature = "testing")]
pub(crate) use catalog::Catalog;
pub use checkpoint::CheckpointInfo;
pub use compact::CompactOptions;
pub(crate) use draft::{Contents, Draft};
pub(crate) use engine::Engine;
pub(crate) use follow::{Freshness, Poll};
pub use options::OpenOptions;
pub use restore::{RestoreOptions, Resumed};
pub(crate) use session::Session;

use self::run::Exit;
use crate::error::Result;
#[cfg(feature = "formats")]
use crate::import::{Import, ImportSummary};
use crate::table::{Author, Table, TableCore, TableOptions};

/// One file of tables, priorities, samplers and checkpoints.
///
/// It closes when [`Self::close`] is called, or else when it and all its tables and samplers have
/// been dropped. Either way it commits first, but only `close` can report a failure.
pub struct Database {
    pub(crate) session: Arc<Session>,
    author: Author,
}

impl Database {
    /// Opens or creates a database with the default [`OpenOptions`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(path)
    }

    /// The default settings, to change and then open with.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    /// Gets a table, or creates it with no capacity. A read-only database only gets.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_with(name, TableOptions::new())
    }

    /// Gets or creates a table. Fails if `options` contradict the stored ones.
    pub fn table_with(&self, name: &str, options: TableOptions) -> Result<Table> {
        Ok(self.handle_of(self.session.table(name, options)?))
    }

    /// Every table, oldest first.
    pub fn tables(&self) -> Result<Vec<Table>> {
        self.session.catch_up(Freshness::Latest)?;
        Ok(self.session.tables.read().iter().map(|core| self.handle_of(core.clone())).collect())
    }

    pub(crate) fn handle_of(&self, core: Arc<TableCore>) -> Table {
        Table { session: self.session.clone(), core, author: self.author }
    }

    /// This database, for a tool that works beside the trainer, as the command does. No run
    /// resumes from its checkpoints, and its `keep_last` deletes none of the trainer's.
    pub fn outside_the_run(&self) -> Self {
        self.on_behalf_of(Author::Outsider)
    }

    pub(crate) fn on_behalf_of(&self, author: Author) -> Self {
        Self { session: self.session.clone(), author }
    }

    /// What closing does to the run, for a client of a server.
    pub(crate) fn leave_run(&self) -> Result<()> {
        self.exit_run(Exit::Clean)
    }

    /// Has this opening count as a run that died, although it is about to be closed. Call it when
    /// the trainer has failed, so that a run without a checkpoint starts over. A panic does the same.
    pub fn abandon_run(&self) -> Result<()> {
        if self.session.check_writable().is_ok() { self.exit_run(Exit::Failure) } else { Ok(()) }
    }

    fn exit_run(&self, exit: Exit) -> Result<()> {
        let mut catalog = self.session.lock_catalog()?;
        if catalog.run() != Some(self.author) {
            return Ok(());
        }
        self.session.at_one_moment(|moment| moment.leave_run(&mut catalog, self.author, exit));
        self.session.commit_with(&mut catalog)
    }

    /// Adds the steps of datasets to a table, which is created if need be: all of them or none.
    ///
    /// If it is interrupted or killed, the same import goes on where it was.
    #[cfg(feature = "formats")]
    pub fn import(&self, table: &str, import: Import<'_>) -> Result<ImportSummary> {
        import.run(&self.session, table)
    }

    /// Makes all tables, priorities and named samplers durable, as of one moment.
    pub fn commit(&self) -> Result<()> {
        self.session.commit()
    }

    /// Rises whenever step ids are rewound, by a restore or a crash. An id from an earlier epoch
    /// may now mean another step.
    pub fn epoch(&self) -> Result<u64> {
        self.session.catch_up(Freshness::Latest)?;
        Ok(self.session.catalog.lock().root.epoch)
    }

    /// The bytes that the file takes on disk. Its length is larger, because its end is sparse.
    pub fn disk_bytes(&self) -> Result<u64> {
        self.session.disk_bytes()
    }

    /// Commits and closes. It, its tables and its samplers fail from then on, unless another open
    /// of the same file in this process still shares it. In a forked child this does nothing.
    pub fn close(&self) -> Result<()> {
        self.session.release()
    }
}

impl Debug for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Database").field(&self.session.path).finish()
    }
}
