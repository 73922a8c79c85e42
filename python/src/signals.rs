//! Long calls that Ctrl-C can interrupt.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pyo3::prelude::*;

use crate::errors::to_python;

/// How long a call may go on before Python's signal handlers get to run.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Breaks once a signal handler has raised.
pub type GoOn<'a> = &'a (dyn Fn() -> ControlFlow<()> + Sync);

/// Runs `work` on another thread, because only the caller's can run signal handlers.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(GoOn<'_>) -> replaydb::Result<T> + Send,
) -> PyResult<T> {
    let (is_interrupted, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
    let caller = std::thread::current();
    let run = || {
        let result = work(&|| match is_interrupted.load(Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        });
        is_done.store(true, Relaxed);
        caller.unpark();
        result
    };
    std::thread::scope(|scope| {
        let worker = std::thread::Builder::new().spawn_scoped(scope, run)?;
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
