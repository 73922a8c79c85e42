//! What has been taken from memory under a lock, to be encoded and written outside it.

use std::borrow::Cow;
use std::sync::Arc;

use rayon::prelude::*;

use super::directory::Entry;
use crate::model::{Field, Result, image};
use crate::storage::cache::Shelf;
use crate::storage::chunk::{Chunk, StoredForm, decode_bytes, encode_bytes};
use crate::storage::shared::Workers;
use crate::storage::store::{Blob, BlobKey, Extent, Snapshot, Transaction, Upcoming};

const BYTES_PER_BLOB: usize = 4 << 20;
/// So much is encoded while as much again is written.
const WAVE_BYTES: usize = 2 << 20;
/// Less is not worth handing to other threads.
const SMALL_WAVE_BYTES: usize = 128 << 10;
/// Before a table has so many chunks in a column, keeping room for the next would swell the file.
pub(super) const CHUNKS_WORTH_ROOM: u64 = 8;

#[derive(Default)]
pub(crate) struct Outbox<'a> {
    pub(super) parcels: Vec<Parcel<'a>>,
    /// How many of them belong to the tables before the present one.
    earlier_tables: usize,
    /// What [`Self::end_table`] has added to the shares of later chunks.
    share_offset: f32,
    /// Blobs that tables in memory refer to, whether or not a commit does.
    pub(in crate::storage) in_use: Vec<Extent>,
}

pub(super) struct Parcel<'a> {
    /// How far through its column's new rows it starts. The file gets them in this order, so that
    /// all the parts of an episode lie near each other.
    pub share: f32,
    pub content: Content<'a>,
    /// Whether it is ready to be written.
    blob: Option<Blob<'static>>,
}

pub(super) enum Content<'a> {
    Bytes(BlobKey, Cow<'a, [u8]>),
    Chunk(Sealed),
    Upcoming(Upcoming),
}

pub(super) struct Sealed {
    pub shelf: Arc<Shelf>,
    pub entry: Entry,
    pub chunk: Arc<Chunk>,
    pub purpose: super::Purpose,
    pub image_field: Option<Arc<Field>>,
    /// How many its column has.
    pub column_chunks: u64,
    /// Whether it can only be read whole.
    pub is_dear: bool,
}

impl Parcel<'_> {
    fn bytes(&self) -> usize {
        match &self.content {
            Content::Bytes(_, bytes) => bytes.len(),
            Content::Chunk(sealed) => sealed.chunk.bytes().len(),
            Content::Upcoming(_) => 0,
        }
    }

    fn encode(&mut self) -> Result<()> {
        self.blob = Some(match &mut self.content {
            _ if self.blob.is_some() => return Ok(()),
            Content::Upcoming(_) => return Ok(()),
            Content::Bytes(key, bytes) => encode_bytes(*key, bytes)?.into_owned(),
            Content::Chunk(Sealed { entry, chunk, purpose: super::Purpose::Log, .. }) => {
                encode_bytes(entry.key, chunk.bytes())?.into_owned()
            }
            Content::Chunk(Sealed { entry, chunk, image_field, is_dear, .. }) => {
                if let Some(field) = image_field.as_ref().filter(|f| f.image_format.is_some()) {
                    *chunk = Arc::new(chunk.with_items(|item| image::file_for(item, field))?);
                } else if let Some(frames) = chunk.to_frames() {
                    *chunk = Arc::new(frames);
                }
                let blob = match image_field.as_ref().is_some_and(|f| chunk.has_dense_files(f)) {
                    true => chunk.encode_uncompressed(entry.key)?,
                    false => chunk.encode(entry.key)?,
                };
                *is_dear = StoredForm::of(blob.encoding, chunk.width()) == StoredForm::Whole;
                blob
            }
        });
        Ok(())
    }

    fn write_to(&mut self, transaction: &mut Transaction) -> Result<()> {
        self.encode()?;
        match (&self.content, self.blob.take()) {
            (Content::Upcoming(upcoming), _) => transaction.make_room(upcoming),
            (_, blob) => blob.map_or(Ok(()), |blob| transaction.put(&blob)),
        }
    }
}

impl<'a> Outbox<'a> {
    pub(super) fn push(&mut self, share: f32, content: Content<'a>) {
        let share = if share < 0.0 { share } else { share + self.share_offset };
        self.parcels.push(Parcel { share, content, blob: None });
    }

    /// Adds bytes of any length as the blobs from `first` on, for [`read_bytes`].
    pub fn push_blobs(&mut self, first: BlobKey, bytes: Cow<'a, [u8]>) -> Extent {
        let end = first.index + bytes.len().div_ceil(BYTES_PER_BLOB) as u64;
        let extent = Extent { end, ..first.into() };
        let parts: Vec<Cow<[u8]>> = match bytes {
            Cow::Borrowed(bytes) => bytes.chunks(BYTES_PER_BLOB).map(Into::into).collect(),
            Cow::Owned(bytes) => bytes.chunks(BYTES_PER_BLOB).map(|b| b.to_vec().into()).collect(),
        };
        extent.keys().zip(parts).for_each(|(key, part)| self.push(-1.0, Content::Bytes(key, part)));
        extent
    }

    pub fn push_series(&mut self, series: u64, bytes: Cow<'a, [u8]>) -> Extent {
        self.push_blobs(BlobKey { series, index: 0 }, bytes)
    }

    /// Comes after all the columns of a table. Chunks that come later are written later.
    pub fn end_table(&mut self) {
        let mut own = self.parcels.split_off(self.earlier_tables);
        let is_large = |parcel: &Parcel| matches!(&parcel.content, Content::Chunk(sealed) if sealed.column_chunks >= CHUNKS_WORTH_ROOM);
        if !own.iter().any(is_large) {
            own.retain(|parcel| !matches!(parcel.content, Content::Upcoming(_)));
        }
        self.share_offset += if own.is_empty() { 0.0 } else { 2.0 };
        self.parcels.append(&mut own);
        self.earlier_tables = self.parcels.len();
    }

    pub fn is_empty(&self) -> bool {
        self.parcels.iter().all(|parcel| matches!(parcel.content, Content::Upcoming(_)))
    }

    /// Encodes everything now, in the current rayon pool, so that writing need not.
    pub fn encode(&mut self) -> Result<()> {
        self.parcels.par_iter_mut().try_for_each(Parcel::encode)
    }

    /// Encodes everything now, and gives the blobs.
    pub(in crate::storage) fn into_blobs(mut self) -> Result<Vec<Blob<'static>>> {
        self.parcels.iter_mut().try_for_each(Parcel::encode)?;
        Ok(self.parcels.into_iter().filter_map(|parcel| parcel.blob).collect())
    }

    pub(in crate::storage) fn write_to(
        &mut self,
        to: &mut Transaction,
        workers: &Workers,
    ) -> Result<()> {
        let column_chunks = |parcel: &Parcel| match &parcel.content {
            Content::Chunk(sealed) => sealed.column_chunks,
            _ => 0,
        };
        self.parcels.sort_by(|a, b| {
            a.share.total_cmp(&b.share).then(column_chunks(a).cmp(&column_chunks(b)))
        });
        let mut write =
            |wave: &mut [Parcel]| wave.iter_mut().try_for_each(|parcel| parcel.write_to(to));
        let unencoded = self.parcels.iter().filter(|parcel| parcel.blob.is_none());
        if unencoded.map(Parcel::bytes).sum::<usize>() < SMALL_WAVE_BYTES {
            return write(&mut self.parcels);
        }
        let (mut ready, mut rest) = (&mut [][..], &mut self.parcels[..]);
        workers.run(move || {
            while !(ready.is_empty() && rest.is_empty()) {
                let mut bytes = 0;
                let fits = |parcel: &&Parcel| {
                    bytes += parcel.bytes();
                    bytes - parcel.bytes() < WAVE_BYTES
                };
                let len = rest.iter().take_while(fits).count().max(workers.count()).min(rest.len());
                let (wave, later) = std::mem::take(&mut rest).split_at_mut(len);
                let (written, encoded) = rayon::join(
                    || write(ready),
                    || wave.par_iter_mut().try_for_each(Parcel::encode),
                );
                written.and(encoded)?;
                (ready, rest) = (wave, later);
            }
            Ok(())
        })
    }

    pub fn into_owned(self) -> Outbox<'static> {
        let owned = |Parcel { share, content, blob }| {
            let content = match content {
                Content::Bytes(key, bytes) => Content::Bytes(key, bytes.into_owned().into()),
                Content::Chunk(sealed) => Content::Chunk(sealed),
                Content::Upcoming(upcoming) => Content::Upcoming(upcoming),
            };
            Parcel { share, content, blob }
        };
        let Self { parcels, earlier_tables, share_offset, in_use } = self;
        let parcels = parcels.into_iter().map(owned).collect();
        Outbox { parcels, earlier_tables, share_offset, in_use }
    }

    /// Tells the cache that the chunks are in the file.
    pub fn settle(self) {
        for parcel in self.parcels {
            if let Content::Chunk(sealed) = parcel.content {
                let Sealed { shelf, entry, chunk, purpose, column_chunks, is_dear, .. } = sealed;
                // Checking a file costs nothing beside decoding it, and its pixels need the room.
                let stays =
                    purpose == super::Purpose::Table && (is_dear || sealed.image_field.is_none());
                let chunk = Some(chunk).filter(|_| stays);
                shelf.settle_written((entry.number, chunk), column_chunks, is_dear);
            }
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
