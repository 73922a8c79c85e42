//! Chunks as blobs. The encoding is chosen by measuring each chunk, and recorded with it.

use std::borrow::Cow;
use std::cell::RefCell;

use zstd::bulk::{Compressor, Decompressor};

use super::{Blocks, Chunk, Form, WIDE_ROW_BYTES, entry_of};
use crate::model::{Context, Field, Result, bail, error};
use crate::storage::store::{Blob, BlobKey};

/// The bits of a blob's encoding. With none set, the content is the chunk's plain bytes.
const ZSTD: u8 = 1;
const FRAMES: u8 = 2;
const BLOCKS: u8 = 4;
const LISTED: u8 = 8;

const ZSTD_LEVEL: i32 = 3;
/// It only looks for repeats, and so turns noise down several times as fast.
const GLANCE_LEVEL: i32 = -1;
const PROBE_BYTES: usize = 4096;
/// A smaller image file may be mostly its header, which the next one repeats.
const DENSE_FILE_BYTES: usize = 8 << 10;

thread_local! {
    // A context costs more to make than a small chunk costs to compress.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// How the rows of a blob can be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StoredForm {
    /// Only all together.
    Whole,
    /// Rows of this width.
    Blocks(usize),
    Listed {
        has_pairs: bool,
    },
}

impl StoredForm {
    #[inline]
    pub fn of(encoding: u8, width: Option<usize>) -> Self {
        match (encoding, width) {
            (BLOCKS, Some(width)) => Self::Blocks(width),
            (LISTED, None) => Self::Listed { has_pairs: false },
            (_, None | Some(WIDE_ROW_BYTES..)) if encoding == LISTED | FRAMES => {
                Self::Listed { has_pairs: true }
            }
            _ => Self::Whole,
        }
    }
}

/// Compresses if that leaves less than so many `quarters`.
fn compress(bytes: &[u8], quarters: usize) -> Result<Option<Vec<u8>>> {
    let shrunk = |bytes: &[u8], level: i32, eighths: usize| -> Result<Option<Vec<u8>>> {
        let compressed = COMPRESSOR.with_borrow_mut(|compressor| {
            compressor.set_compression_level(level)?;
            compressor.compress(bytes)
        });
        let compressed = compressed.map_err(|cause| error!(OutOfMemory, "zstd failed: {cause}"))?;
        Ok((compressed.len() < bytes.len() / 8 * eighths).then_some(compressed))
    };
    // The probe grows with the content, since repeats in wide rows lie far apart.
    let probe_len = PROBE_BYTES.max(bytes.len() / 16);
    if bytes.len() >= 4 * probe_len {
        let probe = &bytes[bytes.len() / 2..][..probe_len];
        if shrunk(probe, GLANCE_LEVEL, 7)?.is_none()
            || shrunk(probe, ZSTD_LEVEL, 2 * quarters)?.is_none()
        {
            return Ok(None);
        }
    }
    shrunk(bytes, ZSTD_LEVEL, 2 * quarters)
}

fn compressed(key: BlobKey, bytes: &[u8], quarters: usize) -> Result<Option<Blob<'static>>> {
    let blob = |mut content: Vec<u8>| {
        content.shrink_to_fit();
        Blob::new(key, ZSTD, bytes.len(), Cow::Owned(content))
    };
    compress(bytes, quarters)?.map(blob).transpose()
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

/// For what is always read whole. Saving less than half is not worth the time: for a log of
/// priorities that is a third of a checkpoint, and a fifth of a resume.
pub(crate) fn encode_bytes(key: BlobKey, bytes: &[u8]) -> Result<Blob<'_>> {
    compressed(key, bytes, 2)?.map_or_else(|| Blob::new(key, 0, bytes.len(), bytes.into()), Ok)
}

pub(crate) fn decode_bytes(blob: Blob<'_>) -> Result<Vec<u8>> {
    let key = blob.key();
    decode(blob, ZSTD).at(|| key)
}

impl Chunk {
    /// In a compressed chunk a sample costs all of its rows. That is worth it only for wide ones
    /// that shrink a lot.
    pub fn encode(&self, key: BlobKey) -> Result<Blob<'static>> {
        let may_compress = matches!(self.form, Form::Items | Form::Plain(WIDE_ROW_BYTES..));
        let blob = may_compress.then(|| compressed(key, &self.bytes, 1)).transpose()?.flatten();
        blob.map_or_else(|| self.encode_uncompressed(key), Ok)
    }

    /// Whether its items are all large image files of `field`, on which zstd is not worth trying.
    pub fn has_dense_files(&self, field: &Field) -> bool {
        let is_dense = |len: usize| len >= DENSE_FILE_BYTES && Some(len) != field.width();
        (0..self.rows()).all(|row| is_dense(self.item(row).len()))
    }

    pub fn encode_uncompressed(&self, key: BlobKey) -> Result<Blob<'static>> {
        let (encoding, content) = match self.form {
            Form::Plain(width) => (BLOCKS, Blocks::of(width).encode(key, &self.bytes)),
            _ if self.has_pairs() => (LISTED | FRAMES, self.with_listing(key)),
            _ => (LISTED, self.with_listing(key)),
        };
        Blob::new(key, encoding, self.bytes.len(), content.into())
    }

    /// Decodes a chunk that must have `rows` rows of `width`.
    pub fn decode(blob: Blob<'_>, width: Option<usize>, rows: usize) -> Result<Self> {
        let key = blob.key();
        let (form, allowed) = match width {
            Some(width @ WIDE_ROW_BYTES..) if blob.encoding & FRAMES != 0 => {
                (Form::Frames(width), ZSTD | FRAMES)
            }
            _ => (Self::new(width).form, ZSTD),
        };
        let bytes = match StoredForm::of(blob.encoding, width) {
            StoredForm::Whole => decode(blob, allowed).at(|| key)?,
            StoredForm::Blocks(width) => Blocks::of(width).strip(&blob.content),
            StoredForm::Listed { has_pairs } => {
                blob.content.get(entry_of(rows, has_pairs).start..).unwrap_or_default().into()
            }
        };
        let mut chunk = Self { bytes, offsets: vec![], form };
        chunk.index_from(0).at(|| key)?;
        if chunk.rows() != rows {
            bail!(Corrupt, "{key}: it has {} rows instead of {rows}", chunk.rows());
        }
        Ok(chunk)
    }
}
