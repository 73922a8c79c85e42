use super::dtype::{DType, Element};
use super::shape::{self, Shape, VARIABLE};

/// A borrowed tensor, scalar, byte string or text on its way into a table.
///
/// Scalars, slices, arrays, vectors and strings convert with `into()`. [`Value::with_shape`]
/// gives a flat slice its dimensions.
///
/// ```
/// use replaydb::Value;
///
/// let pixels = vec![0u8; 84 * 84];
/// let frame = Value::from(&pixels).with_shape(&[84, 84]);
/// let reward = Value::from(1.5f32);
/// let task = Value::from("open the drawer");
/// ```
#[derive(Clone, Debug)]
pub struct Value<'a> {
    #[doc(hidden)]
    pub dtype: DType,
    #[doc(hidden)]
    pub shape: Shape,
    #[doc(hidden)]
    pub is_literal: bool,
    data: Data<'a>,
}

#[derive(Clone, Debug)]
enum Data<'a> {
    Scalar([u8; 8]),
    Tensor(&'a [u8]),
    Items(Vec<&'a [u8]>),
}

impl<'a> Value<'a> {
    /// A tensor given as little-endian bytes in row-major order.
    pub fn from_raw(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Self::new(dtype, shape, Data::Tensor(bytes))
    }

    /// One step's byte string.
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self::from_items(DType::Bytes, vec![bytes]).with_shape(&[])
    }

    /// A byte string for each of several steps.
    pub fn byte_strings<T: AsRef<[u8]>>(items: &'a [T]) -> Self {
        Self::from_items(DType::Bytes, items.iter().map(AsRef::as_ref).collect())
    }

    /// A text for each of several steps.
    pub fn texts<T: AsRef<str>>(items: &'a [T]) -> Self {
        Self::from_items(DType::Text, items.iter().map(|text| text.as_ref().as_bytes()).collect())
    }

    /// A value of a ragged field for each of several steps. Each has its elements row by row, and
    /// `inner` are the sides after the one that varies.
    pub fn ragged<T: Element>(values: &'a [impl AsRef<[T]>], inner: &[usize]) -> Self {
        let items = values.iter().map(|value| bytemuck::cast_slice(value.as_ref())).collect();
        let mut value = Self::from_items(T::DTYPE, items);
        value.shape.extend([VARIABLE].into_iter().chain(inner.iter().copied()));
        value
    }

    /// Replaces the shape. The write that receives the value checks it against the length.
    #[must_use]
    pub fn with_shape(mut self, shape: &[usize]) -> Self {
        self.shape = Shape::from_slice(shape);
        self
    }

    /// Marks numbers whose type nobody chose, such as Python's. They are rounded into any float
    /// field, and as a table's first `reward` they make it float32.
    #[must_use]
    pub fn literal(mut self) -> Self {
        self.is_literal = self.dtype.size().is_some();
        self
    }

    #[inline]
    fn new(dtype: DType, shape: &[usize], data: Data<'a>) -> Self {
        Self { dtype, shape: Shape::from_slice(shape), is_literal: false, data }
    }
}

#[doc(hidden)]
impl<'a> Value<'a> {
    pub fn from_items(dtype: DType, items: Vec<&'a [u8]>) -> Self {
        Self::new(dtype, &[items.len()], Data::Items(items))
    }

    /// An image file for each step, in place of a tensor of this type and shape.
    pub fn from_images(dtype: DType, shape: &[usize], files: &'a [Vec<u8>]) -> Self {
        let mut value = Self::from_items(dtype, files.iter().map(Vec::as_slice).collect());
        value.shape.extend_from_slice(shape);
        value
    }

    /// The bytes of a tensor; empty for byte strings and text.
    pub fn raw(&self) -> &[u8] {
        match &self.data {
            Data::Scalar(bytes) => &bytes[..self.dtype.size().unwrap_or(0)],
            Data::Tensor(bytes) => bytes,
            Data::Items(_) => &[],
        }
    }

    /// The byte strings, texts or ragged values; empty for a tensor.
    pub fn items(&self) -> &[&'a [u8]] {
        match &self.data {
            Data::Items(items) => items,
            _ => &[],
        }
    }

    /// Whether there are exactly as many elements as the shape says.
    pub fn fills_its_shape(&self) -> bool {
        if shape::is_ragged(&self.shape) {
            let are_whole =
                |bytes| self.items().iter().all(|item| item.len().is_multiple_of(bytes));
            return shape::cells(&self.shape) == self.items().len()
                && shape::entry_bytes(self.dtype, &self.shape).is_some_and(are_whole);
        }
        let (unit, held) = match self.dtype.size() {
            Some(_) if matches!(self.data, Data::Items(_)) => return true,
            Some(size) => (size, self.raw().len()),
            None => (1, self.items().len()),
        };
        self.shape.iter().try_fold(unit, |total, &side| total.checked_mul(side)) == Some(held)
    }
}

impl<T: Element> From<T> for Value<'_> {
    fn from(scalar: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&scalar));
        Self::new(T::DTYPE, &[], Data::Scalar(bytes))
    }
}

impl<'a, T: Element> From<&'a [T]> for Value<'a> {
    fn from(elements: &'a [T]) -> Self {
        Self::from_raw(T::DTYPE, &[elements.len()], bytemuck::cast_slice(elements))
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for Value<'a> {
    fn from(elements: &'a [T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for Value<'a> {
    fn from(elements: &'a Vec<T>) -> Self {
        elements.as_slice().into()
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::from_items(DType::Text, vec![text.as_bytes()]).with_shape(&[])
    }
}
