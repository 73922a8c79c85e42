//! The largest inputs that are accepted. `docs/limits.md` lists them for users.

use super::error::{Result, bail};

pub const MAX_FIELDS: usize = 4096;
/// The arrays of a write or a batch: each field, its next value, the flags and what is computed.
pub const MAX_ARRAYS: usize = 2 * MAX_FIELDS + 8;
/// The axes of one field of one step.
pub const MAX_RANK: usize = 16;
const MAX_NAME_BYTES: usize = 1024;
/// One field of one step.
pub const MAX_VALUE_BYTES: usize = 256 << 20;
/// The tensors of one step, which is the least that a write or an import holds at once.
pub const MAX_STEP_BYTES: usize = 1 << 30;
/// Steps without an element in one write. They take room in the index, and none in a request.
pub const MAX_EMPTY_STEPS: usize = 1024;
/// The names and values of one episode's attributes.
pub const MAX_ATTRIBUTE_BYTES: usize = 16 << 20;
const MAX_IMAGE_SIDE: usize = 8192;
const MAX_BATCH_BYTES: u64 = 16 << 30;
/// Steps that one batch refers to: its size times the slice length and the stack depth.
pub const MAX_BATCH_STEPS: u64 = 1 << 27;
/// Ids in a list of episodes to choose from.
pub const MAX_CHOSEN_EPISODES: usize = 1 << 27;
/// The distance from a table's oldest step to its newest, which the index keeps in 32 bits.
pub const MAX_LIVE_STEPS: u64 = (1 << 32) - 2;
/// The arrays of one source file, with those that are left out. HDF5 may have some for each
/// episode, and a zipped Zarr store has a member for each chunk.
pub const MAX_SOURCE_ARRAYS: usize = 1 << 22;
pub const MAX_NPZ_ARRAYS: usize = 1 << 16;
/// A longer value that a source attaches to an episode, such as a scene's XML, is no attribute.
pub const MAX_SOURCE_ATTRIBUTE_BYTES: usize = 16 << 10;
/// A file that describes a dataset.
pub const MAX_SOURCE_METADATA_BYTES: u64 = 256 << 20;
/// One decoded chunk of a source file.
pub const MAX_SOURCE_CHUNK_BYTES: u64 = 4 << 30;

pub fn check_name(what: &str, name: &str) -> Result<()> {
    if name.is_empty() {
        bail!(InvalidInput, "a {what} name cannot be empty");
    }
    check_name_length(what, name, 0)
}

/// Checks the name of a field or of its next value, so that it can be copied and quoted.
#[inline]
pub fn check_array_name(name: &str) -> Result<()> {
    check_name_length("field", name, "next_".len())
}

#[inline]
fn check_name_length(what: &str, name: &str, prefix_bytes: usize) -> Result<()> {
    if name.len() > MAX_NAME_BYTES + prefix_bytes {
        let (start, len) = (&name[..name.floor_char_boundary(32)], name.len());
        bail!(
            InvalidInput,
            "the {what} name that starts with {start:?} has {len} bytes; the limit is \
             {MAX_NAME_BYTES}"
        );
    }
    Ok(())
}

/// Checks the number of arrays in a write, or of names in a list of them.
#[inline]
pub fn check_array_count(count: usize) -> Result<()> {
    if count > MAX_ARRAYS {
        bail!(InvalidInput, "there are more than {MAX_FIELDS} fields, which is the limit");
    }
    Ok(())
}

#[inline]
pub fn check_step_count(steps: u64) -> Result<()> {
    if steps > MAX_LIVE_STEPS {
        bail!(InvalidInput, "{steps} steps are over the limit of {MAX_LIVE_STEPS} in a table");
    }
    Ok(())
}

pub fn check_source_arrays(count: usize, limit: usize) -> Result<()> {
    if count > limit {
        bail!(InvalidInput, "it has {count} arrays; the limit is {limit}");
    }
    Ok(())
}

#[inline]
pub fn check_batch(samples: usize, steps: u64, bytes: u64) -> Result<()> {
    if steps > MAX_BATCH_STEPS || bytes > MAX_BATCH_BYTES {
        bail!(
            InvalidInput,
            "a batch of {samples} has {steps} steps in {bytes} bytes; the limits are \
             {MAX_BATCH_STEPS} and {MAX_BATCH_BYTES}"
        );
    }
    Ok(())
}

/// A height and a width that the field `name` is to be given.
pub fn check_image_size(name: &str, (height, width): (usize, usize)) -> Result<()> {
    check_array_name(name)?;
    if ![height, width].iter().all(|side| (1..=MAX_IMAGE_SIDE).contains(side)) {
        bail!(
            InvalidInput,
            "{name:?} cannot be resized to {height} x {width}; each must be from 1 to {MAX_IMAGE_SIDE}"
        );
    }
    Ok(())
}

pub fn check_exponent(name: &str, value: f64) -> Result<()> {
    if !(value.is_finite() && value >= 0.0) {
        bail!(InvalidInput, "{name} must be finite and not negative, not {value}");
    }
    Ok(())
}

#[inline]
pub fn is_valid_priority(priority: &f32) -> bool {
    (0.0..=f32::MAX).contains(priority)
}

pub(crate) fn first_invalid(priorities: &[f32]) -> Option<usize> {
    // The first pass has no early exit, so that it vectorises.
    let are_valid = priorities.iter().fold(true, |valid, p| valid & is_valid_priority(p));
    if are_valid { None } else { priorities.iter().position(|p| !is_valid_priority(p)) }
}

pub fn check_priorities(priorities: &[f32], count: usize, of_what: &str) -> Result<()> {
    if priorities.len() != count {
        bail!(InvalidInput, "there are {} priorities for {count} {of_what}", priorities.len());
    }
    let Some(position) = first_invalid(priorities) else { return Ok(()) };
    let priority = priorities[position];
    bail!(InvalidInput, "priority {position} is {priority}; it must be finite and not negative")
}
