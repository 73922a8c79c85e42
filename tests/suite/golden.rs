//! A saved run must draw the same steps under every later build. If this fails, a change or an
//! upgraded dependency has broken exact resume; do not update the numbers.
//!
//! `tests/python/test_randomness.py` derives the uniform ones independently.

use replaydb::{Goal, ImageFormat, SamplerOptions, SliceBy, Step, Strategy, TableOptions, Value};
use xxhash_rust::xxh3::xxh3_64;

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

/// These have floating-point or vector code, and `scripts/test-arm` runs this on another processor.
#[test]
fn returns_goals_and_resized_images_have_the_same_bytes_on_every_processor() {
    let scratch = Scratch::new();
    let images = TableOptions::new().images([("lossy", ImageFormat::Jpeg)]);
    let table = scratch.open().table_with("cameras", images).unwrap();
    for t in 0..60 {
        let pixels = noise(t, 40 * 56 * 3);
        let frame = || Value::from(&pixels).with_shape(&[40, 56, 3]);
        let step = Step::new().with("lossy", frame()).with("observation", frame());
        let step = step.with("reward", 1.0 / (t as f32 + 3.0)).with("terminated", t % 20 == 19);
        table.add(&step.priority(0.1 * t as f32)).unwrap();
    }
    let hash = |options: SamplerOptions| {
        let batch = table.sampler(options.seed(42)).unwrap().sample(64).unwrap();
        let arrays = batch.iter().map(|(_, array)| array.as_bytes());
        let all = Vec::from_iter(arrays.chain([bytemuck::cast_slice(&batch.weights)]));
        xxh3_64(&all.concat()) as u32
    };
    let hashes = [
        hash(prioritized().fields(["reward"]).n_step(5, 0.99)),
        hash(seeded().goal("goal", Goal::new().future(0.7).random(0.3).gamma(0.9))),
        hash(seeded().fields(["lossy"])),
        hash(seeded().resize("lossy", 17, 23).channels_first(true)),
        hash(seeded().fields(["observation"]).resize("observation", 50, 31)),
    ];
    assert_eq!(hashes, [2706127511, 1409728272, 1361636657, 2501290768, 1238919278]);
}
