//! The logs from which a table's index is rebuilt: of episodes, of priorities and of tallies.

mod events;
mod priorities;
mod tallies;

pub(crate) use events::{Event, EventLog, Restatement};
pub(crate) use priorities::PriorityLog;
pub(crate) use tallies::TallyLog;
