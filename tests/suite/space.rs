//! Disk and memory stay in proportion. `scripts/soak large` runs the full sizes.

use std::ops::ControlFlow;

use replaydb::{
    Database, Import, ImportProgress, OnDiscontinuity, RecoveryOptions, Step, Steps, TableOptions,
    Value,
};

use crate::other::{Other, role, wait_to_be_killed};
use crate::support::*;
use crate::usage::{MIB, Peak, in_a_process_of_its_own, own, private_bytes};

fn far_larger_than_the_cache(mebibytes: u64) {
    const WIDTH: usize = 4096;
    in_a_process_of_its_own(|path| {
        let open = || options().cache_bytes(8 << 20).open(path).unwrap();
        let (peak, db, rows) = (Peak::start(), open(), mebibytes * 256);
        let table = db.table("default").unwrap();
        (0..mebibytes).for_each(|part| write_noise(&table, part * 256, 256, WIDTH));
        db.checkpoint("all", b"").unwrap();

        let written = own("io", "wchar:");
        write_noise(&table, rows, 256, WIDTH);
        db.checkpoint("one more", b"").unwrap();
        let written = own("io", "wchar:") - written;
        assert!(written < 3 * MIB, "a checkpoint of 1 MiB more wrote {written} bytes");
        assert!(db.disk_bytes().unwrap() < mebibytes * MIB / 100 * 115);
        db.close().unwrap();

        let db = open();
        db.restore("all").unwrap();
        let table = db.table("default").unwrap();
        let edges = [0, 1 << 31, 1 << 32].map(|byte: u64| byte / WIDTH as u64);
        let edges = edges.into_iter().flat_map(|row| [row.saturating_sub(1), row]);
        assert_is_noise(
            &table.get(&Vec::from_iter(edges.filter(|&row| row < rows)), None).unwrap(),
            WIDTH,
        );
        let sampler = table.sampler(seeded()).unwrap();
        (0..20).for_each(|_| assert_is_noise(&sampler.sample(256).unwrap(), WIDTH));
        let peak = peak.bytes();
        assert!(peak < (8 + 64) * MIB + 32 * rows, "the process took {peak} bytes");
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_table_far_larger_than_the_cache_stays_in_bounds() {
    far_larger_than_the_cache(300);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "writes 5 GiB"]
fn a_table_of_five_gibibytes_stays_in_bounds() {
    far_larger_than_the_cache(5 << 10);
}

/// The peak of private memory while `fill` writes, and while the file is opened again and sampled.
fn peak_with(path: &std::path::Path, fill: impl FnOnce(&Database)) -> u64 {
    let (peak, open) = (Peak::start(), || options().cache_bytes(8 << 20).open(path).unwrap());
    fill(&open());
    for table in open().tables().unwrap() {
        table.sampler(seeded()).unwrap().sample(1).unwrap();
    }
    peak.bytes()
}

#[test]
#[cfg(target_os = "linux")]
fn a_table_of_one_step_takes_under_25_kilobytes() {
    in_a_process_of_its_own(|path| {
        let peak = peak_with(path, |db| {
            (0..4000).for_each(|n| write_episode(&db.table(&n.to_string()).unwrap(), n, 1, None));
        });
        assert!(peak < 4000 * 25_000, "the process took {peak} bytes");
    });
}

#[test]
#[cfg(target_os = "linux")]
fn steps_of_thousands_of_fields_stay_in_bounds() {
    in_a_process_of_its_own(|path| {
        let (names, value) = (Vec::from_iter((0..2000).map(|n| n.to_string())), noise(0, 600));
        let step = names.iter().fold(Step::new(), |step, name| step.with(name, &value));
        let peak = peak_with(path, |db| {
            (0..100).for_each(|_| _ = db.table("t").unwrap().add(&step).unwrap());
        });
        assert!(peak < (8 + 64) * MIB, "the process took {peak} bytes");
    });
}

/// Three processes in turn: one is killed in the import, one after a checkpoint, and one checks.
fn imported_killed_and_verified(files: u64, rows_per_file: u64) {
    const WIDTH: usize = 4096;
    let (rows, name) = (files * rows_per_file, |file: u64| format!("{file}.npz"));
    let Some(path) = role() else {
        let (scratch, len) = (Scratch::new(), [rows_per_file]);
        for file in 0..files {
            let ids = file * rows_per_file..(file + 1) * rows_per_file;
            let ends = Vec::from_iter(ids.clone().map(|id| u8::from(id % 500 == 499)));
            let observations: Vec<u8> = ids.flat_map(|id| noise(id, WIDTH)).collect();
            let shape = [rows_per_file, WIDTH as u64];
            let narrow =
                ["actions", "rewards", "terminals"].map(|n| (n, "|u1", &len[..], &ends[..]));
            let wide = [("observations", "|u1", &shape[..], &observations[..])];
            write_npz(&scratch.file(&name(file)), &[&narrow[..], &wide].concat());
        }
        for stage in ["importing", "training", "verified"] {
            println!("{stage}{}", Other::start(&scratch.path()).wait_for(stage));
        }
        return;
    };
    let peak = Peak::start();
    let stop_within_the_bound = |stage: &str| {
        let (peak, bound) = (peak.bytes(), (32 + 64) * MIB + 32 * rows + 64 * rows / 500);
        assert!(peak < bound, "the process took {peak} bytes");
        println!("{stage}: {} MiB of the {} allowed", peak / MIB, bound / MIB);
        wait_to_be_killed();
    };
    let (is_first, before) = (!path.exists(), own("io", "rchar:"));
    let db = options().cache_bytes(32 << 20).threads(2).open(&path).unwrap();
    assert!(
        own("io", "rchar:") - before < MIB + rows * WIDTH as u64 / 200,
        "opening read too much"
    );
    let table = db.table("default").unwrap();
    let assert_is_right = |batch: replaydb::Batch| {
        let rows = batch.values::<u8>("observation").unwrap().chunks(WIDTH);
        assert!(batch.ids.iter().zip(rows).all(|(&id, row)| row == noise(id, WIDTH)));
    };
    if db.checkpoints().unwrap().is_empty() {
        let import = Import::new((0..files).map(|file| path.with_file_name(name(file))));
        let import = import.on_progress(|progress| {
            if is_first
                && matches!(progress, ImportProgress::Importing { done, .. } if done > rows / 2)
            {
                stop_within_the_bound("importing");
            }
            ControlFlow::Continue(())
        });
        assert!(table.import_dataset(import).unwrap().resumed_steps > rows / 4);
        db.checkpoint("imported", b"state").unwrap();
        table.clear().unwrap();
        db.commit().unwrap();
        return stop_within_the_bound("training");
    }
    assert_eq!(db.resume().unwrap().unwrap(), b"state");
    let edges =
        [1 << 31, 1 << 32, rows * WIDTH as u64].map(|byte| (byte / WIDTH as u64).min(rows - 1));
    assert_is_right(table.get(&edges.map(|row| [row - 1, row]).concat(), None).unwrap());
    let sampler = table.sampler(seeded()).unwrap();
    (0..20).for_each(|_| assert_is_right(sampler.sample(256).unwrap()));
    let findings = replaydb::verify(&path, RecoveryOptions::new()).unwrap();
    assert_eq!((findings.steps, findings.damage), (rows, vec![]));
    assert!(db.disk_bytes().unwrap() > rows * WIDTH as u64);
    stop_within_the_bound("verified");
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_import_survives_kills_and_verifies_in_bounds() {
    imported_killed_and_verified(5, 8192);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "writes 11 GiB"]
fn an_import_of_over_five_gibibytes_survives_kills_and_verifies_in_bounds() {
    imported_killed_and_verified(21, 65_536);
}

#[test]
#[cfg(target_os = "linux")]
fn a_ring_with_checkpoints_stops_growing_on_disk_and_in_memory() {
    in_a_process_of_its_own(turn_a_ring_over);
}

fn turn_a_ring_over(path: &std::path::Path) {
    let db = options().open(path).unwrap();
    let split = TableOptions::new().capacity(5000).on_discontinuity(OnDiscontinuity::Split);
    let table = db.table_with("t", split).unwrap();
    let sampler = table.sampler(prioritized()).unwrap();
    let turn = |turn: u64| {
        for part in 0..5 {
            // Unrelated rows, so that the final values and both logs turn over too.
            let [now, next] = [0, 1].map(|which| noise(turn * 10 + part * 2 + which, 1000 * 50));
            let rows = |bytes| Value::from_raw(replaydb::DType::U8, &[1000, 50], bytes);
            let steps =
                Steps::new().with("observation", rows(&now)).with("next_observation", rows(&next));
            let ids: Vec<u64> =
                table.extend(&steps.stream(u32::from(now[0] % 8))).unwrap().collect();
            table
                .update_priorities(&ids, &Vec::from_iter(now[..1000].iter().map(|&p| f32::from(p))))
                .unwrap();
            sampler.sample(32).unwrap();
            db.commit().unwrap();
        }
        db.checkpoint_keeping_last(&turn.to_string(), &noise(turn, 50_000), 3).unwrap();
        [db.disk_bytes().unwrap(), private_bytes()]
    };
    let sizes: Vec<[u64; 2]> = (0..100).map(turn).collect();
    for (which, name) in ["disk", "memory"].into_iter().enumerate() {
        let most = |turns: &[[u64; 2]]| turns.iter().map(|sizes| sizes[which]).max().unwrap();
        let (early, late) = (most(&sizes[..30]), most(&sizes[30..]));
        eprintln!(
            "{name}: at most {early} bytes in the first 30 turns, and {late} in the other 70"
        );
        assert!(late < early / 10 * 12);
    }
}

#[test]
fn next_observations_are_stored_once_and_frames_shrink() {
    let disk_bytes_a_step = |frame: &dyn Fn(u64) -> Vec<u8>| {
        let scratch = Scratch::new();
        let db = scratch.open();
        let table = db.table("t").unwrap();
        for time in 0..4000 {
            let (now, next) = (frame(time), frame(time + 1));
            table
                .add(&Step::new().with("observation", &now).with("next_observation", &next))
                .unwrap();
        }
        db.commit().unwrap();
        db.disk_bytes().unwrap() / 4000
    };
    assert!(disk_bytes_a_step(&|time| noise(time, 7056)) < 7056 * 115 / 100);
    let a_moving_sprite = |time: u64| {
        let mut frame = noise(0, 7056);
        frame[time as usize..][..20].fill(0);
        frame
    };
    assert!(disk_bytes_a_step(&a_moving_sprite) < 7056 / 20);
}

#[test]
fn thousands_of_streams_and_frequent_commits_leave_no_trail() {
    let scratch = Scratch::new();
    let db: Database = scratch.open();
    let table = db.table("t").unwrap();
    let disk_bytes_after = |steps: std::ops::Range<u32>| {
        for step in steps {
            table
                .add(&Step::new().with("x", &noise(step.into(), 100)).stream(step % 4096))
                .unwrap();
            if step % 200 == 0 {
                db.commit().unwrap();
            }
        }
        db.disk_bytes().unwrap()
    };
    let (early, late) = (disk_bytes_after(0..81_920), disk_bytes_after(81_920..204_800));
    assert!(late - early < 122_880 * 100 * 115 / 100, "it grew from {early} to {late} bytes");
    drop((table, db));
    assert_eq!(episode_lengths(&scratch.open().table("t").unwrap()), [50; 4096]);
}

#[test]
fn writing_state_back_stops_growing_the_file_and_leaves_the_frames_alone() {
    const STEPS: usize = 4000;
    in_a_process_of_its_own(|path| {
        let db = options().cache_bytes(8 << 20).open(path).unwrap();
        let table = db.table_with("default", TableOptions::new().mutable(["state"])).unwrap();
        let (frames, states) = (noise(0, STEPS * 8192), noise(1, STEPS * 1024));
        let frames = Value::from(&frames).with_shape(&[STEPS, 8192]);
        let states = Value::from(&states).with_shape(&[STEPS, 1024]);
        table.extend(&Steps::new().with("frame", frames).with("state", states.clone())).unwrap();
        // Most steps are overwritten only once, so cleaning must keep moving them.
        table.update(&table.ids().unwrap(), &Steps::new().with("state", states)).unwrap();
        db.commit().unwrap();
        let (before, written) = (db.disk_bytes().unwrap(), own("io", "wchar:"));
        for round in 0..150 {
            let (ids, states) = (Vec::from_iter(round..round + 1024), noise(round, 1 << 20));
            let states = Value::from(&states).with_shape(&[1024, 1024]);
            table.update(&ids, &Steps::new().with("state", states)).unwrap();
            db.commit().unwrap();
        }
        let (grown, written) = (db.disk_bytes().unwrap() - before, own("io", "wchar:") - written);
        assert!(grown < 16 * MIB, "150 MiB of updates grew the file by {grown} bytes");
        assert!(
            written < 600 * MIB,
            "with 1,200 MiB of frames beside them, {written} were written"
        );
        let cold = table.get(&[STEPS as u64 - 1], None).unwrap();
        assert_eq!(values::<u8>(&cold, "state"), noise(1, STEPS * 1024)[(STEPS - 1) * 1024..]);
    });
}
