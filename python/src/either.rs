//! The classes stand for either an embedded database's objects or a server's.

use pyo3::prelude::*;

use crate::errors::invalid;

pub enum Either<Local, Remote> {
    Local(Local),
    Remote(Remote),
}

pub type AnyTable = Either<replaydb::Table, replaydb::remote::Table>;

impl<Local, Remote> Either<Local, Remote> {
    /// For `what`, which names a file.
    pub fn local(&self, what: &str) -> PyResult<&Local> {
        match self {
            Self::Local(local) => Ok(local),
            Self::Remote(_) => Err(invalid(format!(
                "{what} is not offered through a server, since no request can name a file there; \
                 use it on the server's machine"
            ))),
        }
    }
}

/// Evaluates `body` with `name` as whichever it is. With `as`, the result is of the same side.
macro_rules! either {
    ($value:expr, $name:ident => $body:expr) => {
        match $value {
            $crate::either::Either::Local($name) => $body,
            $crate::either::Either::Remote($name) => $body,
        }
    };
    ($value:expr, $name:ident as $side:ident => $body:expr) => {
        match $value {
            $crate::either::Either::Local($name) => {
                let $side = $crate::either::Either::Local;
                $body
            }
            $crate::either::Either::Remote($name) => {
                let $side = $crate::either::Either::Remote;
                $body
            }
        }
    };
}

pub(crate) use either;
