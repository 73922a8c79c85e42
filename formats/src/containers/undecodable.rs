//! An array whose codec we lack. Its shape is known, and it is an error only if it is to be read.

use std::ops::Range;

use engine::model::{Array, DType, Result, bail};

use super::{ArrayReader, RowReader};

pub(super) const REMEDY: &str =
    "--exclude leaves the array out, or save it again with gzip, Zstandard or Blosc";

struct Undecodable(String);

impl RowReader for Undecodable {
    fn check_codecs(&self) -> Result<()> {
        bail!(InvalidInput, "it is stored with {}, which cannot be read; {REMEDY}", self.0)
    }

    fn read(&mut self, _: u64, _: &mut Array, _: Range<usize>) -> Result<()> {
        self.check_codecs()
    }
}

impl ArrayReader {
    pub(super) fn undecodable(name: String, dtype: DType, shape: Vec<u64>, codec: &str) -> Self {
        let reader = Box::new(Undecodable(codec.into()));
        Self { name, dtype, shape, reader, string_bytes: 0, chunk_bytes: 0 }
    }
}
