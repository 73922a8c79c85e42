//! Batches of 256 from a million vector steps.

use std::path::Path;

use replaydb::{Database, Sampler, SamplerOptions, Strategy};

use crate::Outcome;
use crate::bare::Bare;
use crate::measure::{Target, alternate, ensure, report_times, time};
use crate::vectors::{self, Columns, STEPS, STORED_STEP_BYTES, priorities};

pub const BATCH: usize = 256;

pub fn learner() -> SamplerOptions {
    SamplerOptions::named("learner").strategy(Strategy::Prioritized).seed(0)
}

pub fn sample_and_update(sampler: &Sampler, round: u64) -> Outcome<replaydb::Batch> {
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

    let small_cache = Database::options().cache_bytes((STEPS * STORED_STEP_BYTES / 10) as usize);
    let table = small_cache.read_only(true).open(folder.join("db"))?.table("default")?;
    let missing = table.sampler(SamplerOptions::new().seed(0))?;
    let mut with_misses = || time(50, || Ok(missing.sample(BATCH)?));
    let times = alternate([&mut with_misses, &mut || time(10_000, || Ok(sampler.sample(BATCH)?))])?;
    vectors::check(&missing.sample(BATCH)?)?;
    report_times("with a tenth of the table cached / all of it", times, Target::None);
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
