//! Chunks as blobs. The encoding is chosen by measuring each chunk, and recorded with it.

use std::borrow::Cow;
use std::cell::RefCell;

use zstd::bulk::{Compressor, Decompressor};

use super::{Chunk, Form};
use crate::model::{Context, Result, bail, error};
use crate::storage::store::{Blob, BlobKey};

/// The bits of a blob's encoding. With neither set, the content is the chunk's plain bytes.
const ZSTD: u8 = 1;
const FRAMES: u8 = 2;

const ZSTD_LEVEL: i32 = 3;
const PROBE_BYTES: usize = 4096;

thread_local! {
    // A context costs more to make than a small chunk costs to compress.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Compresses if that saves a quarter. Less, as with most floats, is not worth decoding.
fn compress(bytes: &[u8]) -> Result<Option<Vec<u8>>> {
    let worthwhile = |bytes: &[u8]| -> Result<Option<Vec<u8>>> {
        let compressed = COMPRESSOR.with_borrow_mut(|compressor| {
            compressor.set_compression_level(ZSTD_LEVEL)?;
            compressor.compress(bytes)
        });
        let compressed = compressed.map_err(|cause| error!(OutOfMemory, "zstd failed: {cause}"))?;
        Ok((compressed.len() < bytes.len() / 4 * 3).then_some(compressed))
    };
    // The probe grows with the content, since repeats in wide rows lie far apart.
    let probe_len = PROBE_BYTES.max(bytes.len() / 16);
    if bytes.len() >= 4 * probe_len && worthwhile(&bytes[bytes.len() / 2..][..probe_len])?.is_none()
    {
        return Ok(None);
    }
    worthwhile(bytes)
}

fn encode(key: BlobKey, form: u8, bytes: &[u8]) -> Result<Blob<'_>> {
    match compress(bytes)? {
        Some(mut compressed) => {
            compressed.shrink_to_fit();
            Blob::new(key, form | ZSTD, bytes.len(), Cow::Owned(compressed))
        }
        None => Blob::new(key, form, bytes.len(), Cow::Borrowed(bytes)),
    }
}

fn decode(blob: Blob<'_>, allowed: u8) -> Result<Vec<u8>> {
    if blob.encoding & !allowed != 0 {
        bail!(Unsupported, "its encoding {} needs a newer replaydb", blob.encoding);
    }
    if blob.encoding & ZSTD == 0 {
        return Ok(blob.content.into_owned());
    }
    DECOMPRESSOR
        .with_borrow_mut(|context| context.decompress(&blob.content, blob.decoded_len as usize))
        .map_err(|cause| match cause.kind() {
            std::io::ErrorKind::OutOfMemory => cause.into(),
            _ => error!(Corrupt, "it does not decompress: {cause}"),
        })
}

pub(crate) fn encode_bytes(key: BlobKey, bytes: &[u8]) -> Result<Blob<'_>> {
    encode(key, 0, bytes)
}

pub(crate) fn decode_bytes(blob: Blob<'_>) -> Result<Vec<u8>> {
    let key = blob.key();
    decode(blob, ZSTD).at(|| key)
}

impl Chunk {
    pub fn encode(&self, key: BlobKey) -> Result<Blob<'_>> {
        encode(key, if matches!(self.form, Form::Frames(_)) { FRAMES } else { 0 }, &self.bytes)
    }

    /// Decodes a chunk that must have `rows` rows of `width`.
    pub fn decode(blob: Blob<'_>, width: Option<usize>, rows: usize) -> Result<Self> {
        let key = blob.key();
        let (form, allowed) = match width {
            Some(width @ super::WIDE_ROW_BYTES..) if blob.encoding & FRAMES != 0 => {
                (Form::Frames(width), ZSTD | FRAMES)
            }
            _ => (Self::new(width).form, ZSTD),
        };
        let mut chunk = Self { bytes: decode(blob, allowed).at(|| key)?, offsets: vec![], form };
        chunk.index_from(0).at(|| key)?;
        if chunk.rows() != rows {
            bail!(Corrupt, "{key}: it has {} rows instead of {rows}", chunk.rows());
        }
        Ok(chunk)
    }
}
