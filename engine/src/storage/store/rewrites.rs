//! Spots writes that would change nothing.
//!
//! In a transaction larger than its cache, redb writes each page out early, reads it back for its
//! checksum, and writes it again. It also syncs whenever the file grows, so both reach the disk.

use std::collections::BTreeMap;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128;

use crate::model::Result;

/// Smaller pages are few, and are mostly branches, which do change.
const SMALLEST_NOTED_BYTES: usize = 16 << 10;

/// The end and the hash of each large page that the present transaction has written, by its start.
#[derive(Default)]
pub(super) struct Rewrites(BTreeMap<u64, (u64, u128)>);

impl Rewrites {
    /// Calls `write` unless `data` is already at `offset`.
    pub fn write<E>(
        &mut self,
        offset: u64,
        data: &[u8],
        write: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let end = offset + data.len() as u64;
        let page = (data.len() >= SMALLEST_NOTED_BYTES).then(|| (end, xxh3_128(data)));
        if page.is_some() && self.0.get(&offset) == page.as_ref() {
            return Ok(());
        }
        // The header is written when a transaction ends.
        self.forget(offset..if offset == 0 { u64::MAX } else { end });
        write()?;
        self.0.extend(page.map(|page| (offset, page)));
        Ok(())
    }

    /// Forgets the pages that overlap `bytes`.
    pub fn forget(&mut self, bytes: Range<u64>) {
        while let Some((&start, &(end, _))) = self.0.range(..bytes.end).next_back()
            && end > bytes.start
        {
            self.0.remove(&start);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_file_ends_up_the_same_with_fewer_writes() {
        const UNIT: usize = SMALLEST_NOTED_BYTES / 2;
        let mut random = rand::rngs::StdRng::seed_from_u64(0);
        let (mut rewrites, mut skipped) = (Rewrites::default(), 0);
        let (mut file, mut plain) = (vec![0u8; 8 * UNIT], vec![0u8; 8 * UNIT]);
        for _ in 0..3000 {
            let start = random.random_range(0..5) * UNIT;
            let data = vec![random.random_range(1..3); random.random_range(1..4) * UNIT];
            let (place, mut is_written) = (start..start + data.len(), false);
            let fails = random.random_bool(0.1);
            let _ = rewrites.write(start as u64, &data, || {
                is_written = true;
                file[place.clone()].fill(if fails { 9 } else { data[0] });
                if fails { Err(()) } else { Ok(()) }
            });
            plain[place].fill(if fails && is_written { 9 } else { data[0] });
            skipped += usize::from(!is_written);
            assert!(file == plain);
        }
        assert!(skipped > 30, "{skipped}");
    }
}
