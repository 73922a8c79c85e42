//! Copying a commit into another file: a new one that appears once it is whole and durable, or an
//! earlier backup, which gets only what it lacks.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::commit::Commit;
use super::store::format1::Recoder;
use super::store::records::{CheckpointRecord, LineageRecord, RootRecord};
use super::store::{Store, WriterLock, in_order_of_steps, sync_folder_of};
use crate::model::ids::random_seed;
use crate::model::paths::{refuse_address, refuse_special_file};
use crate::model::{Context, Result, bail};

const BYTES_BETWEEN_REPORTS: usize = 8 << 20;

/// Unless it is published, the target stays as it was.
pub(crate) struct Draft {
    store: Store,
    /// A new file, and the lock that keeps anyone from starting to write to the one it replaces.
    new_file: Option<(TempPath, Option<WriterLock>)>,
    original: PathBuf,
    target: PathBuf,
    /// Unless this is replaced, the copy is a database of its own.
    pub lineage: LineageRecord,
}

impl Draft {
    /// The copy gets the permissions of `original`, and where `target` is a link, goes where it leads.
    /// It will replace any file there, except a database that is being written to. If it `reuses`
    /// that file, it keeps the blobs that are in it.
    pub fn new(original: &Path, target: &Path, reuses: bool) -> Result<Self> {
        refuse_address(target).and_then(|()| refuse_special_file(target))?;
        if target.is_dir() {
            bail!(InvalidInput, "it is a folder; name the file to write");
        }
        let target = fs::canonicalize(target).unwrap_or(target.into());
        let is_taken = fs::metadata(&target).is_ok_and(|file| file.len() > 0);
        let place = || "it exists and cannot be replaced";
        let mut replaced =
            is_taken.then(|| WriterLock::where_offered(&target)).transpose().at(place)?;
        // Without a lock, two copies could write into it at once.
        let reused = replaced.take_if(|lock| reuses && lock.is_held);
        let reused = reused.map(Store::open_locked).transpose().at(place)?;

        // One name for each target, so that what a killed copy left is removed by the next.
        let name = [".".as_ref(), target.file_name().unwrap_or_default(), ".partial".as_ref()];
        let path = std::path::absolute(&target)?.with_file_name(OsString::from_iter(name));
        if path.exists() {
            let advice = "another copy to it is under way; try again when that is done";
            let _left = WriterLock::where_offered(&path).at(|| advice)?;
            fs::remove_file(&path)?;
        }
        let (store, new_file) = match reused {
            Some(store) => (store, None),
            None => {
                File::create_new(&path)?;
                let path = TempPath::try_from_path(path)?;
                (Store::create(WriterLock::where_offered(&path)?)?, Some((path, replaced)))
            }
        };
        #[cfg(unix)]
        if let Ok(original) = fs::metadata(original) {
            use std::os::unix::fs::PermissionsExt;
            let mode = original.permissions().mode() & 0o777 | 0o600;
            // Some network file systems have no permissions.
            let path = new_file.as_ref().map_or(&*target, |new| &new.0);
            let _ = fs::set_permissions(path, fs::Permissions::from_mode(mode));
        }
        let lineage = LineageRecord { identity: Some(random_seed()?), ..LineageRecord::default() };
        Ok(Self { store, new_file, original: original.into(), target, lineage })
    }

    /// Copies the tables and the resume point of `from`, and the `checkpoints` that it lists, in one
    /// transaction. `report` gets the share that is done.
    pub fn publish(
        self,
        Commit { snapshot, root: from }: Commit<'_>,
        checkpoints: &[CheckpointRecord],
        mut report: impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        let RootRecord { tables, next_series, resume_point, checkpoints: series, .. } = from;
        // The original may go on to give out ids that the copy will give out again.
        let (epoch, lineage) = (from.epoch + 1, self.lineage);
        let mut root = RootRecord {
            tables,
            next_series,
            resume_point,
            lineage,
            epoch,
            ..RootRecord::default()
        };
        root.checkpoints = series;
        let tables = root.tables.iter().chain(checkpoints.iter().flat_map(|saved| &saved.tables));
        let rows = tables.filter(|_| snapshot.has_format_1()).flat_map(|table| &table.rows);
        let recoder = Recoder::new(rows).at(|| self.original.display())?;

        // A failure of the original, or of `report`, is not the target's.
        let (target, mut stopped) = (self.target.display(), Ok(()));
        let written = self.store.write(|transaction| {
            let saved = transaction.put_checkpoints(root.checkpoints.iter().zip(checkpoints))?;
            let needed = transaction.put_root(&mut root, saved.iter())?;
            let (total, mut bytes) = (needed.len(), 0);
            for (key, done) in in_order_of_steps(&root.tables, &needed).zip(1..) {
                if !transaction.has(key) {
                    let blob = snapshot.blob(key).and_then(|blob| recoder.recode(blob));
                    let blob = blob.at(|| self.original.display());
                    let blob = blob.inspect_err(|cause| stopped = Err(cause.clone()))?;
                    bytes += blob.content.len();
                    transaction.put(&blob)?;
                }
                if bytes >= BYTES_BETWEEN_REPORTS || done == total {
                    (bytes, stopped) = (0, report(done as f64 / total as f64));
                    stopped.clone()?;
                }
            }
            stopped = snapshot.check_not_blanked().at(|| self.original.display());
            stopped.clone()
        });
        stopped.and(written.at(|| &target))?;
        let Some((mut path, _replaced)) = self.new_file else {
            // The copy is whole already. Someone who still reads the earlier one keeps its space.
            let _ = self.store.trim(|| Ok(()));
            return Ok(());
        };
        // Without locks, a later copy takes this draft for a killed one's, and starts its own.
        if !self.store.is_at(&path) {
            path.disable_cleanup(true);
            bail!(Locked, "{target}: another copy to it has begun, so this one is given up");
        }
        self.store.close();
        path.persist(&self.target).map_err(|failure| failure.error).at(|| &target)?;
        sync_folder_of(&self.target).at(|| &target)
    }
}
