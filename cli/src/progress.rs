//! What the long commands share: a bar, and stopping cleanly at a signal.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::style::TemplateError;
use indicatif::{ProgressBar, ProgressStyle};

const TICKS: u64 = 1000;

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
    ProgressStyle::with_template("{msg:9} {wide_bar} {percent:>3}%  {eta} left{prefix}")
}

/// A bar for a share of the work, which goes when this is dropped.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new(activity: &'static str) -> Result<Self, TemplateError> {
        Ok(Self(ProgressBar::new(TICKS).with_style(style()?).with_message(activity)))
    }

    pub fn show(&self, share: f64) {
        self.0.set_position((share * TICKS as f64) as u64);
    }

    /// As [`Self::show`], for a call that a signal is to stop.
    pub fn follow(&self, share: f64) -> ControlFlow<()> {
        self.show(share);
        unless_interrupted()
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
