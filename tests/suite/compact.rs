use std::fs;
use std::ops::ControlFlow;

use replaydb::{BackupOptions, CompactOptions, Database, ErrorKind, RecoveryOptions};

use crate::support::*;

const WIDTH: usize = 4000;
const KEPT: u64 = 8000;

/// The live steps are at the end of a file that is three times their size.
fn with_free_space(scratch: &Scratch) -> Database {
    let db = options().cache_bytes(0).open(scratch.path()).unwrap();
    for round in 0..3 {
        write_noise(&ring(&db, KEPT), round * KEPT, KEPT, WIDTH);
        db.checkpoint(&round.to_string(), b"state").unwrap();
    }
    ["0", "1"].iter().for_each(|name| db.delete_checkpoint(name).unwrap());
    db
}

#[test]
fn compaction_returns_the_free_space_and_changes_nothing_else() {
    let scratch = Scratch::new();
    let db = with_free_space(&scratch);
    let follower = options().read_only(true).cache_bytes(0).open(scratch.path()).unwrap();
    let (live, mut shares) = (KEPT * WIDTH as u64, Vec::new());
    assert!(db.disk_bytes().unwrap() > 3 * live);
    let note = |share| {
        shares.push(share);
        ControlFlow::Continue(())
    };
    db.compact(CompactOptions::new().on_progress(note)).unwrap();
    assert!(!shares.is_empty() && shares.is_sorted(), "{shares:?}");
    assert_is_noise(&everything(&follower.table("default").unwrap()), WIDTH);
    assert_eq!(db.restore("2").unwrap(), b"state");
    let steps = everything(&ring(&db, KEPT));
    assert!(steps.ids.iter().copied().eq(2 * KEPT..3 * KEPT));
    assert_is_noise(&steps, WIDTH);
    db.close().unwrap();
    // Later commits lengthen the file again, though it takes no more blocks for that.
    assert!(db.disk_bytes().unwrap() < live * 11 / 10);
    scratch.open().compact(CompactOptions::new()).unwrap();
    let len = fs::metadata(scratch.path()).unwrap().len();
    assert!(len < live * 11 / 10, "{len} bytes");
}

#[test]
fn an_interrupted_compaction_leaves_the_database_usable() {
    let scratch = Scratch::new();
    let db = with_free_space(&scratch);
    let stop = |share| if share > 0.0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    // On a fast machine it may be over before its first report.
    if let Err(error) = db.compact(CompactOptions::new().on_progress(stop)) {
        assert_eq!(error.kind(), ErrorKind::Interrupted);
    }
    assert_is_noise(&everything(&ring(&db, KEPT)), WIDTH);
    write_noise(&ring(&db, KEPT), 3 * KEPT, 10, WIDTH);
    db.close().unwrap();
    let findings = replaydb::verify(scratch.path(), RecoveryOptions::new()).unwrap();
    assert_eq!((findings.steps, findings.damage), (KEPT, vec![]));
}

#[test]
fn compaction_waits_for_a_backup_and_leaves_its_space_alone() {
    let scratch = Scratch::new();
    let db = with_free_space(&scratch);
    let follower = options().read_only(true).open(scratch.path()).unwrap();
    let try_to_compact = |_| {
        let mut attempts = 0;
        let give_up = |_| {
            attempts += 1;
            if attempts > 3 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        assert_fails(
            db.compact(CompactOptions::new().on_progress(give_up)),
            ErrorKind::Interrupted,
            &[],
        );
        ControlFlow::Continue(())
    };
    follower
        .backup(scratch.file("copy"), BackupOptions::new().on_progress(try_to_compact))
        .unwrap();
    assert_is_noise(
        &everything(&ring(&options().open(scratch.file("copy")).unwrap(), KEPT)),
        WIDTH,
    );
}
