//! A saved run must draw the same steps under every later build. If this fails, a change or an
//! upgraded dependency has broken exact resume; do not update the numbers.
//!
//! `tests/python/test_randomness.py` derives the uniform ones independently.

use replaydb::{SamplerOptions, SliceBy, Strategy};

use crate::support::*;

#[test]
fn each_strategy_draws_the_pinned_steps() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 1000);
    (0..10).for_each(|_| write_episode(&table, 0, 100, Some("terminated")));
    let ids = table.ids().unwrap();
    table.update_priorities(&ids, &Vec::from_iter(ids.iter().map(|&id| id as f32))).unwrap();
    let two_batches = |options: SamplerOptions| {
        let sampler = table.sampler(options.seed(42)).unwrap();
        [(); 2].map(|()| sampler.sample(3).unwrap())
    };
    let ids = |options| two_batches(options).map(|batch| batch.ids).concat();
    let prioritized = SamplerOptions::new().strategy(Strategy::Prioritized);
    let drawn = [
        ids(SamplerOptions::new()),
        ids(prioritized.clone()),
        ids(SamplerOptions::new().strategy(Strategy::Shuffled)),
        ids(SamplerOptions::new().slice_length(95)),
        ids(SamplerOptions::new().slice_length(9).slice_by(SliceBy::Episode)),
    ];
    let weights = two_batches(prioritized)[0].weights.clone();
    let pinned = [
        [404, 852, 274, 57, 690, 329],
        [568, 904, 446, 168, 793, 499],
        [358, 849, 88, 137, 385, 255],
        [400, 803, 204, 3, 605, 301],
        [453, 865, 235, 87, 667, 366],
    ];
    assert_eq!(drawn, pinned);
    assert_eq!(weights, [0.002623955, 0.002347035, 0.002780735]);
}
