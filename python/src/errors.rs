//! From the library's errors to the classes in `replaydb/_errors.py`.

use std::error::Error as _;
use std::fmt::Display;

use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::PyType;
use replaydb::{Error, ErrorKind};

/// Calls the library without the GIL. Even a short call may wait for a lock or for the disk.
/// Ctrl-C ends a wait for a rate limiter or a server.
#[inline]
pub fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> replaydb::Result<T> + Ungil + Send,
) -> PyResult<T> {
    let check_signals = || Python::try_attach(|py| Ok(py.check_signals()?)).unwrap_or(Ok(()));
    py.detach(|| replaydb::with_interrupts(check_signals, work)).map_err(to_python)
}

#[cold]
pub fn to_python(error: Error) -> PyErr {
    if let Some(raised) = error.source().and_then(|cause| cause.downcast_ref::<PyErr>()) {
        return Python::attach(|py| raised.clone_ref(py));
    }
    let class = match error.kind() {
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::MissingFile => "MissingFileError",
        ErrorKind::Io | ErrorKind::Unsupported => "StorageError",
        ErrorKind::Corrupt => "CorruptError",
        ErrorKind::Locked => "LockedError",
        ErrorKind::ReadOnly => "ReadOnlyError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::NothingToSample => "NothingToSampleError",
        ErrorKind::TimedOut => "TimedOutError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::StaleIds => "StaleIdsError",
        ErrorKind::Disconnected => "DisconnectedError",
        ErrorKind::Denied => "DeniedError",
        _ => "Error",
    };
    raise(class, error)
}

#[cold]
pub fn invalid(message: impl Display) -> PyErr {
    raise("InvalidInputError", message)
}

/// Names the argument or field that could not be converted. Interrupts pass through.
#[cold]
pub fn at(py: Python<'_>, place: impl Display, cause: PyErr) -> PyErr {
    if !cause.is_instance_of::<pyo3::exceptions::PyException>(py) {
        return cause;
    }
    if cause.is_instance_of::<pyo3::exceptions::PyMemoryError>(py) {
        let text = Some(cause.value(py).to_string()).filter(|text| !text.is_empty());
        let text = text.as_deref().unwrap_or("there is not enough memory");
        return raise("OutOfMemoryError", format!("{place}: {text}"));
    }
    if cause.is_instance_of::<pyo3::exceptions::PyUnicodeEncodeError>(py) {
        return invalid(format!(
            "{place}: {}; remove the lone surrogate, or decode the text's bytes in their own encoding",
            cause.value(py)
        ));
    }
    invalid(format!("{place}: {}", cause.value(py)))
}

fn raise(class: &str, message: impl Display) -> PyErr {
    Python::attach(|py| {
        let class = py.import("replaydb._errors")?.getattr(class)?.cast_into::<PyType>()?;
        Ok(PyErr::from_type(class, message.to_string()))
    })
    .unwrap_or_else(|failure| failure)
}
