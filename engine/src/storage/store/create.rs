//! Making a new file appear whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::contents::Contents;
use super::file::Store;
use super::head::{FirstPage, Head, MAGIC};
use super::lock::WriterLock;
use super::mount::{is_not_offered, sync_folder_of};
use super::records::{LineageRecord, RootRecord};
use crate::model::ids::random_seed;
use crate::model::{Result, bail};

impl Store {
    /// For an empty file, which is a database after its first write.
    pub fn create(WriterLock { disk, .. }: WriterLock) -> Result<Self> {
        disk.write(0, MAGIC)?;
        Ok(Self::of_writer(Contents::empty(&disk, Head::default()), &FirstPage::default()))
    }
}

/// Makes an empty database unless there is a file with something in it.
pub(crate) fn create_if_absent(path: &Path) -> Result<()> {
    let is_empty_file = match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() && metadata.len() == 0 => true,
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        other => return Ok(other.map(drop)?),
    };
    let path = if is_empty_file { fs::canonicalize(path)? } else { std::path::absolute(path)? };
    // Of two processes that find an empty file, the second must not replace the first's.
    let empty_file = is_empty_file.then(|| File::open(&path)).transpose()?;
    if let Some(file) =
        empty_file.as_ref().filter(|file| file.metadata().is_ok_and(|m| m.len() == 0))
    {
        // The draft's own lock says what to do where there are none.
        file.lock().or_else(|error| if is_not_offered(&error) { Ok(()) } else { Err(error) })?;
    }
    if is_empty_file && fs::metadata(&path)?.len() > 0 {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(&path);
    if !folder.is_dir() {
        bail!(MissingFile, "the folder {} does not exist; create it first", folder.display());
    }
    // Built under another name, so that a kill cannot leave half a database at `path`.
    let draft = draft_in(folder)?.into_temp_path();
    Store::create(WriterLock::take(&draft)?)?.write(|transaction| {
        let lineage = LineageRecord { identity: Some(random_seed()?), ..LineageRecord::default() };
        let root = &mut RootRecord { lineage, ..RootRecord::default() };
        transaction.put_root(root, std::iter::empty()).map(drop)
    })?;
    let published =
        if is_empty_file { draft.persist(&path) } else { draft.persist_noclobber(&path) };
    match published {
        Err(race) if race.error.kind() == io::ErrorKind::AlreadyExists => {}
        other => other.map_err(|failure| failure.error)?,
    }
    sync_folder_of(&path)
}

/// A new, hidden file with the usual permissions. It is removed unless it is renamed.
pub(crate) fn draft_in(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().prefix(".replaydb-").make_in(folder, |path| File::create_new(path))
}
