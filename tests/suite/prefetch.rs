use replaydb::{Batch, ErrorKind, Prefetch, RestoreOptions, SamplerOptions, Strategy};

use crate::support::*;

/// A training loop in which quiet stretches alternate with every kind of change.
fn train(strategy: Strategy, prefetch: Option<Prefetch>) -> Vec<Batch> {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 500);
    write_episode(&table, 0, 300, Some("truncated"));
    let sampler =
        table.sampler(SamplerOptions::named("learner").strategy(strategy).seed(1)).unwrap();
    let mut batches = prefetch.map(|prefetch| sampler.batches(16, prefetch));
    let step = |round: usize| {
        let batch =
            batches.as_mut().map_or_else(|| sampler.sample(16), |b| b.next().unwrap()).unwrap();
        match round % 40 {
            5..8 => write_episode(&table, 0, 30, Some("terminated")),
            12 | 13 => drop(table.update_priorities(&batch.ids, &[round as f32; 16]).unwrap()),
            18 if strategy == Strategy::Prioritized => {
                sampler.set_beta(round as f64 / 200.0).unwrap()
            }
            23 => db.checkpoint("a", b"").unwrap(),
            28 => drop(sampler.sample(1).unwrap()),
            34 => drop(db.restore_with(&RestoreOptions::newest().keep_open(true)).unwrap()),
            _ => {}
        }
        batch
    };
    (0..200).map(step).collect()
}

#[test]
fn exact_prefetching_never_changes_a_batch() {
    for strategy in [Strategy::Uniform, Strategy::Prioritized, Strategy::Shuffled] {
        let expected = train(strategy, None);
        for depth in [0, 1, 8] {
            assert!(
                train(strategy, Some(Prefetch::exact(depth))) == expected,
                "{strategy:?} {depth}"
            );
        }
    }
}

#[test]
fn stale_batches_catch_up_and_do_not_outlive_a_restore() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 10);
    let mut batches = table.sampler(seeded()).unwrap().batches(8, Prefetch::stale(4));
    assert_fails(batches.next().unwrap(), ErrorKind::NothingToSample, &["no steps"]);
    write_episode(&table, 0, 10, Some("terminated"));
    db.checkpoint("a", b"").unwrap();
    batches.next().unwrap().unwrap();
    write_episode(&table, 0, 10, Some("terminated"));
    assert!(batches.nth(5).unwrap().unwrap().ids.iter().all(|&id| id >= 10));
    db.restore("a").unwrap();
    assert!(batches.next().unwrap().unwrap().ids.iter().all(|&id| id < 10));
    db.close().unwrap();
    assert_fails(batches.next().unwrap(), ErrorKind::Closed, &["closed"]);
}

#[test]
fn samplers_that_take_turns_draw_the_batches_of_a_single_one() {
    // Without next observations, each episode's last step cannot be drawn.
    for name in ["x", "observation"] {
        let scratch = Scratch::new();
        let (table, rows) = (ring(&scratch.open(), 50), Vec::from_iter(0..57));
        let ends = Vec::from_iter(rows.iter().map(|row| row % 7 == 0));
        table.extend(&replaydb::Steps::new().with(name, &rows).with("truncated", &ends)).unwrap();
        for strategy in [Strategy::Shuffled, Strategy::Uniform] {
            let sampler =
                |options: SamplerOptions| table.sampler(options.strategy(strategy)).unwrap();
            let all = sampler(seeded()).batches(7, Prefetch::exact(0)).take(200);
            let all: Vec<_> = all.map(Result::unwrap).collect();
            for (first, every) in [(0, 1), (0, 3), (2, 3), (50, 43)] {
                let [direct, ahead] = [(); 2].map(|()| sampler(seeded().turns(first, every)));
                let mut ahead = ahead.batches(7, Prefetch::exact(2));
                for expected in all[first as usize..].iter().step_by(every as usize) {
                    assert_eq!(&direct.sample(7).unwrap(), expected);
                    assert_eq!(&ahead.next().unwrap().unwrap(), expected);
                }
            }
            assert_eq!(sampler(seeded().turns(u64::MAX, u64::MAX)).sample(7).unwrap().len(), 7);
        }
    }
}
