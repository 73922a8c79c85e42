//! D4RL's layout in NumPy's NPZ. A ZIP takes one member at a time, so each array is a scan.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use engine::model::{DType, Result, bail};
use zip::ZipWriter;

use super::d4rl::{self, MAX_MANIFEST_TEXT_BYTES};
use super::exported::Exported;
use super::layout::OutputColumn;
use crate::manifest::ARRAY_KEY;

/// What finding a row costs, in bytes of copying.
const WORK_PER_ROW: usize = 64;
/// Strings are refused if padding makes them both this large, and this many times larger.
const MAX_PADDED_BYTES: u64 = 1 << 30;
const MAX_PADDING_FACTOR: u64 = 100;
const ENDS_IN_NUL: &str = "NumPy cannot hold a string that ends in NUL; the format parquet can";

/// Returns the notes.
pub(super) fn write(table: &mut Exported<'_>, path: &Path) -> Result<Vec<String>> {
    let layout = d4rl::layout(table);
    let ((manifest, notes), columns) = (layout.describe(table)?, &layout.columns);
    let work = |column: &OutputColumn| (column.width().unwrap_or(0) + WORK_PER_ROW) as f64;
    let scans = |column: &OutputColumn| if column.width().is_some() { 1.0 } else { 2.0 };
    let total: f64 = columns.iter().map(|column| scans(column) * work(column)).sum();
    // All strings come first, so that a refusal does not follow a long wait.
    let measure = |column: &OutputColumn| match column.dtype.size() {
        Some(size) => Ok(size),
        None => longest_string(table, column, work(column) / total),
    };
    let item_sizes = columns.iter().map(measure).collect::<Result<Vec<_>>>()?;

    let mut zip = ZipWriter::new(BufWriter::new(File::create_new(path)?));
    let mut fill = || {
        for (column, &item_bytes) in columns.iter().zip(&item_sizes) {
            let shape = [&[table.steps() as usize], &column.shape[..]].concat();
            // Strings are mostly padding.
            let is_deflated = column.is_worth_deflating() || column.width().is_none();
            column.dtype.start_npy(&mut zip, &column.key, (&shape, item_bytes), is_deflated)?;
            table.scan(std::slice::from_ref(column), work(column) / total, |_, arrays, _| {
                Ok(arrays[0].write_npy_items(&mut zip, item_bytes)?)
            })?;
        }
        let json = manifest.to_json()?;
        match json.len() {
            len @ ..=MAX_MANIFEST_TEXT_BYTES => {
                DType::Bytes.start_npy(&mut zip, ARRAY_KEY, (&[], len), true)?
            }
            len => DType::U8.start_npy(&mut zip, ARRAY_KEY, (&[len], 1), true)?,
        }
        Ok(zip.write_all(json.as_bytes())?)
    };
    let filled: Result<()> = fill();
    let finished = zip.finish().map_err(io::Error::from).and_then(|mut file| file.flush());
    filled.and(finished.map_err(Into::into)).map(|()| notes)
}

/// The size that NumPy pads a column's strings to. Fails if they would not come out as they are.
fn longest_string(table: &mut Exported<'_>, column: &OutputColumn, share: f64) -> Result<usize> {
    let (mut longest, mut bytes, mut row) = (0, 0, 0u64);
    table.scan(std::slice::from_ref(column), share, |_, arrays, _| {
        longest = arrays[0].npy_item_bytes().max(longest);
        for item in arrays[0].items() {
            if item.ends_with(&[0]) {
                bail!(InvalidInput, "{}, row {row}: {ENDS_IN_NUL}", column.place());
            }
            (bytes, row) = (bytes + item.len() as u64, row + 1);
        }
        Ok(())
    })?;
    let padded = row * longest as u64;
    if padded > MAX_PADDED_BYTES.max(MAX_PADDING_FACTOR * bytes) {
        bail!(
            InvalidInput,
            "{}: NumPy pads strings to the longest, which makes {padded} bytes of {bytes}; the \
             formats d4rl and parquet do not",
            column.place()
        );
    }
    Ok(longest)
}
