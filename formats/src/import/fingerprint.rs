//! A hash of a source's whole content, so that a moved or renamed source is still recognised, and a
//! changed one never is. For a file on a server, its version stands for its content.

use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use engine::model::{Context, Result};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::source::Listing;
use crate::containers::open_file;
use crate::fetch::FetchedFile;

/// Parts are hashed in parallel, and then their hashes are.
const PART_BYTES: u64 = 4 << 20;
const READ_BYTES: usize = 128 << 10;

pub(super) fn size_of_files(listing: &Listing) -> Result<u64> {
    let size = |path: &PathBuf| Ok(path.metadata().at(|| path.display())?.len());
    let files = listing.files.iter().map(size).sum::<Result<u64>>()?;
    Ok(files + listing.digest.map_or(0, |digest| digest.1))
}

/// Calls `advance` with the size of each part that is done.
pub(super) fn fingerprint(
    listing: &Listing,
    advance: &(impl Fn(u64) -> Result<()> + Sync),
) -> Result<u128> {
    let hash = |path: &PathBuf| hash_file(path, advance).at(|| path.display());
    let mut hashes: Vec<u128> = listing.files.par_iter().map(hash).collect::<Result<_>>()?;
    if let Some((digest, bytes)) = listing.digest {
        hashes.push(digest);
        advance(bytes)?;
    }
    Ok(xxh3_128(bytemuck::cast_slice(&hashes)))
}

fn hash_file(path: &Path, advance: &(impl Fn(u64) -> Result<()> + Sync)) -> Result<u128> {
    let len = path.metadata()?.len();
    if let Some(file) = FetchedFile::open(path) {
        return advance(len).map(|()| file.fingerprint());
    }
    let hash_part = |part: u64| {
        let (start, end) = (part * PART_BYTES, len.min((part + 1) * PART_BYTES));
        let mut file = open_file(path)?;
        file.seek(SeekFrom::Start(start))?;
        let (mut hash, mut buffer) = (Xxh3::new(), vec![0; READ_BYTES.min(len as usize)]);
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
