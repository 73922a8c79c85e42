//! Choosing steps. Nothing here knows how they are stored.

mod hindsight;
mod mix;
mod options;
mod pick;
mod prefetch;
mod random;
mod sampler;
mod wait;

pub use hindsight::{GoalFrom, Hindsight};
pub use mix::Mix;
pub use options::{FramePad, SamplerOptions, SliceBy, Strategy, WindowPad};
pub use prefetch::{Batches, Prefetch};
pub use sampler::Sampler;
