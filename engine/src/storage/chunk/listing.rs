//! Frames and items as they are stored: after a *listing*, which has the place and the checksum of
//! each row. A frame's entry has those of its key frame too.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::blocks::checksum;
use super::{Chunk, frames};
use crate::storage::store::BlobKey;

/// One row's bytes, as a chunk in memory has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Part {
    /// Within the blob's content.
    start: u32,
    len: u32,
    checksum: u32,
}

impl Part {
    pub fn bytes(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }

    /// Whether `bytes` are those of this row. An entry is checked by nothing else.
    #[inline]
    pub fn is(self, (key, row): (BlobKey, usize), bytes: &[u8]) -> bool {
        bytes.len() >= size_of::<u32>() && checksum(key, row, bytes) == self.checksum
    }

    /// The same for a key frame, which names its own row.
    pub fn is_key_frame(self, key: BlobKey, bytes: &[u8]) -> bool {
        frames::key_row(bytes).is_some_and(|row| self.is((key, row), bytes))
    }
}

/// Where a row's entry is. Rows that have a `width` are frames.
pub(crate) fn entry_of(row: usize, width: Option<usize>) -> Range<usize> {
    let len = size_of::<Part>() * (1 + usize::from(width.is_some()));
    row * len..(row + 1) * len
}

/// An entry's row, and its key frame. Those are the same for an item.
pub(crate) fn parts_in(entry: &[u8]) -> Option<[Part; 2]> {
    let (own, key_frame) = (entry.first_chunk::<12>()?, entry.last_chunk::<12>()?);
    Some([own, key_frame].map(|part| bytemuck::pod_read_unaligned(part)))
}

impl Chunk {
    pub(super) fn with_listing(&self, key: BlobKey) -> Vec<u8> {
        let width = self.width();
        let listing_len = entry_of(self.rows(), width).start;
        let part = |row: usize| {
            let (start, bytes) = (listing_len as u32 + self.offsets[row], self.stored_row(row));
            Part { start, len: bytes.len() as u32, checksum: checksum(key, row, bytes) }
        };
        let parts: Vec<Part> = (0..self.rows()).map(part).collect();
        let mut stored = Vec::with_capacity(listing_len + self.bytes.len());
        for (row, own) in parts.iter().enumerate() {
            let key_row = width.and_then(|_| frames::key_row(self.stored_row(row)));
            for part in [own].into_iter().chain(key_row.map(|row| &parts[row])) {
                stored.extend_from_slice(bytemuck::bytes_of(part));
            }
        }
        stored.extend_from_slice(&self.bytes);
        stored
    }
}
