//! Copying one commit into a new file, blob by blob, while work goes on.

use std::ops::ControlFlow;
use std::path::Path;

use super::catalog::read_checkpoints;
use super::checkpoint::find;
use super::lineage::place_of;
use super::{Contents, Database, Draft};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::paths::refuse_special_file;
use crate::progress::Progress;
use crate::store::records::{CheckpointRecord, ROOT, RootRecord, TableRecord};
use crate::store::{Snapshot, Store};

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

    /// Only this checkpoint, with the tables as they were then.
    pub fn checkpoint(mut self, name: impl Into<String>) -> Self {
        self.checkpoint = Some(name.into());
        self
    }

    /// Replaces whatever file is there, unless it is a database that is being written to.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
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
    /// until then what was at `path` stays. Without [`BackupOptions::overwrite`] it replaces only
    /// an earlier backup of this database, to which nothing has been written.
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
        refuse_special_file(path).at(|| path.display())?;
        if same_file::is_same_file(path, &self.session.path).unwrap_or(false) {
            bail!(
                InvalidInput,
                "{own_path}: a backup cannot replace the database itself; name another file"
            );
        }
        let snapshot = self.session.storage.store.snapshot().at(|| &own_path)?;
        let mut root: RootRecord = snapshot.record(ROOT).at(|| &own_path)?;
        root.identify(place_of(&self.session.path));
        if !options.overwrite {
            check_replaceable(path, &root).at(|| path.display())?;
        }
        let only = options.checkpoint.as_deref();
        let contents = contents(root.clone(), &snapshot, only).at(|| &own_path)?;
        let own = |(series, record): &(u64, CheckpointRecord)| {
            (record.run_state.is_some() || record.resume_point == Some(*series)).then_some(*series)
        };
        let resume_point = only.map_or(root.resume_point, |_| own(&contents.checkpoints[0]));
        let report = |share| {
            options.progress.report(share).at(|| format!("{} is left as it was", path.display()))
        };
        let draft = Draft::new(&self.session.path, path).at(|| path.display())?;
        let draft = draft.resuming_at(resume_point).backing_up(&root.lineage);
        draft.publish(contents, |key| snapshot.blob(key).at(|| &own_path), report)
    }
}

/// Looks through a reader, since a writer's open changes bytes of a file that may have to stay.
fn check_replaceable(target: &Path, original: &RootRecord) -> Result<()> {
    let is_taken = target.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    let found = || Store::open_reader(target)?.snapshot()?.record::<RootRecord>(ROOT);
    if is_taken && !found().is_ok_and(|found| found.is_earlier_backup_of(original)) {
        bail!(
            InvalidInput,
            "it exists, and is not an unchanged, earlier backup of this database; choose another \
             path, or replace it with --force (overwrite=True)"
        );
    }
    Ok(())
}

fn contents(root: RootRecord, snapshot: &Snapshot<'_>, only: Option<&str>) -> Result<Contents> {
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
