//! Checks and casts a write before anything is changed, so that it is all or nothing.

use std::borrow::Cow;

use smallvec::{SmallVec, smallvec};

use super::layout::{Layout, Role};
use crate::data::cast::{self, Number};
use crate::data::schema::{NEXT_PREFIX, REWARD};
use crate::data::{DType, Field, NamedValue, Schema, Value};
use crate::error::{Context, Result, bail};
use crate::index::End;
use crate::limits::MAX_VALUE_BYTES;

/// The values of one write.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub values: &'a [NamedValue<'a>],
    pub has_time_axis: bool,
    /// Whether discontinuities are cut, whatever the table is set to do.
    pub splits: bool,
}

impl Input<'_> {
    /// The number of steps.
    pub fn len(&self) -> Result<usize> {
        let Some((first_name, first)) = self.values.first() else {
            bail!(InvalidInput, "a step needs at least one field");
        };
        for (name, value) in self.values {
            if !value.fills_its_shape() {
                let (dtype, shape) = (value.dtype, &value.shape);
                bail!(InvalidInput, "field {name:?} has the wrong length for {dtype}{shape:?}");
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
        Ok(if self.has_time_axis { first.shape[0] } else { 1 })
    }

    fn step_shape<'v>(&self, value: &'v Value<'_>) -> &'v [usize] {
        &value.shape[usize::from(self.has_time_axis)..]
    }

    /// The schema that these values would give a new table.
    pub fn schema(&self) -> Result<Schema> {
        self.len()?;
        let field = |(name, value): &NamedValue| {
            // A first reward of 0 must not make an integer field.
            let dtype = if value.is_literal && *name == REWARD { DType::F32 } else { value.dtype };
            Field::new(*name, dtype, self.step_shape(value))
        };
        Schema::new(self.values.iter().map(field))
    }
}

/// One field's values, in the field's type.
#[derive(Clone)]
pub(crate) enum Cells<'a> {
    Absent,
    Fixed(Cow<'a, [u8]>, usize),
    Items(&'a [&'a [u8]]),
}

impl Cells<'_> {
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        match self {
            Self::Absent => &[],
            Self::Fixed(bytes, width) => &bytes[row * width..][..*width],
            Self::Items(items) => items[row],
        }
    }

    fn only(&self, row: usize) -> Cells<'_> {
        match self {
            Self::Absent => Cells::Absent,
            Self::Fixed(_, width) => Cells::Fixed(self.row(row).into(), *width),
            Self::Items(items) => Cells::Items(&items[row..=row]),
        }
    }

    fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }
}

pub(super) type CellsByField<'a> = SmallVec<[Cells<'a>; 6]>;

pub(crate) struct Prepared<'a> {
    pub len: usize,
    pub(super) current: CellsByField<'a>,
    pub(super) next: CellsByField<'a>,
    pub(super) has_next: bool,
    /// For each episode that ends here, the number of rows up to its end.
    pub(super) ends: SmallVec<[(usize, End); 2]>,
}

impl<'a> Prepared<'a> {
    pub fn new(layout: &Layout, input: Input<'a>) -> Result<Self> {
        let len = input.len()?;
        let fields = layout.schema.stored();
        let mut current: CellsByField = smallvec![Cells::Absent; fields.len()];
        let mut next = current.clone();
        let mut flags = [Cells::Absent, Cells::Absent];
        for (name, value) in input.values {
            let shape = input.step_shape(value);
            let (slot, cells) = match layout.role(name) {
                Some(Role::Current(i)) => (&mut current[i], conform(value, shape, &fields[i])),
                Some(Role::Next(i)) => (&mut next[i], conform(value, shape, &fields[i])),
                Some(Role::Terminated) => (&mut flags[0], conform_flag(value, shape)),
                Some(Role::Truncated) => (&mut flags[1], conform_flag(value, shape)),
                None => {
                    bail!(InvalidInput, "field {name:?} is not in the table ({})", layout.schema)
                }
            };
            if !slot.is_absent() {
                bail!(InvalidInput, "field {name:?} is given twice");
            }
            *slot = cells.at(|| format!("field {name:?}"))?;
        }
        if let Some(missing) = current.iter().position(Cells::is_absent) {
            bail!(InvalidInput, "field {:?} is missing", fields[missing].name);
        }
        let has_next = layout.next_fields.iter().any(|&i| !next[i].is_absent());
        if let Some(&i) = layout.next_fields.iter().find(|&&i| has_next && next[i].is_absent()) {
            let name = format!("{NEXT_PREFIX}{}", fields[i].name);
            bail!(InvalidInput, "field {name:?} is missing; give all next values or none");
        }
        let end_at = |row| {
            let [terminated, truncated] =
                flags.each_ref().map(|f| matches!(f.row(row), [1..=u8::MAX]));
            (terminated || truncated).then_some((row + 1, End { terminated, truncated }))
        };
        let ends = (0..len).filter_map(end_at).collect();
        Ok(Self { len, current, next, has_next, ends })
    }

    pub fn end_at(&self, row: usize) -> Option<End> {
        self.ends.binary_search_by_key(&(row + 1), |end| end.0).ok().map(|i| self.ends[i].1)
    }

    /// One row as a write of its own.
    pub fn row(&self, row: usize) -> Prepared<'_> {
        Prepared {
            len: 1,
            current: self.current.iter().map(|cells| cells.only(row)).collect(),
            next: self.next.iter().map(|cells| cells.only(row)).collect(),
            has_next: self.has_next,
            ends: self.end_at(row).map(|end| (1, end)).into_iter().collect(),
        }
    }
}

/// `(N,1)` and `(N,)` are the same thing to a NumPy user.
fn shapes_agree(given: &[usize], stored: &[usize]) -> bool {
    given == stored || matches!((given, stored), ([], [1]) | ([1], []))
}

/// Whether a value of this type and shape can go into `field`, if its elements fit.
pub(crate) fn check_fits(dtype: DType, shape: &[usize], field: &Field) -> Result<()> {
    if !shapes_agree(shape, &field.shape) {
        bail!(InvalidInput, "its shape is {shape:?}, but the table's is {:?}", field.shape);
    }
    if !cast::is_allowed(dtype, field.dtype, shape.is_empty()) {
        bail!(InvalidInput, "it is {dtype}, which cannot be stored as the table's {}", field.dtype);
    }
    Ok(())
}

#[inline]
pub(crate) fn conform<'a>(
    value: &'a Value<'a>,
    shape: &[usize],
    field: &Field,
) -> Result<Cells<'a>> {
    let is_rounded = value.is_literal && field.dtype.is_float();
    check_fits(if is_rounded { field.dtype } else { value.dtype }, shape, field)?;
    let Some(width) = field.width() else {
        if let Some(item) = value.items().iter().find(|item| item.len() > MAX_VALUE_BYTES) {
            bail!(InvalidInput, "a value has {} bytes; the limit is {MAX_VALUE_BYTES}", item.len());
        }
        return Ok(Cells::Items(value.items()));
    };
    if value.dtype == field.dtype {
        return Ok(Cells::Fixed(value.raw().into(), width));
    }
    Ok(Cells::Fixed(cast::convert(value.raw(), value.dtype, field.dtype)?.into(), width))
}

/// A flag may be of any numeric type. Whatever is not zero is true.
#[inline]
fn conform_flag<'a>(value: &'a Value<'a>, shape: &[usize]) -> Result<Cells<'a>> {
    let Some(size) = value.dtype.size().filter(|_| shapes_agree(shape, &[])) else {
        bail!(InvalidInput, "it is {}{shape:?}, but a flag is one number a step", value.dtype);
    };
    if size == 1 {
        return Ok(Cells::Fixed(value.raw().into(), 1));
    }
    let flag = |(row, bytes)| match Number::read(value.dtype, bytes).to_f64() {
        number if number.is_nan() => bail!(InvalidInput, "element {row} is NaN"),
        number => Ok(u8::from(number != 0.0)),
    };
    let flags: Result<Vec<u8>> = value.raw().chunks_exact(size).enumerate().map(flag).collect();
    Ok(Cells::Fixed(flags?.into(), 1))
}
