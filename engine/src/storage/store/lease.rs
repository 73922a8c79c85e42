//! How a long read in another process keeps the writer from reusing the space of its commit.
//!
//! The reader locks a byte, far beyond the file's end, that stands for its commit and the present
//! time. The writer never takes those locks, and only asks about the last two seconds. So a reader
//! that is suspended stops nothing, and soon holds nothing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use redb::StorageBackend;
use redb::backends::FileBackend;

use super::disk::{Disk, bounds};

const LOCKED_BYTES: Range<u64> = 1 << 61..1 << 62;
const COMMIT_BITS: u32 = 37;
const TICK: Duration = Duration::from_millis(500);
const TICKS_HELD: u64 = 3;

fn now() -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() / TICK.as_millis()) as u64
}

fn byte(tick: u64, commit: u64) -> u64 {
    LOCKED_BYTES.start
        + ((tick << COMMIT_BITS) | (commit % (1 << COMMIT_BITS))) % LOCKED_BYTES.start
}

/// Whether another process is reading a commit before this one.
pub(super) fn is_leased_before(disk: &Disk, commit: u64) -> bool {
    let is_locked = |bytes: Range<u64>| !bytes.is_empty() && disk.is_locked(bytes).unwrap_or(false);
    let mut ticks = now().saturating_sub(TICKS_HELD)..=now() + 1;
    is_locked(LOCKED_BYTES) && ticks.any(|tick| is_locked(byte(tick, 0)..byte(tick, commit)))
}

struct Holder {
    file: FileBackend,
    commit: AtomicU64,
    /// The tick of the last renewal, and the byte that it locked.
    held: Mutex<Option<(u64, u64)>>,
    has_lapsed: AtomicBool,
}

impl Holder {
    fn renew(&self) {
        let (mut held, tick) = (self.held.lock(), now());
        let new = byte(tick, self.commit.load(SeqCst));
        let (start, end) = bounds(new..new + 1);
        let is_locked = self.file.try_lock_shared_range(start, end).unwrap_or(false);
        let (then, old) = held.replace((tick, new)).unwrap_or((tick, new));
        if old != new {
            let (start, end) = bounds(old..old + 1);
            let _ = self.file.unlock_range(start, end);
        }
        self.has_lapsed.fetch_or(!is_locked || tick.abs_diff(then) > TICKS_HELD, SeqCst);
    }
}

pub(super) struct Lease {
    holder: Arc<Holder>,
    /// Dropping it ends the thread that renews.
    _stop: Sender<()>,
}

impl Lease {
    /// Holds every commit, until [`Self::narrow_to`] says which is needed.
    pub fn take(disk: &Disk) -> Option<Self> {
        let (commit, held, has_lapsed) = Default::default();
        let holder = Arc::new(Holder { file: disk.reopen()?, commit, held, has_lapsed });
        holder.renew();
        let ((_stop, stopped), shared) = (mpsc::channel(), Arc::downgrade(&holder));
        let renew = move || {
            while stopped.recv_timeout(TICK / 2) == Err(RecvTimeoutError::Timeout) {
                shared.upgrade().inspect(|holder| holder.renew());
            }
        };
        std::thread::Builder::new().name("replaydb-lease".into()).spawn(renew).ok()?;
        Some(Self { holder, _stop })
    }

    pub fn narrow_to(&self, commit: u64) {
        self.holder.commit.store(commit, SeqCst);
        self.holder.renew();
    }

    /// Whether there has been a time when it held nothing.
    pub fn has_lapsed(&self) -> bool {
        self.holder.renew();
        self.holder.has_lapsed.load(SeqCst)
    }
}
