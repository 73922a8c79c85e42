//! Peak resident memory, each time of a fresh process, against the bound: the cache budget, plus
//! 64 MiB, plus 32 bytes a step and 64 an episode.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use replaydb::{Database, Import, Step, TableOptions};

use crate::measure::{Target, report_bytes};
use crate::sampling::{learner, sample_and_update};
use crate::vectors::{self, Columns, EPISODE, STEPS};
use crate::{Outcome, frames, import};

pub const CHILD_FLAG: &str = "--measure-memory-of";
const CACHE_BYTES: u64 = 32 << 20;
const LARGE_STEPS: u64 = 10 * STEPS;
const STREAMS: u64 = 256;

pub fn run(folder: &Path) -> Outcome {
    let [ordered, shuffled] = ["ordered.hdf5", "shuffled.hdf5"].map(|name| folder.join(name));
    import::write_hdf5(&ordered, &Columns::generate(0..STEPS))?;
    import::write_hdf5(&shuffled, &Columns::generate((0..STEPS).map(|row| row * 7919 % STEPS)))?;
    let report = |what: &str, arguments: &[&OsStr], steps: u64, episodes: u64| -> Outcome {
        let bound = CACHE_BYTES + (64 << 20) + 32 * steps + 64 * episodes;
        report_bytes(&format!("{what} / bound"), [peak_of(arguments)?, bound], Target::AtMost(1.0));
        Ok(())
    };
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| folder.join(name).into_os_string());
    let (import, train): (&OsStr, &OsStr) = ("import".as_ref(), "train".as_ref());
    report("importing 1M steps", &[import, &d, ordered.as_ref()], STEPS, STEPS / EPISODE)?;
    let ten_files = [&[import, &*a][..], &[ordered.as_os_str(); 10][..]].concat();
    report("importing 10M steps", &ten_files, LARGE_STEPS, LARGE_STEPS / EPISODE)?;
    report("training on them", &[train, &a], LARGE_STEPS, LARGE_STEPS / EPISODE)?;
    report("importing 1M shuffled steps", &[import, &b, shuffled.as_ref()], STEPS, STEPS)?;
    report("training on them", &[train, &b], STEPS, STEPS)?;
    report("a ring of 1M on 256 streams, ten turns", &["ring".as_ref(), &c], STEPS, STEPS / EPISODE)
}

pub fn peak_of(arguments: &[&OsStr]) -> Outcome<u64> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.arg(CHILD_FLAG).args(arguments).stderr(Stdio::inherit()).output()?;
    Ok(String::from_utf8(output.stdout)?.trim().parse::<u64>()? * 1024)
}

pub fn child(arguments: &[String]) -> Outcome {
    let [work, path, sources @ ..] = arguments else { return Err("too few arguments".into()) };
    let small_cache = Database::options().cache_bytes(CACHE_BYTES as usize);
    match work.as_str() {
        "import" => {
            drop(small_cache.open(path)?.import("default", Import::new(sources).again(true))?)
        }
        "train" => train(&small_cache.open(path)?)?,
        "ring" => ring(&small_cache.open(path)?)?,
        _ => {
            let sampler = Database::open(path)?.table("default")?.sampler(frames::stacks())?;
            (0..2000).try_for_each(|_| sampler.sample(32).map(drop))?;
        }
    }
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    println!("{}", peak.ok_or("no VmHWM")?.trim_end_matches("kB"));
    Ok(())
}

fn train(db: &Database) -> Outcome {
    let sampler = db.table("default")?.sampler(learner())?;
    for round in 0..300 {
        sample_and_update(&sampler, round)?;
        match round % 100 {
            50 => db.checkpoint("a", b"")?,
            75 => drop(db.restore("a")?),
            _ => {}
        }
    }
    Ok(())
}

fn ring(db: &Database) -> Outcome {
    let table = db.table_with("default", TableOptions::new().capacity(STEPS))?;
    let sampler = table.sampler(learner())?;
    for number in 0..10 * STEPS {
        let (stream, time) = (number % STREAMS, number / STREAMS);
        let row = vectors::transition(stream * STEPS + time);
        let step = Step::new()
            .with("observation", &row.observation)
            .with("action", &row.action)
            .with("reward", row.reward)
            .with("next_observation", &row.next_observation)
            .with("truncated", row.flags[1]);
        table.add(&step.stream(stream as u32))?;
        if number % 20_000 == 0 {
            sample_and_update(&sampler, number)?;
        }
    }
    Ok(())
}
