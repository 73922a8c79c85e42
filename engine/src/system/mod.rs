//! The processor, the heap, the page cache, the process and FFmpeg. Nothing here knows of replay.

#[cfg(target_os = "linux")]
pub mod allocator;
pub(crate) mod container;
pub(crate) mod cpu;
pub mod ffmpeg;
pub(crate) mod map;
pub(crate) mod page_cache;
pub mod panics;
pub mod process;
