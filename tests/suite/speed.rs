//! What is done only for speed must not show in any result.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::testing::IS_PORTABLE;
use replaydb::{Array, Batch, FramePad, SamplerOptions, Steps, TableOptions, Value, WindowPad};

use crate::support::*;

#[test]
fn vector_instructions_give_the_same_batches_as_portable_code() {
    let train = |is_portable| -> Vec<Batch> {
        IS_PORTABLE.set(is_portable);
        let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(0));
        let table = ring(&scratch.open(), 20_000);
        let sampler = table.sampler(prioritized().alpha(0.7).beta(0.3)).unwrap();
        let mut learn = |round: usize| {
            write_episode(&table, 0, 500, Some("terminated"));
            let batch = sampler.sample(1 + 7 * round).unwrap();
            let priority = |_| 10f32.powf(random.random_range(-20.0..20.0));
            let priorities: Vec<f32> = batch.ids.iter().map(priority).collect();
            table.update_priorities(&batch.ids, &priorities).unwrap();
            batch
        };
        (0..80).map(&mut learn).collect()
    };
    assert!(train(true) == train(false));
}

fn bytes(step: u64, width: usize) -> impl Iterator<Item = u8> {
    (0..width).map(move |byte| (step * 31 + byte as u64 * 7) as u8)
}

#[test]
fn a_field_of_any_narrow_width_comes_back_whole() {
    let scratch = Scratch::new();
    let db = scratch.open();
    for width in 1..511 {
        let table = db.table(&width.to_string()).unwrap();
        let rows: Vec<u8> = (0..200).flat_map(|step| bytes(step, width)).collect();
        let field = Value::from(&rows).with_shape(&[200, width]);
        let ids = table.extend(&Steps::new().with("a", &[7u8; 200]).with("b", field)).unwrap();
        let scattered = Vec::from_iter((0..43).map(|i| i * 37 % 200));
        for steps in [scattered, Vec::from_iter(0..200)] {
            let ids = Vec::from_iter(steps.iter().map(|step| ids.start + step));
            let expected = Vec::from_iter(steps.iter().flat_map(|&step| bytes(step, width)));
            assert_eq!(values::<u8>(&table.get(&ids, None).unwrap(), "b"), expected, "{width}");
        }
    }
}

#[test]
fn a_batch_in_reused_memory_equals_one_in_fresh_memory() {
    let scratch = Scratch::new();
    let db = options().cache_bytes(100_000).open(scratch.path()).unwrap();
    let table = db.table_with("default", TableOptions::new().mutable(["state"])).unwrap();
    for episode in 0..200 {
        let len = 1 + episode % 9;
        let rows = |width| Vec::from_iter((0..=len as u64).flat_map(|t| bytes(t + 9, width)));
        let (wide, narrow) = (rows(600), rows(100));
        let from = |rows, first, width| {
            let rows: &Vec<u8> = rows;
            Value::from(&rows[first * width..][..len * width]).with_shape(&[len, width])
        };
        let steps = Steps::new()
            .with("observation/wide", from(&wide, 0, 600))
            .with("next_observation/wide", from(&wide, 1, 600))
            .with("observation/narrow", from(&narrow, 0, 100))
            .with("next_observation/narrow", from(&narrow, 1, 100))
            .with("state", from(&narrow, 0, 100));
        let first = table.extend(&steps.stream(episode as u32)).unwrap().start;
        table
            .update(
                &[first],
                &Steps::new().with("state", Value::from(&[3u8; 100]).with_shape(&[1, 100])),
            )
            .unwrap();
        if episode % 3 > 0 {
            table.end_episode(episode as u32, None).unwrap();
        }
    }
    db.commit().unwrap();
    let kinds: [SamplerOptions; 4] = [
        seeded(),
        seeded().frame_stack(3).frame_pad(FramePad::Zero),
        seeded().slice_length(6).pad(true),
        seeded().window("observation", [-2, 0]).window("state", 0..4).window_pad(WindowPad::Zero),
    ];
    for kind in kinds {
        let [holding, dropping] = [(); 2].map(|()| table.sampler(kind.clone()).unwrap());
        let fresh = [(); 6].map(|()| holding.sample(100).unwrap());
        for expected in fresh {
            let mut batch = dropping.sample(100).unwrap();
            assert!(batch == expected, "{kind:?}");
            batch.drain().for_each(|(_, mut array): (_, Array)| array.bytes_mut().fill(0xa5));
        }
    }
}

#[test]
fn blocks_keep_their_bytes_as_they_grow_and_shrink_through_the_sizes_of_the_heap() {
    let sizes = [1, 8191, 8192, 70_000, (16 << 20) - 1, 16 << 20, 40 << 20];
    let mut block: Vec<u8> = Vec::new();
    for size in sizes.into_iter().chain(sizes.into_iter().rev()) {
        let kept = block.len().min(size);
        block.reserve_exact(size - kept);
        block.resize(size, 0);
        block.shrink_to_fit();
        assert!(block[..kept].iter().copied().eq(bytes(1, kept)), "{size}");
        block.iter_mut().zip(bytes(1, size)).for_each(|(byte, value)| *byte = value);
        drop(std::hint::black_box(block.clone()));
        assert!(std::hint::black_box(vec![0u8; size]).iter().all(|&byte| byte == 0), "{size}");
    }
}
