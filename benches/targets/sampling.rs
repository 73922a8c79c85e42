//! Batches of 256 from a million vector steps.

use std::path::Path;

use replaydb::{Sampler, SamplerOptions, Strategy};

use crate::Outcome;
use crate::bare::Bare;
use crate::measure::{Target, alternate, ensure, report_times, time};
use crate::vectors::{self, Columns, STEPS, priorities};

const BATCH: usize = 256;

fn learner() -> SamplerOptions {
    SamplerOptions::named("learner").strategy(Strategy::Prioritized).seed(0)
}

fn sample_and_update(sampler: &Sampler, round: u64) -> Outcome<replaydb::Batch> {
    let batch = sampler.sample(BATCH)?;
    sampler.table().update_priorities(&batch.ids, &priorities(&batch.ids, round))?;
    Ok(batch)
}

pub fn uniform(folder: &Path) -> Outcome {
    let (_db, table) = vectors::database(&folder.join("db"), STEPS)?;
    let (sampler, mut bare) = (table.sampler(SamplerOptions::new().seed(0))?, Bare::new(STEPS));
    let times = alternate([&mut || time(10_000, || Ok(sampler.sample(BATCH)?)), &mut || {
        time(10_000, || Ok(bare.uniform(BATCH)))
    }])?;
    vectors::check(&sampler.sample(BATCH)?)?;
    let (ids, batch) = bare.uniform(BATCH);
    ensure(batch == Columns::generate(ids.into_iter()), "the bare batch")?;
    report_times("batch of 256: replaydb / bare", times, Target::AtMost(2.0));
    Ok(())
}

pub fn prioritized(folder: &Path) -> Outcome {
    let (_db, table) = vectors::database(&folder.join("db"), STEPS)?;
    let (sampler, mut bare) = (table.sampler(learner())?, Bare::new(STEPS));
    let (mut our_rounds, mut bare_rounds) = (0.., 0..);
    let mut bare_round = || {
        let batch = bare.prioritized(BATCH);
        bare.update(&batch.0, &priorities(&batch.0, bare_rounds.next().unwrap_or(0)));
        Ok(batch)
    };
    let times = alternate([
        &mut || time(10_000, || sample_and_update(&sampler, our_rounds.next().unwrap_or(0))),
        &mut || time(10_000, &mut bare_round),
    ])?;
    vectors::check(&sampler.sample(BATCH)?)?;
    let (ids, batch, _) = bare_round()?;
    ensure(batch == Columns::generate(ids.into_iter()), "the bare batch")?;
    report_times("batch of 256, then update it: replaydb / bare", times, Target::AtMost(2.0));
    Ok(())
}
