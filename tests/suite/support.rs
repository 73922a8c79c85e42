use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use npyz::WriterBuilder;
use rand::{Rng, SeedableRng};
use replaydb::{
    Batch, Database, Element, ErrorKind, OpenOptions, Sampler, SamplerOptions, Steps, Strategy,
    Table, TableOptions, Value,
};
use tempfile::TempDir;

/// A folder for one test's files.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn path(&self) -> PathBuf {
        self.file("test.replay")
    }

    pub fn open(&self) -> Database {
        options().open(self.path()).unwrap()
    }
}

/// Without timed commits, so that tests do not depend on the clock.
pub fn options() -> OpenOptions {
    Database::options().commit_interval(None)
}

pub fn ring(db: &Database, capacity: u64) -> Table {
    db.table_with("default", TableOptions::new().capacity(capacity)).unwrap()
}

pub fn seeded() -> SamplerOptions {
    SamplerOptions::new().seed(0)
}

pub fn prioritized() -> SamplerOptions {
    seeded().strategy(Strategy::Prioritized).epsilon(0.0)
}

/// Writes steps whose observations count up from `first`, with their next observations and a
/// reward of 1. `flag` is set on the last.
pub fn write_episode(table: &Table, first: i32, len: usize, flag: Option<&str>) {
    let observations: Vec<i32> = (first..).take(len + 1).collect();
    let (rewards, flags) = (vec![1.0f32; len], Vec::from_iter((1..=len).map(|n| n == len)));
    let steps = Steps::new()
        .with("observation", &observations[..len])
        .with("next_observation", &observations[1..])
        .with("reward", &rewards);
    table.extend(&flag.into_iter().fold(steps, |steps, flag| steps.with(flag, &flags))).unwrap();
}

pub fn values<T: Element>(batch: &Batch, name: &str) -> Vec<T> {
    batch.values(name).unwrap().to_vec()
}

pub fn everything(table: &Table) -> Batch {
    table.get(&table.ids().unwrap(), None).unwrap()
}

pub fn episode_lengths(table: &Table) -> Vec<u64> {
    table.episodes().unwrap().iter().map(|episode| episode.len).collect()
}

/// The ids that turn up in many draws.
pub fn drawn_ids(sampler: &Sampler) -> Vec<u64> {
    BTreeSet::from_iter(sampler.sample(2000).unwrap().ids).into_iter().collect()
}

/// Draws many samples, and returns the first that starts at `id` as a row of each array.
pub fn sample_at(sampler: &Sampler, id: u64) -> (Batch, usize) {
    let batch = sampler.sample(500).unwrap();
    let row = batch.ids.iter().position(|&drawn| drawn == id).unwrap();
    (batch, row)
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: replaydb::Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rand::rngs::SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// Writes `rows` rows of `width` bytes that do not compress, each the noise of its own id.
pub fn write_noise(table: &Table, first_id: u64, rows: u64, width: usize) {
    let bytes: Vec<u8> = (first_id..first_id + rows).flat_map(|id| noise(id, width)).collect();
    let value = Value::from(&bytes).with_shape(&[rows as usize, width]);
    assert_eq!(table.extend(&Steps::new().with("noise", value)).unwrap().start, first_id);
}

#[track_caller]
pub fn assert_is_noise(batch: &Batch, width: usize) {
    for (&id, row) in batch.ids.iter().zip(batch.values::<u8>("noise").unwrap().chunks(width)) {
        assert!(row == noise(id, width), "step {id} is not what was written");
    }
}

/// Arrays as a name, a NumPy type, a shape and bytes.
pub fn write_npz(path: &Path, arrays: &[(&str, &str, &[u64], &[u8])]) {
    let mut zip = zip::ZipWriter::new(File::create(path).unwrap());
    for (name, kind, shape, bytes) in arrays {
        let stored = zip::write::SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored);
        zip.start_file(format!("{name}.npy"), stored).unwrap();
        let header = npyz::WriteOptions::new_header_only();
        let header = header.dtype(npyz::DType::Plain(kind.parse().unwrap())).shape(shape);
        header.writer(&mut zip).write_header_only().unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap();
}

/// The seeds in the environment variable `name`, as `first..end`, or else the first few.
pub fn seeds(name: &str, few: u64) -> std::ops::Range<u64> {
    let Ok(given) = std::env::var(name) else { return 0..few };
    let (first, end) = given.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}
