//! The filters that compress and check chunks, and which of them the library has.

use engine::model::Result;
use rust_hdf5::H5Dataset;
use rust_hdf5::format::messages::filter::*;

use crate::errors::{contain, unreadable};

/// With the features that `Cargo.toml` names.
const READABLE: [u16; 14] = [
    FILTER_BITGROOM,
    FILTER_BITROUND,
    FILTER_BLOSC,
    FILTER_BLOSC2,
    FILTER_BSHUF,
    FILTER_DEFLATE,
    FILTER_FLETCHER32,
    FILTER_LZ4,
    FILTER_LZF,
    FILTER_NBIT,
    FILTER_SCALEOFFSET,
    FILTER_SHUFFLE,
    FILTER_SZIP,
    FILTER_ZSTD,
];

/// Describes the first of an array's filters that cannot be undone.
pub(super) fn unknown(dataset: &H5Dataset) -> Option<String> {
    let filters = dataset.filters().ok()?;
    let Filter { id, name, .. } = filters.iter().find(|filter| !READABLE.contains(&filter.id))?;
    let name = name.as_ref().map(|name| format!(" ({name:?})"));
    Some(format!("the HDF5 filter {id}{}", name.unwrap_or_default()))
}

/// Zarr's Blosc is the same as the filter's. `out` has the length that `packed` claims.
pub(in crate::containers) fn decompress_blosc(packed: &[u8], out: &mut [u8]) -> Result<()> {
    contain("Blosc", || match rust_hdf5::blosc_decompress_ctx(packed, out, 1) {
        Ok(_) => Ok(()),
        Err(cause) => Err(unreadable("Blosc", &cause)),
    })
}
