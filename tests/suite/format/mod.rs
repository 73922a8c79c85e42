//! A committed database of each format, which every later build must read as this one does.
//!
//! If this fails, a change has broken old files: do not write the fixture again. A new stored
//! feature gets a new fixture beside it, which `REPLAYDB_WRITE_FIXTURE=<folder>` helps to make.

mod build;
mod runs;
mod upgrade;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use replaydb::{Batch, Database, FORMAT_VERSION, RecoveryOptions, RestoreOptions, Step, Table};
use xxhash_rust::xxh3::xxh3_64;

use crate::support::*;

pub fn fixture_bytes(name: &str) -> Vec<u8> {
    zstd::decode_all(&*fs::read(format!("tests/fixtures/{name}.zst")).unwrap()).unwrap()
}

/// A database that [`build::build`] has made, and the one whose table it attaches.
pub struct Fixture {
    pub scratch: Scratch,
    format: u32,
}

impl Fixture {
    pub fn of_format(format: u32) -> Self {
        let fixture = Self { scratch: Scratch::new(), format };
        for (name, path) in fixture.files() {
            fs::write(path, fixture_bytes(&name)).unwrap();
        }
        fixture
    }

    pub fn path(&self) -> PathBuf {
        self.scratch.path()
    }

    fn source(&self) -> PathBuf {
        self.scratch.file("source")
    }

    fn files(&self) -> [(String, PathBuf); 2] {
        let name = format!("format-{}", self.format);
        [(format!("{name}-source"), self.source()), (name, self.path())]
    }

    /// Every format has the same contents. This changes them.
    pub fn assert_is_as_written(&self) {
        let expected = fs::read_to_string("tests/fixtures/format-1.txt").unwrap();
        match self.format {
            1 => assert_eq!(describe(self), expected),
            _ => assert_eq!(without_fingerprint(&describe(self)), without_fingerprint(&expected)),
        }
    }
}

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

fn describe_contents(text: &mut String, table: &Table) {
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
}

fn describe_table(text: &mut String, table: &Table) {
    describe_contents(text, table);
    for sampler in build::samplers(table).iter().flat_map(|sampler| [sampler; 2]) {
        text.push_str("  next batch: ");
        describe_batch(text, &sampler.sample(32).unwrap());
    }
}

/// What a reader can learn of the database's own tables, without changing them.
pub fn glance(db: &Database) -> String {
    let mut text = String::new();
    for table in db.tables().unwrap().iter().filter(|table| table.name() != "attached") {
        describe_contents(&mut text, table);
        if !table.is_empty().unwrap() && table.max_times_sampled().is_none() {
            text.push_str("  a batch: ");
            describe_batch(&mut text, &table.sampler(prioritized()).unwrap().sample(8).unwrap());
        }
    }
    text
}

/// All that a program can learn of the database, and of how it goes on.
fn describe(fixture: &Fixture) -> String {
    let (path, folder) = (fixture.path(), &fixture.scratch.file(""));
    assert_eq!(replaydb::verify(&path, RecoveryOptions::new()).unwrap().damage, []);
    let db: Database = options().create(false).keep_open(true).open(path).unwrap();
    db.attach(fixture.source(), "default", "attached").unwrap();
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
fn a_file_of_each_format_has_its_contents_and_its_next_batches() {
    (1..=FORMAT_VERSION).for_each(|format| Fixture::of_format(format).assert_is_as_written());
}

#[test]
fn the_calls_that_made_the_fixtures_still_give_the_same() {
    let fixture = Fixture { scratch: Scratch::new(), format: FORMAT_VERSION };
    build::build(&fixture.path(), &fixture.source());
    if let Some(folder) = std::env::var_os("REPLAYDB_WRITE_FIXTURE") {
        for (name, path) in fixture.files() {
            let packed = zstd::encode_all(&*fs::read(path).unwrap(), 19).unwrap();
            fs::write(Path::new(&folder).join(format!("{name}.zst")), packed).unwrap();
        }
    }
    fixture.assert_is_as_written();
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
