//! Arguments other than steps, converted with errors that name them.

use std::time::Duration;

use numpy::{
    PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyInt, PyString};
use replaydb::limits;

use crate::errors::{at, invalid, to_python};
use crate::input::{Nested, to_array, widen_bfloat16};

pub type Object<'py> = Bound<'py, PyAny>;

/// How many times a list of numbers may be in memory during a call.
const COPIES: usize = 4;
/// So many numbers cost nothing to copy.
const FEW: usize = 1 << 16;

/// A count. `1e6` is accepted, since that is how buffer sizes are usually written.
pub fn whole<T: TryFrom<i128>>(name: &str, value: &Object<'_>) -> PyResult<T> {
    let number = match value.cast::<PyFloat>() {
        Ok(float) => Some(float.value()).filter(|float| float.fract() == 0.0).map(|f| f as i128),
        Err(_) => match value.extract::<i64>() {
            Ok(number) => Some(number.into()),
            Err(_) => value.extract::<u64>().ok().map(i128::from),
        },
    };
    number.and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
        let bits = 8 * size_of::<T>();
        invalid(format!("{name} must be a whole number from 0 to 2^{bits} - 1, not {value:?}"))
    })
}

pub fn optional_whole<T: TryFrom<i128>>(
    name: &str,
    value: Option<&Object<'_>>,
) -> PyResult<Option<T>> {
    value.map(|value| whole(name, value)).transpose()
}

/// A stream's number.
#[derive(Clone, Copy)]
pub struct Stream(pub u32);

impl FromPyObject<'_, '_> for Stream {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        whole("stream", &value).map(Self)
    }
}

/// For `from_py_with` on a text or a path, whose lone surrogate would be a `UnicodeEncodeError`. It
/// is not told the argument's name, so the error quotes the value.
pub fn encodable<'a, 'py, T: FromPyObject<'a, 'py>>(value: &'a Object<'py>) -> PyResult<T> {
    value.extract::<T>().map_err(|cause| {
        let (py, cause): (_, PyErr) = (value.py(), cause.into());
        match cause.is_instance_of::<pyo3::exceptions::PyUnicodeEncodeError>(py) {
            true => at(py, format_args!("{:.200}", format!("{value:?}")), cause),
            false => cause,
        }
    })
}

pub fn seconds(name: &str, value: f64) -> PyResult<Duration> {
    if value.is_nan() || value < 0.0 {
        return Err(invalid(format!("{name} must be 0 seconds or more, not {value}")));
    }
    Ok(Duration::try_from_secs_f64(value).unwrap_or(Duration::MAX))
}

/// `None` is for ever.
#[inline]
pub fn timeout_of(given: Option<f64>) -> PyResult<Duration> {
    given.map_or(Ok(Duration::MAX), |given| seconds("timeout", given))
}

/// Gives a builder an option, unless that was left out.
pub fn set<B, T>(builder: B, value: Option<T>, setter: impl FnMut(B, T) -> B) -> B {
    value.into_iter().fold(builder, setter)
}

pub fn choice<T: Copy>(name: &str, given: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|choice| choice.0 == given).map(|choice| choice.1).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        invalid(format!("{name} must be one of {known:?}, not {given:?}"))
    })
}

/// Any iterable of names, or a single one.
pub fn names(name: &str, value: Option<&Object<'_>>) -> PyResult<Option<Vec<String>>> {
    let Some(value) = value else { return Ok(None) };
    let collect = || {
        if value.is_instance_of::<PyString>() {
            return Ok(vec![field_name(value)?]);
        }
        let items = value.try_iter()?.take(limits::MAX_ARRAYS + 1);
        let names = items.map(|item| field_name(&item?)).collect::<PyResult<Vec<_>>>()?;
        limits::check_array_count(names.len()).map(|()| names).map_err(to_python)
    };
    collect().map(Some).map_err(|cause| at(value.py(), name, cause))
}

pub fn field_name(value: &Object<'_>) -> PyResult<String> {
    let name: &str = encodable(value)?;
    limits::check_array_name(name).map(|()| name.into()).map_err(to_python)
}

/// Anything with the buffer protocol. `bytes` is not copied.
pub fn bytes<'py>(name: &str, value: &Object<'py>) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = pyo3::types::PyMemoryView::from(value).map_err(|e| at(value.py(), name, e))?;
    Ok(view.call_method0("tobytes").map_err(|e| at(value.py(), name, e))?.cast_into()?)
}

/// The elements of anything like an array, in row-major order.
pub struct Numbers<T> {
    pub values: Vec<T>,
    pub shape: Vec<usize>,
}

/// `kinds` are the NumPy kinds that may be cast to `T`.
fn numbers<T: numpy::Element + Copy>(
    value: &Object<'_>,
    kinds: &str,
    most: usize,
) -> PyResult<Numbers<T>> {
    let check = |count: usize| {
        check_count(count, most)?;
        replaydb::memory::check(COPIES * count * size_of::<T>()).map_err(to_python)
    };
    let Nested { leaf, sides } = Nested::of(value)?;
    if !sides.is_empty() {
        let inner = leaf.cast::<PyUntypedArray>().map_or(1, |leaf| leaf.len().max(1));
        check(sides.into_iter().fold(inner, usize::saturating_mul))?;
    }
    let array = to_array(value)?.array;
    check(array.len())?;
    let (py, shape) = (value.py(), array.shape().to_vec());
    if !kinds.as_bytes().contains(&array.dtype().kind()) && !array.is_empty() {
        return Err(invalid(format!("they cannot be {}", array.dtype())));
    }
    let typed = match array.cast::<PyArrayDyn<T>>() {
        Ok(typed) if typed.is_c_contiguous() && typed.is_aligned() => typed.clone(),
        _ => array.call_method1("astype", (numpy::dtype::<T>(py), "C"))?.cast_into()?,
    };
    Ok(Numbers { values: typed.to_vec()?, shape })
}

fn check_count(count: usize, most: usize) -> PyResult<()> {
    if count > most {
        return Err(invalid(format!("there are {count}, over the limit of {most} for this call")));
    }
    Ok(())
}

/// Of steps to update.
pub fn ids(value: &Object<'_>) -> PyResult<Numbers<u64>> {
    ids_up_to(value, limits::MAX_LIVE_STEPS)
}

pub fn ids_up_to(value: &Object<'_>, most: u64) -> PyResult<Numbers<u64>> {
    let ids =
        numbers::<u64>(value, "ui", most as usize).map_err(|cause| at(value.py(), "ids", cause))?;
    match ids.values.iter().position(|id| id.cast_signed() < 0) {
        Some(position) => Err(invalid(format!("the id at position {position} is negative"))),
        None => Ok(ids),
    }
}

/// A NumPy or PyTorch scalar as Python's own, and anything else as it is.
pub fn plain_scalar<'py>(value: &Object<'py>) -> PyResult<Object<'py>> {
    if value.hasattr("item")? { value.call_method0("item") } else { Ok(value.clone()) }
}

/// Any iterable of ids, or of the entries of `Table.episodes`.
pub fn episodes(value: &Object<'_>) -> PyResult<Vec<u64>> {
    let id = |item: Object<'_>| episode(&item);
    let collect = || {
        check_count(value.len().unwrap_or(0), limits::MAX_CHOSEN_EPISODES)?;
        let mut ids = Vec::new();
        for item in value.try_iter()? {
            // An iterator may never end.
            if ids.len() == ids.capacity() {
                check_count(ids.len() + 1, limits::MAX_CHOSEN_EPISODES)?;
                replaydb::memory::check(COPIES * size_of_val(&ids[..])).map_err(to_python)?;
                value.py().check_signals()?;
            }
            ids.push(id(item?)?);
        }
        replaydb::memory::check(COPIES * size_of_val(&ids[..])).map(|()| ids).map_err(to_python)
    };
    collect().map_err(|cause| at(value.py(), "episodes", cause))
}

/// `count` are expected. The library says so of a few too many, but more are not even copied.
pub fn floats<T: numpy::Element + Copy>(
    name: &str,
    value: &Object<'_>,
    count: usize,
) -> PyResult<Numbers<T>> {
    let convert = || numbers(&widen_bfloat16(value)?, "fuib", count.max(FEW));
    convert().map_err(|cause| at(value.py(), name, cause))
}

/// A single number stands for `count` of them.
pub fn priorities(value: &Object<'_>, count: usize) -> PyResult<Vec<f32>> {
    let given = floats("priorities", value, count)?;
    Ok(if given.shape.is_empty() { given.values.repeat(count) } else { given.values })
}

/// Integers are refused, since they could be meant as indexes.
pub fn mask(value: &Object<'_>, rows: usize) -> PyResult<Vec<bool>> {
    let flags = numbers::<u8>(value, "b", rows.max(FEW))
        .map_err(|cause| at(value.py(), "where takes bools", cause))?;
    Ok(flags.values.into_iter().map(|flag| flag != 0).collect())
}

/// An id, or an entry of `Table.episodes`.
pub fn episode(value: &Object<'_>) -> PyResult<u64> {
    if value.is_exact_instance_of::<PyInt>() {
        return whole("an id", value);
    }
    let value = plain_scalar(value)?;
    if value.is_instance_of::<pyo3::types::PyBool>() {
        return Err(invalid("they are ids, not a mask"));
    }
    whole("an id", &value.getattr_opt("id")?.unwrap_or(value))
}
