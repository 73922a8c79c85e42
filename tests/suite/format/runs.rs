//! Runs of format 1, which does not say who wrote a step or why a checkpoint was made.
//!
//! Each has checkpoints at 3 and 6 steps of `online`, and then one without a state. After that,
//! `online` got 2 more steps, and 4 were imported into `demos`.

use std::fs;

use replaydb::{BackupOptions, Database, ErrorKind, RestoreOptions};

use crate::support::*;

fn unpacked(name: &str) -> Scratch {
    let scratch = Scratch::new();
    fs::write(scratch.path(), super::fixture_bytes(&format!("format-1-runs/{name}"))).unwrap();
    scratch
}

/// The trainer's state, the steps of each table, and the number of notices.
fn resume(db: &Database) -> (String, [u64; 2], usize) {
    let resumed = db.resume_quietly(&RestoreOptions::newest()).unwrap();
    let steps = ["online", "demos"].map(|name| db.table(name).unwrap().len().unwrap());
    (String::from_utf8(resumed.state.unwrap()).unwrap(), steps, resumed.notices.len())
}

fn names(db: &Database) -> Vec<String> {
    db.checkpoints().unwrap().into_iter().map(|checkpoint| checkpoint.name).collect()
}

#[test]
fn a_killed_run_resumes_exactly_and_keeps_its_later_steps_and_its_imports() {
    let scratch = unpacked("killed");
    assert_eq!(resume(&scratch.open()), ("6".into(), [6, 4], 2));
    let db = scratch.open();
    assert_eq!(resume(&db), ("6".into(), [6, 4], 1));
    db.checkpoint_keeping_last("step-7", b"7", 1).unwrap();
    assert_eq!(names(&db), ["step-3", "step-6", "before-cleanup", "set-aside", "step-7"]);
    assert_eq!(resume(&db), ("7".into(), [6, 4], 0));
    db.restore("set-aside").unwrap();
    assert_eq!(db.table("online").unwrap().len().unwrap(), 8);
}

#[test]
fn a_closed_run_keeps_every_step_until_a_checkpoint_is_restored() {
    let scratch = unpacked("closed");
    let db = scratch.open();
    assert_eq!(resume(&db), ("6".into(), [8, 4], 2));
    for (name, state, steps) in [("step-3", "3", 3), ("before-cleanup", "6", 6)] {
        db.outside_the_run().restore(name).unwrap();
        assert_eq!(resume(&db), (state.into(), [steps, 0], 0));
    }
}

#[test]
fn a_run_that_was_restored_goes_on_from_there() {
    assert_eq!(resume(&unpacked("restored").open()), ("3".into(), [3, 0], 0));
}

#[test]
fn it_is_backed_up_again_and_again_but_not_over_an_older_backup_that_may_be_anyones() {
    let (scratch, other) = (unpacked("closed"), unpacked("closed"));
    let (copy, before) = (scratch.file("copy"), fs::read(scratch.path()).unwrap());
    let reader = options().read_only(true).open(scratch.path()).unwrap();
    (0..2).for_each(|_| reader.backup(&copy, BackupOptions::new()).unwrap());
    assert_fails(reader.backup(other.path(), BackupOptions::new()), ErrorKind::InvalidInput, &[]);
    assert!(fs::read(scratch.path()).unwrap() == before);

    let db = scratch.open();
    db.checkpoint("upgraded", b"8").unwrap();
    db.backup(&copy, BackupOptions::new()).unwrap();
    assert_eq!(resume(&options().open(copy).unwrap()), ("8".into(), [8, 4], 0));
}
