//! TFRecord: each record is a length, its checksum, a payload and the payload's checksum.

use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::{ControlFlow, Range};
use std::path::Path;

use engine::model::{Result, bail, memory};
use xxhash_rust::xxh3::Xxh3;

use crate::containers::head;
use crate::containers::{SourceFile, open_file};

const HEADER_BYTES: u64 = 12;
pub(super) const FOOTER_BYTES: u64 = 4;
/// That of a protocol buffer.
const MAX_RECORD_BYTES: u64 = 2 << 30;

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The payload's length, if these bytes start a record.
pub(super) fn length(header: &[u8]) -> Option<u64> {
    let (length, rest) = header.split_first_chunk()?;
    rest.starts_with(&checksum(length)).then(|| u64::from_le_bytes(*length))
}

/// For reading a little here and there.
pub(super) fn open(path: &Path) -> Result<BufReader<SourceFile>> {
    Ok(BufReader::with_capacity(1 << 10, open_file(path)?))
}

/// Where each payload is, and a hash of their lengths and checksums, found without reading them.
/// `visit` may read in each, and can make it the last.
pub(super) fn walk(
    path: &Path,
    mut visit: impl FnMut(&mut BufReader<SourceFile>, &Range<u64>) -> Result<ControlFlow<()>>,
) -> Result<(Vec<Range<u64>>, u128)> {
    let file_bytes = path.metadata()?.len();
    if file_bytes > 0 {
        head(path)?;
    }
    let mut file = open(path)?;
    let (mut records, mut hash, mut offset) = (Vec::new(), Xxh3::new(), 0);
    while offset < file_bytes {
        let (number, left) = (records.len(), file_bytes - offset);
        let (mut header, mut footer) = ([0; HEADER_BYTES as usize], [0; FOOTER_BYTES as usize]);
        let room = left.checked_sub(HEADER_BYTES + FOOTER_BYTES);
        let len =
            room.map(|_| file.read_exact(&mut header).map(|()| length(&header))).transpose()?;
        let len = match len {
            Some(None) => bail!(
                InvalidInput,
                "record {number}, at byte {offset}: its length's checksum does not match, so the file is damaged"
            ),
            Some(Some(len)) if Some(len) <= room => len,
            _ => bail!(InvalidInput, "record {number}, at byte {offset}: the file is cut off"),
        };
        if len > MAX_RECORD_BYTES {
            bail!(InvalidInput, "record {number} has {len} bytes; the limit is {MAX_RECORD_BYTES}");
        }
        let place = offset + HEADER_BYTES..offset + HEADER_BYTES + len;
        let (flow, position) = (visit(&mut file, &place)?, file.stream_position()?);
        file.seek_relative(place.end as i64 - position as i64)?;
        file.read_exact(&mut footer)?;
        [&header[..], &footer].iter().for_each(|bytes| hash.update(bytes));
        offset = if flow.is_break() { file_bytes } else { place.end + FOOTER_BYTES };
        memory::push(&mut records, place)?;
    }
    Ok((records, hash.digest128()))
}

/// Consecutive records, read at once.
pub(super) struct RecordRun {
    start: u64,
    bytes: Vec<u8>,
}

impl RecordRun {
    pub fn read(path: &Path, records: &[Range<u64>]) -> Result<Self> {
        let start = records.first().map_or(0, |first| first.start);
        let len = records.last().map_or(0, |last| last.end + FOOTER_BYTES) - start;
        let (mut file, mut bytes) = (open_file(path)?, memory::with_capacity(len as usize)?);
        file.seek(SeekFrom::Start(start))?;
        if (file.take(len).read_to_end(&mut bytes)? as u64) < len {
            bail!(InvalidInput, "the file changed during the import");
        }
        Ok(Self { start, bytes })
    }

    pub fn payload(&self, record: &Range<u64>) -> Result<&[u8]> {
        let rest = &self.bytes[(record.start - self.start) as usize..];
        let (payload, footer) = rest.split_at((record.end - record.start) as usize);
        if !footer.starts_with(&checksum(payload)) {
            bail!(InvalidInput, "its checksum does not match, so the file is damaged");
        }
        Ok(payload)
    }
}
