//! A blob: bytes that never change, under a key, with a header that describes and checks them.

use std::borrow::Cow;
use std::fmt::{self, Display};

use bytemuck::{Pod, Zeroable, bytes_of};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::model::{Result, bail, error};

pub(super) const HEADER_BYTES: usize = size_of::<Header>();
/// Blobs start at multiples of this, so that a search need not try every byte.
pub(super) const ALIGNMENT: usize = 8;
const MARKER: [u8; 3] = *b"\xb1ob";

/// A series is written by one column between two loads, and its number is never used again, so a
/// key always means the same rows.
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
    pub fn has_spare(self) -> bool {
        self.series % 2 == 1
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
    /// The length of what the content stands for.
    pub decoded_len: u32,
    pub content: Cow<'a, [u8]>,
    checksum: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    marker: [u8; 3],
    pub encoding: u8,
    /// Of the header and its offset, so that a database among a table's values is not taken for
    /// part of the file.
    own_checksum: u32,
    series: u64,
    index: u64,
    pub len: u32,
    decoded_len: u32,
    checksum: u64,
}

impl Header {
    /// The header that `bytes` start with, if it is sound and belongs at `offset`.
    #[inline]
    pub fn read(bytes: &[u8], offset: u64) -> Option<Self> {
        let bytes = bytes.first_chunk::<HEADER_BYTES>().filter(|b| b.starts_with(&MARKER))?;
        let header: Self = bytemuck::pod_read_unaligned(bytes);
        (header.own_checksum == header.checksum_at(offset)).then_some(header)
    }

    fn checksum_at(self, offset: u64) -> u32 {
        xxh3_64_with_seed(bytes_of(&Self { own_checksum: 0, ..self }), offset) as u32
    }

    pub fn key(&self) -> BlobKey {
        BlobKey { series: self.series, index: self.index }
    }
}

impl<'a> Blob<'a> {
    pub fn new(key: BlobKey, encoding: u8, decoded: usize, content: Cow<'a, [u8]>) -> Result<Self> {
        let decoded_len = u32::try_from(content.len())
            .and(u32::try_from(decoded))
            .map_err(|_| error!(InvalidInput, "a record of {decoded} bytes is over 4 GiB"))?;
        let tags = u64::from(encoding) << 32 | u64::from(decoded_len);
        let checksum =
            xxh3_64_with_seed(&content, xxh3_64(bytes_of(&[key.series, key.index, tags])));
        Ok(Self { key, encoding, decoded_len, content, checksum })
    }

    pub fn key(&self) -> BlobKey {
        self.key
    }

    pub fn into_owned(self) -> Blob<'static> {
        Blob { content: self.content.into_owned().into(), ..self }
    }

    /// What it takes in a segment.
    pub(super) fn stored_len(&self) -> u64 {
        (HEADER_BYTES + self.content.len()).next_multiple_of(ALIGNMENT) as u64
    }

    pub(super) fn header(&self, offset: u64) -> [u8; HEADER_BYTES] {
        let Self { key: BlobKey { series, index }, encoding, decoded_len, checksum, .. } = *self;
        let (marker, len) = (MARKER, self.content.len() as u32);
        let header =
            Header { marker, encoding, own_checksum: 0, series, index, len, decoded_len, checksum };
        bytemuck::cast(Header { own_checksum: header.checksum_at(offset), ..header })
    }

    /// The blob of `key`, from bytes that were at `offset` and start with its header.
    pub(super) fn parse(key: BlobKey, offset: u64, mut bytes: Vec<u8>) -> Result<Blob<'static>> {
        let Some(header) = Header::read(&bytes, offset).filter(|header| header.key() == key) else {
            bail!(Corrupt, "the checksum of its header does not match, so the file is damaged");
        };
        bytes.truncate(HEADER_BYTES + header.len as usize);
        bytes.drain(..HEADER_BYTES);
        Blob::new(key, header.encoding, header.decoded_len as usize, bytes.into())?
            .matching(header.checksum)
    }

    pub(super) fn matching(self, checksum: u64) -> Result<Self> {
        if self.checksum != checksum {
            bail!(Corrupt, "its checksum does not match, so the file is damaged");
        }
        Ok(self)
    }
}
