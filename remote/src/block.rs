//! A file in memory, through which a large array reaches a client on the server's machine.
//!
//! The client opens it through `/proc`, which only Linux allows, and only to the server's user.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};

use engine::model::loan::Loan;
use memmap2::MmapMut;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct BlockId {
    process: u32,
    descriptor: RawFd,
    /// Random, so that no other file is taken for it, on another machine or after it is closed.
    pub name: u64,
}

impl BlockId {
    /// Makes a block whose size nobody can change.
    #[cfg(target_os = "linux")]
    pub fn create(name: u64, bytes: usize) -> io::Result<(Self, File)> {
        use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
        use nix::sys::memfd::{MFdFlags, memfd_create};

        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(&*format!("replaydb-{name:x}"), flags)?);
        // With only its length set, a lack of memory would be a SIGBUS at the first write.
        fallocate(&file, FallocateFlags::empty(), 0, bytes.try_into().map_err(io::Error::other)?)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
        Ok((Self { process: std::process::id(), descriptor: file.as_raw_fd(), name }, file))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn create(_: u64, _: usize) -> io::Result<(Self, File)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Once it is open, it outlasts the server.
    pub fn open(&self) -> Option<File> {
        let link = format!("/memfd:replaydb-{:x} (deleted)", self.name);
        let leads_to_it = |path: &str| fs::read_link(path).is_ok_and(|target| target == *link);
        let path = format!("/proc/{}/fd/{}", self.process, self.descriptor);
        let file = leads_to_it(&path).then(|| File::open(&path).ok())??;
        // The descriptor may have gone to another file in between.
        leads_to_it(&format!("/proc/self/fd/{}", file.as_raw_fd())).then_some(file)
    }
}

/// A block as an array's memory, on either side.
#[derive(Debug)]
pub(super) struct Mapped<G> {
    pub map: MmapMut,
    /// Dropped after the map.
    pub guard: G,
}

impl<G: Debug + Send + Sync + 'static> Loan for Mapped<G> {}

impl<G> Deref for Mapped<G> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl<G> DerefMut for Mapped<G> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}
