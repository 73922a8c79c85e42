//! A crash at any call of an edit leaves all of it or none, and all of it once it has returned.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{Database, ErrorKind, Steps};

use super::compare::compare_all;
use super::contents::Values;
use super::history::assert_holds;
use super::operations::{Operation, table_of};
use super::plain::{Plain, World};
use super::workload::next_operation;
use crate::reliability::disk::{Disk, Fault};
use crate::support::*;

const OPERATIONS: usize = 100;

/// How often a crash has left each kind of operation undone, and how often done.
type Counts = BTreeMap<String, [u64; 2]>;

/// The model, with the ids that it lacked, if the database is as it says.
fn fitted(db: &Database, mut world: World) -> Option<World> {
    compare_all(db, &mut world.tables).ok()?;
    let has_mutable_fields = |model: &Plain| {
        model.fields.iter().all(|(name, field)| {
            let (table, none) = (table_of(db, model).unwrap(), Values::of(name, []));
            let updated = table.update(&[0u64; 0], &Steps::new().with(name, none.as_steps()));
            updated.is_ok() == field.is_mutable
        })
    };
    let has_checkpoints = world.checkpoints.len() == db.checkpoints().unwrap().len();
    (has_checkpoints && world.tables.iter().all(has_mutable_fields)).then_some(world)
}

/// `usual_calls` has how many calls to the disk each kind of operation last made.
fn simulate(seed: u64, counts: &mut Counts, usual_calls: &mut BTreeMap<String, u64>) {
    let (scratch, random) = (Scratch::new(), &mut StdRng::seed_from_u64(seed));
    drop(scratch.open());
    let disk = Disk::over(&scratch.path());
    // Without a cache there is no thread to fill it, so the disk's calls come in one order.
    let open = || options().threads(1).cache_bytes(0).keep_open(true).open(scratch.path()).unwrap();
    let (mut db, mut memory, mut durable) = (open(), World::default(), World::default());

    for _ in 0..OPERATIONS {
        let operation = next_operation(&memory, random);
        let Ok(mut after) = operation.after(&memory) else { continue };
        println!("{:.200}", format!("{operation:?}"));
        let is_edit = matches!(operation, Operation::Change(..)) && operation.commits();
        let crashes = is_edit && random.random_bool(0.6);
        let (name, first_call) = (operation.name(), disk.state().calls);
        // A little past the last call, so that some crashes come after the edit has returned.
        let horizon = usual_calls.get(&name).map_or(1000, |calls| calls + calls / 3 + 4);
        let horizon = if counts.get(&name).is_some_and(|n| n[0] == 0) { 2 } else { horizon };
        disk.state().fault = crashes.then(|| (Fault::Dead, random.random_range(0..horizon)));
        let outcome = operation.run(&db, &memory);
        if outcome.is_ok() {
            usual_calls.insert(name.clone(), disk.state().calls - first_call);
        }
        if !crashes {
            outcome.unwrap();
            compare_all(&db, &mut after.tables).unwrap();
            if operation.commits() {
                durable = after.clone();
            }
            memory = after;
            continue;
        }

        disk.state().fault = Some((Fault::Dead, 0));
        drop(db);
        if random.random_bool(0.75) {
            disk.state().lose_power(random);
        }
        disk.state().fault = None;
        db = open();
        let mut earlier = Vec::new();
        if let Err(error) = outcome {
            assert_eq!(error.kind(), ErrorKind::Io, "{error}");
            earlier
                .extend([durable].into_iter().chain(operation.commits_twice().then_some(memory)));
        }
        let done = fitted(&db, after);
        let is_done = done.is_some();
        let mut fitting =
            done.into_iter().chain(earlier.into_iter().filter_map(|w| fitted(&db, w)));
        memory = fitting.next().expect("it is at neither the last commit nor the one in flight");
        // Two that look the same may differ in their open episodes.
        if fitting.any(|other| other != memory) {
            return;
        }
        counts.entry(name).or_default()[usize::from(is_done)] += 1;
        if random.random_ratio(1, 4) {
            assert_holds(&scratch.path(), &mut memory);
        }
        durable = memory.clone();
    }
    db.checkpoint("any write frees what a crash has left", b"").unwrap();
    db.close().unwrap();
    assert_eq!(replaydb::testing::unneeded_blobs(&scratch.path()).unwrap(), 0);
}

#[test]
fn a_crash_leaves_an_edit_whole_or_absent_and_loses_none_that_has_returned() {
    let (mut counts, mut usual_calls) = Default::default();
    for seed in seeds("REPLAYDB_EDIT_SEEDS", 12) {
        println!("seed {seed}");
        simulate(seed, &mut counts, &mut usual_calls);
    }
    println!("undone and done: {counts:?}");
    assert_eq!(counts.len(), 11, "some kind of edit has met no crash");
    assert!(counts.values().all(|outcomes| !outcomes.contains(&0)));
}
