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
//!
//! # Errors
//!
//! Every [`Error`] names the file, the place and the cause, and has an [`ErrorKind`]. Each call's
//! docs have the kinds that are its own. Besides those, any call can fail with `Closed`, any that
//! changes something with `ReadOnly`, and any that reads or writes the file with `Io`, `Corrupt` or
//! `OutOfMemory`.

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

#[cfg(feature = "testing")]
#[doc(hidden)]
pub use engine::testing;
pub use engine::{
    Allocator, Array, Attribute, Attributes, Autoreset, BackupOptions, Batch, Batches,
    CheckpointInfo, CompactOptions, DType, Damage, Database, DefaultPriority, Element, EndReason,
    EpisodeInfo, Error, ErrorKind, FORMAT_VERSION, Field, Findings, FramePad, GetOptions, Goal,
    GoalFrom, Hindsight, ImageFormat, Metrics, Mix, NonFinite, OnDiscontinuity, OpenOptions,
    Prefetch, RateLimiter, RecoveryOptions, Remover, RestoreOptions, Result, Resumed, Sampler,
    SamplerOptions, Scan, Schema, Selection, ServerMetrics, SliceBy, Statistics, StatisticsOptions,
    Step, Steps, Strategy, Table, TableMetrics, TableOptions, Value, Waits, WindowPad,
    close_inherited_files, salvage, verify,
};
// For the command and the bindings.
#[doc(hidden)]
pub use engine::model::{
    Shape, interrupt::with_interrupts, limits, memory, paths::refuse_address, visible,
};
#[doc(hidden)]
pub use engine::system::ffmpeg::look_in as look_for_ffmpeg_in;
#[cfg(feature = "formats")]
#[doc(hidden)]
pub use formats::lerobot_meta;
#[cfg(feature = "formats")]
pub use formats::{
    Axes, Done, Export, ExportSummary, Import, ImportProgress, ImportSummary, LastRow,
    ReportOptions, SourceSummary, episodes_to_arrow, scan_to_arrow,
};
#[cfg(all(feature = "remote", unix))]
#[doc(inline)]
pub use remote;
