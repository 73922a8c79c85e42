//! The file, and the cache of it.
//!
//! The names here are the storage seam. Layers above append to [`Rows`] and to logs, gather rows,
//! and hand the [`Catalog`] the plain values of `saved.rs`. The stored layouts, redb and rkyv stay
//! behind it: a [`SavedTable`] says where its contents lie only in a form that cannot be opened.

mod backup;
mod cache;
mod catalog;
mod checkpoints;
mod chunk;
mod column;
mod commit;
mod draft;
#[doc(hidden)]
mod footprint;
mod journal;
mod lineage;
mod recovery;
#[doc(hidden)]
mod rows;
#[doc(hidden)]
mod saved;
mod scrub;
#[doc(hidden)]
mod shared;
mod spills;
#[doc(hidden)]
mod stage;
#[doc(hidden)]
mod store;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub(crate) use catalog::Catalog;
pub use checkpoints::CheckpointInfo;
pub(crate) use checkpoints::{Checkpoint, NewCheckpoint};
pub use chunk::WIDE_ROW_BYTES;
pub(crate) use column::{Fetch, NO_ROW, Outbox};
pub(crate) use commit::Commit;
pub use footprint::{FieldFootprint, Footprint, Holding};
pub(crate) use journal::{EventLog, MovedIds, PriorityLog, TableAttributes, TallyLog};
pub(crate) use recovery::examine;
pub use recovery::{Damage, Findings};

pub(crate) use rows::{Discontinuity, Gather, Layout, Rows};
pub use rows::{Input, Prepared, check_fits, check_outline};
pub use saved::SourceProgress;
pub(crate) use saved::{ClientSeat, Cursor, Flow, SavedTable, Shuffle, SourceName, TableInFile};
pub(crate) use shared::Storage;
pub use shared::{Workers, is_database};
pub use stage::{FinalValues, Stage};
pub(crate) use store::format1::{MARK_OF_A_CLOSED_FILE, MARK_OF_A_CRASHED_FILE};
pub(crate) use store::records::BrokenRecord;
pub use store::records::{decode_attributes, encode_attributes};
pub use store::{FORMAT_VERSION, sync_folder_of};
pub(crate) use store::{Pin, create_if_absent, draft_in};
