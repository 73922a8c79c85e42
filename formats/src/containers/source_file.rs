//! The one way in which a source's files are opened.

use std::io;
use std::path::Path;

/// Only read it, and seek in it.
pub(crate) type SourceFile = std::fs::File;

pub(crate) fn open_file(path: &Path) -> io::Result<SourceFile> {
    SourceFile::open(path)
}
