//! The file: checksummed blobs in redb. Nothing outside this module names redb or rkyv.

mod blob;
mod extents;
mod file;
pub(crate) mod records;
mod transaction;

pub(crate) use blob::{Blob, BlobKey, ONE_PIECE_BYTES};
pub(crate) use extents::{Extent, ExtentSet};
pub(crate) use file::{Store, sync_folder_of};
pub use transaction::FORMAT_VERSION;
pub(crate) use transaction::{Snapshot, Transaction};
