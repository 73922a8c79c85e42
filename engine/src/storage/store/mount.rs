//! What Lustre, mounted buckets and the like may lack. A reader and a copy can do without it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::model::Result;

/// Whether a call failed because the file system does not offer it.
pub(super) fn is_not_offered(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(nix::libc::ENOLCK) {
        return true;
    }
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
}

/// Syncs the folder that has `path`, and says whether the file system can.
pub(super) fn try_sync_folder_of(path: &Path) -> io::Result<bool> {
    let path = std::path::absolute(path)?;
    let Some(folder) = path.parent().filter(|_| cfg!(unix)) else { return Ok(true) };
    match File::open(folder)?.sync_all() {
        Err(error) if is_not_offered(&error) => Ok(false),
        synced => synced.map(|()| true),
    }
}

/// Makes a rename to `path` as durable as the file system can.
pub fn sync_folder_of(path: &Path) -> Result<()> {
    Ok(try_sync_folder_of(path).map(drop)?)
}
