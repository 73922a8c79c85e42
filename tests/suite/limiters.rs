use std::time::Duration;

use replaydb::{
    Database, ErrorKind, Mix, Prefetch, RateLimiter, Remover, Step, Steps, Strategy, Table,
    TableOptions,
};

use crate::support::*;

const AT_ONCE: Duration = Duration::ZERO;

fn limited(db: &Database, limiter: RateLimiter) -> Table {
    db.table_with("default", TableOptions::new().rate_limiter(limiter)).unwrap()
}

fn queue(db: &Database, size: u64) -> Table {
    let settings = TableOptions::new().capacity(size).rate_limiter(RateLimiter::queue(size));
    db.table_with("default", settings.max_times_sampled(1)).unwrap()
}

fn is_admitted<T>(result: replaydb::Result<T>) -> bool {
    result.map_err(|error| assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}")).is_ok()
}

fn admitted_writes(table: &Table) -> usize {
    let step = Step::new().with("n", 0).timeout(AT_ONCE);
    (0..100).take_while(|_| is_admitted(table.add(&step))).count()
}

fn admitted_samples(table: &Table) -> usize {
    let sampler = table.sampler(seeded()).unwrap();
    (0..100).take_while(|_| is_admitted(sampler.sample_within(1, AT_ONCE))).count()
}

fn wait_until(holds: impl Fn() -> bool) {
    while !holds() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_ratio_keeps_the_lead_in_its_range_across_a_reopen_and_a_restore() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = limited(&db, RateLimiter::sample_to_insert_ratio(2.0, 3, 2.0));
    assert_eq!([admitted_samples(&table), admitted_writes(&table)], [0, 4]);
    db.checkpoint("full", b"").unwrap();
    assert_eq!(admitted_samples(&table), 4);
    db.close().unwrap();

    let db = scratch.open();
    let table = db.table("default").unwrap();
    assert_eq!(
        [admitted_samples(&table), admitted_writes(&table), admitted_samples(&table)],
        [0, 2, 4]
    );
    db.restore("full").unwrap();
    assert_eq!([admitted_writes(&table), admitted_samples(&table)], [0, 4]);
    table.clear().unwrap();
    assert_eq!(admitted_writes(&table), 4);
}

#[test]
fn a_queue_hands_each_step_to_one_of_many_threads_in_order() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = queue(&db, 8);
    let mut seen: Vec<u32> = std::thread::scope(|scope| {
        for stream in 0..3 {
            let add =
                |stream, n: u32| table.add(&Step::new().with("n", 3 * n + stream).stream(stream));
            scope.spawn(move || (0..400).for_each(|n| _ = add(stream, n).unwrap()));
        }
        let consume = || {
            let batches = table
                .sampler(seeded().strategy(Strategy::Fifo))
                .unwrap()
                .batches(4, Prefetch::stale(3));
            let batches: Vec<_> = batches.take(100).map(Result::unwrap).collect();
            assert!(batches.iter().flat_map(|batch| &batch.ids).is_sorted());
            batches.iter().flat_map(|batch| values::<u32>(batch, "n")).collect::<Vec<_>>()
        };
        [(); 3].map(|()| scope.spawn(consume)).into_iter().flat_map(|t| t.join().unwrap()).collect()
    });
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..1200));
    let metrics = &db.metrics().unwrap().tables["default"];
    assert_eq!((metrics.steps, metrics.inserted, metrics.sampled), (0, 1200, 1200));
    assert!(metrics.insert_waits.calls + metrics.sample_waits.calls > 0);
}

#[test]
fn only_batches_that_are_handed_over_count_and_a_mix_counts_in_each_table() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = limited(&db, RateLimiter::queue(20));
    assert_eq!(admitted_writes(&table), 20);
    table.sampler(seeded()).unwrap().batches(2, Prefetch::exact(5)).take(3).for_each(drop);
    let (free, own) = (db.table("free").unwrap(), || table.sampler(seeded()).unwrap());
    free.add(&Step::new().with("n", 0)).unwrap();
    let mix =
        Mix::new([(own(), 1.0), (own(), 1.0), (free.sampler(seeded()).unwrap(), 1.0)]).unwrap();
    assert!(!is_admitted(mix.sample_within(24, AT_ONCE)));
    mix.sample(15).unwrap();
    assert_eq!(admitted_samples(&table), 4);
}

#[test]
fn a_follower_draws_without_waiting_or_counting() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = queue(&db, 2);
    assert_eq!(admitted_writes(&table), 2);
    db.commit().unwrap();
    let followed =
        options().read_only(true).open(scratch.path()).unwrap().table("default").unwrap();
    assert_eq!(drawn_ids(&followed.sampler(seeded()).unwrap()), [0, 1]);
    assert_eq!(admitted_samples(&table), 2);
}

#[test]
fn a_discarded_episode_gives_its_room_back() {
    let (consuming, keeping) = (Scratch::new(), Scratch::new());
    for table in [queue(&consuming.open(), 5), limited(&keeping.open(), RateLimiter::queue(5))] {
        assert_eq!([admitted_writes(&table), table.discard_episode(0).unwrap() as usize], [5, 5]);
        assert_eq!(admitted_writes(&table), 5);
    }
}

/// Writes an episode that is truncated without a final observation.
fn write_without_final(table: &Table, len: usize) {
    let (seen, ends) = (vec![0; len], Vec::from_iter((1..=len).map(|n| n == len)));
    let steps = Steps::new().with("observation", &seen).with("truncated", &ends);
    table.extend(&steps.timeout(AT_ONCE)).unwrap();
}

#[test]
fn a_step_that_no_sampler_can_draw_leaves_a_queue_when_its_episode_ends() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = queue(&db, 4);
    let sampler = table.sampler(seeded().strategy(Strategy::Fifo)).unwrap();
    for first in (0..40).step_by(4) {
        write_without_final(&table, 4);
        assert_eq!(table.len().unwrap(), 3);
        assert_eq!(sampler.sample(3).unwrap().ids, [first, first + 1, first + 2]);
    }
    table.extend(&Steps::new().with("observation", &[7, 8, 9])).unwrap();
    db.checkpoint("open", b"").unwrap();
    table.end_episode(0, None).unwrap();
    assert_eq!(table.ids().unwrap(), [40, 41]);
    db.restore("open").unwrap();
    assert_eq!(table.ids().unwrap(), [40, 41]);
    db.close().unwrap();

    let table = queue(&scratch.open(), 4);
    let batch = table.sampler(seeded().strategy(Strategy::Fifo)).unwrap().sample(2).unwrap();
    assert_eq!(values::<i32>(&batch, "next_observation"), [8, 9]);
    write_without_final(&table, 4);
}

#[test]
fn a_queue_keeps_such_steps_until_it_knows_that_no_sampler_draws_them() {
    let scratch = Scratch::new();
    let (table, fifo) = (queue(&scratch.open(), 4), || seeded().strategy(Strategy::Fifo));
    (0..2).for_each(|_| write_without_final(&table, 2));
    let transitions = table.sampler(fifo()).unwrap();
    let slices = table.sampler(fifo().slice_length(2).across_episodes(true)).unwrap();
    assert_eq!(transitions.sample(1).unwrap().ids, [0]);
    assert_eq!(slices.sample(2).unwrap().step_ids.unwrap(), [1, 2, 2, 3]);
    (0..3).for_each(|_| write_without_final(&table, 1));
    assert_eq!(table.len().unwrap(), 4);
    drop(slices);
    assert!(!is_admitted(transitions.sample_within(1, AT_ONCE)));
    write_without_final(&table, 4);
}

#[test]
fn such_a_step_waits_for_the_windows_that_end_at_it() {
    let scratch = Scratch::new();
    let table = queue(&scratch.open(), 4);
    let options = seeded().strategy(Strategy::Fifo).window("observation", [0, 2]);
    let sampler = table.sampler(options.fields(["observation", "next_observation"])).unwrap();
    for _ in 0..3 {
        write_without_final(&table, 4);
        (0..3).for_each(|_| drop(sampler.sample_within(1, AT_ONCE).unwrap()));
        assert!(table.is_empty().unwrap());
    }
}

#[test]
fn settings_that_must_deadlock_are_refused_with_the_reason() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let cases = [
        (RateLimiter::min_size(0), "minimum size from 1"),
        (RateLimiter::min_size(11), "to the table's capacity"),
        (RateLimiter::queue(0), "Queue(0) needs a size"),
        (RateLimiter::queue(11), "to the table's capacity"),
        (RateLimiter::sample_to_insert_ratio(0.0, 1, 5.0), "finite and positive"),
        (RateLimiter::sample_to_insert_ratio(4.0, 1, 3.0), "at least 8 wide"),
        (RateLimiter::sample_to_insert_ratio(4.0, 1, f64::NAN), "at least 8 wide"),
        (RateLimiter::sample_to_insert_range(2.0, 3, 7.0, 20.0), "at its minimum size"),
    ];
    for (limiter, reason) in cases {
        let settings = TableOptions::new().capacity(10).max_times_sampled(1).rate_limiter(limiter);
        assert_fails(db.table_with("default", settings), ErrorKind::InvalidInput, &[reason]);
    }
    let table = queue(&db, 10);
    let contradictions = [
        (
            TableOptions::new().rate_limiter(RateLimiter::min_size(2)),
            "is Queue(10), but MinSize(2)",
        ),
        (TableOptions::new().remover(Remover::Lifo), "is Fifo, but Lifo"),
        (TableOptions::new().max_times_sampled(0), "is 1, but 0"),
    ];
    for (settings, reason) in contradictions {
        assert_fails(db.table_with("default", settings), ErrorKind::InvalidInput, &[reason]);
    }
    let fifo = || seeded().strategy(Strategy::Fifo);
    for (options, remedy) in [
        (fifo().frame_stack(2), "as a field"),
        (fifo().window("n", [-1, 0]), "as a field"),
        (seeded().window("n", [0, 1]), "fifo"),
        (seeded().strategy(Strategy::Lifo).slice_length(2).pad(true), "fifo"),
    ] {
        assert_fails(table.sampler(options), ErrorKind::InvalidInput, &["wait for ever", remedy]);
    }
}

#[test]
fn calls_that_must_deadlock_are_refused_with_the_reason() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let (table, invalid) = (queue(&db, 10), ErrorKind::InvalidInput);
    let sampler = table.sampler(seeded().strategy(Strategy::Fifo)).unwrap();
    let extend = |count| table.extend(&Steps::new().with("n", &vec![0; count]));
    assert_fails(sampler.sample(11), invalid, &["batch of at most 10, not 11"]);
    assert_fails(extend(11), invalid, &["write of at most 10, not 11"]);

    extend(6).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| extend(6));
        wait_until(|| db.metrics().unwrap().tables["default"].insert_waits.waiting == 1);
        assert_fails(
            sampler.sample(8),
            invalid,
            &["batch of 8 and a write of 6 would wait for each other"],
        );
        sampler.sample(2).unwrap();
        writer.join().unwrap().unwrap();
    });
    let slices = seeded().strategy(Strategy::Fifo).slice_length(11);
    assert_fails(table.sampler(slices.clone()), invalid, &["wait for ever; pad the slices"]);
    let slices = table.sampler(slices.across_episodes(true)).unwrap();
    assert_fails(slices.sample(1), invalid, &["11 steps in a row", "admits no write"]);
}

#[test]
fn closing_ends_a_wait() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let sampler = limited(&db, RateLimiter::min_size(1)).sampler(seeded()).unwrap();
    let waiter = std::thread::spawn(move || sampler.sample(1));
    wait_until(|| db.metrics().unwrap().tables["default"].sample_waits.waiting == 1);
    db.close().unwrap();
    assert_fails(waiter.join().unwrap(), ErrorKind::Closed, &[]);
}
