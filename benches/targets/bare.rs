//! The peer: a buffer in a `Vec`, with its schema compiled in and no locks, episodes or disk.

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::vectors::{Columns, Transition, transition};

const ALPHA: f32 = 0.6;
const BETA: f32 = 0.4;

pub fn random() -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(0)
}

pub struct Bare {
    rows: Vec<Transition>,
    /// A sum tree with eight children a node, from the leaves up.
    levels: Vec<Vec<[f64; 8]>>,
    /// The least ever set, which is cheaper to know than the least live one.
    least_mass: f32,
    random: Xoshiro256PlusPlus,
}

impl Bare {
    pub fn new(steps: u64) -> Self {
        Self::of((0..steps).map(transition).collect(), vec![[1.0; 8]; steps as usize / 8])
    }

    fn of(rows: Vec<Transition>, leaves: Vec<[f64; 8]>) -> Self {
        let parents = |level: &Vec<[f64; 8]>| {
            let node = |of: &[[f64; 8]]| std::array::from_fn(|i| of.get(i).map_or(0.0, sum));
            (level.len() > 1).then(|| level.chunks(8).map(node).collect())
        };
        let levels = std::iter::successors(Some(leaves), parents).collect();
        Self { rows, levels, least_mass: 1.0, random: random() }
    }

    fn gather(&self, ids: &[u64]) -> Columns {
        Columns::of(ids.iter().map(|&id| &self.rows[id as usize]))
    }

    pub fn uniform(&mut self, count: usize) -> (Vec<u64>, Columns) {
        let len = self.rows.len() as u32;
        let ids: Vec<u64> = (0..count).map(|_| self.random.random_range(0..len).into()).collect();
        let batch = self.gather(&ids);
        (ids, batch)
    }

    /// The whole batch descends a level at a time, so that its cache misses overlap.
    pub fn prioritized(&mut self, count: usize) -> (Vec<u64>, Columns, Vec<f32>) {
        let total = sum(&self.levels[self.levels.len() - 1][0]);
        let mut targets: Vec<f64> =
            (0..count).map(|_| self.random.random::<f64>() * total).collect();
        let mut ids = vec![0; count];
        for level in self.levels.iter().rev() {
            for (id, target) in ids.iter_mut().zip(&mut targets) {
                let (children, mut before, mut chosen) = (&level[*id as usize], [0.0; 8], 0);
                for child in 1..8 {
                    before[child] = before[child - 1] + children[child - 1];
                    chosen += usize::from(before[child] <= *target);
                }
                *target -= before[chosen];
                *id = *id * 8 + chosen as u64;
            }
        }
        let mass = |&id: &u64| self.levels[0].as_flattened()[id as usize] as f32;
        let weights = ids.iter().map(|id| (mass(id) / self.least_mass).powf(-BETA)).collect();
        let batch = self.gather(&ids);
        (ids, batch, weights)
    }

    pub fn update(&mut self, ids: &[u64], priorities: &[f32]) {
        for (&id, priority) in ids.iter().zip(priorities) {
            let mass = (priority + 1e-8).powf(ALPHA);
            self.least_mass = self.least_mass.min(mass);
            self.levels[0].as_flattened_mut()[id as usize] = mass.into();
        }
        for level in 1..self.levels.len() {
            for node in ids.iter().map(|&id| id as usize >> (3 * level)) {
                self.levels[level].as_flattened_mut()[node] = sum(&self.levels[level - 1][node]);
            }
        }
    }
}

fn sum([a, b, c, d, e, f, g, h]: &[f64; 8]) -> f64 {
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}
