//! Random operations on a database and on a plain model, which must agree throughout.
//!
//! `REPLAYDB_SEEDS=100..2000` runs other seeds than the first few.

mod contents;
mod edits;
mod expect;
pub mod plain;
mod views;
mod windows;
mod writes;

use std::collections::BTreeMap;
use std::fs;

use expect::{Kind, assert_same_contents};
use plain::Model;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use replaydb::{
    Batch, Database, FramePad, OnDiscontinuity, OpenOptions, RestoreOptions, Sampler,
    SamplerOptions, Strategy, Table, TableOptions,
};
use windows::Windows;

use crate::support::{Scratch, options, seeds};

const OPERATIONS: usize = 250;
const STREAMS: u32 = 4;

/// A model, with the batches that the named samplers drew next from it, if they were asked.
type Saved = (Model, Option<Vec<Option<Batch>>>);

struct Open {
    db: Database,
    table: Table,
    samplers: Vec<Sampler>,
    chosen: Option<(Kind, Sampler)>,
}

struct Run {
    random: StdRng,
    scratch: Scratch,
    options: OpenOptions,
    /// The chance that a step ends its episode.
    end_chance: f64,
    is_ragged: bool,
    kinds: Vec<Kind>,
    open: Option<Open>,
    /// A read-only table with a sampler for each kind.
    follower: Option<(Table, Vec<Sampler>)>,
    model: Model,
    committed: Model,
    checkpoints: BTreeMap<String, Saved>,
    undo: Option<Model>,
    /// A restore that displaces nothing keeps the undo state, and the model has no samplers to tell.
    may_keep_older_undo: bool,
    drawn: Vec<Batch>,
}

fn random_kind(random: &mut StdRng) -> Kind {
    let strategies =
        [Strategy::Uniform, Strategy::Prioritized, Strategy::Prioritized, Strategy::Shuffled];
    let strategy = *strategies.choose(random).unwrap();
    let windows = random.random_bool(0.2).then(|| Windows::random(random));
    let (is_plain, is_across) = (windows.is_none(), windows.is_none() && random.random_bool(0.3));
    let slice = (is_across || (is_plain && random.random_bool(0.4)))
        .then(|| (random.random_range(1..12), !is_across && random.random()));
    let pad = *[FramePad::Repeat, FramePad::Zero].choose(random).unwrap();
    Kind {
        strategy,
        epsilon: *[0.0, 0.01].choose(random).unwrap(),
        n_step: (is_plain && slice.is_none() && random.random()).then(|| random.random_range(1..6)),
        by_episode: slice.is_some()
            && !is_across
            && strategy == Strategy::Uniform
            && random.random(),
        stack: (is_plain && random.random_bool(0.4)).then(|| (random.random_range(1..5), pad)),
        only: None,
        is_across,
        slice,
        windows,
    }
}

impl Run {
    fn new(seed: u64, options: OpenOptions) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let capacity = [1, 9, 150, 600, 600, 100_000][seed as usize % 6];
        let model = Model::new(capacity);
        let mut run = Self {
            end_chance: *[0.002, 0.05, 0.05, 0.3, 0.95].choose(&mut random).unwrap(),
            kinds: (0..6).map(|_| random_kind(&mut random)).collect(),
            is_ragged: seed % 5 < 2,
            scratch: Scratch::new(),
            committed: model.clone(),
            checkpoints: BTreeMap::new(),
            drawn: Vec::new(),
            open: None,
            follower: None,
            undo: None,
            may_keep_older_undo: false,
            random,
            options,
            model,
        };
        run.reopen(false);
        run
    }

    fn db(&self) -> &Database {
        &self.open.as_ref().unwrap().db
    }

    fn table(&self) -> &Table {
        &self.open.as_ref().unwrap().table
    }

    fn samplers(&self, table: &Table, base: impl Fn(u64) -> SamplerOptions) -> Vec<Sampler> {
        let sampler =
            |(n, kind): (u64, &Kind)| table.sampler(kind.configure(base(n).seed(n))).unwrap();
        (0..).zip(&self.kinds).map(sampler).collect()
    }

    fn reopen(&mut self, keep_open: bool) {
        let db = self.options.clone().keep_open(keep_open).open(self.scratch.path()).unwrap();
        let settings =
            TableOptions::new().capacity(self.model.capacity as u64).mutable(["reward", "state"]);
        let settings =
            if self.is_ragged { settings.schema(contents::ragged_schema()) } else { settings };
        let table = db.table_with("t", settings.on_discontinuity(OnDiscontinuity::Split)).unwrap();
        let samplers = self.samplers(&table, |n| SamplerOptions::named(n.to_string()));
        // Open episodes are cut only once the table is used.
        table.discard_episode(STREAMS).unwrap();
        self.open = Some(Open { db, table, samplers, chosen: None });
        if !keep_open {
            self.model.cut_all();
        }
        if self.follower.is_none() {
            self.db().commit().unwrap();
            self.committed = self.model.clone();
            let db = self.options.clone().read_only(true).open(self.scratch.path()).unwrap();
            let table = db.table("t").unwrap();
            self.follower = Some((table.clone(), self.samplers(&table, |_| SamplerOptions::new())));
        }
    }

    fn priority(&mut self) -> f32 {
        if self.random.random_bool(0.1) {
            0.0
        } else {
            10f32.powf(self.random.random_range(-3.0..3.0))
        }
    }

    fn ids_near_the_live(&mut self) -> Vec<u64> {
        let head = self.model.steps.len() as u64;
        let near_the_live = head.saturating_sub(self.model.capacity as u64 + 20)..head + 3;
        let count = *[1, 5, 30, 400].choose(&mut self.random).unwrap();
        (0..count).map(|_| self.random.random_range(near_the_live.clone())).collect()
    }

    fn update_priorities(&mut self) {
        let ids = self.ids_near_the_live();
        let priorities: Vec<f32> = ids.iter().map(|_| self.priority()).collect();
        let pairs = ids.iter().zip(&priorities);
        let live =
            pairs.filter(|&(&id, &priority)| self.model.update(id as usize, priority)).count();
        assert_eq!(self.table().update_priorities(&ids, &priorities).unwrap(), live);
    }

    fn checked_batches(&self, samplers: &[Sampler], model: &Model) -> Vec<Option<Batch>> {
        samplers
            .iter()
            .zip(&self.kinds)
            .map(|(sampler, kind)| kind.checked_batch(sampler, model))
            .collect()
    }

    fn sample(&mut self) -> Vec<Option<Batch>> {
        let Open { samplers, chosen, .. } = self.open.as_ref().unwrap();
        if let Some((kind, sampler)) = chosen {
            kind.checked_batch(sampler, &self.model);
        }
        let batches = self.checked_batches(samplers, &self.model);
        let has_points = |batch: &Batch| batch.get(contents::CURRENT[3]).is_some();
        assert!(batches.iter().flatten().all(|batch| has_points(batch) == self.is_ragged));
        self.drawn.extend(batches.iter().flatten().cloned());
        batches
    }

    fn checkpoint(&mut self) {
        let name = format!("c{}", self.random.random_range(0..4));
        self.db().checkpoint(&name, name.as_bytes()).unwrap();
        (self.committed, self.undo) = (self.model.clone(), None);
        let batches = self.random.random_bool(0.8).then(|| self.sample());
        self.checkpoints.insert(name, (self.model.clone(), batches));
    }

    fn restore(&mut self) {
        let Some((name, saved)) = self.checkpoints.iter().choose(&mut self.random) else { return };
        let (keep_open, (model, batches)) = (self.random.random_bool(0.7), saved.clone());
        let options = RestoreOptions::named(name).keep_open(keep_open);
        assert_eq!(self.db().restore_with(&options).unwrap(), name.as_bytes());
        self.may_keep_older_undo = self.undo.is_some() && self.model.steps == model.steps;
        self.undo = Some(std::mem::replace(&mut self.model, model));
        if !keep_open {
            self.model.cut_all();
        }
        self.committed = self.model.clone();
        if let Some(batches) = batches.filter(|_| keep_open) {
            assert!(self.sample() == batches, "the batches after a restore differ");
        }
    }

    /// Goes on from the file as it is between two transactions, which is what a kill leaves.
    fn crash(&mut self) {
        let image = self.scratch.file("image");
        fs::copy(self.scratch.path(), &image).unwrap();
        (self.open, self.follower) = (None, None);
        fs::rename(image, self.scratch.path()).unwrap();
        self.model = self.committed.clone();
    }

    fn step(&mut self) {
        let stream = self.random.random_range(0..STREAMS);
        match self.random.random_range(0..119) {
            115..117 => self.resize(),
            117..119 => self.relabel(),
            100..110 => self.overwrite(),
            110..114 => self.choose_episodes(),
            114 => self.attach(),
            0..29 => self.extend(),
            29..41 => (0..self.random.random_range(1..8)).for_each(|_| self.add_vector()),
            41..42 => {
                self.table().clear().unwrap();
                self.model.clear();
            }
            42..52 => self.update_priorities(),
            52..62 => drop(self.sample()),
            62..65 => {
                self.table().end_episode(stream, None).unwrap();
                self.model.cut(stream);
                self.model.fillers_due.remove(&stream);
            }
            65..68 => {
                let label: i64 = self.random.random();
                let ended = self
                    .table()
                    .end_episode(stream, Some(&[("label".into(), label.into())].into()));
                assert_eq!(ended.is_ok(), self.model.label(stream, label));
            }
            68..71 => {
                let discarded = self.table().discard_episode(stream).unwrap();
                assert_eq!(discarded, self.model.discard(stream) as u64);
            }
            71..79 => {
                self.db().commit().unwrap();
                self.committed = self.model.clone();
            }
            79..83 => self.checkpoint(),
            83..86 => self.restore(),
            86..87 if self.may_keep_older_undo => {}
            86..87 => {
                assert_eq!(self.db().undo_restore().is_ok(), self.undo.is_some());
                if let Some(undo) = &mut self.undo {
                    std::mem::swap(undo, &mut self.model);
                    self.committed = self.model.clone();
                }
            }
            87..88 => {
                let name = format!("c{stream}");
                let deleted = self.db().delete_checkpoint(&name).is_ok();
                assert_eq!(deleted, self.checkpoints.remove(&name).is_some());
            }
            choice @ 88..92 => {
                if choice < 90 {
                    self.open.take().unwrap().db.close().unwrap();
                    self.committed = self.model.clone();
                } else {
                    self.crash();
                }
                self.reopen(choice % 2 == 0);
            }
            92..96 => assert_same_contents(self.table(), &self.model),
            _ => {
                let (table, samplers) = self.follower.as_ref().unwrap();
                assert_same_contents(table, &self.committed);
                self.checked_batches(samplers, &self.committed);
            }
        }
    }

    fn finish(mut self) -> Vec<Batch> {
        (0..OPERATIONS).for_each(|_| self.step());
        assert_same_contents(self.table(), &self.model);
        for (name, (model, _)) in &self.checkpoints {
            self.db().restore_with(&RestoreOptions::named(name).keep_open(true)).unwrap();
            assert_same_contents(self.table(), model);
        }
        self.drawn
    }
}

#[test]
fn a_database_agrees_with_the_model_whatever_its_cache_and_threads() {
    for seed in seeds("REPLAYDB_SEEDS", 18) {
        println!("seed {seed}");
        let run = |bytes, threads| Run::new(seed, options().cache_bytes(bytes).threads(threads));
        let (tiny, large) = std::thread::scope(|scope| {
            let tiny = scope.spawn(|| run(100_000, 3).finish());
            let large = run(1 << 30, 1).finish();
            (tiny.join().unwrap(), large)
        });
        assert!(tiny == large, "the batches depend on the cache or the threads");
    }
}
