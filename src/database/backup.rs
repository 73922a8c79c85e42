//! Copying one commit into a new file, blob by blob, while work goes on.

use std::ops::ControlFlow;
use std::path::Path;

use super::catalog::read_checkpoints;
use super::checkpoint::find;
use super::{Contents, Database, Draft};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::progress::Progress;
use crate::store::Snapshot;
use crate::store::records::{ROOT, RootRecord, TableRecord};

/// Settings for [`Database::backup`].
#[derive(Default)]
#[must_use]
pub struct BackupOptions<'a> {
    checkpoint: Option<String>,
    progress: Progress<'a>,
}

impl<'a> BackupOptions<'a> {
    /// The tables as they are now, and every checkpoint.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this checkpoint, with the tables as they were then.
    pub fn checkpoint(mut self, name: impl Into<String>) -> Self {
        self.checkpoint = Some(name.into());
        self
    }

    /// Calls `report` with the share that is done. It must not close the database. If it breaks, the
    /// backup fails with [`ErrorKind::Interrupted`].
    pub fn on_progress(mut self, report: impl FnMut(f64) -> ControlFlow<()> + 'a) -> Self {
        self.progress = Progress::new(report);
        self
    }
}

impl Database {
    /// Commits, and copies that commit to `path` while work goes on. A run resumes from the copy
    /// as it would from this file. A read-only database copies the writer's last commit.
    ///
    /// Everything that is copied is checked. The copy appears by a rename once it is durable, and
    /// until then what was at `path` stays. It replaces only a database that is not being written to.
    ///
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
    pub fn backup(&self, path: impl AsRef<Path>, mut options: BackupOptions<'_>) -> Result<()> {
        let (path, own_path) = (path.as_ref(), self.session.path.display());
        self.commit().map_err(|cause| match cause.kind() {
            ErrorKind::Io => cause.advise("`replaydb backup` can still copy that commit"),
            _ => cause,
        })?;
        if same_file::is_same_file(path, &self.session.path).unwrap_or(false) {
            bail!(InvalidInput, "{own_path}: a backup cannot replace the database itself");
        }
        let snapshot = self.session.storage.store.snapshot().at(|| &own_path)?;
        let contents = contents(&snapshot, options.checkpoint.as_deref()).at(|| &own_path)?;
        let report = |share| {
            options.progress.report(share).at(|| format!("{} is left as it was", path.display()))
        };
        let draft = Draft::new(&self.session.path, path).at(|| path.display())?;
        draft.publish(contents, |key| snapshot.blob(key).at(|| &own_path), report)
    }
}

fn contents(snapshot: &Snapshot<'_>, only: Option<&str>) -> Result<Contents> {
    let root: RootRecord = snapshot.record(ROOT)?;
    let records = read_checkpoints(&root, snapshot)?;
    let chosen = only.map(|name| find(&records, Some(name))).transpose()?;
    let mut checkpoints: Vec<_> = root.checkpoints.into_iter().zip(records).collect();
    let mut tables = root.tables;
    if let Some(position) = chosen {
        checkpoints = vec![checkpoints.swap_remove(position)];
        // As with a restore, a source that has moved is looked for where it is now.
        let then = checkpoints[0].1.tables.iter().zip(tables);
        tables =
            then.map(|(then, now)| TableRecord { source: now.source, ..then.clone() }).collect();
    }
    Ok(Contents { tables, checkpoints, original_epoch: root.epoch, next_series: root.next_series })
}
