//! The file: checksummed blobs in redb. Nothing outside this module names redb or rkyv.

mod blob;
mod compaction;
mod create;
mod disk;
mod extents;
mod failure;
mod file;
pub(crate) mod format1;
mod header;
#[cfg(feature = "testing")]
pub(super) mod intercept;
mod pages;
pub(crate) mod records;
mod rewrites;
mod snapshot;
mod structure;
mod survey;
mod transaction;

pub(crate) use blob::{Blob, BlobKey, ONE_PIECE_BYTES, spared};
pub use create::sync_folder_of;
pub(crate) use create::{create_if_absent, draft_in};
pub(crate) use extents::{Extent, ExtentSet};
pub(crate) use file::Store;
pub(crate) use snapshot::Snapshot;
pub(crate) use survey::Survey;
pub use transaction::FORMAT_VERSION;
