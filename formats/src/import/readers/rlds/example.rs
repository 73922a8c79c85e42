//! `tf.Example`: a protocol buffer that maps keys to lists of byte strings, floats or integers.

use std::collections::HashMap;
use std::io::ErrorKind::{InvalidData, UnexpectedEof};
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;

use engine::model::{Result, error};

use crate::containers::SourceFile;

const LENGTH_DELIMITED: u64 = 2;
const FIRST_FIELD: u8 = 1 << 3 | LENGTH_DELIMITED as u8;
/// Enough of a map's entry to have its key.
const KEY_BYTES: u64 = 256;

#[inline]
fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..70).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// The length of a message's next field, which must be its first in number, and the bytes that
/// have said so.
fn read_header(file: &mut impl Read) -> io::Result<(u64, Vec<u8>)> {
    let mut header = Vec::new();
    while header.len() < 2 || (header.last() >= Some(&0x80) && header.len() < 8) {
        let mut byte = [0];
        file.read_exact(&mut byte)?;
        header.extend(byte);
    }
    let len = header.strip_prefix(&[FIRST_FIELD]).and_then(|mut rest| varint(&mut rest));
    Ok((len.ok_or(InvalidData)?, header))
}

/// The number and the bytes of each field. A list of numbers has the same bytes, packed or not.
fn fields(mut rest: &[u8]) -> Option<Vec<(u64, &[u8])>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let tag = varint(&mut rest)?;
        let len = match tag & 7 {
            0 => rest.iter().position(|&byte| byte < 0x80)? + 1,
            1 => 8,
            LENGTH_DELIMITED => varint(&mut rest)? as usize,
            5 => 4,
            _ => return None,
        };
        fields.push((tag >> 3, rest.split_off(..len)?));
    }
    Some(fields)
}

fn repeated(message: &[u8], number: u64) -> Option<impl Iterator<Item = &[u8]>> {
    Some(fields(message)?.into_iter().filter(move |field| field.0 == number).map(|field| field.1))
}

/// The pieces of a list: each string, or runs of encoded numbers.
pub(super) enum List<'a> {
    Empty,
    Strings(Vec<&'a [u8]>),
    Floats(Vec<&'a [u8]>),
    Integers(Vec<&'a [u8]>),
}

impl List<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Strings(items) => items.len(),
            Self::Floats(runs) => runs.iter().map(|run| run.len() / 4).sum(),
            Self::Integers(runs) => {
                runs.iter().copied().flatten().filter(|&&byte| byte < 0x80).count()
            }
        }
    }
}

pub(super) fn integers<'a>(runs: &'a [&'a [u8]]) -> impl Iterator<Item = i64> + 'a {
    runs.iter()
        .flat_map(|&(mut run)| std::iter::from_fn(move || varint(&mut run).map(|bits| bits as i64)))
}

#[derive(Default)]
pub(super) struct Example<'a>(HashMap<&'a [u8], List<'a>>);

impl<'a> Example<'a> {
    pub fn parse(record: &'a [u8]) -> Result<Self> {
        Self::try_parse(record).ok_or_else(|| error!(InvalidInput, "it is not a tf.Example"))
    }

    /// A record with at least these `keys` of the one at `place`. The others are not read, which
    /// for a robot's images is nearly all of it. `None` if it is malformed.
    pub fn excerpt(
        file: &mut BufReader<SourceFile>,
        place: &Range<u64>,
        keys: &[&str],
    ) -> Result<Option<Vec<u8>>> {
        match Self::try_excerpt(file, place, keys) {
            Err(cause) if matches!(cause.kind(), InvalidData | UnexpectedEof) => Ok(None),
            excerpt => Ok(Some(excerpt?)),
        }
    }

    fn try_excerpt(
        file: &mut BufReader<SourceFile>,
        place: &Range<u64>,
        keys: &[&str],
    ) -> io::Result<Vec<u8>> {
        let position = file.stream_position()?;
        file.seek_relative(place.start as i64 - position as i64)?;
        let (mut record, mut excerpt) = (file.take(place.end - place.start), Vec::new());
        while record.limit() > 0 {
            let (features_len, _) = read_header(&mut record)?;
            let end = record.limit().saturating_sub(features_len);
            while record.limit() > end {
                let (len, mut entry) = read_header(&mut record)?;
                let (header_len, len) = (entry.len(), len.min(record.limit()));
                let left =
                    len - record.by_ref().take(len.min(KEY_BYTES)).read_to_end(&mut entry)? as u64;
                let mut start = &entry[header_len..];
                let key = read_header(&mut start).ok().and_then(|key| start.get(..key.0 as usize));
                if key.is_some_and(|key| keys.iter().all(|wanted| wanted.as_bytes() != key)) {
                    record.get_mut().seek_relative(left as i64)?;
                    record.set_limit(record.limit() - left);
                    continue;
                }
                record.by_ref().take(left).read_to_end(&mut entry)?;
                // A message may come in pieces, so each entry is one, with its length in five bytes.
                let septet =
                    |at: usize| (entry.len() >> (7 * at)) as u8 & 0x7f | u8::from(at < 4) << 7;
                excerpt.extend([FIRST_FIELD].into_iter().chain((0..5).map(septet)));
                excerpt.extend(entry);
            }
        }
        Ok(excerpt)
    }

    fn try_parse(record: &'a [u8]) -> Option<Self> {
        let mut lists = HashMap::new();
        for features in repeated(record, 1)? {
            for entry in repeated(features, 1)? {
                let feature = repeated(entry, 2)?.last().unwrap_or_default();
                let pieces = |list| Some(repeated(list, 1)?.collect::<Vec<_>>());
                let list = match fields(feature)?.pop() {
                    Some((1, list)) => List::Strings(pieces(list)?),
                    Some((2, list)) => List::Floats(
                        pieces(list).filter(|runs| runs.iter().all(|run| run.len() % 4 == 0))?,
                    ),
                    Some((3, list)) => List::Integers(pieces(list)?),
                    _ => List::Empty,
                };
                lists.insert(repeated(entry, 1)?.last()?, list);
            }
        }
        Some(Self(lists))
    }

    pub fn get(&self, key: &str) -> Option<&List<'a>> {
        self.0.get(key.as_bytes())
    }

    /// Whether a flag is set in the last row.
    pub fn last_flag(&self, key: &str) -> bool {
        let Some(List::Integers(runs)) = self.get(key) else { return false };
        // Only a number's last byte is below 0x80, so the one before marks where the last starts.
        let mut bytes = runs.iter().copied().flatten().rev();
        bytes.next().into_iter().chain(bytes.take_while(|&&b| b >= 0x80)).any(|b| b & 0x7f != 0)
    }
}
