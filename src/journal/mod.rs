//! The two logs from which a table's index is rebuilt: one of episodes and one of priorities.

mod events;
mod priorities;

pub(crate) use events::{Event, EventLog};
pub(crate) use priorities::PriorityLog;
