//! `salvage` of a file that is cut off keeps every episode that lies wholly before the cut.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{BackupOptions, Batch, Export, Import, RecoveryOptions, Steps, Table, Value};

use crate::support::*;
use crate::tags::{find, tag_of};

/// The head and redb's tree.
const FRONT: usize = 256 << 10;
/// A row is checked with the rest of its block.
const BLOCK: usize = 132;

/// Which copy of a value counts. Free space may have others.
#[derive(Clone, Copy)]
enum Counted {
    /// An import ends by moving some values towards the start.
    First,
    /// A commit writes rows again once they fill a chunk.
    Last,
}

/// Episodes of one length, all of noise.
struct Episodes {
    count: usize,
    len: usize,
    /// Of an observation and of an action.
    widths: [usize; 2],
    /// Each episode has one more than it has steps.
    observations: Vec<u8>,
    actions: Vec<u8>,
}

impl Episodes {
    fn new(count: usize, len: usize, widths: [usize; 2]) -> Self {
        let observations = noise(0, count * (len + 1) * widths[0]);
        Self { count, len, widths, observations, actions: noise(1, count * len * widths[1]) }
    }

    /// An episode's observations, next observations and actions.
    fn arrays(&self, episode: usize) -> [&[u8]; 3] {
        let ([wide, narrow], len) = (self.widths, self.len);
        let all = &self.observations[episode * (len + 1) * wide..][..(len + 1) * wide];
        [&all[..len * wide], &all[wide..], &self.actions[episode * len * narrow..][..len * narrow]]
    }

    /// The same for several, with their rewards and their flags.
    fn joined(&self, episodes: Range<usize>) -> ([Vec<u8>; 3], Vec<f32>, Vec<bool>) {
        let join = |n: usize| Vec::from_iter(episodes.clone().map(|e| self.arrays(e)[n])).concat();
        let ends = Vec::from_iter((1..=episodes.len() * self.len).map(|n| n % self.len == 0));
        ([0, 1, 2].map(join), vec![1.0; ends.len()], ends)
    }

    fn extend(&self, table: &Table, episodes: Range<usize>) {
        let (arrays, rewards, ends) = self.joined(episodes);
        let rows = |n: usize| Value::from(&arrays[n]).with_shape(&[ends.len(), self.widths[n / 2]]);
        let steps = Steps::new().with("observation", rows(0)).with("next_observation", rows(1));
        let steps = steps.with("action", rows(2)).with("reward", &rewards);
        table.extend(&steps.with("terminated", &ends)).unwrap();
    }

    fn extend_with_attributes(&self, table: &Table, episodes: Range<usize>) {
        for episode in episodes {
            self.extend(table, episode..episode + 1);
            // A chunk of the episode log then has about half of the episodes.
            let (seed, task) = (episode as i64, "stack the cubes ".repeat(7000 / self.count));
            let attributes = [("seed".into(), seed.into()), ("task".into(), task.into())];
            table.end_episode(0, Some(&attributes.into())).unwrap();
        }
    }

    fn as_npz(&self, scratch: &Scratch) -> PathBuf {
        let (arrays, rewards, ends) = self.joined(0..self.count);
        let (path, len) = (scratch.file("steps.npz"), ends.len() as u64);
        let [wide, narrow] = self.widths.map(|width| [len, width as u64]);
        write_npz(
            &path,
            &[
                ("observations", "|u1", &wide, &arrays[0]),
                ("next_observations", "|u1", &wide, &arrays[1]),
                ("actions", "|u1", &narrow, &arrays[2]),
                ("rewards", "<f4", &[len], bytemuck::cast_slice(&rewards)),
                ("terminals", "|b1", &[len], bytemuck::cast_slice(&ends)),
            ],
        );
        path
    }

    /// Each of an episode's values.
    fn values(&self, episode: usize) -> impl Iterator<Item = &[u8]> {
        let [now, next, actions] = self.arrays(episode);
        let last = &next[next.len() - self.widths[0]..];
        now.chunks(self.widths[0]).chain([last]).chain(actions.chunks(self.widths[1]))
    }

    /// Where each ends in the file, or an earlier one does. One that has reused early space still
    /// needs the episode log up to it.
    fn ends_in(&self, file: &[u8], copy: Counted) -> Vec<usize> {
        let starts = find(file, (0..self.count).flat_map(|e| self.values(e)).map(tag_of));
        let end = |value: &[u8]| starts[&tag_of(value)][copy as usize] + value.len();
        let mut furthest = 0;
        let end_of = |episode| {
            furthest = self.values(episode).map(end).fold(furthest, usize::max);
            furthest
        };
        (0..self.count).map(end_of).collect()
    }

    fn is(&self, episode: usize, batch: &Batch) -> bool {
        let names = ["observation", "next_observation", "action"];
        names.map(|name| batch.values::<u8>(name).unwrap()) == self.arrays(episode)
    }

    /// Which are left in `file`.
    fn salvaged(&self, file: &[u8]) -> Vec<usize> {
        let scratch = Scratch::new();
        fs::write(scratch.file("cut"), file).unwrap();
        replaydb::salvage(scratch.file("cut"), scratch.path(), RecoveryOptions::new()).unwrap();
        let table = options().read_only(true).open(scratch.path()).unwrap().table("t").unwrap();
        let ids = table.episodes().unwrap().into_iter().map(|episode| episode.id as usize);
        let is_right = |&id: &usize| self.is(id, &table.episode(id as u64, None).unwrap());
        ids.inspect(|id| assert!(is_right(id), "episode {id} is wrong")).collect()
    }

    fn check(&self, name: &str, path: &Path, copy: Counted, seed: u64) {
        let (mut file, mut random) = (fs::read(path).unwrap(), StdRng::seed_from_u64(seed));
        let (ends, mut failures) = (self.ends_in(&file, copy), Vec::new());
        for share in [0.3, 0.5, 0.9, random.random_range(0.1..1.0), random.random_range(0.9..1.0)] {
            let cut = (file.len() as f64 * share) as usize;
            let before = Vec::from_iter((0..self.count).filter(|&e| ends[e] + BLOCK <= cut));
            let kept = self.salvaged(&file[..cut]);
            let [share_before, share_kept] = [&before, &kept].map(|e| 100 * e.len() / self.count);
            println!(
                "{name}: {share:.2} of {} has {share_before}%, {share_kept}% kept",
                file.len()
            );
            let lost = before.iter().filter(|episode| kept.binary_search(episode).is_err()).count();
            if lost > 0 {
                failures.push(format!("{lost} episodes before byte {cut} are lost"));
            }
            // The claim would also hold for a layout that ends every episode at the file's end.
            if (share_before as f64) < 100.0 * share - 20.0 {
                failures.push(format!("only {share_before}% lie before byte {cut}"));
            }
        }
        assert_eq!(failures, [""; 0], "{name}, seed {seed}");
        file[..FRONT].fill(0);
        assert_eq!(self.salvaged(&file).len(), self.count, "{name}, seed {seed}, with no front");
    }
}

/// Later seeds have larger files.
fn for_each_seed(check: impl Fn(&Scratch, usize, u64)) {
    seeds("REPLAYDB_CUT_SEEDS", 1)
        .for_each(|seed| check(&Scratch::new(), 1 + seed as usize % 4 * 7, seed));
}

fn import(scratch: &Scratch, source: PathBuf) {
    scratch.open().import("t", Import::new([source])).unwrap();
}

#[test]
fn an_import_of_long_episodes() {
    for_each_seed(|scratch, scale, seed| {
        let episodes = Episodes::new(30 * scale, 1000, [68, 24]);
        import(scratch, episodes.as_npz(scratch));
        episodes.check("long episodes", &scratch.path(), Counted::First, seed);
    });
}

#[test]
fn an_import_of_short_episodes_with_attributes() {
    for_each_seed(|scratch, scale, seed| {
        let (episodes, dataset) = (Episodes::new(300 * scale, 10, [800, 24]), scratch.file("a-v0"));
        let table = options().open(scratch.file("recorded")).unwrap().table("t").unwrap();
        episodes.extend_with_attributes(&table, 0..episodes.count);
        table.export(Export::new(&dataset).format("minari")).unwrap();
        import(scratch, dataset);
        let imported = scratch.open().table("t").unwrap().episodes().unwrap();
        assert!(imported.iter().all(|episode| episode.attributes.contains_key("seed")));
        episodes.check("short episodes", &scratch.path(), Counted::First, seed);
    });
}

#[test]
fn an_import_of_a_wide_and_a_narrow_column() {
    for_each_seed(|scratch, scale, seed| {
        let episodes = Episodes::new(50 * scale, 20, [4000, 24]);
        import(scratch, episodes.as_npz(scratch));
        episodes.check("wide and narrow", &scratch.path(), Counted::First, seed);
    });
}

#[test]
fn a_run_over_several_openings_and_its_backup() {
    for_each_seed(|scratch, scale, seed| {
        let (episodes, per_opening) = (Episodes::new(120 * scale, 10, [3000, 600]), 40 * scale);
        for opening in 0..3 {
            let db = scratch.open();
            for first in (0..per_opening).step_by(4).map(|first| opening * per_opening + first) {
                episodes.extend_with_attributes(&db.table("t").unwrap(), first..first + 4);
                db.commit().unwrap();
            }
        }
        scratch.open().backup(scratch.file("copy"), BackupOptions::new()).unwrap();
        episodes.check("a backup", &scratch.file("copy"), Counted::First, seed);
        episodes.check("a run", &scratch.path(), Counted::Last, seed);
    });
}

#[test]
fn one_large_extend() {
    for_each_seed(|scratch, scale, seed| {
        let episodes = Episodes::new(120 * scale, 50, [600, 24]);
        episodes.extend(&scratch.open().table("t").unwrap(), 0..episodes.count);
        episodes.check("one extend", &scratch.path(), Counted::First, seed);
    });
}
