//! Frames that are stored as image files.
//!
//! An item of an encoded field is its pixels if it has exactly their size, zeros if it is empty,
//! and otherwise a JPEG or PNG file.

#[cfg(feature = "images")]
mod codecs;

#[cfg(feature = "images")]
use codecs::decode;
#[cfg(feature = "images")]
pub use codecs::{check, encode_jpeg, field_of};

use rayon::prelude::*;

use super::array::Array;
use super::error::{Context, Result};
use super::schema::Field;

#[cfg(not(feature = "images"))]
fn decode(_: &[u8], _: &Field, _: &mut [u8]) -> Result<()> {
    crate::model::error::bail!(
        Unsupported,
        "it is stored as images, which need the Cargo feature `images`"
    )
}

/// Fills each array of pixels from its array of items, in the current rayon pool.
pub fn decode_all<'a>(
    arrays: impl Iterator<Item = (&'a Field, &'a Array, &'a mut Array)>,
) -> Result<()> {
    let mut frames = Vec::new();
    for (field, items, out) in arrays {
        let cells = out.bytes_mut().chunks_exact_mut(field.width().unwrap_or(1));
        frames.extend(items.items().iter().zip(cells).map(|(item, cell)| (field, item, cell)));
    }
    // Stacks and next values repeat frames, which are then decoded once.
    let identity = |frame: &(&'a Field, &'a Vec<u8>, _)| (frame.1.len(), &frame.0.name, frame.1);
    frames.sort_unstable_by_key(identity);
    let fill = |equal: &mut [(&Field, &Vec<u8>, &mut [u8])]| {
        let [(field, item, first), others @ ..] = equal else { return Ok(()) };
        match item.len() {
            0 => first.fill(0),
            len if len == first.len() => first.copy_from_slice(item),
            _ => decode(item, field, first).at(|| format!("field {:?}", field.name))?,
        }
        others.iter_mut().for_each(|other| other.2.copy_from_slice(first));
        Ok(())
    };
    let groups: Vec<_> = frames.chunk_by_mut(|a, b| identity(a) == identity(b)).collect();
    let results: Vec<Result<()>> = groups.into_par_iter().with_max_len(4).map(fill).collect();
    results.into_iter().collect()
}
