//! Tables whose fields, names and limits change, against a plain model, with and without crashes.
//!
//! `REPLAYDB_EDIT_SEEDS=100..2000` runs other seeds than the first few.

mod compare;
mod contents;
mod crashes;
mod history;
mod open_episodes;
mod operations;
mod plain;
mod workload;
