//! The fuzz targets, with a few seeded inputs each. `REPLAYDB_FUZZ_SEEDS` gives others.

#[path = "../../fuzz/src/lib.rs"]
mod targets;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// Both outcomes must occur, or the inputs do not reach the decoders.
fn run(target: fn(&[u8]) -> targets::Outcome, few: u64, input: impl Fn(&mut StdRng) -> Vec<u8>) {
    let is_accepted = |seed| {
        println!("seed {seed}");
        target(&input(&mut StdRng::seed_from_u64(seed))).inspect_err(|e| println!("{e}")).is_ok()
    };
    let outcomes: Vec<bool> = seeds("REPLAYDB_FUZZ_SEEDS", few).map(is_accepted).collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

fn bytes(random: &mut StdRng, len: usize) -> Vec<u8> {
    (0..len)
        .map(|_| [0, 1, 255, random.random(), random.random()][random.random_range(0..5)])
        .collect()
}

#[test]
fn no_chunk_causes_a_panic() {
    run(targets::chunk, 10_000, |random| {
        let len = random.random_range(0..30);
        bytes(random, 4 + len)
    });
    let encoding = |width| replaydb::testing::sound_chunk(width, 7).unwrap().0;
    assert_eq!([Some(1), None, Some(512)].map(encoding), [4, 8, 10], "edits reach each encoding");
}

#[test]
fn no_blob_with_a_right_checksum_causes_a_panic() {
    run(targets::blob, 100, |random| {
        // The root comes first, and then the other records.
        let position = [0, random.random_range(0..32), random.random()][random.random_range(0..3)];
        vec![position, random.random(), random.random(), bytes(random, 1)[0]]
    });
}

#[test]
fn no_page_causes_a_panic() {
    run(targets::pages, 24, |random| {
        let mut input = vec![random.random()];
        for _ in 0..random.random_range(1..=3) {
            let [low, high] =
                [[random.random_range(0..64), 0], random.random()][random.random_range(0..2)];
            input.extend([random.random(), low, high, random.random()]);
        }
        input
    });
}

#[test]
fn no_archive_causes_a_panic() {
    let (scratch, rows) = (Scratch::new(), [1; 12]);
    let names = ["observations", "actions", "rewards", "terminals"];
    write_npz(&scratch.path(), &names.map(|name| (name, "<i2", &[6u64][..], &rows[..])));
    let sound = std::fs::read(scratch.path()).unwrap();
    run(targets::dataset, 300, |random| {
        let mut file = sound.clone();
        file[random.random_range(0..sound.len())] = bytes(random, 1)[0];
        file
    });
}
