//! Frames and items as they are stored: after a *listing*, which has the place and the checksum of
//! each row. A frame's entry has those of its key frame too, and where any item leans on another,
//! each entry has those of a base.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::blocks::checksum;
use super::{Chunk, frames};
use crate::storage::store::BlobKey;

/// What seeds the checksum in another row's entry.
const ROW_OF_A_BASE: usize = u32::MAX as usize;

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

    /// The same for a base, which does not.
    pub fn is_base(self, key: BlobKey, bytes: &[u8]) -> bool {
        self.is((key, ROW_OF_A_BASE), bytes)
    }
}

/// Where a row's entry is.
pub(crate) fn entry_of(row: usize, has_pairs: bool) -> Range<usize> {
    let len = size_of::<Part>() * (1 + usize::from(has_pairs));
    row * len..(row + 1) * len
}

/// An entry's row, and its key frame or base. An item that has none is its own.
pub(crate) fn parts_in(entry: &[u8]) -> Option<[Part; 2]> {
    let (own, key_frame) = (entry.first_chunk::<12>()?, entry.last_chunk::<12>()?);
    Some([own, key_frame].map(|part| bytemuck::pod_read_unaligned(part)))
}

impl Chunk {
    /// Whether its listing has two parts for each row.
    pub(super) fn has_pairs(&self) -> bool {
        self.width().is_some() || (0..self.rows()).any(|row| self.base_of(row).is_some())
    }

    pub(super) fn with_listing(&self, key: BlobKey) -> Vec<u8> {
        let has_pairs = self.has_pairs();
        let listing_len = entry_of(self.rows(), has_pairs).start;
        let part = |row: usize| {
            let (start, bytes) = (listing_len as u32 + self.offsets[row], self.stored_row(row));
            Part { start, len: bytes.len() as u32, checksum: checksum(key, row, bytes) }
        };
        let parts: Vec<Part> = (0..self.rows()).map(part).collect();
        let mut stored = Vec::with_capacity(listing_len + self.bytes.len());
        let mut last_base = None;
        for (row, &own) in parts.iter().enumerate() {
            let second = match (self.width(), self.base_of(row)) {
                (Some(_), _) => frames::key_row(self.stored_row(row)).map_or(own, |row| parts[row]),
                (None, None) => own,
                (None, Some(base)) => {
                    last_base.take_if(|last: &mut (usize, Part)| last.0 != base);
                    let checksum = || checksum(key, ROW_OF_A_BASE, self.stored_row(base));
                    last_base
                        .get_or_insert_with(|| (base, Part { checksum: checksum(), ..parts[base] }))
                        .1
                }
            };
            stored.extend_from_slice(bytemuck::cast_slice(
                &[own, second][..1 + usize::from(has_pairs)],
            ));
        }
        stored.extend_from_slice(&self.bytes);
        stored
    }
}
