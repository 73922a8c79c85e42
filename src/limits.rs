//! The largest inputs that are accepted. `docs/guide.md` lists them for users.

use crate::error::{Result, bail};

pub(crate) const MAX_FIELDS: usize = 4096;
pub(crate) const MAX_RANK: usize = 16;
pub(crate) const MAX_NAME_BYTES: usize = 1024;
/// One field of one step.
pub(crate) const MAX_VALUE_BYTES: usize = 256 << 20;
pub(crate) const MAX_ATTRIBUTE_BYTES: usize = 16 << 20;
pub(crate) const MAX_BATCH_BYTES: u64 = 16 << 30;
/// Steps that one batch refers to: its size times the slice length and the stack depth.
pub(crate) const MAX_BATCH_STEPS: u64 = 1 << 27;
/// The distance from a table's oldest step to its newest, which the index keeps in 32 bits.
pub(crate) const MAX_LIVE_STEPS: u64 = (1 << 32) - 2;

pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    if name.is_empty() {
        bail!(InvalidInput, "a {what} name cannot be empty");
    }
    if name.len() > MAX_NAME_BYTES {
        bail!(
            InvalidInput,
            "a {what} name has {} bytes; the limit is {MAX_NAME_BYTES}",
            name.len()
        );
    }
    Ok(())
}
