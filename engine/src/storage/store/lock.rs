//! The right to write to a file, or to replace it.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::disk::Disk;
use crate::model::{Result, bail};

/// How long to wait for another process that may be about to let go.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct WriterLock {
    pub(super) disk: Arc<Disk>,
    /// False on a file system that has no locks.
    pub is_held: bool,
}

impl WriterLock {
    /// For a database that is to be worked in.
    pub fn take(path: &Path) -> Result<Self> {
        let lock = Self::where_offered(path)?;
        let lack = match lock.is_held {
            false => "gives no locks, so it cannot keep a second writer out",
            true if !lock.disk.can_sync_folder() => {
                "cannot sync a folder, so a crash could lose it"
            }
            true => return Ok(lock),
        };
        bail!(
            Io,
            "its file system {lack}; use a local disk and `backup` to here, or open it read-only"
        )
    }

    /// For a copy, which takes the place of a file only once it is whole.
    pub fn where_offered(path: &Path) -> Result<Self> {
        let (disk, start) = (Arc::new(Disk::open(path, true)?), Instant::now());
        loop {
            match disk.try_lock_for_writing()? {
                Some(false) if start.elapsed() >= PATIENCE => bail!(
                    Locked,
                    "another process has it open for writing, and a database has one writer at a time; stop \
                     that one, open it read-only, or write through `replaydb serve`"
                ),
                Some(false) => std::thread::sleep(Duration::from_millis(20)),
                taken => return Ok(Self { disk, is_held: taken.is_some() }),
            }
        }
    }
}
