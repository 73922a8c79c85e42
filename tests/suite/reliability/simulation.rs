//! One seed drives a workload, the faults of its disk, and crashes at any call.

use std::collections::BTreeMap;
use std::fs;

use parking_lot::Mutex;
use rand::RngExt;
use rand::seq::IndexedRandom;
use replaydb::{ErrorKind, OpenOptions, RecoveryOptions, Result, testing};

use super::disk::{Disk, Fault};
use super::workload::{History, Operation, Workload};
use super::world::{Open, World, are};
use crate::support::*;

const CRASHES_PER_SEED: u64 = 20;

/// A fault comes within so many calls, which nearly every run of the operation stays below.
fn horizon(operation: &str) -> u64 {
    match operation {
        "compact" => 1000,
        "restore" | "open" => 320,
        "import" | "checkpoint" => 180,
        _ => 80,
    }
}

struct Simulation {
    scratch: Scratch,
    options: OpenOptions,
    disk: Disk,
    workload: Workload,
    history: History,
    open: Option<Open>,
    /// How often each kind of fault has met each kind of operation.
    counts: BTreeMap<String, u64>,
    /// Whether two commits have looked the same, so that the model may go on from the wrong one.
    is_ambiguous: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let scratch = Scratch::new();
        let workload = Workload::new(seed, &scratch.file(""), 1);
        // Without a cache there is no thread to fill it, so the disk's calls come in one order.
        let options = options().threads(1).cache_bytes(0);
        let history = History::at(Open::create(&scratch.path(), &options, workload.capacities));
        fs::copy(scratch.path(), scratch.file("twin")).unwrap();
        let disk = Disk::over(&scratch.path());
        let open = Some(Open::writer(&scratch.path(), &options).unwrap());
        Self {
            scratch,
            options,
            disk,
            workload,
            history,
            open,
            counts: BTreeMap::new(),
            is_ambiguous: false,
        }
    }

    fn count(&mut self, what: String) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn arm(&mut self, operation: &str) -> Fault {
        use Fault::*;
        let random = &mut self.workload.random;
        let fault =
            *[Once, Once, OneRead, Full, ReadOnly, Dead, Dead, Dead].choose(random).unwrap();
        let horizon = horizon(operation) / if fault == OneRead { 2 } else { 1 };
        // Most runs of an operation are far shorter than the longest.
        let horizon = horizon >> random.random_range(0..3);
        let mut state = self.disk.state();
        (state.fault, state.failed_calls) = (Some((fault, random.random_range(0..horizon))), 0);
        fault
    }

    /// Runs an operation, and notes whether it has made calls that no fault can meet.
    fn measure<T>(
        &mut self,
        operation: &str,
        run: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let before = self.disk.state().calls;
        let outcome = run(self)?;
        let calls = self.disk.state().calls - before;
        self.count(format!("runs of {operation}"));
        if calls > horizon(operation) {
            self.count(format!("overruns of {operation}"));
        }
        Ok(outcome)
    }

    /// Works until an operation fails, and returns it.
    fn work_until_failure(&mut self) -> (Fault, Operation) {
        loop {
            let operation = self.workload.next(&self.history.memory);
            let fault = self.workload.random.random_bool(0.5).then(|| self.arm(operation.name()));
            let run = |own: &mut Self| own.history.run(&operation, own.open.as_ref().unwrap());
            let outcome = self.measure(operation.name(), run);
            let Err(error) = outcome else {
                self.disk.state().fault = None;
                continue;
            };
            assert!(self.disk.state().failed_calls > 0, "{}: {error}", operation.name());
            assert_eq!(error.kind(), ErrorKind::Io, "{error}");
            self.count(format!("{:?} in {}", fault.unwrap(), operation.name()));
            return (fault.unwrap(), operation);
        }
    }

    /// Examines a copy of the file as it is now, and returns which of `candidates` it holds.
    fn examine(&mut self, candidates: &[World]) -> World {
        let (path, options) =
            (self.scratch.file("twin"), self.options.clone().cache_bytes(1 << 30));
        let _twin = Disk::at(&path, self.disk.state().visible.clone());
        let findings = replaydb::verify(&path, RecoveryOptions::new()).unwrap();
        assert_eq!(findings.damage, []);
        let read = Open::reader(&path, &options).unwrap().see().unwrap();

        let open = Open::writer(&path, &options).unwrap();
        let fitting = open.identify(candidates).unwrap();
        self.is_ambiguous |= fitting.iter().any(|world| *world != fitting[0]);
        let world =
            *fitting.first().expect("it is at neither the last commit nor the one in flight");
        assert!(are(&read, &world.tables), "a reader and a writer disagree");
        open.db.checkpoint("any write frees what a crash has left", b"").unwrap();
        open.db.close().unwrap();
        assert_eq!(testing::unneeded_blobs(&path).unwrap(), 0);

        world.clone()
    }

    /// Goes on with the same handle once the disk works again. Nothing at all may be lost.
    fn carry_on(&mut self, fault: Fault, failed: &Operation) {
        let (open, mut after) = (self.open.as_ref().unwrap(), self.history.memory.clone());
        if !failed.commits(&after, &after).is_empty() {
            failed.apply(&mut after);
        }
        let candidates = [self.history.memory.clone(), after];
        if matches!(fault, Fault::Full | Fault::ReadOnly) {
            let tables = open.tables.iter();
            let seen: Vec<_> = tables.map(|t| super::world::Seen::of(t, None).unwrap()).collect();
            assert!(candidates.iter().any(|world| are(&seen, &world.tables)), "unreadable");
            // Another attempt may fail as well, and must do no harm.
            let _ = open.db.commit();
        }
        self.disk.state().fault = None;
        // Whether or not it has taken effect, doing it again must come to the same.
        let is_repeated = matches!(failed.name(), "restore" | "checkpoint");
        match if is_repeated { failed } else { &Operation::Commit }.run(open) {
            Ok(_) => {
                self.history = History::at(self.examine(&candidates[usize::from(is_repeated)..]))
            }
            // A restore that could read neither the checkpoint nor what it had just committed.
            Err(error) if failed.name() == "restore" && fault == Fault::Dead => {
                assert!(error.to_string().contains("reopen"), "{error}");
                self.crash(self.history.candidates(failed));
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn crash(&mut self, candidates: Vec<World>) {
        let path = self.scratch.path();
        loop {
            self.disk.state().fault = Some((Fault::Dead, 0));
            self.open = None;
            let loses_power = self.workload.random.random_bool(0.75);
            if loses_power {
                self.disk.state().lose_power(&mut self.workload.random);
            }
            self.count(if loses_power { "power losses" } else { "kills" }.into());
            let world = self.examine(&candidates);
            // The next crash may come while it is being opened.
            self.disk.state().fault = None;
            if self.workload.random.random_bool(0.15) {
                self.arm("open");
            }
            let opened = self.measure("open", |own| Open::writer(&path, &own.options));
            self.disk.state().fault = None;
            match opened {
                Ok(open) => return (self.open, self.history) = (Some(open), History::at(world)),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Io, "{error}"),
            }
            self.count("faults in open".into());
        }
    }

    fn crashes(&self) -> u64 {
        ["power losses", "kills"].iter().filter_map(|&kind| self.counts.get(kind)).sum()
    }

    fn step(&mut self) {
        let (fault, failed) = self.work_until_failure();
        let candidates = self.history.candidates(&failed);
        if self.workload.random.random_bool(if fault == Fault::Dead { 0.95 } else { 0.3 }) {
            return self.crash(candidates);
        }
        self.carry_on(fault, &failed);
        self.count("went on without reopening".into());
        match self.workload.random.random_range(0..4) {
            _ if self.is_ambiguous => {}
            // What has just been acknowledged must survive.
            0 => self.crash(vec![self.history.durable.clone()]),
            1 => {
                let change = self.workload.change(&self.history.memory);
                self.history.run(&change, self.open.as_ref().unwrap()).unwrap();
                self.arm("commit");
                let is_closed = self.open.as_ref().unwrap().db.close().is_ok();
                let candidates = self.history.candidates(&Operation::Commit);
                self.crash(candidates[usize::from(is_closed)..].into());
            }
            _ => {}
        }
    }
}

/// Returns the counts of every file that it took.
fn simulate(seed: u64) -> Vec<(String, u64)> {
    let (mut crashes, mut restarts, mut counts) = (0, 0, Vec::new());
    while crashes < CRASHES_PER_SEED {
        let mut simulation = Simulation::new(restarts << 32 | seed);
        while crashes + simulation.crashes() < CRASHES_PER_SEED && !simulation.is_ambiguous {
            simulation.step();
        }
        (crashes, restarts) = (crashes + simulation.crashes(), restarts + 1);
        simulation.count("files".into());
        counts.extend(simulation.counts);
    }
    counts
}

#[test]
fn no_fault_or_crash_loses_what_was_acknowledged() {
    let (waiting, counts) =
        (Mutex::new(seeds("REPLAYDB_CRASH_SEEDS", 20)), Mutex::new(BTreeMap::new()));
    let work = || {
        for seed in std::iter::from_fn(|| waiting.lock().next()) {
            let Ok(found) = std::panic::catch_unwind(|| simulate(seed)) else {
                *waiting.lock() = 0..0;
                panic!("seed {seed} has failed");
            };
            println!("seed {seed}");
            found
                .into_iter()
                .for_each(|(what, count)| *counts.lock().entry(what).or_insert(0) += count);
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get())
            .for_each(|_| _ = scope.spawn(work));
    });
    let counts = counts.into_inner();
    println!("{counts:#?}");
    for (what, runs) in counts.iter().filter(|(what, _)| what.starts_with("runs of")) {
        let overruns = counts.get(&format!("over{what}")).unwrap_or(&0);
        assert!(*overruns <= 1 + runs / 10, "the horizon is too near for {overruns} {what}");
    }
}

#[test]
fn opening_after_a_crash_reads_a_small_part_of_the_file() {
    let scratch = Scratch::new();
    drop(scratch.open());
    let disk = Disk::over(&scratch.path());
    let db = scratch.open();
    write_noise(&ring(&db, 100_000), 0, 16_000, 4000);
    for compacts in [false, true] {
        db.commit().unwrap();
        if compacts {
            db.compact(replaydb::CompactOptions::new()).unwrap();
        }
        fs::write(scratch.file("twin"), "not read").unwrap();
        let twin = Disk::at(&scratch.file("twin"), disk.state().visible.clone());
        for read_only in [true, false] {
            let db = options().read_only(read_only).open(scratch.file("twin")).unwrap();
            assert_eq!(db.table("default").unwrap().len().unwrap(), 16_000);
        }
        let read = twin.state().read_bytes;
        assert!(read < 64_000_000 / 50, "two opens read {read} bytes");
    }
}

#[test]
fn threads_go_on_sampling_while_one_commit_after_another_fails() {
    let scratch = Scratch::new();
    drop(scratch.open());
    let disk = Disk::over(&scratch.path());
    let db = options().cache_bytes(0).open(scratch.path()).unwrap();
    let table = ring(&db, 10_000);
    write_noise(&table, 0, 2000, 1000);
    db.commit().unwrap();
    write_noise(&table, 2000, 300, 1000);
    disk.state().fault = Some((Fault::Full, 0));
    let sample = || {
        let sampler = table.sampler(seeded()).unwrap();
        (0..1000).for_each(|_| assert_is_noise(&sampler.sample(8).unwrap(), 1000));
    };
    std::thread::scope(|scope| {
        let samplers = [scope.spawn(sample), scope.spawn(sample)];
        while !samplers.iter().all(|sampler| sampler.is_finished()) {
            assert_fails(db.commit(), ErrorKind::Io, &["cannot write"]);
        }
    });
}

#[test]
fn the_commit_that_a_writer_finds_after_a_kill_survives_a_power_loss() {
    for (calls, seed) in (0..20).flat_map(|calls| (0..3).map(move |seed| (calls, seed))) {
        let scratch = Scratch::new();
        drop(scratch.open());
        let (disk, db) = (Disk::over(&scratch.path()), scratch.open());
        write_noise(&ring(&db, 100), 0, 10, 100);
        disk.state().fault = Some((Fault::Dead, calls));
        drop(db);
        disk.state().fault = None;
        let db = scratch.open();
        let found = ring(&db, 100).len().unwrap();
        disk.state().fault = Some((Fault::Dead, 0));
        drop(db);
        disk.state().lose_power(&mut rand::SeedableRng::seed_from_u64(seed));
        disk.state().fault = None;
        assert_eq!(ring(&scratch.open(), 100).len().unwrap(), found, "after {calls} calls");
    }
}
