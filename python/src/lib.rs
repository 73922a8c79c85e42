//! `replaydb._native`: converts arguments, calls the library without the GIL, converts results.
//!
//! The doc comments of the classes and functions are their Python docstrings.

mod arguments;
mod arrow;
mod batch;
mod database;
mod embedded;
mod errors;
mod import;
mod input;
mod keywords;
mod lend;
mod recovery;
mod sampler;
mod sampler_options;
mod schema;
mod signals;
mod table;
mod table_options;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: replaydb::Allocator = replaydb::Allocator;

/// Runs the `replaydb` command.
#[pyfunction]
fn run_command(py: Python<'_>, program: Vec<OsString>, words: Vec<OsString>) -> u8 {
    py.detach(|| replaydb_cli::run(&program, &words))
}

/// Lets go of the files of the databases that a forked child has inherited.
#[pyfunction]
fn close_inherited_files() {
    replaydb::close_inherited_files();
}

/// Names the folder whose libraries decode video.
#[pyfunction]
fn look_for_ffmpeg_in(folder: PathBuf) {
    replaydb::look_for_ffmpeg_in(folder);
}

/// What `open` takes if it is given none.
#[pyfunction]
fn default_cache_bytes() -> usize {
    replaydb::OpenOptions::default_cache_bytes()
}

/// When a file was made, in nanoseconds, if its file system tells. Python's `stat` does not.
#[pyfunction]
fn file_birth(path: PathBuf) -> Option<u128> {
    Some(path.metadata().ok()?.created().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos())
}

/// Makes a file or a folder durable. On macOS, Python's `os.fsync` does not.
#[pyfunction]
fn sync(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    Ok(py.detach(|| std::fs::File::open(path)?.sync_all())?)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::arrow::{Scan, episode_stream};
    #[pymodule_export]
    use super::database::{Database, checkpoint_state, connect, is_address, open};
    #[pymodule_export]
    use super::recovery::{salvage, verify};
    #[pymodule_export]
    use super::sampler::{Batches, Mix, Sampler, mix};
    #[pymodule_export]
    use super::table::Table;
    #[pymodule_export]
    use super::{
        close_inherited_files, default_cache_bytes, file_birth, look_for_ffmpeg_in, run_command,
        sync,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
