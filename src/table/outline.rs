//! Checking a write by its names, types and shapes alone.

use super::Table;
use crate::data::Steps;
use crate::database::Freshness;
use crate::error::Result;
use crate::rows::check_outline;

impl Table {
    /// For the bindings, which must copy some values to pass them: fails if a write of values like
    /// these would, by their shapes or their size. Each shape starts with `leading`, and the
    /// elements are not looked at.
    #[doc(hidden)]
    pub fn check_outline(&self, steps: &Steps<'_>, leading: &[usize]) -> Result<()> {
        self.read(Freshness::Latest, |state| {
            check_outline(state.rows.as_ref().map(|rows| &rows.layout), &steps.values, leading)
        })
    }
}
