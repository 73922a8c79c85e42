//! The public calls on tables and samplers. A handle takes the locks, waits for rate limiters, and
//! keeps up with a writer; what a call does to a table is in the layers below.

mod edit;
mod handover;
mod metrics;
mod mix;
mod non_finite;
mod prefetch;
mod returns;
mod sampler;
mod scan;
mod services;
mod statistics;
mod table;
mod tables;
mod tally;

pub use metrics::{Metrics, ServerMetrics};
pub use mix::{Mix, check_shares, route};
pub use non_finite::{NonFinite, count_non_finite};
pub use prefetch::{Batches, Prefetch};
pub use sampler::Sampler;
pub(crate) use scan::next_block_len;
pub use scan::{Scan, ScanCursor, Selection};
pub use services::{Exporter, Importer, Reporter};
pub use statistics::{Statistics, StatisticsOptions, StatisticsScope};
pub use table::Table;
