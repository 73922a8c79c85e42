//! A step id is, from its low bits up: the step's number in its table (40 bits), the table's
//! number (12), room for a shard number (11), and a zero, so that it also fits a signed integer.

use crate::error::{Result, bail};
use crate::index::Episodes;

const STEP_BITS: u32 = 40;
/// No step has this number, so it marks padding, which every update then skips.
pub(crate) const MAX_STEPS: u64 = (1 << STEP_BITS) - 1;
pub(crate) const MAX_TABLES: usize = 1 << 12;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct IdSpace(u64);

impl IdSpace {
    pub fn of_table(number: usize) -> Self {
        Self((number as u64) << STEP_BITS)
    }

    pub fn table_number(self) -> usize {
        (self.0 >> STEP_BITS) as usize
    }

    #[inline]
    pub fn id(self, step: u64) -> u64 {
        self.0 | step
    }

    #[inline]
    pub fn contains(self, id: u64) -> bool {
        id ^ self.0 <= MAX_STEPS
    }

    /// Ids of steps that a repack has left behind give a number that is never live.
    pub fn steps(self, ids: &[u64], episodes: &Episodes) -> Result<Vec<u64>> {
        if let Some(position) = ids.iter().position(|&id| !self.contains(id)) {
            bail!(InvalidInput, "id {} at position {position} is not of this table", ids[position]);
        }
        Ok(ids
            .iter()
            .map(|id| episodes.step_ids.number_of(id ^ self.0).unwrap_or(MAX_STEPS))
            .collect())
    }
}
