//! replaydb beside bare in-memory versions of the same work. `docs/performance.md` has the method.
//!
//! `cargo bench` runs everything, and `cargo bench -- uniform slices` only what it names.

mod bare;
mod measure;
mod sampling;
mod sequences;
mod slices;
mod vectors;

use std::path::Path;

#[global_allocator]
static ALLOCATOR: replaydb::Allocator = replaydb::Allocator;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Benchmark = fn(&Path) -> Outcome;

const BENCHMARKS: [(&str, Benchmark); 5] = [
    ("uniform", sampling::uniform),
    ("prioritized", sampling::prioritized),
    ("slices", slices::run),
    ("windows", sequences::windows),
    ("state", sequences::state),
];

fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` also runs this, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let chosen: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with("--")).collect();
    if let Some(unknown) = chosen.iter().find(|&&name| BENCHMARKS.iter().all(|b| b.0 != name)) {
        return Err(format!("no benchmark {unknown:?}, only {:?}", BENCHMARKS.map(|b| b.0)).into());
    }
    for (name, run) in BENCHMARKS {
        if chosen.is_empty() || chosen.iter().any(|&chosen| chosen == name) {
            println!("\n{name}");
            // Not the system's temporary folder, which may be in memory.
            run(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?.path())?;
        }
    }
    Ok(())
}
