//! Reads an array of texts, byte strings or ragged values.

use std::ops::Range;

use engine::model::limits::MAX_VALUE_BYTES;
use engine::model::{Array, DType, Result, bail, memory};
use rust_hdf5::format::messages::datatype::fixed_string_content;
use rust_hdf5::{Complex64, DatatypeMessage, H5Dataset, Hdf5Error};

use super::unreadable;
use crate::containers::{RowReader, text};
use crate::errors;

pub(super) struct StringReader {
    dataset: H5Dataset,
    dtype: DType,
    /// 0 for strings of any length.
    width: usize,
    shape: Vec<u64>,
    /// The library reads byte strings only all at once.
    all: Option<Vec<Vec<u8>>>,
}

impl StringReader {
    pub fn new(dataset: H5Dataset, dtype: DType, width: usize, shape: Vec<u64>) -> Self {
        Self { dataset, dtype, width, shape, all: None }
    }

    /// Checks the lengths that texts claim. Any number of rows may point at one long text.
    fn check_lengths(&self, starts: &[u64], counts: &[u64]) -> Result<()> {
        // The library's only type of the size of such a pointer, whose first 32 bits are the length.
        if self.width > 0 || self.dataset.element_size() != size_of::<Complex64>() {
            return Ok(());
        }
        let pointers = match starts {
            [] => self.dataset.read_raw::<Complex64>(),
            _ => self.dataset.read_slice::<Complex64>(starts, counts),
        };
        let pointers = pointers.map_err(unreadable)?;
        let size = self.dtype.size().unwrap_or(1);
        let lengths = pointers.iter().map(|pointer| pointer.re.to_bits() as u32 as usize * size);
        if let Some(length) = lengths.clone().find(|&length| length > MAX_VALUE_BYTES) {
            let kind = if self.is_ragged() { "list" } else { "text" };
            bail!(InvalidInput, "a {kind} has {length} bytes; the limit is {MAX_VALUE_BYTES}");
        }
        // The library holds them as they are stored, as bytes and as text.
        memory::check(3 * lengths.sum::<usize>())
    }

    /// `None` where the library refuses a text for its characters. It does so even to UTF-8 that
    /// is marked as ASCII, as h5py marks all bytes.
    fn texts(&self, start: u64, count: usize) -> Result<Option<Vec<String>>> {
        let axes = self.shape.len();
        let (starts, counts) = (&[start][..axes], &[count as u64][..axes]);
        self.check_lengths(starts, counts)?;
        let texts = match axes {
            0 => self.dataset.read_strings(),
            _ => self.dataset.read_strings_slice(starts, counts),
        };
        match texts {
            Err(Hdf5Error::InvalidState(_)) => Ok(None),
            texts => texts.map(Some).map_err(unreadable),
        }
    }

    fn all_as_bytes(&self) -> Result<Vec<Vec<u8>>> {
        if let Ok(DatatypeMessage::FixedString { padding, .. }) = self.dataset.datatype() {
            let rows = self.shape.first().map_or(1, |&rows| rows as usize);
            memory::check(rows.saturating_mul(2 * self.width + size_of::<Vec<u8>>()))?;
            let padded = self.dataset.read_raw_bytes().map_err(unreadable)?;
            let content = |text| fixed_string_content(text, padding).unwrap_or(text).to_vec();
            return Ok(padded.chunks_exact(self.width).map(content).collect());
        }
        self.check_lengths(&[0][..self.shape.len()], &self.shape)?;
        let all = self.dataset.read_vlen_bytes().map_err(unreadable)?;
        let (dtype, size) = (self.dtype, self.dtype.size().unwrap_or(1));
        if let Some(row) = all.iter().position(|item| !item.len().is_multiple_of(size)) {
            bail!(InvalidInput, "row {row} is no whole number of {dtype}, so it is damaged");
        }
        Ok(all)
    }
}

impl RowReader for StringReader {
    fn is_ragged(&self) -> bool {
        self.dtype.size().is_some()
    }

    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let (is_text, items) = (self.dtype == DType::Text, &mut out.items_mut()[rows]);
        errors::contain("HDF5", || {
            if self.all.is_none() {
                if is_text && let Some(texts) = self.texts(start, items.len())? {
                    items.iter_mut().zip(texts).for_each(|(item, text)| *item = text.into());
                    return Ok(());
                }
                self.all = Some(self.all_as_bytes()?);
            }
            let stored = self.all.iter_mut().flatten().enumerate().skip(start as usize);
            for (item, (row, stored)) in items.iter_mut().zip(stored) {
                if is_text {
                    *item = text::checked(stored, || format!("row {row}"))?.into();
                } else {
                    std::mem::swap(item, stored);
                }
            }
            Ok(())
        })
    }
}
