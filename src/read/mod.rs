//! From step numbers to a batch of arrays.

mod assemble;
mod batch;
mod interleave;
mod npz;
mod offsets;
mod selection;
mod window;

pub use batch::Batch;
pub(crate) use offsets::FieldWindows;
pub(crate) use selection::{Selection, Size};
pub(crate) use window::{Span, Window};
