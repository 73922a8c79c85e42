//! An embedded, transactional, on-disk replay database for reinforcement learning.
//!
//! One [`Database`] file holds [`Table`]s of steps, their priorities, the positions of named
//! [`Sampler`]s, and checkpoints of all of these. It holds more than fits in memory, opens at its
//! last commit after a crash, and resumes a run exactly.
//!
//! ```
//! use replaydb::{Database, SamplerOptions, Step, Strategy, TableOptions};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("run.replay");
//! let db = Database::open(path)?;
//! let table = db.table_with("online", TableOptions::new().capacity(1_000_000))?;
//! let learner = SamplerOptions::named("learner").strategy(Strategy::Prioritized).seed(0);
//! let sampler = table.sampler(learner)?;
//! let trainer_state = db.resume()?;
//! assert_eq!(trainer_state, None, "this is the first run");
//!
//! table.add(
//!     &Step::new()
//!         .with("observation", &[0.0f32, 0.5])
//!         .with("action", 1i64)
//!         .with("reward", 1.0f32)
//!         .with("next_observation", &[0.1f32, 0.4])
//!         .with("terminated", false),
//! )?;
//! let batch = sampler.sample(256)?;
//! assert_eq!(batch.values::<f32>("next_observation")?[..2], [0.1, 0.4]);
//! table.update_priorities(&batch.ids, &[0.3; 256])?;
//!
//! db.checkpoint("step-1", b"the trainer's own bytes")?;
//! db.close()?;
//! # Ok::<(), replaydb::Error>(())
//! ```
//!
//! A step holds an `observation`, the `action` taken there, and the `reward`, `terminated` and
//! `truncated` that followed. All five are optional, and any other field can go beside them. A
//! `next_<field>` is stored once: as the following step's `<field>`, or as its episode's final
//! value.

#![warn(missing_docs)]
// The core has seams that only the formats or the server use.
#![cfg_attr(not(all(feature = "formats", feature = "remote")), allow(dead_code, unused_imports))]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("replaydb needs a 64-bit little-endian target");

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(target_os = "linux")]
mod allocator;
mod cache;
mod chunk;
mod column;
mod cpu;
mod data;
mod database;
mod error;
#[cfg(feature = "formats")]
mod export;
#[cfg(feature = "formats")]
mod import;
mod index;
mod interrupt;
mod journal;
#[doc(hidden)]
pub mod limits;
#[cfg(feature = "formats")]
mod manifest;
mod metrics;
mod output;
mod panics;
mod paths;
mod process;
mod progress;
mod read;
mod recovery;
#[cfg(all(feature = "remote", unix))]
pub mod remote;
#[cfg(feature = "formats")]
mod report;
mod rows;
mod sample;
mod storage;
mod store;
mod table;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
#[doc(hidden)]
pub mod visible;

#[cfg(not(target_os = "linux"))]
pub use std::alloc::System as Allocator;

#[cfg(target_os = "linux")]
pub use allocator::Allocator;
pub use data::{Array, Attribute, Attributes, DType, Element, Field, Schema, Step, Steps, Value};
pub use database::{
    BackupOptions, CheckpointInfo, CompactOptions, Database, OpenOptions, RestoreOptions, Resumed,
};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "formats")]
pub use export::{Export, ExportSummary};
#[cfg(feature = "formats")]
pub use import::{Done, Import, ImportProgress, ImportSummary, LastRow, SourceSummary};
#[doc(hidden)]
pub use interrupt::with_interrupts;
pub use metrics::{Metrics, ServerMetrics, TableMetrics, Waits};
pub use process::close_inherited_files;
pub use read::Batch;
pub use recovery::{Damage, Findings, RecoveryOptions, salvage, verify};
#[cfg(feature = "formats")]
pub use report::ReportOptions;
pub use sample::{
    Batches, FramePad, GoalFrom, Hindsight, Mix, Prefetch, Sampler, SamplerOptions, SliceBy,
    Strategy, WindowPad,
};
pub use store::FORMAT_VERSION;
pub use table::{
    Autoreset, DefaultPriority, EndReason, EpisodeInfo, OnDiscontinuity, RateLimiter, Remover,
    Statistics, StatisticsOptions, Table, TableOptions,
};
