//! Steps that leave from the middle of a table.

mod model;
mod plain;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use replaydb::{
    Database, ErrorKind, Export, Import, RecoveryOptions, Remover, Step, Strategy, Table,
    TableOptions,
};

use crate::support::*;

fn table(db: &Database, capacity: u64, remover: Remover) -> Table {
    db.table_with("default", TableOptions::new().capacity(capacity).remover(remover)).unwrap()
}

/// A step whose noise is that of its `number`, with a priority that looks random.
fn add_noise(table: &Table, number: u64, width: usize) -> u64 {
    let (bytes, priority) = (noise(number, width), (number * 7919 % 10_007) as f32);
    table.add(&Step::new().with("number", number).with("noise", &bytes).priority(priority)).unwrap()
}

fn assert_is_own_noise(batch: &replaydb::Batch, width: usize) {
    for (number, row) in
        values(batch, "number").into_iter().zip(values::<u8>(batch, "noise").chunks(width))
    {
        assert!(row == noise(number, width), "step {number} is not what was written");
    }
}

#[test]
fn a_table_that_keeps_old_steps_stops_growing() {
    for remover in [Remover::MinHeap, Remover::Uniform, Remover::Lifo] {
        let scratch = Scratch::new();
        let db = scratch.open();
        let (table, mut largest) = (table(&db, 1000, remover), 0);
        for number in 0..30_000 {
            add_noise(&table, number, 2000);
            if number % 500 == 0 {
                db.commit().unwrap();
                largest = db.disk_bytes().unwrap().max(largest);
            }
        }
        // 60 MB have been written, and 2 MB are live.
        assert!(largest < 20_000_000, "{remover:?} took {largest}");
        assert!(db.metrics().unwrap().cache_bytes < 12_000_000);
        assert_is_own_noise(&everything(&table), 2000);
    }
}

#[test]
fn discarded_episodes_are_reclaimed_without_a_capacity() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = db.table("default").unwrap();
    let kept = add_noise(&table, 0, 4000);
    table.end_episode(0, None).unwrap();
    for number in 1..10_000 {
        add_noise(&table, number, 4000);
        table.discard_episode(0).unwrap();
    }
    db.commit().unwrap();
    assert!(db.disk_bytes().unwrap() < 8_000_000);
    assert_is_own_noise(&table.get(&[kept], None).unwrap(), 4000);
    let chosen = table.sampler(seeded().episodes([table.episodes().unwrap()[0].id])).unwrap();
    assert_eq!(drawn_ids(&chosen), [kept]);
}

#[test]
fn samplers_and_commits_go_on_during_repacks_and_no_step_is_drawn_twice() {
    let scratch = Scratch::new();
    let db = options().cache_bytes(1 << 20).open(scratch.path()).unwrap();
    let settings = TableOptions::new().capacity(600).remover(Remover::MinHeap).max_times_sampled(1);
    let (table, is_done) = (db.table_with("default", settings).unwrap(), AtomicBool::new(false));
    let drawn: Vec<u64> = std::thread::scope(|scope| {
        let consume = |strategy| {
            let (sampler, mut drawn) =
                (table.sampler(seeded().strategy(strategy)).unwrap(), Vec::new());
            while !is_done.load(SeqCst) {
                if let Ok(batch) = sampler.sample(1) {
                    assert_is_own_noise(&batch, 3000);
                    drawn.extend(values::<u64>(&batch, "number"));
                }
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
            drawn
        };
        let consumers =
            [Strategy::Fifo, Strategy::Uniform].map(|s| scope.spawn(move || consume(s)));
        scope.spawn(|| {
            let follower =
                db.commit().and_then(|()| options().read_only(true).open(scratch.path())).unwrap();
            while !is_done.load(SeqCst) {
                db.commit().unwrap();
                let table = follower.table("default").unwrap();
                if !table.is_empty().unwrap() {
                    assert_is_own_noise(&everything(&table), 3000);
                }
            }
        });
        (0..15_000).for_each(|number| _ = add_noise(&table, number, 3000));
        is_done.store(true, SeqCst);
        consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
    });
    let all = [drawn, values(&everything(&table), "number")].concat();
    assert_eq!(std::collections::BTreeSet::from_iter(&all).len(), all.len());
}

#[test]
fn a_random_remover_takes_steps_as_often_as_their_masses_say() {
    let prioritized = (Remover::Prioritized { alpha: 0.5 }, [1.0, 2.0, 3.0, 4.0]);
    for (remover, masses) in [(Remover::Uniform, [2.5; 4]), prioritized] {
        let scratch = Scratch::new();
        let (table, mut removed) = (table(&scratch.open(), 3, remover), [0.0f64; 4]);
        for _ in 0..4000 {
            table.clear().unwrap();
            let add = |priority| table.add(&Step::new().with("x", 0).priority(priority)).unwrap();
            let (ids, left) = ([1.0, 4.0, 9.0, 16.0].map(add), table.ids().unwrap());
            removed[ids.iter().position(|id| !left.contains(id)).unwrap()] += 1.0;
        }
        let terms = removed
            .iter()
            .zip(masses)
            .map(|(seen, mass)| (seen - 400.0 * mass).powi(2) / (400.0 * mass));
        // Chi-square with three degrees of freedom passes this once in a thousand times.
        assert!(terms.sum::<f64>() < 16.3, "{remover:?}: {removed:?}");
    }
}

#[test]
fn a_batch_has_no_step_more_often_than_it_may_be_sampled_even_if_one_has_all_the_mass() {
    let scratch = Scratch::new();
    let table = scratch.open().table_with("t", TableOptions::new().max_times_sampled(2)).unwrap();
    for priority in [1e30, 1e-30, 0.0] {
        table.add(&Step::new().with("x", 0).priority(priority)).unwrap();
    }
    let sampler = table.sampler(prioritized().alpha(1.0)).unwrap();
    assert_fails(sampler.sample(7), ErrorKind::NothingToSample, &["only 6 more times"]);
    assert_eq!(sampler.sample(5).unwrap().ids, [0, 0, 1, 1, 2]);
    assert_eq!(table.ids().unwrap(), [2]);
}

#[test]
fn the_parts_of_a_broken_episode_export_and_attach_with_their_next_observations() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = table(&db, 4, Remover::MinHeap);
    for t in 0..700 {
        let step = Step::new().with("observation", t).with("next_observation", t + 1);
        let step = step.with("action", 0).with("reward", 0.0f32);
        table.add(&step.priority([3, 4, 200, 650].contains(&t).into())).unwrap();
    }
    table.export(Export::new(scratch.file("out.npz"))).unwrap();
    db.import("again", Import::new([scratch.file("out.npz")])).unwrap();
    assert_eq!(episode_lengths(&db.table("again").unwrap()), [2, 1, 1]);
    let other = options().open(scratch.file("other")).unwrap();
    let attached = other.attach(scratch.path(), "default", "attached").unwrap();
    for table in [db.table("again").unwrap(), attached] {
        assert_eq!(values::<i32>(&everything(&table), "next_observation"), [4, 5, 201, 651]);
    }
    db.report(scratch.file("page.html"), replaydb::ReportOptions::new()).unwrap();
}

#[test]
fn salvage_keeps_the_ids_of_moved_steps_and_leaves_out_one_whose_next_observation_is_lost() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let (table, width) = (table(&db, 3, Remover::MinHeap), 70_000);
    for t in 0..300 {
        let (now, kept) = (noise(t, width), [10, 20, 30].contains(&t));
        let step = Step::new().with("observation", &now).with("terminated", t % 10 == 5);
        table.add(&step.priority(kept.into())).unwrap();
    }
    db.close().unwrap();
    let (mut bytes, lost) = (std::fs::read(scratch.path()).unwrap(), noise(21, 32));
    let places = Vec::from_iter(
        (0..bytes.len() - 32).filter(|&at| bytes[at] == lost[0] && bytes[at..at + 32] == lost),
    );
    places.into_iter().for_each(|at| bytes[at] ^= 1);
    std::fs::write(scratch.path(), bytes).unwrap();

    let findings =
        replaydb::salvage(scratch.path(), scratch.file("out"), RecoveryOptions::new()).unwrap();
    assert!(findings.damage.iter().any(|damage| damage.steps.iter().any(|ids| ids.contains(&20))));
    let table = options().open(scratch.file("out")).unwrap().table("default").unwrap();
    assert!(!table.ids().unwrap().contains(&20));
    let batch = table.sampler(seeded()).unwrap().sample(8).unwrap();
    for (id, next) in batch.ids.iter().zip(values::<u8>(&batch, "next_observation").chunks(width)) {
        assert!(next == noise(id + 1, width));
    }
}
