//! Which error is reported, and whom it blames.

use engine::model::{Error, Result, error};
use engine::system::panics;
use rayon::prelude::*;

/// Blames the file, unless the operating system failed, after which the import can go on.
pub(crate) fn unreadable(container: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    let mut causes = std::iter::successors(Some(cause), |cause| cause.source());
    if causes.any(|cause| cause.downcast_ref().and_then(std::io::Error::raw_os_error).is_some()) {
        return error!(Io, "{cause}");
    }
    error!(InvalidInput, "cannot read it as {container}, so it may be cut off or damaged: {cause}")
}

/// Runs a library's parser, which may panic on a file that it does not expect. What it was working
/// on is dropped with the error.
pub(crate) fn contain<T>(container: &str, parse: impl FnOnce() -> Result<T>) -> Result<T> {
    panics::caught(parse)
        .unwrap_or_else(|cause| Err(unreadable(container, &std::io::Error::other(cause))))
}

/// Names the part at fault. One that is the whole dataset has no name.
pub(crate) fn in_part(name: &str, error: Error) -> Error {
    if name.is_empty() { error } else { error.at(name) }
}

/// Collects results so that the error is the first in their order, whichever thread was fastest.
pub(crate) fn in_order<T: Send>(all: impl ParallelIterator<Item = Result<T>>) -> Result<Vec<T>> {
    all.collect::<Vec<_>>().into_iter().collect()
}
