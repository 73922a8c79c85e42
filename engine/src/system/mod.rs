//! The processor, the heap, the page cache and the process. Nothing here knows of replay.

#[cfg(target_os = "linux")]
pub mod allocator;
pub(crate) mod container;
pub(crate) mod cpu;
pub(crate) mod map;
pub(crate) mod page_cache;
pub mod panics;
pub mod process;
