//! The memory of dropped batches, kept for a sampler's next.
//!
//! An allocator gives large blocks back to the system, and the page faults of a new one cost ten
//! times as much as filling it.

use parking_lot::Mutex;

use super::array::Elements;

/// Smaller blocks come from the allocator as fast.
pub(super) const SMALLEST_RECYCLED_BYTES: usize = 8 << 10;
const MAX_BYTES: usize = 128 << 20;

/// Nothing waits for its lock, which in a forked child may never be free.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Recycler(Mutex<Blocks>);

#[derive(Debug, Default)]
struct Blocks {
    /// Oldest first.
    kept: Vec<Elements>,
    limit: usize,
}

impl Blocks {
    fn trim(&mut self) {
        while self.kept.iter().map(|block| block.bytes().len()).sum::<usize>() > self.limit {
            self.kept.remove(0);
        }
    }
}

impl Recycler {
    /// Keeps no more than one batch of this size.
    pub fn limit_to(&self, batch_bytes: usize) {
        if let Some(mut blocks) = self.0.try_lock() {
            blocks.limit = batch_bytes.min(MAX_BYTES);
            blocks.trim();
        }
    }

    pub(super) fn take(&self, element_bytes: usize, bytes: usize) -> Option<Elements> {
        let kept = &mut self.0.try_lock()?.kept;
        let fits = |b: &Elements| (b.element_bytes(), b.bytes().len()) == (element_bytes, bytes);
        let newest = kept.iter().rposition(fits)?;
        Some(kept.remove(newest))
    }

    pub(super) fn keep(&self, block: Elements) {
        if let Some(mut blocks) = self.0.try_lock() {
            blocks.kept.push(block);
            blocks.trim();
        }
    }
}
