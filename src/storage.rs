//! What every column of one database shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rand::TryRng;
use rand::rngs::SysRng;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::cache::Cache;
use crate::error::{Result, error};
use crate::store::records::FIRST_DATA_SERIES;
use crate::store::{Store, spared};

/// Half of what a key has room for.
const MAX_SERIES: u64 = 1 << 47;

pub(crate) struct Storage {
    pub store: Store,
    pub cache: Arc<Cache>,
    pub workers: Workers,
    /// Random, and different for each open.
    pub nonce: u64,
    next_series: AtomicU64,
}

/// From the system, because forked children would share a generator's state.
pub(crate) fn random_seed() -> Result<u64> {
    SysRng.try_next_u64().map_err(|cause| error!(Io, "cannot get a random seed: {cause}"))
}

impl Storage {
    pub fn new(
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
    pub fn for_other_file(&self, store: Store) -> Arc<Self> {
        let (cache, workers) = (self.cache.clone(), self.workers.clone());
        Arc::new(Self { store, cache, workers, nonce: self.nonce, next_series: 0.into() })
    }

    pub fn new_series(&self) -> u64 {
        self.next_series.fetch_add(2, Ordering::Relaxed)
    }

    /// A series whose blobs are stored twice.
    pub fn new_spared_series(&self) -> u64 {
        spared(self.new_series(), true)
    }

    pub fn next_series(&self) -> u64 {
        self.next_series.load(Ordering::Relaxed)
    }
}

#[derive(Clone)]
pub(crate) struct Workers(Arc<ThreadPool>);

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
