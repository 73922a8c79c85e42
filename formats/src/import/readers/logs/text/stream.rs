//! A file's text, with the line that has been reached.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use engine::model::{Error, Result, bail};
use flate2::read::MultiGzDecoder;

use crate::containers::{open_file, unicode};
use crate::errors::unreadable;

/// A row of CSV or a JSON object, which may be a batch of steps.
const MAX_RECORD_BYTES: usize = 128 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const START_BYTES: u64 = 4096;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub(super) fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

fn failed(cause: &io::Error, line: u64) -> Error {
    unicode::fault(cause, line)
        .unwrap_or_else(|| unreadable("gzip", cause).at(format!("line {line}")))
}

/// `line` is where the record starts.
pub(super) fn check_record_bytes(bytes: usize, line: u64) -> Result<()> {
    if bytes > MAX_RECORD_BYTES {
        bail!(
            InvalidInput,
            "line {line} starts a row that does not end within {MAX_RECORD_BYTES} bytes, which is \
             the limit"
        );
    }
    Ok(())
}

pub(super) struct TextStream {
    reader: BufReader<Box<dyn Read + Send>>,
    /// Of the next byte, counted from 1.
    pub line: u64,
    /// The bytes that have been taken from that line.
    pub indent: usize,
    last_byte: u8,
}

impl TextStream {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, open_file(path)?);
        let text: Box<dyn Read + Send> = match file.fill_buf()?.starts_with(GZIP_MAGIC) {
            true => Box::new(unicode::decoded(BufReader::new(MultiGzDecoder::new(file)))),
            false => Box::new(unicode::decoded(file)),
        };
        let reader = BufReader::with_capacity(BUFFER_BYTES, text);
        Ok(Self { reader, line: 1, indent: 0, last_byte: 0 })
    }

    /// Its first bytes, up to any fault, which is reported when its line is read.
    pub fn start(self) -> Vec<u8> {
        let mut start = Vec::new();
        _ = self.reader.take(START_BYTES).read_to_end(&mut start);
        start
    }

    /// The bytes that come next. None at the end.
    pub fn peek(&mut self) -> Result<&[u8]> {
        self.reader.fill_buf().map_err(|cause| failed(&cause, self.line))
    }

    /// Passes over some of the bytes that [`Self::peek`] has given.
    pub fn advance(&mut self, len: usize) {
        let taken = &self.reader.buffer()[..len];
        let Some((&last_byte, rest)) = taken.split_last() else { return };
        // Most rows have one line end, and a search that never stops early is vectorised.
        let has_several = rest.iter().fold(false, |any, &byte| any | is_line_end(byte));
        let mut line_start = None;
        for at in (if has_several { 0 } else { len - 1 }..len).filter(|&at| is_line_end(taken[at]))
        {
            let before = at.checked_sub(1).map_or(self.last_byte, |before| taken[before]);
            self.line += u64::from((before, taken[at]) != (b'\r', b'\n'));
            line_start = Some(at + 1);
        }
        self.indent = line_start.map_or(self.indent + len, |line_start| len - line_start);
        self.last_byte = last_byte;
        self.reader.consume(len);
    }

    /// Passes over empty lines. False if nothing else is left.
    pub fn skip_line_ends(&mut self) -> Result<bool> {
        loop {
            let buffer = self.peek()?;
            match buffer.iter().take_while(|&&byte| is_line_end(byte)).count() {
                0 => return Ok(!buffer.is_empty()),
                ends => self.advance(ends),
            }
        }
    }

    /// Appends bytes up to and including the one that `is_last`. False if the file ends first.
    pub fn take_until(
        &mut self,
        out: &mut Vec<u8>,
        mut is_last: impl FnMut(u8) -> bool,
    ) -> Result<bool> {
        let (first_line, start) = (self.line, out.len());
        loop {
            let buffer = self.peek()?;
            let last = buffer.iter().position(|&byte| is_last(byte));
            let len = last.map_or(buffer.len(), |last| last + 1);
            check_record_bytes(out.len() - start + len, first_line)?;
            out.extend_from_slice(&buffer[..len]);
            self.advance(len);
            if last.is_some() || len == 0 {
                return Ok(last.is_some());
            }
        }
    }
}
