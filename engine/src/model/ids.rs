//! A step id is, from its low bits up: the step's number in its table (40 bits), the table's
//! number (12), room for a shard number (11), and a zero, so that it also fits a signed integer.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rand::TryRng;
use rand::rngs::SysRng;
use serde::{Deserialize, Serialize};

use super::cast::convert;
use super::dtype::DType;
use super::error::{Result, bail, error};
use super::value::Value;

const STEP_BITS: u32 = 40;
/// No step has this number, so it marks padding, which every update then skips.
pub const MAX_STEPS: u64 = (1 << STEP_BITS) - 1;
pub const MAX_TABLES: usize = 1 << 12;

/// Lower streams are a program's own. These are those of a server's clients, and of imports.
pub const FIRST_CLIENT_STREAM: u32 = 1 << 31;
/// The stream of imported episodes, which no write can use.
pub const IMPORT_STREAM: u32 = u32::MAX;

/// On whose behalf a handle works.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Author {
    /// The program that has the file open.
    Opener,
    Client(u128),
    /// One who is never part of a run, such as the command.
    Outsider,
}

/// Episode ids in order, each once. Clones share them.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(from = "BTreeSet<u64>")]
pub(crate) struct IdSet(pub Arc<Vec<u64>>);

impl From<BTreeSet<u64>> for IdSet {
    fn from(ids: BTreeSet<u64>) -> Self {
        Self(Arc::new(ids.into_iter().collect()))
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct IdSpace(u64);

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

    pub fn range(self, steps: Range<u64>) -> Range<u64> {
        self.id(steps.start)..self.id(steps.end)
    }

    #[inline]
    pub fn contains(self, id: u64) -> bool {
        id ^ self.0 <= MAX_STEPS
    }

    /// Whether `id` stands for padding, and not for a step.
    pub fn is_padding(id: u64) -> bool {
        id & MAX_STEPS == MAX_STEPS
    }

    /// The step numbers of `ids`, as `number_of` gives them. One that has none is never live.
    #[inline]
    pub fn steps(self, ids: &[u64], number_of: impl Fn(u64) -> Option<u64>) -> Result<Vec<u64>> {
        if let Some(position) = ids.iter().position(|&id| !self.contains(id)) {
            bail!(InvalidInput, "id {} at position {position} is not of this table", ids[position]);
        }
        Ok(ids.iter().map(|id| number_of(id ^ self.0).unwrap_or(MAX_STEPS)).collect())
    }
}

pub fn read_ids(ids: &Value<'_>) -> Result<Vec<u64>> {
    if !ids.fills_its_shape() || ids.dtype.is_float() {
        bail!(InvalidInput, "they must be integers that fill their shape, {:?}", ids.shape);
    }
    Ok(bytemuck::pod_collect_to_vec(&convert(ids.raw(), ids.dtype, DType::U64)?))
}

/// From the system, because forked children would share a generator's state.
pub fn random_seed() -> Result<u64> {
    SysRng.try_next_u64().map_err(|cause| error!(Io, "cannot get a random seed: {cause}"))
}
