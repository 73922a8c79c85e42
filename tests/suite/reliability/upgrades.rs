//! Faults, crashes and damage in a file of format 1 and in its upgrade.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use replaydb::{Batch, Database, ErrorKind, OpenOptions, RecoveryOptions};

use super::disk::{Disk, Fault};
use super::harm::{Target, has_gone_back, is_deep, unless_damaged};
use crate::format::{Fixture, fixture_bytes, glance};
use crate::support::*;

const FAULTS: [Fault; 6] =
    [Fault::Once, Fault::Dead, Fault::Full, Fault::ReadOnly, Fault::OneRead, Fault::Unreadable];

fn settings() -> OpenOptions {
    options().create(false).keep_open(true).threads(1).cache_bytes(0)
}

/// The numbers of the syncs among the calls of a writer's open, and how many calls it makes in all
/// and to read.
fn rehearse(fixture: &Fixture, disk: &Disk) -> (Vec<u64>, u64, u64) {
    let twin = fixture.scratch.file("twin");
    fs::write(&twin, "not read").unwrap();
    let disk = Disk::at(&twin, disk.state().visible.clone());
    let _db = settings().open(twin).unwrap();
    let state = disk.state();
    (state.syncs.clone(), state.calls, state.reads)
}

/// Returns how many opens have failed.
fn simulate(seed: u64, expected: &str) -> usize {
    let (fixture, mut random) = (Fixture::of_format(1), StdRng::seed_from_u64(seed));
    let (disk, mut failures) = (Disk::over(&fixture.path()), 0);
    let round = seed as usize / FAULTS.len();
    // The second fault meets the writer that goes on from the first.
    for attempt in 0..2 {
        let (syncs, calls, reads) = rehearse(&fixture, &disk);
        let fault = [FAULTS[seed as usize % FAULTS.len()], *FAULTS.choose(&mut random).unwrap()];
        // Syncs are few, and the state changes at each.
        let call = match (fault[attempt], syncs.choose(&mut random)) {
            (Fault::OneRead | Fault::Unreadable, _) => random.random_range(0..reads),
            _ if attempt == 0 && round < syncs.len() => syncs[round],
            (_, Some(sync)) if random.random() => sync + 1 - random.random_range(0..4),
            _ => random.random_range(0..calls),
        };
        let case = format!("seed {seed}: {:?} at call {call} of {calls}", fault[attempt]);
        disk.state().fault = Some((fault[attempt], call));
        let opened = settings().open(fixture.path());
        if let Err(error) = &opened {
            assert_eq!(error.kind(), ErrorKind::Io, "{case}: {error}");
            failures += 1;
        }
        disk.state().fault = Some((Fault::Dead, 0));
        drop(opened);
        disk.state().fault = None;
        // What a failed sync has forgotten shows only at a later loss of power.
        if random.random() && (attempt, fault[0]) != (0, Fault::Once) {
            disk.state().lose_power(&mut random);
        }
        let reader = settings().read_only(true).open(fixture.path());
        assert!(glance(&reader.expect(&case)) == expected, "{case}");
    }
    drop(settings().open(fixture.path()).unwrap());
    disk.state().lose_power(&mut random);
    assert_eq!(replaydb::verify(fixture.path(), RecoveryOptions::new()).unwrap().damage, []);
    match seed % 13 {
        0 => fixture.assert_is_as_written(),
        _ => assert!(glance(&settings().open(fixture.path()).unwrap()) == expected, "seed {seed}"),
    }
    failures
}

#[test]
fn no_fault_or_crash_in_an_upgrade_loses_anything() {
    let fixture = Fixture::of_format(1);
    let expected = glance(&settings().read_only(true).open(fixture.path()).unwrap());
    let seeds = seeds("REPLAYDB_UPGRADE_SEEDS", 24);
    let failures: usize = seeds.clone().map(|seed| simulate(seed, &expected)).sum();
    println!("{failures} opens have failed");
    assert!(failures >= seeds.count() / 2);
}

type Episodes = BTreeMap<(String, u64), Batch>;

/// Those that can be read.
fn episodes(db: &Database) -> Episodes {
    let mut all = Episodes::new();
    for table in db.tables().unwrap().iter().filter(|table| table.name() != "attached") {
        for episode in unless_damaged(table.episodes()).unwrap_or_default() {
            let batch = unless_damaged(table.episode(episode.id, None));
            all.extend(batch.map(|batch| ((table.name().into(), episode.id), batch)));
        }
    }
    all
}

fn ids_in(episodes: &Episodes) -> BTreeSet<u64> {
    episodes.values().flat_map(|episode| episode.ids.iter().copied()).collect()
}

fn readable(path: &Path, read_only: bool) -> Episodes {
    let db = unless_damaged(settings().read_only(read_only).open(path));
    db.as_ref().map(episodes).unwrap_or_default()
}

#[test]
fn damage_to_format_1_gives_right_data_or_an_error_before_and_after_an_upgrade() {
    let (target, scratch) = (Target::new(fixture_bytes("format-1")), Scratch::new());
    let (path, out) = (scratch.file("damaged.replay"), scratch.file("saved"));
    fs::write(&path, &target.bytes).unwrap();
    let (expected, mut outcomes) = (readable(&path, true), BTreeMap::<_, u64>::new());
    for seed in seeds("REPLAYDB_UPGRADE_SEEDS", 12) {
        let (kind, bytes) = target.damage(&mut StdRng::seed_from_u64(seed));
        fs::write(&path, bytes).unwrap();
        let count_right = |episodes: Episodes| {
            let is_right = episodes.iter().all(|(key, batch)| expected.get(key) == Some(batch));
            assert!(is_right, "seed {seed}: wrong data");
            episodes.len()
        };
        let salvage = || {
            let _ = fs::remove_file(&out);
            let findings = unless_damaged(replaydb::salvage(&path, &out, RecoveryOptions::new()))?;
            assert_eq!(replaydb::verify(&out, RecoveryOptions::new()).unwrap().damage, []);
            assert!(!(is_deep(&findings) && kind == "bit"), "seed {seed}: {findings:#?}");
            let left = readable(&out, true);
            let is_of_the_last_commit = ids_in(&left).is_subset(&ids_in(&expected));
            assert!(
                is_of_the_last_commit || has_gone_back(&findings),
                "seed {seed}: a step is back"
            );
            let kept = (!is_deep(&findings)).then(|| count_right(left))?;
            Some((kept, findings.damage.is_empty()))
        };
        let (read, before) = (count_right(readable(&path, true)), salvage());
        let (written, after) = (count_right(readable(&path, false)), salvage());
        let outcome = match before {
            None => "little is left",
            Some((kept, is_sound)) => {
                assert!(kept >= read, "seed {seed}: salvage has left out what can be read");
                assert!(after.is_some_and(|after| after.0 >= kept), "seed {seed}: it got worse");
                assert!(!is_sound || [read, written] == [expected.len(); 2], "seed {seed}: missed");
                if is_sound { "harmless" } else { "salvaged" }
            }
        };
        *outcomes.entry(outcome).or_default() += 1;
    }
    println!("{outcomes:?}");
    assert!(outcomes.contains_key("salvaged"));
}
