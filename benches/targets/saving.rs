//! Checkpoints: making one, resuming from one, and sampling while one is written.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use replaydb::{Database, Sampler};

use crate::Outcome;
use crate::bare::Bare;
use crate::measure::{Target, alternate, quantile, report_times, time};
use crate::sampling::{BATCH, learner, sample_and_update};
use crate::vectors::{self, STEPS};

struct Trainer {
    db: Database,
    sampler: Sampler,
    head: u64,
}

impl Trainer {
    /// A full ring whose priorities have been through some training.
    fn new(path: &Path, steps: u64) -> Outcome<Self> {
        vectors::database(path, steps)?.0.close()?;
        // Timed commits would do part of a checkpoint's work before it is measured.
        let db = Database::options().commit_interval(None).open(path)?;
        let sampler = db.table("default")?.sampler(learner())?;
        let mut trainer = Self { db, sampler, head: steps };
        (0..50).try_for_each(|_| trainer.train_and_checkpoint().map(drop))?;
        Ok(trainer)
    }

    /// 1,000 new steps and 100 priority batches. Returns the time of the checkpoint after them.
    fn train_and_checkpoint(&mut self) -> Outcome<Duration> {
        vectors::write(self.sampler.table(), self.head..self.head + 1000)?;
        self.head += 1000;
        (0..100)
            .try_for_each(|round| sample_and_update(&self.sampler, self.head + round).map(drop))?;
        time(1, || Ok(self.db.checkpoint_keeping_last(&self.head.to_string(), b"", 3)?))
    }
}

pub fn checkpoint(folder: &Path) -> Outcome {
    let mut small = Trainer::new(&folder.join("small"), STEPS)?;
    let mut large = Trainer::new(&folder.join("large"), 10 * STEPS)?;
    let (bare, dump) = (Bare::new(STEPS), folder.join("bare"));
    let mut dump_then_sync = || {
        let elapsed = time(1, || bare.save(&dump))?;
        // Untimed, and done now so that the next checkpoint does not wait behind it.
        std::fs::File::open(dump.with_extension("rows"))?.sync_all()?;
        Ok(elapsed)
    };
    let [ours, at_ten_million, dumped] = alternate([
        &mut || small.train_and_checkpoint(),
        &mut || large.train_and_checkpoint(),
        &mut dump_then_sync,
    ])?;
    report_times(
        "at 1M steps: replaydb, synced / bare dump, unsynced",
        [ours, dumped],
        Target::None,
    );
    report_times("at 10M steps / at 1M", [at_ten_million, ours], Target::AtMost(2.0));
    Ok(())
}

pub fn resume(folder: &Path) -> Outcome {
    let (path, dump) = (folder.join("db"), folder.join("bare"));
    let mut head = Trainer::new(&path, STEPS)?.head;
    Bare::new(STEPS).save(&dump)?;
    let mut ours = || {
        let start = Instant::now();
        let db = Database::open(&path)?;
        let sampler = db.table("default")?.sampler(learner())?;
        db.resume()?;
        let batch = sampler.sample(BATCH)?;
        let elapsed = start.elapsed();
        vectors::check(&batch)?;
        // As after a kill, the file is ahead of its checkpoint, so the next restore has work to do.
        let mut trainer = Trainer { db, sampler, head };
        trainer.train_and_checkpoint()?;
        head = trainer.head;
        vectors::write(trainer.sampler.table(), head..head + 500)?;
        trainer.db.close()?;
        Ok(elapsed)
    };
    let mut bare = || {
        let start = Instant::now();
        let mut bare = Bare::load(&dump)?;
        std::hint::black_box(bare.prioritized(BATCH));
        Ok(start.elapsed())
    };
    let times = alternate([&mut ours, &mut bare])?;
    report_times("open, restore, first batch: replaydb / bare load", times, Target::None);
    Ok(())
}

pub fn latency(folder: &Path) -> Outcome {
    let Trainer { db, sampler, mut head } = Trainer::new(&folder.join("db"), STEPS)?;
    let (wanted, is_saving) = (std::sync::mpsc::sync_channel(0), AtomicBool::new(false));
    let (mut idle, mut busy) = (Vec::new(), Vec::new());
    std::thread::scope(|scope| -> Outcome {
        let (request, requests) = wanted;
        let saver = scope.spawn(|| {
            for () in requests {
                let saved = db.checkpoint_keeping_last("latest", b"", 3);
                is_saving.store(false, Relaxed);
                saved?;
            }
            Ok(())
        });
        let timed_sample = || time(1, || Ok(sampler.sample(BATCH)?));
        for _ in 0..100 {
            vectors::write(sampler.table(), head..head + 10_000)?;
            head += 10_000;
            for round in 0..200 {
                idle.push(timed_sample()?);
                sample_and_update(&sampler, head + round)?;
            }
            is_saving.store(true, Relaxed);
            request.send(())?;
            while is_saving.load(Relaxed) {
                busy.push(timed_sample()?);
            }
        }
        drop(request);
        saver.join().map_err(|_| "the saver panicked")?
    })?;
    let times = [busy, idle].map(|times| quantile(times, 0.99));
    report_times("99th percentile of a batch: in a checkpoint / idle", times, Target::AtMost(5.0));
    Ok(())
}
