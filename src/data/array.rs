use super::{DType, Element, Shape, Value};
use crate::error::{Result, bail, error};

/// An owned, row-major array of one field's values.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    dtype: DType,
    shape: Shape,
    /// Words rather than bytes, so that every element type is aligned.
    words: Vec<u64>,
    byte_len: usize,
    items: Vec<Vec<u8>>,
}

impl Array {
    /// Zeros, or empty strings. The caller has checked the size against its limit.
    pub(crate) fn zeroed(dtype: DType, shape: &[usize]) -> Self {
        let elements: usize = shape.iter().product();
        let byte_len = elements * dtype.size().unwrap_or(0);
        let items = if dtype.size().is_none() { vec![Vec::new(); elements] } else { Vec::new() };
        let words = vec![0; byte_len.div_ceil(8)];
        Self { dtype, shape: Shape::from_slice(shape), words, byte_len, items }
    }

    /// As [`Self::zeroed`], with a leading axis of `rows`.
    pub(crate) fn zeroed_rows(dtype: DType, rows: usize, row_shape: &[usize]) -> Self {
        let shape: Shape = std::iter::once(rows).chain(row_shape.iter().copied()).collect();
        Self::zeroed(dtype, &shape)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements. Fails if `T` is not the array's type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype {
            bail!(InvalidInput, "the array holds {}, not {}", self.dtype, T::DTYPE);
        }
        bytemuck::checked::try_cast_slice(self.as_bytes())
            .map_err(|_| error!(InvalidInput, "the array holds a bool that is neither 0 nor 1"))
    }

    /// The little-endian bytes of a tensor; empty for byte strings and text.
    pub fn as_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.byte_len]
    }

    /// The byte strings, or the UTF-8 of each text; empty for a tensor.
    pub fn items(&self) -> &[Vec<u8>] {
        &self.items
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.byte_len]
    }

    /// Sets one step's value, counting steps through all the leading axes.
    pub(crate) fn set_row(&mut self, row: usize, value: &[u8]) {
        match self.dtype.size() {
            Some(_) => self.bytes_mut()[row * value.len()..][..value.len()].copy_from_slice(value),
            None => self.items[row] = value.to_vec(),
        }
    }
}

impl<'a> From<&'a Array> for Value<'a> {
    fn from(array: &'a Array) -> Self {
        if array.dtype.size().is_some() {
            return Value::from_raw(array.dtype, &array.shape, array.as_bytes());
        }
        let items = array.items.iter().map(Vec::as_slice).collect();
        Value::from_items(array.dtype, items).with_shape(&array.shape)
    }
}
