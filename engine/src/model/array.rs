use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};

use super::dtype::{DType, Element};
use super::error::{Result, bail, error};
use super::image::Label;
use super::loan::Loan;
use super::recycler::{Recycler, SMALLEST_RECYCLED_BYTES};
use super::value::Value;
use super::{Shape, loan, memory, shape};

/// An owned, row-major array of one field's values.
#[derive(Debug)]
pub struct Array {
    dtype: DType,
    shape: Shape,
    elements: Elements,
    /// Where its memory goes when it is dropped.
    home: Weak<Recycler>,
}

impl Clone for Array {
    fn clone(&self) -> Self {
        let elements = match (&self.elements, self.dtype.size()) {
            (Elements::Items(items, filling), _) => Elements::Items(items.clone(), filling.clone()),
            (_, Some(2)) => Elements::Two(pod_collect_to_vec(self.as_bytes())),
            (_, Some(4)) => Elements::Four(pod_collect_to_vec(self.as_bytes())),
            (_, Some(8)) => Elements::Eight(pod_collect_to_vec(self.as_bytes())),
            _ => Elements::One(self.as_bytes().to_vec()),
        };
        Self { dtype: self.dtype, shape: self.shape.clone(), elements, home: self.home.clone() }
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.as_bytes(), self.items())
            == (other.dtype, &other.shape, other.as_bytes(), other.items())
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade() {
            home.keep(self.elements.take());
        }
    }
}

/// Allocated by element size, so that they are aligned and can be handed over as a typed `Vec`.
#[derive(Debug)]
pub(super) enum Elements {
    One(Vec<u8>),
    Two(Vec<u16>),
    Four(Vec<u32>),
    Eight(Vec<u64>),
    Lent(Box<dyn Loan>),
    Items(Vec<Vec<u8>>, Filling),
}

/// What an array of items keeps while it is filled.
#[derive(Clone, Debug, Default)]
pub(super) struct Filling {
    /// The bytes that may still be copied in, while [`Array::ration`] holds.
    ration: Option<i64>,
    /// The row that has each packet group.
    #[expect(clippy::box_collection, reason = "every array is as large as its largest kind")]
    groups: Option<Box<HashMap<[u8; 16], usize>>>,
}

impl Elements {
    #[inline]
    fn zeroed(dtype: DType, shape: &[usize]) -> Result<Self> {
        let len = shape::cells(shape);
        Ok(match dtype.size().filter(|_| !shape::is_ragged(shape)) {
            Some(1) => Self::One(memory::zeroed(len)?),
            Some(2) => Self::Two(memory::zeroed(len)?),
            Some(4) => Self::Four(memory::zeroed(len)?),
            Some(_) => Self::Eight(memory::zeroed(len)?),
            None => Self::Items(memory::collect((0..len).map(|_| Vec::new()))?, Filling::default()),
        })
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::One(Vec::new()))
    }

    pub fn element_bytes(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Two(_) => 2,
            Self::Four(_) => 4,
            Self::Eight(_) => 8,
            Self::Lent(_) | Self::Items(..) => 0,
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::One(bits) => bits,
            Self::Two(bits) => cast_slice(bits),
            Self::Four(bits) => cast_slice(bits),
            Self::Eight(bits) => cast_slice(bits),
            Self::Lent(loan) => loan,
            Self::Items(..) => &[],
        }
    }
}

#[inline]
fn shape_of(rows: usize, row_shape: &[usize]) -> Shape {
    let mut shape = Shape::from_elem(rows, 1);
    row_shape.iter().for_each(|&side| shape.push(side));
    shape
}

impl Array {
    /// From now on, strings past the first `bytes` are only counted. Their size is not known until
    /// they have been found, and may be too much to copy.
    pub(crate) fn ration(&mut self, bytes: usize) {
        if let Elements::Items(_, Filling { ration: left, .. }) = &mut self.elements {
            *left = Some(bytes as i64);
        }
    }

    /// Ends a ration of `bytes`, and returns how many were asked for.
    pub(crate) fn end_ration(&mut self, bytes: usize) -> usize {
        let Elements::Items(_, Filling { ration: left, .. }) = &mut self.elements else { return 0 };
        left.take().map_or(0, |left| (bytes as i64 - left) as usize)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis. In a ragged field's, one is [`Field::VARIABLE`](super::Field::VARIABLE).
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements.
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not the array's type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_type::<T>()?;
        bytemuck::checked::try_cast_slice(self.as_bytes())
            .map_err(|_| error!(InvalidInput, "the array holds a bool that is neither 0 nor 1"))
    }

    /// The elements, in the same memory.
    ///
    /// # Errors
    /// `InvalidInput` if `T` is not the array's type.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        self.check_type::<T>()?;
        self.home = Weak::new();
        Ok(match self.elements.take() {
            Elements::One(bits) => T::from_bits(bits),
            Elements::Two(bits) => T::from_bits(bits),
            Elements::Four(bits) => T::from_bits(bits),
            Elements::Eight(bits) => T::from_bits(bits),
            Elements::Lent(loan) => {
                self.elements = Elements::Lent(loan);
                self.clone().into_vec()?
            }
            Elements::Items(..) => Vec::new(),
        })
    }

    fn check_type<T: Element>(&self) -> Result<()> {
        if T::DTYPE != self.dtype {
            bail!(InvalidInput, "the array holds {}, not {}", self.dtype, T::DTYPE);
        }
        if self.has_items() {
            bail!(InvalidInput, "the array is ragged; get its elements from `packed`");
        }
        Ok(())
    }

    /// Of a ragged array, all the values end to end, and where each starts along their first axis,
    /// with the end of the last.
    ///
    /// # Errors
    /// `InvalidInput` if it is not ragged.
    ///
    /// # Example
    /// ```
    /// use replaydb::{DType, Database, Field, Schema, Steps, TableOptions, Value};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let schema = Schema::new([Field::new("tokens", DType::I32, &[Field::VARIABLE])])?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// let table = db.table_with("rollouts", TableOptions::new().schema(schema))?;
    /// table.extend(&Steps::new().with("tokens", Value::ragged(&[vec![7, 8], vec![9]], &[])))?;
    ///
    /// let (values, offsets) = table.get(&[1, 0], None)?.get("tokens").unwrap().packed()?;
    /// assert_eq!((values.as_slice::<i32>()?, &offsets[..]), (&[9, 7, 8][..], &[0, 1, 3][..]));
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn packed(&self) -> Result<(Self, Vec<u64>)> {
        let Some(((_, inner), entry_bytes)) =
            shape::split_ragged(&self.shape).zip(shape::entry_bytes(self.dtype, &self.shape))
        else {
            bail!(InvalidInput, "the array is not ragged");
        };
        let (mut offsets, mut entries) = (memory::with_capacity(self.items().len() + 1)?, 0);
        offsets.push(0);
        for item in self.items() {
            if !item.len().is_multiple_of(entry_bytes) {
                bail!(Corrupt, "a ragged value has {} bytes, in rows of {entry_bytes}", item.len());
            }
            entries += item.len() / entry_bytes;
            offsets.push(entries as u64);
        }
        let mut values = Self::try_zeroed_rows(self.dtype, entries, inner)?;
        let bytes = values.bytes_mut();
        for (item, &start) in self.items().iter().zip(&offsets) {
            bytes[start as usize * entry_bytes..][..item.len()].copy_from_slice(item);
        }
        Ok((values, offsets))
    }

    /// The little-endian bytes of a tensor; empty for byte strings, text and ragged values.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.elements.bytes()
    }

    /// The byte strings, the UTF-8 of each text, or the bytes of each ragged value; else empty.
    pub fn items(&self) -> &[Vec<u8>] {
        match &self.elements {
            Elements::Items(items, _) => items,
            _ => &[],
        }
    }

    /// For the bindings, which lend the memory to NumPy.
    #[doc(hidden)]
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.elements {
            Elements::One(bits) => bits,
            Elements::Two(bits) => cast_slice_mut(bits),
            Elements::Four(bits) => cast_slice_mut(bits),
            Elements::Eight(bits) => cast_slice_mut(bits),
            Elements::Lent(loan) => loan,
            Elements::Items(..) => &mut [],
        }
    }
}

#[doc(hidden)]
impl Array {
    #[inline]
    pub fn has_items(&self) -> bool {
        matches!(self.elements, Elements::Items(..))
    }

    /// Zeros, or empty items.
    pub fn try_zeroed_rows(dtype: DType, rows: usize, row_shape: &[usize]) -> Result<Self> {
        let shape = shape_of(rows, row_shape);
        let elements = Elements::zeroed(dtype, &shape)?;
        Ok(Self { dtype, shape, elements, home: Weak::new() })
    }

    /// As [`Self::try_zeroed_rows`], in lent or recycled memory if there is some. Then only `blanks` are
    /// zeroed, of `cells` equal parts, and the caller must overwrite the others.
    #[inline]
    pub fn reusing(
        recycler: &Arc<Recycler>,
        (dtype, rows, row_shape): (DType, usize, &[usize]),
        (cells, blanks): (usize, impl Iterator<Item = usize>),
    ) -> Result<Self> {
        let size = dtype.size().filter(|_| !shape::is_ragged(row_shape)).unwrap_or(0);
        let shape = shape_of(rows, row_shape);
        let len = shape::cells(&shape);
        let is_large = len * size >= SMALLEST_RECYCLED_BYTES;
        let (home, used) = match is_large.then(|| loan::borrow(len * size)) {
            Some(Some(loan)) => (Weak::new(), Some(Elements::Lent(loan))),
            Some(None) => (Arc::downgrade(recycler), recycler.take(size, len * size)),
            None => (Weak::new(), None),
        };
        let Some(elements) = used else {
            return Ok(Self { dtype, elements: Elements::zeroed(dtype, &shape)?, shape, home });
        };
        let mut array = Self { dtype, shape, elements, home };
        let (bytes, width) = (array.bytes_mut(), len * size / cells);
        blanks.for_each(|cell| bytes[cell * width..][..width].fill(0));
        Ok(array)
    }

    /// The size of the elements, as the limit on a batch counts it.
    pub fn size(&self) -> usize {
        self.as_bytes().len()
            + self.items().iter().map(|item| item_size(item)).sum::<usize>()
            + size_of_val(self.items())
    }

    /// A tensor whose elements are already in lent memory.
    pub fn in_loan(field: &super::Field, rows: usize, loan: Box<dyn Loan>) -> Result<Self> {
        if field.width().and_then(|width| width.checked_mul(rows)) != Some(loan.len()) {
            bail!(InvalidInput, "field {:?} has the wrong length for its shape", field.name);
        }
        let (dtype, shape) = (field.dtype, shape_of(rows, &field.shape));
        Ok(Self { dtype, shape, elements: Elements::Lent(loan), home: Weak::new() })
    }

    /// If its elements are in lent memory, that leaves it without them.
    pub fn take_loan(&mut self) -> Option<Box<dyn Loan>> {
        match self.elements.take() {
            Elements::Lent(loan) => return Some(loan),
            own => self.elements = own,
        }
        None
    }

    /// One step's value, in an array with one leading axis.
    pub fn row(&self, row: usize) -> &[u8] {
        self.cell(row, self.shape[0])
    }

    /// One of `count` values of equal size, counting through all the leading axes.
    pub fn cell(&self, index: usize, count: usize) -> &[u8] {
        let width = self.as_bytes().len() / count;
        match &self.elements {
            Elements::Items(items, _) => &items[index],
            _ => &self.as_bytes()[index * width..][..width],
        }
    }

    /// A byte string or a text for each step.
    pub fn from_items(dtype: DType, items: Vec<Vec<u8>>) -> Self {
        let shape = shape_of(items.len(), &[]);
        Self {
            dtype,
            shape,
            elements: Elements::Items(items, Filling::default()),
            home: Weak::new(),
        }
    }

    pub fn items_mut(&mut self) -> &mut [Vec<u8>] {
        match &mut self.elements {
            Elements::Items(items, _) => items,
            _ => &mut [],
        }
    }

    /// The bytes of some rows of a tensor.
    pub fn rows_mut(&mut self, rows: Range<usize>) -> &mut [u8] {
        let width = self.as_bytes().len() / self.shape[0].max(1);
        &mut self.bytes_mut()[rows.start * width..rows.end * width]
    }

    pub fn copy_of_rows(&self, rows: Range<usize>) -> Result<Self> {
        let mut copy = Self::try_zeroed_rows(self.dtype, rows.len(), &self.shape[1..])?;
        rows.enumerate().for_each(|(to, from)| copy.set_row(to, self.row(from)));
        Ok(copy)
    }

    /// Sets a row to an item that may lean on a `base`. Of the frames of one packet group, only the
    /// first that comes gets the group.
    #[inline]
    pub(crate) fn set_item(&mut self, row: usize, item: &[u8], base: Option<&[u8]>) {
        let leaning = base.and_then(|base| Some((Label::of(item)?, base)));
        let (Some((label, base)), Elements::Items(_, filling)) = (leaning, &mut self.elements)
        else {
            return self.set_row(row, item);
        };
        let has_group =
            *filling.groups.get_or_insert_default().entry(label.group).or_insert(row) == row;
        let group = label.group_in([base].into_iter()).filter(|_| has_group);
        self.items_mut()[row] = label.with(group.unwrap_or_default());
    }

    /// Sets one step's value, counting steps through all the leading axes.
    pub fn set_row(&mut self, row: usize, value: &[u8]) {
        match &mut self.elements {
            Elements::Items(items, Filling { ration: left, .. }) => {
                left.iter_mut().for_each(|left| *left -= item_size(value) as i64);
                if left.is_none_or(|left| left >= 0) {
                    items[row] = value.to_vec();
                }
            }
            _ => self.bytes_mut()[row * value.len()..][..value.len()].copy_from_slice(value),
        }
    }
}

/// What a string takes on the heap, where even one byte needs a block.
fn item_size(item: &[u8]) -> usize {
    if item.is_empty() { 0 } else { item.len() + 32 }
}

impl<'a> From<&'a Array> for Value<'a> {
    fn from(array: &'a Array) -> Self {
        if !array.has_items() {
            return Value::from_raw(array.dtype, &array.shape, array.as_bytes());
        }
        let items = array.items().iter().map(Vec::as_slice).collect();
        Value::from_items(array.dtype, items).with_shape(&array.shape)
    }
}
