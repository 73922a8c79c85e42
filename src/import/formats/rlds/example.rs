//! `tf.Example`: a protocol buffer that maps keys to lists of byte strings, floats or integers.

use std::collections::HashMap;

use crate::error::{Result, error};

const LENGTH_DELIMITED: u64 = 2;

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

pub(super) struct Example<'a>(HashMap<&'a [u8], List<'a>>);

impl<'a> Example<'a> {
    pub fn parse(record: &'a [u8]) -> Result<Self> {
        Self::try_parse(record).ok_or_else(|| error!(InvalidInput, "it is not a tf.Example"))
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
}
