//! Random operations, on a database and on its model.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use replaydb::{
    CompactOptions, ErrorKind, Import, ImportProgress, RestoreOptions, Result, Steps, Table, Value,
};

use super::steps::{self, EXTRA, STATE};
use super::world::{Open, TableModel, World, unless_empty};
use crate::model::plain::{Model, Step};
use crate::support::noise;

const STREAMS: u32 = 3;
const IMPORT_STREAM: u32 = u32::MAX;

/// A change to one table, which is in memory until a commit.
#[derive(Clone, Debug)]
pub enum Change {
    Extend(u32, Vec<Step>),
    Prioritize(Vec<(u64, f32)>),
    Overwrite(Vec<(u64, u64)>),
    Label(u32, i64),
    Discard(u32),
    Draw,
    Clear,
}

/// A change to one table that commits. `edits/crashes.rs` has every kind.
#[derive(Clone, Debug)]
pub enum Edit {
    Resize(usize),
    RemoveEpisode(usize),
    AddField(u64),
    DropField,
}

#[derive(Clone, Debug)]
pub enum Operation {
    Change(usize, Change),
    Edit(usize, Edit),
    Commit,
    Checkpoint { name: String, state: Vec<u8>, keep_last: usize },
    Restore { name: String, keep_open: bool },
    Undo,
    Delete(String),
    Import { table: usize, path: PathBuf, steps: Vec<Step>, is_interrupted: bool },
    Compact,
}

/// After a repack, new ids are not the model's numbers. `repacks.rs` has a model that allows for it.
fn may_be_repacked(model: &Model) -> bool {
    let live = model.live();
    live.first().is_some_and(|oldest| model.steps.len() - oldest >= 2 * live.len() + 256)
}

fn without_open_episode(model: &Model, stream: u32) -> Model {
    let mut after = model.clone();
    after.discard(stream);
    after
}

fn without_episode(model: &Model, episode: usize) -> Model {
    let mut after = model.clone();
    after.steps.iter_mut().for_each(|step| step.is_live &= step.episode != episode);
    after
}

pub struct Workload {
    pub random: StdRng,
    pub capacities: [usize; 2],
    end_chance: f64,
    datasets: Vec<(PathBuf, Vec<Step>)>,
}

impl Workload {
    /// Tables and writes are about `scale` times as large as the smallest.
    pub fn new(seed: u64, folder: &Path, scale: usize) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let capacities =
            [[150, 300, 450], [1, 20, 140]].map(|all| scale * all.choose(&mut random).unwrap());
        let end_chance = *[0.01, 0.05, 0.05, 0.5].choose(&mut random).unwrap();
        let mut workload = Self { random, capacities, end_chance, datasets: Vec::new() };
        for (name, len) in [("small.npz", 30), ("large.npz", 280 * scale)] {
            let steps = workload.steps(len, None, true);
            let with_default_priority = |step| Step { priority: f32::NAN, ..step };
            steps::save_as_dataset(&folder.join(name), &steps);
            workload
                .datasets
                .push((folder.join(name), steps.into_iter().map(with_default_priority).collect()));
        }
        workload
    }

    fn steps(&mut self, len: usize, mut announced: Option<u64>, has_next: bool) -> Vec<Step> {
        let random = &mut self.random;
        let step = |_| {
            let flags =
                if random.random_bool(self.end_chance) { random.random_range(1..4) } else { 0 };
            let step = Step {
                observation: announced.unwrap_or(random.random()),
                next: has_next.then(|| random.random()),
                state: random.random(),
                reward: random.random_range(-8..8) as f32,
                terminated: flags & 1 != 0,
                truncated: flags & 2 != 0,
                priority: random.random_range(1..20) as f32,
                episode: 0,
                is_live: true,
            };
            announced = step.next.filter(|_| flags == 0);
            step
        };
        (0..len).map(step).collect()
    }

    pub fn change(&mut self, world: &World) -> Operation {
        let table = usize::from(self.random.random_bool(0.25));
        let (model, capacity) = (&world.tables[table].model, self.capacities[table]);
        let (stream, head) = (self.random.random_range(0..STREAMS), model.steps.len() as u64);
        let near_the_live = head.saturating_sub(capacity as u64 + 5)..head + 2;
        let count = self.random.random_range(1..self.capacities[0] / 2);
        let ids: Vec<u64> =
            (0..count).map(|_| self.random.random_range(near_the_live.clone())).collect();
        let (choice, random) = (self.random.random_range(0..50), &mut self.random);
        let change = match choice {
            0..6 => Change::Prioritize(
                ids.iter().map(|&id| (id, random.random_range(1..20) as f32)).collect(),
            ),
            6..14 => Change::Overwrite(ids.iter().map(|&id| (id, random.random())).collect()),
            14..17 => Change::Label(stream, random.random()),
            _ if may_be_repacked(model) => Change::Draw,
            17..19 if !may_be_repacked(&without_open_episode(model, stream)) => {
                Change::Discard(stream)
            }
            19..24 => Change::Draw,
            24 if random.random() => Change::Clear,
            _ => {
                let has_next = random.random_bool(0.85);
                Change::Extend(stream, self.steps(count, model.announced(stream), has_next))
            }
        };
        Operation::Change(table, change)
    }

    fn edit(&mut self, world: &World) -> Operation {
        let (table, random) = (self.random.random_range(0..2), &mut self.random);
        let (TableModel { model, extra, .. }, usual) =
            (&world.tables[table], self.capacities[table]);
        let episode = model.live().choose(random).map(|&step| model.steps[step].episode);
        let episode = episode.filter(|&episode| !may_be_repacked(&without_episode(model, episode)));
        let edit = match (random.random_range(0..4), episode) {
            (0, _) => Edit::Resize(random.random_range(usual.div_ceil(2)..=usual)),
            (1, Some(episode)) => Edit::RemoveEpisode(episode),
            _ if extra.is_some() => Edit::DropField,
            _ => Edit::AddField(random.random()),
        };
        Operation::Edit(table, edit)
    }

    pub fn next(&mut self, world: &World) -> Operation {
        let random = &mut self.random;
        let saved = world.checkpoints.choose(random);
        // The model does not tell whether a restore that changes no step replaces the undo state.
        let is_predictable = saved.is_some_and(|(_, _, then)| {
            world.undo.is_none()
                || (0..2).any(|n| then[n].model.steps != world.tables[n].model.steps)
        });
        match (random.random_range(0..100), saved.map(|checkpoint| checkpoint.0.clone())) {
            (0..13, _) => Operation::Commit,
            (13..20, _) => Operation::Checkpoint {
                name: format!("c{}", random.random_range(0..5)),
                state: noise(random.random(), *[1, 9, 9000, 70_000].choose(random).unwrap()),
                keep_last: random.random_range(1..4),
            },
            (20..25, Some(name)) if is_predictable => {
                Operation::Restore { name, keep_open: random.random() }
            }
            (25..27, Some(name)) => Operation::Delete(name),
            (27..30, _) if world.undo.is_some() => Operation::Undo,
            (30..35, _) => {
                let (path, steps) = self.datasets.choose(random).unwrap().clone();
                let (table, is_interrupted) = (random.random_range(0..2), random.random_bool(0.3));
                Operation::Import { table, path, steps, is_interrupted }
            }
            (35..37, _) => Operation::Compact,
            (37..44, _) => self.edit(world),
            _ => self.change(world),
        }
    }
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Change(..) => "change",
            Self::Edit(..) => "edit",
            Self::Commit => "commit",
            Self::Checkpoint { .. } => "checkpoint",
            Self::Restore { .. } | Self::Undo => "restore",
            Self::Delete(_) => "delete",
            Self::Import { .. } => "import",
            Self::Compact => "compact",
        }
    }

    /// Returns whether there was anything to do.
    pub fn run(&self, open: &Open) -> Result<bool> {
        let db = &open.db;
        match self {
            Self::Change(table, change) => return change.run(*table, open),
            Self::Edit(table, edit) => edit.run(&open.tables[*table]),
            Self::Commit => db.commit(),
            Self::Checkpoint { name, state, keep_last } => {
                db.checkpoint_keeping_last(name, state, *keep_last)
            }
            Self::Restore { name, keep_open } => {
                db.restore_with(&RestoreOptions::named(name).keep_open(*keep_open)).map(drop)
            }
            Self::Undo => db.undo_restore(),
            Self::Delete(name) => db.delete_checkpoint(name),
            Self::Compact => db.compact(CompactOptions::new()),
            Self::Import { table, path, is_interrupted, .. } => {
                let import =
                    Import::new([path]).again(true).on_progress(|progress| match progress {
                        ImportProgress::Importing { .. } if *is_interrupted => {
                            ControlFlow::Break(())
                        }
                        _ => ControlFlow::Continue(()),
                    });
                match open.tables[*table].import_dataset(import) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(false),
                    imported => imported.map(drop),
                }
            }
        }
        .map(|()| true)
    }

    pub fn apply(&self, world: &mut World) {
        match self {
            Self::Change(table, change) => change.apply(*table, world),
            Self::Edit(table, edit) => edit.apply(&mut world.tables[*table]),
            Self::Commit | Self::Compact => {}
            Self::Checkpoint { name, state, keep_last } => {
                world.checkpoints.retain(|checkpoint| checkpoint.0 != *name);
                world.checkpoints.push((name.clone(), state.clone(), world.tables.clone()));
                world.checkpoints.drain(..world.checkpoints.len().saturating_sub(*keep_last));
                world.undo = None;
            }
            Self::Restore { name, keep_open } => {
                let saved = world.checkpoints.iter().find(|checkpoint| checkpoint.0 == *name);
                world.undo = Some(std::mem::replace(&mut world.tables, saved.unwrap().2.clone()));
                world.tables.iter_mut().filter(|_| !keep_open).for_each(|t| t.model.cut_all());
            }
            Self::Undo => std::mem::swap(&mut world.tables, world.undo.as_mut().unwrap()),
            Self::Delete(name) => world.checkpoints.retain(|checkpoint| checkpoint.0 != *name),
            Self::Import { table, steps, .. } => {
                world.tables[*table].model.write(IMPORT_STREAM, steps);
                world.tables[*table].model.cut(IMPORT_STREAM);
            }
        }
    }

    /// What the file may come to hold while this runs, in order, given what it and memory hold now.
    pub fn commits(&self, durable: &World, memory: &World) -> Vec<World> {
        let after = |before: &World| {
            let mut world = before.clone();
            self.apply(&mut world);
            world
        };
        match self {
            Self::Change(..) => Vec::new(),
            Self::Delete(_) => vec![after(durable)],
            Self::Restore { .. } | Self::Undo => vec![memory.clone(), after(memory)],
            _ => vec![after(memory)],
        }
    }
}

impl Edit {
    fn run(&self, table: &Table) -> Result<()> {
        match *self {
            Self::Resize(capacity) => table.resize(Some(capacity as u64)).map(drop),
            Self::RemoveEpisode(episode) => table.remove_episodes([episode as u64]).map(drop),
            Self::AddField(tag) => {
                table.add_field(EXTRA, Value::ragged(&steps::extra(tag), &[]), false)
            }
            Self::DropField => table.drop_field(EXTRA),
        }
    }

    fn apply(&self, table: &mut TableModel) {
        match *self {
            Self::Resize(capacity) => table.model.resize(capacity),
            Self::RemoveEpisode(episode) => table.model = without_episode(&table.model, episode),
            Self::AddField(tag) => table.extra = Some(tag),
            Self::DropField => table.extra = None,
        }
    }
}

impl Change {
    fn run(&self, number: usize, open: &Open) -> Result<bool> {
        let table = &open.tables[number];
        let id = |step: u64| (number as u64) << 40 | step;
        match self {
            Self::Extend(stream, steps) => {
                steps::write(*stream, steps, |s| table.extend(s)).map(drop)
            }
            Self::Prioritize(changes) => {
                let (ids, priorities): (Vec<_>, Vec<_>) =
                    changes.iter().map(|c| (id(c.0), c.1)).unzip();
                table.update_priorities(&ids, &priorities).map(drop)
            }
            Self::Overwrite(changes) => {
                let (ids, tags): (Vec<_>, Vec<_>) = changes.iter().map(|c| (id(c.0), c.1)).unzip();
                let states = steps::rows(tags, STATE);
                let states = Value::from(&states).with_shape(&[ids.len(), STATE]);
                table.update(&ids, &Steps::new().with("state", states)).map(drop)
            }
            Self::Label(stream, label) => {
                match table.end_episode(*stream, Some(&[("label".into(), (*label).into())].into()))
                {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
                    ended => ended,
                }
            }
            Self::Discard(stream) => table.discard_episode(*stream).map(drop),
            Self::Draw => return Ok(unless_empty(open.samplers[number].sample(4))?.is_some()),
            Self::Clear => table.clear(),
        }
        .map(|()| true)
    }

    fn apply(&self, number: usize, world: &mut World) {
        let model = &mut world.tables[number].model;
        match self {
            Self::Extend(stream, steps) => model.write(*stream, steps),
            Self::Prioritize(changes) => {
                changes
                    .iter()
                    .for_each(|&(step, priority)| _ = model.update(step as usize, priority));
            }
            Self::Overwrite(changes) => {
                for &(step, tag) in changes {
                    model
                        .steps
                        .get_mut(step as usize)
                        .into_iter()
                        .for_each(|step| step.state = tag);
                }
            }
            Self::Label(stream, label) => assert!(model.label(*stream, *label)),
            Self::Discard(stream) => _ = model.discard(*stream),
            Self::Draw => world.tables[number].draws += 1,
            Self::Clear => model.clear(),
        }
    }
}

/// What memory holds, and what the file does.
#[derive(Clone)]
pub struct History {
    pub memory: World,
    pub durable: World,
}

impl History {
    pub fn at(world: World) -> Self {
        Self { memory: world.clone(), durable: world }
    }

    /// Follows an operation that has returned, and had something to do.
    pub fn acknowledge(&mut self, operation: &Operation) {
        if let Some(last) = operation.commits(&self.durable, &self.memory).pop() {
            self.durable = last;
        }
        operation.apply(&mut self.memory);
    }

    /// What the file may hold if the operation does not return.
    pub fn candidates(&self, operation: &Operation) -> Vec<World> {
        [vec![self.durable.clone()], operation.commits(&self.durable, &self.memory)].concat()
    }

    pub fn run(&mut self, operation: &Operation, open: &Open) -> Result<()> {
        if operation.run(open)? {
            self.acknowledge(operation);
        }
        Ok(())
    }
}
