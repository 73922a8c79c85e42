use std::fs;
use std::ops::ControlFlow;

use replaydb::{BackupOptions, Database, ErrorKind, SamplerOptions, Strategy};

use crate::support::*;

const WIDTH: usize = 4096;

fn files(scratch: &Scratch) -> usize {
    fs::read_dir(scratch.file("")).unwrap().count()
}

#[test]
fn a_backup_is_of_one_moment_although_the_ring_turns_over_meanwhile() {
    let scratch = Scratch::new();
    let (db, copy) = (scratch.open(), scratch.file("copy"));
    let learner = |db: &Database| {
        let options = SamplerOptions::named("learner").seed(0).strategy(Strategy::Prioritized);
        ring(db, 6000).sampler(options).unwrap()
    };
    let (sampler, mut head) = (learner(&db), 6000);
    write_noise(sampler.table(), 0, head, WIDTH);
    sampler.table().update_priorities(&[5, 5999], &[1e4, 1e5]).unwrap();
    let mut expected = None;
    let work = |_| {
        expected.get_or_insert_with(|| sampler.sample(100).unwrap());
        write_noise(sampler.table(), head, 6000, WIDTH);
        head += 6000;
        db.commit().unwrap();
        ControlFlow::Continue(())
    };
    db.backup(&copy, BackupOptions::new().on_progress(work)).unwrap();
    assert!(head > 12_000, "there was work between two parts of the copy");

    let copy = options().keep_open(true).open(copy).unwrap();
    assert!(learner(&copy).sample(100).ok() == expected);
    let steps = everything(&ring(&copy, 6000));
    assert!(steps.ids.iter().copied().eq(0..6000));
    assert_is_noise(&steps, WIDTH);
}

#[test]
fn a_backup_of_one_checkpoint_holds_nothing_else() {
    let scratch = Scratch::new();
    let (db, path) = (scratch.open(), scratch.file("copy"));
    for (round, name) in (0..).zip(["a", "b", "c"]) {
        write_noise(&ring(&db, 1000), round * 1000, 1000, WIDTH);
        db.checkpoint(name, name.as_bytes()).unwrap();
    }
    db.table("later").unwrap();
    db.backup(&path, BackupOptions::new()).unwrap();
    let whole = options().open(&path).unwrap();
    assert_eq!((whole.restore("a").unwrap(), whole.tables().unwrap().len()), (b"a".into(), 2));
    assert_is_noise(&everything(&ring(&whole, 1000)), WIDTH);
    let whole_bytes = whole.disk_bytes().unwrap();
    whole.close().unwrap();

    db.backup(&path, BackupOptions::new().checkpoint("b").overwrite(true)).unwrap();
    let part = options().open(&path).unwrap();
    assert!(part.disk_bytes().unwrap() < whole_bytes / 2);
    assert_eq!((ring(&part, 1000).ids().unwrap()[0], part.tables().unwrap().len()), (1000, 1));
    write_noise(&ring(&part, 1000), 2000, 1000, WIDTH);
    assert_eq!(part.resume().unwrap().unwrap(), b"b");
    assert_is_noise(&everything(&ring(&part, 1000)), WIDTH);
}

#[test]
fn a_backup_that_fails_leaves_what_was_there() {
    let scratch = Scratch::new();
    let (db, old, notes) = (scratch.open(), scratch.file("old"), scratch.file("notes"));
    db.backup(&old, BackupOptions::new()).unwrap();
    fs::write(&notes, "mine").unwrap();
    fs::write(scratch.file(".old.partial"), "left by a kill").unwrap();
    write_noise(&ring(&db, 100), 0, 100, WIDTH);

    let stopping = BackupOptions::new().on_progress(|_| ControlFlow::Break(()));
    assert_fails(db.backup(&old, stopping), ErrorKind::Interrupted, &["old"]);
    let missing = BackupOptions::new().checkpoint("typo");
    assert_fails(db.backup(&old, missing), ErrorKind::NotFound, &["typo"]);
    let to = |path| db.backup(path, BackupOptions::new());
    assert_fails(to(scratch.path()), ErrorKind::InvalidInput, &["itself"]);
    assert_fails(to(notes.clone()), ErrorKind::InvalidInput, &["notes", "overwrite"]);
    let in_use = options().open(&old).unwrap();
    assert_fails(to(old.clone()), ErrorKind::Locked, &["old"]);
    in_use.close().unwrap();

    db.close().unwrap();
    let (mut bytes, row) = (fs::read(scratch.path()).unwrap(), noise(20, WIDTH));
    let place = bytes.windows(WIDTH).position(|window| window == row).unwrap();
    bytes[place] ^= 1;
    fs::write(scratch.path(), bytes).unwrap();
    let damaged = scratch.open().backup(&old, BackupOptions::new());
    assert_fails(damaged, ErrorKind::Corrupt, &["test.replay", "checksum"]);

    assert!(options().open(&old).unwrap().tables().unwrap().is_empty());
    assert_eq!((fs::read(notes).unwrap(), files(&scratch)), (b"mine".into(), 3));
}
