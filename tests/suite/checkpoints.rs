use replaydb::{Database, ErrorKind, RestoreOptions, SamplerOptions, Step};

use crate::support::*;

fn names(db: &Database) -> Vec<String> {
    db.checkpoints().unwrap().into_iter().map(|checkpoint| checkpoint.name).collect()
}

#[test]
fn restoring_three_times_leaves_each_step_once() {
    let scratch = Scratch::new();
    let db = scratch.open();
    write_episode(&ring(&db, 1000), 0, 100, Some("terminated"));
    db.checkpoint("a", b"state").unwrap();
    drop(db);
    for _ in 0..3 {
        let db = scratch.open();
        assert_eq!(db.resume().unwrap().unwrap(), b"state");
        assert!(values::<i32>(&everything(&ring(&db, 1000)), "observation").into_iter().eq(0..100));
    }
}

#[test]
fn a_restore_brings_back_what_the_ring_has_overwritten() {
    let scratch = Scratch::new();
    let db = options().cache_bytes(0).open(scratch.path()).unwrap();
    let table = ring(&db, 1000);
    for turn in 0..6 {
        write_noise(&table, 1000 * turn, 1000, 400);
        db.checkpoint(&format!("turn-{turn}"), b"").unwrap();
    }
    for name in ["turn-1", "turn-2", "turn-3", "turn-5"] {
        db.delete_checkpoint(name).unwrap();
    }
    for turn in [0, 4] {
        db.restore(&format!("turn-{turn}")).unwrap();
        assert!(table.ids().unwrap().into_iter().eq(1000 * turn..1000 * (turn + 1)));
        write_noise(&table, 1000 * (turn + 1), 500, 400);
        db.commit().unwrap();
        assert_is_noise(&everything(&table), 400);
    }
}

#[test]
fn a_run_killed_before_its_first_checkpoint_starts_over() {
    let scratch = Scratch::new();
    let runs = [(); 2].map(|()| {
        let db = scratch.open();
        let table = ring(&db, 100);
        let sampler = table.sampler(SamplerOptions::named("learner")).unwrap();
        assert_eq!(db.resume().unwrap(), None);
        assert_eq!(table.schema().unwrap(), None);
        write_episode(&table, 0, 50, None);
        let batch = sampler.sample(20).unwrap();
        db.commit().unwrap();
        // The file as it is between two transactions is what a kill leaves.
        std::fs::copy(scratch.path(), scratch.file("image")).unwrap();
        db.close().unwrap();
        std::fs::rename(scratch.file("image"), scratch.path()).unwrap();
        batch
    });
    assert_eq!(runs[0], runs[1]);
}

#[test]
fn keep_last_deletes_the_oldest_and_a_name_is_replaced() {
    let scratch = Scratch::new();
    let db = scratch.open();
    for name in ["a", "b", "c", "d", "c"] {
        db.checkpoint_keeping_last(name, &noise(1, name.len()), 3).unwrap();
    }
    assert_eq!(names(&db), ["b", "d", "c"]);
    assert_fails(db.restore("a"), ErrorKind::NotFound, &["\"a\"", "[\"b\", \"d\", \"c\"]"]);
    assert_fails(db.checkpoint_keeping_last("e", b"", 0), ErrorKind::InvalidInput, &["keep_last"]);
    drop(db);
    assert_eq!(names(&scratch.open()), ["b", "d", "c"]);
}

#[test]
fn large_trainer_state_comes_back_whole() {
    let scratch = Scratch::new();
    let state = [noise(0, 9_000_001), vec![7; 5_000_000]].concat();
    scratch.open().checkpoint("big", &state).unwrap();
    assert!(scratch.open().restore("big").unwrap() == state);
}

#[test]
fn a_restore_leaves_other_tables_alone_and_resets_later_samplers() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let [chosen, other] = ["chosen", "other"].map(|name| db.table(name).unwrap());
    write_episode(&chosen, 0, 100, Some("terminated"));
    db.checkpoint("a", b"").unwrap();
    let later = db.table("later").unwrap();
    let sampler = chosen.sampler(SamplerOptions::named("later")).unwrap();
    let first_batch = sampler.sample(10).unwrap();
    [&chosen, &other, &later].into_iter().for_each(|table| write_episode(table, 0, 1, None));
    let lengths = || [&chosen, &other, &later].map(|table| table.len().unwrap());

    let epoch = db.epoch().unwrap();
    assert_fails(
        db.restore_with(&RestoreOptions::newest().tables(["later"])),
        ErrorKind::NotFound,
        &["later"],
    );
    db.restore_with(&RestoreOptions::newest().tables(["chosen"])).unwrap();
    assert_eq!((lengths(), db.epoch().unwrap()), ([100, 1, 1], epoch + 1));
    assert_eq!(sampler.sample(10).unwrap(), first_batch);
    db.restore("a").unwrap();
    assert_eq!(lengths(), [100, 0, 1]);
}

#[test]
fn a_restore_can_be_undone_after_reopening_but_not_after_a_checkpoint() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 100);
    db.checkpoint("empty", b"").unwrap();
    table.add(&Step::new().with("x", 1)).unwrap();
    db.restore("empty").unwrap();
    db.close().unwrap();

    let db = scratch.open();
    db.undo_restore().unwrap();
    assert_eq!(values::<i32>(&everything(&ring(&db, 100)), "x"), [1]);
    db.checkpoint("one", b"").unwrap();
    assert_fails(db.undo_restore(), ErrorKind::NotFound, &["no restore"]);
}

#[test]
fn a_named_sampler_goes_on_after_reopening_with_its_annealed_beta() {
    let scratch = Scratch::new();
    let named =
        || SamplerOptions::named("learner").strategy(replaydb::Strategy::Prioritized).seed(5);
    let table = ring(&scratch.open(), 100);
    write_episode(&table, 0, 100, Some("terminated"));
    let (sampler, twin) =
        (table.sampler(named()).unwrap(), table.sampler(prioritized().seed(5)).unwrap());
    assert_eq!(sampler.sample(9).unwrap(), twin.sample(9).unwrap());
    sampler.set_beta(0.9).unwrap();
    let expected = twin.sample(9).unwrap();
    drop((sampler, twin, table));

    let table = ring(&scratch.open(), 100);
    let sampler = table.sampler(named()).unwrap();
    assert_eq!((sampler.sample(9).unwrap(), sampler.beta().unwrap()), (expected, 0.9));
    assert_eq!(table.sampler(named().beta(0.1)).unwrap().beta().unwrap(), 0.1);
    assert_fails(table.sampler(named().seed(6)), ErrorKind::InvalidInput, &["seed 5", "6"]);
}

#[test]
fn chunks_written_between_commits_are_kept_while_needed_and_never_count_as_committed() {
    let scratch = Scratch::new();
    let db = options().cache_bytes(0).open(scratch.path()).unwrap();
    let table = ring(&db, 20_000);
    write_noise(&table, 0, 100, 4000);
    db.checkpoint("a", b"").unwrap();
    (0..30).for_each(|part| write_noise(&table, 100 + 1000 * part, 1000, 4000));
    // These transactions free what is not needed, and the first of them commits nothing.
    db.delete_checkpoint("a").unwrap();
    assert_is_noise(&everything(&table), 4000);
    let follower = options().read_only(true).open(scratch.path()).unwrap();
    assert!(follower.disk_bytes().unwrap() > 50_000_000);
    assert_eq!(follower.table("default").unwrap().len().unwrap(), 100);
    assert_is_noise(&everything(&follower.table("default").unwrap()), 4000);
    db.commit().unwrap();
    assert!(everything(&follower.table("default").unwrap()) == everything(&table));
}
