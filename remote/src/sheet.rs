//! A sheet: named arrays with one leading axis, as they travel.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::Buffer;
use bytemuck::Pod;
use engine::model::cast::convert;
use engine::model::limits::{MAX_ARRAYS, MAX_RANK, check_array_name};
use engine::model::loan::Loan;
use engine::model::{
    Array, Context, DType, Element, Field, NamedValue, Result, Value, bail, error, shape,
};
use serde::{Deserialize, Serialize};

use crate::results::{MASKS, REWARD_INPUTS};

/// The empty rows that a request may have beyond one for each of its bytes.
const MOST_EMPTY_ROWS: usize = 1 << 20;

/// How many empty arrays there are in one of this shape. They take no room on the way, though they
/// do as steps.
pub(super) fn empty_rows(shape: &[usize]) -> usize {
    let Some(first_zero) = shape.iter().position(|&side| side == 0) else { return 0 };
    shape[..first_zero].iter().fold(1, |product, &side| product.saturating_mul(side))
}

pub(super) fn check_column_count(count: usize) -> Result<()> {
    if count > 2 * MAX_ARRAYS {
        bail!(InvalidInput, "it has over {} columns, which is the limit", 2 * MAX_ARRAYS);
    }
    Ok(())
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Head {
    pub name: String,
    pub dtype: DType,
    /// Of one row.
    #[serde(with = "shape")]
    pub shape: Vec<usize>,
    pub is_literal: bool,
    /// Whether it is no field of a step, whatever its name.
    pub is_extra: bool,
}

impl Head {
    pub fn of(name: &str, value: &Value<'_>, is_extra: bool) -> Self {
        let (dtype, is_literal) = (value.dtype, value.is_literal);
        Self { name: name.into(), dtype, shape: value.shape.to_vec(), is_literal, is_extra }
    }

    /// For one that has come from outside.
    pub fn check(&self) -> Result<()> {
        let Self { name, dtype, shape, .. } = self;
        check_array_name(name.trim_start_matches(MASKS).trim_start_matches(REWARD_INPUTS))?;
        // A field's own axes may come after those of a slice and a stack, or of an update's ids.
        if shape.len() > 2 * MAX_RANK {
            bail!(InvalidInput, "it has {} axes; the limit is {MAX_RANK}", shape.len());
        }
        let varying = shape.iter().filter(|&&side| side == shape::VARIABLE).count();
        if varying > shape::entry_bytes(*dtype, shape).map_or(0, |_| 1) {
            bail!(
                InvalidInput,
                "its lists can vary in length at only one level, and must have numbers"
            );
        }
        Ok(())
    }

    pub fn describes(&self, name: &str, value: &Value<'_>) -> bool {
        (&*self.name, self.dtype, &*self.shape, self.is_literal)
            == (name, value.dtype, &*value.shape, value.is_literal)
    }

    /// Those of a row, or its items if it is ragged.
    pub fn elements(&self) -> usize {
        shape::cells(&self.shape)
    }

    /// `None` if it has items.
    pub fn element_bytes(&self) -> Option<usize> {
        self.dtype.size().filter(|_| !shape::is_ragged(&self.shape))
    }
}

#[derive(Clone)]
pub(super) struct WireArray {
    pub head: Arc<Head>,
    pub bytes: Buffer,
    /// For strings and ragged values, where each starts, and where the last ends.
    pub bounds: Vec<usize>,
}

/// A column that rows are still being added to.
pub(super) struct GrowingArray {
    pub head: Arc<Head>,
    bytes: Vec<u8>,
    /// Empty unless it has items.
    bounds: Vec<usize>,
    /// The size that it had when it was last taken. Growing to that would copy it twice.
    usual_bytes: usize,
}

impl GrowingArray {
    pub fn new(head: Arc<Head>) -> Self {
        let bounds = if head.element_bytes().is_some() { Vec::new() } else { vec![0] };
        Self { head, bytes: Vec::new(), bounds, usual_bytes: 0 }
    }

    pub fn push(&mut self, value: &Value<'_>) {
        self.bytes.reserve_exact(std::mem::take(&mut self.usual_bytes));
        self.bytes.extend_from_slice(value.raw());
        for item in value.items() {
            self.bytes.extend_from_slice(item);
            self.bounds.push(self.bytes.len());
        }
    }

    /// Leaves it empty, for more rows of the same kind.
    pub fn take(&mut self) -> WireArray {
        let next = Self { usual_bytes: self.bytes.len(), ..Self::new(self.head.clone()) };
        // It may be kept for long, and counts as no more than it holds.
        if self.bytes.capacity() > 2 * self.bytes.len() {
            self.bytes.shrink_to_fit();
        }
        std::mem::replace(self, next).finish()
    }

    fn finish(self) -> WireArray {
        WireArray { head: self.head, bytes: Buffer::from_vec(self.bytes), bounds: self.bounds }
    }
}

struct Contents(Array);

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl WireArray {
    /// All of `value` is one row.
    pub fn one_row(name: &str, value: &Value<'_>, is_extra: bool) -> Self {
        Self::copied(Head::of(name, value, is_extra).into(), value)
    }

    /// The first axis of `value` is the rows.
    pub fn copy_of(name: &str, value: &Value<'_>, is_extra: bool) -> Self {
        let mut head = Head::of(name, value, is_extra);
        head.shape.remove(0);
        Self::copied(head.into(), value)
    }

    fn copied(head: Arc<Head>, value: &Value<'_>) -> Self {
        let mut growing = GrowingArray::new(head);
        growing.push(value);
        growing.finish()
    }

    /// The first axis of `array` is the rows.
    pub fn of_array(name: &str, array: Array, is_extra: bool) -> Self {
        let (dtype, shape) = (array.dtype(), array.shape()[1..].to_vec());
        Self::holding(
            Head { name: name.into(), dtype, shape, is_literal: false, is_extra }.into(),
            array,
        )
    }

    /// A tensor is not copied.
    fn holding(head: Arc<Head>, array: Array) -> Self {
        if array.has_items() {
            return Self::copied(head, &Value::from(&array));
        }
        Self { head, bytes: bytes::Bytes::from_owner(Contents(array)).into(), bounds: Vec::new() }
    }

    pub fn extra<T: Element>(name: &str, values: &[T]) -> Self {
        Self::copy_of(name, &values.into(), true)
    }

    /// Where the elements of some rows are, counted in elements.
    pub fn span(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start * self.head.elements()..rows.end * self.head.elements()
    }

    /// The contents of some rows, in a `shape` that has as many elements.
    pub fn value(&self, rows: Range<usize>, shape: &[usize]) -> Value<'_> {
        let (Range { start, end }, dtype) = (self.span(&rows), self.head.dtype);
        let item = |bounds: &[usize]| &self.bytes[bounds[0]..bounds[1]];
        let items = || self.bounds[start..=end].windows(2).map(item).collect();
        let value = match self.head.element_bytes() {
            Some(size) => Value::from_raw(dtype, shape, &self.bytes[start * size..end * size]),
            None => Value::from_items(dtype, items()).with_shape(shape),
        };
        if self.head.is_literal { value.literal() } else { value }
    }

    /// The numbers of some rows, cast as a write's would be.
    pub fn numbers<T: Element + Pod>(&self, rows: Range<usize>) -> Result<Vec<T>> {
        let (value, dtype) = (self.value(rows, &[]), self.head.dtype);
        let cast = || match self.head.element_bytes() {
            Some(_) if dtype == T::DTYPE => Ok(bytemuck::pod_collect_to_vec(value.raw())),
            Some(_) if !dtype.is_float() || T::DTYPE.is_float() => {
                Ok(bytemuck::pod_collect_to_vec(&convert(value.raw(), dtype, T::DTYPE)?))
            }
            _ => bail!(InvalidInput, "it is {dtype}, not {}", T::DTYPE),
        };
        cast().at(|| format!("column {:?}", self.head.name))
    }
}

#[derive(Clone, Default)]
pub(super) struct Sheet {
    pub rows: usize,
    pub columns: Vec<WireArray>,
}

impl Sheet {
    pub fn of_bytes(name: &str, bytes: &[u8]) -> Self {
        Self { rows: 1, columns: vec![WireArray::one_row(name, &bytes.into(), true)] }
    }

    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|column| column.bytes.len() + size_of_val(&column.bounds[..])).sum()
    }

    pub fn extra(&self, name: &str) -> Option<&WireArray> {
        self.columns.iter().find(|column| column.head.is_extra && column.head.name == name)
    }

    /// All the numbers of a column, which another program need not have marked as an extra.
    pub fn numbers<T: Element + Pod>(&self, name: &str) -> Result<Vec<T>> {
        let column = self.extra(name).or_else(|| self.columns.iter().find(|c| c.head.name == name));
        column
            .ok_or_else(|| error!(InvalidInput, "there is no column {name:?}"))?
            .numbers(0..self.rows)
    }

    fn fields(&self) -> impl Iterator<Item = &WireArray> {
        self.columns.iter().filter(|column| !column.head.is_extra)
    }

    pub fn fields_at(&self, row: usize) -> Vec<NamedValue<'_>> {
        self.fields().map(|c| (&*c.head.name, c.value(row..row + 1, &c.head.shape))).collect()
    }

    pub fn whole_fields(&self) -> Vec<NamedValue<'_>> {
        let shape = |column: &WireArray| [&[self.rows], &column.head.shape[..]].concat();
        self.fields().map(|c| (&*c.head.name, c.value(0..self.rows, &shape(c)))).collect()
    }

    /// Makes a request of pieces with the same heads, unless it is far larger than its bytes.
    pub fn join(mut pieces: Vec<Self>) -> Result<Self> {
        let rows = pieces.iter().map(|piece| piece.rows).fold(0, usize::saturating_add);
        let limit = MOST_EMPTY_ROWS + pieces.iter().map(Self::bytes).sum::<usize>();
        for WireArray { head, .. } in pieces.iter().take(1).flat_map(|piece| &piece.columns) {
            if empty_rows(&head.shape).saturating_mul(rows) > limit {
                let (name, shape) = (&head.name, [&[rows], &head.shape[..]].concat());
                bail!(
                    InvalidInput,
                    "{name:?} comes in the shape {shape:?}, which is over the limit of {limit} \
                     empty rows in this request; send fewer at a time"
                );
            }
        }
        if rows > limit {
            bail!(InvalidInput, "the request has {rows} rows, but no column");
        }
        if pieces.len() <= 1 {
            return Ok(pieces.pop().unwrap_or_default());
        }
        let whole_column = |(position, first): (usize, &WireArray)| {
            let mut whole = GrowingArray::new(first.head.clone());
            whole.bytes.reserve_exact(pieces.iter().map(|p| p.columns[position].bytes.len()).sum());
            pieces.iter().for_each(|p| whole.push(&p.columns[position].value(0..p.rows, &[])));
            whole.finish()
        };
        Ok(Self { rows, columns: pieces[0].columns.iter().enumerate().map(whole_column).collect() })
    }
}

/// A sheet that has arrived, in arrays of its own.
pub(super) struct Assembly {
    pub rows: usize,
    pub columns: Vec<(Arc<Head>, Array)>,
}

impl Assembly {
    /// Adds a field that has come through shared memory.
    pub fn insert(&mut self, position: usize, field: Field, loan: Box<dyn Loan>) -> Result<()> {
        let array = Array::in_loan(&field, self.rows, loan)?;
        let Field { name, dtype, shape, .. } = field;
        let head = Head { name, dtype, shape, is_literal: false, is_extra: false };
        self.columns.insert(position.min(self.columns.len()), (head.into(), array));
        Ok(())
    }

    pub fn into_sheet(self) -> Sheet {
        let column = |(head, array)| WireArray::holding(head, array);
        Sheet { rows: self.rows, columns: self.columns.into_iter().map(column).collect() }
    }
}
