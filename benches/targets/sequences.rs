//! What imitation learning and world models ask for.

use std::path::Path;

use rand::{Rng, SeedableRng};
use replaydb::{Batch, Database, Sampler, SamplerOptions, Steps, TableOptions, Value};

use crate::Outcome;
use crate::measure::{Target, alternate, ensure, report_bytes, report_times, time};

const EPISODE: usize = 400;
const JOINTS: usize = 14;
const CHUNK: usize = 100;
const STATE_BYTES: usize = 1024;

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rand::rngs::SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// Each joint's value is its step's id.
fn check_chunks(batch: &Batch) -> Outcome {
    let actions = batch.values::<f32>("action")?.chunks(JOINTS).map(|action| action[0] as usize);
    let chunk = |&id: &u64| {
        (0..CHUNK)
            .map(move |t| (id as usize + t).min(id as usize / EPISODE * EPISODE + EPISODE - 1))
    };
    ensure(actions.eq(batch.ids.iter().flat_map(chunk)), "the action chunks")
}

pub fn windows(folder: &Path) -> Outcome {
    for (cameras, side, episodes) in [(1, 64, 50), (2, 96, 25), (2, 224, 5)] {
        let table = Database::open(folder.join(side.to_string()))?.table("default")?;
        for episode in 0..episodes {
            let frames = noise(episode as u64, EPISODE * side * side * 3);
            let joints: Vec<f32> =
                (0..EPISODE * JOINTS).map(|i| (episode * EPISODE + i / JOINTS) as f32).collect();
            let joints = Value::from(&joints).with_shape(&[EPISODE, JOINTS]);
            let steps =
                Steps::new().with("observation/joints", joints.clone()).with("action", joints);
            let names = ["observation/top", "observation/wrist"].into_iter().take(cameras);
            let frames = Value::from(&frames).with_shape(&[EPISODE, side, side, 3]);
            table.extend(&names.fold(steps, |steps, name| steps.with(name, frames.clone())))?;
            table.end_episode(0, None)?;
        }
        let options = || SamplerOptions::new().seed(0).fields(["observation", "action"]);
        let single = table.sampler(options())?;
        let chunks = table
            .sampler(options().window("observation", [0]).window("action", 0..CHUNK as i64))?;
        let transitions = table.sampler(SamplerOptions::new().seed(0))?;
        let batches = |sampler: &Sampler| time(100, || Ok(sampler.sample(64)?));
        let [chunked, alone, paired] =
            alternate([&mut || batches(&chunks), &mut || batches(&single), &mut || {
                batches(&transitions)
            }])?;
        check_chunks(&chunks.sample(64)?)?;
        let what = format!("{cameras} x {side}x{side}: 100 actions / single steps");
        report_times(&what, [chunked, alone], Target::AtMost(1.5));
        report_times(
            "  / single steps with their next observations",
            [chunked, paired],
            Target::AtMost(1.5),
        );
    }
    Ok(())
}

pub fn state(folder: &Path) -> Outcome {
    const STEPS: usize = 100_000;
    const ROUNDS: u64 = 10_000;
    let (path, zeros) = (folder.join("db"), vec![0u8; STEPS * STATE_BYTES]);
    let db = Database::open(&path)?;
    let table = db.table_with("default", TableOptions::new().mutable(["state"]))?;
    table.extend(
        &Steps::new().with("state", Value::from(&zeros).with_shape(&[STEPS, STATE_BYTES])),
    )?;
    let sampler =
        table.sampler(SamplerOptions::new().seed(0).slice_length(64).across_episodes(true))?;
    let (mut states, mut sizes) = (noise(0, 16 * 64 * STATE_BYTES), Vec::new());
    let round = time(ROUNDS as u32, || {
        let ids = sampler.sample(16)?.step_ids.unwrap_or_default();
        states
            .chunks_mut(STATE_BYTES)
            .zip(&ids)
            .for_each(|(state, id)| state[..8].copy_from_slice(&id.to_le_bytes()));
        let values = Value::from(&states).with_shape(&[ids.len(), STATE_BYTES]);
        table.update(&ids, &Steps::new().with("state", values))?;
        sizes.push([db.disk_bytes()?, path.metadata()?.len()]);
        Ok(())
    })?;
    let batch = sampler.sample(16)?;
    let owners =
        batch.values::<u8>("state")?.chunks(STATE_BYTES).zip(batch.step_ids.iter().flatten());
    ensure(owners.into_iter().all(|(state, id)| state[..8] == id.to_le_bytes()), "the states")?;
    let peak =
        |sizes: &[[u64; 2]], kind: usize| sizes.iter().map(|size| size[kind]).max().unwrap_or(0);
    let (early, late) = sizes.split_at(sizes.len() / 2);
    report_bytes(
        "disk: peak of the second half / of the first",
        [peak(late, 0), peak(early, 0)],
        Target::AtMost(1.1),
    );
    report_bytes(
        "peak disk / the live states",
        [peak(&sizes, 0), zeros.len() as u64],
        Target::None,
    );
    report_bytes(
        "peak file length / the live states",
        [peak(&sizes, 1), zeros.len() as u64],
        Target::None,
    );
    let sampling = time(1000, || Ok(sampler.sample(16)?))?;
    report_times("a round / only sampling", [round, sampling], Target::None);
    Ok(())
}
