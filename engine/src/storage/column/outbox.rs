//! What has been taken from memory under a lock, to be encoded and written outside it.

use std::borrow::Cow;
use std::sync::Arc;

use rayon::prelude::*;

use super::directory::Entry;
use crate::model::error::Result;
use crate::storage::cache::Shelf;
use crate::storage::chunk::{Chunk, decode_bytes, encode_bytes};
use crate::storage::store::{Blob, BlobKey, Extent, Snapshot};

const BYTES_PER_BLOB: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Outbox<'a> {
    chunks: Vec<Sealed>,
    bytes: Vec<(BlobKey, Cow<'a, [u8]>)>,
    /// Blobs that tables in memory refer to, whether or not a commit does.
    in_use: Vec<Extent>,
}

struct Sealed {
    shelf: Arc<Shelf>,
    entry: Entry,
    chunk: Arc<Chunk>,
    stays_cached: bool,
}

impl<'a> Outbox<'a> {
    pub(super) fn push_chunk(
        &mut self,
        shelf: &Arc<Shelf>,
        entry: Entry,
        chunk: Arc<Chunk>,
        stays_cached: bool,
    ) {
        self.chunks.push(Sealed { shelf: shelf.clone(), entry, chunk, stays_cached });
    }

    pub(super) fn push_bytes(&mut self, key: BlobKey, bytes: Vec<u8>) {
        self.bytes.push((key, bytes.into()));
    }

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

    pub(super) fn keep(&mut self, extents: impl Iterator<Item = Extent>) {
        self.in_use.extend(extents);
    }

    pub fn in_use(&self) -> &[Extent] {
        &self.in_use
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
