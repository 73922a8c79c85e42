//! The import's own behaviour. `tests/python` checks the formats against h5py and NumPy.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use replaydb::{Attribute, EndReason, ErrorKind, Import, ImportProgress, Table};

use crate::other::{Other, role, wait_to_be_killed};
use crate::support::*;

fn small_file(path: &Path, observations: &[i32], next: &[i32], terminals: &[u8], timeouts: &[u8]) {
    let rows = [observations.len() as u64];
    write_npz(
        path,
        &[
            ("observations", "<i4", &rows, cast_slice(observations)),
            ("next_observations", "<i4", &rows, cast_slice(next)),
            ("actions", "<i4", &rows, cast_slice(observations)),
            ("rewards", "<i4", &rows, cast_slice(observations)),
            ("terminals", "|b1", &[terminals.len() as u64], terminals),
            ("timeouts", "|b1", &rows, timeouts),
        ],
    );
}

const LARGE_ROWS: u64 = 50_000;
const LARGE_WIDTH: usize = 400;

/// Several waves and transactions long, with episodes that straddle them and a few splits.
fn large_file(path: PathBuf, seed: u64) -> PathBuf {
    let all = noise(seed, (LARGE_ROWS as usize + 1) * LARGE_WIDTH);
    let (observations, mut next) = (&all[..all.len() - LARGE_WIDTH], all[LARGE_WIDTH..].to_vec());
    next.iter_mut().step_by(7001 * LARGE_WIDTH).for_each(|byte| *byte ^= 1);
    let ends: Vec<u8> = (1..=LARGE_ROWS).map(|row| u8::from(row % 777 == 0)).collect();
    let (rows, wide) = ([LARGE_ROWS], [LARGE_ROWS, LARGE_WIDTH as u64]);
    let narrow = |name| (name, "|u1", &rows[..], &ends[..]);
    let observations = [
        ("observations", "|u1", &wide[..], observations),
        ("next_observations", "|u1", &wide, &next),
    ];
    write_npz(
        &path,
        &[&observations[..], &["actions", "rewards", "terminals"].map(narrow)].concat(),
    );
    path
}

#[track_caller]
fn assert_same(a: &Table, b: &Table) {
    assert_eq!(a.episodes().unwrap(), b.episodes().unwrap());
    let (a, b) = (everything(a), everything(b));
    assert!(a.iter().eq(b.iter()));
}

#[test]
fn no_row_is_dropped_and_no_next_observation_crosses_an_episode() {
    let scratch = Scratch::new();
    small_file(
        &scratch.file("a.npz"),
        &[0, 1, 10, 11],
        &[1, 2, 11, 12],
        &[0, 1, 0, 0],
        &[0, 0, 0, 1],
    );
    let table = ring(&scratch.open(), 100);
    let summary = table.import_dataset(Import::new([scratch.file("a.npz")])).unwrap();
    assert_eq!((summary.steps(), summary.episodes()), (4, 2));
    assert_eq!(drawn_ids(&table.sampler(seeded()).unwrap()), [0, 1, 2, 3]);
    assert_eq!(values::<i32>(&everything(&table), "next_observation"), [1, 2, 11, 12]);
    assert_eq!(table.episodes().unwrap()[1].attributes["source"], Attribute::from("a.npz"));
}

#[test]
fn an_unflagged_reset_and_an_unflagged_end_are_cut_and_reported() {
    let scratch = Scratch::new();
    small_file(&scratch.file("a.npz"), &[0, 1, 50, 51], &[1, 2, 51, 52], &[0; 4], &[0; 4]);
    let table = ring(&scratch.open(), 100);
    let source = &table.import_dataset(Import::new([scratch.file("a.npz")])).unwrap().sources[0];
    assert_eq!((source.episodes, source.splits, source.cuts), (2, 1, 1));
    assert!(table.episodes().unwrap().iter().all(|e| (e.len, e.end) == (2, Some(EndReason::Cut))));
    assert_eq!(values::<i32>(&everything(&table), "next_observation"), [1, 2, 51, 52]);
}

#[test]
fn a_source_is_skipped_while_it_is_in_the_table_under_whatever_name() {
    let scratch = Scratch::new();
    for (name, first) in [("a.npz", 0), ("copy.npz", 0), ("b.npz", 7)] {
        small_file(&scratch.file(name), &[first, 1], &[1, 2], &[0, 1], &[0, 0]);
    }
    let import = |names: &[&str], again| {
        let sources = names.iter().map(|name| scratch.file(name));
        let summary =
            ring(&scratch.open(), 4).import_dataset(Import::new(sources).again(again)).unwrap();
        (summary.steps(), summary.evicted_steps)
    };
    assert_eq!(import(&["a.npz", "copy.npz"], false), (2, 0));
    assert_eq!(import(&["copy.npz", "b.npz"], false), (2, 0));
    assert_eq!(import(&["a.npz", "b.npz"], false), (0, 0));
    assert_eq!(import(&["b.npz"], true), (2, 2));
    assert_eq!(import(&["a.npz"], false), (2, 2), "eviction has removed it");
}

#[test]
fn a_bad_source_among_good_ones_changes_nothing() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let good = large_file(scratch.file("good.npz"), 0);
    small_file(&scratch.file("unequal.npz"), &[0; 500], &[0; 500], &[0; 501], &[0; 500]);
    let mut damaged = std::fs::read(&good).unwrap();
    damaged[15_000_000] ^= 1;
    std::fs::write(scratch.file("damaged.npz"), damaged).unwrap();
    small_file(&scratch.file("other.npz"), &[0], &[0], &[0], &[0]);
    for (name, cause) in [
        ("unequal.npz", "\"terminals\" has 501 rows, but \"observations\" has 500"),
        ("damaged.npz", "checksum"),
        ("other.npz", "its shape is [], but the table's is [400]"),
    ] {
        let import = Import::new([good.clone(), scratch.file(name)]);
        assert_fails(db.import("t", import), ErrorKind::InvalidInput, &[name, cause]);
        assert!(db.tables().unwrap().is_empty());
    }
    let fail_again = |_| db.import("t", Import::new([scratch.file("damaged.npz")])).unwrap_err();
    (0..8).map(fail_again).for_each(drop);
    assert!(db.disk_bytes().unwrap() < 70_000_000, "what was staged is freed");
    assert_eq!(db.import("t", Import::new([good])).unwrap().resumed_steps, 0);
}

#[test]
fn threads_interruptions_and_kills_do_not_change_the_result() {
    let sources =
        |folder: &Path| Import::new(["0.npz", "1.npz"].map(|name| folder.with_file_name(name)));
    let is_past = |progress, steps| matches!(progress, ImportProgress::Importing { done, .. } if done > steps);
    if let Some(path) = role() {
        let import = sources(&path).threads(3).on_progress(|progress| {
            if is_past(progress, 85_000) {
                println!("far enough");
                wait_to_be_killed();
            }
            ControlFlow::Continue(())
        });
        return drop(options().open(&path).unwrap().import("t", import));
    }
    let scratch = Scratch::new();
    (0..2).for_each(|seed| drop(large_file(scratch.file(&format!("{seed}.npz")), seed)));
    let whole = options().open(scratch.file("whole.replay")).unwrap();
    let expected = whole.import("t", sources(&scratch.path()).threads(1)).unwrap();
    assert_eq!((expected.steps(), expected.sources[1].splits), (2 * LARGE_ROWS, 8));

    let stop = |progress| {
        if is_past(progress, 0) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let interrupted = scratch.open().import("t", sources(&scratch.path()).on_progress(stop));
    assert_fails(interrupted, ErrorKind::Interrupted, &["go on"]);
    Other::start(&scratch.path()).wait_for("far enough");

    let db = scratch.open();
    assert!(db.tables().unwrap().is_empty());
    let summary = db.import("t", sources(&scratch.path()).threads(2)).unwrap();
    assert!(summary.resumed_steps > LARGE_ROWS);
    assert_eq!(format!("{:?}", summary.sources), format!("{:?}", expected.sources));
    drop(db);
    assert_same(&scratch.open().table("t").unwrap(), &whole.table("t").unwrap());
}

#[test]
fn imported_and_written_steps_follow_each_other_in_one_table() {
    let scratch = Scratch::new();
    let db = options().cache_bytes(1 << 20).open(scratch.path()).unwrap();
    let [source, table] = ["source", "t"].map(|name| db.table(name).unwrap());
    let import = || Import::new(["datasets/acrobot-pixels.npz"]).again(true);
    source.import_dataset(import()).unwrap();
    let steps = everything(&source);
    let copy =
        steps.iter().fold(replaydb::Steps::new(), |all, (name, array)| all.with(name, array));
    for round in 0..4 {
        match round % 2 {
            0 => drop(table.extend(&copy).unwrap()),
            _ => drop(table.import_dataset(import()).unwrap()),
        }
    }
    drop((source, table));
    db.close().unwrap();
    let table = scratch.open().table("t").unwrap();
    for ids in table.ids().unwrap().chunks(steps.len()) {
        assert!(table.get(ids, None).unwrap().iter().eq(steps.iter()));
    }
    assert_eq!(table.len().unwrap(), 4 * steps.len() as u64);
}
