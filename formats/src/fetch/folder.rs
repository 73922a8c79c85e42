//! An import's temporary folder. One that a killed import left is cleared away by the next, which
//! first takes over the downloads in it that it can use.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use engine::model::{Error, error};
use tempfile::TempDir;

const PREFIX: &str = "replaydb-fetch-";
const LOCK: &str = "lock";

pub(super) struct Folder {
    pub path: PathBuf,
    _removal: TempDir,
    _lock: File,
}

impl Folder {
    pub fn new() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        // Readers make paths canonical, and must then still be within it.
        let removal = builder.prefix(PREFIX).tempdir_in(std::env::temp_dir().canonicalize()?)?;
        let path = removal.path().to_owned();
        // It gets its name once it is locked. Where locks fail, no folder is ever taken for left.
        let lock = File::create(path.join("new"))?;
        if lock.try_lock().is_ok() {
            fs::rename(path.join("new"), path.join(LOCK))?;
        }
        Ok(Self { path, _removal: removal, _lock: lock })
    }

    /// Removes the folders of imports that are gone, but for the files whose names are wanted.
    pub fn take_over(&self, is_wanted: impl Fn(&str) -> bool) {
        let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
        for other in self.path.parent().into_iter().flat_map(entries) {
            let (path, name) = (other.path(), other.file_name());
            if !name.to_string_lossy().starts_with(PREFIX) || !self.may_take(&other) {
                continue;
            }
            let lock = File::options().write(true).open(path.join(LOCK));
            let Some(_lock) = lock.ok().filter(|lock| lock.try_lock().is_ok()) else { continue };
            // What cannot be moved or removed costs only time or space.
            for file in entries(&path).filter(|file| is_wanted(&file.file_name().to_string_lossy()))
            {
                let _ = fs::rename(file.path(), self.path.join(file.file_name()));
            }
            let _ = fs::remove_dir_all(&path);
        }
    }

    /// Whether it is another folder of the same user.
    fn may_take(&self, other: &fs::DirEntry) -> bool {
        let (Ok(_own), Ok(found)) = (self.path.metadata(), other.metadata()) else { return false };
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::uid(&_own) != std::os::unix::fs::MetadataExt::uid(&found)
        {
            return false;
        }
        found.is_dir() && other.path() != self.path
    }
}

/// A file that has a size and takes no space.
pub(super) fn make_placeholder(path: &Path, size: u64) -> io::Result<()> {
    File::create(path)?.set_len(size)
}

pub(super) fn unwritable(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    error!(Io, "cannot keep it in {}: {cause}; TMPDIR names another folder", folder.display())
}
