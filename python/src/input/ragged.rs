//! Several steps' values of a ragged field: a `replaydb.Ragged`, or a list of rows of several lengths.

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple, PyType};
use replaydb::{Field, Shape, Value, limits};

use super::array::to_array;
use super::nested::Nested;
use crate::arguments::Object;
use crate::errors::{invalid, to_python};

pub fn ragged_class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "replaydb._ragged", "Ragged")
}

/// How values that lie end to end divide into steps.
pub struct Rows {
    /// The axes that count the steps.
    pub leading: Shape,
    offsets: Vec<usize>,
}

impl Rows {
    /// `None` unless `given` is ragged. Otherwise also its values, end to end.
    pub fn of<'py>(given: &Object<'py>) -> PyResult<Option<(Self, Object<'py>)>> {
        if given.is_instance_of::<PyList>() || given.is_instance_of::<PyTuple>() {
            return Self::of_list(given, false);
        }
        if let Ok(array) = given.cast_exact::<PyUntypedArray>() {
            // That is how pandas keeps a column of lists.
            let has_objects =
                array.ndim() == 1 && numpy::PyArrayDescrMethods::kind(&array.dtype()) == b'O';
            return if has_objects { Self::of_list(given, true) } else { Ok(None) };
        }
        if !given.is_instance(ragged_class(given.py())?)? {
            return Ok(None);
        }
        let (leading, values, offsets): (Vec<usize>, _, _) =
            given.call_method0("_flattened")?.extract()?;
        Ok(Some((Self { leading: leading.into(), offsets }, values)))
    }

    fn of_list<'py>(given: &Object<'py>, is_ragged: bool) -> PyResult<Option<(Self, Object<'py>)>> {
        let is_row = |row: &Object<'_>| !super::is_literal(row) && !super::is_string(row);
        let Some(first) = given.get_item(0).ok().filter(is_row).and_then(|row| row.len().ok())
        else {
            return Ok(None);
        };
        let (mut offsets, mut end) = (vec![0], 0usize);
        for row in given.try_iter()? {
            let Some(len) = Some(row?).filter(is_row).and_then(|row| row.len().ok()) else {
                return Ok(None);
            };
            end = end.saturating_add(len);
            offsets.push(end);
        }
        if !is_ragged && offsets.windows(2).all(|row| row[1] - row[0] == first) {
            return Ok(None);
        }
        let rows = Self { leading: Shape::from_elem(offsets.len() - 1, 1), offsets };
        joined(given, end).map(|values| Some((rows, values)))
    }

    /// `values` has `self.offsets`' last as the length of its first axis.
    pub fn divide<'a>(&self, values: &Value<'_>, bytes: &'a [u8]) -> Value<'a> {
        let entry = bytes.len() / values.shape.first().map_or(1, |&entries| entries.max(1));
        // The library refuses a value that lacks some.
        let items = self
            .offsets
            .windows(2)
            .map_while(|at| bytes.get(at[0].checked_mul(entry)?..at[1].checked_mul(entry)?));
        let inner = values.shape.get(1..).unwrap_or_default();
        let shape = [&self.leading[..], &[Field::VARIABLE], inner].concat();
        let value = Value::from_items(values.dtype, items.collect()).with_shape(&shape);
        if values.is_literal { value.literal() } else { value }
    }
}

/// An empty row has no say in the type. Python's own numbers stay so.
fn joined<'py>(given: &Object<'py>, entries: usize) -> PyResult<Object<'py>> {
    let (py, mut rows) = (given.py(), Vec::new());
    for row in given.try_iter()? {
        rows.extend(Some(row?).filter(|row| row.len().is_ok_and(|len| len > 0)));
    }
    let Some(first) = rows.first() else { return given.get_item(0) };
    let Nested { leaf, sides } = Nested::of(first)?;
    let inner = match super::is_literal(&leaf) {
        true => Vec::new(),
        false => to_array(&leaf)?.array.shape().to_vec(),
    };
    // A list may have one large row many times.
    let entry = sides.iter().chain(&inner).skip(1).copied().fold(1, usize::saturating_mul);
    let longest = rows.iter().filter_map(|row| row.len().ok()).max().unwrap_or(0);
    if entry.saturating_mul(longest) > limits::MAX_VALUE_BYTES {
        let limit = limits::MAX_VALUE_BYTES >> 20;
        return Err(invalid(format!("one of its rows is over the limit of {limit} MiB")));
    }
    let bytes = [entries, size_of::<f64>()].into_iter().fold(entry, usize::saturating_mul);
    replaydb::memory::check(bytes).map_err(to_python)?;
    let module = match first.get_type().module()?.to_cow()?.as_ref() {
        _ if super::is_literal(&leaf) => {
            let all = PyList::empty(py);
            rows.iter()
                .try_for_each(|row| all.call_method1(intern!(py, "extend"), (row,)).map(drop))?;
            return Ok(all.into_any());
        }
        "torch" => "torch",
        _ => "numpy",
    };
    let joined = py.import(module)?.call_method1(intern!(py, "concatenate"), (rows,));
    joined.map_err(|cause| {
        invalid(format!("its rows differ in more than their length: {}", cause.value(py)))
    })
}
