//! Plain rows as they are stored: in *blocks* of about 100 bytes, or of one row, each with a
//! checksum after it. A batch then reads and checks little more than it samples.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::storage::store::BlobKey;

const LARGEST_BLOCK_BYTES: usize = 128;
const CHECKSUM_BYTES: usize = size_of::<u32>();

/// It depends on whose bytes they are, so that those which have taken their place do not pass.
#[inline]
pub(crate) fn checksum(key: BlobKey, number: usize, bytes: &[u8]) -> u32 {
    let seed = key.series.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        ^ key.index.wrapping_mul(0xbf58_476d_1ce4_e5b9)
        ^ (number as u64).wrapping_mul(0x94d0_49bb_1331_11eb);
    xxh3_64_with_seed(bytes, seed) as u32
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    width: usize,
    rows_per_block: usize,
}

impl Blocks {
    pub fn of(width: usize) -> Self {
        Self { width, rows_per_block: (LARGEST_BLOCK_BYTES / width.max(1)).max(1) }
    }

    #[inline]
    fn block_of(self, row: usize) -> usize {
        if self.rows_per_block == 1 {
            row
        } else {
            (row as u32 / self.rows_per_block as u32) as usize
        }
    }

    #[inline]
    fn stride(self) -> usize {
        self.rows_per_block * self.width + CHECKSUM_BYTES
    }

    pub(super) fn encode(self, key: BlobKey, plain: &[u8]) -> Vec<u8> {
        let blocks = plain.chunks(self.stride() - CHECKSUM_BYTES);
        let mut stored = Vec::with_capacity(plain.len() + CHECKSUM_BYTES * blocks.len());
        for (number, block) in blocks.enumerate() {
            stored.extend_from_slice(block);
            stored.extend_from_slice(&checksum(key, number, block).to_le_bytes());
        }
        stored
    }

    /// Takes the checksums out, unchecked.
    pub(super) fn strip(self, stored: &[u8]) -> Vec<u8> {
        let blocks = stored.chunks(self.stride());
        let mut plain =
            Vec::with_capacity(stored.len().saturating_sub(CHECKSUM_BYTES * blocks.len()));
        blocks.for_each(|b| plain.extend_from_slice(&b[..b.len().saturating_sub(CHECKSUM_BYTES)]));
        plain
    }

    /// Where the blocks that have `rows` are, in a chunk of `len` rows.
    #[inline]
    pub fn bytes_of(self, rows: Range<usize>, len: usize) -> Range<usize> {
        let (first, end) = (self.block_of(rows.start), self.block_of(rows.end - 1) + 1);
        first * self.stride()
            ..(end * self.rows_per_block).min(len) * self.width + end * CHECKSUM_BYTES
    }

    /// Passes on each of `rows` from the bytes that [`Self::bytes_of`] gave, with how many came
    /// before it. Returns whether all are sound.
    #[inline]
    pub fn read(
        self,
        (key, rows): (BlobKey, Range<usize>),
        mut stored: &[u8],
        mut visit: impl FnMut(usize, &[u8]),
    ) -> bool {
        let (mut number, mut row) = (self.block_of(rows.start), rows.start);
        while row < rows.end {
            let (block, later) = stored.split_at(stored.len().min(self.stride()));
            let Some((block, stated)) = block.split_last_chunk() else { return false };
            if checksum(key, number, block) != u32::from_le_bytes(*stated) {
                return false;
            }
            let first = number * self.rows_per_block;
            while row < rows.end.min(first + self.rows_per_block) {
                let start = (row - first) * self.width;
                let Some(bytes) = block.get(start..start + self.width) else { return false };
                visit(row - rows.start, bytes);
                row += 1;
            }
            (number, stored) = (number + 1, later);
        }
        true
    }
}
