use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rayon::prelude::*;
use replaydb::{Database, ErrorKind, Step, Table};

use crate::support::*;

const WRITERS: u32 = 3;
const STEPS_EACH: u64 = 4000;

/// Mostly the same from step to step, so that it is stored as frames.
fn frame(stream: u32, time: u64) -> Vec<u64> {
    (0..300)
        .map(|word| if word == time % 300 { time } else { u64::from(stream) << 32 | word })
        .collect()
}

fn act(table: &Table, stream: u32) {
    for time in 0..STEPS_EACH {
        let (now, next, tag) =
            (frame(stream, time), frame(stream, time + 1), [stream.into(), time]);
        let step = Step::new().with("observation", &now).with("next_observation", &next);
        table
            .add(&step.with("tag", &tag).with("truncated", time % 97 == 96).stream(stream))
            .unwrap();
    }
}

fn learn(table: &Table, updates: bool, is_done: impl Fn() -> bool) {
    let sampler = table.sampler(prioritized()).unwrap();
    let mut batches = 0;
    while !is_done() || batches == 0 {
        let batch = match sampler.sample(16) {
            Err(error) if error.kind() == ErrorKind::NothingToSample => continue,
            batch => batch.unwrap(),
        };
        let tags = values::<u64>(&batch, "tag");
        for (name, ahead) in [("observation", 0), ("next_observation", 1)] {
            let frames = tags.chunks(2).flat_map(|tag| frame(tag[0] as u32, tag[1] + ahead));
            assert!(frames.eq(values::<u64>(&batch, name)));
        }
        if updates {
            table.update_priorities(&batch.ids, &[(batches % 7 + 1) as f32; 16]).unwrap();
        }
        batches += 1;
    }
}

#[test]
fn writers_learners_checkpoints_and_a_follower_run_at_once() {
    let scratch = Scratch::new();
    let options = Database::options().cache_bytes(200_000);
    let db = options
        .clone()
        .commit_interval(Some(Duration::from_millis(3)))
        .open(scratch.path())
        .unwrap();
    let table = ring(&db, 1500);
    db.commit().unwrap();
    let follower = options.read_only(true).open(scratch.path()).unwrap().table("default").unwrap();
    let finished = AtomicUsize::new(0);
    let is_done = || finished.load(SeqCst) > 0;
    std::thread::scope(|scope| {
        scope.spawn(|| learn(&table, true, is_done));
        scope.spawn(|| learn(&table, true, is_done));
        scope.spawn(|| learn(&follower, false, is_done));
        scope.spawn(|| {
            (0..20).for_each(|n| db.checkpoint_keeping_last(&n.to_string(), b"", 2).unwrap())
        });
        let table = &table;
        let writers: Vec<_> =
            (0..WRITERS).map(|stream| scope.spawn(move || act(table, stream))).collect();
        let results: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
        finished.store(1, SeqCst);
        assert!(results.iter().all(Result::is_ok));
    });
    db.commit().unwrap();
    assert_eq!(table.ids().unwrap().last(), Some(&(u64::from(WRITERS) * STEPS_EACH - 1)));
    assert!(everything(&follower) == everything(&table));
}

#[test]
fn threads_that_share_a_sampler_get_its_batches_once_each() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 1000);
    write_episode(&table, 0, 1000, None);
    let [shared, alone] = [(); 2].map(|()| table.sampler(seeded()).unwrap());
    let mut drawn: Vec<_> =
        (0..500).into_par_iter().map(|_| shared.sample(8).unwrap().ids).collect();
    let mut expected: Vec<_> = (0..500).map(|_| alone.sample(8).unwrap().ids).collect();
    drawn.sort();
    expected.sort();
    assert_eq!(drawn, expected);
}

#[test]
fn the_callers_own_rayon_jobs_can_write_while_others_miss_the_cache() {
    let scratch = Scratch::new();
    let db = options().cache_bytes(0).open(scratch.path()).unwrap();
    let table = ring(&db, 5000);
    write_noise(&table, 0, 5000, 400);
    db.commit().unwrap();
    let sampler = table.sampler(seeded()).unwrap();
    (0..200).into_par_iter().with_max_len(1).for_each(|_| {
        let batch = sampler.sample(8).unwrap();
        assert_is_noise(&batch, 400);
        table.update_priorities(&batch.ids, &[2.0; 8]).unwrap();
    });
}

#[test]
fn a_second_open_in_one_process_shares_the_first() {
    let scratch = Scratch::new();
    let (first, second) = (scratch.open(), Database::open(scratch.file("./test.replay")).unwrap());
    write_episode(&ring(&first, 10), 0, 3, None);
    first.close().unwrap();
    write_episode(&ring(&second, 10), 3, 2, None);
    let table = ring(&second, 10);
    drop(second);
    scratch.open().close().unwrap();
    assert_eq!(episode_lengths(&table), [5]);
}
