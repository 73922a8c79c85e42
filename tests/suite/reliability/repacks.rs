//! Faults and crashes in a table that is repacked again and again, so that its ids jump.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{Database, ErrorKind, RecoveryOptions, Remover, Result, Step, TableOptions};

use super::disk::{Disk, Fault};
use crate::support::*;

const CAPACITY: usize = 100;
const WIDTH: usize = 3000;
const CRASHES_PER_SEED: usize = 10;

#[derive(Clone, Default)]
struct Model {
    written: u64,
    /// The number of each live step, by its id.
    live: BTreeMap<u64, u64>,
}

/// No two are equal. One step in 50 stays for long, and the newest is never removed, so every write
/// shows.
fn priority(number: u64) -> u64 {
    if number.is_multiple_of(50) { 2 * (number + 4000) + 1 } else { 2 * number }
}

impl Model {
    fn add(&mut self, db: &Database) -> Result<()> {
        let number = self.written;
        let [now, next] = [number, number + 1].map(|seed| noise(seed, WIDTH));
        let step = Step::new().with("observation", &now).with("next_observation", &next);
        let step = step.with("terminated", number % 7 == 6).priority(priority(number) as f32);
        self.live.insert(db.table("default")?.add(&step)?, number);
        self.written += 1;
        if self.live.len() > CAPACITY {
            let least = *self.live.values().min_by_key(|&&number| priority(number)).unwrap();
            self.live.retain(|_, number| *number != least);
        }
        Ok(())
    }

    fn is_in(&self, db: &Database) -> bool {
        let all = everything(&db.table("default").unwrap());
        let has = |name, offset| {
            let rows = self.live.values().flat_map(|number| noise(number + offset, WIDTH));
            rows.eq(values::<u8>(&all, name))
        };
        all.ids.iter().eq(self.live.keys()) && has("observation", 0) && has("next_observation", 1)
    }
}

/// Returns how many faults have met a repack.
fn simulate(seed: u64) -> usize {
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(seed));
    let (db, mut memory) = (scratch.open(), Model::default());
    let settings = TableOptions::new().capacity(CAPACITY as u64).remover(Remover::MinHeap);
    db.table_with("default", settings).unwrap();
    memory.add(&db).and_then(|()| db.close()).unwrap();
    let disk = Disk::over(&scratch.path());
    let open = || options().threads(1).cache_bytes(0).keep_open(true).open(scratch.path()).unwrap();
    let (mut db, mut durable, mut crashes, mut in_repacks) = (open(), memory.clone(), 0, 0);
    while crashes < CRASHES_PER_SEED {
        let commits = random.random_bool(0.02);
        // Most writes read nothing, unless they repack.
        let dies = random.random_bool(if commits { 0.05 } else { 0.001 });
        let fault = if dies { Fault::Dead } else { Fault::Unreadable };
        let is_armed = dies || (!commits && random.random());
        disk.state().fault =
            is_armed.then(|| (fault, random.random_range(0..if dies { 40 } else { 8 })));
        let outcome = if commits { db.commit() } else { memory.add(&db) };
        disk.state().fault = None;
        let Err(error) = outcome else {
            if commits {
                durable = memory.clone();
            }
            continue;
        };
        assert_eq!(error.kind(), ErrorKind::Io, "{error}");
        in_repacks += usize::from(error.to_string().contains("reclaiming the space"));
        if fault == Fault::Unreadable {
            // This commit may have a repack that is half done.
            db.commit().unwrap();
            durable = memory.clone();
            assert!(memory.is_in(&db), "seed {seed}: a failed call has changed the table");
            if random.random() {
                continue;
            }
        }
        disk.state().fault = Some((Fault::Dead, 0));
        drop(db);
        disk.state().lose_power(&mut random);
        disk.state().fault = None;
        assert_eq!(replaydb::verify(scratch.path(), RecoveryOptions::new()).unwrap().damage, []);
        (db, crashes) = (open(), crashes + 1);
        if commits && memory.is_in(&db) {
            durable = memory.clone();
        }
        assert!(durable.is_in(&db), "seed {seed}: it is not at its last commit");
        memory = durable.clone();
    }
    in_repacks
}

#[test]
fn no_fault_or_crash_in_a_repack_loses_a_step_or_its_id() {
    let in_repacks: usize = seeds("REPLAYDB_REPACK_SEEDS", 5).map(simulate).sum();
    println!("{in_repacks} faults have met a repack");
    assert!(in_repacks > 0);
}
