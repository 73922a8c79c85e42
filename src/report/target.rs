//! Which files a page may replace, and making it appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::error::{ErrorKind, Result, bail};
use crate::store::{Store, sync_folder_of};

const PAGE_START: &[u8] = b"<!DOCTYPE html>";

/// Fails unless a page can go to `path`. Returns where that is, after any link.
pub(super) fn check(path: &Path) -> Result<PathBuf> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    match fs::metadata(&target) {
        Ok(file) if !file.is_file() => bail!(InvalidInput, "it is not a regular file"),
        Ok(file) if file.len() > 0 => check_replaceable(&target)?,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    if let Some(folder) = target.parent().filter(|folder| !folder.is_dir()) {
        bail!(MissingFile, "the folder {} does not exist", folder.display());
    }
    Ok(target)
}

fn check_replaceable(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    File::open(path)?.take(PAGE_START.len() as u64).read_to_end(&mut start)?;
    if start.eq_ignore_ascii_case(PAGE_START) {
        return Ok(());
    }
    // A database that is damaged, or too new, fails in other ways.
    if !Store::open_reader(path).is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
        bail!(InvalidInput, "it is a database, which a report does not replace");
    }
    let extension = path.extension().unwrap_or_default();
    if !["html", "htm"].iter().any(|known| extension.eq_ignore_ascii_case(known)) {
        bail!(InvalidInput, "it exists and is not an HTML page, so it is not replaced");
    }
    Ok(())
}

pub(super) fn publish(path: &Path, page: &str) -> Result<()> {
    // Checked again, since reading the tables may have taken a while.
    let target = check(path)?;
    let mut draft = tempfile::Builder::new()
        .prefix(".replaydb-")
        .make_in(target.parent().unwrap_or(&target), |path| File::create_new(path))?;
    draft.as_file_mut().write_all(page.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(&target).map_err(|failure| failure.error)?;
    sync_folder_of(&target)
}
