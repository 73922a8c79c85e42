//! A blob's checksummed header, and its division into redb values.

use std::borrow::Cow;
use std::fmt::{self, Display};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::records::ROOT;
use crate::model::{Result, bail, error};

pub(super) const HEADER_BYTES: usize = 16;
const BLOB_VERSION: u8 = 1;
const PAGE_BYTES: usize = 4096;
/// Room for redb's leaf header and our key.
const LEAF_OVERHEAD: usize = 64;
/// The largest value that shares a page with others.
pub(super) const SMALL_PIECE_BYTES: usize = PAGE_BYTES - LEAF_OVERHEAD;
pub(super) const LARGEST_LEAF: usize = 1 << 20;
/// The most content that one 64 KiB leaf holds: large enough to write fast, small enough to fetch
/// for a single row.
pub(crate) const ONE_PIECE_BYTES: usize = (64 << 10) - LEAF_OVERHEAD - HEADER_BYTES;

/// A series is written by one column between two loads, and its number is never used again, so a
/// key always means the same bytes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct BlobKey {
    pub series: u64,
    pub index: u64,
}

/// Series are given out in pairs, and the file holds the blobs of the odd one twice. That is for
/// the few bytes whose loss would cost many more.
pub(crate) fn spared(series: u64, is_spared: bool) -> u64 {
    series & !1 | u64::from(is_spared)
}

impl BlobKey {
    pub(super) fn has_spare(self) -> bool {
        self.series % 2 == 1
    }

    #[cfg(feature = "testing")]
    pub(super) fn of_stored(key: u128) -> Self {
        Self { series: (key >> 80) as u64, index: (key >> 16) as u64 }
    }

    pub(super) fn of_piece(self, piece: u16) -> u128 {
        u128::from(self.series) << 80 | u128::from(self.index) << 16 | u128::from(piece)
    }
}

impl Display for BlobKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "blob {}/{}", self.series, self.index)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Blob<'a> {
    key: BlobKey,
    /// Chosen and understood by whoever wrote the content.
    pub encoding: u8,
    /// The content's length once it is decompressed.
    pub decoded_len: u32,
    pub content: Cow<'a, [u8]>,
    checksum: u64,
}

impl<'a> Blob<'a> {
    pub fn new(key: BlobKey, encoding: u8, decoded: usize, content: Cow<'a, [u8]>) -> Result<Self> {
        let decoded_len = u32::try_from(decoded)
            .map_err(|_| error!(InvalidInput, "a record of {decoded} bytes is over 4 GiB"))?;
        let mut blob = Self { key, encoding, decoded_len, content, checksum: 0 };
        blob.checksum = blob.compute_checksum();
        Ok(blob)
    }

    pub fn key(&self) -> BlobKey {
        self.key
    }

    pub(super) fn into_owned(self) -> Blob<'static> {
        Blob { content: self.content.into_owned().into(), ..self }
    }

    fn compute_checksum(&self) -> u64 {
        let tags = u64::from(self.encoding) << 32 | u64::from(self.decoded_len);
        let seed = xxh3_64(bytemuck::bytes_of(&[self.key.series, self.key.index, tags]));
        xxh3_64_with_seed(&self.content, seed)
    }

    /// The header, and the content cut so that each piece nearly fills a redb leaf. The first
    /// piece leaves room for the header.
    pub(super) fn split(&self) -> ([u8; HEADER_BYTES], Vec<&[u8]>) {
        let total = HEADER_BYTES + self.content.len();
        // Free pages hold many versions of the root, and `salvage` could not pair their pieces.
        let tolerated_waste = if self.key == ROOT { LARGEST_LEAF } else { total / 16 };
        let (mut rest, mut header_room) = (&*self.content, HEADER_BYTES);
        let mut pieces = Vec::new();
        while header_room + rest.len() > 0 {
            let size = piece_size(header_room + rest.len(), tolerated_waste) - header_room;
            let (piece, after) = rest.split_at(size);
            pieces.push(piece);
            (rest, header_room) = (after, 0);
        }
        let mut header = [0; HEADER_BYTES];
        header[0] = BLOB_VERSION;
        header[1] = self.encoding;
        header[2..4].copy_from_slice(&(pieces.len() as u16).to_le_bytes());
        header[4..8].copy_from_slice(&self.decoded_len.to_le_bytes());
        header[8..].copy_from_slice(&self.checksum.to_le_bytes());
        (header, pieces)
    }

    /// How many pieces the blob that starts with `first` has.
    pub(super) fn piece_count(first: &[u8]) -> Result<u16> {
        match first.first_chunk::<HEADER_BYTES>() {
            Some([BLOB_VERSION, _, low, high, ..]) => Ok(u16::from_le_bytes([*low, *high])),
            _ => bail!(Corrupt, "its header is damaged"),
        }
    }

    /// Joins the pieces and verifies them. `first` has passed [`Self::piece_count`].
    pub(super) fn join(key: BlobKey, first: &[u8], rest: &[&[u8]]) -> Result<Blob<'static>> {
        let (header, start) = first.split_at(HEADER_BYTES);
        let len = start.len() + rest.iter().map(|piece| piece.len()).sum::<usize>();
        let mut content = Vec::with_capacity(len);
        content.extend_from_slice(start);
        rest.iter().for_each(|piece| content.extend_from_slice(piece));
        let blob = Blob {
            key,
            encoding: header[1],
            decoded_len: bytemuck::pod_read_unaligned(&header[4..8]),
            content: Cow::Owned(content),
            checksum: bytemuck::pod_read_unaligned(&header[8..]),
        };
        if blob.checksum != blob.compute_checksum() {
            bail!(Corrupt, "its checksum does not match, so the file is damaged");
        }
        Ok(blob)
    }
}

/// redb rounds a leaf up to a power of two, so take all that is left only if little is wasted.
fn piece_size(left: usize, tolerated_waste: usize) -> usize {
    let leaf = (left + LEAF_OVERHEAD).next_power_of_two();
    if leaf > LARGEST_LEAF {
        LARGEST_LEAF - LEAF_OVERHEAD
    } else if leaf - left <= tolerated_waste.max(PAGE_BYTES) {
        left
    } else {
        leaf / 2 - LEAF_OVERHEAD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: BlobKey = BlobKey { series: 7, index: 3 };

    fn stored_pieces(content: &[u8]) -> Vec<Vec<u8>> {
        let blob = Blob::new(KEY, 2, content.len(), content.into()).unwrap();
        let (header, pieces) = blob.split();
        let mut pieces: Vec<Vec<u8>> = pieces.into_iter().map(Vec::from).collect();
        pieces[0].splice(0..0, header);
        pieces
    }

    fn join(key: BlobKey, pieces: &[Vec<u8>]) -> Result<Blob<'static>> {
        let count = usize::from(Blob::piece_count(&pieces[0])?);
        let rest = pieces.get(1..count).ok_or_else(|| error!(Corrupt, "missing piece"))?;
        Blob::join(key, &pieces[0], &rest.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    #[test]
    fn pieces_rejoin_and_waste_little() {
        for len in [0, 1, 4016, 4017, 24_000, ONE_PIECE_BYTES, 65_536, 700_001, 3_000_000] {
            let content: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
            let pieces = stored_pieces(&content);
            assert_eq!(join(KEY, &pieces).unwrap().content, content);
            let leaf = |p: &Vec<u8>| (p.len() + LEAF_OVERHEAD).next_power_of_two().max(PAGE_BYTES);
            let disk: usize = pieces.iter().map(leaf).sum();
            assert!(disk <= len + len / 15 + 2 * PAGE_BYTES, "{len} bytes take {disk}");
        }
        assert_eq!(stored_pieces(&[0; ONE_PIECE_BYTES]).len(), 1);
    }

    #[test]
    fn any_flipped_bit_or_another_key_is_noticed() {
        let pieces = stored_pieces(b"twenty bytes of data");
        assert!(join(BlobKey { index: 4, ..KEY }, &pieces).is_err());
        for bit in 0..pieces[0].len() * 8 {
            let mut damaged = pieces.clone();
            damaged[0][bit / 8] ^= 1 << (bit % 8);
            assert!(join(KEY, &damaged).is_err(), "bit {bit}");
        }
    }
}
