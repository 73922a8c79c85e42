//! Telling the system what will be read, and learning whether it came from the disk. Nothing here
//! changes a result.

use std::fs::File;

#[cfg(target_os = "linux")]
use nix::fcntl::{PosixFadviseAdvice as Advice, posix_fadvise};

pub(crate) fn forgo_readahead(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = posix_fadvise(_file, 0, 0, Advice::POSIX_FADV_RANDOM);
}

/// Starts reading those of the bytes that are not in memory, and does not wait for them.
pub(crate) fn ask_for(_file: &File, _offset: u64, _len: usize) {
    #[cfg(target_os = "linux")]
    let _ = posix_fadvise(_file, _offset as _, _len as _, Advice::POSIX_FADV_WILLNEED);
}

/// A count that rises whenever this thread has the disk read.
pub(crate) fn disk_reads() -> i64 {
    #[cfg(target_os = "linux")]
    if let Ok(usage) = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_THREAD) {
        return usage.block_reads() + usage.major_page_faults();
    }
    0
}
