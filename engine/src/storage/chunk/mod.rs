//! A run of one column's rows, in a form with random access.

mod blocks;
mod codec;
mod frames;
mod listing;
mod remains;

pub(crate) use blocks::Blocks;
pub(crate) use codec::{StoredForm, decode_bytes, encode_bytes};
pub(crate) use frames::rebuild as rebuild_frame;
pub(crate) use listing::{Part, entry_of, parts_in};

use std::collections::BTreeSet;

use crate::model::{Array, Result, bail};
use crate::system::cpu::{prefetch, prefetch_bytes};

/// Narrower rows are not worth a bitmap each.
pub const WIDE_ROW_BYTES: usize = 512;
const MAX_ROWS: u32 = 1 << 16;
/// Unless a single row is larger.
const MAX_BYTES: usize = 8 << 20;
const LEANS: u32 = 1 << 31;
/// The usual depth of a stack.
const KEY_FRAME_PARTS: usize = 4;
const LONGEST_PREFETCH_BYTES: usize = 2 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    bytes: Vec<u8>,
    /// Where each row starts; empty for plain rows.
    offsets: Vec<u32>,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    /// Rows of this width, one after another.
    Plain(usize),
    /// Rows of this width, as key frames and differences.
    Frames(usize),
    /// Each row after its 32-bit length. One that *leans* on an earlier row, its *base*, has
    /// [`LEANS`] set in that, and starts with their distance.
    Items,
}

impl Chunk {
    /// An empty chunk that rows can be added to. Rows of any length have no `width`.
    pub fn new(width: Option<usize>) -> Self {
        let form = width.map_or(Form::Items, Form::Plain);
        Self { bytes: Vec::new(), offsets: Vec::new(), form }
    }

    /// Rows of zeros, or empty ones.
    pub fn blank(width: Option<usize>, rows: usize) -> Self {
        let mut chunk = Self::new(width);
        (0..rows).for_each(|_| chunk.push_value(None));
        chunk
    }

    /// The same rows, plain, with blanks for those that `keeps` turns down.
    pub fn with_only(&self, keeps: impl Fn(usize) -> bool) -> Self {
        let (mut chunk, mut value) = (Self::new(self.width()), vec![0; self.width().unwrap_or(0)]);
        let kept = (0..self.rows()).filter(|&row| keeps(row));
        let bases = BTreeSet::from_iter(kept.filter_map(|row| self.base_of(row)));
        for row in 0..self.rows() {
            self.copy_row(row, 0, &mut value);
            let value = if self.form == Form::Items { self.stored_row(row) } else { &value };
            chunk.push_value((keeps(row) || bases.contains(&row)).then_some(value));
        }
        chunk
    }

    /// The same items, but for those that `replace` gives another for.
    pub fn with_items(&self, replace: impl Fn(&[u8]) -> Result<Option<Vec<u8>>>) -> Result<Self> {
        let mut chunk = Self::new(None);
        for row in 0..self.rows() {
            match replace(self.item(row))? {
                Some(item) => chunk.push_item(&item),
                None => chunk.push_value(Some(self.stored_row(row))),
            }
        }
        chunk.shrink_to_fit();
        Ok(chunk)
    }

    /// Adds a plain row, an item as it is stored, or a blank.
    fn push_value(&mut self, value: Option<&[u8]>) {
        match (self.width(), value) {
            (None, None) => self.push_item(&[]),
            (None, Some(stored)) => {
                self.offsets.push(self.bytes.len() as u32);
                self.push_bytes(stored);
            }
            (Some(_), Some(row)) => self.push_bytes(row),
            (Some(width), None) => self.bytes.resize(self.bytes.len() + width, 0),
        }
    }

    /// `None` for rows of any length.
    pub fn width(&self) -> Option<usize> {
        match self.form {
            Form::Plain(width) | Form::Frames(width) => Some(width),
            Form::Items => None,
        }
    }

    /// Whether any column would make a chunk this long.
    pub fn can_hold(width: Option<usize>, rows: u32) -> bool {
        rows <= 1 || (rows <= MAX_ROWS && rows as usize * width.unwrap_or(0) <= MAX_BYTES)
    }

    pub fn rows(&self) -> usize {
        match self.form {
            Form::Plain(width) => self.bytes.len() / width,
            Form::Frames(_) | Form::Items => self.offsets.len(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + 4 * self.offsets.capacity()
    }

    pub fn reserve(&mut self, total_bytes: usize) {
        self.bytes.reserve_exact(total_bytes.saturating_sub(self.bytes.len()));
    }

    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.offsets.shrink_to_fit();
    }

    /// Adds bytes to plain rows.
    #[inline]
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Adds bytes to plain rows, for the caller to fill in.
    pub fn push_zeros(&mut self, len: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        &mut self.bytes[start..]
    }

    pub fn push_item(&mut self, item: &[u8]) {
        self.offsets.push(self.bytes.len() as u32);
        self.bytes.extend_from_slice(&(item.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(item);
    }

    /// Adds an item that leans on the one `distance` rows before it.
    pub fn push_leaning(&mut self, item: &[u8], distance: usize) {
        let words = [LEANS | (size_of::<u32>() + item.len()) as u32, distance as u32];
        self.push_value(Some(bytemuck::bytes_of(&words)));
        self.push_bytes(item);
    }

    /// Adds rows given as [`Self::bytes`] holds them.
    pub fn push_stored(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        self.index_from(start)
    }

    /// Checks the rows from byte `start` on, and notes where each begins.
    fn index_from(&mut self, mut start: usize) -> Result<()> {
        match self.form {
            Form::Plain(width) if self.bytes.len().is_multiple_of(width) => {}
            Form::Plain(_) => bail!(Corrupt, "it ends inside a row"),
            Form::Frames(width) => self.offsets = frames::index(&self.bytes, width)?,
            Form::Items => {
                while let Some(len) = self.bytes.get(start..).and_then(<[u8]>::first_chunk) {
                    self.offsets.push(start as u32);
                    start += 4 + (u32::from_le_bytes(*len) & !LEANS) as usize;
                }
                if start != self.bytes.len() {
                    bail!(Corrupt, "it ends inside a row");
                }
            }
        }
        Ok(())
    }

    pub fn item(&self, row: usize) -> &[u8] {
        split_item(self.stored_row(row)).0
    }

    fn base_of(&self, row: usize) -> Option<usize> {
        let distance = (self.form == Form::Items).then(|| split_item(self.stored_row(row)).1)??;
        row.checked_sub(distance)
    }

    /// Sets a row of `out`, which has items.
    #[inline]
    pub fn copy_item(&self, row: usize, (out, index): (&mut Array, usize)) {
        out.set_item(index, self.item(row), self.base_of(row).map(|base| self.item(base)));
    }

    /// An item with its length, or a frame as it is encoded.
    fn stored_row(&self, row: usize) -> &[u8] {
        let end = self.offsets.get(row + 1).map_or(self.bytes.len(), |&end| end as usize);
        &self.bytes[self.offsets[row] as usize..end]
    }

    /// Fills `out` from byte `offset` of a fixed-width row. Frames are only ever read whole.
    pub fn copy_row(&self, row: usize, offset: usize, out: &mut [u8]) {
        match self.form {
            Form::Plain(width) => {
                out.copy_from_slice(&self.bytes[row * width + offset..][..out.len()]);
            }
            Form::Frames(_) => frames::copy(&self.bytes, &self.offsets, row, out),
            Form::Items => {}
        }
    }

    /// Starts loading what tells where a wide row's bytes are, and the first of those.
    #[inline]
    pub fn prefetch_start(&self, row: usize) {
        let bytes = match self.form {
            Form::Plain(width) => &self.bytes[row * width..],
            Form::Frames(_) => frames::key_of(&self.bytes, &self.offsets, row),
            Form::Items => self.item(row),
        };
        bytes.iter().take(1).for_each(prefetch);
    }

    /// Starts loading a wide row. Of its key frame it loads a part, and leaves the others to the
    /// rest of its stack, since the processor drops most of a longer burst.
    #[inline]
    pub fn prefetch_row(&self, row: usize) {
        let own = match self.form {
            Form::Plain(width) => &self.bytes[row * width..][..width],
            Form::Items => self.stored_row(row),
            Form::Frames(width) => {
                let key = &frames::key_of(&self.bytes, &self.offsets, row)[..width];
                let part = &key[row % KEY_FRAME_PARTS * width / KEY_FRAME_PARTS..];
                prefetch_bytes(&part[..(width / KEY_FRAME_PARTS).min(LONGEST_PREFETCH_BYTES)]);
                self.stored_row(row)
            }
        };
        prefetch_bytes(&own[..own.len().min(LONGEST_PREFETCH_BYTES)]);
    }

    pub fn is_frames(&self) -> bool {
        matches!(self.form, Form::Frames(_))
    }

    /// The same rows as key frames and differences, if that at least halves them.
    pub fn to_frames(&self) -> Option<Self> {
        let Form::Plain(width @ WIDE_ROW_BYTES..) = self.form else { return None };
        let (bytes, offsets) = frames::encode(&self.bytes, width, self.bytes.len() / 2)?;
        Some(Self { bytes, offsets, form: Form::Frames(width) })
    }
}

/// A stored item's bytes, and the distance to its base if it has one.
#[inline]
pub(crate) fn split_item(stored: &[u8]) -> (&[u8], Option<usize>) {
    let word = |at: usize| Some(u32::from_le_bytes(*stored.get(at..)?.first_chunk()?));
    match word(0).filter(|len| len & LEANS != 0).and_then(|_| word(4)) {
        Some(distance) => (&stored[8..], Some(distance as usize)),
        None => (stored.get(4..).unwrap_or_default(), None),
    }
}
