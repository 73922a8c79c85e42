//! The logs from which a table's index is rebuilt: of episodes, of priorities and of tallies.

mod attributes;
mod broken;
mod events;
mod moved;
mod priorities;
mod tallies;

pub(crate) use attributes::TableAttributes;
pub(crate) use events::EventLog;
pub(crate) use moved::MovedIds;
pub(super) use moved::read_aliases;
pub(crate) use priorities::PriorityLog;
pub(crate) use tallies::TallyLog;
