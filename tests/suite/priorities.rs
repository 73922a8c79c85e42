use rand::{RngExt, SeedableRng};
use replaydb::{DefaultPriority, ErrorKind, Sampler, Step, Steps, Table, TableOptions};

use crate::support::*;

fn add_with(table: &Table, priorities: &[f32]) {
    table.extend(&Steps::new().with("x", priorities).priorities(priorities)).unwrap();
}

fn add_one(table: &Table) -> u64 {
    table.add(&Step::new().with("x", 0.0f32)).unwrap()
}

/// The chance and the weight of a step.
fn seen(sampler: &Sampler, id: u64) -> (f64, f32) {
    let (batch, row) = sample_at(sampler, id);
    (batch.probabilities[row], batch.weights[row])
}

#[test]
fn alpha_is_applied_once_to_a_new_step_and_weights_are_relative_to_the_least_mass() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    let sampler = table.sampler(prioritized().alpha(0.5).beta(1.0)).unwrap();
    add_with(&table, &[1.0, 4.0, 16.0]);
    add_one(&table);
    let expected = [(1.0, 1.0), (2.0, 0.5), (4.0, 0.25), (4.0, 0.25)];
    assert_eq!([0, 1, 2, 3].map(|id| seen(&sampler, id)), expected.map(|(m, w)| (m / 11.0, w)));
    sampler.set_beta(0.5).unwrap();
    assert_eq!(seen(&sampler, 2).1, 0.5);
}

#[test]
fn the_tree_does_not_drift() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 5000);
    add_with(&table, &[1.0; 5000]);
    let sampler = table.sampler(prioritized().alpha(1.0)).unwrap();
    sampler.sample(1).unwrap();
    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    for _ in 0..1000 {
        let mut update =
            || (random.random_range(0..5000), 10f32.powf(random.random_range(-8.0..8.0)));
        let (ids, priorities): (Vec<u64>, Vec<f32>) = (0..1000).map(|_| update()).unzip();
        table.update_priorities(&ids, &priorities).unwrap();
    }
    table.update_priorities(&table.ids().unwrap(), &[0.0; 5000]).unwrap();
    table.update_priorities(&[1234], &[1.0]).unwrap();
    assert_eq!(drawn_ids(&sampler), [1234]);
    assert_eq!(seen(&sampler, 1234), (1.0, 1.0));
}

#[test]
fn a_bad_priority_refuses_the_whole_call() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    add_with(&table, &[1.0, 1.0]);
    let sampler = table.sampler(prioritized()).unwrap();
    for (bad, shown) in [(f32::NAN, "NaN"), (f32::INFINITY, "inf"), (-1.0, "-1")] {
        let message = format!("priority 1 is {shown}");
        assert_fails(
            table.update_priorities(&[0, 1], &[2.0, bad]),
            ErrorKind::InvalidInput,
            &[&message],
        );
        let priorities = [2.0, bad];
        let steps = Steps::new().with("x", &[0.0f32; 2]).priorities(&priorities);
        assert_fails(table.extend(&steps), ErrorKind::InvalidInput, &[&message]);
    }
    assert_eq!(add_one(&table), 2);
    assert_eq!([0, 2].map(|id| seen(&sampler, id).0), [1.0 / 3.0; 2]);
}

#[test]
fn an_update_to_an_evicted_step_is_skipped_and_counted() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 4);
    add_with(&table, &[1.0; 5]);
    assert_eq!(table.update_priorities(&[0, 1], &[1000.0, 1.0]).unwrap(), 1);
    let newest = add_one(&table);
    let sampler = table.sampler(prioritized()).unwrap();
    assert_eq!([4, newest].map(|id| seen(&sampler, id).0), [0.25; 2]);
}

#[test]
fn another_tables_id_is_an_error() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let [first, second] = ["first", "second"].map(|name| db.table(name).unwrap());
    let ids = [add_one(&first), add_one(&second)];
    assert_fails(
        second.update_priorities(&ids, &[2.0; 2]),
        ErrorKind::InvalidInput,
        &["position 0"],
    );
    assert_fails(first.get(&ids, None), ErrorKind::InvalidInput, &["position 1"]);
}

#[test]
fn an_evicted_outlier_does_not_set_the_live_maximum() {
    let scratch = Scratch::new();
    let options = TableOptions::new().capacity(4).default_priority(DefaultPriority::LargestLive);
    let table = scratch.open().table_with("t", options).unwrap();
    add_with(&table, &[1e6, 0.01, 0.01, 0.01]);
    let sampler = table.sampler(prioritized().alpha(1.0)).unwrap();
    assert_eq!(seen(&sampler, add_one(&table)).0, 0.25);
    table.update_priorities(&[3], &[0.04]).unwrap();
    assert!((seen(&sampler, add_one(&table)).0 - 0.4).abs() < 1e-6);
}

#[test]
fn with_no_mass_at_all_draws_are_uniform() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 4);
    add_with(&table, &[0.0, -0.0]);
    let sampler = table.sampler(prioritized()).unwrap();
    assert_eq!([0, 1].map(|id| seen(&sampler, id)), [(0.5, 1.0); 2]);
}

#[test]
fn priorities_survive_many_foldings_of_their_log() {
    let scratch = Scratch::new();
    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    let mut expected = vec![1.0f32; 30_000];
    add_with(&ring(&scratch.open(), 20_000), &expected);
    for _ in 0..12 {
        let db = scratch.open();
        let table = ring(&db, 20_000);
        let total: f64 = expected[expected.len() - 20_000..].iter().copied().map(f64::from).sum();
        let batch = table.sampler(prioritized().alpha(1.0)).unwrap().sample(3000).unwrap();
        let chances = batch.ids.iter().map(|&id| f64::from(expected[id as usize]) / total);
        assert_eq!(batch.probabilities, chances.collect::<Vec<_>>());
        for _ in 0..5 {
            let mut pick = || (expected.len() - random.random_range(1..=20_000)) as u64;
            let ids: Vec<u64> = (0..700).map(|_| pick()).collect();
            let priorities: Vec<f32> =
                ids.iter().map(|_| random.random_range(1..99) as f32).collect();
            ids.iter()
                .zip(&priorities)
                .for_each(|(&id, &priority)| expected[id as usize] = priority);
            table.update_priorities(&ids, &priorities).unwrap();
            add_with(&table, &priorities[..100]);
            expected.extend(&priorities[..100]);
            db.commit().unwrap();
        }
    }
}
