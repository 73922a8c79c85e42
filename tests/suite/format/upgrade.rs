//! What a file of format 1 is to its readers, before, during and after its upgrade.

use std::fs;
use std::ops::ControlFlow;

use replaydb::{BackupOptions, CompactOptions, Database, RecoveryOptions};

use super::{Fixture, build, glance};
use crate::support::*;

fn reader(fixture: &Fixture) -> Database {
    options().read_only(true).cache_bytes(0).open(fixture.path()).unwrap()
}

fn writer(fixture: &Fixture) -> Database {
    options().keep_open(true).open(fixture.path()).unwrap()
}

#[test]
fn reading_changes_no_byte_and_gives_the_batches_that_a_writer_gets() {
    let fixture = Fixture::of_format(1);
    let (before, read) = (fs::read(fixture.path()).unwrap(), glance(&reader(&fixture)));
    assert!(fs::read(fixture.path()).unwrap() == before);
    let released = fs::read_to_string("tests/fixtures/format-1.txt").unwrap();
    let contents = Vec::from_iter(read.lines().filter(|line| !line.contains("batch")));
    assert!(contents.len() > 20 && contents.iter().all(|line| released.contains(line)), "{read}");
    assert_eq!(glance(&writer(&fixture)), read);
    assert!(fs::read(fixture.path()).unwrap().starts_with(b"replaydb"));
}

#[test]
fn a_follower_and_an_attached_run_go_on_through_the_upgrade() {
    let fixture = Fixture::of_format(1);
    let run = options().cache_bytes(0).open(fixture.scratch.file("run")).unwrap();
    let (follower, attached) =
        (reader(&fixture), run.attach(fixture.path(), "chunks", "t").unwrap());
    let (before, steps) = (glance(&follower), everything(&attached));
    let db = writer(&fixture);
    assert_eq!(glance(&follower), before);
    assert!(everything(&attached) == steps);

    build::step_vector(&db.table("vector").unwrap(), 50);
    db.compact(CompactOptions::new()).unwrap();
    assert_eq!(glance(&follower), glance(&db));
    assert!(glance(&follower) != before && everything(&attached) == steps);
}

#[test]
fn an_upgrade_leaves_alone_what_a_long_read_still_needs() {
    let (fixture, mut db) = (Fixture::of_format(1), None);
    let upgrade = |_| {
        db.get_or_insert_with(|| writer(&fixture));
        ControlFlow::Continue(())
    };
    let findings = replaydb::verify(fixture.path(), RecoveryOptions::new().on_progress(upgrade));
    assert_eq!(findings.unwrap().damage, []);
    db.unwrap().close().unwrap();
    fixture.assert_is_as_written();
}

#[test]
fn an_upgraded_file_has_its_contents_at_the_front_where_a_cut_spares_them() {
    let fixture = Fixture::of_format(1);
    let has_tree_in_front = || {
        let front = &fs::read(fixture.path()).unwrap()[..256 << 10];
        front.windows(16).any(|window| window == b"without a schema")
    };
    let db = writer(&fixture);
    assert!(has_tree_in_front());
    db.compact(CompactOptions::new()).unwrap();
    assert!(has_tree_in_front());
}

#[test]
fn a_backup_of_format_1_is_a_whole_file_of_format_2() {
    let (fixture, copy) = (Fixture::of_format(1), Fixture::of_format(1));
    reader(&fixture).backup(copy.path(), BackupOptions::new().overwrite(true)).unwrap();
    assert!(fs::read(copy.path()).unwrap().starts_with(b"replaydb"));
    assert_eq!(replaydb::verify(copy.path(), RecoveryOptions::new()).unwrap().damage, []);
    assert_eq!(glance(&reader(&copy)), glance(&reader(&fixture)));
    let [original, copied] = [&fixture, &copy].map(|fixture| {
        let db = writer(fixture);
        db.attach(fixture.source(), "default", "attached").unwrap();
        let mut text = String::new();
        db.tables().unwrap().iter().for_each(|table| super::describe_table(&mut text, table));
        (text, db.restore("late").unwrap(), glance(&db))
    });
    assert_eq!(original, copied);
}
