//! A hash of a file's whole content, so that a moved or renamed source is still recognised, and a
//! changed one never is.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::error::Result;

/// Parts are hashed in parallel, and then their hashes are.
const PART_BYTES: u64 = 4 << 20;
const READ_BYTES: usize = 128 << 10;

/// Calls `advance` with the size of each part that is done.
pub(super) fn fingerprint(
    path: &Path,
    len: u64,
    advance: &(impl Fn(u64) -> Result<()> + Sync),
) -> Result<u128> {
    let hash_part = |part: u64| {
        let (start, end) = (part * PART_BYTES, len.min((part + 1) * PART_BYTES));
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(start))?;
        let (mut hash, mut buffer) = (Xxh3::new(), vec![0; READ_BYTES]);
        for offset in (start..end).step_by(READ_BYTES) {
            let buffer = &mut buffer[..READ_BYTES.min((end - offset) as usize)];
            file.read_exact(buffer)?;
            hash.update(buffer);
        }
        advance(end - start).map(|()| hash.digest128())
    };
    let hashes: Result<Vec<u128>> =
        (0..len.div_ceil(PART_BYTES)).into_par_iter().map(hash_part).collect();
    Ok(xxh3_128(bytemuck::cast_slice(&hashes?)))
}
