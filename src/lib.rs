//! An embedded, transactional, on-disk replay database for reinforcement learning.

#![warn(missing_docs)]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("replaydb needs a 64-bit little-endian target");

mod data;
mod error;
mod import;
mod limits;

pub use data::{Array, Attribute, Attributes, DType, Element, Field, Schema, Step, Steps, Value};
pub use error::{Error, ErrorKind, Result};
