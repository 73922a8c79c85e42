//! What a format gives the importer. A format knows files and nothing of storage.

use std::path::Path;

use crate::data::{Array, Field};
use crate::error::{Error, Result, error};

/// Blames the file, unless the operating system failed, after which the import can go on.
pub(crate) fn unreadable(container: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    let mut causes = std::iter::successors(Some(cause), |cause| cause.source());
    if causes.any(|cause| cause.downcast_ref().and_then(std::io::Error::raw_os_error).is_some()) {
        return error!(Io, "{cause}");
    }
    error!(InvalidInput, "cannot read it as {container}, so it may be cut off or damaged: {cause}")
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
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Outline {
    pub steps: u64,
    /// Includes flags, of any numeric type, and `next_` fields where the source has them.
    pub fields: Vec<Field>,
    /// Entries that are not imported, each with the reason.
    pub left_out: Vec<String>,
}

impl Outline {
    /// The decoded size of a step, with a guess for byte strings and text.
    pub fn step_bytes(&self) -> usize {
        self.fields.iter().map(|field| field.width().unwrap_or(256)).sum()
    }
}
