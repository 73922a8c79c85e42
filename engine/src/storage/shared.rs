//! What every column of one database shares.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::cache::Cache;
use super::spills::Spills;
use super::store::records::FIRST_DATA_SERIES;
use super::store::{Pin, Snapshot, Store, spared};
use crate::model::ids::random_seed;
use crate::model::{ErrorKind, Result, error};

/// Half of what a key has room for.
const MAX_SERIES: u64 = 1 << 61;
/// Readers are often many, and share the page cache. So each copies only very small columns.
const READERS_BUDGET_PER_COPY: usize = 32;

pub(crate) struct Storage {
    pub(super) store: Store,
    pub cache: Arc<Cache>,
    pub workers: Workers,
    pub spills: Spills,
    /// Random, and different for each open.
    pub nonce: u64,
    next_series: AtomicU64,
    /// For a reader, a commit whose live steps include all that its tables have.
    vouched: AtomicU64,
    /// For a reader that stays at a checkpoint, its id and its name.
    pub(super) checkpoint: OnceLock<(u64, String)>,
}

impl Storage {
    pub fn open(
        path: &Path,
        read_only: bool,
        cache_bytes: usize,
        workers: Workers,
    ) -> Result<Arc<Self>> {
        let store = if read_only { Store::open_reader(path) } else { Store::open_writer(path) }?;
        let next_series = store.snapshot()?.next_series()?;
        let for_copies = cache_bytes / if read_only { READERS_BUDGET_PER_COPY } else { 1 };
        Self::new(store, Cache::new(cache_bytes, for_copies), workers, next_series)
    }

    pub(super) fn new(
        store: Store,
        cache: Arc<Cache>,
        workers: Workers,
        next_series: u64,
    ) -> Result<Arc<Self>> {
        let nonce = random_seed()?;
        // A crash leaves blobs in free space, where `salvage` looks, and a backup may have those of a
        // history that the file has been put back from. Neither must share a key with a new one.
        let skipped = 2 * (nonce % (1 << 32));
        if next_series > MAX_SERIES {
            return Err(error!(Corrupt, "its keys are used up"));
        }
        let next_series = (next_series.max(FIRST_DATA_SERIES).next_multiple_of(2) + skipped).into();
        let (spills, vouched, checkpoint) = Default::default();
        Ok(Arc::new(Self {
            store,
            cache,
            workers,
            spills,
            nonce,
            next_series,
            vouched,
            checkpoint,
        }))
    }

    /// For reading another file with the same cache and threads.
    pub fn open_other(&self, path: &Path) -> Result<Arc<Self>> {
        Ok(self.with_store(Store::open_reader(path)?))
    }

    /// For reading rows as one commit has them, for as long as `snapshot` is kept.
    pub fn frozen_at(&self, snapshot: &Snapshot<'_>) -> Arc<Self> {
        self.with_store(snapshot.freeze())
    }

    fn with_store(&self, store: Store) -> Arc<Self> {
        let (cache, workers) = (self.cache.clone(), self.workers.clone());
        let (nonce, (spills, next_series, vouched, checkpoint)) = (self.nonce, Default::default());
        Arc::new(Self { store, cache, workers, spills, nonce, next_series, vouched, checkpoint })
    }

    pub fn pinned<'a>(&'a self, pin: &Pin) -> Snapshot<'a> {
        pin.within(&self.store)
    }

    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        self.store.snapshot()
    }

    /// Says that the tables which read through this are up to date with `snapshot`.
    pub fn vouch_for(&self, snapshot: &Snapshot<'_>) {
        self.vouched.store(snapshot.commit_number(), Ordering::SeqCst);
    }

    pub(super) fn vouched(&self) -> u64 {
        self.vouched.load(Ordering::SeqCst)
    }

    /// Comes after a reader has read rows that were live at `commit`. If a compaction has blanked
    /// them since, they have passed their checks all the same.
    pub(super) fn check_not_blanked_since(&self, commit: u64) -> Result<()> {
        if self.store.is_reader() && self.snapshot()?.last_scrub() > commit {
            return Err(error!(Locked, "a compaction has overtaken this read; try again"));
        }
        Ok(())
    }

    pub fn close(&self) {
        self.store.close();
    }

    /// A number that this file has never given out.
    pub fn new_series(&self) -> u64 {
        self.next_series.fetch_add(2, Ordering::Relaxed)
    }

    /// A series whose blobs are stored twice.
    pub(super) fn new_spared_series(&self) -> u64 {
        spared(self.new_series(), true)
    }

    pub(super) fn next_series(&self) -> u64 {
        self.next_series.load(Ordering::Relaxed)
    }
}

#[derive(Clone)]
pub struct Workers(Arc<ThreadPool>);

impl Workers {
    /// One for each core unless `threads` says otherwise.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        if let Some(threads @ (0 | 1025..)) = threads {
            return Err(error!(InvalidInput, "threads must be from 1 to 1024, not {threads}"));
        }
        let builder = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0));
        let pool = builder.thread_name(|_| "replaydb-worker".into()).build();
        pool.map(|pool| Self(pool.into()))
            .map_err(|cause| error!(Io, "cannot start threads: {cause}"))
    }

    pub fn count(&self) -> usize {
        self.0.current_num_threads()
    }

    /// Runs `work` where rayon's parallel iterators use these threads.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        if rayon::current_thread_index().is_none() {
            return self.0.install(work);
        }
        // A thread of the caller's own pool would take up other jobs while it waits, and one of
        // them could ask for a lock that it holds. Joining a plain thread only blocks.
        std::thread::scope(|scope| scope.spawn(|| self.0.install(work)).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Also one that is damaged or too new, which fails to open in other ways than a foreign file.
pub fn is_database(file: &Path) -> bool {
    !Store::open_reader(file).is_err_and(|error| error.kind() == ErrorKind::InvalidInput)
}
