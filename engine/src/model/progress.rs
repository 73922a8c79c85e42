//! How a long call tells its caller where it is, and is stopped by it.

use std::ops::ControlFlow;

use super::error::{Result, bail};

/// Takes the share that is done, and fails if the caller wants to stop.
pub type Advance<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

#[derive(Default)]
pub struct Progress<'a>(Option<Box<dyn FnMut(f64) -> ControlFlow<()> + 'a>>);

impl<'a> Progress<'a> {
    pub fn new(report: impl FnMut(f64) -> ControlFlow<()> + 'a) -> Self {
        Self(Some(Box::new(report)))
    }

    /// Fails if the caller wants to stop.
    pub fn report(&mut self, share: f64) -> Result<()> {
        if self.0.as_mut().is_some_and(|report| report(share).is_break()) {
            bail!(Interrupted, "interrupted");
        }
        Ok(())
    }
}
