//! Which episodes have had steps removed, in few enough bytes for a table's record.
//!
//! The episode log says so too, but its end can be lost. `salvage` would then bring those steps
//! back, with the blanks that a compaction has put in their place.

use crate::index::Episodes;
use crate::storage::store::records::BrokenRecord;

/// This bounds what a commit spends here. Beyond it, neighbours share a bit.
const MOST_BITS: u64 = 8192;

impl BrokenRecord {
    /// For a table of which nothing is known.
    pub fn covering_all() -> Self {
        Self { first: 0, per_bit: u64::MAX, bits: vec![1] }
    }

    pub fn of(all: &Episodes) -> Self {
        let (Some(first), Some(last)) = (all.broken_from(0).next(), all.broken_from(0).next_back())
        else {
            return Self::default();
        };
        let per_bit = (last - first) / MOST_BITS + 1;
        let (mut bits, mut bit) = (vec![0; ((last - first) / per_bit / 8 + 1) as usize], 0);
        while let Some(id) = all.broken_from(first + bit * per_bit).next() {
            bit = (id - first) / per_bit;
            bits[bit as usize / 8] |= 1 << (bit % 8);
            bit += 1;
        }
        Self { first, per_bit, bits }
    }

    pub fn covers(&self, id: u64) -> bool {
        let bit = id.checked_sub(self.first).and_then(|after| after.checked_div(self.per_bit));
        let is_set = |bit: u64| Some(self.bits.get(bit as usize / 8)? >> (bit % 8) & 1 == 1);
        bit.and_then(is_set) == Some(true)
    }
}
