//! A step that was removed stays removed in what `salvage` writes, and no blank takes its place.

use std::collections::BTreeSet;
use std::fs;
use std::ops::ControlFlow;

use replaydb::{
    Attribute, BackupOptions, CompactOptions, Database, ErrorKind, Findings, RecoveryOptions,
    Steps, Table, Value,
};

use crate::format::fixture_bytes;
use crate::support::*;
use crate::tags::{spoil, tag_of};

const WIDTH: usize = 16;
const EPISODE_LEN: u64 = 3;

fn filled(db: &Database, episodes: u64) -> Table {
    let (table, ids) = (db.table("t").unwrap(), 0..episodes * EPISODE_LEN);
    let bytes = Vec::from_iter(ids.clone().flat_map(|id| noise(id, WIDTH)));
    let ends = Vec::from_iter(ids.map(|id| (id + 1) % EPISODE_LEN == 0));
    let rows = Value::from(&bytes).with_shape(&[ends.len(), WIDTH]);
    table.extend(&Steps::new().with("noise", rows).with("terminated", &ends)).unwrap();
    table
}

fn salvaged(scratch: &Scratch, file: &[u8]) -> replaydb::Result<(Findings, Database)> {
    let (damaged, out) = (scratch.file("damaged"), scratch.file("saved"));
    fs::write(&damaged, file).unwrap();
    let findings = replaydb::salvage(damaged, &out, RecoveryOptions::new())?;
    Ok((findings, options().keep_open(true).open(out)?))
}

/// Removes the middle step of each of `broken`, loses the end of the log, and returns the episodes
/// that `salvage` leaves out.
fn left_out_after_removing_from(broken: &[u64], episodes: u64) -> Vec<u64> {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = filled(&db, episodes);
    let label = |seed| {
        let attributes = [("label".into(), Attribute::Bytes(noise(u64::MAX - seed, 200)))];
        table.set_attributes(Some(0), &attributes.into()).unwrap();
        // What comes after this goes into another part of the log.
        db.compact(CompactOptions::new()).unwrap();
    };
    label(0);
    table.remove(&Vec::from_iter(broken.iter().map(|id| id * EPISODE_LEN + 1))).unwrap();
    label(1);
    db.close().unwrap();

    let mut file = fs::read(scratch.path()).unwrap();
    assert_eq!(spoil(&mut file, &noise(u64::MAX - 1, 200)), 2);
    let (findings, db) = salvaged(&scratch, &file).unwrap();
    let table = db.table("t").unwrap();
    assert_is_noise(&everything(&table), WIDTH);
    let kept = Vec::from_iter(table.episodes().unwrap().iter().map(|episode| episode.id));
    let left_out = Vec::from_iter((0..episodes).filter(|id| kept.binary_search(id).is_err()));
    assert_eq!(Vec::from_iter(findings.damage[0].episodes.iter().cloned().flatten()), left_out);
    left_out
}

#[test]
fn without_the_end_of_its_log_a_table_loses_the_episodes_that_had_steps_removed() {
    assert_eq!(left_out_after_removing_from(&[], 40), [0; 0]);
    assert_eq!(left_out_after_removing_from(&[39], 40), [39]);
    let far_apart = [1, 2, 9, 10, 4000, 8192];
    assert_eq!(left_out_after_removing_from(&far_apart, 8200), far_apart);
}

#[test]
fn among_very_many_episodes_their_neighbours_go_too() {
    let left_out = left_out_after_removing_from(&[10, 5003, 19_990], 20_000);
    assert_eq!(left_out, [10, 11, 12, 5002, 5003, 5004, 19_990, 19_991, 19_992]);
}

#[test]
fn in_format_1_any_episode_of_a_table_with_a_remover_may_have_lost_steps() {
    // That of the last part of the log of `scattered`, before which 39 of its steps have come.
    const CHECKSUM: [u8; 8] = [0xf8, 0x5c, 0xff, 0x2f, 0x81, 0x8e, 0x08, 0x24];
    let mut file = fixture_bytes("format-1");
    spoil(&mut file, &CHECKSUM);
    let scratch = Scratch::new();
    let (_, db) = salvaged(&scratch, &file).unwrap();
    assert_eq!(db.table("scattered").unwrap().len().unwrap(), 0);
}

/// The key and the checksum of each.
fn roots_in(file: &[u8]) -> BTreeSet<Vec<u8>> {
    let is_root = |header: &&[u8]| header.starts_with(b"\xb1ob") && tag_of(&header[8..]) == 1;
    file.windows(40).filter(is_root).map(|header| header[8..].into()).collect()
}

#[test]
fn salvage_does_not_go_back_to_a_commit_whose_steps_a_stopped_compaction_has_erased() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = filled(&db, 20_000);
    // No space is reused during a backup, so these commits stay in the file.
    let many_commits = |_| {
        for number in 0..60i64 {
            table.set_attributes(None, &[("number".into(), number.into())].into()).unwrap();
            db.commit().unwrap();
        }
        ControlFlow::Break(())
    };
    db.backup(scratch.file("copy"), BackupOptions::new().on_progress(many_commits)).unwrap_err();
    let earlier = roots_in(&fs::read(scratch.path()).unwrap());
    table.remove(&[7]).unwrap();
    let stop = |share| if share < 0.2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    assert_fails(db.compact(CompactOptions::new().on_progress(stop)), ErrorKind::Interrupted, &[]);

    let mut file = fs::read(scratch.path()).unwrap();
    for root in roots_in(&file).difference(&earlier) {
        spoil(&mut file, root);
    }
    spoil(&mut file, &noise(7, WIDTH));
    let refused = salvaged(&scratch, &file).map(|(findings, _)| findings);
    assert_fails(refused, ErrorKind::Corrupt, &["no list of its tables is left"]);
}
