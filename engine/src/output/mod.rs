//! Files that are written for other programs: what they may replace, and how they appear whole.

mod npz;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::model::paths::refuse_special_file;
use crate::model::{Result, bail};
use crate::storage::{draft_in, is_database, sync_folder_of};

pub const HOW_TO_REPLACE: &str = "choose another name, or replace it with --force (overwrite=True)";

/// A file to be written.
pub struct Output<'a> {
    /// As in "a report".
    pub kind: &'a str,
    /// Whether a file that exists is such an output.
    pub is_own: &'a dyn Fn(&Path) -> bool,
    pub overwrite: bool,
}

impl Output<'_> {
    /// Fails unless it may go to `path`. Returns where that is, after any link.
    pub fn check(&self, path: &Path) -> Result<PathBuf> {
        refuse_special_file(path)?;
        let target = resolve(path)?;
        let found = match target.metadata() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(target),
            found => found?,
        };
        if found.is_dir() {
            bail!(InvalidInput, "it is a folder, so it is not replaced; name a file");
        }
        if found.len() == 0 || (self.is_own)(&target) {
            return Ok(target);
        }
        // So that a file that cannot be read is not called a database.
        File::open(&target)?;
        if is_database(&target) {
            bail!(InvalidInput, "it is a database, so it is not replaced; choose another name");
        }
        if !self.overwrite {
            bail!(
                InvalidInput,
                "it exists and is not {} as replaydb wrote it, so it is not replaced; \
                 {HOW_TO_REPLACE}",
                self.kind
            );
        }
        Ok(target)
    }

    /// Puts what `write` writes at `path`, by a rename.
    pub fn publish(&self, path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let target = self.check(path)?;
        let draft = draft_in(target.parent().unwrap_or(&target))?;
        write(draft.as_file())?;
        draft.as_file().sync_all()?;
        draft.persist(&target).map_err(|failure| failure.error)?;
        sync_folder_of(&target)
    }
}

/// The absolute path, after any link, in a folder that must exist.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    if let Ok(existing) = fs::canonicalize(path) {
        return Ok(existing);
    }
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    match path.file_name() {
        Some(name) if folder.is_dir() => Ok(folder.canonicalize()?.join(name)),
        _ => bail!(MissingFile, "the folder {} does not exist", folder.display()),
    }
}
