//! Files with flipped bits, wiped sectors and missing ends give right data or an error, `verify`
//! tells which, and `salvage` keeps the rest.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use replaydb::{EndReason, Findings, OpenOptions, RecoveryOptions, RestoreOptions};

use super::harm::{Target, has_gone_back, is_deep, unless_damaged};
use super::steps;
use super::workload::{History, Operation, Workload};
use super::world::{Episode, Open, Seen, TABLES, Tables, World, are};
use crate::other::{Other, role};
use crate::support::*;

const CASES_PER_FILE: u64 = 20;
/// Only for telling a hang from slow progress.
const PATIENCE: Duration = Duration::from_secs(120);

struct Original {
    scratch: Scratch,
    workload: Workload,
    target: Target,
    /// What the file has held, and last what it holds.
    commits: Vec<World>,
}

fn settings() -> OpenOptions {
    options().threads(1)
}

impl Original {
    fn new(seed: u64) -> Self {
        let (scratch, settings) = (Scratch::new(), settings());
        let (path, mut workload) = (scratch.path(), Workload::new(seed, &scratch.file(""), 1));
        let mut history = History::at(Open::create(&path, &settings, workload.capacities));
        let (open, mut commits) = (Open::writer(&path, &settings).unwrap(), Vec::new());
        for step in 0..=60 {
            let operation =
                if step < 60 { workload.next(&history.memory) } else { Operation::Commit };
            commits.extend(history.candidates(&operation));
            history.run(&operation, &open).unwrap();
        }
        // Every other file is as a kill leaves it.
        if seed.is_multiple_of(2) {
            open.db.close().unwrap();
        }
        Self { target: Target::new(fs::read(&path).unwrap()), scratch, workload, commits }
    }

    fn world(&self) -> &World {
        self.commits.last().unwrap()
    }
}

/// The episodes that an ordinary reader can still read, by table, and whether that is all of them.
fn read(path: &Path, expected: &Tables) -> (Vec<(usize, u64)>, bool) {
    let Some(reader) = unless_damaged(Open::reader(path, &settings())) else {
        return (Vec::new(), false);
    };
    let mut readable = Vec::new();
    for (number, (table, expected)) in reader.tables.iter().zip(expected).enumerate() {
        for episode in expected.episodes() {
            if let Some(batch) = unless_damaged(table.episode(episode.id, None)) {
                assert!(steps::read(&batch) == episode.rows, "wrong data");
                readable.push((number, episode.id));
            }
        }
    }
    let seen = unless_damaged(reader.see());
    assert!(seen.as_ref().is_none_or(|seen| are(seen, expected)), "wrong data");
    (readable, seen.is_some())
}

/// Goes on working in the file, reopens it, and restores everything. Returns whether it could.
fn work(path: &Path, world: &World, workload: &mut Workload) -> bool {
    let mut history = History::at(world.clone());
    let mut attempt = || {
        let open = Open::writer(path, &settings())?;
        for _ in 0..4 {
            history.run(&workload.change(&history.memory), &open)?;
        }
        open.db.close()?;
        let candidates = [history.memory.clone()];
        assert!(!Open::writer(path, &settings())?.identify(&candidates)?.is_empty(), "wrong data");
        Ok(())
    };
    unless_damaged(attempt()).is_some()
}

/// `tables` without what the findings list as lost from them.
fn without_losses(tables: &Tables, checkpoint: Option<&String>, findings: &Findings) -> Tables {
    let mut tables = tables.clone();
    for damage in findings.damage.iter().filter(|damage| damage.checkpoint.as_ref() == checkpoint) {
        let Some(number) = TABLES.iter().position(|name| damage.table.as_deref() == Some(name))
        else {
            continue;
        };
        let model = &mut tables[number].model;
        for id in damage.episodes.iter().cloned().flatten() {
            let episode = &mut model.episodes[id as usize];
            episode.end.get_or_insert(EndReason::Cut);
            episode.steps.iter().for_each(|&step| model.steps[step].is_live = false);
        }
        if damage.causes.iter().any(|cause| cause.contains("priorities are lost")) {
            model.give_all_the_default_priority();
        }
    }
    tables
}

/// Whether each episode is one of those in some of `candidates`, but for what may be reported as lost.
fn is_among<'a>(
    seen: &Seen,
    table: usize,
    mut candidates: impl Iterator<Item = &'a Tables>,
) -> bool {
    let bare = |mut episode: Episode| {
        episode.rows.iter_mut().for_each(|row| row.state = 0);
        Episode { label: None, ..episode }
    };
    candidates.any(|tables| {
        let known: Vec<Episode> = tables[table].episodes().into_iter().map(bare).collect();
        seen.episodes.iter().all(|episode| known.contains(&bare(episode.clone())))
    })
}

/// The tables of `world`, or those of its checkpoint with this name.
fn tables_of<'a>(world: &'a World, checkpoint: Option<&String>) -> Option<&'a Tables> {
    let Some(name) = checkpoint else { return Some(&world.tables) };
    world.checkpoints.iter().find(|saved| saved.0 == *name).map(|saved| &saved.2)
}

/// Returns what became of the case.
fn check_salvage(original: &mut Original, kind: &str, findings: &Findings) -> &'static str {
    let (path, out) = (original.scratch.file("damaged.replay"), original.scratch.file("saved"));
    let _ = fs::remove_file(&out);
    assert_eq!(&replaydb::salvage(&path, &out, RecoveryOptions::new()).unwrap(), findings);
    let after = replaydb::verify(&out, RecoveryOptions::new()).unwrap();
    assert_eq!(after.damage, []);
    assert_eq!((after.steps, &after.checkpoints), (findings.steps, &findings.checkpoints));

    if is_deep(findings) {
        assert_ne!(kind, "bit", "{findings:#?}");
        let open = Open::writer(&out, &settings()).unwrap();
        let recent = if has_gone_back(findings) { usize::MAX } else { 1 };
        let commits = original.commits.iter().rev().take(recent);
        for checkpoint in [None].into_iter().chain(findings.checkpoints.iter().map(Some)) {
            let restore = |name| open.db.restore_with(&RestoreOptions::named(name).keep_open(true));
            checkpoint.map(restore).transpose().unwrap();
            for (number, table) in open.tables.iter().enumerate() {
                let seen = Seen::of(table, None).unwrap();
                let candidates = commits.clone().filter_map(|world| tables_of(world, checkpoint));
                assert!(is_among(&seen, number, candidates), "wrong data");
            }
        }
        return "salvaged in part, with both copies of a record lost";
    }
    let mut world = original.world().clone();
    world.checkpoints.retain(|checkpoint| findings.checkpoints.contains(&checkpoint.0));
    let lost_checkpoints =
        findings.damage.iter().filter(|d| d.checkpoint.is_some() && d.table.is_none());
    assert_eq!(
        world.checkpoints.len() + lost_checkpoints.count(),
        original.world().checkpoints.len()
    );
    for (name, _, tables) in &mut world.checkpoints {
        *tables = without_losses(tables, Some(name), findings);
    }
    (world.tables, world.undo) = (without_losses(&world.tables, None, findings), None);
    assert!(work(&out, &world, &mut original.workload));
    match findings.damage.iter().any(|damage| damage.table.is_some() || damage.checkpoint.is_some())
    {
        true => "salvaged in part",
        false if findings.damage.is_empty() => "harmless",
        false => "salvaged whole",
    }
}

fn check(original: &mut Original, case: u64) -> &'static str {
    let (kind, bytes) = original.target.damage(&mut StdRng::seed_from_u64(case));
    let path = original.scratch.file("damaged.replay");
    fs::write(&path, &bytes).unwrap();
    let (readable, is_all_readable) = read(&path, &original.world().tables);
    let findings = unless_damaged(replaydb::verify(&path, RecoveryOptions::new()));
    let outcome = findings.as_ref().map_or("nothing left", |f| check_salvage(original, kind, f));
    assert!(findings.is_some() || (kind != "bit" && readable.is_empty()));
    assert!(fs::read(&path).unwrap() == bytes, "reading has changed the file");

    let damage = findings.iter().flat_map(|findings| &findings.damage);
    for damage in damage.filter(|damage| damage.checkpoint.is_none()) {
        let is_listed = |&(table, id): &(usize, u64)| {
            damage.table.as_deref() == Some(TABLES[table])
                && damage.episodes.iter().any(|lost| lost.contains(&id))
        };
        assert!(!readable.iter().any(is_listed), "an intact episode is left out: {damage:?}");
    }
    original.workload.random = StdRng::seed_from_u64(case);
    let could_work = work(&path, &original.world().clone(), &mut original.workload);
    assert!(outcome != "harmless" || (is_all_readable && could_work), "verify has missed it");
    outcome
}

/// The cases run in another process, with little memory, so that aborts and hangs can be counted.
#[test]
#[cfg(target_os = "linux")]
fn damage_gives_right_data_or_an_error_and_salvage_keeps_the_rest() {
    let cases = seeds("REPLAYDB_DAMAGE_SEEDS", 300);
    if let Some(first) = role() {
        let mut original = None;
        for case in first.to_str().unwrap().parse().unwrap()..cases.end {
            original.take_if(|_| case.is_multiple_of(CASES_PER_FILE));
            let original = original.get_or_insert_with(|| Original::new(case / CASES_PER_FILE));
            println!("outcome: {}", check(original, case));
        }
        return;
    }
    let (mut counts, mut other) = (BTreeMap::<String, u64>::new(), None);
    for case in cases {
        let start = || {
            Other::start_after(
                "export MALLOC_ARENA_MAX=2; ulimit -v 2000000",
                case.to_string().as_ref(),
            )
        };
        let outcome = other.get_or_insert_with(start).wait_within("outcome: ", PATIENCE);
        let outcome = outcome.unwrap_or_else(|ending| {
            assert!(ending.code().is_none(), "case {case} has failed");
            println!("case {case} ended with {ending}");
            other = None;
            format!("ended with {ending}")
        });
        *counts.entry(outcome).or_default() += 1;
    }
    println!("{counts:#?}");
    assert!(counts.keys().all(|outcome| !outcome.starts_with("ended")));
}
