//! A model of a whole database, and whether a real one is the same.

use std::path::Path;

use replaydb::{
    Attribute, Database, EndReason, ErrorKind, OnDiscontinuity, OpenOptions, RestoreOptions,
    Result, Sampler, SamplerOptions, Table, TableOptions,
};

use super::steps::{self, Row};
use crate::model::plain::Model;
use crate::support::{prioritized, seeded, write_episode};

pub const TABLES: [&str; 2] = ["a", "b"];

#[derive(Clone, Debug, PartialEq)]
pub struct TableModel {
    pub model: Model,
    /// The batches that its named sampler has drawn.
    pub draws: usize,
    /// The default of its added field.
    pub extra: Option<u64>,
}

pub type Tables = [TableModel; 2];

#[derive(Clone, Debug, PartialEq)]
pub struct World {
    pub tables: Tables,
    /// Oldest first, each with the trainer's bytes.
    pub checkpoints: Vec<(String, Vec<u8>, Tables)>,
    pub undo: Option<Tables>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub id: u64,
    pub end: Option<EndReason>,
    pub label: Option<i64>,
    pub rows: Vec<Row>,
}

impl TableModel {
    pub fn episodes(&self) -> Vec<Episode> {
        let model = &self.model;
        let episode = |(id, episode): (usize, &crate::model::plain::Episode)| {
            let row = |number: usize| {
                let step = &model.steps[number];
                let next = || model.next_of(number).unwrap_or(step.observation);
                Row {
                    number: number as u64,
                    observation: step.observation,
                    next: model.next_was_given.then(next),
                    state: step.state,
                    reward: step.reward,
                    flags: [step.terminated, step.truncated],
                    extra: self.extra,
                }
            };
            let rows: Vec<Row> = model.live_steps_of(id).into_iter().map(row).collect();
            let (id, end, label) = (id as u64, episode.end, episode.label);
            (!rows.is_empty()).then_some(Episode { id, end, label, rows })
        };
        model.episodes.iter().enumerate().filter_map(episode).collect()
    }

    /// Priorities are small whole numbers, so one that is wrong changes every probability.
    pub fn has_priorities(&self, drawn: &[(u64, f64)]) -> bool {
        let steps = &self.model.steps;
        let total: f32 = steps.iter().filter(|step| step.is_live).map(|step| step.priority).sum();
        drawn.iter().all(|&(number, probability)| {
            let priority = steps.get(number as usize).map_or(0.0, |step| step.priority);
            let expected = f64::from(priority) / f64::from(total);
            (probability - expected).abs() <= 1e-6 * expected
        })
    }
}

/// A table as it is read.
#[derive(Debug)]
pub struct Seen {
    pub episodes: Vec<Episode>,
    /// Some steps, with their chances of being drawn.
    pub drawn: Vec<(u64, f64)>,
    /// `None` if the database is read-only, or there is nothing to draw.
    draws: Option<usize>,
    capacity: Option<u64>,
}

impl Seen {
    /// This advances the named sampler, if it is given.
    pub fn of(table: &Table, named: Option<&Sampler>) -> Result<Self> {
        let describe = |info: replaydb::EpisodeInfo| {
            let label = match info.attributes.get("label") {
                Some(Attribute::Int(label)) => Some(*label as i64),
                _ => None,
            };
            let rows = steps::read(&table.episode(info.id, None)?);
            Ok(Episode { id: info.id, end: info.end, label, rows })
        };
        let episodes = table.episodes()?.into_iter().map(describe).collect::<Result<_>>()?;
        let every_step = prioritized().alpha(1.0).slice_length(1).fields([""; 0]);
        let drawn = unless_empty(table.sampler(every_step)?.sample(16))?.unwrap_or_default();
        let numbers = drawn.ids.iter().map(|id| id % (1 << 40));
        let mut draws = None;
        if let Some(next) = named.map(|named| unless_empty(named.sample(64))).transpose()?.flatten()
        {
            let fresh = table.sampler(seeded().fields([""; 0]))?;
            draws = (0..1000).position(|_| fresh.sample(64).unwrap().ids == next.ids);
            assert!(draws.is_some(), "the named sampler is nowhere in its sequence");
            // With a single step to draw, every position looks the same.
            draws = draws.filter(|_| next.ids.iter().any(|&id| id != next.ids[0]));
        }
        Ok(Self {
            episodes,
            drawn: numbers.zip(drawn.probabilities).collect(),
            draws,
            capacity: table.capacity(),
        })
    }

    pub fn is(&self, expected: &TableModel) -> bool {
        self.draws.is_none_or(|draws| draws == expected.draws)
            && self.capacity == Some(expected.model.capacity as u64)
            && expected.has_priorities(&self.drawn)
            && self.episodes == expected.episodes()
    }
}

pub fn unless_empty<T>(drawn: Result<T>) -> Result<Option<T>> {
    match drawn {
        Err(error) if error.kind() == ErrorKind::NothingToSample => Ok(None),
        other => other.map(Some),
    }
}

pub fn are(seen: &[Seen], expected: &Tables) -> bool {
    seen.iter().zip(expected).all(|(seen, expected)| seen.is(expected))
}

/// A database with its tables, and with their named samplers unless it is read-only.
pub struct Open {
    pub db: Database,
    pub tables: Vec<Table>,
    pub samplers: Vec<Sampler>,
}

impl Open {
    /// Makes the database and returns its model.
    pub fn create(path: &Path, options: &OpenOptions, capacities: [usize; 2]) -> World {
        let db = options.open(path).unwrap();
        for (name, capacity) in TABLES.into_iter().zip(capacities) {
            let settings = TableOptions::new().capacity(capacity as u64).mutable(["state"]);
            // One table has the gap of a dropped field in a column.
            let spare = &["spare"][..usize::from(name == TABLES[1])];
            let settings =
                settings.schema(steps::schema(spare)).on_discontinuity(OnDiscontinuity::Split);
            let table = db.table_with(name, settings).unwrap();
            spare.iter().for_each(|name| table.drop_field(name).unwrap());
            table.sampler(SamplerOptions::named("learner").seed(0)).unwrap();
        }
        write_episode(&db.table("deleted").unwrap(), 0, 3, None);
        db.commit().and_then(|()| db.delete_table("deleted")).unwrap();
        db.close().unwrap();
        let tables = capacities.map(|capacity| TableModel {
            model: Model::new(capacity),
            draws: 0,
            extra: None,
        });
        World { tables, checkpoints: Vec::new(), undo: None }
    }

    pub fn writer(path: &Path, options: &OpenOptions) -> Result<Self> {
        let db = options.clone().create(false).keep_open(true).open(path)?;
        let tables = db.tables()?;
        let named = |table: &Table| table.sampler(SamplerOptions::named("learner").seed(0));
        Ok(Self { samplers: tables.iter().map(named).collect::<Result<_>>()?, tables, db })
    }

    pub fn reader(path: &Path, options: &OpenOptions) -> Result<Self> {
        let db = options.clone().read_only(true).open(path)?;
        Ok(Self { tables: db.tables()?, samplers: Vec::new(), db })
    }

    pub fn see(&self) -> Result<Vec<Seen>> {
        assert_eq!(self.tables.len(), TABLES.len());
        let tables = self.tables.iter().enumerate();
        tables.map(|(number, table)| Seen::of(table, self.samplers.get(number))).collect()
    }

    /// Which of `candidates` this can be, with every checkpoint and the undo state. It restores them
    /// all, so the database is of no further use.
    pub fn identify<'a>(&self, candidates: &'a [World]) -> Result<Vec<&'a World>> {
        let now = self.see()?;
        let undo = match self.db.undo_restore() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            undone => Some(undone.and_then(|()| self.see())?),
        };
        let mut checkpoints = Vec::new();
        for name in self.db.checkpoints()?.into_iter().map(|checkpoint| checkpoint.name) {
            let state = self.db.restore_with(&RestoreOptions::named(&name).keep_open(true))?;
            checkpoints.push((name, state, self.see()?));
        }
        let fits = |world: &&World| {
            let mut pairs = checkpoints.iter().zip(&world.checkpoints);
            are(&now, &world.tables)
                && undo.is_some() == world.undo.is_some()
                && undo.iter().zip(&world.undo).all(|(seen, tables)| are(seen, tables))
                && checkpoints.len() == world.checkpoints.len()
                && pairs.all(|(seen, saved)| {
                    (&seen.0, &seen.1) == (&saved.0, &saved.1) && are(&seen.2, &saved.2)
                })
        };
        Ok(candidates.iter().filter(fits).collect())
    }
}
