//! Real processes and real kills.

#[path = "../../examples/q_learning.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod q_learning;

use std::path::Path;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use replaydb::{Database, ErrorKind, SamplerOptions, Step, Steps, Strategy};

use crate::other::{Other, role, wait_to_be_killed};
use crate::support::*;

#[test]
fn a_killed_trainer_ends_with_the_same_parameters() {
    if let Some(path) = role() {
        return q_learning::train(&path, 60_000).unwrap();
    }
    let scratch = Scratch::new();
    let expected = Other::start(&scratch.file("whole.replay")).wait_for("done: ");
    assert!(expected.starts_with("a path of 14 steps"), "{expected}");

    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    // While it opens the file, just after it has resumed, and between checkpoints.
    for marker in ["running", "starting", "checkpoint", "checkpoint"].repeat(3) {
        let mut trainer = Other::start(&scratch.path());
        trainer.wait_for(marker);
        std::thread::sleep(Duration::from_micros(random.random_range(0..3000)));
    }
    let mut trainer = Other::start(&scratch.path());
    assert!(trainer.wait_for("starting at step ").parse::<u64>().unwrap() >= 12_000);
    assert_eq!(trainer.wait_for("done: "), expected);
}

#[test]
fn a_kill_during_a_checkpoint_leaves_the_state_before_or_after() {
    if let Some(path) = role() {
        let db = options().open(path).unwrap();
        write_noise(&ring(&db, 1000), 0, 100, 5000);
        db.checkpoint("100", b"").unwrap();
        write_noise(&ring(&db, 1000), 100, 50, 5000);
        println!("saving");
        db.checkpoint("150", b"").unwrap();
        return wait_to_be_killed();
    }
    for attempt in 0..25 {
        let scratch = Scratch::new();
        let mut writer = Other::start(&scratch.path());
        writer.wait_for("saving");
        std::thread::sleep(Duration::from_micros(20 * attempt * attempt));
        drop(writer);
        let db = options().read_only(attempt % 2 == 0).open(scratch.path()).unwrap();
        let batch = everything(&db.table("default").unwrap());
        assert_eq!(db.checkpoints().unwrap().last().unwrap().name, batch.len().to_string());
        assert_is_noise(&batch, 5000);
    }
}

#[test]
fn priorities_and_the_sampler_come_back_in_a_new_process() {
    let start = |path: &Path| {
        let db = options().open(path).unwrap();
        let table = db.table("t").unwrap();
        let options = SamplerOptions::named("learner").strategy(Strategy::Prioritized);
        (db, table.sampler(options.alpha(0.5).epsilon(0.0)).unwrap())
    };
    let next_batches = |sampler: &replaydb::Sampler| {
        sampler.table().add(&Step::new().with("x", 3)).unwrap();
        format!("{:?}", (0..100).map(|_| sampler.sample(4).unwrap()).collect::<Vec<_>>())
    };
    if let Some(path) = role() {
        let (db, sampler) = start(&path);
        sampler
            .table()
            .extend(&Steps::new().with("x", &[0, 1, 2]).priorities(&[1.0, 4.0, 16.0]))
            .unwrap();
        sampler.sample(7).unwrap();
        db.checkpoint("a", b"").unwrap();
        println!("batches {}", next_batches(&sampler));
        return wait_to_be_killed();
    }
    let scratch = Scratch::new();
    let expected = Other::start(&scratch.path()).wait_for("batches ");
    let (db, sampler) = start(&scratch.path());
    assert_eq!(db.epoch().unwrap(), 1, "a crash raises the epoch");
    let chance = |id| {
        let (batch, row) =
            sample_at(&sampler.table().sampler(prioritized().alpha(0.5)).unwrap(), id);
        batch.probabilities[row]
    };
    assert_eq!([0, 1, 2].map(chance), [1.0 / 7.0, 2.0 / 7.0, 4.0 / 7.0]);
    db.restore_with(&replaydb::RestoreOptions::newest().keep_open(true)).unwrap();
    assert!(next_batches(&sampler) == expected);
    assert_eq!(chance(3), 4.0 / 11.0);
}

#[test]
fn a_reader_follows_background_commits_and_a_second_writer_is_refused() {
    if let Some(path) = role() {
        let db =
            Database::options().commit_interval(Some(Duration::from_millis(5))).open(path).unwrap();
        let table = ring(&db, 300);
        db.commit().unwrap();
        println!("open");
        for round in 0..30_000 {
            write_noise(&table, 20 * round, 20, 2000);
            std::thread::sleep(Duration::from_millis(1));
        }
        return;
    }
    let scratch = Scratch::new();
    let mut writer = Other::start(&scratch.path());
    writer.wait_for("open");
    assert_fails(
        Database::open(scratch.path()),
        ErrorKind::Locked,
        &["test.replay", "another process"],
    );
    let table = options().read_only(true).open(scratch.path()).unwrap().table("default").unwrap();
    while table.is_empty().unwrap() {}
    let (sampler, goal) = (table.sampler(seeded()).unwrap(), table.ids().unwrap()[0] + 3000);
    let newest_seen = loop {
        let batch = sampler.sample(8).unwrap();
        assert_is_noise(&batch, 2000);
        if let Some(&id) = batch.ids.iter().find(|&&id| id > goal) {
            break id;
        }
    };
    drop(writer);
    let db = scratch.open();
    assert!(ring(&db, 300).ids().unwrap()[299] >= newest_seen);
    ring(&db, 300).end_episode(0, None).unwrap();
    db.commit().unwrap();
    assert!(everything(&table) == everything(&ring(&db, 300)));
}

#[test]
fn each_crash_that_loses_ids_raises_the_epoch() {
    if let Some(path) = role() {
        let db = options().open(path).unwrap();
        let id = ring(&db, 10).add(&Step::new().with("x", 1)).unwrap();
        println!("gave out {id} in {}", db.epoch().unwrap());
        return wait_to_be_killed();
    }
    let scratch = Scratch::new();
    let runs = [(); 3].map(|()| Other::start(&scratch.path()).wait_for("gave out "));
    assert_eq!(runs, ["0 in 0", "0 in 1", "0 in 2"]);
}
