//! What the long commands share: a bar, and stopping cleanly at a signal.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::ProgressStyle;
use indicatif::style::TemplateError;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A second signal exits at once, which is as safe as a kill.
pub fn catch_interrupts() -> Result<(), ctrlc::Error> {
    ctrlc::set_handler(|| {
        if IS_INTERRUPTED.swap(true, Relaxed) {
            std::process::exit(1);
        }
    })
}

pub fn unless_interrupted() -> ControlFlow<()> {
    if IS_INTERRUPTED.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

pub fn style() -> Result<ProgressStyle, TemplateError> {
    ProgressStyle::with_template("{msg:9} {wide_bar} {percent:>3}%  {eta} left")
}
