//! Schemas and episode attributes, both ways.

use numpy::PyArrayDescr;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyMapping, PyString, PyTuple};
use replaydb::{Attribute, Attributes, DType, Field, Schema, limits};

use crate::arguments::{Object, encodable, field_name, plain_scalar, whole};
use crate::errors::{at, invalid, to_python};
use crate::input::dtype_of;

/// One of the small result classes in `replaydb/_records.py`.
pub fn record<'py>(py: Python<'py>, class: &str) -> PyResult<Object<'py>> {
    py.import("replaydb._records")?.getattr(class)
}

/// A mapping from fields' names.
pub fn entries<'py>(name: &str, mapping: &Object<'py>) -> PyResult<Vec<(String, Object<'py>)>> {
    let items = || {
        let mapping = mapping.cast::<PyMapping>()?;
        limits::check_array_count(mapping.len()?).map_err(to_python)?;
        let items: Vec<(Object, Object)> = mapping.items()?.extract()?;
        items
            .into_iter()
            .map(|(key, value)| Ok((field_name(&key)?, value)))
            .collect::<PyResult<_>>()
    };
    items()
        .map_err(|cause| at(mapping.py(), format_args!("{name} must map names to values"), cause))
}

pub fn schema_from(mapping: &Object<'_>) -> PyResult<Schema> {
    let field = |(name, given): (String, Object)| {
        let place = format_args!("field {name:?} needs a dtype, or a dtype and a shape");
        let (dtype, shape) =
            dtype_and_shape(&given).map_err(|cause| at(given.py(), place, cause))?;
        Ok(Field::new(name, dtype, &shape))
    };
    let fields: PyResult<Vec<_>> = entries("schema", mapping)?.into_iter().map(field).collect();
    Schema::new(fields?).map_err(to_python)
}

fn dtype_and_shape(given: &Object<'_>) -> PyResult<(DType, Vec<usize>)> {
    let (dtype, shape) = if given.is_instance_of::<PyDict>() {
        (given.get_item("dtype")?, given.get_item("shape")?)
    } else if given.is_instance_of::<PyTuple>() {
        given.extract()?
    } else {
        return Ok((dtype_from(given)?, Vec::new()));
    };
    let side = |side: Object<'_>| match side.is_none() {
        true => Ok(Field::VARIABLE),
        false => Ok(whole::<usize>("a side", &side)?.min(Field::VARIABLE - 1)),
    };
    let sides = shape.try_iter()?.take(limits::MAX_RANK + 1).map(|given| side(given?));
    let sides = sides.collect::<PyResult<Vec<_>>>()?;
    if sides.len() > limits::MAX_RANK {
        return Err(invalid(format!("it has over {} axes, which is the limit", limits::MAX_RANK)));
    }
    Ok((dtype_from(&dtype)?, sides))
}

pub fn dtype_from(given: &Object<'_>) -> PyResult<DType> {
    let py = given.py();
    match given.extract::<&str>().ok().and_then(DType::from_name) {
        Some(dtype) => Ok(dtype),
        None if given.is(py.get_type::<PyString>()) => Ok(DType::Text),
        None if given.is(py.get_type::<PyBytes>()) => Ok(DType::Bytes),
        None if given.is_none() => Err(invalid("None is not a dtype")),
        None => dtype_of(&PyArrayDescr::new(py, given)?),
    }
}

pub fn to_fields<'py>(py: Python<'py>, schema: &Schema) -> PyResult<Bound<'py, PyDict>> {
    let (fields, class) = (PyDict::new(py), record(py, "Field")?);
    for field in schema.fields() {
        let shape =
            PyTuple::new(py, field.shape().iter().map(|&n| (n != Field::VARIABLE).then_some(n)))?;
        fields.set_item(field.name(), class.call1((field.dtype().name(), shape))?)?;
    }
    Ok(fields)
}

pub fn attributes_from(mapping: &Object<'_>) -> PyResult<Attributes> {
    let misfit = |cause| at(mapping.py(), "attributes must map names to values", cause);
    let (mut attributes, mut bytes) = (Attributes::new(), 0);
    let mapping = mapping.cast::<PyMapping>().map_err(|cause| misfit(cause.into()))?;
    for key in mapping.try_iter()? {
        let key = key?;
        let name: &str = encodable(&key).map_err(misfit)?;
        let in_attribute = |cause| at(key.py(), format_args!("attribute {name:?}"), cause);
        let value = plain_scalar(&mapping.get_item(&key)?).map_err(in_attribute)?;
        // No more than they will take, and counted before they are copied.
        bytes += size_of::<u64>() + name.len() + value.len().unwrap_or(0);
        if bytes > limits::MAX_ATTRIBUTE_BYTES {
            let limit = limits::MAX_ATTRIBUTE_BYTES;
            return Err(invalid(format!("attributes take over {limit} bytes, which is the limit")));
        }
        attributes.insert(name.into(), attribute_from(&value).map_err(in_attribute)?);
    }
    Ok(attributes)
}

fn attribute_from(value: &Object<'_>) -> PyResult<Attribute> {
    Ok(if value.is_instance_of::<PyBool>() {
        Attribute::Bool(value.extract()?)
    } else if value.is_instance_of::<PyInt>() {
        Attribute::Int(value.extract()?)
    } else if value.is_instance_of::<PyFloat>() {
        Attribute::Float(value.extract()?)
    } else if value.is_instance_of::<PyString>() {
        Attribute::Text(value.extract()?)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Attribute::Bytes(bytes.as_bytes().to_vec())
    } else {
        let kind = value.get_type().name()?;
        return Err(invalid(format!("it is of type {kind}, not a bool, number, text or bytes")));
    })
}

pub fn to_attributes(py: Python<'_>, attributes: Attributes) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    for (name, attribute) in attributes {
        let value = match attribute {
            Attribute::Bool(value) => value.into_bound_py_any(py),
            Attribute::Int(value) => value.into_bound_py_any(py),
            Attribute::Float(value) => value.into_bound_py_any(py),
            Attribute::Text(value) => value.into_bound_py_any(py),
            Attribute::Bytes(value) => value.into_bound_py_any(py),
        };
        dict.set_item(name, value?)?;
    }
    Ok(dict)
}
