use std::error::Error;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use replaydb::{
    Batch, ErrorKind, GoalFrom, Hindsight, Mix, Prefetch, SamplerOptions, Step, Strategy, Table,
    TableOptions,
};

use crate::frequencies::assert_distributed_as;
use crate::support::*;

const ORIGINAL_GOAL: i64 = -7;
const ORIGINAL_REWARD: f32 = 0.5;

/// The step from `at` reaches `at + 1`.
fn add(table: &Table, stream: u32, at: i64, next: bool, flag: Option<&str>) {
    let mut step = (Step::new().stream(stream))
        .with("observation/achieved_goal", at)
        .with("observation/desired_goal", ORIGINAL_GOAL)
        .with("reward", ORIGINAL_REWARD);
    if next {
        step = (step.with("next_observation/achieved_goal", at + 1))
            .with("next_observation/desired_goal", ORIGINAL_GOAL);
    }
    table.add(&flag.into_iter().fold(step, |step, flag| step.with(flag, true))).unwrap();
}

/// Episodes of steps 0..=9 and 10..=19 in a ring of 15. Step t starts at `t`, or at `t + 100`.
fn wrapped(scratch: &Scratch) -> Table {
    let table = ring(&scratch.open(), 15);
    (0..20)
        .for_each(|t| add(&table, 0, t + t / 10 * 100, true, (t % 10 == 9).then_some("truncated")));
    table
}

fn distance(from: GoalFrom) -> Hindsight {
    Hindsight::new(from).reward(|rows| {
        let achieved = rows.values::<i64>("next_observation/achieved_goal")?;
        let desired = rows.values::<i64>("observation/desired_goal")?;
        Ok(achieved.iter().zip(desired).map(|(a, d)| (a - d) as f64).collect())
    })
}

fn goals_of(table: &Table, from: GoalFrom, id: u64) -> Vec<u64> {
    let sampler = table.sampler(seeded().hindsight(distance(from).share(1.0))).unwrap();
    let batch = sampler.sample(100_000).unwrap();
    let goals = batch.ids.iter().zip(values::<i64>(&batch, "observation/desired_goal"));
    goals.filter(|goal| *goal.0 == id).map(|goal| goal.1 as u64).collect()
}

#[track_caller]
fn assert_consistent(batch: &Batch) {
    let [achieved, desired, next_desired] = [
        "next_observation/achieved_goal",
        "observation/desired_goal",
        "next_observation/desired_goal",
    ]
    .map(|name| values::<i64>(batch, name));
    assert_eq!(desired, next_desired);
    for (row, reward) in values::<f32>(batch, "reward").into_iter().enumerate() {
        if batch.relabelled.as_ref().unwrap()[row] {
            assert_eq!(reward, (achieved[row] - desired[row]) as f32);
            assert_ne!(desired[row], ORIGINAL_GOAL);
        } else {
            assert_eq!((desired[row], reward), (ORIGINAL_GOAL, ORIGINAL_REWARD));
        }
    }
}

#[test]
fn goals_come_evenly_from_the_right_part_of_an_episode_that_wraps_the_ring() {
    let scratch = Scratch::new();
    let table = wrapped(&scratch);
    let evenly = |goals: std::ops::RangeInclusive<u64>| goals.map(|goal| (goal, 1.0));
    assert_distributed_as(&goals_of(&table, GoalFrom::Future, 13), evenly(114..=120));
    assert_distributed_as(&goals_of(&table, GoalFrom::Episode, 13), evenly(111..=120));
    assert_distributed_as(&goals_of(&table, GoalFrom::Episode, 7), evenly(6..=10));
    for (id, last) in [(5, 10), (9, 10), (10, 120)] {
        let mut goals = goals_of(&table, GoalFrom::Final, id);
        goals.dedup();
        assert_eq!(goals, [last]);
    }
}

#[test]
fn goals_of_open_and_interleaved_episodes_are_ones_that_they_reached() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    for t in 0..4 {
        add(&table, 0, t, true, None);
        add(&table, 1, 50 + t, false, None);
    }
    let evenly = |goals: std::ops::RangeInclusive<u64>| goals.map(|goal| (goal, 1.0));
    assert_distributed_as(&goals_of(&table, GoalFrom::Future, 2), evenly(2..=4));
    assert_distributed_as(&goals_of(&table, GoalFrom::Future, 1), evenly(51..=53));
}

#[test]
fn a_share_of_samples_gets_new_goals_and_rewards_and_the_draws_are_the_same() {
    let scratch = Scratch::new();
    let table = wrapped(&scratch);
    let options = seeded().hindsight(distance(GoalFrom::Future));
    let batch = table.sampler(options).unwrap().sample(50_000).unwrap();
    assert_consistent(&batch);
    let flags: Vec<u64> = batch.relabelled.iter().flatten().map(|&flag| flag.into()).collect();
    assert_distributed_as(&flags, [(0, 0.2), (1, 0.8)]);
    assert_eq!(batch.ids, table.sampler(seeded()).unwrap().sample(50_000).unwrap().ids);
}

#[test]
fn relabelling_is_the_same_after_a_restore_and_with_prefetching() {
    let scratch = Scratch::new();
    let (db, table) = (scratch.open(), wrapped(&scratch));
    let options = SamplerOptions::named("her").seed(42).hindsight(distance(GoalFrom::Future));
    let sampler = table.sampler(options).unwrap();
    db.checkpoint("start", b"").unwrap();
    let direct: Vec<Batch> = (0..6).map(|_| sampler.sample(6).unwrap()).collect();
    db.restore("start").unwrap();
    let ahead = sampler.batches(6, Prefetch::exact(3)).take(6).map(Result::unwrap);
    assert_eq!(ahead.collect::<Vec<_>>(), direct);
    // Pinned like those in `golden.rs`.
    assert_eq!(values::<i64>(&direct[0], "observation/desired_goal"), [116, -7, 10, 120, 118, 117]);
}

#[test]
fn a_mix_relabels_only_the_rows_of_the_sampler_that_asks() {
    let scratch = Scratch::new();
    let table = wrapped(&scratch);
    let never_called = Hindsight::new(GoalFrom::Final).share(0.0).reward(|_| Err("called".into()));
    let samplers = [
        seeded(),
        seeded().hindsight(distance(GoalFrom::Final).share(1.0)),
        seeded().hindsight(never_called),
    ];
    let mix = Mix::new(samplers.map(|options| (table.sampler(options).unwrap(), 1.0))).unwrap();
    let batch = mix.sample(30).unwrap();
    assert_consistent(&batch);
    let is_second = batch.source.iter().flatten().map(|&source| source == 1);
    assert_eq!(batch.relabelled, Some(is_second.collect()));
}

#[test]
fn wrong_settings_and_a_failing_reward_function_are_errors() {
    let scratch = Scratch::new();
    let table = wrapped(&scratch);
    let future = || distance(GoalFrom::Future);
    let unrewarded = || seeded().hindsight(Hindsight::new(GoalFrom::Future));
    for (options, cause) in [
        (unrewarded(), "needs a reward function"),
        (seeded().hindsight(future().share(1.5)), "from 0 to 1"),
        (seeded().hindsight(future()).fields(["observation"]), "next_observation/achieved_goal"),
        (seeded().hindsight(future().goals("reward", Hindsight::DESIRED_GOAL)), "next_reward"),
        (seeded().hindsight(future().goals("x", "x")), "overwrite \"x\""),
        (seeded().hindsight(future().goals("x", "observation")), "a field of its own"),
        (
            seeded().hindsight(future().goals(Hindsight::DESIRED_GOAL, Hindsight::ACHIEVED_GOAL)),
            "and then the desired",
        ),
        (seeded().hindsight(future()).fields(["observation", "next_observation"]), "no effect"),
    ] {
        assert_fails(table.sampler(options), ErrorKind::InvalidInput, &[cause]);
    }
    let unlike = scratch.open().table("unlike").unwrap();
    let step = Step::new().with(Hindsight::ACHIEVED_GOAL, 0).with(Hindsight::DESIRED_GOAL, 0.0);
    unlike.add(&step).unwrap();
    assert_fails(unlike.sampler(unrewarded()), ErrorKind::InvalidInput, &["alike"]);
    let sample = |options| table.sampler(options).unwrap().sample(9);
    assert!(sample(unrewarded().fields(["observation", "next_observation"])).is_ok());
    let too_few = sample(seeded().hindsight(future().share(1.0).reward(|_| Ok(vec![0.0]))));
    assert_fails(too_few, ErrorKind::InvalidInput, &["1 rewards for 9"]);
    let failed = sample(seeded().hindsight(future().reward(|_| Err("no simulator".into()))));
    assert_eq!(failed.unwrap_err().source().unwrap().to_string(), "no simulator");
}

#[test]
fn a_batch_whose_reward_function_fails_is_drawn_again() {
    for (limit, prefetch) in [(0, None), (0, Some(2)), (1, None)] {
        let scratch = Scratch::new();
        let settings = TableOptions::new().max_times_sampled(limit);
        let table = scratch.open().table_with("t", settings).unwrap();
        (0..12).for_each(|t| add(&table, 0, t, true, None));
        let calls = AtomicU32::new(0);
        let hindsight = Hindsight::new(GoalFrom::Final).share(1.0).reward(move |rows| {
            let fails = calls.fetch_add(1, SeqCst) % 2 == 1;
            if fails { Err("no simulator".into()) } else { Ok(vec![0.0; rows.len()]) }
        });
        let options = seeded().strategy(Strategy::Shuffled).hindsight(hindsight);
        let sampler = table.sampler(options).unwrap();
        let batches: Vec<_> = match prefetch {
            Some(depth) => sampler.batches(3, Prefetch::exact(depth)).take(7).collect(),
            None => (0..7).map(|_| sampler.sample(3)).collect(),
        };
        let mut ids: Vec<u64> = batches.into_iter().flatten().flat_map(|batch| batch.ids).collect();
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..12), "{limit} {prefetch:?}");
    }
}
