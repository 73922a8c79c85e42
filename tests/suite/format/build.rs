//! The calls that made the fixtures. Between them they use everything that a file can store.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use replaydb::remote::{Client, ServeOptions, Server};
use replaydb::{
    Attributes, Autoreset, DType, Database, DefaultPriority, Import, ImportProgress,
    OnDiscontinuity, RateLimiter, RecoveryOptions, Remover, RestoreOptions, Sampler,
    SamplerOptions, Step, Steps, Strategy, Table, TableOptions, Value,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{options, write_npz};

/// Noise that no upgrade of `rand` changes.
fn fixed_noise(seed: u64, len: usize) -> Vec<u8> {
    (0..len as u64).map(|index| xxh3_64(&(seed << 32 | index).to_le_bytes()) as u8).collect()
}

pub fn samplers(table: &Table) -> Vec<Sampler> {
    let sampler = |(name, strategy)| {
        table.sampler(SamplerOptions::named(name).strategy(strategy).seed(7)).unwrap()
    };
    let all = [("u", Strategy::Uniform), ("p", Strategy::Prioritized), ("s", Strategy::Shuffled)];
    all.into_iter().filter(|_| !table.is_empty().unwrap()).map(sampler).collect()
}

pub fn dataset(folder: &Path, seed: u64) -> PathBuf {
    let (path, rows) = (folder.join(format!("{seed}.npz")), fixed_noise(seed, 41));
    let terminals = Vec::from_iter((0..40).map(|row| u8::from(row % 15 == 14)));
    write_npz(
        &path,
        &[
            ("observations", "|u1", &[40], &rows[..40]),
            ("next_observations", "|u1", &[40], &rows[1..]),
            ("actions", "|i1", &[40], &rows[1..]),
            ("rewards", "|u1", &[40], &rows[..40]),
            ("terminals", "|b1", &[40], &terminals),
        ],
    );
    path
}

/// Every type, and every kind of attribute.
fn types(db: &Database) {
    let table = db.table("types").unwrap();
    let names =
        "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64";
    for (step, text) in (0..).zip(["", "é", "three"]) {
        let bytes = fixed_noise(step, 48);
        let typed = |all: Step<'static>, name: &'static str| {
            let dtype = DType::from_name(name).unwrap();
            let bytes = bytes[..6 * dtype.size().unwrap()].to_vec().leak();
            all.with(name, Value::from_raw(dtype, &[2, 3], bytes))
        };
        let all = names.split(' ').fold(Step::new(), typed).with("bool", step == 1);
        let empty = Value::from_raw(DType::F32, &[0], &[]);
        table
            .add(&all.with("text", text).with("bytes", Value::bytes(&bytes)).with("empty", empty))
            .unwrap();
    }
    let attributes = Attributes::from([
        ("bool".into(), true.into()),
        ("int".into(), u64::MAX.into()),
        ("float".into(), 0.5.into()),
        ("text".into(), "é".into()),
        ("bytes".into(), vec![0, 255].into()),
    ]);
    table.end_episode(0, Some(&attributes)).unwrap();
}

/// Sealed chunks in each encoding, with mutable fields of fixed and of any length.
fn chunks(db: &Database) {
    let table = db.table_with("chunks", TableOptions::new().mutable(["state", "note"])).unwrap();
    for step in 0..140u64 {
        let frame = |mut frame: Vec<u8>| {
            frame[step as usize] ^= 1;
            frame
        };
        let (noisy, flat) = (frame(fixed_noise(0, 8000)), frame(vec![3; 600]));
        let (raw, note) = (fixed_noise(step, 500), "n".repeat(2000 + step as usize));
        let all =
            Step::new().with("noisy frame", &noisy).with("flat frame", &flat).with("raw", &raw);
        table.add(&all.with("state", &[step; 60]).with("note", &*note)).unwrap();
        if step % 4 == 0 {
            let (ids, notes) = ([table.ids().unwrap()[step as usize / 2]], [step.to_string()]);
            let state = [!step; 60];
            let values = Steps::new().with("state", Value::from(&state).with_shape(&[1, 60]));
            table.update(&ids, &values.with("note", Value::texts(&notes))).unwrap();
        }
    }
}

/// A ring that has turned over, so that its episode log starts with a restatement.
fn ring(db: &Database) {
    let settings = TableOptions::new().capacity(300).default_priority(DefaultPriority::LargestLive);
    let table = db.table_with("ring", settings.on_discontinuity(OnDiscontinuity::Split)).unwrap();
    for step in 0..3000u32 {
        let now = (step / 3) as u8;
        let next = if step % 50 == 7 { 0 } else { now.wrapping_add(1) };
        let all = Step::new().with("observation", now).with("next_observation", next);
        let all = all.with("terminated", step % 41 == 0).with("truncated", step % 53 == 0);
        table.add(&all.stream(step % 3).priority((3000 - step) as f32)).unwrap();
    }
    table.discard_episode(1).unwrap();
    db.commit().unwrap();
    table.update_priorities(&table.ids().unwrap()[5..9], &[0.0, 9.0, 0.25, 500.0]).unwrap();
}

/// The second environment ends at every tenth step, and is then due a filler.
pub fn step_vector(table: &Table, time: i32) {
    let (now, next, ends) = ([time; 2], [time + 1; 2], [false, time % 10 == 9]);
    let steps = Steps::new().with("observation", &now).with("next_observation", &next);
    table.add_vector(&steps.with("terminated", &ends), Autoreset::NextStep, None).unwrap();
}

/// A database that has lost one episode to damage, which leaves a gap among the final values.
fn salvaged(path: &Path) {
    let (damaged, lost) = (path.with_extension("damaged"), fixed_noise(1, 100));
    let db = options().open(&damaged).unwrap();
    for episode in 0..3 {
        let (now, next) = (fixed_noise(episode, 100), fixed_noise(episode + 10, 100));
        let step = Step::new().with("observation", &now).with("next_observation", &next);
        db.table("salvaged").unwrap().add(&step.with("truncated", true)).unwrap();
        db.commit().unwrap();
    }
    db.close().unwrap();
    let mut bytes = fs::read(&damaged).unwrap();
    while let Some(position) = bytes.windows(lost.len()).position(|window| window == lost) {
        bytes[position] ^= 1;
    }
    fs::write(&damaged, bytes).unwrap();
    assert_eq!(replaydb::salvage(damaged, path, RecoveryOptions::new()).unwrap().episodes, 2);
}

/// Frames as JPEG, as PNG and as pixels.
fn images(db: &Database) {
    let import = Import::new(["tests/fixtures/datasets/rlds-old"]).max_episodes(1);
    db.import("images", import.fields(["observation/jpeg", "observation/png"])).unwrap();
    let (jpeg, png) = (fixed_noise(0, 24 * 32 * 3), fixed_noise(1, 16 * 20 * 3));
    let step = Step::new().with("observation/jpeg", Value::from(&jpeg).with_shape(&[24, 32, 3]));
    let step = step.with("observation/png", Value::from(&png).with_shape(&[16, 20, 3]));
    db.table("images").unwrap().add(&step).unwrap();
}

/// A table that has been repacked and has lost steps since, and that a server's client has written.
fn scattered(db: &Database, path: &Path) {
    let settings = TableOptions::new().capacity(40).remover(Remover::MinHeap).max_times_sampled(90);
    let table =
        db.table_with("scattered", settings.rate_limiter(RateLimiter::min_size(2))).unwrap();
    for (step, priority) in (0..700u32).zip(fixed_noise(3, 700)) {
        let all = Step::new().with("observation", step / 2).with("next_observation", step / 2 + 1);
        let all = all.with("terminated", step % 23 == 0).stream(step % 2);
        table.add(&all.priority((priority % 8).into())).unwrap();
    }
    let socket = format!("unix:{}", path.with_extension("socket").display());
    let server = Server::start(path, options(), ServeOptions::new().listen(socket)).unwrap();
    let client = Client::connect(server.address()).unwrap();
    let step = Step::new().with("observation", 0u32).with("next_observation", 1u32);
    client.table("scattered").unwrap().add(&step.priority(9.0)).unwrap();
    client.commit().and_then(|()| server.stop()).unwrap();
}

pub fn unfinished_import<'a>(folder: &Path) -> Import<'a> {
    Import::new([dataset(folder, 2)]).priority("rewards")
}

pub fn build(path: &Path, source: &Path) {
    let (folder, live) = (path.parent().unwrap(), path.with_extension("live"));
    options().open(source).unwrap().import("default", Import::new([dataset(folder, 0)])).unwrap();
    salvaged(&live);
    let db = options().open(&live).unwrap();
    db.table("without a schema").unwrap();
    db.resume().unwrap();
    scattered(&db, &live);
    [types, chunks, ring, images].iter().for_each(|fill| fill(&db));
    (0..50).for_each(|time| step_vector(&db.table("vector").unwrap(), time));
    db.import("imported", Import::new([dataset(folder, 1)])).unwrap();
    let attached = db.attach(source, "default", "attached").unwrap();
    attached.update_priorities(&attached.ids().unwrap()[3..4], &[20.0]).unwrap();
    let draw = |beta| {
        for sampler in db.tables().unwrap().iter().flat_map(samplers) {
            // Only the prioritized one takes it.
            drop(sampler.set_beta(beta));
            sampler.sample(5).unwrap();
        }
    };
    draw(0.6);
    db.checkpoint("late", &fixed_noise(0, 21_000)).unwrap();

    db.table("types").unwrap().clear().unwrap();
    db.restore_with(&RestoreOptions::named("late").tables(["types"])).unwrap();
    draw(0.9);
    let stop = |progress| match progress {
        ImportProgress::Importing { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    db.import("unfinished", unfinished_import(folder).on_progress(stop)).unwrap_err();
    db.commit().unwrap();
    // As a kill leaves it.
    fs::copy(live, path).unwrap();
}
