//! From a list's numbers or strings to the rows of an array.

use std::io::Read;
use std::ops::Range;

use engine::model::limits::MAX_VALUE_BYTES;
use engine::model::{Array, Context, DType, Result, bail, cast, shape};

use super::example::{List, integers};
use crate::errors::unreadable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Encoding {
    /// As the list's own numbers or strings.
    None,
    /// A string of raw values for each step.
    Bytes,
    Zlib,
}

fn values_in(item: &[u8], encoding: Encoding) -> Box<dyn Read + '_> {
    match encoding {
        Encoding::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(item)),
        _ => Box::new(item),
    }
}

/// A ragged value, which is as long as its string.
pub(super) fn read_ragged(
    stored: &[u8],
    encoding: Encoding,
    entry_bytes: usize,
) -> Result<Vec<u8>> {
    let (values, mut item) = (values_in(stored, encoding), Vec::new());
    let read = values.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut item);
    match read.map_err(|cause| unreadable("its shape's values", &cause))? {
        len if len > MAX_VALUE_BYTES => {
            bail!(InvalidInput, "it is over the limit of {MAX_VALUE_BYTES} bytes a step")
        }
        len if !len.is_multiple_of(entry_bytes) => {
            bail!(
                InvalidInput,
                "it has {len} bytes, but its shape needs a multiple of {entry_bytes}"
            )
        }
        _ => Ok(item),
    }
}

pub(super) fn decode(
    list: &List<'_>,
    encoding: Encoding,
    out: &mut Array,
    rows: Range<usize>,
) -> Result<()> {
    let (dtype, size) = (out.dtype(), out.dtype().size().unwrap_or(0));
    match (list, encoding) {
        (List::Empty, _) => {}
        (List::Strings(items), _) if size == 0 => {
            for (row, item) in rows.clone().zip(items) {
                if dtype == DType::Text && str::from_utf8(item).is_err() {
                    bail!(InvalidInput, "step {}: its text is not UTF-8", row - rows.start);
                }
                out.set_row(row, item);
            }
        }
        (List::Strings(items), Encoding::Bytes | Encoding::Zlib) => {
            for (step, (row, item)) in rows.zip(items).enumerate() {
                if let Some(entry_bytes) = shape::entry_bytes(dtype, out.shape()) {
                    let item = read_ragged(item, encoding, entry_bytes);
                    out.items_mut()[row] = item.at(|| format!("step {step}"))?;
                    continue;
                }
                let (mut values, row) = (values_in(item, encoding), out.rows_mut(row..row + 1));
                let more = values.read_exact(row).and_then(|()| values.read(&mut [0]));
                let more = more.map_err(|cause| unreadable("its shape's values", &cause));
                if more.at(|| format!("step {step}"))? > 0 {
                    bail!(InvalidInput, "step {step}: it has more values than its shape");
                }
            }
        }
        (List::Floats(runs), Encoding::None) if dtype.is_float() => {
            let mut out = out.rows_mut(rows);
            for run in runs {
                let converted =
                    (dtype != DType::F32).then(|| cast::convert(run, DType::F32, dtype));
                let converted = converted.transpose()?;
                let bytes = converted.as_deref().unwrap_or(run);
                if let Some(out) = out.split_off_mut(..bytes.len()) {
                    out.copy_from_slice(bytes);
                }
            }
        }
        (List::Integers(runs), Encoding::None) if size > 0 && !dtype.is_float() => {
            let store = match size {
                1 => store_integers::<1>,
                2 => store_integers::<2>,
                4 => store_integers::<4>,
                _ => store_integers::<8>,
            };
            store(runs, dtype, out.rows_mut(rows))?;
        }
        _ => bail!(InvalidInput, "it is not stored as {dtype} would be"),
    }
    Ok(())
}

/// `out` has elements of `SIZE` bytes. A uint64 is stored by its bits, so any fits that.
fn store_integers<const SIZE: usize>(runs: &[&[u8]], dtype: DType, out: &mut [u8]) -> Result<()> {
    let unused = 64 - 8 * SIZE as u32;
    let fitting = match dtype {
        DType::Bool => 0..=1,
        DType::U8 | DType::U16 | DType::U32 => 0..=(u64::MAX >> unused) as i64,
        _ => i64::MIN >> unused..=i64::MAX >> unused,
    };
    for (value, out) in integers(runs).zip(out.as_chunks_mut::<SIZE>().0) {
        if !fitting.contains(&value) {
            bail!(InvalidInput, "{value} does not fit {dtype}");
        }
        out.copy_from_slice(&value.to_le_bytes()[..SIZE]);
    }
    Ok(())
}
