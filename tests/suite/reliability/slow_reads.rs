//! What a writer does while a read waits for the disk.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use replaydb::{
    CompactOptions, Database, ErrorKind, ReportOptions, StatisticsOptions, Step, Steps, Table,
};

use super::disk::{Disk, Meanwhile};
use crate::support::*;

const WIDTH: usize = 100;
/// A report reads other things before the steps.
const READS_TO_MEET: usize = 100;
/// Only for telling a deadlock from slow progress.
const PATIENCE: Duration = Duration::from_secs(30);

fn on_a_simulated_disk(scratch: &Scratch) -> (Disk, Database) {
    drop(scratch.open());
    (Disk::over(&scratch.path()), options().cache_bytes(0).open(scratch.path()).unwrap())
}

#[test]
fn a_write_and_a_commit_go_ahead_while_a_read_waits_for_the_disk() {
    let scratch = Scratch::new();
    let (disk, db) = on_a_simulated_disk(&scratch);
    let (disk, table) = (Arc::new(disk), db.table("t").unwrap());
    table.extend(&Steps::new().with("reward", &vec![1.0f32; 50_000])).unwrap();
    table.end_episode(0, None).unwrap();
    db.commit().unwrap();
    let reads: [&dyn Fn(&Table); 5] = [
        &|_| db.report(scratch.file("report.html"), ReportOptions::new()).unwrap(),
        &|table| drop(table.sampler(seeded()).unwrap().sample(64).unwrap()),
        &|table| drop(table.get(&[0], None).unwrap()),
        &|table| drop(table.statistics(StatisticsOptions::new()).unwrap()),
        &|table| assert_eq!(table.episodes().unwrap()[0].total_reward, Some(50_000.0)),
    ];
    for read in reads {
        let before = table.len().unwrap();
        write_during_reads(&disk, (db.outside_the_run(), table.clone()), READS_TO_MEET);
        read(&table);
        disk.state().meanwhile = None;
        assert!(table.len().unwrap() > before);
    }
}

fn write_during_reads(disk: &Arc<Disk>, (db, table): (Database, Table), count: usize) {
    let later = disk.clone();
    disk.state().meanwhile = Some(Meanwhile(Box::new(move || {
        let (done, wait) = mpsc::channel();
        let write = move || {
            table.add(&Step::new().with("reward", 1.0f32))?;
            db.commit().map(|()| (db, table))
        };
        std::thread::spawn(move || done.send(write()));
        let writer = wait.recv_timeout(PATIENCE).expect("the writer waits for the read").unwrap();
        if count > 1 {
            write_during_reads(&later, writer, count - 1);
        }
    })));
}

#[test]
fn a_follower_gets_no_row_that_a_compaction_blanks_while_it_reads() {
    let scratch = Scratch::new();
    let (disk, db) = on_a_simulated_disk(&scratch);
    write_noise(&ring(&db, 2000), 0, 2000, WIDTH);
    db.commit().unwrap();
    let follower = options().read_only(true).cache_bytes(0).open(scratch.path()).unwrap();
    let followed = follower.table("default").unwrap();
    disk.state().meanwhile = Some(Meanwhile(Box::new(move || {
        write_noise(&ring(&db, 2000), 2000, 10, WIDTH);
        db.compact(CompactOptions::new()).unwrap();
    })));
    assert_fails(followed.get(&[0], None), ErrorKind::NotFound, &["not a live step"]);
    assert_is_noise(&everything(&followed), WIDTH);
}
