//! The memory of dropped batches, kept for a sampler's next.
//!
//! An allocator gives large blocks back to the system, and the page faults of a new one cost ten
//! times as much as filling it.

use parking_lot::Mutex;

use super::array::Elements;

/// Smaller blocks come from the allocator as fast.
pub(super) const SMALLEST_SPARE_BYTES: usize = 8 << 10;
const MAX_BYTES: usize = 128 << 20;

/// Nothing waits for its lock, which in a forked child may never be free.
#[derive(Debug)]
pub(crate) struct Spares {
    /// Oldest first.
    blocks: Mutex<Vec<Elements>>,
    most: usize,
}

impl Spares {
    pub fn for_arrays(most: usize) -> Self {
        Self { blocks: Mutex::default(), most }
    }

    pub(super) fn take(&self, element_bytes: usize, bytes: usize) -> Option<Elements> {
        let mut blocks = self.blocks.try_lock()?;
        let fits = |b: &Elements| (b.element_bytes(), b.bytes().len()) == (element_bytes, bytes);
        let newest = blocks.iter().rposition(fits)?;
        Some(blocks.remove(newest))
    }

    pub(super) fn keep(&self, block: Elements) {
        let Some(mut blocks) = self.blocks.try_lock() else { return };
        blocks.push(block);
        let bytes = |blocks: &[Elements]| blocks.iter().map(|b| b.bytes().len()).sum::<usize>();
        while blocks.len() > self.most || bytes(&blocks) > MAX_BYTES {
            blocks.remove(0);
        }
    }
}
