//! A column of single bytes, used as a log that is read from a moving start to its end.

use std::sync::Arc;

use super::outbox::Outbox;
use super::{Column, Purpose};
use crate::model::{Result, bail};
use crate::storage::shared::Storage;
use crate::storage::store::Snapshot;
use crate::storage::store::records::LogRecord;

pub(crate) struct Log {
    bytes: Column,
    start: u64,
}

impl Log {
    pub fn new(storage: &Arc<Storage>) -> Self {
        Self { bytes: Column::new(storage, Some(1), Purpose::Log), start: 0 }
    }

    pub fn with_spare(self) -> Self {
        Self { bytes: self.bytes.with_spare(), ..self }
    }

    pub fn end(&self) -> u64 {
        self.bytes.rows().end
    }

    /// The bytes that are not obsolete.
    pub fn len(&self) -> u64 {
        self.end() - self.start
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.push_rows(bytes.len(), bytes);
    }

    /// Adds numbers in LEB128.
    #[inline]
    pub fn push_numbers<const N: usize>(&mut self, numbers: [u64; N]) {
        let mut encoded = [[0; 10]; N];
        let (encoded, mut len) = (encoded.as_flattened_mut(), 0);
        for mut number in numbers {
            while number >= 0x80 {
                encoded[len] = number as u8 | 0x80;
                (number, len) = (number >> 7, len + 1);
            }
            encoded[len] = number as u8;
            len += 1;
        }
        self.push(&encoded[..len]);
    }

    /// Declares what lies before `offset` obsolete.
    pub fn start_at(&mut self, offset: u64) {
        self.start = offset;
        self.bytes.drop_before(offset);
    }

    pub fn seal_if_long(&mut self) {
        self.bytes.seal_if_long();
    }

    pub fn seal_early(&mut self) {
        self.bytes.seal_early();
    }

    pub fn spill(&mut self, outbox: &mut Outbox) {
        self.bytes.spill(outbox);
    }

    pub fn capture(&mut self, outbox: &mut Outbox) -> LogRecord {
        LogRecord { bytes: self.bytes.capture(outbox), start: self.start }
    }

    /// Moves on to `record`, and returns a reader of what is new and not obsolete.
    pub fn catch_up<'a>(
        &'a mut self,
        record: &LogRecord,
        snapshot: &'a Snapshot<'a>,
    ) -> Result<LogReader<'a>> {
        let offset = self.end().max(record.start);
        self.bytes.catch_up(&record.bytes, snapshot)?;
        self.start = record.start;
        let held = self.bytes.rows();
        if !(held.start..=held.end).contains(&offset) {
            bail!(Corrupt, "a log holds bytes {held:?}, but is needed from {offset}");
        }
        Ok(LogReader { column: &self.bytes, snapshot, buffer: Vec::new(), used: 0, offset })
    }
}

pub(crate) struct LogReader<'a> {
    column: &'a Column,
    snapshot: &'a Snapshot<'a>,
    buffer: Vec<u8>,
    used: usize,
    /// Where in the log `buffer` starts.
    offset: u64,
}

impl LogReader<'_> {
    pub fn position(&self) -> u64 {
        self.offset + self.used as u64
    }

    pub fn is_at_end(&self) -> bool {
        self.position() == self.column.rows().end
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&[u8]> {
        while self.buffer.len() - self.used < len {
            self.read_more()?;
        }
        self.used += len;
        Ok(&self.buffer[self.used - len..self.used])
    }

    #[inline]
    pub fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        bail!(Corrupt, "a log has a malformed number before byte {}", self.position())
    }

    #[cold]
    fn read_more(&mut self) -> Result<()> {
        self.offset = self.position();
        self.buffer.drain(..std::mem::take(&mut self.used));
        let (column, from) = (self.column, self.offset + self.buffer.len() as u64);
        if from >= column.rows().end {
            bail!(Corrupt, "a log ends inside an entry, at byte {from}");
        }
        self.buffer.append(&mut column.bytes_from(from, self.snapshot)?);
        Ok(())
    }
}
