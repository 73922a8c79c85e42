//! A NumPy array over an [`Array`], which is dropped with it, so that its sampler can use the
//! memory again.

use std::ptr::null_mut;

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, get_type_object};
use numpy::{Element, PY_ARRAY_API, PyArrayDescrMethods};
use pyo3::prelude::*;
use replaydb::Array;

use crate::arguments::Object;
use crate::errors::invalid;

/// Owns the memory of one of a batch's arrays.
#[pyclass(frozen, module = "replaydb._native")]
struct Memory {
    _array: Array,
}

/// The numpy crate's safe constructors take a `Vec`, and free it.
#[allow(unsafe_code)]
pub fn lend<T: Element + Copy>(py: Python<'_>, mut array: Array) -> PyResult<Object<'_>> {
    if array.dtype().size() != Some(size_of::<T>()) {
        return Err(invalid(format!("{} is not NumPy's {}", array.dtype(), T::get_dtype(py))));
    }
    let elements = array.bytes_mut().as_mut_ptr();
    let owner = Bound::new(py, Memory { _array: array })?;
    let shape = owner.get()._array.shape();
    // SAFETY: `elements` is an aligned heap block of `shape` values of `T`'s size. `owner` keeps
    // it, never touches it, and becomes the base that the NumPy array holds. NumPy copies the
    // shape, and takes over the references to the type and the base, even if it fails.
    unsafe {
        let made = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            T::get_dtype(py).into_dtype_ptr(),
            shape.len() as _,
            shape.as_ptr().cast_mut().cast(),
            null_mut(),
            elements.cast(),
            NPY_ARRAY_WRITEABLE,
            null_mut(),
        );
        let made = Bound::from_owned_ptr_or_err(py, made)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, made.as_ptr().cast(), owner.into_ptr()) {
            0 => Ok(made),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
