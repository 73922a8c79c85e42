use std::ops::ControlFlow;

use super::Database;
use crate::model::{Context, Progress, Result};

/// Settings for [`Database::compact`].
#[derive(Default)]
#[must_use]
pub struct CompactOptions<'a> {
    progress: Progress<'a>,
}

impl<'a> CompactOptions<'a> {
    /// No reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `report` with an estimate of the share that is done. It must not use the database. If
    /// it breaks, the call fails with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn on_progress(mut self, report: impl FnMut(f64) -> ControlFlow<()> + 'a) -> Self {
        self.progress = Progress::new(report);
        self
    }
}

impl Database {
    /// Commits, frees what an unfinished import has staged, and returns the file's free space to
    /// the file system. No value of a removed step stays, unless a checkpoint or the undo state
    /// has that step. It works in place, and a kill loses nothing.
    ///
    /// Commits wait meanwhile. Reads go on, in every process.
    ///
    /// # Errors
    /// `Locked` if one long read, such as a backup, is under way, and `Interrupted`.
    ///
    /// # Example
    /// ```
    /// use replaydb::{CompactOptions, Database, Import};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// db.import("default", Import::new(["../datasets/cartpole.hdf5"]))?;
    /// let before = db.disk_bytes()?;
    /// db.table("default")?.clear()?;
    /// db.compact(CompactOptions::new())?;
    /// assert!(db.disk_bytes()? < before);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn compact(&self, mut options: CompactOptions<'_>) -> Result<()> {
        let engine = &self.session;
        engine.check_writable()?;
        let _no_import = engine.importing.lock();
        let mut catalog = engine.lock_catalog()?;
        catalog.drop_stage(&engine.storage);
        // What a killed writer had spilled goes at any write.
        catalog.touch();
        let prepared = engine.at_one_moment(|all| {
            all.states.iter_mut().try_for_each(|state| state.prepare_to_compact())
        });
        prepared.at(|| engine.path.display())?;
        engine.commit_so_that_closing_is_free(&mut catalog)?;
        let compacted = catalog.compact(&engine.storage, |share| options.progress.report(share));
        compacted.at(|| engine.path.display())
    }
}
