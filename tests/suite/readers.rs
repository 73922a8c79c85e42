//! Readers in other processes that are suspended, or whose file is cut off.

#![cfg(target_os = "linux")]

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{BackupOptions, CompactOptions, Database, ErrorKind, Steps, Value};

use crate::other::{Other, role, suspend_this_process};
use crate::support::*;
use crate::usage::in_a_process_of_its_own;

const WIDTH: usize = 4000;
const OVERTAKEN: &str = "this process was suspended";

fn reader(path: &Path) -> Database {
    options().read_only(true).cache_bytes(0).open(path).unwrap()
}

#[test]
fn a_file_that_is_cut_off_under_its_map_is_an_error_and_no_signal() {
    in_a_process_of_its_own(|path| {
        write_noise(&ring(&options().open(path).unwrap(), 10_000), 0, 10_000, 100);
        let sampler = reader(path).table("default").unwrap().sampler(seeded()).unwrap();
        let is_mapped = |_| {
            assert_is_noise(&sampler.sample(256).unwrap(), 100);
            fs::read_to_string("/proc/self/maps").unwrap().contains("test.replay")
        };
        assert!((0..1000).any(is_mapped));
        fs::File::options().write(true).open(path).unwrap().set_len(500_000).unwrap();
        for _ in 0..10 {
            assert_fails(sampler.sample(256), ErrorKind::Corrupt, &["test.replay", "cut off"]);
        }
    });
}

/// Checks the copy, unless the backup says that it was overtaken.
fn back_up(db: &Database, options: BackupOptions<'_>) -> &'static str {
    let copy = db.path().with_extension("copy");
    if let Err(error) = db.backup(&copy, options.overwrite(true)) {
        assert!(error.to_string().contains(OVERTAKEN), "{error}");
        return "overtaken";
    }
    assert_is_noise(&everything(&reader(&copy).table("default").unwrap()), WIDTH);
    "right"
}

fn read_for_ever(path: &Path) {
    let db = reader(path);
    let sampler = db.table("default").unwrap().sampler(seeded()).unwrap();
    let backs_up = path.ends_with("backup");
    loop {
        match backs_up {
            true => _ = back_up(&db, BackupOptions::new()),
            false => (0..20).for_each(|_| assert_is_noise(&sampler.sample(64).unwrap(), WIDTH)),
        }
        println!("done");
    }
}

#[test]
fn suspended_readers_neither_stop_the_writer_nor_make_a_ring_grow() {
    const CAPACITY: u64 = 200;
    if let Some(path) = role() {
        return read_for_ever(&path);
    }
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(0));
    let (db, mut head) = (scratch.open(), 0);
    let mut turn = |turns: u64| {
        for _ in 0..2 * turns {
            write_noise(&ring(&db, CAPACITY), head, CAPACITY / 2, WIDTH);
            head += CAPACITY / 2;
            db.commit().unwrap();
        }
        fs::metadata(scratch.path()).unwrap().len()
    };
    turn(1);
    let mut readers = ["sampler", "backup"].map(|name| {
        std::os::unix::fs::symlink(scratch.path(), scratch.file(name)).unwrap();
        Other::start(&scratch.file(name))
    });
    for round in (0..5).rev() {
        readers.iter_mut().for_each(|reader| drop(reader.wait_for_new("done")));
        std::thread::sleep(Duration::from_micros(random.random_range(0..3000)));
        readers.iter().for_each(Other::suspend);
        let len = turn(2);
        if round == 0 {
            // A long read holds its commit for up to two seconds more.
            std::thread::sleep(Duration::from_millis(2100));
            let later = turn(2 * len / (CAPACITY * WIDTH as u64));
            assert!(later < len + (1 << 20), "it grew from {len} to {later} bytes");
        }
        readers.iter().for_each(Other::resume);
    }
    // The first may have been printed just before the stop.
    readers.iter_mut().for_each(|reader| drop([(); 2].map(|()| reader.wait_for_new("done"))));
}

#[test]
fn a_backup_that_sleeps_through_a_compaction_does_not_copy_blanked_steps() {
    if let Some(path) = role() {
        let mut has_slept = false;
        let sleep_once = |_| {
            if !std::mem::replace(&mut has_slept, true) {
                println!("suspending");
                suspend_this_process();
                // The signal takes a moment to stop every thread.
                std::io::stdin().read_line(&mut String::new()).unwrap();
            }
            ControlFlow::Continue(())
        };
        let options = BackupOptions::new().on_progress(sleep_once);
        return println!("it is {}", back_up(&reader(&path), options));
    }
    let scratch = Scratch::new();
    let db = scratch.open();
    let (table, row) = (db.table("default").unwrap(), noise(2400, WIDTH));
    // The step to be discarded lies among others, after the backup's first report.
    write_noise(&table, 0, 2400, WIDTH);
    let row = Value::from(&row).with_shape(&[1, WIDTH]);
    table.extend(&Steps::new().with("noise", row).stream(1)).unwrap();
    write_noise(&table, 2401, 100, WIDTH);
    db.commit().unwrap();
    let mut backup = Other::start(&scratch.path());
    backup.wait_for("suspending");
    table.discard_episode(1).unwrap();
    db.compact(CompactOptions::new()).unwrap();
    backup.resume();
    backup.tell("go on");
    assert_eq!(backup.wait_for("it is "), "overtaken");
}
