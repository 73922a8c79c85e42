//! The calls that only an embedded database has.

use std::any::Any;

use pyo3::prelude::*;

use crate::errors::invalid;

/// The engine's own object behind `handle`, for `what`, which names a file.
pub fn embedded<'a, T: Any>(handle: &'a dyn Any, what: &str) -> PyResult<&'a T> {
    handle.downcast_ref().ok_or_else(|| {
        invalid(format!(
            "{what} is not offered through a server, since no request can name a file there; \
             use it on the server's machine"
        ))
    })
}
