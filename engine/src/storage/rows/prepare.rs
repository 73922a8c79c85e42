//! Checks and casts a write before anything is changed, so that it is all or nothing.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::flags::check_flag_names;
use crate::model::cast::Number;
use crate::model::limits::{MAX_EMPTY_STEPS, MAX_VALUE_BYTES, check_array_name, check_step_count};
use crate::model::schema::{ImageFormats, NEXT_PREFIX, REWARD, covering};
use crate::model::shape::{VARIABLE, entry_bytes, shown};
use crate::model::{
    Array, Context, DType, End, Error, Field, NamedValue, Result, Role, Schema, Steps, Value, bail,
    cast, error, image, memory,
};

/// What the index and the logs take for a step and for an episode, with room to grow.
const BYTES_PER_STEP: usize = 32;
const BYTES_PER_EPISODE: usize = 160;
/// An open episode's, beyond that: for its stream, and for each of its fields.
const BYTES_PER_STREAM: usize = 256;
const BYTES_PER_OPEN_FIELD: usize = 64;
/// Few flags are set, so many are looked at together.
const FLAGS_PER_GLANCE: usize = 64;

/// The values of one write.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [NamedValue<'a>],
    pub has_time_axis: bool,
    /// Whether discontinuities are cut, whatever the table is set to do.
    pub splits: bool,
}

impl<'a> Input<'a> {
    pub fn of(steps: &'a Steps<'a>, has_time_axis: bool) -> Self {
        Self { values: &steps.values, has_time_axis, splits: steps.splits }
    }

    pub fn step_count(&self) -> Result<usize> {
        let Some((first_name, first)) = self.values.first() else {
            bail!(InvalidInput, "a step needs at least one field");
        };
        for (name, value) in self.values {
            check_array_name(name)?;
            if !value.fills_its_shape() {
                let (dtype, shape) = (value.dtype, shown(&value.shape));
                bail!(InvalidInput, "field {name:?} has the wrong length for {dtype}{shape}");
            }
            match (value.shape.first(), first.shape.first()) {
                _ if !self.has_time_axis => {}
                (None, _) => {
                    bail!(InvalidInput, "field {name:?} is a scalar, with no axis for the steps")
                }
                (Some(rows), Some(expected)) if rows != expected => bail!(
                    InvalidInput,
                    "field {name:?} has {rows} rows, but {first_name:?} has {expected}"
                ),
                _ => {}
            }
        }
        let len = if self.has_time_axis { first.shape[0] } else { 1 };
        check_rows(len, self.values, usize::from(self.has_time_axis)).map(|()| len)
    }

    /// The schema that these values would give a new table.
    pub fn schema(&self, images: &ImageFormats) -> Result<Schema> {
        self.step_count()?;
        let schema = schema_of(self.values, usize::from(self.has_time_axis), images)?;
        // Rows of several lengths are more often a mistake.
        if let Some(field) = schema.stored().iter().find(|field| field.is_ragged()) {
            let name = &field.name;
            bail!(InvalidInput, "field {name:?} has rows of several lengths; {}", declaring(field));
        }
        Ok(schema)
    }
}

/// How to make a field like this one ragged.
fn declaring(Field { name, dtype, shape, .. }: &Field) -> String {
    let inner = String::from_iter(shape[1..].iter().map(|side| format!(" {side},")));
    let sides = format!("(None,{})", inner.strip_suffix(',').unwrap_or_default());
    format!(
        "if that is meant, create the table with schema={{{name:?}: (\"{dtype}\", {sides}), ...}}"
    )
}

#[inline]
fn check_rows(count: usize, values: &[NamedValue<'_>], leading_axes: usize) -> Result<()> {
    check_step_count(count as u64)?;
    let is_empty = |(_, value): &NamedValue| value.shape.iter().skip(leading_axes).any(|&n| n == 0);
    if let Some((name, value)) = values.first()
        && count > MAX_EMPTY_STEPS
        && values.iter().all(is_empty)
    {
        bail!(
            InvalidInput,
            "field {name:?} has shape {:?}, and no field has an element; the limit is \
             {MAX_EMPTY_STEPS} such steps in a write",
            value.shape
        );
    }
    Ok(())
}

fn schema_of(
    values: &[NamedValue<'_>],
    leading_axes: usize,
    images: &ImageFormats,
) -> Result<Schema> {
    let field = |(name, value): &NamedValue| {
        let own_name = name.strip_prefix(NEXT_PREFIX).unwrap_or(name);
        let is_image = value.dtype == DType::Bytes && covering(images, own_name).is_some();
        if let Some(file) = value.items().first().filter(|_| is_image) {
            return image::field_of(name, file).at(|| format!("field {name:?}"));
        }
        Ok(field_for(name, value, leading_axes))
    };
    let schema = Schema::new(values.iter().map(field).collect::<Result<Vec<_>>>()?)?;
    check_flag_names(values).map(|()| schema)
}

pub(super) fn field_for(name: &str, value: &Value<'_>, leading_axes: usize) -> Field {
    // A first reward of 0 must not make an integer field.
    let dtype = if value.is_literal && name == REWARD { DType::F32 } else { value.dtype };
    Field::new(name, dtype, &value.shape[leading_axes..])
}

/// Checks what can be checked without the elements, for values whose shapes start with `leading`.
pub fn check_outline(
    schema: Option<&Schema>,
    values: &[NamedValue<'_>],
    leading: &[usize],
) -> Result<()> {
    let steps = leading.iter().copied().fold(1, usize::saturating_mul);
    check_rows(steps, values, leading.len())?;
    for (name, value) in values {
        let Some(shape) = value.shape.strip_prefix(leading) else {
            let given = shown(&value.shape);
            bail!(InvalidInput, "field {name:?} has shape {given}, but the steps have {leading:?}");
        };
        let Some(schema) = schema else {
            Field::new(*name, value.dtype, shape).check()?;
            continue;
        };
        match schema.role(name).ok_or_else(|| unknown(name, schema))? {
            Role::Current(i) | Role::Next(i) => check_value(value, shape, &schema.stored()[i]),
            Role::Terminated | Role::Truncated => flag_size(value, shape).map(drop),
        }
        .at(|| format!("field {name:?}"))?;
    }
    if schema.is_none() {
        schema_of(values, leading.len(), &ImageFormats::new())?;
    }
    memory::check(steps * BYTES_PER_STEP)
}

#[cold]
fn unknown(name: &str, schema: &Schema) -> Error {
    error!(InvalidInput, "field {name:?} is not in the table ({})", schema)
}

/// One field's values, in the field's type.
#[derive(Clone, PartialEq)]
pub(crate) enum Cells<'a> {
    Absent,
    Fixed(Cow<'a, [u8]>, usize),
    Items(&'a [&'a [u8]]),
    /// Ragged values that have been cast.
    Cast(Cow<'a, [Vec<u8>]>),
}

impl Cells<'_> {
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        match self {
            Self::Absent => &[],
            Self::Fixed(bytes, width) => &bytes[row * width..][..*width],
            Self::Items(items) => items[row],
            Self::Cast(items) => &items[row],
        }
    }

    pub fn rows(&self, rows: Range<usize>) -> Cells<'_> {
        match self {
            Self::Absent => Cells::Absent,
            &Self::Fixed(ref bytes, width) => {
                Cells::Fixed(bytes[rows.start * width..rows.end * width].into(), width)
            }
            Self::Items(items) => Cells::Items(&items[rows]),
            Self::Cast(items) => Cells::Cast(items[rows].into()),
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Absent => 0,
            Self::Fixed(bytes, _) => bytes.len(),
            Self::Items(items) => items.iter().map(|item| item.len() + 8).sum(),
            Self::Cast(items) => items.iter().map(|item| item.len() + 8).sum(),
        }
    }

    fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }
}

pub(in crate::storage) type CellsByField<'a> = SmallVec<[Cells<'a>; 6]>;

/// A write that has been checked and cast.
pub struct Prepared<'a> {
    pub len: usize,
    pub(in crate::storage) current: CellsByField<'a>,
    pub(in crate::storage) next: CellsByField<'a>,
    pub has_next: bool,
    /// For each episode that ends here, the number of rows up to its end.
    pub(in crate::storage) ends: SmallVec<[(usize, End); 2]>,
}

impl<'a> Prepared<'a> {
    pub(crate) fn new(schema: &Schema, input: Input<'a>) -> Result<Self> {
        let len = input.step_count()?;
        let fields = schema.stored();
        let mut current: CellsByField = smallvec![Cells::Absent; fields.len()];
        let mut next = current.clone();
        let mut flags = [Cells::Absent, Cells::Absent];
        for (name, value) in input.values {
            let shape = &value.shape[usize::from(input.has_time_axis)..];
            let (slot, cells) = match schema.role(name) {
                Some(Role::Current(i)) => (&mut current[i], conform(value, shape, &fields[i])),
                Some(Role::Next(i)) => (&mut next[i], conform(value, shape, &fields[i])),
                Some(Role::Terminated) => (&mut flags[0], conform_flag(value, shape)),
                Some(Role::Truncated) => (&mut flags[1], conform_flag(value, shape)),
                None => return Err(unknown(name, schema)),
            };
            if !slot.is_absent() {
                bail!(InvalidInput, "field {name:?} is given twice");
            }
            *slot = cells.at(|| format!("field {name:?}"))?;
        }
        for (cells, field) in current.iter_mut().zip(fields).filter(|pair| pair.0.is_absent()) {
            *cells = defaults(field, len)?;
        }
        let has_next = schema.next_fields.iter().any(|&i| !next[i].is_absent());
        if let Some(&i) = schema.next_fields.iter().find(|&&i| has_next && next[i].is_absent()) {
            let name = format!("{NEXT_PREFIX}{}", fields[i].name);
            bail!(InvalidInput, "field {name:?} is missing; give all next values or none");
        }
        memory::check(len * BYTES_PER_STEP)?;
        let ends = ends_among(len, &flags);
        let write = Self { len, current, next, has_next, ends };
        write.check_memory(0).map(|()| write)
    }

    /// Fails unless there is memory to store this with so many `cuts`. Storing cannot fail
    /// halfway, so this comes first.
    #[inline]
    pub(crate) fn check_memory(&self, cuts: usize) -> Result<()> {
        memory::check(self.stored_bytes(self.ends.len() + cuts + 1))
    }

    /// As [`Self::check_memory`], if each row goes to a stream of its own.
    pub(crate) fn check_memory_for_streams(&self) -> Result<()> {
        let fields = if self.has_next { self.next.len() } else { 0 };
        let each = BYTES_PER_STREAM + fields * BYTES_PER_OPEN_FIELD;
        memory::check(self.stored_bytes(self.len) + self.len * each)
    }

    #[inline]
    fn stored_bytes(&self, episodes: usize) -> usize {
        let bytes = |cells: &CellsByField| cells.iter().map(Cells::bytes).sum::<usize>();
        let next_bytes = match episodes >= self.len {
            true => bytes(&self.next),
            false => bytes(&self.next) / self.len * episodes,
        };
        // A commit holds the rows and their encoded form at once.
        let row_bytes = 2 * (bytes(&self.current) + next_bytes);
        row_bytes + self.len * BYTES_PER_STEP + episodes * BYTES_PER_EPISODE
    }

    pub(crate) fn end_at(&self, row: usize) -> Option<End> {
        self.ends.binary_search_by_key(&(row + 1), |end| end.0).ok().map(|i| self.ends[i].1)
    }

    /// A hash of a row's next values, if it has any.
    pub(crate) fn hash_of_next(&self, schema: &Schema, row: usize) -> Option<u64> {
        self.has_next.then(|| hash_of_row(&self.next, schema, row))
    }

    /// What [`Self::hash_of_next`] is for a step that this row continues.
    pub(crate) fn hash_of_current(&self, schema: &Schema, row: usize) -> u64 {
        hash_of_row(&self.current, schema, row)
    }

    /// The flagged rows from `start` on.
    pub fn flags_from(&self, start: usize) -> impl Iterator<Item = (usize, End)> {
        let later = &self.ends[self.ends.partition_point(|end| end.0 <= start)..];
        later.iter().map(|&(stop, end)| (stop - 1, end))
    }

    /// How many of its rows have about so many bytes.
    pub(crate) fn rows_in(&self, bytes: usize) -> usize {
        let all: usize = self.current.iter().map(Cells::bytes).sum();
        (bytes / all.div_ceil(self.len).max(1)).max(1)
    }

    /// Some rows as a write of their own.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Prepared<'_> {
        let flagged = self.flags_from(rows.start).take_while(|flag| flag.0 < rows.end);
        Prepared {
            len: rows.len(),
            current: self.current.iter().map(|cells| cells.rows(rows.clone())).collect(),
            next: self.next.iter().map(|cells| cells.rows(rows.clone())).collect(),
            has_next: self.has_next,
            ends: flagged.map(|(row, end)| (row + 1 - rows.start, end)).collect(),
        }
    }
}

/// For a field that a write leaves out.
fn defaults(field: &Field, rows: usize) -> Result<Cells<'static>> {
    let Some(value) = field.default_value() else {
        bail!(InvalidInput, "field {:?} is missing", field.name);
    };
    memory::check(rows.saturating_mul(value.len()))?;
    Ok(Cells::Fixed(value.repeat(rows).into(), value.len()))
}

/// `flags` are the terminated and the truncated ones, of a byte each.
#[inline]
fn ends_among(len: usize, flags: &[Cells<'_>; 2]) -> SmallVec<[(usize, End); 2]> {
    let flags = flags.each_ref().map(|flag| match flag {
        Cells::Fixed(bytes, _) => &bytes[..],
        _ => &[],
    });
    let mut ends = SmallVec::new();
    for start in (0..len).step_by(FLAGS_PER_GLANCE) {
        let rows = start..len.min(start + FLAGS_PER_GLANCE);
        let any = |flag: &[u8]| flag.get(rows.clone()).into_iter().flatten().fold(0, |a, b| a | b);
        if any(flags[0]) | any(flags[1]) == 0 {
            continue;
        }
        for row in rows {
            let [terminated, truncated] = flags.map(|flag| flag.get(row).is_some_and(|&f| f != 0));
            ends.extend(
                (terminated || truncated).then_some((row + 1, End { terminated, truncated })),
            );
        }
    }
    ends
}

fn hash_of_row(cells: &[Cells<'_>], schema: &Schema, row: usize) -> u64 {
    schema.next_fields.iter().fold(0, |hash, &field| xxh3_64_with_seed(cells[field].row(row), hash))
}

/// `(N,1)` and `(N,)` are the same thing to a NumPy user.
fn shapes_agree(given: &[usize], stored: &[usize]) -> bool {
    given == stored || matches!((given, stored), ([], [1]) | ([1], []))
}

/// Whether a value of this type and shape can go into `field`, if its elements fit.
pub fn check_fits(dtype: DType, shape: &[usize], field: &Field) -> Result<()> {
    if !shapes_agree(shape, &field.shape) {
        let inner_sides_agree = shape.get(1..).is_some_and(|own| field.shape.get(1..) == Some(own));
        if !(field.is_ragged() && (inner_sides_agree || shape == [0])) {
            let [given, stored] = [shape, &field.shape].map(shown);
            let remedy = inner_sides_agree.then(|| format!("; {}", declaring(field)));
            let remedy = remedy.unwrap_or_default();
            bail!(InvalidInput, "its shape is {given}, but the table's is {stored}{remedy}");
        }
        // An empty list has no type.
        if shape[0] == 0 && dtype.size().is_some() {
            return Ok(());
        }
    }
    if !cast::is_allowed(dtype, field.dtype, shape.is_empty()) {
        bail!(InvalidInput, "it is {dtype}, which cannot be stored as the table's {}", field.dtype);
    }
    Ok(())
}

#[inline]
fn are_files(value: &Value<'_>, shape: &[usize], field: &Field) -> bool {
    field.is_encoded && value.dtype == DType::Bytes && shape.is_empty()
}

#[cold]
fn conform_files<'a>(files: &'a [&'a [u8]], field: &Field) -> Result<Cells<'a>> {
    for (row, file) in files.iter().enumerate() {
        image::check(file, field).at(|| format!("row {row}"))?;
    }
    let width = field.width().unwrap_or(0);
    if files.iter().all(|file| file.len() != width) {
        return Ok(Cells::Items(files));
    }
    // Such a file would be taken for pixels.
    let items = files.iter().map(|file| image::into_item(file.to_vec(), field)).collect();
    let pixels = image::pixels_of(
        field,
        &Array::from_items(DType::Bytes, items),
        image::Rendering::AS_STORED,
    )?;
    Ok(Cells::Fixed(pixels.as_bytes().to_vec().into(), width))
}

#[inline]
fn check_value(value: &Value<'_>, shape: &[usize], field: &Field) -> Result<()> {
    if are_files(value, shape, field) {
        return Ok(());
    }
    let is_rounded = value.is_literal && field.dtype.is_float();
    check_fits(if is_rounded { field.dtype } else { value.dtype }, shape, field)
}

#[inline]
pub(super) fn conform<'a>(
    value: &'a Value<'a>,
    shape: &[usize],
    field: &Field,
) -> Result<Cells<'a>> {
    check_value(value, shape, field)?;
    if field.is_ragged() {
        return conform_ragged(value, shape[0], field);
    }
    let Some(width) = field.width().filter(|_| value.items().is_empty()) else {
        value.items().iter().try_for_each(|item| check_value_bytes(item.len()))?;
        return match are_files(value, shape, field) {
            true => conform_files(value.items(), field),
            false => Ok(Cells::Items(value.items())),
        };
    };
    if value.dtype == field.dtype {
        return Ok(Cells::Fixed(value.raw().into(), width));
    }
    Ok(Cells::Fixed(cast::convert(value.raw(), value.dtype, field.dtype)?.into(), width))
}

/// `entries` is the length of each step's first axis, unless that varies here too.
fn conform_ragged<'a>(value: &'a Value<'a>, entries: usize, field: &Field) -> Result<Cells<'a>> {
    let (from, to) = (value.dtype, field.dtype);
    if entries != VARIABLE {
        let width = entries.saturating_mul(entry_bytes(to, &field.shape).unwrap_or(0));
        check_value_bytes(width)?;
        let cast = || cast::convert(value.raw(), from, to).map(Cow::Owned);
        return Ok(Cells::Fixed(if from == to { value.raw().into() } else { cast()? }, width));
    }
    let [from_size, to_size] = [from, to].map(|dtype| dtype.size().unwrap_or(1));
    let sizes = value.items().iter().map(|item| item.len() / from_size * to_size);
    sizes.clone().try_for_each(check_value_bytes)?;
    if from == to {
        return Ok(Cells::Items(value.items()));
    }
    memory::check(sizes.sum())?;
    let cast = |(row, item)| cast::convert(item, from, to).at(|| format!("row {row}"));
    let items: Result<Vec<_>> = value.items().iter().copied().enumerate().map(cast).collect();
    Ok(Cells::Cast(items?.into()))
}

fn check_value_bytes(bytes: usize) -> Result<()> {
    if bytes > MAX_VALUE_BYTES {
        bail!(InvalidInput, "a value has {bytes} bytes; the limit is {MAX_VALUE_BYTES}");
    }
    Ok(())
}

#[inline]
fn flag_size(value: &Value<'_>, shape: &[usize]) -> Result<usize> {
    value.dtype.size().filter(|_| shapes_agree(shape, &[])).ok_or_else(|| {
        let (dtype, shape) = (value.dtype, shown(shape));
        error!(InvalidInput, "it is {dtype}{shape}, but a flag is one number a step")
    })
}

/// A flag may be of any numeric type. Whatever is not zero is true.
#[inline]
fn conform_flag<'a>(value: &'a Value<'a>, shape: &[usize]) -> Result<Cells<'a>> {
    let size = flag_size(value, shape)?;
    if size == 1 {
        return Ok(Cells::Fixed(value.raw().into(), 1));
    }
    let flag = |(row, bytes)| match Number::read(value.dtype, bytes).to_f64() {
        number if number.is_nan() => bail!(InvalidInput, "element {row} is NaN"),
        number => Ok(u8::from(number != 0.0)),
    };
    memory::check(2 * value.raw().len() / size)?;
    let flags: Result<Vec<u8>> = value.raw().chunks_exact(size).enumerate().map(flag).collect();
    Ok(Cells::Fixed(flags?.into(), 1))
}
