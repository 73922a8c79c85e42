//! A fault and a crash at each call of a backup that adds to an earlier one.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{BackupOptions, ErrorKind, RecoveryOptions};

use super::disk::{Disk, Fault};
use crate::support::*;

const WIDTH: usize = 1000;
const CAPACITY: u64 = 150;

#[test]
fn no_fault_or_crash_in_a_backup_harms_the_earlier_one() {
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(0));
    let (db, copy) = (scratch.open(), scratch.file("copy"));
    let back_up = || db.backup(&copy, BackupOptions::new());
    let turn = |turn: u64| {
        write_noise(&ring(&db, CAPACITY), turn * CAPACITY, CAPACITY, WIDTH);
        db.checkpoint_keeping_last(&turn.to_string(), b"state", 1).unwrap();
    };
    let turn_in_the_copy = || {
        let findings = replaydb::verify(&copy, RecoveryOptions::new()).unwrap();
        let reader = options().read_only(true).threads(1).open(&copy).unwrap();
        let steps = everything(&reader.table("default").unwrap());
        assert_is_noise(&steps, WIDTH);
        let turn = steps.ids[0] / CAPACITY;
        assert_eq!((findings.steps, findings.damage), (CAPACITY, vec![]));
        assert_eq!(findings.checkpoints, [turn.to_string()]);
        turn
    };
    // The third has space to reuse.
    for number in 0..2 {
        turn(number);
        back_up().unwrap();
    }
    turn(2);
    let disk = Disk::over(&copy);
    let earlier = disk.state().visible.clone();
    back_up().unwrap();
    let (calls, mut outcomes) = (disk.state().calls, [0; 2]);
    for call in 0..calls {
        for fault in [Fault::Dead, [Fault::Once, Fault::Full, Fault::ReadOnly][call as usize % 3]] {
            disk.reset_to(earlier.clone());
            disk.state().fault = Some((fault, call));
            let outcome = back_up();
            disk.state().fault = None;
            if fault == Fault::Dead || random.random() {
                disk.state().lose_power(&mut random);
            }
            let (turn, case) = (turn_in_the_copy(), format!("{fault:?} at call {call}"));
            outcomes[turn as usize - 1] += 1;
            let Err(error) = outcome else {
                assert_eq!(turn, 2, "{case}");
                continue;
            };
            assert_eq!(error.kind(), ErrorKind::Io, "{case}: {error}");
            if call % 4 == 0 {
                back_up().unwrap();
                disk.state().lose_power(&mut random);
                assert_eq!(turn_in_the_copy(), 2, "{case}");
            }
        }
    }
    println!("{calls} calls; the earlier and the later were left {outcomes:?} times");
    assert!(!outcomes.contains(&0));
}
