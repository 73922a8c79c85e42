//! A full ring of episodes of 100 with two fields: extend by 1,000, then 20 batches of 16 x 16.

use std::path::Path;

use rand::RngExt;
use replaydb::{Database, Sampler, SamplerOptions, Steps, TableOptions};

use crate::Outcome;
use crate::measure::{Target, alternate, ensure, report_times, time};

const EPISODE: usize = 100;
const ADDED: usize = 1000;
const LENGTH: usize = 16;

/// Each step holds its position in its episode.
struct Added {
    positions: Vec<f32>,
    ends: Vec<bool>,
}

impl Added {
    fn new() -> Self {
        let positions = (0..ADDED).map(|step| (step % EPISODE) as f32).collect();
        Self { positions, ends: (1..=ADDED).map(|step| step % EPISODE == 0).collect() }
    }

    fn steps(&self) -> Steps<'_> {
        let steps = Steps::new().with("a", &self.positions).with("b", &self.positions);
        steps.with("terminated", &self.ends)
    }

    fn full_table(&self, path: &Path, steps: usize) -> Outcome<Sampler> {
        let table =
            Database::open(path)?.table_with("t", TableOptions::new().capacity(steps as u64))?;
        (0..steps / ADDED).try_for_each(|_| table.extend(&self.steps()).map(drop))?;
        Ok(table.sampler(SamplerOptions::new().slice_length(LENGTH).seed(0))?)
    }

    fn round(&self, sampler: &Sampler) -> Outcome {
        sampler.table().extend(&self.steps())?;
        (0..20).try_for_each(|_| sampler.sample(16).map(drop))?;
        Ok(())
    }
}

fn are_slices(positions: &[f32]) -> bool {
    positions.chunks(LENGTH).all(|slice| slice.windows(2).all(|pair| pair[1] == pair[0] + 1.0))
}

pub fn run(folder: &Path) -> Outcome {
    let added = Added::new();
    let sampler = added.full_table(&folder.join("db"), 1_000_000)?;

    // The bare version knows that every episode has the same length, and so needs no index.
    let mut columns = [(); 2].map(|()| added.positions.repeat(1000));
    let (mut random, mut head) = (crate::bare::random(), 0);
    let mut bare_round = || {
        columns.iter_mut().for_each(|c| c[head..head + ADDED].copy_from_slice(&added.positions));
        head = (head + ADDED) % columns[0].len();
        let batch = |_| {
            let starts = [(); 16].map(|()| {
                random.random_range(0..10_000) * EPISODE + random.random_range(0..=EPISODE - LENGTH)
            });
            columns.each_ref().map(|column| starts.map(|start| &column[start..][..LENGTH]).concat())
        };
        Ok((0..20).map(batch).collect::<Vec<_>>())
    };
    let [ours, bare] = alternate([&mut || time(1000, || added.round(&sampler)), &mut || {
        time(1000, &mut bare_round)
    }])?;
    ensure(are_slices(sampler.sample(1000)?.values("b")?), "replaydb's slices")?;
    ensure(are_slices(&bare_round()?[0][1]), "the bare slices")?;
    report_times("a round at 1M steps: replaydb / bare", [ours, bare], Target::None);
    Ok(())
}
