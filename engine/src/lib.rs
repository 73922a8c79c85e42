//! The engine of replaydb. Programs use it through the crate `replaydb`.
//!
//! The modules are its layers, from the bottom up, and each imports only from those before it.
//! `docs/architecture.md` explains them, and `tests/suite/layers.rs` holds them to it.

#![warn(missing_docs, clippy::missing_errors_doc)]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("replaydb needs a 64-bit little-endian target");

#[doc(hidden)]
pub mod system;

pub mod model;

#[doc(hidden)]
mod index;

mod storage;

#[doc(hidden)]
mod output;

mod sampling;

mod table;

mod database;

mod handles;

#[doc(hidden)]
pub mod seam;

#[cfg(not(target_os = "linux"))]
pub use std::alloc::System as Allocator;

pub use database::{
    BackupOptions, CompactOptions, Database, OpenOptions, RecoveryOptions, RestoreOptions, Resumed,
    salvage, verify,
};
pub use handles::{
    Batches, Metrics, Mix, NonFinite, Prefetch, Sampler, Scan, Selection, ServerMetrics,
    Statistics, StatisticsOptions, Table,
};
pub use model::error::{Error, ErrorKind, Result};
pub use model::{
    Array, Attribute, Attributes, Batch, DType, DefaultPriority, Element, EndReason, EpisodeInfo,
    Field, ImageFormat, OnDiscontinuity, RateLimiter, Remover, Schema, Step, Steps, TableOptions,
    Value,
};
pub use sampling::{
    FramePad, GetOptions, Goal, GoalFrom, Hindsight, SamplerOptions, SliceBy, Strategy, WindowPad,
};
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use storage::testing;
pub use storage::{CheckpointInfo, Damage, FORMAT_VERSION, Findings};
#[cfg(target_os = "linux")]
pub use system::allocator::Allocator;
pub use system::process::close_inherited_files;
pub use table::{Autoreset, TableMetrics, Waits};
