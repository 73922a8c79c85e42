//! The size of nested lists, before NumPy visits every element. They may share their parts, and
//! then hold far more than they take.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyRange, PyTuple, PyType};

use crate::arguments::Object;
use crate::errors::invalid;

/// Stops a list or a mapping that contains itself.
pub const MAX_NESTING: usize = 64;

/// Lists, tuples, deques and ranges, as their first elements show them.
pub struct Nested<'py> {
    /// The innermost first element, or else the value itself.
    pub leaf: Object<'py>,
    /// The length of each level above it.
    pub sides: Vec<usize>,
}

impl<'py> Nested<'py> {
    #[inline]
    pub fn of(value: &Object<'py>) -> PyResult<Self> {
        static DEQUE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let deque = DEQUE.import(value.py(), "collections", "deque")?;
        let (mut leaf, mut sides) = (value.clone(), Vec::new());
        while leaf.is_instance_of::<PyList>()
            || leaf.is_instance_of::<PyTuple>()
            || leaf.is_instance_of::<PyRange>()
            || leaf.is_exact_instance(deque)
        {
            let Ok(first) = leaf.get_item(0) else { break };
            if sides.len() == MAX_NESTING {
                return Err(too_deep());
            }
            // A range may be too long to have a length.
            sides.push(leaf.len().unwrap_or(usize::MAX));
            leaf = first;
        }
        Ok(Self { leaf, sides })
    }
}

pub fn too_deep() -> PyErr {
    invalid(format!("it is nested over {MAX_NESTING} deep"))
}
