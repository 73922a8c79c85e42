//! A committed database of format 1, which every later build must read as this one does.
//!
//! If this fails, a change has broken old files: do not write the fixture again. A new stored
//! feature gets a new fixture beside it, which `REPLAYDB_WRITE_FIXTURE=<folder>` helps to make.

mod build;
mod runs;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use replaydb::{Batch, Database, RecoveryOptions, RestoreOptions, Step, Table};
use xxhash_rust::xxh3::xxh3_64;

use crate::support::*;

const FILES: [&str; 2] = ["format-1", "format-1-source"];

fn describe_batch(text: &mut String, batch: &Batch) {
    let (ids, weights) = (bytemuck::cast_slice(&batch.ids), bytemuck::cast_slice(&batch.weights));
    let (first, hash) = (&batch.ids[..batch.len().min(4)], xxh3_64(&[ids, weights].concat()));
    write!(text, "{} from {first:?} {hash:016x}", batch.len()).unwrap();
    let mut all = Vec::new();
    for (name, array) in batch.iter() {
        all.extend(
            format!("{name}{}{:?}{:?}", array.dtype(), array.shape(), array.items()).bytes(),
        );
        all.extend(array.as_bytes());
    }
    writeln!(text, ", values {:016x}", xxh3_64(&all)).unwrap();
}

fn describe_table(text: &mut String, table: &Table) {
    let (name, capacity) = (table.name(), table.capacity());
    let schema = table.schema().unwrap().map(|schema| schema.to_string()).unwrap_or_default();
    write!(text, "table {name}, capacity {capacity:?}: {schema}\n  steps: ").unwrap();
    describe_batch(text, &everything(table));
    let episodes = table.episodes().unwrap();
    let describe =
        |e: &replaydb::EpisodeInfo| format!("{} {} {:?} {:?}", e.id, e.len, e.end, e.attributes);
    let episodes: Vec<String> = episodes.iter().map(describe).collect();
    let hash = xxh3_64(episodes.concat().as_bytes());
    writeln!(
        text,
        "  episodes: {} {hash:016x}, last {}",
        episodes.len(),
        episodes.last().map_or("", |e| e)
    )
    .unwrap();
    for sampler in build::samplers(table).iter().flat_map(|sampler| [sampler; 2]) {
        text.push_str("  next batch: ");
        describe_batch(text, &sampler.sample(32).unwrap());
    }
}

/// All that a program can learn of the database, and of how it goes on.
fn describe(folder: &Path) -> String {
    let path = folder.join(FILES[0]);
    assert_eq!(replaydb::verify(&path, RecoveryOptions::new()).unwrap().damage, []);
    let db: Database = options().create(false).keep_open(true).open(path).unwrap();
    db.attach(folder.join(FILES[1]), "default", "attached").unwrap();
    let mut text = String::new();
    let mut describe_all = |title: String| {
        writeln!(text, "\n== {title}, epoch {}", db.epoch().unwrap()).unwrap();
        db.tables().unwrap().iter().for_each(|table| describe_table(&mut text, table));
    };
    describe_all("as opened".into());
    db.undo_restore().unwrap();
    describe_all("undone".into());
    for name in db.checkpoints().unwrap().into_iter().map(|checkpoint| checkpoint.name) {
        let state = db.restore_with(&RestoreOptions::named(&name).keep_open(true)).unwrap();
        let state = (name != "initial").then_some(state);
        describe_all(format!(
            "checkpoint {name} with {:x?}",
            state.map(|s| (s.len(), xxh3_64(&s)))
        ));
    }
    // These depend on the settings, the fillers that are due, and the import's journal.
    build::step_vector(&db.table("vector").unwrap(), 50);
    db.table("ring").unwrap().add(&Step::new().with("observation", 7u8)).unwrap();
    let imported = db.import("unfinished", build::unfinished_import(folder)).unwrap();
    describe_all(format!("gone on, with {} steps of an import resumed", imported.resumed_steps));
    text
}

#[test]
fn a_file_of_format_1_has_its_contents_and_its_next_batches() {
    let (scratch, fixtures) = (Scratch::new(), Path::new("tests/fixtures"));
    for name in FILES {
        let packed = fs::read(fixtures.join(format!("{name}.zst"))).unwrap();
        fs::write(scratch.file(name), zstd::decode_all(&*packed).unwrap()).unwrap();
    }
    assert_eq!(
        describe(&scratch.file("")),
        fs::read_to_string(fixtures.join("format-1.txt")).unwrap()
    );
}

#[test]
fn the_calls_that_made_the_fixture_still_give_the_same() {
    let scratch = Scratch::new();
    build::build(&scratch.file(FILES[0]), &scratch.file(FILES[1]));
    let pack = |name| zstd::encode_all(&*fs::read(scratch.file(name)).unwrap(), 3).unwrap();
    let (packed, text) = (FILES.map(pack), describe(&scratch.file("")));
    if let Some(folder) = std::env::var_os("REPLAYDB_WRITE_FIXTURE") {
        let write = |name: String, bytes: &[u8]| fs::write(Path::new(&folder).join(name), bytes);
        FILES
            .iter()
            .zip(&packed)
            .for_each(|(name, bytes)| write(format!("{name}.zst"), bytes).unwrap());
        write("format-1.txt".into(), text.as_bytes()).unwrap();
    }
    let expected = fs::read_to_string("tests/fixtures/format-1.txt").unwrap();
    assert_eq!(without_fingerprint(&text), without_fingerprint(&expected));
}

/// `images` is an import with a limit, whose `source_fingerprint` format 1 spelled otherwise.
fn without_fingerprint(text: &str) -> Vec<&str> {
    let mut is_images = false;
    let is_kept = |line: &&str| {
        if line.starts_with("table ") {
            is_images = line.starts_with("table images,");
        }
        !(is_images && line.starts_with("  episodes:"))
    };
    text.lines().filter(is_kept).collect()
}
