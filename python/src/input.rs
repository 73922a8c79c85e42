//! From a mapping of scalars, lists, arrays and tensors to the library's values.

use numpy::{
    PyArrayDescr, PyArrayDescrMethods, PyReadonlyArray1, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping};
use pyo3::types::{PyString, PyTuple};
use replaydb::{DType, Field, Schema, Value};

use crate::arguments::Object;
use crate::errors::{at, invalid, to_python};

/// A copy of a smaller array costs less than borrowing it.
const LARGEST_COPIED_BYTES: usize = 64 << 10;
/// Stops a mapping that contains itself.
const MAX_NESTING: usize = 64;

/// Holds the Python objects that one write's values borrow from.
pub struct Fields<'py> {
    entries: Vec<(Name, Data<'py>)>,
    leading_axes: usize,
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
    Tensor { dtype: DType, shape: Vec<usize>, memory: Memory<'py>, is_literal: bool },
    Texts(Vec<PyBackedStr>, Vec<usize>),
    ByteStrings(Vec<PyBackedBytes>, Vec<usize>),
}

enum Memory<'py> {
    Copied(Bound<'py, PyBytes>),
    Borrowed(PyReadonlyArray1<'py, u8>),
}

impl<'py> Fields<'py> {
    pub fn new(mapping: &Object<'py>, leading_axes: usize) -> PyResult<Self> {
        let mut fields = Self { entries: Vec::with_capacity(8), leading_axes };
        if !fields.push_all(None, mapping, 0)? {
            let kind = mapping.get_type().name()?;
            return Err(invalid(format!("steps are a mapping from names to values, not {kind}")));
        }
        Ok(fields)
    }

    pub fn values(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.entries.iter().map(|(name, data)| (name.as_str(), data.value()))
    }

    /// The length of the first field's leading axis.
    pub fn rows(&self) -> usize {
        match self.entries.first().map(|entry| &entry.1) {
            Some(
                Data::Tensor { shape, .. } | Data::Texts(_, shape) | Data::ByteStrings(_, shape),
            ) => shape.first().copied().unwrap_or(0),
            _ => 0,
        }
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
            for item in mapping.items()? {
                let (key, value): (Object, Object) = item.extract()?;
                self.push(parent, &key, &value, depth)?;
            }
        } else {
            return Ok(false);
        }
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
            key.extract().map_err(|_| invalid(format!("a field's name is text, not {key:?}")))?;
        let name = match parent {
            Some(parent) => Name::Nested(format!("{parent}/{key}")),
            None => Name::Plain(key),
        };
        let in_field = |cause| at(value.py(), format_args!("field {:?}", name.as_str()), cause);
        if depth == MAX_NESTING {
            return Err(in_field(invalid(format!("it is nested over {MAX_NESTING} deep"))));
        }
        let data = match scalar(value).map_err(in_field)? {
            Some(scalar) => scalar,
            None if !value.is_exact_instance_of::<PyUntypedArray>()
                && self.push_all(Some(name.as_str()), value, depth + 1)? =>
            {
                return Ok(());
            }
            None => self.sequence(name.as_str(), value).map_err(in_field)?,
        };
        self.entries.push((name, data));
        Ok(())
    }

    fn sequence(&self, name: &str, value: &Object<'py>) -> PyResult<Data<'py>> {
        let leaf = first_leaf(value);
        // NumPy would turn numbers among strings into text, and drop the strings' trailing zeros.
        let strings = || objects(&asarray(value.py())?.call1((value, "object"))?.cast_into()?);
        if leaf.is_instance_of::<PyString>() || is_byte_string(&leaf) {
            return strings();
        }
        let Converted { mut array, is_bfloat16 } = to_array(value)?;
        let (py, descriptor) = (value.py(), array.dtype());
        if matches!(descriptor.kind(), b'O' | b'S' | b'T' | b'U') {
            return strings();
        }
        let dtype = if is_bfloat16 { DType::BF16 } else { dtype_of(&descriptor)? };
        let shape = array.shape().to_vec();
        let is_small = array.len().saturating_mul(descriptor.itemsize()) <= LARGEST_COPIED_BYTES;
        if !is_small {
            // A broadcast array may be far larger than its memory, so limits come before a copy.
            let step_shape = shape.get(self.leading_axes..).unwrap_or_default();
            Schema::new([Field::new(name, dtype, step_shape), Field::new("/", dtype, &[])])
                .map_err(to_python)?;
        }
        if descriptor.is_native_byteorder() == Some(false) {
            let native = descriptor.call_method1("newbyteorder", ("=",))?;
            array = array.call_method1("astype", (native,))?.cast_into()?;
        }
        let memory = if is_small {
            Memory::Copied(array.call_method0(intern!(py, "tobytes"))?.cast_into()?)
        } else {
            Memory::Borrowed(array.call_method0("ravel")?.call_method1("view", ("u1",))?.extract()?)
        };
        let is_literal = leaf.is_exact_instance_of::<PyFloat>() || leaf.is_instance_of::<PyInt>();
        Ok(Data::Tensor { dtype, shape, memory, is_literal })
    }
}

impl Data<'_> {
    fn value(&self) -> Value<'_> {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::Tensor { dtype, shape, memory, is_literal } => {
                let bytes = match memory {
                    Memory::Copied(bytes) => bytes.as_bytes(),
                    // The library refuses a value of the wrong length.
                    Memory::Borrowed(array) => array.as_slice().unwrap_or_default(),
                };
                let value = Value::from_raw(*dtype, shape, bytes);
                if *is_literal { value.literal() } else { value }
            }
            Self::Texts(items, shape) => Value::texts(items).with_shape(shape),
            Self::ByteStrings(items, shape) => Value::byte_strings(items).with_shape(shape),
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

fn is_byte_string(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyBytes>()
}

/// The first element of nested lists and tuples, or else the value itself.
fn first_leaf<'py>(value: &Object<'py>) -> Object<'py> {
    let first = |value: &Object<'py>| {
        let is_sequence = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
        is_sequence.then(|| value.get_item(0).ok()).flatten()
    };
    let leaves = std::iter::successors(first(value), first).take(MAX_NESTING);
    leaves.last().unwrap_or_else(|| value.clone())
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

pub fn dtype_of(descriptor: &Bound<'_, PyArrayDescr>) -> PyResult<DType> {
    Ok(match (descriptor.kind(), descriptor.itemsize()) {
        (b'b', 1) => DType::Bool,
        (b'i', 1) => DType::I8,
        (b'i', 2) => DType::I16,
        (b'i', 4) => DType::I32,
        (b'i', 8) => DType::I64,
        (b'u', 1) => DType::U8,
        (b'u', 2) => DType::U16,
        (b'u', 4) => DType::U32,
        (b'u', 8) => DType::U64,
        (b'f', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        // The type that ml_dtypes registers, and JAX uses.
        _ if descriptor.to_string() == DType::BF16.name() => DType::BF16,
        _ => return Err(invalid(format!("{descriptor} cannot be stored"))),
    })
}

pub struct Converted<'py> {
    pub array: Bound<'py, PyUntypedArray>,
    /// Whether it holds the bits of a PyTorch bfloat16 tensor.
    is_bfloat16: bool,
}

fn asarray(py: Python<'_>) -> PyResult<&Object<'_>> {
    static ASARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    ASARRAY.import(py, "numpy", "asarray")
}

/// An array, sharing the value's memory where it can.
#[inline]
pub fn to_array<'py>(value: &Object<'py>) -> PyResult<Converted<'py>> {
    if let Ok(array) = value.cast_exact::<PyUntypedArray>() {
        return Ok(Converted { array: array.clone(), is_bfloat16: false });
    }
    let py = value.py();
    let Some(torch) = torch_of(value)? else {
        return Ok(Converted {
            array: asarray(py)?.call1((value,))?.cast_into()?,
            is_bfloat16: false,
        });
    };
    let is_bfloat16 = is_bfloat16(value, &torch)?;
    let bits = is_bfloat16.then(|| value.call_method1("view", (torch.getattr("int16")?,)));
    let options = PyDict::new(py);
    options.set_item(intern!(py, "force"), true)?;
    let tensor = bits.transpose()?.unwrap_or_else(|| value.clone());
    let array = tensor.call_method(intern!(py, "numpy"), (), Some(&options))?.cast_into()?;
    Ok(Converted { array, is_bfloat16 })
}

/// A bfloat16 tensor as float32, and anything else as it is.
pub fn widen_bfloat16<'py>(value: &Object<'py>) -> PyResult<Object<'py>> {
    match torch_of(value)? {
        Some(torch) if is_bfloat16(value, &torch)? => value.call_method0("float"),
        _ => Ok(value.clone()),
    }
}

fn is_bfloat16(tensor: &Object<'_>, torch: &Object<'_>) -> PyResult<bool> {
    let py = tensor.py();
    Ok(tensor.getattr(intern!(py, "dtype"))?.is(torch.getattr(intern!(py, "bfloat16"))?))
}

/// The module `torch`, if the value is one of its tensors. It is never imported here.
fn torch_of<'py>(value: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = value.py();
    let torch = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?;
    let tensor = torch.as_ref().and_then(|torch| torch.getattr(intern!(py, "Tensor")).ok());
    let is_tensor = tensor.map(|tensor| value.is_instance(&tensor)).transpose()?;
    Ok(torch.filter(|_| is_tensor == Some(true)))
}
