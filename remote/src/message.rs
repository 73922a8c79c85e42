//! What travels on a line. Each side first sends [`MAGIC`], and from then on messages:
//!
//! | Part | Holds |
//! |---|---|
//! | Prefix | Four little-endian `u64`: 1 for a failure or else 0, and the sizes of the other parts |
//! | JSON | A greeting, a call, a reply or a failure. A ping and its answer have none |
//! | Outline | JSON: the number of rows, and each column's head. Without a sheet there is none |
//! | Columns | Each one's bytes. Where it has items, the size of each comes first, as `u64` |

use std::io::IoSlice;
use std::sync::Arc;

use arrow_buffer::Buffer;
use bytemuck::{cast_slice, cast_slice_mut};
use engine::model::shape::entry_bytes;
use engine::model::{Array, Context, DType, Error, Recycler, Result, bail, error};

use crate::line::{Line, Patience};
use crate::protocol::{Failure, from_json, to_json};
use crate::sheet::{Assembly, Head, Sheet, WireArray, check_column_count};

/// A connection that begins otherwise is one of Flight's.
pub(super) const MAGIC: [u8; 8] = *b"replaydb";
const _: () = assert!(cfg!(target_endian = "little"));

/// A sheet that is ready to be sent, any number of times. It shares the sheet's bytes.
#[derive(Default)]
pub(super) struct Payload {
    outline: Vec<u8>,
    parts: Vec<Buffer>,
    /// Memory for the reply's arrays.
    pub recycler: Option<Arc<Recycler>>,
}

impl Payload {
    pub fn for_reply_in(recycler: &Arc<Recycler>) -> Self {
        Self { recycler: Some(recycler.clone()), ..Self::default() }
    }

    pub fn of(sheet: &Sheet) -> Result<Self> {
        let heads = Vec::from_iter(sheet.columns.iter().map(|column| &column.head));
        let mut parts = Vec::with_capacity(heads.len());
        for WireArray { head, bytes, bounds } in &sheet.columns {
            if head.element_bytes().is_none() {
                parts.push(bounds.windows(2).map(|at| (at[1] - at[0]) as u64).collect());
            }
            parts.push(bytes.clone());
        }
        Ok(Self { outline: to_json(&(sheet.rows, heads))?, parts, recycler: None })
    }

    /// With room for the call itself.
    pub fn bytes(&self) -> usize {
        512 + self.outline.len() + self.column_bytes()
    }

    fn column_bytes(&self) -> usize {
        self.parts.iter().map(Buffer::len).sum()
    }
}

pub(super) fn send(
    line: &mut Line,
    message: Result<(&[u8], &Payload), &Failure>,
    patience: Patience<'_>,
) -> Result<(), Failure> {
    let (failure, nothing) = (message.err().map(to_json).transpose()?, Payload::default());
    let (json, payload) = message.unwrap_or((failure.as_deref().unwrap_or_default(), &nothing));
    let prefix =
        [failure.is_some().into(), json.len(), payload.outline.len(), payload.column_bytes()]
            .map(|number| number as u64);
    let parts = payload.parts.iter().map(Buffer::as_slice);
    let all = [cast_slice(&prefix), json, &payload.outline].into_iter().chain(parts);
    line.write(&mut Vec::from_iter(all.map(IoSlice::new)), patience)
}

/// A message's JSON and its rows.
pub(super) type Contents = (Vec<u8>, Assembly);

/// Reads a message of up to `limit` bytes. After an outer error the line is of no more use. An inner
/// one is the other side's failure, or the reason why the message has been skipped.
pub(super) fn receive(
    line: &mut Line,
    (limit, recycler): (usize, &Arc<Recycler>),
    patience: Patience<'_>,
) -> Result<Result<Contents, Failure>, Failure> {
    let mut prefix = [0u64; 4];
    line.read(cast_slice_mut(&mut prefix), patience)?;
    let left = prefix[1..].iter().copied().fold(0, u64::saturating_add);
    let mut reader = Reader { line, patience, left, broken: None };
    let contents = match left <= limit as u64 {
        true => reader.contents(prefix[1], prefix[2], recycler),
        false => Err(error!(
            InvalidInput,
            "the request has {left} bytes; this server's limit is {limit}"
        )),
    };
    reader.finish()?;
    Ok(match contents {
        Ok((json, _)) if prefix[0] != 0 => Err(from_json("the refusal", &json)?),
        other => other.map_err(Failure::from),
    })
}

/// Allocates nothing that the rest of its message could not fill.
struct Reader<'a> {
    line: &'a mut Line,
    patience: Patience<'a>,
    left: u64,
    broken: Option<Failure>,
}

impl Reader<'_> {
    fn contents(&mut self, json: u64, outline: u64, recycler: &Arc<Recycler>) -> Result<Contents> {
        let (json, outline) = (self.bytes(json)?, self.bytes(outline)?);
        let (rows, heads): (usize, Vec<Head>) = if outline.is_empty() {
            Default::default()
        } else {
            from_json("its outline", &outline)?
        };
        check_column_count(heads.len())?;
        let column = |head: Head| {
            let array = self.array(&head, rows, recycler).at(|| format!("column {:?}", head.name));
            Ok((head, array?))
        };
        let columns = heads.into_iter().map(column).collect::<Result<_>>()?;
        if self.left > 0 {
            return Err(malformed("it is longer than its columns"));
        }
        Ok((json, Assembly::whole(rows, columns)))
    }

    fn array(&mut self, head: &Head, rows: usize, recycler: &Arc<Recycler>) -> Result<Array> {
        head.check()?;
        let cells = rows.saturating_mul(head.elements());
        let cell_bytes = head.element_bytes().unwrap_or(size_of::<u64>());
        self.expect(cells.saturating_mul(cell_bytes) as u64)?;
        let outline = (head.dtype, rows, &head.shape[..]);
        let mut array = Array::reusing(recycler, outline, (1, std::iter::empty()))?;
        if !array.has_items() {
            self.fill(array.bytes_mut())?;
            return Ok(array);
        }
        let (mut sizes, entry) = (vec![0u64; cells], entry_bytes(head.dtype, &head.shape));
        self.fill(cast_slice_mut(&mut sizes))?;
        for (item, size) in array.items_mut().iter_mut().zip(sizes) {
            *item = self.bytes(size)?;
            if entry.is_some_and(|entry| item.len() % entry != 0) {
                return Err(malformed("a ragged value does not fit its shape"));
            }
            if head.dtype == DType::Text && str::from_utf8(item).is_err() {
                return Err(malformed("a text is not UTF-8"));
            }
        }
        Ok(array)
    }

    fn expect(&self, bytes: u64) -> Result<()> {
        if bytes > self.left { Err(malformed("it ends too soon")) } else { Ok(()) }
    }

    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        self.expect(count)?;
        let mut bytes = engine::model::memory::zeroed(count as usize)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.left -= bytes.len() as u64;
        self.broken = self.line.read(bytes, self.patience).err();
        if self.broken.is_some() {
            bail!(Disconnected, "the line is broken");
        }
        Ok(())
    }

    /// Skips what is left, so that the other side gets to read why.
    fn finish(mut self) -> Result<(), Failure> {
        while self.left > 0 && self.broken.is_none() {
            let _ = self.fill(&mut [0; 4096][..self.left.min(4096) as usize]);
        }
        self.broken.map_or(Ok(()), Err)
    }
}

fn malformed(cause: &str) -> Error {
    error!(InvalidInput, "the message is malformed: {cause}")
}
