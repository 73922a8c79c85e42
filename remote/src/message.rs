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
use bytes::Bytes;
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
    outline: Bytes,
    parts: Vec<Buffer>,
    /// Memory for the reply's arrays.
    recycler: Option<Arc<Recycler>>,
}

pub(super) fn outline_of(sheet: &Sheet) -> Result<Bytes> {
    let heads = Vec::from_iter(sheet.columns.iter().map(|column| &*column.head));
    to_json(&(sheet.rows, heads)).map(Bytes::from)
}

impl Payload {
    pub fn for_reply_in(recycler: &Arc<Recycler>) -> Self {
        Self { recycler: Some(recycler.clone()), ..Self::default() }
    }

    pub fn of(sheet: &Sheet) -> Result<Self> {
        Ok(Self::with_outline(sheet, outline_of(sheet)?))
    }

    pub fn with_outline(sheet: &Sheet, outline: Bytes) -> Self {
        let mut parts = Vec::with_capacity(sheet.columns.len());
        for WireArray { head, bytes, bounds } in &sheet.columns {
            if head.element_bytes().is_none() {
                parts.push(bounds.windows(2).map(|at| (at[1] - at[0]) as u64).collect());
            }
            parts.push(bytes.clone());
        }
        Self { outline, parts, recycler: None }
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

/// How one side reads its messages.
#[derive(Default)]
pub(super) struct Receiver {
    /// The most bytes that a message may have.
    limit: Option<usize>,
    recycler: Option<Arc<Recycler>>,
    /// The last one. An actor's writes repeat it, and reading it takes a tenth of a small one.
    outline: Outline,
}

#[derive(Default)]
struct Outline {
    json: Vec<u8>,
    rows: usize,
    heads: Vec<Arc<Head>>,
}

impl Outline {
    fn read(json: Vec<u8>) -> Result<Self> {
        if json.is_empty() {
            return Ok(Self::default());
        }
        let (rows, heads): (usize, Vec<Head>) = from_json("its outline", &json)?;
        check_column_count(heads.len())?;
        heads.iter().try_for_each(|head| head.check().at(|| format!("column {:?}", head.name)))?;
        Ok(Self { json, rows, heads: heads.into_iter().map(Arc::new).collect() })
    }
}

impl Receiver {
    pub fn up_to(limit: usize) -> Self {
        Self { limit: Some(limit), ..Self::default() }
    }

    pub fn of_reply_to(request: &Payload) -> Self {
        Self { recycler: request.recycler.clone(), ..Self::default() }
    }

    /// After an outer error the line is of no more use. An inner one is the other side's failure,
    /// or the reason why the message has been skipped.
    pub fn receive(
        &mut self,
        line: &mut Line,
        patience: Patience<'_>,
    ) -> Result<Result<Contents, Failure>, Failure> {
        let mut prefix = [0u64; 4];
        line.read(cast_slice_mut(&mut prefix), patience)?;
        let left = prefix[1..].iter().copied().fold(0, u64::saturating_add);
        let mut reader = Reader { line, patience, left, broken: None };
        let contents = match self.limit.filter(|&limit| left > limit as u64) {
            None => self.contents(&mut reader, prefix[1], prefix[2]),
            Some(limit) => Err(error!(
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

    fn contents(&mut self, reader: &mut Reader<'_>, json: u64, outline: u64) -> Result<Contents> {
        let (json, outline) = (reader.bytes(json)?, reader.bytes(outline)?);
        if outline != self.outline.json {
            self.outline = Outline::read(outline)?;
        }
        let (Outline { rows, heads, .. }, recycler) = (&self.outline, self.recycler.as_ref());
        let mut columns = Vec::with_capacity(heads.len());
        for head in heads {
            let array = reader.array(head, *rows, recycler);
            columns.push((head.clone(), array.at(|| format!("column {:?}", head.name))?));
        }
        if reader.left > 0 {
            return Err(malformed("it is longer than its columns"));
        }
        Ok((json, Assembly { rows: *rows, columns }))
    }
}

/// Allocates nothing that the rest of its message could not fill.
struct Reader<'a> {
    line: &'a mut Line,
    patience: Patience<'a>,
    left: u64,
    broken: Option<Failure>,
}

impl Reader<'_> {
    fn array(
        &mut self,
        head: &Head,
        rows: usize,
        recycler: Option<&Arc<Recycler>>,
    ) -> Result<Array> {
        let cells = rows.saturating_mul(head.elements());
        let cell_bytes = head.element_bytes().unwrap_or(size_of::<u64>());
        self.expect(cells.saturating_mul(cell_bytes) as u64)?;
        let mut array = match recycler {
            Some(own) => {
                Array::reusing(own, (head.dtype, rows, &head.shape), (1, std::iter::empty()))
            }
            None => Array::try_zeroed_rows(head.dtype, rows, &head.shape),
        }?;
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
