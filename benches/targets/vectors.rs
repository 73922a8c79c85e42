//! The vector workload: MuJoCo-sized steps in episodes of 1,000, with values that do not compress.

use std::ops::Range;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use replaydb::{Batch, Database, Steps, Table, TableOptions, Value};

use crate::Outcome;
use crate::measure::ensure;

pub const STEPS: u64 = 1_000_000;
pub const EPISODE: u64 = 1000;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Transition {
    pub observation: [f32; 17],
    pub action: [f32; 6],
    pub reward: f32,
    pub next_observation: [f32; 17],
    /// Terminated, truncated, and padding.
    pub flags: [u8; 4],
}

fn noise<const N: usize>(seed: u64) -> [f32; N] {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    std::array::from_fn(|_| random.random_range(-1.0..1.0) * random.random_range(0.0..8.0))
}

pub fn transition(step: u64) -> Transition {
    let state = step + step / EPISODE;
    let [reward, action @ ..] = noise::<7>(!step);
    let flags = [0, u8::from(step % EPISODE == EPISODE - 1), 0, 0];
    Transition {
        observation: noise(state),
        action,
        reward,
        next_observation: noise(state + 1),
        flags,
    }
}

/// Transitions field by field, as a batch holds them.
#[derive(Default, PartialEq)]
pub struct Columns {
    pub observations: Vec<[f32; 17]>,
    pub actions: Vec<[f32; 6]>,
    pub rewards: Vec<f32>,
    pub next_observations: Vec<[f32; 17]>,
    pub terminated: Vec<bool>,
    pub truncated: Vec<bool>,
}

impl Columns {
    pub fn of<'a>(rows: impl Iterator<Item = &'a Transition> + Clone) -> Self {
        Self {
            observations: rows.clone().map(|row| row.observation).collect(),
            actions: rows.clone().map(|row| row.action).collect(),
            rewards: rows.clone().map(|row| row.reward).collect(),
            next_observations: rows.clone().map(|row| row.next_observation).collect(),
            terminated: rows.clone().map(|row| row.flags[0] != 0).collect(),
            truncated: rows.map(|row| row.flags[1] != 0).collect(),
        }
    }

    pub fn generate(steps: impl Iterator<Item = u64>) -> Self {
        Self::of(steps.map(transition).collect::<Vec<_>>().iter())
    }

    pub fn as_steps(&self) -> Steps<'_> {
        let rows = self.rewards.len();
        let matrix = |values, width| Value::from(values).with_shape(&[rows, width]);
        Steps::new()
            .with("observation", matrix(self.observations.as_flattened(), 17))
            .with("action", matrix(self.actions.as_flattened(), 6))
            .with("reward", &self.rewards)
            .with("next_observation", matrix(self.next_observations.as_flattened(), 17))
            .with("terminated", &self.terminated)
            .with("truncated", &self.truncated)
    }
}

pub fn write(table: &Table, steps: Range<u64>) -> Outcome {
    for start in steps.clone().step_by(10_000) {
        table.extend(&Columns::generate(start..steps.end.min(start + 10_000)).as_steps())?;
    }
    Ok(())
}

/// A full, committed ring with the default settings.
pub fn database(path: &Path, steps: u64) -> Outcome<(Database, Table)> {
    let db = Database::open(path)?;
    let table = db.table_with("default", TableOptions::new().capacity(steps))?;
    write(&table, 0..steps)?;
    db.commit()?;
    Ok((db, table))
}

pub fn check(batch: &Batch) -> Outcome {
    let found = Columns {
        observations: batch.values("observation")?.as_chunks().0.into(),
        actions: batch.values("action")?.as_chunks().0.into(),
        rewards: batch.values("reward")?.into(),
        next_observations: batch.values("next_observation")?.as_chunks().0.into(),
        terminated: batch.values("terminated")?.into(),
        truncated: batch.values("truncated")?.into(),
    };
    ensure(found == Columns::generate(batch.ids.iter().copied()), "replaydb's batch")
}

/// Stands in for a batch's TD errors.
pub fn priorities(ids: &[u64], round: u64) -> Vec<f32> {
    let hash = |id: u64| (id + round).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44;
    ids.iter().map(|&id| 0.01 + hash(id) as i32 as f32 / 500_000.0).collect()
}
