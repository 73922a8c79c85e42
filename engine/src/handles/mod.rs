//! The public calls on tables and samplers. A handle takes the locks, waits for rate limiters, and
//! keeps up with a writer; what a call does to a table is in the layers below.

mod edit;
mod handover;
mod metrics;
mod mix;
mod prefetch;
mod returns;
mod sampler;
mod services;
mod statistics;
mod table;
mod tables;
mod tally;

pub use metrics::{Metrics, ServerMetrics};
pub use mix::{Mix, check_shares, route};
pub use prefetch::{Batches, Prefetch};
pub use sampler::Sampler;
pub use services::{Exporter, Importer, Reporter};
pub use statistics::{Statistics, StatisticsOptions, StatisticsScope};
pub use table::Table;
