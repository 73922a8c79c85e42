//! What this project's tests and fuzz targets need of the inside. Nothing here is public API.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use redb::StorageBackend;

use crate::chunk::Chunk;
use crate::database::Catalog;
use crate::error::Result;
use crate::store::records::{ROOT, Record, RootRecord};
use crate::store::{Blob, BlobKey, Extent, Store, Survey};

type Backend = Box<dyn StorageBackend>;
type Wrap = Arc<dyn Fn(Backend) -> Backend + Send + Sync>;

static WRAPS: Mutex<BTreeMap<PathBuf, Wrap>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Keeps this thread off the vector instructions that are chosen at run time.
    pub static IS_PORTABLE: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, each open of its path goes through its backend.
pub struct Interception(PathBuf);

pub fn intercept(
    path: &Path,
    wrap: impl Fn(Backend) -> Backend + Send + Sync + 'static,
) -> Interception {
    WRAPS.lock().insert(path.into(), Arc::new(wrap));
    Interception(path.into())
}

impl Drop for Interception {
    fn drop(&mut self) {
        WRAPS.lock().remove(&self.0);
    }
}

pub(crate) fn intercepted(path: &Path, file: Backend) -> Backend {
    let wrap = WRAPS.lock().get(path).cloned();
    match wrap {
        Some(wrap) => wrap(file),
        None => file,
    }
}

/// How many blobs the file has that no record needs.
pub fn unneeded_blobs(path: &Path) -> Result<u64> {
    let survey = Survey::new(path, &mut |_| Ok(()))?;
    let needed = Catalog::load(survey.root.clone(), &survey.snapshot())?.needed();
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
