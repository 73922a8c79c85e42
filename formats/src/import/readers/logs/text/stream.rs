//! A file's text, with the line that has been reached.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use engine::model::{Context, Error, Result, bail};
use flate2::read::MultiGzDecoder;

use crate::containers::open_file;
use crate::errors::unreadable;

/// A row of CSV or a JSON object, which may be a batch of steps.
const MAX_RECORD_BYTES: usize = 128 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const START_BYTES: u64 = 4096;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub(super) fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

/// Only gzip can find fault with the bytes.
fn failed(cause: io::Error) -> Error {
    unreadable("gzip", &cause)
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
        let mut file = BufReader::new(open_file(path)?);
        let bytes: Box<dyn Read + Send> = match file.fill_buf()?.starts_with(GZIP_MAGIC) {
            true => Box::new(MultiGzDecoder::new(file)),
            false => Box::new(file),
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let reader = BufReader::with_capacity(BUFFER_BYTES, Box::new(text) as _);
        Ok(Self { reader, line: 1, indent: 0, last_byte: 0 })
    }

    pub fn start(self) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        self.reader.take(START_BYTES).read_to_end(&mut start).map_err(failed)?;
        Ok(start)
    }

    /// Appends bytes up to and including the one that `is_last`. False if the file ends first.
    pub fn take_until(
        &mut self,
        out: &mut Vec<u8>,
        mut is_last: impl FnMut(u8) -> bool,
    ) -> Result<bool> {
        let (first_line, start) = (self.line, out.len());
        loop {
            let buffer =
                self.reader.fill_buf().map_err(failed).at(|| format!("line {}", self.line))?;
            let last = buffer.iter().position(|&byte| is_last(byte));
            let taken = &buffer[..last.map_or(buffer.len(), |last| last + 1)];
            let Some(&last_byte) = taken.last() else { return Ok(false) };
            if out.len() - start + taken.len() > MAX_RECORD_BYTES {
                bail!(
                    InvalidInput,
                    "line {first_line} starts a row that does not end within {MAX_RECORD_BYTES} \
                     bytes, which is the limit"
                );
            }
            let mut line_start = None;
            for (at, &byte) in taken.iter().enumerate().filter(|(_, byte)| is_line_end(**byte)) {
                let before = at.checked_sub(1).map_or(self.last_byte, |before| taken[before]);
                self.line += u64::from((before, byte) != (b'\r', b'\n'));
                line_start = Some(at + 1);
            }
            let len = taken.len();
            self.indent = line_start.map_or(self.indent + len, |line_start| len - line_start);
            self.last_byte = last_byte;
            out.extend_from_slice(taken);
            self.reader.consume(len);
            if last.is_some() {
                return Ok(true);
            }
        }
    }
}
