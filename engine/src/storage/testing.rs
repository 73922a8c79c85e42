//! What this project's tests and fuzz targets need of the inside. Nothing here is public API.

pub use super::store::forge_format;
pub use super::store::intercept::{Interception, intercept};
pub use crate::system::cpu::IS_PORTABLE;

use std::path::Path;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chunk::Chunk;
use super::store::{Blob, BlobKey, Store};
use crate::model::Result;

/// How many segments and records the file has that nothing needs.
pub fn unneeded_blobs(path: &Path) -> Result<usize> {
    Store::open_reader(path)?.unneeded()
}

/// Edits a blob, chosen by its position among all, and stores it with a right checksum. `edit`
/// gets the content decompressed.
pub fn forge_blob(path: &Path, position: usize, edit: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
    Store::open_writer(path)?.forge(position, |blob| {
        let (encoding, mut content) = match zstd::decode_all(&*blob.content) {
            Ok(content) => (blob.encoding & !1, content),
            Err(_) => (blob.encoding, blob.content.to_vec()),
        };
        edit(&mut content);
        Blob::new(blob.key(), encoding, content.len(), content.into())
    })
}

const CHUNK_KEY: BlobKey = BlobKey { series: 0, index: 0 };

/// The encoding and the content of a chunk of noise. Rows of one width differ little.
pub fn sound_chunk(width: Option<usize>, rows: usize) -> Result<(u8, Vec<u8>)> {
    let noise =
        |seed, len| (0..len).map(move |at: usize| xxh3_64_with_seed(&at.to_le_bytes(), seed) as u8);
    let mut chunk = Chunk::new(width);
    for row in 0..rows {
        match width {
            Some(width) => {
                chunk.push_bytes(&Vec::from_iter(noise(0, width - 1).chain([row as u8])))
            }
            None => chunk.push_item(&Vec::from_iter(noise(row as u64, 5 * row))),
        }
    }
    let blob = chunk.to_frames().unwrap_or(chunk).encode(CHUNK_KEY)?;
    Ok((blob.encoding, blob.content.into()))
}

/// Decodes a chunk and reads each of its rows.
pub fn read_chunk(encoding: u8, content: &[u8], width: Option<usize>, rows: usize) -> Result<()> {
    let (key, decoded_len) = (CHUNK_KEY, width.unwrap_or(1 << 10) * rows);
    let blob = Blob::new(key, encoding, decoded_len, content.into())?;
    Chunk::of_remains(key, &[(encoding, content.into())], (width, rows));
    let (chunk, mut out) = (Chunk::decode(blob, width, rows)?, vec![0; width.unwrap_or(0)]);
    for row in 0..rows {
        match width {
            Some(_) => chunk.copy_row(row, 0, &mut out),
            None => chunk.item(row).clone_into(&mut out),
        }
    }
    Ok(())
}
