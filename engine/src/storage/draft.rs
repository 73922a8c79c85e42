//! A new database that is filled under another name, and appears once it is whole and durable.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::commit::Commit;
use super::store::records::{
    CheckpointRecord, LineageRecord, ROOT, Record, RootRecord, record_key,
};
use super::store::{Store, create_if_absent, sync_folder_of};
use crate::model::paths::{refuse_address, refuse_special_file};
use crate::model::{Context, ErrorKind, Result, bail};

const BYTES_PER_TRANSACTION: usize = 8 << 20;

/// It is removed unless it is published.
pub(crate) struct Draft {
    store: Store,
    path: TempPath,
    original: PathBuf,
    target: PathBuf,
    /// Unless this is replaced, the copy is a database of its own.
    pub lineage: LineageRecord,
    /// Held open, so that nobody starts to write to the file that is about to go.
    _replaced: Option<Store>,
}

impl Draft {
    /// The copy gets the permissions of `original`, and where `target` is a link, goes where it leads.
    /// It will replace any file there, except a database that is being written to.
    pub fn new(original: &Path, target: &Path) -> Result<Self> {
        refuse_address(target).and_then(|()| refuse_special_file(target))?;
        if target.is_dir() {
            bail!(InvalidInput, "it is a folder; name the file to write");
        }
        let target = &fs::canonicalize(target).unwrap_or(target.into());
        let mut _replaced = None;
        if fs::metadata(target).is_ok_and(|file| file.len() > 0) {
            _replaced = match Store::open_writer(target) {
                Err(cause) if cause.kind() != ErrorKind::Io && !Store::is_in_use(target)? => None,
                opened => Some(opened.at(|| "it exists and cannot be replaced")?),
            };
        }
        // One name for each target, so that what a killed copy left is removed by the next.
        let name = [".".as_ref(), target.file_name().unwrap_or_default(), ".partial".as_ref()];
        let path = std::path::absolute(target)?.with_file_name(OsString::from_iter(name));
        if path.exists() {
            if Store::open_writer(&path).is_err_and(|error| error.kind() == ErrorKind::Locked) {
                bail!(Locked, "another copy to it is under way; try again when that is done");
            }
            fs::remove_file(&path)?;
        }
        create_if_absent(&path)?;
        let path = TempPath::try_from_path(path)?;
        #[cfg(unix)]
        if let Ok(original) = fs::metadata(original) {
            use std::os::unix::fs::PermissionsExt;
            let mode = original.permissions().mode() & 0o777 | 0o600;
            // Some network file systems have no permissions.
            let _ = fs::set_permissions(&path, fs::Permissions::from_mode(mode));
        }
        let store = Store::open_writer(&path)?;
        let RootRecord { lineage, .. } = store.snapshot()?.record(ROOT)?;
        let (original, target) = (original.into(), target.into());
        Ok(Self { store, path, original, target, lineage, _replaced })
    }

    /// Copies the tables and the resume point of `from`, and the `checkpoints` that it lists.
    /// `report` gets the share that is done.
    pub fn publish(
        self,
        from: Commit<'_>,
        checkpoints: &[CheckpointRecord],
        mut report: impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        let RootRecord { tables, next_series, resume_point, .. } = from.root;
        let lineage = self.lineage;
        let saved = || checkpoints.iter().flat_map(CheckpointRecord::extents);
        let mut root =
            RootRecord { tables, next_series, resume_point, lineage, ..RootRecord::default() };
        root.held = root.extents().chain(saved()).collect();
        let target = self.target.display();

        let (total, mut blobs, mut bytes) = (root.held.len(), Vec::new(), 0);
        for (key, done) in root.held.keys().zip(1..) {
            let blob = from.snapshot.blob(key).at(|| self.original.display())?;
            bytes += blobs.push_mut(blob).content.len();
            if bytes >= BYTES_PER_TRANSACTION || done == total {
                let written = self.store.write(|all| blobs.iter().try_for_each(|b| all.put(b)));
                written.at(|| &target)?;
                (blobs, bytes) = (Vec::new(), 0);
                report(done as f64 / total as f64)?;
            }
        }

        // The original may go on to give out ids that the copy will give out again.
        (root.epoch, root.checkpoints) = (from.root.epoch + 1, from.root.checkpoints);
        root.held = root.extents().chain(saved()).collect();
        let finish = || {
            self.store.write(|transaction| {
                for (series, checkpoint) in root.checkpoints.iter().zip(checkpoints) {
                    transaction.put(&checkpoint.to_blob(record_key(*series))?)?;
                }
                transaction.put_root(&mut root)
            })?;
            self.store.close()?;
            self.path.persist(&self.target).map_err(|failure| failure.error)?;
            sync_folder_of(&self.target)
        };
        finish().at(|| &target)
    }
}
