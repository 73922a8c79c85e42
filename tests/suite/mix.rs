use replaydb::{Database, ErrorKind, Mix, Sampler, SamplerOptions, Step};

use crate::support::*;

/// Observations count up from 0 in the first table, and from 1000 in the second.
fn two_samplers(db: &Database, options: &SamplerOptions) -> [Sampler; 2] {
    [("demos", 0), ("online", 1000)].map(|(name, first)| {
        let table = db.table(name).unwrap();
        write_episode(&table, first, 50, Some("terminated"));
        table.sampler(options.clone()).unwrap()
    })
}

#[test]
fn shares_are_exact_and_rows_are_interleaved_whole() {
    let scratch = Scratch::new();
    let [demos, online] = two_samplers(&scratch.open(), &seeded().slice_length(2));
    let batch = Mix::new([(demos, 1.0), (online, 3.0)]).unwrap().sample(256).unwrap();
    let source = batch.source.as_ref().unwrap();
    assert!(source.chunks(4).all(|four| four == [1, 0, 1, 1]));
    let first = |row: usize| (batch.ids[row] & 0xff) as i32 + 1000 * source[row] as i32;
    let expected: Vec<i32> = (0..256).flat_map(|row| [first(row), first(row) + 1]).collect();
    assert_eq!(values::<i32>(&batch, "observation"), expected);
    assert_eq!(batch.step_ids, Some(batch.ids.iter().flat_map(|&id| [id, id + 1]).collect()));
}

#[test]
fn a_share_of_less_than_a_row_is_right_on_average() {
    let scratch = Scratch::new();
    let [demos, online] = two_samplers(&scratch.open(), &seeded());
    let mix = Mix::new([(demos, 0.9), (online, 0.1)]).unwrap();
    let rare: u32 = (0..2000).flat_map(|_| mix.sample(2).unwrap().source.unwrap()).sum();
    assert!((320..480).contains(&rare), "{rare} of 4000");
}

#[test]
fn priorities_find_their_tables() {
    let scratch = Scratch::new();
    let samplers = two_samplers(&scratch.open(), &prioritized());
    let mix = Mix::new(samplers.clone().map(|sampler| (sampler, 1.0))).unwrap();
    let kept = mix.sample(2).unwrap().ids;
    let all = samplers.clone().map(|sampler| sampler.table().ids().unwrap()).concat();
    assert_fails(
        mix.update_priorities(&[all[0], 5 << 40], &[0.0; 2]),
        ErrorKind::InvalidInput,
        &["position 1"],
    );
    let priorities: Vec<f32> = all.iter().map(|id| kept.contains(id).into()).collect();
    assert_eq!(mix.update_priorities(&all, &priorities).unwrap(), 100);
    assert_eq!(samplers.map(|sampler| drawn_ids(&sampler)).concat(), kept);
}

#[test]
fn a_mix_resumes_exactly_and_a_failed_draw_moves_no_sampler() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let [demos, online] = two_samplers(&db, &SamplerOptions::named("learner"));
    let odd = db.table("odd").unwrap();
    odd.add(&Step::new().with("x", 1)).unwrap();
    let unlike = Mix::new([(demos.clone(), 0.5), (odd.sampler(seeded()).unwrap(), 0.5)]).unwrap();
    let mix = Mix::new([(demos, 0.3), (online, 0.7)]).unwrap();
    db.checkpoint("a", b"").unwrap();
    let batches = [(); 5].map(|()| mix.sample(5).unwrap());
    db.restore("a").unwrap();
    assert_fails(unlike.sample(4), ErrorKind::InvalidInput, &["observation int32", "x int32"]);
    assert_eq!([(); 5].map(|()| mix.sample(5).unwrap()), batches);
}
