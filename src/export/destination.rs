//! Where an export goes: what it may replace, and how it appears whole or not at all.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{Format, minari};
use crate::error::{Result, bail};
use crate::store::sync_folder_of;

/// The folder within a Minari dataset that has its files.
const MINARI_DATA: &str = "data";
const LOCK: &str = "lock";

pub(super) struct Destination {
    format: Format,
    path: PathBuf,
    /// What is renamed into place: `path`, or the data of a Minari folder that exists.
    target: PathBuf,
    workspace: Workspace,
}

impl Destination {
    /// Where `path` is a link, the export goes where it leads.
    pub fn new(path: &Path, format: Format) -> Result<Self> {
        let path = resolve(path)?;
        check_replaceable(&path, format)?;
        let target = if path.is_dir() { path.join(MINARI_DATA) } else { path.clone() };
        Ok(Self { format, workspace: Workspace::beside(&target)?, path, target })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file to write, or the folder to make for Minari's files.
    pub fn draft_path(&self) -> PathBuf {
        self.workspace.draft().join(MINARI_DATA)
    }

    /// For a file that is not published.
    pub fn spare_path(&self) -> PathBuf {
        self.workspace.path.join("spare")
    }

    /// Returns the size of the files.
    pub fn publish(&self) -> Result<u64> {
        let is_new_folder = self.format == Format::Minari && self.target == self.path;
        let draft = if is_new_folder { self.workspace.draft() } else { self.draft_path() };
        let bytes = sync(&draft)?;
        // Something may have been put there meanwhile.
        check_replaceable(&self.path, self.format)?;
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

fn resolve(path: &Path) -> Result<PathBuf> {
    if let Ok(existing) = path.canonicalize() {
        return Ok(existing);
    }
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    match path.file_name() {
        Some(name) if folder.is_dir() => Ok(folder.canonicalize()?.join(name)),
        _ => bail!(MissingFile, "the folder {} does not exist", folder.display()),
    }
}

/// Goes by what may be replaced, so that even a damaged database is not.
fn check_replaceable(path: &Path, format: Format) -> Result<()> {
    let metadata = match path.metadata() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let (kind, is_replaceable) = match format {
        Format::D4rl => ("an HDF5 file", is_file_with(path, b"\x89HDF\r\n\x1a\n")?),
        Format::Npz => ("an NPZ file", is_file_with(path, b"PK\x03\x04")?),
        Format::Parquet => ("a Parquet file", is_file_with(path, b"PAR1")?),
        Format::Minari => (
            "an empty folder or an earlier Minari export",
            metadata.is_dir() && (minari::is_export(&path.join(MINARI_DATA)) || is_empty(path)?),
        ),
    };
    if !is_replaceable {
        bail!(InvalidInput, "it exists and is not {kind}, so it is not replaced");
    }
    Ok(())
}

/// Whether it is a file that starts with `signature`, or has nothing to lose.
fn is_file_with(path: &Path, signature: &[u8]) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(signature.len() as u64).read_to_end(&mut start)?;
    Ok(start.is_empty() || start == signature)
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
