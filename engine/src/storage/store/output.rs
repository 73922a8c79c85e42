//! Joining a transaction's writes into few and large ones.

use std::sync::Arc;

use super::disk::Disk;
use crate::model::Result;

/// Writes end at multiples of this. The page cache then has them in huge pages, which are quicker
/// to fill and to sample from.
const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// The disk is set to work after each so many bytes, instead of idling until the sync.
const WRITEBACK_BYTES: u64 = 1 << 20;

pub(super) struct Output {
    disk: Arc<Disk>,
    /// Where `buffer` goes.
    start: u64,
    buffer: Vec<u8>,
    /// The end of the furthest write.
    end: u64,
    bytes_since_writeback: u64,
}

impl Output {
    pub fn new(disk: &Arc<Disk>) -> Self {
        Self { disk: disk.clone(), start: 0, buffer: Vec::new(), end: 0, bytes_since_writeback: 0 }
    }

    pub fn write(&mut self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let at = offset.checked_sub(self.start).map(|at| at as usize);
        if let Some(earlier) = at.and_then(|at| self.buffer.get_mut(at..at + bytes.len())) {
            earlier.copy_from_slice(bytes);
            return Ok(());
        }
        if at != Some(self.buffer.len()) {
            self.flush()?;
            self.start = offset;
        }
        while !bytes.is_empty() {
            let room =
                (HUGE_PAGE_BYTES - self.start % HUGE_PAGE_BYTES) as usize - self.buffer.len();
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.buffer.extend_from_slice(now);
            if now.len() == room {
                self.flush()?;
            }
            bytes = later;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if !self.buffer.is_empty() {
            self.disk.write(self.start, &self.buffer)?;
            self.start += self.buffer.len() as u64;
            self.end = self.end.max(self.start);
            self.bytes_since_writeback += self.buffer.len() as u64;
            self.buffer.clear();
        }
        if self.bytes_since_writeback >= WRITEBACK_BYTES {
            self.bytes_since_writeback = 0;
            self.disk.descriptor.start_writeback();
        }
        Ok(())
    }

    /// Returns the end of the furthest write.
    pub fn finish(mut self) -> Result<u64> {
        self.flush().map(|()| self.end)
    }
}
