//! The formats that can be imported. To add one, implement [`Format`] in a module and list it.

mod d4rl;
mod hdf5;
mod npz;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::source::Format;
use crate::error::{Result, bail, error};

/// NPZ comes first, since an archive may hold HDF5's signature where a user block would end.
const FORMATS: [&dyn Format; 2] = [&npz::FlatNpz, &hdf5::D4rlHdf5];
/// The files that are taken from a folder.
pub(super) const EXTENSIONS: [&str; 3] = ["h5", "hdf5", "npz"];
const HEAD_BYTES: u64 = 512;

fn names() -> String {
    FORMATS.map(Format::name).join(", ")
}

pub(super) fn by_name(name: &str) -> Result<&'static dyn Format> {
    let format = FORMATS.into_iter().find(|format| format.name().eq_ignore_ascii_case(name));
    format.ok_or_else(|| error!(InvalidInput, "there is no format {name:?}, only {}", names()))
}

/// Recognises a file by its content, unless a format is `forced`.
pub(super) fn of(path: &Path, forced: Option<&'static dyn Format>) -> Result<&'static dyn Format> {
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.is_empty() {
        bail!(InvalidInput, "the file is empty");
    }
    if head.starts_with(b"version https://git-lfs") {
        bail!(
            InvalidInput,
            "this is a Git LFS pointer, not the data; fetch it with `git lfs pull`"
        );
    }
    forced
        .or_else(|| FORMATS.into_iter().find(|format| format.recognises(path, &head)))
        .ok_or_else(|| error!(InvalidInput, "its content is not of a known format ({})", names()))
}
