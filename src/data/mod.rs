//! The values that go in and come out, and the schema that describes them.

mod array;
mod attributes;
pub(crate) mod cast;
mod dtype;
pub(crate) mod image;
pub(crate) mod loan;
pub(crate) mod memory;
pub(crate) mod schema;
mod spares;
mod steps;
mod value;

pub use array::Array;
pub use attributes::{Attribute, Attributes};
pub use dtype::{DType, Element};
pub use schema::{Field, Schema};
pub(crate) use spares::Spares;
pub(crate) use steps::NamedValue;
pub use steps::{Step, Steps};
pub use value::Value;

pub(crate) type Shape = smallvec::SmallVec<[usize; 4]>;
