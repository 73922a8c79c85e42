//! What the formats of named arrays share: once a format has said which arrays to take and where
//! its episodes are, reading them is the same.

use std::ops::Range;
use std::sync::Arc;

use engine::model::schema::is_within;
use engine::model::{Array, DType, Field, Result, bail};
use rayon::prelude::*;

use super::image_rows;
use crate::containers::{ArrayFile, ArrayReader};
use crate::errors::{in_order, in_part};
use crate::import::source::{
    Dataset, ListedPart, Listing, Opened, OpenedPart, Part, SourceBlock, SourceColumn, Span,
    spans_within,
};
use crate::values::{STRING_BYTES, zeroed};

/// Which row of an array belongs to the step in row t.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Timing {
    /// Row t.
    Own,
    /// Row t, and the row after an episode's last step is its final value.
    Final,
    /// Row t + 1.
    Following,
    /// Row t, but the array lacks the group's rows that only have final values.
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
    /// For image files.
    pub has_reversed_channels: bool,
}

impl Pick {
    pub fn new(key: &str, name: impl Into<String>, timing: Timing) -> Self {
        let (around, key, name) = ((String::new(), key.into()), key.into(), name.into());
        let (is_optional, has_reversed_channels) = (false, false);
        Self { key, name, timing, is_optional, around, declared: None, has_reversed_channels }
    }

    /// An array that keeps its name, and is left out if it does not fit.
    pub fn extra(key: &str, timing: Timing) -> Self {
        Self { is_optional: true, ..Self::new(key, key, timing) }
    }

    fn path(&self, group: &ArrayGroup) -> String {
        format!("{}{}{}", self.around.0, group.id, self.around.1)
    }
}

/// A pick for each key: first those within the `known` names, in their order and with our names
/// for them, and then whatever `other` makes of the rest.
pub(super) fn picks(
    keys: impl IntoIterator<Item = impl AsRef<str>>,
    known: &[(&str, &str, Timing)],
    mut other: impl FnMut(&str) -> Option<Pick>,
) -> Vec<Pick> {
    let mut picks = Vec::new();
    for key in keys {
        let key = key.as_ref();
        let rank = known.iter().take_while(|known| !is_within(key, known.0)).count();
        let pick = match known.get(rank) {
            Some(&(theirs, ours, timing)) => {
                Some(Pick::new(key, key.replacen(theirs, ours, 1), timing))
            }
            None => other(key),
        };
        picks.extend(pick.map(|pick| (rank, pick)));
    }
    picks.sort_by_key(|pick| pick.0);
    picks.into_iter().map(|pick| pick.1).collect()
}

/// Arrays with the same rows: a whole file, or one episode of it.
pub(super) struct ArrayGroup {
    /// For messages; empty if there is only one.
    pub name: String,
    pub container: ArrayFile,
    /// What sets its arrays' paths apart from those of other groups.
    pub id: String,
    /// The length of its arrays, and the array that this was taken from.
    pub stored_rows: (u64, String),
    /// How many of those rows are in use.
    pub rows: u64,
    /// Those that a [`Timing::Short`] array lacks, in order.
    pub final_rows: Vec<u64>,
    pub spans: Vec<Span>,
    /// Whether its last episode goes on in the following group.
    pub runs_on: bool,
}

impl ArrayGroup {
    /// A group as long as the array `measure`, or as the first array under that name.
    pub fn new(container: &ArrayFile, id: &str, measure: &str) -> Result<Self> {
        let measure = container.first_within(measure);
        let rows = container.rows_of(&measure)?;
        Ok(Self {
            name: id.trim_end_matches('/').into(),
            container: container.clone(),
            id: id.into(),
            stored_rows: (rows, measure),
            rows,
            final_rows: Vec::new(),
            spans: Vec::new(),
            runs_on: false,
        })
    }

    pub fn all_rows(&self) -> Range<usize> {
        0..self.rows as usize
    }

    fn rows_lacked_by(&self, pick: &Pick) -> &[u64] {
        if pick.timing == Timing::Short { &self.final_rows } else { &[] }
    }
}

/// What one group's array is like.
struct ArrayHeader {
    field: Field,
    string_bytes: usize,
    chunk_bytes: usize,
}

/// The inner error is why the array does not fit, which only an optional one survives.
fn header(pick: &Pick, group: &ArrayGroup) -> Result<Result<ArrayHeader, String>> {
    let path = pick.path(group);
    if group.container.names().binary_search(&path).is_err() {
        return Ok(Err(format!("{path:?} is missing")));
    }
    let array = match group.container.entry(&path)? {
        Ok(array) => array,
        Err(reason) => return Ok(Err(reason)),
    };
    let (shape, (stored, measure)) = (&array.shape, &group.stored_rows);
    let lacked = group.rows_lacked_by(pick).len() as u64;
    if shape.first() != Some(&stored.saturating_sub(lacked)) {
        let found = shape.first().map_or("is a scalar".into(), |rows| format!("has {rows} rows"));
        let rule = match lacked {
            0 => String::new(),
            1 => ", which should be one more".into(),
            _ => format!(", which should be {lacked} more"),
        };
        return Ok(Err(format!("{path:?} {found}, but {measure:?} has {stored}{rule}")));
    }
    array.check_chunks()?;
    let field = match pick.declared.as_ref().is_some_and(|field| field.is_encoded) {
        true if array.may_have_byte_strings() => Field::new(&*pick.name, DType::Bytes, &[]),
        _ => array.field(&pick.name),
    };
    let (string_bytes, chunk_bytes) = (array.string_bytes, array.chunk_bytes as usize);
    Ok(Ok(ArrayHeader { field, string_bytes, chunk_bytes }))
}

/// What all groups' arrays have in common. A reward that is an integer in some is a float in all.
fn common_header(pick: &Pick, groups: &[ArrayGroup]) -> Result<Result<ArrayHeader, String>> {
    let mut common: Option<ArrayHeader> = None;
    for group in groups {
        let place = if group.id.is_empty() { &*group.name } else { "" };
        let in_group = |text| if place.is_empty() { text } else { format!("{place}: {text}") };
        let this = match header(pick, group).map_err(|error| in_part(place, error))? {
            Ok(this) => this,
            Err(reason) => return Ok(Err(in_group(reason))),
        };
        let Some(ArrayHeader { field, string_bytes, chunk_bytes }) = &mut common else {
            common = Some(this);
            continue;
        };
        let are_numbers = field.width().is_some() && this.field.width().is_some();
        if field.shape != this.field.shape || (field.dtype != this.field.dtype && !are_numbers) {
            let (path, first) = (pick.path(group), pick.path(&groups[0]));
            let reason = format!("{path:?} is {}, but {first:?} is {field}", this.field);
            return Ok(Err(in_group(reason)));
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

/// Checks every group's headers, and completes the listing.
pub(super) fn assemble(listing: &mut Listing, picks: Vec<Pick>, groups: Vec<ArrayGroup>) -> Opened {
    let mut taken = Vec::new();
    for pick in picks {
        if !listing.wants(&pick.key, &pick.name) {
            continue;
        }
        let header = match common_header(&pick, &groups)? {
            Ok(header) => header,
            Err(reason) if pick.is_optional => {
                listing.leave_out(&pick.key, reason.replacen(&format!("{:?}", pick.key), "it", 1));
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
        listing.add(SourceColumn::new(&pick.key, field))?.has_final = pick.timing == Timing::Final;
        listing.step_bytes += header.string_bytes.saturating_sub(STRING_BYTES);
        listing.chunk_bytes = listing.chunk_bytes.max(header.chunk_bytes);
        taken.push(pick);
    }
    for ArrayGroup { name, rows, runs_on, spans, .. } in &groups {
        listing.parts.push(ListedPart { name: name.clone(), rows: *rows, runs_on: *runs_on });
        listing.steps += spans.iter().map(|span| span.rows.len() as u64).sum::<u64>();
    }
    Ok(Arc::new(Arrays { picks: taken, groups }))
}

struct Arrays {
    picks: Vec<Pick>,
    groups: Vec<ArrayGroup>,
}

/// Reads one pick's array in one group.
struct PickReader {
    field: Field,
    own: ArrayReader,
    /// Where it finds the row after the group's last.
    following: Option<ArrayReader>,
}

impl PickReader {
    fn read(&mut self, pick: &Pick, group: &ArrayGroup, rows: Range<u64>) -> Result<Array> {
        let mut array = zeroed(&self.field, (rows.end - rows.start) as usize)?;
        let shift = u64::from(pick.timing == Timing::Following);
        let (start, end) = (rows.start + shift, group.rows.min(rows.end + shift));
        let (lacked, place) = (group.rows_lacked_by(pick), |row: u64| (row - start) as usize);
        let (mut row, mut passed) = (start, lacked.partition_point(|&lacked| lacked < start));
        while row < end {
            let stop = lacked.get(passed).map_or(end, |&lacked| lacked.min(end));
            if row < stop {
                self.own.read(row - passed as u64, &mut array, place(row)..place(stop))?;
            }
            (row, passed) = (stop + 1, passed + 1);
        }
        let is_beyond = !rows.is_empty() && end < rows.end + shift;
        if let Some(following) = self.following.as_mut().filter(|_| is_beyond) {
            following.read(0, &mut array, place(end)..place(end) + 1)?;
        }
        for file in array.items_mut().iter_mut().filter(|_| self.field.is_encoded) {
            image_rows::drop_padding(file);
            if pick.has_reversed_channels && !file.is_empty() {
                image_rows::reverse_channels(file);
            }
        }
        Ok(array)
    }
}

impl Dataset for Arrays {
    fn part(self: Arc<Self>, number: usize, listing: &Listing, buffer_bytes: usize) -> OpenedPart {
        let group = &self.groups[number];
        let reader = |(pick, column): (&Pick, &SourceColumn)| {
            let is_shifted = pick.timing == Timing::Following;
            let next = self.groups.get(number + 1).filter(|_| group.runs_on && is_shifted);
            let open = |group: &ArrayGroup| group.container.reader(&pick.path(group));
            let following = next.filter(|next| next.rows > 0).map(open).transpose()?;
            Ok(PickReader { field: column.field.clone(), own: open(group)?, following })
        };
        let mut readers: Vec<PickReader> =
            self.picks.iter().zip(&listing.columns).map(reader).collect::<Result<_>>()?;
        // Observations and next observations are the two large arrays. If there are more, each gets less.
        let mut share = buffer_bytes / 2;
        let wanted =
            |share| readers.iter().map(move |r| r.own.reader.buffer_bytes().min(share) as u128);
        while wanted(share).sum::<u128>() > 3 * buffer_bytes as u128 / 2 {
            share /= 2;
        }
        readers.iter_mut().for_each(|reader| reader.own.reader.limit_buffer(share));
        Ok(Box::new(GroupPart { all: self, number, readers, row: 0 }))
    }
}

struct GroupPart {
    all: Arc<Arrays>,
    number: usize,
    readers: Vec<PickReader>,
    row: u64,
}

impl Part for GroupPart {
    fn read(&mut self, rows: usize) -> Result<(SourceBlock, bool)> {
        let (group, start) = (&self.all.groups[self.number], self.row);
        let rows = rows.min((group.rows - start) as usize);
        self.row += rows as u64;
        let readers = self.readers.par_iter_mut().zip(&self.all.picks);
        let arrays = in_order(readers.map(|(own, pick)| own.read(pick, group, start..self.row)))?;
        let spans = spans_within(&group.spans, start as usize..self.row as usize);
        Ok((SourceBlock { rows, arrays, spans }, self.row == group.rows))
    }

    fn skip(&mut self, rows: u64) -> bool {
        self.row = rows.min(self.all.groups[self.number].rows);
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

/// The place among `groups` of the one that `name` is in, or the place after them all.
pub(super) fn rank(name: &str, groups: [&str; 3]) -> usize {
    groups.iter().take_while(|group| !is_within(name, group)).count()
}
