//! Damaged bytes give an error that says where, and never reach a trainer.

use std::fs;
use std::ops::ControlFlow;

use replaydb::{
    BackupOptions, CompactOptions, ErrorKind, RecoveryOptions, SamplerOptions, Step, Value,
};

use crate::support::*;
use crate::tags::{spoil, tag_of};

const WIDTH: usize = 400;

fn filled(scratch: &Scratch) -> Vec<u8> {
    write_noise(&ring(&scratch.open(), 5000), 0, 1000, WIDTH);
    fs::read(scratch.path()).unwrap()
}

fn flip_step(scratch: &Scratch, mut file: Vec<u8>, id: u64) {
    spoil(&mut file, &noise(id, WIDTH));
    fs::write(scratch.path(), file).unwrap();
}

#[test]
fn a_flipped_bit_names_its_steps_and_spares_the_others() {
    let scratch = Scratch::new();
    flip_step(&scratch, filled(&scratch), 200);
    let table = ring(&scratch.open(), 5000);
    let place = ["test.replay", "table \"default\"", "[\"noise\"]", "rows 163 to 325", "checksum"];
    assert_fails(table.get(&[200], None), ErrorKind::Corrupt, &place);
    assert_is_noise(&table.get(&[0, 199, 201, 999], None).unwrap(), WIDTH);

    let sampler = table.sampler(SamplerOptions::named("learner").seed(0)).unwrap();
    assert_fails(sampler.sample(20_000), ErrorKind::Corrupt, &["checksum"]);
    let ids_only =
        |options: SamplerOptions| table.sampler(options.fields([""; 0])).unwrap().sample(5);
    assert_eq!(ids_only(SamplerOptions::named("learner")).unwrap(), ids_only(seeded()).unwrap());
}

#[test]
fn a_damaged_checkpoint_does_not_cost_the_present_state() {
    let scratch = Scratch::new();
    let db = scratch.open();
    write_noise(&ring(&db, 100), 0, 10, WIDTH);
    db.checkpoint("old", b"").unwrap();
    write_noise(&ring(&db, 100), 10, 1000, WIDTH);
    db.close().unwrap();
    flip_step(&scratch, fs::read(scratch.path()).unwrap(), 0);

    let db = scratch.open();
    write_noise(&ring(&db, 100), 1010, 5, WIDTH);
    assert_fails(db.restore("old"), ErrorKind::Corrupt, &["checksum"]);
    let batch = everything(&ring(&db, 100));
    assert!(batch.ids.iter().copied().eq(915..1015));
    assert_is_noise(&batch, WIDTH);
}

#[test]
fn a_cut_off_database_is_refused_and_left_as_it_is() {
    let scratch = Scratch::new();
    let file = filled(&scratch);
    for len in [20, 400, 4096, 100_001, file.len() / 2, file.len() - 4096, file.len() - 1] {
        fs::write(scratch.path(), &file[..len]).unwrap();
        for read_only in [true, false] {
            let opened = options().read_only(read_only).open(scratch.path());
            assert_fails(opened, ErrorKind::Corrupt, &["test.replay", "cut off"]);
        }
        assert!(fs::read(scratch.path()).unwrap() == file[..len]);
    }
}

#[test]
fn damage_to_the_head_neither_loses_a_commit_nor_silently_undoes_one() {
    const COPIES: [usize; 2] = [1024, 2560];
    let scratch = Scratch::new();
    let db = options().open(scratch.file("live")).unwrap();
    for first in [0, 10] {
        write_noise(&ring(&db, 100), first, 10, WIDTH);
        db.commit().unwrap();
    }
    let damage = |places: &[usize]| {
        let mut file = fs::read(scratch.file("live")).unwrap();
        places.iter().for_each(|&place| file[place] ^= 1);
        fs::write(scratch.path(), file).unwrap();
    };
    // The version, the sequence, the commit and redb's header.
    for place in COPIES.into_iter().flat_map(|copy| [0, 8, 16, 400].map(|at| copy + at)) {
        damage(&[place]);
        for read_only in [true, false] {
            let db = options().read_only(read_only).open(scratch.path()).unwrap();
            assert_eq!(db.table("default").unwrap().len().unwrap(), 20, "byte {place}");
        }
    }
    damage(&COPIES);
    let opened = options().read_only(true).open(scratch.path());
    assert_fails(opened, ErrorKind::Corrupt, &["test.replay", "header", "salvage"]);
    let findings = replaydb::salvage(scratch.path(), scratch.file("saved"), RecoveryOptions::new());
    assert_eq!(findings.unwrap().steps, 20);
}

#[test]
fn salvage_finds_the_last_commit_among_many_old_ones_in_free_space() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let names: Vec<String> = (0..200).map(|number| format!("field number {number}")).collect();
    let step = names.iter().fold(Step::new(), |step, name| step.with(name, &[0u8; 600]));
    let commit = || db.table("t").unwrap().add(&step).and_then(|_| db.commit()).unwrap();
    commit();
    // No space is reused during a backup.
    let many_commits = |_| {
        (0..60).for_each(|_| commit());
        ControlFlow::Break(())
    };
    db.backup(scratch.file("copy"), BackupOptions::new().on_progress(many_commits)).unwrap_err();
    db.close().unwrap();
    let mut file = fs::read(scratch.path()).unwrap();
    file[..4096].fill(0);
    fs::write(scratch.path(), file).unwrap();
    assert_eq!(replaydb::verify(scratch.path(), RecoveryOptions::new()).unwrap().steps, 61);
}

#[test]
fn salvage_keeps_the_rows_of_a_chunk_whose_own_header_and_whose_neighbours_slot_are_damaged() {
    const HEADER_BYTES: usize = 40;
    let scratch = Scratch::new();
    let db = scratch.open();
    // Rows of many lengths make chunks of many sizes, which only a segment's table can tell apart.
    let rows = Vec::from_iter((0..6000).map(|id| noise(id, 8000 + id as usize % 977)));
    for row in &rows {
        let step = Step::new().with("row", Value::bytes(row)).with("terminated", true);
        db.table("t").unwrap().add(&step).unwrap();
    }
    db.compact(CompactOptions::new()).unwrap();
    db.close().unwrap();

    let mut file = fs::read(scratch.path()).unwrap();
    let word = |file: &[u8], at: usize| tag_of(&file[at..]) as usize;
    let leads_to_a_listing = |at: usize| {
        let (offset, encoding) = (word(&file, at) >> 8, file[at]);
        encoding == 8 && file.get(offset..).is_some_and(|blob| blob.starts_with(b"\xb1ob\x08"))
    };
    let mut slots = (0..file.len() - 16).step_by(8).rev();
    let slot = slots.find(|&at| leads_to_a_listing(at) && leads_to_a_listing(at + 8)).unwrap();
    let header = word(&file, slot) >> 8;
    file[header..header + HEADER_BYTES].fill(0);
    file[slot + 8..slot + 16].fill(0);
    fs::write(scratch.path(), file).unwrap();

    let saved = scratch.file("saved");
    assert_eq!(
        replaydb::salvage(scratch.path(), &saved, RecoveryOptions::new()).unwrap().steps,
        6000
    );
    let batch = everything(&options().open(saved).unwrap().table("t").unwrap());
    assert!(batch.get("row").unwrap().items() == rows);
}
