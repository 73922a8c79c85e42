//! Import, export and the report. Programs use them through the crate `replaydb`.

#![warn(missing_docs, clippy::missing_errors_doc)]

mod export;
mod import;
mod manifest;
mod report;

pub use export::{Export, ExportSummary};
pub use import::{Done, Import, ImportProgress, ImportSummary, LastRow, SourceSummary};
pub use report::ReportOptions;
