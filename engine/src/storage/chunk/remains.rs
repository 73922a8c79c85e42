//! What is left of a damaged chunk.

use super::codec::StoredForm;
use super::listing::{entry_of, parts_in};
use super::{Blocks, Chunk, frames, split_item};
use crate::storage::store::BlobKey;

impl Chunk {
    /// The rows that any of `copies` still has, with blanks for the others, and which those are.
    /// A copy is an encoding and unchecked content.
    pub fn of_remains(
        key: BlobKey,
        copies: &[(u8, Vec<u8>)],
        (width, rows): (Option<usize>, usize),
    ) -> (Self, Vec<usize>) {
        let (mut chunk, mut lost) = (Self::new(width), Vec::new());
        for row in 0..rows {
            let found = copies.iter().find_map(|copy| sound_row((key, row), copy, (width, rows)));
            // Its base may be lost by its own entry alone.
            let base = |stored: &[u8]| row.checked_sub(split_item(stored).1?);
            let is_orphan = |stored: &[u8]| base(stored).is_some_and(|base| lost.contains(&base));
            let found = found.filter(|stored| width.is_some() || !is_orphan(stored));
            lost.extend(found.is_none().then_some(row));
            chunk.push_value(found.as_deref());
        }
        (chunk, lost)
    }
}

fn sound_row(
    (key, row): (BlobKey, usize),
    (encoding, content): &(u8, Vec<u8>),
    (width, rows): (Option<usize>, usize),
) -> Option<Vec<u8>> {
    match StoredForm::of(*encoding, width) {
        StoredForm::Whole => None,
        StoredForm::Blocks(width) => {
            let (blocks, mut found) = (Blocks::of(width), None);
            let stored = content.get(blocks.bytes_of(row..row + 1, rows))?;
            blocks.read((key, row..row + 1), stored, |_, bytes| found = Some(bytes.to_vec()));
            found
        }
        StoredForm::Listed { has_pairs } => {
            let [own, key_frame] = parts_in(content.get(entry_of(row, has_pairs))?)?;
            let bytes = content.get(own.bytes()).filter(|bytes| own.is((key, row), bytes))?;
            let Some(width) = width else {
                let is_base = |base: &[u8]| key_frame.is_base(key, base);
                let has_base =
                    own == key_frame || content.get(key_frame.bytes()).is_some_and(is_base);
                return has_base.then(|| bytes.into());
            };
            let key_frame =
                content.get(key_frame.bytes()).filter(|b| key_frame.is_key_frame(key, b))?;
            let mut out = vec![0; width];
            frames::rebuild(bytes, key_frame, &mut out).then_some(out)
        }
    }
}
