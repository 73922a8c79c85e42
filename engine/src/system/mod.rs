//! The processor, the heap and the process. Nothing here knows of replay.

#[cfg(target_os = "linux")]
pub mod allocator;
pub(crate) mod cpu;
pub mod panics;
pub mod process;
