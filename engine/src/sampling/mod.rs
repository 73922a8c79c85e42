//! From a sampler's options to a batch: `draw` picks steps from the index alone, `plan` says which
//! rows each array needs, and `read` fills the arrays.

mod checks;
pub(crate) mod draw;
mod get;
mod goals;
mod hindsight;
mod options;
mod plan;
mod read;
mod whole;

pub use get::GetOptions;
pub use goals::Goal;
pub use hindsight::{GoalFrom, Hindsight};
pub use options::{FramePad, SamplerOptions, SliceBy, Strategy, WindowPad};
pub use plan::Plan;
pub(crate) use plan::Size;

pub(crate) use read::Unfinished;
