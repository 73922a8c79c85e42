//! Appending rows of any length, and choosing how many make a chunk.
//!
//! A chunk has each packet group of a video once, in the first row that needs it. The others lean on
//! that row. So a chunk can be read, dropped or salvaged without any other.

use std::ops::Range;

use super::{Column, Purpose};
use crate::model::image::{LABEL_BYTES, Label, label_of};

pub(super) const ITEM_CHUNK_BYTES: usize = 256 << 10;
pub(super) const ITEM_CHUNK_ROWS: usize = 4096;
/// For pixels that become files when they are written.
pub(super) const UNENCODED_CHUNK_BYTES: usize = 4 << 20;

/// A group that crosses a chunk's edge is stored twice, so a chunk should have many.
fn chunk_bytes_for(group_bytes: usize) -> usize {
    (256 * group_bytes).min(8 << 20).max((32 * group_bytes).min(256 << 20))
}

impl Column {
    /// The group of each frame of a video is in one of the `items`.
    pub fn push_items(&mut self, items: &[&[u8]], rows: Range<usize>) {
        for row in rows {
            match self.image_field.as_ref().and_then(|field| label_of(items[row], field)) {
                Some(label) => self.push_video_frame(label, items, row),
                None => self.push_item(items[row]),
            }
        }
    }

    pub fn push_item(&mut self, item: &[u8]) {
        if self.tail_rows == 0 && self.purpose == Purpose::Stage {
            // Growing by doubling would copy each item twice more.
            let likely = (self.rows_per_chunk * item.len()).min(self.item_chunk_bytes);
            self.tail.reserve(likely + likely / 8);
        }
        self.tail.push_item(item);
        self.count_item();
        if self.tail.bytes().len() >= self.item_chunk_bytes {
            self.seal_full_items();
        }
    }

    fn push_video_frame(&mut self, label: Label, items: &[&[u8]], row: usize) {
        if let Some((_, base)) = self.last_group.filter(|last| last.0 == label.group) {
            self.tail.push_leaning(&items[row][..LABEL_BYTES], self.tail_rows - base);
            return self.count_item();
        }
        let nearest = items[..=row].iter().rev().chain(&items[row..]).copied();
        let group = label.group_in(nearest).unwrap_or_default();
        self.item_chunk_bytes = self.item_chunk_bytes.max(chunk_bytes_for(group.len()));
        if self.tail_rows > 0 && self.tail.bytes().len() + group.len() > self.item_chunk_bytes {
            self.seal_full_items();
        }
        self.last_group = Some((label.group, self.tail_rows));
        self.tail.push_item(&label.with(group));
        self.count_item();
    }

    /// The length changes only when it is far off, since each change adds a directory run.
    fn count_item(&mut self) {
        self.tail_charge.set(self.tail.memory());
        self.tail_rows += 1;
        let (bytes, rows) = (self.tail.bytes().len(), self.tail_rows);
        if rows >= self.full_rows() && bytes >= self.item_chunk_bytes {
            self.seal_full_items();
        } else if rows >= self.full_rows() {
            if bytes < self.item_chunk_bytes / 16 {
                self.rows_per_chunk = (rows * 4).min(ITEM_CHUNK_ROWS);
            }
            self.seal();
        }
    }

    /// A staged tail is written once as a log, and again by the table that adopts it.
    pub fn seal_if_worth_a_chunk(&mut self) {
        if self.width.is_none() && self.tail.bytes().len() >= ITEM_CHUNK_BYTES {
            self.seal();
        }
    }

    fn seal_full_items(&mut self) {
        // Most videos have groups of two frames.
        let step = 1 + usize::from(self.last_group.is_some());
        self.rows_per_chunk = (self.tail_rows / 4).max(1).next_multiple_of(step);
        self.seal();
    }
}
