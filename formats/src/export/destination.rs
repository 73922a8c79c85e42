//! Where an export goes: what it may replace, and how it appears whole or not at all.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use engine::model::paths::refuse_special_file;
use engine::model::{Result, bail};
use engine::seam::{HOW_TO_REPLACE, Output, is_database, resolve, sync_folder_of};
use walkdir::WalkDir;

use super::{Format, lerobot, minari};
use crate::containers::arrow::TableFile;
use crate::containers::{Container, Hdf5, NpzFile};
use crate::lerobot::INFO;
use crate::manifest::{ARRAY_KEY, Manifest};

/// The folder within a Minari dataset that has its files.
const MINARI_DATA: &str = "data";
const LOCK: &str = "lock";
/// The arrays and columns that an export may have without listing them, beside its manifest.
const UNLISTED: [&str; 8] = [
    "observations",
    "actions",
    "rewards",
    "terminals",
    "timeouts",
    "episode",
    "terminated",
    "truncated",
];

pub(super) struct Destination {
    format: Format,
    overwrite: bool,
    pub path: PathBuf,
    /// What is renamed into place: `path`, or the data of a Minari folder that exists.
    target: PathBuf,
    workspace: Workspace,
}

impl Destination {
    /// Where `path` is a link, the export goes where it leads.
    pub fn new(path: &Path, format: Format, overwrite: bool) -> Result<Self> {
        let path = check_replaceable(path, format, overwrite)?;
        let target = if format == Format::Minari && path.is_dir() {
            path.join(MINARI_DATA)
        } else {
            path.clone()
        };
        Ok(Self { format, overwrite, workspace: Workspace::beside(&target)?, path, target })
    }

    /// The file to write, or the folder to make for a dataset's files.
    pub fn draft_path(&self) -> PathBuf {
        self.workspace.draft().join(MINARI_DATA)
    }

    /// Returns the size of the files.
    pub fn publish(&self) -> Result<u64> {
        let is_new_folder = self.format == Format::Minari && self.target == self.path;
        let draft = if is_new_folder { self.workspace.draft() } else { self.draft_path() };
        let bytes = sync(&draft)?;
        // Something may have been put there meanwhile.
        check_replaceable(&self.path, self.format, self.overwrite)?;
        if self.target.is_dir() && !is_new_folder {
            // No rename replaces a folder that has files.
            let replaced = self.workspace.path.join("replaced");
            fs::rename(&self.target, &replaced)?;
            fs::rename(&draft, &self.target)
                .inspect_err(|_| drop(fs::rename(&replaced, &self.target)))?;
        } else {
            fs::rename(&draft, &self.target)?;
        }
        sync_folder_of(&self.target).map(|()| bytes)
    }
}

/// A hidden folder that goes when this is dropped. There is one name for each target, so that what
/// a killed export left is removed by the next.
struct Workspace {
    path: PathBuf,
    _lock: File,
}

impl Workspace {
    fn name_for(target: &OsStr) -> OsString {
        OsString::from_iter([".".as_ref(), target, ".exporting".as_ref()])
    }

    fn beside(target: &Path) -> Result<Self> {
        let path = target.with_file_name(Self::name_for(target.file_name().unwrap_or_default()));
        if path.is_symlink() {
            bail!(InvalidInput, "the link {} is in the way", path.display());
        }
        fs::create_dir_all(&path)?;
        let lock = File::create(path.join(LOCK))?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!(Locked, "another export to it is under way");
        }
        let workspace = Self { path, _lock: lock };
        for entry in fs::read_dir(&workspace.path)? {
            match entry? {
                entry if entry.file_name() == LOCK => {}
                entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path())?,
                entry => fs::remove_file(entry.path())?,
            }
        }
        fs::create_dir(workspace.draft())?;
        Ok(workspace)
    }

    fn draft(&self) -> PathBuf {
        self.path.join("draft")
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // The next export to the same place tries again.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Returns where `path` leads.
fn check_replaceable(path: &Path, format: Format, overwrite: bool) -> Result<PathBuf> {
    if matches!(format, Format::Minari | Format::LeRobot) {
        refuse_special_file(path)?;
        let folder = resolve(path)?;
        return check_folder(&folder, format, overwrite).map(|()| folder);
    }
    let kind = &format!("an export ({})", format.name());
    Output { kind, is_own: &|file| is_export(file, format), overwrite }.check(path)
}

/// Whether the file is an export in this format. A manifest is copied along when a user edits one,
/// so it must also have the steps and the arrays that were written.
fn is_export(path: &Path, format: Format) -> bool {
    let of_arrays = |file: &dyn Container| {
        let manifest = Manifest::of_arrays(file).ok()??;
        Some((manifest, file.rows_of("terminals").ok()?, file.names().to_vec()))
    };
    let of_table = |file: TableFile| {
        let keys = file.schema().fields().iter().map(|column| column.name().clone()).collect();
        Some((Manifest::of_table(&file).ok()??, file.rows()?, keys))
    };
    let found = match format {
        Format::D4rl => Hdf5::open(path, false).ok().and_then(|file| of_arrays(&file)),
        Format::Npz => NpzFile::open(path).ok().and_then(|file| of_arrays(&file)),
        _ => TableFile::open(path).ok().and_then(of_table),
    };
    let Some((Manifest { steps, fields, priority, .. }, rows, keys)) = found else { return false };
    let is_written = |key: &String| {
        UNLISTED.iter().chain([&ARRAY_KEY]).any(|known| *known == key.trim_matches('_'))
            || priority.as_ref() == Some(key)
            || fields.iter().any(|field| field.key == *key)
    };
    steps == rows && keys.iter().all(is_written)
}

fn check_folder(folder: &Path, format: Format, overwrite: bool) -> Result<()> {
    let kind = format.name();
    if folder.is_file() {
        bail!(InvalidInput, "it is a file, so it is not replaced; name a folder for {kind}");
    }
    let is_minari = format == Format::Minari;
    let data = if is_minari { folder.join(MINARI_DATA) } else { folder.into() };
    let is_export = if is_minari { minari::is_export } else { lerobot::is_export };
    if !folder.exists() || is_empty(folder)? || is_export(&data) {
        return Ok(());
    }
    // The user has named the dataset, and may not think of whatever else is there.
    if is_minari && data.exists() && !minari::is_dataset(&data) {
        bail!(
            InvalidInput,
            "its {MINARI_DATA:?} is not a Minari dataset's, so it is not replaced; choose another \
             folder"
        );
    }
    let is_foreign =
        |entry: &fs::DirEntry| lerobot::FOLDERS.iter().all(|&own| entry.file_name() != own);
    if !is_minari
        && (!folder.join(INFO).is_file() || fs::read_dir(folder)?.flatten().any(|e| is_foreign(&e)))
    {
        bail!(
            InvalidInput,
            "it has more than a LeRobot dataset, so it is not replaced; choose another folder"
        );
    }
    let files = WalkDir::new(&data).into_iter().flatten().filter(|entry| {
        entry.file_type().is_file() && entry.metadata().is_ok_and(|file| file.len() > 0)
    });
    if let Some(file) = files.map(walkdir::DirEntry::into_path).find(|file| is_database(file)) {
        let file = file.display();
        bail!(InvalidInput, "it holds the database {file}, so it is not replaced; move that first");
    }
    if !overwrite {
        bail!(
            InvalidInput,
            "it exists and is not an export ({kind}) as replaydb wrote it, so it is not replaced; \
             {HOW_TO_REPLACE}"
        );
    }
    Ok(())
}

fn is_empty(folder: &Path) -> io::Result<bool> {
    let workspace = Workspace::name_for(MINARI_DATA.as_ref());
    Ok(fs::read_dir(folder)?.all(|entry| entry.is_ok_and(|entry| entry.file_name() == workspace)))
}

/// Makes a file or a folder durable, and returns the size of its files.
fn sync(path: &Path) -> Result<u64> {
    if path.is_file() {
        let file = File::options().write(true).open(path)?;
        file.sync_all()?;
        return Ok(file.metadata()?.len());
    }
    let mut bytes = 0;
    for entry in fs::read_dir(path)? {
        let member = entry?.path();
        bytes += sync(&member)?;
        sync_folder_of(&member)?;
    }
    Ok(bytes)
}
