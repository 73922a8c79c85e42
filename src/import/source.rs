//! What a format gives the importer. A format knows files and nothing of storage.

use std::path::Path;

use crate::data::{Array, Field};
use crate::error::{Error, Result, error};
use crate::panics;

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

/// One kind of dataset.
pub(crate) trait Format: Sync {
    /// The name that users pass to force this format.
    fn name(&self) -> &'static str;

    /// Whether the file at `path`, which starts with `head`, is of this kind.
    fn recognises(&self, path: &Path, head: &[u8]) -> bool;

    /// Reads and checks the headers, but no rows. The caller adds the path to errors.
    ///
    /// Beyond the rows asked for, the source keeps about `buffer_bytes` of decoded data at most.
    fn open(&self, path: &Path, buffer_bytes: usize) -> Result<Box<dyn Source>>;
}

/// An open dataset, read from front to back.
pub(crate) trait Source: Send {
    fn outline(&self) -> &Outline;

    /// Decodes `count` steps from `start` on, in the current rayon pool: an array for each field
    /// of the outline, with time as its leading axis.
    ///
    /// Each call starts where the last one ended. The first may start anywhere.
    fn read(&mut self, start: u64, count: usize) -> Result<Vec<Array>>;
}

/// What a source holds, in the names of our data model.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Outline {
    pub steps: u64,
    /// Includes flags, of any numeric type, and `next_` fields where the source has them.
    pub fields: Vec<Field>,
    /// Entries that are not imported, each with the reason.
    pub left_out: Vec<String>,
    /// The decoded size of a step, with a guess for strings whose width is not declared.
    pub step_bytes: usize,
    /// The most that one thread decodes at once, however few rows are asked for.
    pub chunk_bytes: usize,
}
