//! What a fork does to open databases.
//!
//! A child gets a copy of every handle, but none of the threads, and any lock may be stuck. Even
//! dropping a handle would write to the parent's file and release its locks. So inherited handles
//! refuse every call and are leaked.

use std::fs::File;
use std::sync::OnceLock;

use parking_lot::Mutex;

/// The process in which something was made.
#[derive(Clone, Debug, Default)]
pub struct Origin(forkguard::Guard);

impl Origin {
    /// Whether this is a forked child of that process. It costs no system call.
    #[inline]
    pub fn is_ancestor(&self) -> bool {
        self.0.clone().detected_fork()
    }
}

/// A count that rises at every fork after its first call, in both processes.
#[cfg(unix)]
pub fn forks() -> Option<u64> {
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

    static FORKS: AtomicU64 = AtomicU64::new(0);
    // A fork could leave a lock stuck, while counting each fork twice does no harm.
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn count() {
        FORKS.fetch_add(1, SeqCst);
    }
    #[allow(unsafe_code)]
    // SAFETY: the handler only adds to an atomic, which is sound at any point of a fork.
    let begin = || unsafe { nix::libc::pthread_atfork(Some(count), Some(count), Some(count)) == 0 };
    if !IS_COUNTING.load(SeqCst) {
        IS_COUNTING.store(begin().then_some(true)?, SeqCst);
    }
    Some(FORKS.load(SeqCst))
}

/// A static of which each forked child gets a fresh one.
pub struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

struct Generation<T> {
    origin: Origin,
    value: T,
    child: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&self) -> &T {
        let generation = self.0.get_or_init(|| {
            let (origin, value) = Default::default();
            Box::new(Generation { origin, value, child: Self::new() })
        });
        if generation.origin.is_ancestor() { generation.child.get() } else { &generation.value }
    }

    fn inherited(&self) -> impl Iterator<Item = &T> {
        let generations = std::iter::successors(self.0.get(), |parent| parent.child.0.get());
        generations.filter(|g| g.origin.is_ancestor()).map(|g| &g.value)
    }
}

static DESCRIPTORS: PerProcess<Mutex<Vec<i32>>> = PerProcess::new();

/// The number of an open file that holds locks, for [`close_inherited_files`] to close. It must be
/// dropped before the file is closed, since its number is then reused.
pub(crate) struct Descriptor(i32);

impl Descriptor {
    pub fn of(file: &File) -> Self {
        #[cfg(unix)]
        let number = std::os::fd::AsRawFd::as_raw_fd(file);
        #[cfg(not(unix))]
        let number = -1;
        DESCRIPTORS.get().lock().push(number);
        Self(number)
    }

    /// Frees these bytes of the file, which become zeros. Returns whether the system could.
    pub fn punch_hole(&self, _bytes: &std::ops::Range<u64>) -> bool {
        #[cfg(target_os = "linux")]
        #[allow(unsafe_code)]
        // SAFETY: the call takes only numbers, and changes no memory.
        return unsafe {
            let mode = nix::libc::FALLOC_FL_PUNCH_HOLE | nix::libc::FALLOC_FL_KEEP_SIZE;
            nix::libc::fallocate(self.0, mode, _bytes.start as _, (_bytes.end - _bytes.start) as _)
                == 0
        };
        #[cfg(not(target_os = "linux"))]
        false
    }

    /// Has the system start writing the file's changed pages, so that a later sync finds less to
    /// do. It does not wait for the disk, and leaves any error for that sync to report.
    pub fn start_writeback(&self) {
        #[cfg(target_os = "linux")]
        #[allow(unsafe_code)]
        // SAFETY: the call takes only numbers, and changes no memory and no contents.
        unsafe {
            nix::libc::sync_file_range(self.0, 0, 0, nix::libc::SYNC_FILE_RANGE_WRITE);
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        DESCRIPTORS.get().lock().retain(|&descriptor| descriptor != self.0);
    }
}

/// Lets go of the files of the databases that this process inherited. Call it first thing in a
/// forked child.
///
/// Otherwise a child that outlives a killed parent keeps the parent's files locked.
pub fn close_inherited_files() {
    for mut descriptors in DESCRIPTORS.inherited().filter_map(Mutex::try_lock) {
        for _number in descriptors.drain(..) {
            // Its `File` is leaked, so nothing uses or closes the number again.
            #[cfg(unix)]
            let _ = nix::unistd::close(_number);
        }
    }
}
