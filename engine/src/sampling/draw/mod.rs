//! Draws step numbers from a view. The result depends only on the table's contents and the
//! sampler's cursor.

mod random;
mod ration;
mod shortage;

pub(crate) use random::Random;
pub(crate) use ration::pick_within;
pub(crate) use shortage::shortage;

use self::random::Permutation;
use super::options::{Strategy, Turns};
use crate::index::{Index, View, Weighting, powers};
use crate::storage::{Cursor, Shuffle};

/// Trying random steps beats descending the tree while at least one in this many can be drawn.
const SPARSEST_FOR_REJECTION: u64 = 4;

pub(crate) struct Picked {
    pub steps: Vec<u64>,
    pub weights: Vec<f32>,
    pub probabilities: Vec<f64>,
}

impl Picked {
    /// Steps that chance had no part in.
    fn certain(steps: Vec<u64>) -> Self {
        Self { weights: vec![1.0; steps.len()], probabilities: vec![1.0; steps.len()], steps }
    }
}

/// The least positive mass of a live step, which weights are relative to.
pub(crate) fn least_mass(index: &Index, weighting: Weighting) -> f64 {
    weighting.mass(index.priorities.least(weighting.epsilon > 0.0)).into()
}

/// Draws `count` steps from a view that is not empty.
#[derive(Clone, Copy)]
pub(crate) struct Picker<'a> {
    pub strategy: Strategy,
    pub view: &'a View,
    pub index: &'a Index,
    pub count: usize,
}

impl Picker<'_> {
    /// Passes over the batches of others. Also returns the cursor at which its own turn came.
    #[inline]
    pub fn in_turn(self, turns: Option<Turns>, cursor: &mut Cursor) -> (Picked, Cursor) {
        if let Some(turns) = turns {
            let others = if cursor.batches == 0 { turns.first } else { turns.every - 1 };
            cursor.batches = cursor.batches.wrapping_add(others);
            if self.strategy == Strategy::Shuffled {
                self.shuffle(cursor, others.saturating_mul(self.count as u64), None);
            }
        }
        let turn = *cursor;
        (self.pick(cursor), turn)
    }

    /// Moves `cursor` on.
    pub fn pick(self, cursor: &mut Cursor) -> Picked {
        let Self { strategy, view, index, count } = self;
        let mut random = Random::for_batch(cursor.seed, cursor.batches);
        cursor.batches = cursor.batches.wrapping_add(1);
        let steps = match (strategy, view.key.weighting) {
            (_, Some(weighting)) if view.total_mass() > 0.0 => {
                return self.prioritized(weighting, cursor.beta, &mut random);
            }
            _ if strategy.is_ordered() => {
                return Picked::certain(Self { count: 1, ..self }.in_order().repeat(count));
            }
            (Strategy::Shuffled, _) => {
                let mut steps = Vec::with_capacity(count);
                self.shuffle(cursor, count as u64, Some(&mut steps));
                steps
            }
            _ => self.uniform(&mut random),
        };
        let probabilities = vec![1.0 / view.len() as f64; count];
        let mut picked = Picked { steps, weights: vec![1.0; count], probabilities };
        if view.key.one_per_episode {
            let (all, stride) = (&index.episodes, view.key.rule.stride);
            for (step, probability) in picked.steps.iter_mut().zip(&mut picked.probabilities) {
                let (stretch, _) = all.stretch_of(*step);
                let starts = view.key.starts_of(&stretch, all);
                let count = (starts.len() as u32).div_ceil(stride);
                let start = starts.start + stride * random.below(count.into()) as u32;
                *step = all.step_at(all.episode(stretch.episode), start);
                *probability /= f64::from(count);
            }
        }
        picked
    }

    /// Up to `count` members in the strategy's order, or oldest first if it has none.
    fn in_order(self) -> Vec<u64> {
        let Self { strategy, view, index, count } = self;
        view.top_of_heap(count, &index.priorities).unwrap_or_else(|| {
            let rank = |n| if strategy == Strategy::Lifo { view.len() - 1 - n } else { n };
            let mut ranks: Vec<f64> = (0..view.len()).take(count).map(|n| rank(n) as f64).collect();
            let mut steps = vec![0; ranks.len()];
            view.select(&mut ranks, &mut steps);
            steps
        })
    }

    pub fn uniform(self, random: &mut Random) -> Vec<u64> {
        let Self { view, index, count, .. } = self;
        let (members, held) = (view.len(), index.episodes.held());
        let width = held.end - held.start;
        let mut steps = vec![0; count];
        if members * SPARSEST_FOR_REJECTION < width {
            let mut ranks: Vec<f64> = (0..count).map(|_| random.below(members) as f64).collect();
            view.select(&mut ranks, &mut steps);
            return steps;
        }
        if members == width {
            steps.fill_with(|| held.start + random.below(width));
            return steps;
        }
        let mut found = 0;
        while let Some(step) = steps.get_mut(found) {
            *step = held.start + random.below(width);
            found += usize::from(view.contains(*step));
        }
        steps
    }

    fn prioritized(self, weighting: Weighting, beta: f64, random: &mut Random) -> Picked {
        let (total, count) = (self.view.total_mass(), self.count);
        let mut masses: Vec<f64> = (0..count).map(|_| random.fraction() * total).collect();
        let mut steps = vec![0; count];
        self.view.select_by_mass(&mut masses, &mut steps);
        let least = least_mass(self.index, weighting);
        let mut weights = vec![0.0; count];
        powers(&masses, |mass| least / mass, beta, &mut weights);
        masses.iter_mut().for_each(|mass| *mass /= total);
        Picked { steps, weights, probabilities: masses }
    }

    /// Goes on through the rounds by `left` members, and adds them to `steps` if they are wanted.
    fn shuffle(self, cursor: &mut Cursor, mut left: u64, mut steps: Option<&mut Vec<u64>>) {
        let (shuffle, view, held) = (&mut cursor.shuffle, self.view, self.index.episodes.held());
        while left > 0 {
            let len = shuffle.end - shuffle.start;
            if shuffle.visited == len || shuffle.end <= held.start {
                let unseen_rounds = if steps.is_none() { (left - 1) / view.len() } else { 0 };
                left -= unseen_rounds * view.len();
                let round = shuffle.round.wrapping_add(1 + unseen_rounds);
                *shuffle = Shuffle { round, start: held.start, end: held.end, visited: 0 };
                continue;
            }
            if steps.is_none() && view.len() == len && held == (shuffle.start..shuffle.end) {
                let passed = left.min(len - shuffle.visited);
                (shuffle.visited, left) = (shuffle.visited + passed, left - passed);
                continue;
            }
            let order = Permutation::new(cursor.seed, shuffle.round, len);
            while left > 0 && shuffle.visited < len {
                let step = shuffle.start + order.at(shuffle.visited);
                if view.contains(step) {
                    steps.iter_mut().for_each(|steps| steps.push(step));
                    left -= 1;
                }
                shuffle.visited += 1;
            }
        }
    }
}
