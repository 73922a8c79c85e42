//! Format 1, in which the file is redb's and has every blob in its trees: reading it as it is, and
//! upgrading it.

mod records;
mod trees;
mod upgrade;

pub(super) use records::{CheckpointRecord, RootRecord, checkpoint, root};
pub(crate) use records::{MARK_OF_A_CLOSED_FILE, MARK_OF_A_CRASHED_FILE, UNKNOWN_RESUME_POINT};
pub(super) use trees::{Trees, contents, is_format_1};
pub(crate) use upgrade::Recoder;
pub(super) use upgrade::upgrade;
