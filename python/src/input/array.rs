//! From anything like an array to NumPy's.

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use replaydb::DType;

use crate::arguments::Object;
use crate::errors::invalid;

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

#[derive(Clone)]
pub struct Converted<'py> {
    pub array: Bound<'py, PyUntypedArray>,
    /// Whether it holds the bits of a PyTorch bfloat16 tensor.
    pub is_bfloat16: bool,
}

pub fn asarray(py: Python<'_>) -> PyResult<&Object<'_>> {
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
