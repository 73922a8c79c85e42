//! Checking a file, and copying what is intact.

use std::ops::ControlFlow;
use std::path::Path;

use crate::model::{Progress, Result};
use crate::storage::{Findings, TableInFile, examine};
use crate::table::TableState;

/// Settings for [`verify`] and [`salvage`].
#[derive(Default)]
#[must_use]
pub struct RecoveryOptions<'a> {
    progress: Progress<'a>,
}

impl<'a> RecoveryOptions<'a> {
    /// No reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `report` with the share that is done, whenever work has been. If it breaks, the call
    /// fails with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn on_progress(mut self, report: impl FnMut(f64) -> ControlFlow<()> + 'a) -> Self {
        self.progress = Progress::new(report);
        self
    }
}

/// Reads and checks all of the last commit: every table, checkpoint and page. It changes nothing,
/// and works beside a writer.
///
/// # Errors
/// Only if there is no database to examine, or too little of one, and `Interrupted`. Damage is a
/// finding.
///
/// # Example
/// ```
/// use replaydb::{Database, Import, RecoveryOptions};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.replay");
/// let imported = Database::open(&path)?.import("demos", Import::new(["../datasets/cartpole.hdf5"]))?;
/// let findings = replaydb::verify(&path, RecoveryOptions::new())?;
/// assert!(findings.damage.is_empty());
/// assert_eq!(findings.steps, imported.steps());
/// # Ok::<(), replaydb::Error>(())
/// ```
pub fn verify(path: impl AsRef<Path>, mut options: RecoveryOptions<'_>) -> Result<Findings> {
    examine(path.as_ref(), None, count, &mut options.progress)
}

/// Copies every intact episode to a new database at `out`, with its ids, priorities, samplers and
/// checkpoints. Returns what [`verify`] would, which lists what is left out. `path` is only read.
///
/// # Errors
/// As [`verify`], and `InvalidInput` if `out` exists.
pub fn salvage(
    path: impl AsRef<Path>,
    out: impl AsRef<Path>,
    mut options: RecoveryOptions<'_>,
) -> Result<Findings> {
    examine(path.as_ref(), Some(out.as_ref()), count, &mut options.progress)
}

fn count(table: TableInFile<'_>) -> Result<(u64, u64)> {
    let state = TableState::loaded(table)?;
    Ok((state.episodes().live_steps, state.episodes().live_episodes))
}
