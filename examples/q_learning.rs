//! Tabular Q-learning from prioritized replay, which can be killed at any moment and ends with the
//! same parameters as if it had never been.
//!
//! ```text
//! cargo run --locked --release --example q_learning -- maze.replay [STEPS]
//! ```

use std::error::Error;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use replaydb::{Batch, Database, RestoreOptions, SamplerOptions, Step, Strategy, TableOptions};

/// A slippery grid, walked from one corner to the opposite one.
const SIDE: usize = 8;
const GOAL: usize = SIDE * SIDE - 1;
const STEP_LIMIT: u64 = 200;
const CHECKPOINT_EVERY: u64 = 2000;
const LEARNING_RATE: f32 = 0.1;

/// All that the trainer and its environment must remember. The database remembers the rest.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Trainer {
    q: [[f32; 4]; SIDE * SIDE],
    random: u64,
    step: u64,
    cell: u64,
    episode_steps: u64,
}

impl Trainer {
    fn random_below(&mut self, bound: u64) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1);
        ((self.random >> 33) % bound) as usize
    }

    fn best_action(&self, cell: usize) -> usize {
        (0..4).max_by(|&a, &b| self.q[cell][a].total_cmp(&self.q[cell][b])).unwrap_or(0)
    }

    fn act(&mut self) -> Step<'static> {
        let cell = self.cell as usize;
        let explores = self.random_below(10) < 2;
        let action = if explores { self.random_below(4) } else { self.best_action(cell) };
        let slips = self.random_below(10) == 0;
        let next = walk(cell, if slips { self.random_below(4) } else { action });
        self.episode_steps += 1;
        let (terminated, truncated) = (next == GOAL, self.episode_steps == STEP_LIMIT);
        self.cell = next as u64;
        if terminated || truncated {
            (self.cell, self.episode_steps) = (0, 0);
        }
        Step::new()
            .with("observation", cell as u8)
            .with("action", action as u8)
            .with("reward", -1.0f32)
            .with("next_observation", next as u8)
            .with("terminated", terminated)
            .with("truncated", truncated)
    }

    /// Returns the size of each sample's error.
    fn learn(&mut self, batch: &Batch) -> replaydb::Result<Vec<f32>> {
        let (cells, actions) = (batch.values::<u8>("observation")?, batch.values::<u8>("action")?);
        let (rewards, discounts) =
            (batch.values::<f32>("reward")?, batch.values::<f32>("discount")?);
        let next_cells = batch.values::<u8>("next_observation")?;
        let learn_from = |i: usize| {
            let next = usize::from(next_cells[i]);
            let target = rewards[i] + discounts[i] * self.q[next][self.best_action(next)];
            let value = &mut self.q[usize::from(cells[i])][usize::from(actions[i])];
            let error = target - *value;
            *value += LEARNING_RATE * batch.weights[i] * error;
            error.abs()
        };
        Ok((0..batch.len()).map(learn_from).collect())
    }

    /// The length of the greedy path when nothing slips. The shortest is 14.
    fn path_length(&self) -> usize {
        let path = std::iter::successors(Some(0), |&cell| Some(walk(cell, self.best_action(cell))));
        path.take(STEP_LIMIT as usize).take_while(|&cell| cell != GOAL).count()
    }
}

fn walk(cell: usize, action: usize) -> usize {
    let (row, column) = (cell / SIDE, cell % SIDE);
    match action {
        0 => row.saturating_sub(1) * SIDE + column,
        1 => (row + 1).min(SIDE - 1) * SIDE + column,
        2 => row * SIDE + column.saturating_sub(1),
        _ => row * SIDE + (column + 1).min(SIDE - 1),
    }
}

/// Trains until `steps`, from the start or from the last checkpoint in `path`.
pub fn train(path: &Path, steps: u64) -> Result<(), Box<dyn Error>> {
    let db = Database::open(path)?;
    let table = db.table_with("maze", TableOptions::new().capacity(20_000))?;
    let options = SamplerOptions::named("learner").strategy(Strategy::Prioritized);
    let sampler = table.sampler(options.n_step(1, 0.98).seed(0))?;

    // The environment is part of the trainer's state, so the open episode can go on.
    let mut trainer = match db.resume_with(&RestoreOptions::newest().keep_open(true))? {
        Some(bytes) => {
            bytemuck::try_pod_read_unaligned(&bytes).map_err(|_| "not this trainer's")?
        }
        None => Trainer::zeroed(),
    };
    println!("starting at step {}", trainer.step);

    while trainer.step < steps {
        table.add(&trainer.act())?;
        sampler.set_beta(0.4 + 0.6 * trainer.step as f64 / steps as f64)?;
        let batch = sampler.sample(32)?;
        table.update_priorities(&batch.ids, &trainer.learn(&batch)?)?;
        trainer.step += 1;
        if trainer.step % CHECKPOINT_EVERY == 0 {
            let name = format!("step-{}", trainer.step);
            db.checkpoint_keeping_last(&name, bytemuck::bytes_of(&trainer), 3)?;
            println!("checkpoint {name}");
        }
    }
    let hash = xxhash_rust::xxh3::xxh3_64(bytemuck::bytes_of(&trainer.q));
    println!("done: a path of {} steps, parameters {hash:016x}", trainer.path_length());
    Ok(db.close()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: q_learning DATABASE [STEPS]")?;
    let steps = arguments.next().map_or(Ok(500_000), |steps| steps.parse())?;
    train(path.as_ref(), steps)
}
