//! The file: checksummed blobs in segments, and a redb tree that lists those and has the records.
//! Nothing outside this module names redb or rkyv.
//!
//! Only the writer runs redb. Everyone reads its tree through `pages.rs`, which takes no lock and
//! verifies each page.

mod blob;
mod compaction;
mod contents;
mod create;
mod disk;
mod extents;
mod file;
pub(crate) mod format1;
mod head;
#[cfg(feature = "testing")]
pub(super) mod intercept;
mod lease;
mod lock;
mod mount;
mod order;
mod output;
mod pages;
pub(crate) mod records;
mod region;
mod scattered;
mod segment;
mod snapshot;
mod space;
mod survey;
mod table_list;
#[cfg(feature = "testing")]
mod testing;
mod transaction;
mod writer;

pub(crate) use blob::{Blob, BlobKey, spared};
pub(crate) use create::{create_if_absent, draft_in};
pub(crate) use extents::{Extent, ExtentSet};
pub(crate) use file::Store;
pub use head::FORMAT_VERSION;
#[cfg(feature = "testing")]
pub use head::forge_format;
pub(crate) use lock::WriterLock;
pub use mount::sync_folder_of;
pub(crate) use order::in_order_of_steps;
pub(crate) use scattered::Span;
pub(crate) use segment::Location;
pub(crate) use snapshot::{Pin, Snapshot};
pub(crate) use survey::Survey;
pub(crate) use transaction::{Transaction, Upcoming};
