//! A map of a file, in which a page that cannot be read is zeros and not the end of the process.
//!
//! The system answers a read of a bad sector, or beyond the end of a file, with SIGBUS. The handler
//! here puts zeros in that page's place, and whoever has copied from it finds a wrong checksum.
//! Letting the kernel copy would need no handler, but takes twice as long.

#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::{MmapOptions, MmapRaw};

/// Where a map is, for the handler, which can take no lock.
struct Entry {
    start: AtomicUsize,
    end: AtomicUsize,
    is_spoilt: AtomicBool,
}

static ENTRIES: [Entry; 1024] = [const {
    Entry {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        is_spoilt: AtomicBool::new(false),
    }
}; 1024];

pub(crate) struct Map {
    bytes: MmapRaw,
    entry: &'static Entry,
}

/// A map whose faults are handled.
pub(crate) struct Guarded<'a>(&'a MmapRaw);

impl Map {
    /// `len` may go beyond the file's end. `None` if the system is not suited to it.
    pub fn new(file: &File, len: u64) -> Option<Self> {
        if !signal::is_suitable() {
            return None;
        }
        let bytes = MmapOptions::new().len(len.try_into().ok()?).map_raw_read_only(file).ok()?;
        #[cfg(unix)]
        let _ = bytes.advise(memmap2::Advice::Random);
        let start = bytes.as_ptr().addr();
        let entry =
            ENTRIES.iter().find(|e| e.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok())?;
        entry.is_spoilt.store(false, SeqCst);
        entry.end.store(start + bytes.len(), SeqCst);
        Some(Self { bytes, entry })
    }

    pub fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Whether any page has been replaced by zeros.
    pub fn is_spoilt(&self) -> bool {
        self.entry.is_spoilt.load(SeqCst)
    }

    /// Keep it briefly: other libraries install handlers of their own, as PyTorch's workers do.
    pub fn guarded(&self) -> Guarded<'_> {
        signal::install();
        Guarded(&self.bytes)
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        self.entry.end.store(0, SeqCst);
        self.entry.start.store(0, SeqCst);
    }
}

impl Guarded<'_> {
    #[inline(always)]
    pub fn prefetch(&self, offset: u64) {
        super::cpu::prefetch_address(self.0.as_ptr().wrapping_add(offset as usize));
    }

    /// Leaves `out` as it is if the map ends before those bytes do.
    #[inline(always)]
    pub fn copy(&self, offset: u64, out: &mut [u8]) {
        if offset.saturating_add(out.len() as u64) <= self.0.len() as u64 {
            // SAFETY: the bytes lie within the map, a fault is handled, and no reference to them is
            // made, since another process may change them.
            unsafe {
                self.0
                    .as_ptr()
                    .add(offset as usize)
                    .copy_to_nonoverlapping(out.as_mut_ptr(), out.len())
            };
        }
    }
}

#[cfg(not(unix))]
mod signal {
    pub fn is_suitable() -> bool {
        false
    }

    pub fn install() {}
}

#[cfg(unix)]
mod signal {
    use std::ptr::null_mut;
    use std::sync::atomic::{AtomicPtr, AtomicUsize};

    use nix::libc::{self, c_int, c_void, siginfo_t};
    use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

    use super::{ENTRIES, SeqCst};

    /// The action that ours has displaced. It is leaked, since the handler may be reading it.
    static DISPLACED: AtomicPtr<libc::sigaction> = AtomicPtr::new(null_mut());
    static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);

    /// Under a limit on address space, a map would take what the program needs.
    pub fn is_suitable() -> bool {
        // SAFETY: the call takes only a number.
        PAGE_BYTES.store(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize, SeqCst);
        getrlimit(Resource::RLIMIT_AS).is_ok_and(|limit| limit.0 == RLIM_INFINITY)
    }

    pub fn install() {
        // SAFETY: both actions are valid, and the handler makes only calls that a handler may.
        unsafe {
            let (mut ours, mut displaced): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            ours.sa_sigaction = (handle as *const ()).addr();
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &ours, &mut displaced);
            if displaced.sa_sigaction != ours.sa_sigaction {
                DISPLACED.store(Box::into_raw(displaced.into()), SeqCst);
            }
        }
    }

    extern "C" fn handle(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
        // SAFETY: the system gives a valid `info`. Only a page of one of our maps is replaced, and
        // those are only ever copied from.
        unsafe {
            let (address, is_fault) = ((*info).si_addr().addr(), (*info).si_code > 0);
            let is_within =
                |e: &&super::Entry| (e.start.load(SeqCst)..e.end.load(SeqCst)).contains(&address);
            if let Some(entry) = ENTRIES.iter().filter(|_| is_fault).find(is_within) {
                entry.is_spoilt.store(true, SeqCst);
                let page = PAGE_BYTES.load(SeqCst);
                let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                let start = (*info).si_addr().wrapping_byte_sub(address % page);
                if libc::mmap(start, page, libc::PROT_READ, kind, -1, 0) != libc::MAP_FAILED {
                    return;
                }
            }
            // It is passed on only once, since the displaced handler may pass it back. A fault
            // comes again by itself.
            let default: libc::sigaction = std::mem::zeroed();
            let displaced = DISPLACED.swap(null_mut(), SeqCst).as_ref();
            libc::sigaction(signal, displaced.unwrap_or(&default), null_mut());
            if !is_fault {
                libc::raise(signal);
            }
        }
    }
}
