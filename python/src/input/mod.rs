//! From a mapping of scalars, lists, arrays and tensors to the library's values.

mod array;
mod nested;
mod ragged;

use numpy::{
    PyArrayDescr, PyArrayDescrMethods, PyReadonlyArray1, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyMapping, PyString};
use replaydb::remote::calls::AnyTable;
use replaydb::{DType, Shape, Steps, Value, limits};

pub use array::{dtype_of, to_array, widen_bfloat16};
pub use nested::Nested;
pub use ragged::ragged_class;

use crate::arguments::Object;
use crate::errors::{at, call, invalid, to_python};
use array::{Converted, asarray};
use nested::{MAX_NESTING, too_deep};
use ragged::Rows;

/// A copy of a smaller array costs less than borrowing it.
const LARGEST_COPIED_BYTES: usize = 64 << 10;
/// A larger write is checked by its shapes before it is converted. A broadcast array, a range or a
/// list that repeats another may stand for far more than it takes.
const LARGEST_UNCHECKED_BYTES: usize = 16 << 20;
/// What converting takes for each string, besides its contents.
const STRING_BYTES: usize = 128;

/// Holds the Python objects that one write's values borrow from.
pub struct Fields<'py> {
    entries: Vec<(Name, Data<'py>)>,
    /// What converting them all takes.
    bytes: usize,
    mappings: usize,
}

/// The axes that come before each field's own.
pub enum Leading<'a> {
    Shape(&'a [usize]),
    /// One, as long as the first field has it.
    Rows,
}

enum Name {
    Plain(PyBackedStr),
    Nested(String),
}

impl Name {
    fn as_str(&self) -> &str {
        match self {
            Self::Plain(name) => name,
            Self::Nested(name) => name,
        }
    }
}

enum Data<'py> {
    Scalar(Value<'static>),
    Tensor {
        dtype: DType,
        shape: Shape,
        memory: Memory<'py>,
        is_literal: bool,
    },
    Texts(Vec<PyBackedStr>, Vec<usize>),
    ByteStrings(Vec<PyBackedBytes>, Vec<usize>),
    /// The values are a tensor.
    Ragged(Rows, Box<Self>),
    Unconverted {
        dtype: DType,
        shape: Vec<usize>,
        sequence: Box<Sequence<'py>>,
    },
}

enum Memory<'py> {
    Copied(Bound<'py, PyBytes>),
    Borrowed(PyReadonlyArray1<'py, u8>),
}

impl<'py> Fields<'py> {
    pub fn new(mapping: &Object<'py>, table: &AnyTable, leading: Leading<'_>) -> PyResult<Self> {
        let mut fields = Self { entries: Vec::with_capacity(8), bytes: 0, mappings: 0 };
        if !fields.push_all(None, mapping, 0)? {
            let kind = mapping.get_type().name()?;
            return Err(invalid(format!("steps are a mapping from names to values, not {kind}")));
        }
        if fields.bytes > LARGEST_UNCHECKED_BYTES {
            fields.check_and_convert(mapping.py(), table, leading)?;
        }
        Ok(fields)
    }

    /// One value that is no step's yet, so that no table can say what fits.
    pub fn of_one(name: &Object<'py>, value: &Object<'py>) -> PyResult<Self> {
        let mut fields = Self { entries: Vec::new(), bytes: 0, mappings: 0 };
        fields.push(None, name, value, 0)?;
        if fields.bytes > limits::MAX_VALUE_BYTES {
            let limit = limits::MAX_VALUE_BYTES;
            return Err(invalid(format!(
                "field {name:?} is over the limit of {limit} bytes a step"
            )));
        }
        fields.convert_all(name.py()).map(|()| fields)
    }

    #[cold]
    fn check_and_convert(
        &mut self,
        py: Python<'_>,
        table: &AnyTable,
        leading: Leading,
    ) -> PyResult<()> {
        let rows = [self.rows()];
        let leading = match leading {
            Leading::Shape(shape) => shape,
            Leading::Rows => &rows,
        };
        let steps = self.steps();
        call(py, || table.check_outline(&steps, leading))?;
        drop(steps);
        self.convert_all(py)
    }

    fn convert_all(&mut self, py: Python<'_>) -> PyResult<()> {
        for (name, data) in &mut self.entries {
            if let Data::Unconverted { sequence, .. } = data {
                let convert = || {
                    replaydb::memory::check(sequence.bytes()).map_err(to_python)?;
                    sequence.convert()
                };
                *data =
                    convert().map_err(|e| at(py, format_args!("field {:?}", name.as_str()), e))?;
            }
        }
        Ok(())
    }

    pub fn steps(&self) -> Steps<'_> {
        self.values().fold(Steps::new(), |all, (name, value)| all.with(name, value))
    }

    #[inline]
    pub fn values(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.entries.iter().map(|(name, data)| (name.as_str(), data.value()))
    }

    /// The length of the first field's leading axis.
    pub fn rows(&self) -> usize {
        let first = match self.entries.first().map(|entry| &entry.1) {
            Some(Data::Tensor { shape, .. } | Data::Ragged(Rows { leading: shape, .. }, _)) => {
                shape.first()
            }
            Some(
                Data::Unconverted { shape, .. }
                | Data::Texts(_, shape)
                | Data::ByteStrings(_, shape),
            ) => shape.first(),
            _ => None,
        };
        first.copied().unwrap_or(0)
    }

    /// Returns false if `value` is not a mapping.
    fn push_all(
        &mut self,
        parent: Option<&str>,
        value: &Object<'py>,
        depth: usize,
    ) -> PyResult<bool> {
        if let Ok(dict) = value.cast::<PyDict>() {
            dict.iter().try_for_each(|(key, value)| self.push(parent, &key, &value, depth))?;
        } else if let Ok(mapping) = value.cast::<PyMapping>() {
            limits::check_array_count(mapping.len()?).map_err(to_python)?;
            for item in mapping.items()? {
                let (key, value): (Object, Object) = item.extract()?;
                self.push(parent, &key, &value, depth)?;
            }
        } else {
            return Ok(false);
        }
        // Mappings may share their parts too, and empty ones add no field.
        self.mappings += 1;
        limits::check_array_count(self.mappings / MAX_NESTING).map_err(to_python)?;
        Ok(true)
    }

    fn push(
        &mut self,
        parent: Option<&str>,
        key: &Object<'py>,
        value: &Object<'py>,
        depth: usize,
    ) -> PyResult<()> {
        let key: PyBackedStr =
            key.extract().map_err(|cause| match key.is_instance_of::<PyString>() {
                true => at(key.py(), format_args!("field {key:?}"), cause),
                false => invalid(format!("a field's name is text, not {key:?}")),
            })?;
        limits::check_array_name(&key).map_err(to_python)?;
        let name = match parent {
            Some(parent) => Name::Nested(format!("{parent}/{key}")),
            None => Name::Plain(key),
        };
        let in_field = |cause| at(value.py(), format_args!("field {:?}", name.as_str()), cause);
        if depth == MAX_NESTING {
            return Err(in_field(too_deep()));
        }
        let data = match scalar(value).map_err(in_field)? {
            Some(scalar) => scalar,
            None if !value.is_exact_instance_of::<PyUntypedArray>()
                && self.push_all(Some(name.as_str()), value, depth + 1)? =>
            {
                return Ok(());
            }
            None => self.sequence(value).map_err(in_field)?,
        };
        self.entries.push((name, data));
        limits::check_array_count(self.entries.len()).map_err(to_python)
    }

    /// Converts the value, unless the write has become large.
    #[inline]
    fn sequence(&mut self, value: &Object<'py>) -> PyResult<Data<'py>> {
        // A step's usual value needs none of the looking below, which takes 8% of an `add`.
        if let Ok(array) = value.cast_exact::<PyUntypedArray>()
            && let descriptor = array.dtype()
            && !holds_objects(descriptor.kind())
            && let bytes @ 1..=LARGEST_COPIED_BYTES =
                array.len().saturating_mul(descriptor.itemsize())
            && self.bytes <= LARGEST_UNCHECKED_BYTES - bytes
        {
            self.bytes += bytes;
            return tensor(array, &descriptor, (dtype_of(&descriptor)?, false));
        }
        if let Some((rows, values)) = Rows::of(value)? {
            let values = Sequence::new(&values)?;
            replaydb::memory::check(values.bytes()).map_err(to_python)?;
            let values @ Data::Tensor { .. } = values.convert()? else {
                return Err(invalid("its rows have several lengths, and so must hold numbers"));
            };
            return Ok(Data::Ragged(rows, values.into()));
        }
        let sequence = Sequence::new(value)?;
        self.bytes = self.bytes.saturating_add(sequence.bytes());
        if self.bytes <= LARGEST_UNCHECKED_BYTES {
            return sequence.convert();
        }
        let (dtype, shape) = (sequence.dtype()?, sequence.sides().collect());
        Ok(Data::Unconverted { dtype, shape, sequence: Box::new(sequence) })
    }
}

/// A value that is not one of Python's numbers or a mapping.
struct Sequence<'py> {
    value: Object<'py>,
    nested: Nested<'py>,
    /// The leaf, unless it is one of Python's numbers or strings.
    leaf: Option<Converted<'py>>,
}

impl<'py> Sequence<'py> {
    #[inline]
    fn new(value: &Object<'py>) -> PyResult<Self> {
        let nested = Nested::of(value)?;
        let is_plain = is_literal(&nested.leaf) || is_string(&nested.leaf);
        let leaf = (!is_plain).then(|| to_array(&nested.leaf)).transpose()?;
        Ok(Self { value: value.clone(), nested, leaf })
    }

    fn sides(&self) -> impl Iterator<Item = usize> {
        let inner = self.leaf.iter().flat_map(|leaf| leaf.array.shape());
        self.nested.sides.iter().chain(inner).copied()
    }

    /// About what converting it takes.
    #[inline]
    fn bytes(&self) -> usize {
        let each = match self.leaf.as_ref().map(|leaf| leaf.array.dtype()) {
            Some(dtype) if holds_objects(dtype.kind()) => dtype.itemsize() + STRING_BYTES,
            Some(dtype) => dtype.itemsize(),
            None if is_string(&self.nested.leaf) => STRING_BYTES,
            None => size_of::<f64>(),
        };
        // Nothing is free for being empty: NumPy visits each list, and each step gets an id.
        let lists = self.nested.sides.iter().copied().fold(each, usize::saturating_mul);
        let rows = self.sides().next().unwrap_or(1);
        self.sides().fold(each, usize::saturating_mul).max(lists).max(rows)
    }

    /// The type of the first element, which no other can make easier to store.
    fn dtype(&self) -> PyResult<DType> {
        let first = match &self.leaf {
            Some(leaf) if leaf.is_bfloat16 => return Ok(DType::BF16),
            Some(leaf) if !holds_objects(leaf.array.dtype().kind()) => {
                return dtype_of(&leaf.array.dtype());
            }
            Some(leaf) if !leaf.array.is_empty() => leaf.array.call_method1("item", (0,))?,
            _ => self.nested.leaf.clone(),
        };
        if self.leaf.is_none() && is_literal(&first) {
            return dtype_of(&to_array(&first)?.array.dtype());
        }
        Ok(if is_byte_string(&first) { DType::Bytes } else { DType::Text })
    }

    #[inline]
    fn convert(&self) -> PyResult<Data<'py>> {
        let Self { value, nested: Nested { leaf, sides }, .. } = self;
        // NumPy would turn numbers among strings into text, and drop the strings' trailing zeros.
        let strings = || objects(&asarray(value.py())?.call1((value, "object"))?.cast_into()?);
        if is_string(leaf) {
            return strings();
        }
        let whole = self.leaf.as_ref().filter(|_| sides.is_empty()).cloned();
        let Converted { array, is_bfloat16 } = whole.map_or_else(|| to_array(value), Ok)?;
        let descriptor = array.dtype();
        if holds_objects(descriptor.kind()) {
            return strings();
        }
        let dtype = if is_bfloat16 { DType::BF16 } else { dtype_of(&descriptor)? };
        tensor(&array, &descriptor, (dtype, is_literal(leaf)))
    }
}

#[inline(always)]
fn tensor<'py>(
    array: &Bound<'py, PyUntypedArray>,
    descriptor: &Bound<'py, PyArrayDescr>,
    (dtype, is_literal): (DType, bool),
) -> PyResult<Data<'py>> {
    let is_small = array.len().saturating_mul(descriptor.itemsize()) <= LARGEST_COPIED_BYTES;
    let swap = || array.call_method1("astype", (descriptor.call_method1("newbyteorder", ("=",))?,));
    let swapped = (descriptor.is_native_byteorder() == Some(false)).then(swap).transpose()?;
    let native = swapped.as_ref().unwrap_or(array);
    let memory = if is_small {
        Memory::Copied(native.call_method0(intern!(array.py(), "tobytes"))?.cast_into()?)
    } else {
        Memory::Borrowed(native.call_method0("ravel")?.call_method1("view", ("u1",))?.extract()?)
    };
    Ok(Data::Tensor { dtype, shape: Shape::from_slice(array.shape()), memory, is_literal })
}

impl Data<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Tensor { memory: Memory::Copied(bytes), .. } => bytes.as_bytes(),
            // The library refuses a value of the wrong length.
            Self::Tensor { memory: Memory::Borrowed(array), .. } => {
                array.as_slice().unwrap_or_default()
            }
            _ => &[],
        }
    }

    fn value(&self) -> Value<'_> {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::Ragged(rows, values) => rows.divide(&values.value(), values.bytes()),
            Self::Tensor { dtype, shape, is_literal, .. } => {
                let value = Value::from_raw(*dtype, shape, self.bytes());
                if *is_literal { value.literal() } else { value }
            }
            Self::Texts(items, shape) => Value::texts(items).with_shape(shape),
            Self::ByteStrings(items, shape) => Value::byte_strings(items).with_shape(shape),
            Self::Unconverted { dtype, shape, sequence } => {
                let value = Value::from_raw(*dtype, shape, &[]);
                if is_literal(&sequence.nested.leaf) { value.literal() } else { value }
            }
        }
    }
}

#[inline]
fn scalar<'py>(value: &Object<'py>) -> PyResult<Option<Data<'py>>> {
    let number = if let Ok(flag) = value.cast_exact::<PyBool>() {
        Value::from(flag.is_true())
    } else if let Ok(float) = value.cast_exact::<PyFloat>() {
        Value::from(float.value())
    } else if value.is_instance_of::<PyInt>() {
        let unsigned = |_| value.extract::<u64>().map(Value::from);
        let number = value.extract::<i64>().map(Value::from).or_else(unsigned);
        number.map_err(|_| invalid("the integer does not fit 64 bits"))?
    } else {
        return Ok(None);
    };
    Ok(Some(Data::Scalar(number.literal())))
}

fn is_literal(value: &Object<'_>) -> bool {
    value.is_exact_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>()
}

fn holds_objects(kind: u8) -> bool {
    matches!(kind, b'O' | b'S' | b'T' | b'U')
}

fn is_string(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyString>() || is_byte_string(value)
}

fn is_byte_string(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyBytes>()
}

fn objects<'py>(array: &Bound<'py, PyUntypedArray>) -> PyResult<Data<'py>> {
    let shape = array.shape().to_vec();
    let items: Vec<Object> = array.call_method0("ravel")?.call_method0("tolist")?.extract()?;
    let is_bytes = items.first().is_some_and(is_byte_string);
    let is_alike = |item: &Object| {
        if is_bytes { is_byte_string(item) } else { item.is_instance_of::<PyString>() }
    };
    if let Some(other) = items.iter().find(|item| !is_alike(item)) {
        return Err(invalid(format!(
            "it holds a value of type {}; a field holds numbers, text or bytes, and only one of them",
            other.get_type().name()?
        )));
    }
    Ok(if is_bytes {
        Data::ByteStrings(
            items.iter().map(|item| Ok(item.extract()?)).collect::<PyResult<_>>()?,
            shape,
        )
    } else {
        Data::Texts(items.iter().map(|item| item.extract()).collect::<PyResult<_>>()?, shape)
    })
}
