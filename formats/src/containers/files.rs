//! A source's files and their names.

use std::borrow::Cow;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use engine::model::paths::refuse_special_file;
use engine::model::{Context, Result, bail};
use walkdir::{DirEntry, WalkDir};

use crate::containers::open_file;

/// Enough for the longest title of a report.
const HEAD_BYTES: u64 = 4096;

/// The first bytes of a file that must hold data.
pub(crate) fn head(path: &Path) -> Result<Vec<u8>> {
    refuse_special_file(path)?;
    let mut head = Vec::new();
    open_file(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.is_empty() {
        bail!(InvalidInput, "the file is empty");
    }
    if head.starts_with(b"version https://git-lfs") {
        bail!(
            InvalidInput,
            "this is a Git LFS pointer, not the data; fetch it with `git lfs pull`"
        );
    }
    Ok(head)
}

pub(crate) fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A file that a dataset's description names, which must not lead out of its folder.
pub(crate) fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let stays = |level| matches!(level, Component::Normal(_) | Component::CurDir);
    if !Path::new(name).components().all(stays) {
        bail!(InvalidInput, "it names the file {name:?}, which is outside its folder");
    }
    Ok(folder.join(name))
}

/// A pipe in the place of a dataset's file would otherwise be waited for, or taken as missing.
pub(crate) fn refuse_special_files_in(folder: &Path) -> Result<()> {
    let entries = WalkDir::new(folder).follow_links(true).into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_file()).try_for_each(|entry| {
        let path = entry.path();
        refuse_special_file(path).at(|| path.strip_prefix(folder).unwrap_or(path).display())
    })
}

pub(crate) fn file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

pub(crate) fn has_ending(path: &Path, endings: &[&str]) -> bool {
    let name = file_name(path).to_lowercase();
    endings.iter().any(|ending| name.ends_with(ending))
}

pub(crate) fn is_hidden(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(b".")
}
