//! The text in a container, which must be valid as it is.

use std::fmt::Display;

use engine::model::{Error, Result, error};

/// The bytes that are quoted on each side of the first wrong one.
const QUOTED_BYTES: usize = 24;

/// `place` is the subject of the error's sentence.
pub(super) fn checked<P: Display>(bytes: &[u8], place: impl FnOnce() -> P) -> Result<&str> {
    str::from_utf8(bytes).map_err(|cause| {
        let at = cause.valid_up_to();
        let near = &bytes[at.saturating_sub(QUOTED_BYTES)..bytes.len().min(at + QUOTED_BYTES)];
        invalid(place(), format_args!("\"{}\"", near.escape_ascii()))
    })
}

pub(super) fn invalid(place: impl Display, quotation: impl Display) -> Error {
    error!(InvalidInput, "{place} is not valid UTF-8 ({quotation}); save it again as UTF-8")
}
