//! Observed frequencies against expected ones. The seeds are fixed, so these cannot flake.

use std::collections::BTreeMap;

use replaydb::{Sampler, SliceBy, Strategy, Table};

use crate::support::*;

/// Pearson's test, failing about one time in a million either way for a right sampler.
#[track_caller]
pub fn assert_distributed_as(draws: &[u64], masses: impl IntoIterator<Item = (u64, f64)>) {
    let masses: BTreeMap<u64, f64> = masses.into_iter().collect();
    let mut counts: BTreeMap<u64, f64> = masses.keys().map(|&id| (id, 0.0)).collect();
    draws.iter().for_each(|id| *counts.get_mut(id).unwrap() += 1.0);
    let scale = draws.len() as f64 / masses.values().sum::<f64>();
    let term = |(mass, count): (&f64, &f64)| (count - mass * scale).powi(2) / (mass * scale);
    let chi_squared: f64 = masses.values().zip(counts.values()).map(term).sum();
    // Wilson and Hilferty's transformation to a standard normal.
    let freedom = masses.len() as f64 - 1.0;
    let variance = 2.0 / (9.0 * freedom);
    let z = ((chi_squared / freedom).cbrt() - (1.0 - variance)) / variance.sqrt();
    assert!(z.abs() < 4.9, "chi-squared is {chi_squared} with {freedom} degrees of freedom");
}

fn draws(sampler: &Sampler) -> Vec<u64> {
    (0..1000).flat_map(|_| sampler.sample(256).unwrap().ids).collect()
}

fn wrapped_ring(scratch: &Scratch) -> Table {
    let table = ring(&scratch.open(), 3000);
    write_episode(&table, 0, 7777, None);
    table
}

#[test]
fn uniform_draws_are_uniform_and_independent() {
    let scratch = Scratch::new();
    let draws = draws(&wrapped_ring(&scratch).sampler(seeded()).unwrap());
    assert_distributed_as(&draws, (4777..7777).map(|id| (id, 1.0)));
    // Neighbours in a batch, and the same place in neighbouring batches.
    for lag in [1, 256] {
        let pairs =
            draws.chunks_exact(2 * lag).flat_map(|two| (0..lag).map(|i| (two[i], two[i + lag])));
        let cells: Vec<u64> =
            pairs.map(|(a, b)| (a - 4777) / 300 * 10 + (b - 4777) / 300).collect();
        assert_distributed_as(&cells, (0..100).map(|cell| (cell, 1.0)));
    }
}

#[test]
fn prioritized_draws_follow_the_masses() {
    let scratch = Scratch::new();
    let table = wrapped_ring(&scratch);
    let priority = |id: u64| (id * id % 37 + 1) as f32;
    let ids = table.ids().unwrap();
    table.update_priorities(&ids, &Vec::from_iter(ids.iter().map(|&id| priority(id)))).unwrap();
    let draws = draws(&table.sampler(prioritized().alpha(0.6).epsilon(0.5)).unwrap());
    assert_distributed_as(
        &draws,
        ids.iter().map(|&id| (id, (f64::from(priority(id)) + 0.5).powf(0.6))),
    );
}

#[test]
fn slices_are_uniform_over_starts_or_over_episodes() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100_000);
    // Few steps are starts, so that they are found through the tree.
    let lengths = || (0..60u64).map(|episode| 48 + episode % 7);
    let mut starts = Vec::new();
    for len in lengths() {
        let (first, count) = (table.len().unwrap(), len.saturating_sub(49));
        starts.extend((first..first + count).map(|id| (id, 1.0 / count as f64)));
        write_episode(&table, 0, len as usize, Some("terminated"));
    }
    let slices = |by| table.sampler(seeded().slice_length(50).slice_by(by).fields(["reward"]));
    let some_draws = |by| slices(by).unwrap().sample(30_000).unwrap().ids;
    assert_distributed_as(&some_draws(SliceBy::Start), starts.iter().map(|start| (start.0, 1.0)));
    assert_distributed_as(&some_draws(SliceBy::Episode), starts);
}

#[test]
fn shuffling_gives_each_step_once_a_round_and_every_order_alike() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 5);
    write_episode(&table, 0, 5, None);
    let draws = draws(&table.sampler(seeded().strategy(Strategy::Shuffled)).unwrap());
    let number = |order: &[u64]| order.iter().fold(0, |number, id| number * 5 + id);
    let is_an_order =
        |number: &u64| (0..5).all(|id| (0..5).any(|at| number / 5u64.pow(at) % 5 == id));
    let rounds: Vec<u64> = draws.chunks_exact(5).map(number).collect();
    assert_distributed_as(&rounds, (0..3125).filter(is_an_order).map(|order| (order, 1.0)));
}

#[test]
fn steps_written_during_a_shuffled_round_join_the_next() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10_000);
    write_episode(&table, 0, 1000, None);
    let sampler = table.sampler(seeded().strategy(Strategy::Shuffled)).unwrap();
    let mut first = sampler.sample(400).unwrap().ids;
    write_episode(&table, 1000, 500, None);
    first.extend(sampler.sample(600).unwrap().ids);
    for (mut round, len) in [(first, 1000), (sampler.sample(1500).unwrap().ids, 1500)] {
        assert!(!round.is_sorted());
        round.sort_unstable();
        assert!(round.into_iter().eq(0..len));
    }
}
