//! What every column of one database shares.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::cache::Cache;
use super::store::records::{FIRST_DATA_SERIES, ROOT, RootRecord};
use super::store::{Snapshot, Store, spared};
use crate::model::ids::random_seed;
use crate::model::{ErrorKind, Result, error};

/// Half of what a key has room for.
const MAX_SERIES: u64 = 1 << 47;

pub(crate) struct Storage {
    pub(super) store: Store,
    pub cache: Arc<Cache>,
    pub workers: Workers,
    /// Random, and different for each open.
    pub nonce: u64,
    next_series: AtomicU64,
}

impl Storage {
    pub fn open(
        path: &Path,
        read_only: bool,
        cache_bytes: usize,
        workers: Workers,
    ) -> Result<Arc<Self>> {
        let store = if read_only { Store::open_reader(path) } else { Store::open_writer(path) }?;
        let next_series = store.snapshot()?.record::<RootRecord>(ROOT)?.next_series;
        Self::new(store, cache_bytes, workers, next_series)
    }

    pub(super) fn new(
        store: Store,
        cache_bytes: usize,
        workers: Workers,
        next_series: u64,
    ) -> Result<Arc<Self>> {
        let (cache, nonce) = (Cache::new(cache_bytes), random_seed()?);
        // A transaction that a crash cut short has left blobs in free pages, where `salvage` looks.
        let skipped = 2 * (nonce % (1 << 20));
        if next_series > MAX_SERIES {
            return Err(error!(Corrupt, "its keys are used up"));
        }
        let next_series = (next_series.max(FIRST_DATA_SERIES).next_multiple_of(2) + skipped).into();
        Ok(Arc::new(Self { store, cache, workers, nonce, next_series }))
    }

    /// For reading another file with the same cache and threads.
    pub fn open_other(&self, path: &Path) -> Result<Arc<Self>> {
        let (store, cache, workers) =
            (Store::open_reader(path)?, self.cache.clone(), self.workers.clone());
        Ok(Arc::new(Self { store, cache, workers, nonce: self.nonce, next_series: 0.into() }))
    }

    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        self.store.snapshot()
    }

    pub fn compact(&self, report: impl FnMut(f64) -> Result<()>) -> Result<()> {
        self.store.compact(report)
    }

    pub fn close(&self) -> Result<()> {
        self.store.close()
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
