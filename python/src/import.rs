//! Imports, which Ctrl-C can interrupt.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pyo3::prelude::*;
use replaydb::{Import, ImportSummary, SourceSummary, Table};

use crate::arguments::Object;
use crate::errors::to_python;
use crate::schema::{record, to_fields};

/// How long a call may go on before Python's signal handlers get to run.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs the import on another thread, because only the caller's can run signal handlers.
pub fn run(
    py: Python<'_>,
    table: &Table,
    import: Import<'static>,
    is_dry: bool,
) -> PyResult<ImportSummary> {
    let (is_interrupted, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
    let caller = std::thread::current();
    let work = || {
        let import = import.on_progress(|_| match is_interrupted.load(Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        });
        let result =
            if is_dry { import.preview(Some(table)) } else { table.import_dataset(import) };
        is_done.store(true, Relaxed);
        caller.unpark();
        result
    };
    std::thread::scope(|scope| {
        let worker = std::thread::Builder::new().spawn_scoped(scope, work)?;
        let mut signalled = Ok(());
        while signalled.is_ok() && !is_done.load(Relaxed) && !worker.is_finished() {
            py.detach(|| std::thread::park_timeout(SIGNAL_INTERVAL));
            signalled = py.check_signals();
        }
        is_interrupted.store(signalled.is_err(), Relaxed);
        let result = py.detach(|| worker.join()).unwrap_or_else(|e| std::panic::resume_unwind(e));
        signalled.and_then(|()| result.map_err(to_python))
    })
}

/// Warns of each skipped source, as the command does.
pub fn report<'py>(py: Python<'py>, summary: &ImportSummary) -> PyResult<Object<'py>> {
    let source = |source: &SourceSummary| {
        let SourceSummary { path, format, is_skipped, steps, episodes, splits, .. } = source;
        if *is_skipped {
            let notice = format!(
                "{}: skipped, since it is already in the table; again=True imports it anyway",
                path.display()
            );
            py.import("warnings")?.call_method1("warn", (notice,))?;
        }
        let (casts, left_out) = (&source.casts, &source.left_out);
        record(py, "ImportedSource")?
            .call1((path, format, is_skipped, steps, episodes, splits, casts, left_out))
    };
    let sources = summary.sources.iter().map(source).collect::<PyResult<Vec<_>>>()?;
    let (steps, episodes, fields) =
        (summary.steps(), summary.episodes(), to_fields(py, &summary.schema)?);
    record(py, "ImportSummary")?.call1((steps, episodes, summary.evicted_steps, fields, sources))
}
