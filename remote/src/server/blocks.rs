//! The blocks of shared memory: a batch is gathered into them, and they are lent to its client.

use std::any::Any;
use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use engine::model::ids::random_seed;
use engine::model::loan::with_lender;
use engine::model::{Array, Batch, Field, Result, error};
use memmap2::MmapOptions;
use parking_lot::Mutex;

use crate::block::{BlockId, Mapped};
use crate::protocol::{LentField, extras};
use crate::sheet::Sheet;

/// A smaller array goes through the socket as fast.
const SMALLEST_BYTES: usize = 64 << 10;
/// Each takes a file descriptor.
const MOST_BLOCKS: usize = 256;
/// Then a block is closed. One that was never given back cannot be used again, since its client may
/// still have it.
const LONGEST_IDLE: Duration = Duration::from_secs(15);

type SharedBlock = Mapped<(BlockId, File, Counted)>;

/// What a block counts as, until it is closed.
#[derive(Debug)]
struct Counted {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, SeqCst);
    }
}

pub(super) struct Blocks {
    limit: usize,
    total: Arc<AtomicUsize>,
    /// Oldest first, each with when it came back.
    free: Mutex<Vec<(SharedBlock, Instant)>>,
    lent: Mutex<HashMap<u64, (SharedBlock, Instant)>>,
    /// A client that can open this one can open all.
    probe: Option<(BlockId, File)>,
}

impl Blocks {
    pub fn new(limit: usize) -> Arc<Self> {
        let name = random_seed().ok().filter(|_| limit >= SMALLEST_BYTES);
        let probe = name.and_then(|name| BlockId::create(name, 1).ok());
        let (total, free, lent) = Default::default();
        Arc::new(Self { limit, total, free, lent, probe })
    }

    pub fn probe(&self) -> Option<BlockId> {
        self.probe.as_ref().map(|probe| probe.0)
    }

    pub fn bytes(&self) -> usize {
        self.total.load(SeqCst)
    }

    /// The large arrays that `draw` fills are in blocks from the start, which saves a copy.
    pub fn gather_into<T>(self: &Arc<Self>, draw: impl FnOnce() -> T) -> T {
        let blocks = self.clone();
        with_lender(move |bytes| Some(Box::new(blocks.take(bytes)?)), draw)
    }

    /// Takes the large fields out of `batch`, as far as there are blocks for them.
    pub fn lend(&self, batch: &mut Batch) -> Vec<LentField> {
        let (mut lent, mut names, mut arrays) = (Vec::new(), Vec::new(), Vec::new());
        for (position, (name, mut array)) in batch.drain().enumerate() {
            if let Some(block) = self.block_of(&mut array) {
                let (field, (id, ..)) =
                    (Field::new(name, array.dtype(), &array.shape()[1..]), &block.guard);
                lent.push(LentField { position, field, block: *id });
                self.lent.lock().insert(id.name, (block, Instant::now()));
            } else {
                names.push(name.to_owned());
                arrays.push(array);
            }
        }
        (batch.names, batch.arrays) = (names.into(), arrays);
        lent
    }

    pub fn contents(&self, name: u64) -> Result<Sheet> {
        let lent = self.lent.lock();
        let (block, _) = lent.get(&name).ok_or_else(|| error!(NotFound, "the block is closed"))?;
        Ok(Sheet::of_bytes(extras::BLOCK, block))
    }

    /// Their client is done with them.
    pub fn take_back(&self, names: &[u64]) {
        for name in names {
            let Some((block, _)) = self.lent.lock().remove(name) else { continue };
            self.free.lock().push((block, Instant::now()));
        }
    }

    pub fn close_the_idle(&self) {
        self.free.lock().retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
        self.lent.lock().retain(|_, (_, since)| since.elapsed() < LONGEST_IDLE);
    }

    fn block_of(&self, array: &mut Array) -> Option<SharedBlock> {
        if let Some(loan) = array.take_loan() {
            return (loan as Box<dyn Any>).downcast().ok().map(|block| *block);
        }
        let mut block = self.take(array.as_bytes().len())?;
        block.copy_from_slice(array.as_bytes());
        Some(block)
    }

    fn take(&self, bytes: usize) -> Option<SharedBlock> {
        if !(SMALLEST_BYTES..=self.limit).contains(&bytes) {
            return None;
        }
        let mut free = self.free.lock();
        if let Some(newest) = free.iter().rposition(|(block, _)| block.len() == bytes) {
            return Some(free.remove(newest).0);
        }
        let counted = bytes.max(self.limit / MOST_BLOCKS);
        while counted > self.limit - self.bytes() {
            (!free.is_empty()).then(|| free.remove(0))?;
        }
        self.total.fetch_add(counted, SeqCst);
        let counted = Counted { total: self.total.clone(), bytes: counted };
        drop(free);

        let (id, file) = BlockId::create(random_seed().ok()?, bytes).ok()?;
        // Writing the file instead takes two and a half times as long as gathering into a map.
        #[allow(unsafe_code)]
        // SAFETY: the file is sealed at its size, and clients open it only to read.
        let map = unsafe { MmapOptions::new().populate().map_mut(&file) }.ok()?;
        Some(Mapped { map, guard: (id, file, counted) })
    }
}
