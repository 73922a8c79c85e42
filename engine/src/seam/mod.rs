//! All that the services may use of the engine, besides its public calls and [`crate::model`].
//!
//! | For | Name | What it does |
//! |---|---|---|
//! | Any service | [`Importer`], [`Exporter`], [`Reporter`] | Makes it a method of a database or a table |
//! | Import | [`BulkWrite`], [`Stage`] | Stores steps over many transactions, and adds them in one |
//! | Export | [`FrozenTable`] | One commit of a table, whatever is written next |
//! | Import | [`Extract`] | Episodes of one commit, as another table takes them |
//! | Report, import | [`HeldTable`] | A table, held still for a moment, by step numbers |
//! | Server | [`Write`], `Database::for_client` | Makes each client's writes once, on streams of its own |
//!
//! None of it is public API, but for `Table::copy_from`, which is made of it.

mod bulk;
mod clients;
mod copy;
mod extract;
mod frozen;
mod held;
mod rewinds;

pub use bulk::BulkWrite;
pub use clients::{Verdict, Write, WriteKind};
pub use extract::{Extract, ExtractBlock, ExtractEnding, ExtractPlace};
pub use frozen::FrozenTable;
pub use held::{HeldTable, Reading};

pub use crate::handles::{
    Exporter, Importer, Reporter, ScanCursor, StatisticsScope, check_shares, count_non_finite,
    route,
};
pub use crate::index::Episodes;
pub use crate::output::{HOW_TO_REPLACE, Output, resolve};
pub use crate::sampling::Plan;
pub use crate::storage::{
    FieldFootprint, FinalValues, Footprint, Holding, Input, Prepared, SourceProgress, Stage,
    WIDE_ROW_BYTES, Workers, check_fits, check_outline, decode_attributes, encode_attributes,
    is_database, sync_folder_of,
};
pub use crate::table::STREAMS_PER_CLIENT;
