//! A call reads and writes what it touches, and not the table or the file.

use std::fs;

use replaydb::{BackupOptions, Database, RecoveryOptions, Step};

use crate::reliability::disk::Disk;
use crate::support::*;

const WIDTH: usize = 1000;

fn add_image(db: &Database, table: &str, stream: u32, time: u64) {
    let [now, next] = [time, time + 1].map(|time| noise(time << 32 | u64::from(stream), WIDTH));
    let step = Step::new().with("observation", &now).with("next_observation", &next);
    db.table(table).unwrap().add(&step.stream(stream)).unwrap();
}

/// The mean bytes of a commit of one step, once each table has a step in each stream.
fn one_step_commit(tables: u32, streams: u32) -> usize {
    const COMMITS: u64 = 5;
    let scratch = Scratch::new();
    drop(scratch.open());
    let (disk, db) = (Disk::over(&scratch.path()), scratch.open());
    for table in 0..tables {
        (0..streams).for_each(|stream| add_image(&db, &table.to_string(), stream, 0));
    }
    db.commit().unwrap();
    let before = disk.state().written_bytes;
    for time in 1..=COMMITS {
        add_image(&db, "0", 0, time);
        db.commit().unwrap();
    }
    (disk.state().written_bytes - before) / COMMITS as usize
}

#[test]
fn a_commit_of_one_step_does_not_write_the_other_streams_or_tables() {
    let bytes @ [alone, among_streams, among_tables] =
        [(1, 1), (1, 4096), (4000, 1)].map(|(tables, streams)| one_step_commit(tables, streams));
    assert!(alone < 40_000 && among_streams < alone * 3 / 2, "{bytes:?}");
    // redb's tree is deeper.
    assert!(among_tables < alone * 6, "{bytes:?}");
}

#[test]
fn a_second_backup_writes_only_what_is_new() {
    let scratch = Scratch::new();
    let (db, copy) = (scratch.open(), scratch.file("copy"));
    write_noise(&ring(&db, 10_000), 0, 5000, WIDTH);
    db.checkpoint("first", b"").unwrap();
    db.backup(&copy, BackupOptions::new()).unwrap();
    let disk = Disk::over(&copy);
    write_noise(&ring(&db, 10_000), 5000, 200, WIDTH);
    db.backup(&copy, BackupOptions::new()).unwrap();
    let written = disk.state().written_bytes;
    assert!((200 * WIDTH..400 * WIDTH).contains(&written), "{written} bytes");
    let steps = everything(&ring(&options().open(&copy).unwrap(), 10_000));
    assert_eq!(steps.len(), 5200);
    assert_is_noise(&steps, WIDTH);
}

#[test]
fn verify_reads_once_what_checkpoints_share() {
    let scratch = Scratch::new();
    let db = scratch.open();
    write_noise(&ring(&db, 10_000), 0, 3000, WIDTH);
    for number in 0..50 {
        write_noise(&ring(&db, 10_000), 3000 + number, 1, WIDTH);
        db.checkpoint(&number.to_string(), b"state").unwrap();
    }
    db.close().unwrap();
    let (len, disk) = (fs::metadata(scratch.path()).unwrap().len(), Disk::over(&scratch.path()));
    let findings = replaydb::verify(scratch.path(), RecoveryOptions::new()).unwrap();
    assert_eq!((findings.checkpoints.len(), findings.damage), (50, vec![]));
    let read = disk.state().read_bytes;
    assert!((3050 * WIDTH..3050 * WIDTH * 5 / 4).contains(&read), "{read} bytes of {len}");
}
