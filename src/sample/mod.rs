//! Choosing steps. Nothing here knows how they are stored.

mod checks;
mod hindsight;
mod members;
mod mix;
mod options;
mod pick;
mod prefetch;
mod random;
mod ration;
mod sampler;

pub(crate) use checks::check_exponent;
pub use hindsight::{GoalFrom, Hindsight};
pub use mix::Mix;
pub(crate) use mix::{check_shares, route};
#[cfg(feature = "remote")]
pub(crate) use options::Turns;
pub use options::{FramePad, SamplerOptions, SliceBy, Strategy, WindowPad};
pub(crate) use pick::pick;
pub use prefetch::{Batches, Prefetch};
pub use sampler::Sampler;
