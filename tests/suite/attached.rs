//! An attached table keeps the steps that it had while its source grows, and fails once they change.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use replaydb::{
    Batch, CompactOptions, Database, EpisodeInfo, ErrorKind, Export, Import, RestoreOptions,
    SamplerOptions, Selection, Step, Steps, Table, TableOptions,
};

use crate::support::*;

const STREAMS: u32 = 3;

/// A database whose streams each count up, so that any write continues its stream's episode.
struct Source {
    scratch: Scratch,
    db: Database,
    counts: [i32; STREAMS as usize + 1],
}

impl Source {
    fn new() -> Self {
        let scratch = Scratch::new();
        let db = scratch.open();
        db.table_with("default", TableOptions::new().mutable(["reward"])).unwrap();
        let mut source = Self { scratch, db, counts: [0, 100_000, 200_000, 300_000] };
        source.write(0, 5, true, true);
        source
    }

    fn table(&self) -> Table {
        self.db.table("default").unwrap()
    }

    fn write(&mut self, stream: u32, len: usize, has_next: bool, ends: bool) {
        let (table, count) = (self.table(), &mut self.counts[stream as usize]);
        for left in (0..len).rev() {
            let step = Step::new().with("observation", *count).with("action", 0).stream(stream);
            let step = step.with("reward", 1.0f32).with("terminated", ends && left == 0);
            *count += 1;
            table
                .add(&if has_next { step.with("next_observation", *count) } else { step })
                .unwrap();
        }
        // A final value must not be mistaken for the following step's.
        *count += i32::from(ends);
    }

    fn reopen(&mut self, keep_open: bool) {
        self.db.close().unwrap();
        self.db = options().keep_open(keep_open).open(self.scratch.path()).unwrap();
    }

    fn grow(&mut self, random: &mut StdRng) {
        let (stream, len) = (random.random_range(0..STREAMS), random.random_range(1..9));
        let choice = random.random_range(0..16);
        println!("choice {choice} on stream {stream}");
        match choice {
            0..7 => self.write(stream, len, random.random_bool(0.8), random.random_bool(0.3)),
            7 => self.table().end_episode(stream, None).unwrap(),
            8 => {
                let import = Import::new([self.scratch.file("more.npz")]).again(true);
                self.db.import("default", import).unwrap();
            }
            9 => {
                _ = self.table().copy_from(&self.table(), &Selection::new().episodes([0])).unwrap()
            }
            10 => {
                self.write(STREAMS, len, true, false);
                if random.random() {
                    self.db.commit().unwrap();
                }
                assert_eq!(self.table().discard_episode(STREAMS).unwrap(), len as u64);
            }
            11..13 => self.reopen(random.random()),
            13 => _ = self.table().update_priorities(&[0, 1], &[3.0, 4.0]).unwrap(),
            14 => self.db.compact(CompactOptions::new()).unwrap(),
            _ => self.db.checkpoint("later", b"").unwrap(),
        }
        self.db.commit().unwrap();
    }

    fn attach(&self, run: &str) -> (Database, Table) {
        let db = options().cache_bytes(0).open(self.scratch.file(run)).unwrap();
        let table = db.attach(self.scratch.path(), "default", "attached").unwrap();
        (db, table)
    }

    /// Without attaching it again.
    fn open_run(&self, run: &str) -> replaydb::Result<Table> {
        options().cache_bytes(0).open(self.scratch.file(run))?.table("attached")
    }
}

fn contents(table: &Table) -> (Vec<EpisodeInfo>, Vec<Batch>) {
    let kinds: [fn(SamplerOptions) -> SamplerOptions; 4] = [
        |options| options,
        |options| options.n_step(3, 0.5).frame_stack(2),
        |options| options.slice_length(3).pad(true),
        |options| options.whole_episodes(true),
    ];
    let draw = |kind: fn(_) -> _| table.sampler(kind(seeded())).unwrap().sample(64).unwrap();
    (table.episodes().unwrap(), kinds.map(draw).into_iter().chain([everything(table)]).collect())
}

#[test]
fn steps_appended_to_a_source_leave_an_attached_run_as_it_was() {
    for seed in seeds("REPLAYDB_ATTACH_SEEDS", 8) {
        println!("seed {seed}");
        let (mut source, random) = (Source::new(), &mut StdRng::seed_from_u64(seed));
        source.table().export(Export::new(source.scratch.file("more.npz"))).unwrap();
        let mut runs = Vec::new();
        for name in ["first", "second", "third"] {
            (0..4).for_each(|_| source.grow(random));
            (0..STREAMS).for_each(|stream| source.write(stream, 2, random.random_bool(0.8), false));
            let (db, table) = source.attach(name);
            runs.push((name, contents(&table), db, table));
            for _ in 0..8 {
                source.grow(random);
                let at = random.random_range(0..runs.len());
                let (name, expected, db, table) = &mut runs[at];
                assert!(contents(table) == *expected, "{name} has changed");
                if random.random() {
                    db.close().unwrap();
                    assert!(
                        contents(&source.open_run(name).unwrap()) == *expected,
                        "{name}, reopened"
                    );
                    (*db, *table) = source.attach(name);
                }
            }
        }
    }
}

#[test]
fn any_other_change_to_the_attached_steps_is_an_error_until_they_are_restored() {
    type Change = fn(&mut Source, &Table) -> replaydb::Result<()>;
    let changes: [(&str, Change); 10] = [
        ("remove", |_, table| table.remove(&[2]).map(drop)),
        ("remove_episodes", |_, table| table.remove_episodes([1]).map(drop)),
        ("discard", |_, table| table.discard_episode(1).map(drop)),
        ("update", |_, table| {
            table.update(&[7u64], &Steps::new().with("reward", &[5f32])).map(drop)
        }),
        ("evict", |_, table| table.resize(Some(table.len()? - 1)).map(drop)),
        ("clear", |_, table| table.clear()),
        ("describe", |_, table| table.set_attributes(Some(0), &[("a".into(), 1.into())].into())),
        ("add_field", |_, table| table.add_field("score", 0, true)),
        ("drop_field", |_, table| table.drop_field("action")),
        ("rewrite", |source, _| {
            source.db.restore("early").map(|_| source.write(2, 9, true, false))
        }),
    ];
    for ((name, change), grows_first) in changes.into_iter().flat_map(|c| [(c, false), (c, true)]) {
        println!("{name}, {grows_first}");
        let mut source = Source::new();
        source.db.checkpoint("early", b"").unwrap();
        source.write(1, 3, true, false);
        let (db, table) = source.attach("run");
        let expected = contents(&table);
        if grows_first {
            source.write(1, 2, true, false);
            source.reopen(true);
        }
        source.db.checkpoint("intact", b"").unwrap();
        let own = source.table();
        change(&mut source, &own).unwrap();
        source.db.commit().unwrap();
        assert_fails(table.get(&[0], None), ErrorKind::InvalidInput, &["has changed"]);
        db.close().unwrap();
        // Later steps must not hide the change.
        if name != "drop_field" {
            source.write(0, 20, true, true);
        }
        source.reopen(true);
        let read = source.open_run("run").and_then(|table| table.get(&[0], None));
        assert_fails(read, ErrorKind::InvalidInput, &["has changed"]);
        source.db.restore_with(&RestoreOptions::named("intact").keep_open(true)).unwrap();
        assert!(contents(&source.open_run("run").unwrap()) == expected);
    }
}
