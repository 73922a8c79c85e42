//! Hands a batch's memory to NumPy.

use std::sync::OnceLock;

use half::f16;
use numpy::ndarray::ArrayD;
use numpy::{IntoPyArray, PyArray1};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::{OnceLockExt, PyOnceLock};
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple, PyType};
use replaydb::{Array, Batch, DType, Field};

use crate::arguments::Object;
use crate::errors::{at, invalid, to_python};
use crate::input::ragged_class;
use crate::lend::lend;

/// The keys of a sampler's batches, which are then made and hashed only once.
#[derive(Default)]
pub struct Keys(OnceLock<Vec<Py<PyString>>>);

/// Makes a `replaydb.Batch`. What is not set here has its default in the class.
pub fn to_batch<'py>(py: Python<'py>, mut batch: Batch, keys: &Keys) -> PyResult<Object<'py>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let result = CLASS.import(py, "replaydb._batch", "Batch")?.call0()?.cast_into::<PyDict>()?;
    let (mut bfloat16_names, mut slice_length) = (Vec::new(), 0);
    let offsets = batch.offsets.take().map(|offsets| signed(py, offsets));
    let by_sample = |rows: Object<'py>| match &offsets {
        Some(offsets) => ragged(rows, offsets.call_method0(intern!(py, "copy"))?),
        None => Ok(rows),
    };
    let key = |(name, _)| PyString::new(py, name).unbind();
    let keys = keys.0.get_or_init_py_attached(py, || batch.iter().map(key).collect());
    for (position, (name, array)) in batch.drain().enumerate() {
        // A restore may have changed the fields.
        let known = keys.get(position).map(|key| key.bind(py)).filter(|key| *key == name);
        let name = known.cloned().unwrap_or_else(|| PyString::new(py, name));
        bfloat16_names.extend((array.dtype() == DType::BF16).then(|| name.clone()));
        slice_length = array.shape().get(1).copied().unwrap_or(0);
        result.set_item(name, by_sample(to_numpy(py, array)?)?)?;
    }
    if !bfloat16_names.is_empty() {
        result.setattr("_bfloat16", PyTuple::new(py, bfloat16_names)?)?;
    }
    let samples = batch.len();
    result.setattr(intern!(py, "ids"), batch.ids.into_pyarray(py))?;
    result.setattr(intern!(py, "weights"), batch.weights.into_pyarray(py))?;
    result.setattr(intern!(py, "probabilities"), batch.probabilities.into_pyarray(py))?;
    if let Some(episodes) = batch.episodes {
        let step_ids = batch.step_ids.unwrap_or_default().into_pyarray(py);
        result.setattr(intern!(py, "step_ids"), by_sample(step_ids.into_any())?)?;
        result.setattr(intern!(py, "episodes"), signed(py, episodes))?;
    } else if let Some(step_ids) = batch.step_ids {
        let slices = [samples, step_ids.len().checked_div(samples).unwrap_or(slice_length)];
        result.setattr(intern!(py, "step_ids"), shaped(py, step_ids, &slices)?)?;
        if let Some(mask) = batch.mask {
            result.setattr(intern!(py, "mask"), shaped(py, mask, &slices)?)?;
        }
    }
    if !batch.masks.is_empty() {
        let masks = PyDict::new(py);
        batch
            .masks
            .into_iter()
            .try_for_each(|(name, mask)| masks.set_item(name, by_sample(to_numpy(py, mask)?)?))?;
        result.setattr(intern!(py, "masks"), masks)?;
    }
    if let Some(source) = batch.source {
        result.setattr(
            intern!(py, "source"),
            PyArray1::from_iter(py, source.into_iter().map(i64::from)),
        )?;
    }
    if let Some(relabelled) = batch.relabelled {
        result.setattr(intern!(py, "relabelled"), relabelled.into_pyarray(py))?;
    }
    Ok(result.into_any())
}

fn signed(py: Python<'_>, numbers: Vec<u64>) -> Object<'_> {
    Vec::from_iter(numbers.into_iter().map(u64::cast_signed)).into_pyarray(py).into_any()
}

fn ragged<'py>(values: Object<'py>, offsets: Object<'py>) -> PyResult<Object<'py>> {
    let py = values.py();
    ragged_class(py)?.call_method1(intern!(py, "_unchecked"), (values, offsets))
}

/// Each further axis before the one that varies is a `Ragged` whose rows have one length.
fn to_ragged<'py>(py: Python<'py>, array: &Array) -> PyResult<Object<'py>> {
    let (values, offsets) = array.packed().map_err(to_python)?;
    let mut rows = ragged(to_numpy(py, values)?, signed(py, offsets))?;
    let leading = array.shape().split(|&side| side == Field::VARIABLE).next().unwrap_or_default();
    for (axis, &side) in leading.iter().enumerate().skip(1).rev() {
        let starts = (0..=leading[..axis].iter().product()).map(|row: usize| (row * side) as u64);
        rows = ragged(rows, signed(py, starts.collect()))?;
    }
    Ok(rows)
}

fn to_numpy(py: Python<'_>, mut array: Array) -> PyResult<Object<'_>> {
    if array.shape().contains(&Field::VARIABLE) {
        return to_ragged(py, &array);
    }
    match array.dtype() {
        DType::Bool => {
            // Writing to an array in shared memory copies it.
            if array.as_bytes().iter().fold(0, |bits, byte| bits | byte) > 1 {
                array.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            lend::<bool>(py, array)
        }
        DType::I8 => lend::<i8>(py, array),
        DType::I16 => lend::<i16>(py, array),
        DType::I32 => lend::<i32>(py, array),
        DType::I64 => lend::<i64>(py, array),
        DType::U8 => lend::<u8>(py, array),
        DType::U16 => lend::<u16>(py, array),
        DType::BF16 => as_bfloat16(lend::<u16>(py, array)?),
        DType::U32 => lend::<u32>(py, array),
        DType::U64 => lend::<u64>(py, array),
        DType::F16 => lend::<f16>(py, array),
        DType::F32 => lend::<f32>(py, array),
        DType::F64 => lend::<f64>(py, array),
        DType::Bytes => objects(py, &array, |item| {
            let fill = |bytes: &mut [u8]| {
                bytes.copy_from_slice(item);
                Ok(())
            };
            // Unlike `new`, it does not panic if memory runs out.
            Ok(PyBytes::new_with(py, item.len(), fill)?.into_any())
        }),
        DType::Text => objects(py, &array, |item| Ok(PyString::from_bytes(py, item)?.into_any())),
    }
}

/// NumPy has no such type, so they stay bits unless `ml_dtypes` is installed.
fn as_bfloat16(bits: Object<'_>) -> PyResult<Object<'_>> {
    static TYPE: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
    let py = bits.py();
    let find = || Some(py.import("ml_dtypes").ok()?.getattr("bfloat16").ok()?.unbind());
    match TYPE.get_or_init(py, find) {
        Some(dtype) => bits.call_method1(intern!(py, "view"), (dtype,)),
        None => Ok(bits),
    }
}

fn objects<'py>(
    py: Python<'py>,
    array: &Array,
    convert: impl Fn(&[u8]) -> PyResult<Object<'py>>,
) -> PyResult<Object<'py>> {
    replaydb::memory::check(array.items().len() * size_of::<Object>()).map_err(to_python)?;
    let mut items = Vec::with_capacity(array.items().len());
    for item in array.items() {
        match convert(item) {
            Ok(item) => items.push(item.unbind()),
            Err(cause) => {
                // The message needs memory too.
                drop(items);
                return Err(at(py, "the batch's strings", cause));
            }
        }
    }
    shaped(py, items, array.shape())
}

pub fn shaped<'py, T: numpy::Element>(
    py: Python<'py>,
    elements: Vec<T>,
    shape: &[usize],
) -> PyResult<Object<'py>> {
    Ok(ArrayD::from_shape_vec(shape, elements).map_err(invalid)?.into_pyarray(py).into_any())
}
