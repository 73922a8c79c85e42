//! Import, export and the report. Programs use them through the crate `replaydb`.
//!
//! `import`, `export` and `report` do not use each other. The other modules are what they share.

#![warn(missing_docs, clippy::missing_errors_doc)]

mod containers;
mod errors;
mod export;
mod fetch;
mod import;
mod lerobot;
mod manifest;
mod report;
mod to_arrow;
mod values;

pub use export::{Export, ExportSummary, lerobot_meta};
pub use import::{Axes, Done, Import, ImportProgress, ImportSummary, LastRow, SourceSummary};
pub use report::ReportOptions;
pub use to_arrow::{episodes_to_arrow, scan_to_arrow};
