//! The index takes memory only for what differs from step to step.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{Sampler, Step, Steps};

use crate::other::{Other, role};
use crate::support::*;
#[cfg(target_os = "linux")]
use crate::usage::private_bytes;

#[test]
#[cfg(target_os = "linux")]
fn episodes_with_equal_priorities_take_under_a_byte_a_step() {
    const STEPS: u64 = 30_000_000;
    let Some(path) = role() else {
        let scratch = Scratch::new();
        let db = scratch.open();
        let (table, ends) = (db.table("t").unwrap(), [[0u8; 999].as_slice(), &[1]].concat());
        let steps = Steps::new().with("x", &ends).with("terminated", &ends);
        (0..STEPS / 1000).try_for_each(|_| table.extend(&steps).map(drop)).unwrap();
        // Neither a hole nor one other priority may cost more than its own page.
        table.add(&Step::new().with("x", 0u8)).unwrap();
        table.discard_episode(0).unwrap();
        table.extend(&steps).unwrap();
        table.update_priorities(&[5], &[0.5]).unwrap();
        db.close().unwrap();
        let taken: u64 = Other::start(&scratch.path()).wait_for("bytes: ").parse().unwrap();
        return assert!(taken < STEPS, "{taken} bytes");
    };
    let before = private_bytes();
    let db = options().cache_bytes(1 << 20).threads(1).open(path).unwrap();
    let sampler = db.table("t").unwrap().sampler(seeded()).unwrap();
    sampler.sample(16).unwrap();
    println!("bytes: {}", private_bytes() - before);
}

#[test]
#[cfg(target_os = "linux")]
fn prioritized_sampling_adds_a_few_kilobytes_to_a_small_table() {
    const TABLES: u64 = 1000;
    let Some(path) = role() else {
        let scratch = Scratch::new();
        let taken: u64 = Other::start(&scratch.path()).wait_for("bytes: ").parse().unwrap();
        return assert!(taken < TABLES * 10_000, "{taken} bytes");
    };
    let db = options().open(path).unwrap();
    let tables = Vec::from_iter((0..TABLES).map(|n| db.table(&n.to_string()).unwrap()));
    let steps = Steps::new().with("x", &[0u8; 2]);
    let ids = Vec::from_iter(tables.iter().map(|table| table.extend(&steps).unwrap().start));
    let (before, mut samplers) = (private_bytes(), Vec::new());
    for (table, id) in tables.iter().zip(ids) {
        table.update_priorities(&[id], &[2.0]).unwrap();
        samplers.push_mut(table.sampler(prioritized()).unwrap()).sample(1).unwrap();
    }
    println!("bytes: {}", private_bytes() - before);
}

#[test]
fn long_runs_of_equal_priorities_reach_a_follower_and_survive_reopening() {
    const CAPACITY: usize = 30_000;
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(0));
    let db = scratch.open();
    let table = ring(&db, CAPACITY as u64);
    db.commit().unwrap();
    let sampler_of = |table: replaydb::Table| table.sampler(prioritized().alpha(1.0).beta(1.0));
    let read = || options().read_only(true).open(scratch.path()).unwrap();
    let (follower, own) = (read(), sampler_of(table.clone()).unwrap());
    let following = sampler_of(follower.table("default").unwrap()).unwrap();
    let mut plain = BTreeMap::new();
    for _ in 0..60 {
        let priorities = vec![random.random_range(1..4) as f32; random.random_range(1..12_000)];
        let ids = table.extend(&Steps::new().with("x", &priorities).priorities(&priorities));
        let ids = ids.unwrap();
        plain.extend(ids.clone().zip(priorities));
        while plain.len() > CAPACITY {
            plain.pop_first();
        }
        if ids.start > 0 && random.random_bool(0.2) {
            table.discard_episode(0).unwrap();
            plain.split_off(&ids.start);
        } else {
            table.end_episode(0, None).unwrap();
        }
        let step = ids.end.saturating_sub(random.random_range(1..60_000));
        if let Some(priority) = plain.get_mut(&step) {
            *priority = 0.5;
            table.update_priorities(&[step], &[0.5]).unwrap();
        }
        db.commit().unwrap();
        assert_eq!(following.table().len().unwrap(), plain.len() as u64);

        let total: f64 = plain.values().copied().map(f64::from).sum();
        let least = plain.values().copied().fold(f32::MAX, f32::min);
        let check = |sampler: &Sampler| {
            let batch = sampler.sample(200).unwrap();
            for (row, id) in batch.ids.iter().enumerate() {
                assert_eq!(batch.probabilities[row], f64::from(plain[id]) / total);
                assert!((batch.weights[row] - least / plain[id]).abs() < 1e-6);
            }
        };
        let reopened = sampler_of(read().table("default").unwrap()).unwrap();
        [&own, &following, &reopened].into_iter().for_each(check);
    }
}
