//! What has been taken from memory under a lock, to be encoded and written outside it.

use std::borrow::Cow;
use std::sync::Arc;

use rayon::prelude::*;

use super::directory::Entry;
use crate::model::Result;
use crate::storage::cache::Shelf;
use crate::storage::chunk::{Chunk, decode_bytes, encode_bytes};
use crate::storage::store::{Blob, BlobKey, Extent, Snapshot};

const BYTES_PER_BLOB: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Outbox<'a> {
    pub(super) chunks: Vec<Sealed>,
    pub(super) bytes: Vec<(BlobKey, Cow<'a, [u8]>)>,
    /// Blobs that tables in memory refer to, whether or not a commit does.
    pub(in crate::storage) in_use: Vec<Extent>,
}

pub(super) struct Sealed {
    pub shelf: Arc<Shelf>,
    pub entry: Entry,
    pub chunk: Arc<Chunk>,
    pub stays_cached: bool,
}

impl<'a> Outbox<'a> {
    /// Adds bytes of any length as a series of their own, for [`read_bytes`].
    pub fn push_series(&mut self, series: u64, bytes: Cow<'a, [u8]>) -> Extent {
        let extent = Extent { series, start: 0, end: bytes.len().div_ceil(BYTES_PER_BLOB) as u64 };
        match bytes {
            Cow::Borrowed(bytes) => {
                self.bytes.extend(extent.keys().zip(bytes.chunks(BYTES_PER_BLOB).map(Into::into)));
            }
            Cow::Owned(bytes) => {
                let parts = bytes.chunks(BYTES_PER_BLOB).map(|part| part.to_vec().into());
                self.bytes.extend(extent.keys().zip(parts));
            }
        }
        extent
    }

    pub fn len(&self) -> usize {
        self.chunks.len() + self.bytes.len()
    }

    /// Encodes everything in the current rayon pool.
    pub fn encode(&mut self) -> Result<Vec<Blob<'_>>> {
        self.chunks.par_iter_mut().for_each(|sealed| {
            if let Some(frames) = sealed.chunk.to_frames() {
                sealed.chunk = Arc::new(frames);
            }
        });
        let chunks = self.chunks.par_iter().map(|sealed| sealed.chunk.encode(sealed.entry.key));
        let bytes = self.bytes.par_iter().map(|(key, bytes)| encode_bytes(*key, bytes));
        chunks.chain(bytes).collect()
    }

    pub fn into_owned(self) -> Outbox<'static> {
        let bytes = self.bytes.into_iter().map(|(key, bytes)| (key, bytes.into_owned().into()));
        Outbox { chunks: self.chunks, bytes: bytes.collect(), in_use: self.in_use }
    }

    /// Tells the cache that the chunks are in the file.
    pub fn settle(self) {
        for of_one_shelf in self.chunks.chunk_by(|a, b| Arc::ptr_eq(&a.shelf, &b.shelf)) {
            let kept = |s: &Sealed| (s.entry.number, s.stays_cached.then(|| s.chunk.clone()));
            of_one_shelf[0].shelf.settle(of_one_shelf.iter().map(kept));
        }
    }
}

pub(crate) fn read_bytes(snapshot: &Snapshot<'_>, extent: Extent) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for key in extent.keys() {
        bytes.extend_from_slice(&decode_bytes(snapshot.blob(key)?)?);
    }
    Ok(bytes)
}
