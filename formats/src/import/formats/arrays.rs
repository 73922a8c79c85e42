//! What the formats of named arrays share: once a format has said which arrays to take and where
//! its episodes are, reading them is the same.

use std::ops::Range;
use std::sync::Arc;

use engine::model::error::{Context, Result, bail, error};
use engine::model::schema::is_within;
use engine::model::{Array, DType, Field, cast};
use rayon::prelude::*;

use crate::import::block::{Block, Span, spans_within};
use crate::import::containers::{Container, Entry, RowReader, check_chunks};
use crate::import::options::Options;
use crate::import::source::{
    Dataset, Opened, Outline, Part, PartOutline, STRING_BYTES, SourceArray,
};

/// Which row of an array belongs to the step in row t.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Timing {
    /// Row t.
    Own,
    /// Row t, and the row after an episode's last step is its final value.
    Final,
    /// Row t + 1.
    Following,
    /// Row t, and the array ends before the group's last row, which only has final values.
    Short,
}

/// An array that each group has.
#[derive(Clone, Debug)]
pub(super) struct Pick {
    pub key: String,
    pub name: String,
    pub timing: Timing,
    /// Whether it is left out if it does not fit, instead of being an error.
    pub is_optional: bool,
    /// What comes before and after a group's id in its path.
    pub around: (String, String),
    /// What it holds, where its header does not tell.
    pub declared: Option<Field>,
}

impl Pick {
    pub fn new(key: &str, name: impl Into<String>, timing: Timing) -> Self {
        let around = (String::new(), key.into());
        Self {
            key: key.into(),
            name: name.into(),
            timing,
            is_optional: false,
            around,
            declared: None,
        }
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    fn path(&self, group: &Group) -> String {
        format!("{}{}{}", self.around.0, group.id, self.around.1)
    }
}

/// A pick for each key: first those within the `known` names, in their order and with our names
/// for them, and then whatever `other` makes of the rest.
pub(super) fn picks<'a>(
    keys: impl Iterator<Item = &'a str>,
    known: &[(&str, &str, Timing)],
    mut other: impl FnMut(&str) -> Option<Pick>,
) -> Vec<Pick> {
    let mut picks = Vec::new();
    for key in keys {
        let rank = known.iter().position(|known| is_within(key, known.0));
        let pick = match rank.map(|rank| known[rank]) {
            Some((theirs, ours, timing)) => {
                Some(Pick::new(key, key.replacen(theirs, ours, 1), timing))
            }
            None => other(key),
        };
        picks.extend(pick.map(|pick| (rank.unwrap_or(known.len()), pick)));
    }
    picks.sort_by_key(|pick| pick.0);
    picks.into_iter().map(|pick| pick.1).collect()
}

/// Arrays with the same rows: a whole file, or one episode of it.
pub(super) struct Group {
    /// For messages; empty if there is only one.
    pub name: String,
    pub container: Arc<dyn Container>,
    /// What sets its arrays' paths apart from those of other groups.
    pub id: String,
    /// The length of its arrays, and the array that this was taken from.
    pub stored_rows: (u64, String),
    /// How many of those rows are in use.
    pub rows: u64,
    pub spans: Vec<Span>,
    /// Whether its last episode goes on in the following group.
    pub runs_on: bool,
}

impl Group {
    /// A group as long as the array `measure`, or as the first array under that name.
    pub fn new(container: &Arc<dyn Container>, id: &str, measure: &str) -> Result<Self> {
        let rest = container.names_after(measure).find(|rest| is_within(rest, ""));
        let measure = format!("{measure}{}", rest.unwrap_or_default());
        let rows = container.rows_of(&measure)?;
        Ok(Self {
            name: id.trim_end_matches('/').into(),
            container: container.clone(),
            id: id.into(),
            stored_rows: (rows, measure),
            rows,
            spans: Vec::new(),
            runs_on: false,
        })
    }

    pub fn all_rows(&self) -> Range<usize> {
        0..self.rows as usize
    }
}

/// What one group's array is like.
struct Header {
    field: Field,
    string_bytes: usize,
    chunk_bytes: usize,
}

/// The inner error is why the array does not fit, which only an optional one survives.
fn header(pick: &Pick, group: &Group) -> Result<Result<Header, String>> {
    let path = pick.path(group);
    if group.container.names().binary_search(&path).is_err() {
        return Ok(Err(format!("{path:?} is missing")));
    }
    let entry = group.container.entry(&path)?;
    let (row_shape, Entry { shape, rows }) = (entry.row_shape(), entry);
    let (dtype, reader) = match rows {
        Ok(readable) => readable,
        Err(reason) => return Ok(Err(format!("{path:?} is {reason}"))),
    };
    let (stored, measure) = &group.stored_rows;
    let is_short = pick.timing == Timing::Short;
    if shape.first() != Some(&stored.saturating_sub(is_short.into())) {
        let found = shape.first().map_or("is a scalar".into(), |rows| format!("has {rows} rows"));
        let rule = if is_short { ", which should be one more" } else { "" };
        return Ok(Err(format!("{path:?} {found}, but {measure:?} has {stored}{rule}")));
    }
    check_chunks(&path, &*reader)?;
    let field = Field::new(&*pick.name, dtype, &row_shape);
    let (string_bytes, chunk_bytes) = (reader.string_bytes(), reader.chunk_bytes() as usize);
    Ok(Ok(Header { field, string_bytes, chunk_bytes }))
}

/// What all groups' arrays have in common. A reward that is an integer in some is a float in all.
fn common_header(pick: &Pick, groups: &[Group]) -> Result<Result<Header, String>> {
    let mut common: Option<Header> = None;
    for group in groups {
        let place = || if group.id.is_empty() { &*group.name } else { "" };
        let in_group =
            |text: String| if place().is_empty() { text } else { format!("{}: {text}", place()) };
        let this = match header(pick, group)
            .map_err(|error| if place().is_empty() { error } else { error.at(place()) })?
        {
            Ok(this) => this,
            Err(reason) => return Ok(Err(in_group(reason))),
        };
        let Some(Header { field, string_bytes, chunk_bytes }) = &mut common else {
            common = Some(this);
            continue;
        };
        let are_numbers = field.width().is_some() && this.field.width().is_some();
        if field.shape != this.field.shape || (field.dtype != this.field.dtype && !are_numbers) {
            let (path, first) = (pick.path(group), pick.path(&groups[0]));
            return Ok(Err(in_group(format!(
                "{path:?} is {}, but {first:?} is {field}",
                this.field
            ))));
        }
        if field.dtype != this.field.dtype {
            let is_float = field.dtype.is_float() || this.field.dtype.is_float();
            field.dtype = if is_float { DType::F64 } else { DType::I64 };
        }
        *string_bytes = this.string_bytes.max(*string_bytes);
        *chunk_bytes = this.chunk_bytes.max(*chunk_bytes);
    }
    Ok(common.ok_or_else(|| "it has no episodes".into()))
}

/// Checks every group's headers, and completes the outline.
pub(super) fn assemble(
    mut outline: Outline,
    picks: Vec<Pick>,
    groups: Vec<Group>,
    options: &Options<'_>,
) -> Result<Opened> {
    let mut taken = Vec::new();
    for pick in picks {
        if !outline.wants(options, &pick.key, &pick.name) {
            continue;
        }
        let header = match common_header(&pick, &groups)? {
            Ok(header) => header,
            Err(reason) if pick.is_optional => {
                outline.leave_out(&pick.key, reason.replacen(&format!("{:?}", pick.key), "it", 1));
                continue;
            }
            Err(reason) => bail!(InvalidInput, "{reason}"),
        };
        let field = pick.declared.clone().unwrap_or_else(|| header.field.clone());
        let is_alike = match field.is_encoded {
            true => header.field.dtype == DType::Bytes,
            false => field.width() == header.field.width() && field.shape == header.field.shape,
        };
        if !is_alike {
            bail!(InvalidInput, "{:?} is {}, but is declared as {field}", pick.key, header.field);
        }
        outline
            .add(SourceArray::new(&*pick.key, field).with_final(pick.timing == Timing::Final))?;
        outline.step_bytes += header.string_bytes.saturating_sub(STRING_BYTES);
        outline.chunk_bytes = outline.chunk_bytes.max(header.chunk_bytes);
        taken.push(pick);
    }
    for Group { name, rows, runs_on, spans, .. } in &groups {
        outline.parts.push(PartOutline { name: name.clone(), rows: *rows, runs_on: *runs_on });
        outline.steps += spans.iter().map(|span| span.rows.len() as u64).sum::<u64>();
    }
    Ok((outline, Box::new(Arrays { picks: taken, groups: groups.into() })))
}

struct Arrays {
    picks: Vec<Pick>,
    groups: Arc<[Group]>,
}

/// The rows of one array that a group uses.
struct Segment {
    path: String,
    dtype: DType,
    reader: Box<dyn RowReader>,
    rows: u64,
}

impl Segment {
    fn open(pick: &Pick, group: &Group) -> Result<Self> {
        let path = pick.path(group);
        let Entry { shape, rows } = group.container.entry(&path)?;
        let (dtype, reader) = rows.map_err(|why| error!(InvalidInput, "{path:?} is {why}"))?;
        Ok(Self { path, dtype, reader, rows: group.rows.min(shape.first().copied().unwrap_or(0)) })
    }

    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let (count, Self { path, dtype, reader, .. }) = (rows.len(), self);
        let mut read = || {
            if *dtype == out.dtype() {
                return reader.read(start, out, rows.clone());
            }
            let mut stored = Array::try_zeroed_rows(*dtype, count, &out.shape()[1..])?;
            reader.read(start, &mut stored, 0..count)?;
            let converted = cast::convert(stored.as_bytes(), *dtype, out.dtype())?;
            out.rows_mut(rows.clone()).copy_from_slice(&converted);
            Ok(())
        };
        read().at(|| format!("{path:?}, rows {start} to {}", start + count as u64))
    }
}

struct Reader {
    column: SourceArray,
    /// How many rows ahead of the steps it is.
    shift: u64,
    own: Segment,
    /// Where it finds the row after the group's last.
    following: Option<Segment>,
}

impl Reader {
    fn read(&mut self, start: u64, count: usize) -> Result<Array> {
        let (mut array, start) = (self.column.zeroed(count)?, start + self.shift);
        let own = count.min(self.own.rows.saturating_sub(start) as usize);
        if own > 0 {
            self.own.read(start, &mut array, 0..own)?;
        }
        if let Some(following) = self.following.as_mut().filter(|f| own < count && f.rows > 0) {
            following.read(0, &mut array, own..own + 1)?;
        }
        Ok(array)
    }
}

impl Dataset for Arrays {
    fn part(&self, number: usize, outline: &Outline, buffer_bytes: usize) -> Result<Box<dyn Part>> {
        let group = &self.groups[number];
        let reader = |(pick, column): (&Pick, &SourceArray)| {
            let is_shifted = pick.timing == Timing::Following;
            let next = self.groups.get(number + 1).filter(|_| group.runs_on && is_shifted);
            Ok(Reader {
                column: column.clone(),
                shift: is_shifted.into(),
                own: Segment::open(pick, group)?,
                following: next.map(|next| Segment::open(pick, next)).transpose()?,
            })
        };
        let mut readers: Vec<Reader> =
            self.picks.iter().zip(&outline.columns).map(reader).collect::<Result<_>>()?;
        // Observations and next observations are the two large arrays. If there are more, each gets less.
        let mut share = buffer_bytes / 2;
        let wanted =
            |share| readers.iter().map(move |r| r.own.reader.buffer_bytes().min(share) as u128);
        while wanted(share).sum::<u128>() > 3 * buffer_bytes as u128 / 2 {
            share /= 2;
        }
        readers.iter_mut().for_each(|reader| reader.own.reader.limit_buffer(share));
        Ok(Box::new(GroupPart { groups: self.groups.clone(), number, readers, row: 0 }))
    }
}

struct GroupPart {
    groups: Arc<[Group]>,
    number: usize,
    readers: Vec<Reader>,
    row: u64,
}

impl Part for GroupPart {
    fn read(&mut self, rows: usize) -> Result<(Block, bool)> {
        let (group, start) = (&self.groups[self.number], self.row);
        let rows = rows.min((group.rows - start) as usize);
        let arrays: Vec<_> = self.readers.par_iter_mut().map(|r| r.read(start, rows)).collect();
        // Collected in two steps, so that the error does not depend on which thread was first.
        let arrays = arrays.into_iter().collect::<Result<_>>()?;
        self.row += rows as u64;
        let spans = spans_within(&group.spans, start as usize..self.row as usize);
        Ok((Block { rows, arrays, spans }, self.row == group.rows))
    }

    fn skip(&mut self, rows: u64) -> bool {
        self.row = rows.min(self.groups[self.number].rows);
        true
    }
}

/// The rows of each episode, given which rows end one, and whether one of those ends it.
pub(super) fn runs(ends: impl ExactSizeIterator<Item = bool>) -> Vec<(Range<usize>, bool)> {
    let (mut runs, mut start, rows) = (Vec::new(), 0, ends.len());
    for (row, _) in ends.enumerate().filter(|row| row.1) {
        runs.push((std::mem::replace(&mut start, row + 1)..row + 1, true));
    }
    runs.extend((start < rows).then_some((start..rows, false)));
    runs
}
