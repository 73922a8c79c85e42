//! What this project's tests and fuzz targets need of the inside. Nothing here is public API.

pub use super::store::intercept::{Interception, intercept};
pub use crate::system::cpu::IS_PORTABLE;

use std::path::Path;

use super::catalog::Catalog;
use super::chunk::Chunk;
use super::commit::Commit;
use super::store::records::{ROOT, Record, RootRecord};
use super::store::{Blob, BlobKey, Extent, Store, Survey};
use crate::model::Result;

/// How many blobs the file has that no record needs.
pub fn unneeded_blobs(path: &Path) -> Result<u64> {
    let survey = Survey::new(path, &mut |_| Ok(()))?;
    let needed =
        Catalog::load(Commit { snapshot: survey.snapshot(), root: survey.root.clone() }, path)?
            .needed();
    let needed = needed.iter().chain([ROOT.into()]).collect();
    Ok(survey.listed_keys().without(&needed).len())
}

/// Edits a blob, chosen by its position among all, and stores it with a right checksum. `edit`
/// gets the content decompressed.
pub fn forge_blob(path: &Path, position: usize, edit: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
    let store = Store::open_writer(path)?;
    let mut root: RootRecord = store.snapshot()?.record(ROOT)?;
    let keys: Vec<BlobKey> = [ROOT].into_iter().chain(root.held.keys()).collect();
    let key = keys[position % keys.len()];
    let stored = store.snapshot()?.blob(key)?;
    store.write(|transaction| {
        transaction.put_root(&mut root)?;
        let blob = if key == ROOT { root.to_blob(ROOT)? } else { stored };
        let (encoding, mut content) = match zstd::decode_all(&*blob.content) {
            Ok(content) => (blob.encoding & !1, content),
            Err(_) => (blob.encoding, blob.content.to_vec()),
        };
        edit(&mut content);
        transaction.delete(Extent::from(key))?;
        transaction.put(&Blob::new(key, encoding, content.len(), content.into())?)
    })
}

/// Decodes a chunk and reads each of its rows.
pub fn read_chunk(encoding: u8, content: &[u8], width: Option<usize>, rows: usize) -> Result<()> {
    let decoded_len = width.unwrap_or(1 << 10) * rows;
    let blob = Blob::new(ROOT, encoding, decoded_len, content.into())?;
    let (chunk, mut out) = (Chunk::decode(blob, width, rows)?, vec![0; width.unwrap_or(0)]);
    for row in 0..rows {
        match width {
            Some(_) => chunk.copy_row(row, 0, &mut out),
            None => chunk.item(row).clone_into(&mut out),
        }
    }
    Ok(())
}
