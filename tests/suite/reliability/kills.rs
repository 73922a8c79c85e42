//! `kill -9` of a real writer, on a real file, while other processes read it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::RecoveryOptions;

use super::steps;
use super::workload::{History, Workload};
use super::world::{Open, are, unless_empty};
use crate::other::{Other, role};
use crate::support::*;

const TARGETS: [&str; 6] = ["import", "commit", "checkpoint", "restore", "compact", "edit"];
const SCALE: usize = 4;

/// The other processes find the seed in the file's name.
fn start(path: &Path) -> Workload {
    let seed = path.extension().unwrap().to_str().unwrap().parse().unwrap();
    Workload::new(seed, &path.with_file_name(""), SCALE)
}

fn write_until_killed(path: &Path) {
    let mut workload = start(path);
    let mut history = History::at(Open::create(path, &options(), workload.capacities));
    let open = Open::writer(path, &options()).unwrap();
    println!("ready");
    // The readers attach first.
    std::io::stdin().read_line(&mut String::new()).unwrap();
    for _ in 0..100_000 {
        let operation = workload.next(&history.memory);
        println!("begin {}", operation.name());
        let start = std::time::Instant::now();
        let has_acted = operation.run(&open).unwrap();
        println!("end {has_acted} after {}", start.elapsed().as_micros());
        if has_acted {
            history.acknowledge(&operation);
        }
    }
}

fn read_until(stop: &AtomicBool, reader: &Open) {
    let samplers: Vec<_> = reader.tables.iter().map(|t| t.sampler(seeded()).unwrap()).collect();
    for sampler in samplers.iter().cycle().take_while(|_| !stop.load(Relaxed)) {
        unless_empty(sampler.sample(8)).unwrap().iter().for_each(|batch| drop(steps::read(batch)));
        std::thread::sleep(Duration::from_micros(300));
    }
}

/// Kills the writer at a random point of an operation, going by how long the one before it took.
/// Returns all that the writer has said.
fn kill_during(target: &str, mut writer: Other, random: &mut StdRng) -> Vec<String> {
    let (mut lines, mut micros, begin) = (Vec::new(), 0, format!("begin {target}"));
    writer.tell("go");
    while micros == 0 || lines.last() != Some(&begin) {
        let line = writer.wait_for("");
        if lines.last() == Some(&begin) {
            micros = line.rsplit(' ').next().unwrap().parse().unwrap();
        }
        lines.push(line);
    }
    std::thread::sleep(Duration::from_micros(random.random_range(0..=micros)));
    [lines, writer.kill()].concat()
}

/// Returns the operation that the kill has met.
fn kill_and_check(seed: u64) -> &'static str {
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(seed));
    let (path, tiny) = (scratch.file(&format!("writer.{seed}")), options().cache_bytes(0));
    let mut writer = Other::start(&path);
    writer.wait_for("ready");
    // One reader is killed too, perhaps with its locks held.
    std::os::unix::fs::symlink(&path, scratch.file("reader")).unwrap();
    let mut doomed_reader = Other::start(&scratch.file("reader"));
    doomed_reader.wait_for("reading");
    let (reader, stop) = (Open::reader(&path, &tiny).unwrap(), AtomicBool::new(false));
    let lines = std::thread::scope(|scope| {
        scope.spawn(|| read_until(&stop, &reader));
        let target = TARGETS[seed as usize % TARGETS.len()];
        let killing = std::panic::AssertUnwindSafe(|| kill_during(target, writer, &mut random));
        let lines = std::panic::catch_unwind(killing);
        stop.store(true, Relaxed);
        lines.unwrap()
    });
    assert_eq!(doomed_reader.kill(), [""; 0], "the other reader has failed");

    let mut workload = start(&path);
    let model = Open::create(&scratch.file("model"), &options(), workload.capacities);
    let (mut history, mut met) = (History::at(model), "nothing");
    let mut candidates = Vec::new();
    for pair in lines.chunks(2) {
        let operation = workload.next(&history.memory);
        assert_eq!(pair[0], format!("begin {}", operation.name()));
        match pair.get(1) {
            Some(end) if end.starts_with("end true") => history.acknowledge(&operation),
            Some(_) => {}
            None => (met, candidates) = (operation.name(), history.candidates(&operation)),
        }
    }
    candidates.push(history.durable);

    let followed = reader.see().unwrap();
    assert!(candidates.iter().any(|world| are(&followed, &world.tables)));
    let before = std::fs::read(&path).unwrap();
    let read = Open::reader(&path, &tiny).unwrap().see().unwrap();
    assert_eq!(replaydb::verify(&path, RecoveryOptions::new()).unwrap().damage, []);
    assert!(std::fs::read(&path).unwrap() == before, "reading has changed the file");
    let writer = Open::writer(&path, &options()).unwrap();
    let world =
        writer.identify(&candidates).unwrap().pop().expect("something acknowledged is lost");
    assert!(are(&read, &world.tables));
    // The first reader goes on, with the new writer.
    writer.db.commit().unwrap();
    for (followed, written) in reader.see().unwrap().iter().zip(writer.see().unwrap()) {
        assert!(followed.episodes == written.episodes);
    }
    met
}

#[test]
#[cfg(unix)]
fn no_kill_loses_what_was_acknowledged_or_disturbs_a_reader() {
    match role() {
        Some(path) if path.ends_with("reader") => {
            let reader = Open::reader(&path, &options().cache_bytes(0)).unwrap();
            println!("reading");
            let stop = AtomicBool::new(false);
            return std::thread::scope(|scope| {
                scope.spawn(|| (crate::other::wait_to_be_killed(), stop.store(true, Relaxed)));
                let reading = std::panic::AssertUnwindSafe(|| read_until(&stop, &reader));
                println!("{:?}", std::panic::catch_unwind(reading));
            });
        }
        Some(path) => return write_until_killed(&path),
        None => {}
    }
    let mut counts = BTreeMap::<_, u64>::new();
    for seed in seeds("REPLAYDB_KILL_SEEDS", 18) {
        println!("seed {seed}");
        *counts.entry(kill_and_check(seed)).or_default() += 1;
    }
    println!("the kills met {counts:#?}");
}
