//! The words that every other layer speaks: values, schemas, ids, settings, errors and limits.
//!
//! What is hidden from the docs is for the services and the bindings, and is not public API.

mod array;
mod attributes;
mod batch;
#[doc(hidden)]
pub mod cast;
mod dtype;
mod episode;
pub mod error;
#[doc(hidden)]
pub mod ids;
#[doc(hidden)]
pub mod image;
mod interleave;
#[doc(hidden)]
pub mod interrupt;
mod limiter;
#[doc(hidden)]
pub mod limits;
#[doc(hidden)]
pub mod loan;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod paths;
#[doc(hidden)]
pub mod progress;
mod recycler;
pub mod schema;
mod setters;
mod settings;
#[doc(hidden)]
pub mod shape;
mod steps;
mod value;
#[doc(hidden)]
pub mod visible;

pub use array::Array;
pub use attributes::{Attribute, Attributes};
pub use batch::Batch;
pub use dtype::{DType, Element};
pub use episode::{End, EndReason, EpisodeInfo};
pub use error::{Context, Error, ErrorKind, Result, bail, error};
pub(crate) use ids::{Author, IdSet};
pub use ids::{FIRST_CLIENT_STREAM, IMPORT_STREAM, IdSpace, MAX_STEPS};
pub use image::ImageFormat;
pub use limiter::RateLimiter;
pub use progress::{Advance, Progress};
pub use recycler::Recycler;
pub use schema::{Field, Role, Schema};
pub(crate) use settings::Settings;
pub use settings::{DefaultPriority, OnDiscontinuity, Remover, TableOptions};
#[doc(hidden)]
pub use shape::Shape;
pub use steps::{NamedValue, Step, Steps};
pub use value::Value;
