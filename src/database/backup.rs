//! Copying one commit into a new file, blob by blob, while work goes on.

use std::ffi::OsString;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use tempfile::TempPath;

use super::Database;
use super::catalog::{checkpoint_key, read_checkpoints};
use super::checkpoint::find;
use crate::error::{Context, ErrorKind, Result, bail};
use crate::store::records::{CheckpointRecord, ROOT, RootRecord, TableRecord};
use crate::store::{ExtentSet, Snapshot, Store, sync_folder_of};

const BYTES_PER_TRANSACTION: usize = 8 << 20;

/// Settings for [`Database::backup`].
#[derive(Default)]
#[must_use]
pub struct BackupOptions<'a> {
    checkpoint: Option<String>,
    on_progress: Option<Box<dyn FnMut(f64) -> ControlFlow<()> + 'a>>,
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
        self.on_progress = Some(Box::new(report));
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
        self.commit()?;
        if same_file::is_same_file(path, &self.session.path).unwrap_or(false) {
            bail!(InvalidInput, "{own_path}: a backup cannot replace the database itself");
        }
        let snapshot = self.session.storage.store.snapshot().at(|| &own_path)?;
        let contents = Contents::of(&snapshot, options.checkpoint.as_deref()).at(|| &own_path)?;
        let draft = Draft::beside(path).at(|| path.display())?;

        let total: u64 = contents.root.held.iter().map(|extent| extent.end - extent.start).sum();
        let (mut blobs, mut bytes) = (Vec::new(), 0);
        for (key, done) in contents.root.held.iter().flat_map(|extent| extent.keys()).zip(1..) {
            bytes += blobs.push_mut(snapshot.blob(key).at(|| &own_path)?).content.len();
            if bytes < BYTES_PER_TRANSACTION && done < total {
                continue;
            }
            let written = draft.store.write(|all| blobs.iter().try_for_each(|blob| all.put(blob)));
            written.at(|| path.display())?;
            (blobs, bytes) = (Vec::new(), 0);
            let share = done as f64 / total as f64;
            if options.on_progress.as_mut().is_some_and(|report| report(share).is_break()) {
                bail!(Interrupted, "{}: interrupted, and left as it was", path.display());
            }
        }
        drop(snapshot);
        draft.publish(&contents, path).at(|| path.display())
    }
}

/// The records of the copy.
struct Contents {
    root: RootRecord,
    checkpoints: Vec<CheckpointRecord>,
}

impl Contents {
    fn of(snapshot: &Snapshot<'_>, only: Option<&str>) -> Result<Self> {
        let original: RootRecord = snapshot.record(ROOT)?;
        let mut checkpoints = read_checkpoints(&original, snapshot)?;
        let mut tables = original.tables;
        if only.is_some() {
            let chosen = checkpoints.swap_remove(find(&checkpoints, only)?);
            // As with a restore, a source that has moved is looked for where it is now.
            let then = chosen.tables.iter().zip(tables);
            tables = then
                .map(|(then, now)| TableRecord { source: now.source, ..then.clone() })
                .collect();
            checkpoints = vec![chosen];
        }
        let saved = checkpoints.iter().flat_map(CheckpointRecord::extents);
        let held: ExtentSet = tables.iter().flat_map(TableRecord::extents).chain(saved).collect();
        let root = RootRecord {
            // The original goes on to give out ids that the copy will give out again.
            epoch: original.epoch + 1,
            next_series: original.next_series,
            checkpoints: (0..checkpoints.len() as u64).collect(),
            held,
            tables,
            ..RootRecord::default()
        };
        Ok(Self { root, checkpoints })
    }
}

/// The copy under another name. It is removed unless it is published.
struct Draft {
    store: Store,
    path: TempPath,
    /// Held open, so that nobody starts to write to the file that is about to go.
    _replaced: Option<Store>,
}

impl Draft {
    fn beside(target: &Path) -> Result<Self> {
        let is_taken = fs::metadata(target).is_ok_and(|file| file.len() > 0);
        let replaced = is_taken.then(|| Store::open_writer(target)).transpose();
        let _replaced = replaced.at(|| "it exists and cannot be replaced")?;
        // One name for each target, so that what a killed backup left is removed by the next.
        let name = [".".as_ref(), target.file_name().unwrap_or_default(), ".partial".as_ref()];
        let path = std::path::absolute(target)?.with_file_name(OsString::from_iter(name));
        if path.exists() {
            if Store::open_writer(&path).is_err_and(|error| error.kind() == ErrorKind::Locked) {
                bail!(Locked, "another backup to it is under way");
            }
            fs::remove_file(&path)?;
        }
        Store::create_if_absent(&path)?;
        let store = Store::open_writer(&path)?;
        Ok(Self { store, path: TempPath::try_from_path(path)?, _replaced })
    }

    fn publish(self, contents: &Contents, target: &Path) -> Result<()> {
        self.store.write(|transaction| {
            for (checkpoint, index) in contents.checkpoints.iter().zip(0..) {
                transaction.put_record(checkpoint_key(index), checkpoint)?;
            }
            transaction.put_record(ROOT, &contents.root)
        })?;
        self.store.close()?;
        self.path.persist(target).map_err(|failure| failure.error)?;
        sync_folder_of(target)
    }
}
