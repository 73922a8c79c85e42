//! Edits among writes, restores and reopenings, as the writer, a follower and copies of the file
//! see them.

use std::collections::BTreeMap;
use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use replaydb::{BackupOptions, Database, OpenOptions, RecoveryOptions, Sampler};

use super::compare::compare_all;
use super::operations::{Operation, table_of};
use super::plain::{Plain, World};
use super::workload::{next_operation, some};
use crate::support::*;

const OPERATIONS: usize = 150;

/// Each table's sampler stays through all its edits.
struct Opened {
    db: Database,
    samplers: BTreeMap<usize, Sampler>,
    is_writer: bool,
}

impl Opened {
    fn new(path: &Path, options: &OpenOptions, is_writer: bool) -> Self {
        let db = options.clone().read_only(!is_writer).open(path).unwrap();
        Self { db, samplers: BTreeMap::new(), is_writer }
    }

    fn check(&mut self, models: &mut [Plain], random: &mut StdRng) {
        compare_all(&self.db, models).unwrap();
        for (number, model) in models.iter().enumerate().filter(|model| model.1.name.is_some()) {
            let table = table_of(&self.db, model).unwrap();
            self.samplers.entry(number).or_insert_with(|| table.sampler(seeded()).unwrap());
            model.check_scan(&table, &some(model.live_episodes(), random));
        }
        for (&number, sampler) in &self.samplers {
            models[number].check_sampler(sampler, self.is_writer);
        }
    }
}

/// Checks a file's tables and checkpoints without changing it.
pub fn assert_holds(path: &Path, world: &mut World) {
    let findings = replaydb::verify(path, RecoveryOptions::new()).unwrap();
    let steps = world.tables.iter().map(|table| table.rows.len() as u64).sum();
    assert_eq!((findings.damage, findings.steps), (vec![], steps));
    assert_eq!(findings.checkpoints.len(), world.checkpoints.len());
    let reading = options().read_only(true).threads(1);
    compare_all(&reading.open(path).unwrap(), &mut world.tables).unwrap();
    for (name, tables) in &mut world.checkpoints {
        compare_all(&reading.clone().checkpoint(name).open(path).unwrap(), tables).unwrap();
    }
}

fn run(seed: u64) {
    let (scratch, random) = (Scratch::new(), &mut StdRng::seed_from_u64(seed));
    let cache = *[0, 100_000, 1 << 30].choose(random).unwrap();
    let (path, options) = (scratch.path(), options().keep_open(true).threads(1).cache_bytes(cache));
    let mut writer = Opened::new(&path, &options, true);
    let mut follower = Opened::new(&path, &options, false);
    let (mut world, mut committed) = (World::default(), Vec::new());
    for _ in 0..OPERATIONS {
        let operation = next_operation(&world, random);
        println!("{:.200}", format!("{operation:?}"));
        let outcome = operation.run(&writer.db, &world);
        match operation.after(&world) {
            Ok(after) => world = outcome.map(|()| after).unwrap(),
            Err(kind) => {
                assert_fails(outcome, kind, &[]);
                writer.db.commit().unwrap();
                committed.clone_from(&world.tables);
            }
        }
        // The others stay unloaded, if they are.
        if let Operation::Change(number, _) = operation
            && let model @ Plain { name: Some(_), .. } = &mut world.tables[number]
        {
            model.compare(&table_of(&writer.db, model).unwrap()).unwrap();
        }
        if operation.commits() {
            committed.clone_from(&world.tables);
        }
        match random.random_range(0..50) {
            0..8 => writer.check(&mut world.tables, random),
            8..16 => follower.check(&mut committed, random),
            16..19 => {
                writer.db.close().unwrap();
                writer = Opened::new(&path, &options, true);
                committed.clone_from(&world.tables);
            }
            19 => {
                writer.db.backup(scratch.file("backup"), BackupOptions::new()).unwrap();
                assert_holds(&scratch.file("backup"), &mut world);
                committed.clone_from(&world.tables);
            }
            _ => {}
        }
    }
    writer.db.close().unwrap();
    drop(follower);
    assert_holds(&path, &mut world);
    assert_eq!(replaydb::testing::unneeded_blobs(&path).unwrap(), 0);
    replaydb::salvage(&path, scratch.file("salvaged"), RecoveryOptions::new()).unwrap();
    assert_holds(&scratch.file("salvaged"), &mut world);
}

#[test]
fn edited_tables_agree_with_a_plain_model() {
    for seed in seeds("REPLAYDB_EDIT_SEEDS", 10) {
        println!("seed {seed}");
        run(seed);
    }
}
