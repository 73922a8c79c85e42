use std::ops::ControlFlow;
use std::path::Path;

use super::Database;
use crate::model::paths::refuse_special_file;
use crate::model::{Context, ErrorKind, Progress, Result, bail};

/// Settings for [`Database::backup`].
#[derive(Default)]
#[must_use]
pub struct BackupOptions<'a> {
    checkpoint: Option<String>,
    overwrite: bool,
    progress: Progress<'a>,
}

impl<'a> BackupOptions<'a> {
    /// The tables as they are now, and every checkpoint.
    pub fn new() -> Self {
        Self::default()
    }

    crate::setters! {
        /// Only this checkpoint, with the tables as they were then.
        fn checkpoint(name: impl Into<String>) => checkpoint = Some(name.into());
        /// Replaces whatever file is there, unless it is a database that is being written to.
        fn overwrite(overwrite: bool) => overwrite = overwrite;
        /// Calls `report` with the share that is done. It must not close the database. If it
        /// breaks, the backup fails with [`ErrorKind::Interrupted`].
        fn on_progress(report: impl FnMut(f64) -> ControlFlow<()> + 'a)
            => progress = Progress::new(report);
    }
}

impl Database {
    /// Commits, and copies that commit to `path` while work goes on. A run resumes from the copy
    /// as it would from this file. A read-only database copies the writer's last commit.
    ///
    /// Everything that is copied is checked, and until the copy is durable, what was at `path`
    /// stays. Without [`BackupOptions::overwrite`] it replaces only an earlier backup of this
    /// database, to which nothing has been written, and copies only what that lacks.
    ///
    /// # Errors
    /// `InvalidInput` if another file is at `path`, `Locked` if that is in use, `NotFound` for an
    /// unknown checkpoint, and `Interrupted`.
    ///
    /// # Example
    /// ```
    /// use replaydb::{BackupOptions, Database};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// db.checkpoint("step-1", b"state")?;
    /// db.backup(folder.path().join("copy.replay"), BackupOptions::new())?;
    /// assert_eq!(Database::open(folder.path().join("copy.replay"))?.restore("step-1")?, b"state");
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn backup(&self, path: impl AsRef<Path>, options: BackupOptions<'_>) -> Result<()> {
        let BackupOptions { checkpoint, overwrite, mut progress } = options;
        let (path, own_path) = (path.as_ref(), self.session.path.display());
        self.commit().map_err(|cause| match cause.kind() {
            ErrorKind::Io => cause.advise("`replaydb backup` can still copy that commit"),
            _ => cause,
        })?;
        refuse_special_file(path).at(|| path.display())?;
        if same_file::is_same_file(path, &self.session.path).unwrap_or(false) {
            bail!(
                InvalidInput,
                "{own_path}: a backup cannot replace the database itself; name another file"
            );
        }
        let commit = self.session.storage.lasting_commit().at(|| &own_path)?;
        let place = || format!("{} is left as it was", path.display());
        let report = |share| progress.report(share).at(place);
        let checkpoint = checkpoint.as_deref().or(self.checkpoint_name());
        commit.back_up((self.path(), path), checkpoint, overwrite, report)
    }
}
