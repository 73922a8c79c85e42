//! 32 stacks of 4 frames, with next observations.
//!
//! The frames are Atari's if `benches/record_atari.py` has been run, and else the bundled ones.

use std::path::{Path, PathBuf};

use rand::RngExt;
use replaydb::{Database, Import, SamplerOptions};

use crate::measure::{Target, alternate, ensure, report_bytes, report_times, time};
use crate::{Outcome, memory};

const DEPTH: u64 = 4;

pub fn stacks() -> SamplerOptions {
    SamplerOptions::new().frame_stack(DEPTH as usize).seed(0)
}

pub fn run(folder: &Path) -> Outcome {
    let recorded = Path::new(env!("CARGO_TARGET_TMPDIR")).join("atari");
    let Ok(games) = recorded.read_dir() else {
        println!(
            "  no Atari frames (see docs/performance.md); using the bundled ones, 20 times over"
        );
        return compare("Acrobot", &vec!["datasets/acrobot-pixels.npz".into(); 20], folder);
    };
    let mut games = games.map(|game| Ok(game?.path())).collect::<Outcome<Vec<_>>>()?;
    games.sort();
    for game in games {
        compare(
            &game.file_stem().unwrap_or_default().to_string_lossy(),
            std::slice::from_ref(&game),
            folder,
        )?;
    }
    Ok(())
}

fn compare(game: &str, sources: &[PathBuf], folder: &Path) -> Outcome {
    let path = folder.join(game);
    let db = Database::open(&path)?;
    db.import("default", Import::new(sources).again(true))?;
    let table = db.table("default")?;
    let sampler = table.sampler(stacks())?;

    let all = table.get(&table.ids()?, Some(&["observation"]))?;
    let raw = all.values::<u8>("observation")?;
    let frames: Vec<&[u8]> = raw.chunks(raw.len() / all.len()).collect();
    // The bare version ignores the edges of episodes.
    let stacks_at = |ids: &[u64]| {
        let stack = |&id: &u64| frames[(id + 1 - DEPTH) as usize..=id as usize].iter().copied();
        ids.iter().flat_map(stack).collect::<Vec<_>>().concat()
    };
    let mut random = crate::bare::random();
    let mut bare = || {
        let ids = [(); 32].map(|()| random.random_range(DEPTH..frames.len() as u64 - 1));
        Ok((stacks_at(&ids), stacks_at(&ids.map(|id| id + 1))))
    };
    let times =
        alternate([&mut || time(500, || Ok(sampler.sample(32)?)), &mut || time(500, &mut bare)])?;

    let batch = sampler.sample(32)?;
    let newest = batch.values::<u8>("observation")?.chunks(frames[0].len()).skip(3).step_by(4);
    ensure(newest.eq(batch.ids.iter().map(|&id| frames[id as usize])), "replaydb's frames")?;
    let (raw, disk) = (raw.len() as u64, db.disk_bytes()?);
    db.close()?;
    let memory = memory::peak_of(&["frames".as_ref(), path.as_ref()])?;
    report_times(&format!("{game}: batch, replaydb / bare"), times, Target::None);
    report_bytes(&format!("{game}: whole process / raw frames"), [memory, raw], Target::None);
    report_bytes(&format!("{game}: disk / raw frames"), [disk, raw], Target::None);
    Ok(())
}
