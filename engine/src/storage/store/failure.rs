//! redb's errors and panics, as our errors.

use std::io;

use crate::model::{Error, Result, error};
use crate::system::panics;

/// Not a `From`, which would make redb's types part of the public API.
pub(super) fn explain(error: impl Into<redb::Error>) -> Error {
    match error.into() {
        redb::Error::DatabaseAlreadyOpen => error!(
            Locked,
            "another process has it open for writing, and a database has one writer at a time; stop \
             that one, open it read-only, or write through `replaydb serve`"
        ),
        redb::Error::TransactionInProgress => {
            error!(Locked, "a long read, such as a backup, is under way; try again when it is done")
        }
        redb::Error::Io(error) => explain_io(error),
        redb::Error::PreviousIo | redb::Error::DatabaseClosed => {
            error!(Io, "another read or write failed, or the file was closed, at the same time")
        }
        redb::Error::Corrupted(cause) => error!(Corrupt, "the file is damaged or cut off: {cause}"),
        other @ (redb::Error::UpgradeRequired(_) | redb::Error::LockPoisoned(_)) => {
            error!(Corrupt, "the file is damaged: {other}")
        }
        other => error!(Io, "{other}"),
    }
}

pub(super) fn explain_io(error: impl Into<io::Error>) -> Error {
    match error.into() {
        error if error.kind() == io::ErrorKind::UnexpectedEof => {
            error!(Corrupt, "the file is cut off")
        }
        error => error.into(),
    }
}

/// redb trusts its pages, and can panic on a damaged one.
pub(super) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panics::caught(work)
        .unwrap_or_else(|cause| Err(error!(Corrupt, "a page of the file is damaged ({cause})")))
}
