//! A new database that is filled under another name, and appears once it is whole and durable.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::store::records::{
    CheckpointRecord, LineageRecord, ROOT, Record, RootRecord, TableRecord, record_key,
};
use super::store::{Blob, BlobKey, Store, create_if_absent, sync_folder_of};
use crate::model::paths::{refuse_address, refuse_special_file};
use crate::model::{Context, ErrorKind, Result, bail};

const BYTES_PER_TRANSACTION: usize = 8 << 20;

/// What a copy is to hold.
pub(crate) struct Contents {
    pub tables: Vec<TableRecord>,
    /// Each with the series of its record.
    pub checkpoints: Vec<(u64, CheckpointRecord)>,
    pub original_epoch: u64,
    pub next_series: u64,
}

/// It is removed unless it is published.
pub(crate) struct Draft {
    store: Store,
    path: TempPath,
    target: PathBuf,
    resume_point: Option<u64>,
    lineage: LineageRecord,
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
        let RootRecord { resume_point, lineage, .. } = store.snapshot()?.record(ROOT)?;
        Ok(Self { store, path, target: target.into(), resume_point, lineage, _replaced })
    }

    /// The series of the checkpoint from which a run goes on in the copy.
    pub fn resuming_at(self, resume_point: Option<u64>) -> Self {
        Self { resume_point, ..self }
    }

    /// Without this, the copy is a database of its own.
    pub fn backing_up(self, original: &LineageRecord) -> Self {
        Self { lineage: LineageRecord { is_backup: true, ..original.clone() }, ..self }
    }

    /// Copies the blobs that `contents` need. `report` gets the share that is done.
    pub fn publish(
        self,
        contents: Contents,
        read: impl Fn(BlobKey) -> Result<Blob<'static>>,
        mut report: impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        let Contents { tables, checkpoints, original_epoch, next_series } = contents;
        let (resume_point, lineage) = (self.resume_point, self.lineage.clone());
        let saved = || checkpoints.iter().flat_map(|(_, checkpoint)| checkpoint.extents());
        let mut root =
            RootRecord { tables, next_series, resume_point, lineage, ..RootRecord::default() };
        root.held = root.extents().chain(saved()).collect();
        let target = self.target.display();

        let (total, mut blobs, mut bytes) = (root.held.len(), Vec::new(), 0);
        for (key, done) in root.held.keys().zip(1..) {
            bytes += blobs.push_mut(read(key)?).content.len();
            if bytes >= BYTES_PER_TRANSACTION || done == total {
                let written = self.store.write(|all| blobs.iter().try_for_each(|b| all.put(b)));
                written.at(|| &target)?;
                (blobs, bytes) = (Vec::new(), 0);
                report(done as f64 / total as f64)?;
            }
        }

        // The original may go on to give out ids that the copy will give out again.
        root.epoch = original_epoch + 1;
        root.checkpoints = checkpoints.iter().map(|(series, _)| *series).collect();
        root.held = root.extents().chain(saved()).collect();
        let finish = || {
            self.store.write(|transaction| {
                for (series, checkpoint) in &checkpoints {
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
