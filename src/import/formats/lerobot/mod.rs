use crate::error::{Result, bail};
use crate::import::options::Options;
use crate::import::source::{Opened, Outline};
use std::path::Path;
pub(super) fn open(_: &Path, _: Outline, _: &Options<'_>) -> Result<Opened> {
    bail!(InvalidInput, "LeRobot cannot be read")
}
