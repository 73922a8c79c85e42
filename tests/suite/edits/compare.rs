//! Whether a real table is as its model, by each way of reading it.

use std::collections::BTreeSet;
use std::time::Duration;

use replaydb::{Batch, Database, ErrorKind, RateLimiter, Sampler, Selection, Table};

use super::contents::{field, holds};
use super::plain::{Plain, Row};
use crate::support::*;

/// What differs.
pub type Verdict = Result<(), String>;

fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Verdict {
    if found == expected { Ok(()) } else { Err(format!("{what}: {found:?}, not {expected:?}")) }
}

/// Also learns the ids that the models lack.
pub fn compare_all(db: &Database, models: &mut [Plain]) -> Verdict {
    let tables = db.tables().unwrap();
    let present = Vec::from_iter(models.iter_mut().filter(|model| model.name.is_some()));
    same("tables", tables.len(), present.len())?;
    tables.iter().zip(present).try_for_each(|(table, model)| model.compare(table))
}

impl Plain {
    /// Also learns the ids that it lacks.
    pub fn compare(&mut self, table: &Table) -> Verdict {
        let ids = table.ids().unwrap();
        same("name", Some(table.name()), self.name.as_deref())?;
        same("capacity", table.capacity(), self.capacity)?;
        same("limiter", table.rate_limiter(), self.min_size.map(RateLimiter::min_size))?;
        same("attributes", &table.attributes().unwrap(), &self.attributes)?;
        let schema = table.schema().unwrap();
        let stored = schema.iter().flat_map(|schema| schema.stored());
        let found = stored.map(|own| (own.name(), own.to_string(), own.default.is_some()));
        let expected = (self.fields.iter())
            .map(|(&name, own)| (name, field(name).to_string(), own.default.is_some()));
        same("fields", BTreeSet::from_iter(found), expected.collect())?;
        same("steps", ids.len(), self.rows.len())?;
        if ids.is_empty() {
            return same("episodes", table.num_episodes().unwrap(), 0);
        }

        let ((episodes, positions), priorities) =
            (table.locate(&ids).unwrap(), table.priorities(&ids).unwrap());
        for (at, row) in self.rows.iter_mut().enumerate() {
            let episode = *self.episodes[row.episode].id.get_or_insert(episodes[at]);
            let expected = (*row.id.get_or_insert(ids[at]), episode, row.position, row.priority);
            same("a step", (ids[at], episodes[at], positions[at], priorities[at]), expected)?;
        }
        let (found, live) = (table.episodes().unwrap(), self.live_episodes());
        same("episodes", found.len(), live.len())?;
        for (info, own) in found.iter().zip(live.into_iter().map(|number| &self.episodes[number])) {
            let expected = (own.id, own.end, &own.attributes);
            same("an episode", (Some(info.id), info.end, &info.attributes), expected)?;
        }
        self.compare_values(&table.get(&ids, None).unwrap())
    }

    fn row(&self, id: u64) -> &Row {
        &self.rows[self.rows.binary_search_by_key(&Some(id), |row| row.id).unwrap()]
    }

    fn compare_values(&self, batch: &Batch) -> Verdict {
        let rows = Vec::from_iter(batch.ids.iter().map(|&id| self.row(id)));
        let others = ["id", "episode", "position", "terminated", "truncated"];
        let names = batch.iter().map(|array| array.0).filter(|name| !others.contains(name));
        same("arrays", BTreeSet::from_iter(names), self.arrays().collect())?;
        for name in self.arrays() {
            let tags = rows.iter().map(|row| row.tags[name]);
            same(name, holds(batch.get(name).unwrap(), name, tags), true)?;
        }
        same("flags", values(batch, "terminated"), rows.iter().map(|r| r.terminated).collect())
    }

    pub fn check_scan(&self, table: &Table, episodes: &[usize]) {
        let selection = Selection::new().episodes(self.ids_of(episodes));
        let mut expected = self.rows.iter().filter(|row| episodes.contains(&row.episode));
        for batch in table.scan(&selection).unwrap().map(Result::unwrap) {
            self.compare_values(&batch).unwrap();
            let places = ["episode", "position"].map(|name| values::<i64>(&batch, name));
            for (at, id) in values::<u64>(&batch, "id").into_iter().enumerate() {
                let row = expected.next().unwrap();
                let episode = self.episodes[row.episode].id.unwrap();
                let place = places.each_ref().map(|all| all[at] as u64);
                assert_eq!((Some(id), place), (row.id, [episode, row.position]));
            }
        }
        assert_eq!(expected.next(), None);
    }

    pub fn ids_of(&self, episodes: &[usize]) -> Vec<u64> {
        episodes.iter().map(|&number| self.episodes[number].id.unwrap()).collect()
    }

    /// Only a writer's samplers wait for the rate limiter.
    pub fn check_sampler(&self, sampler: &Sampler, is_limited: bool) {
        let least = self.min_size.filter(|_| is_limited).unwrap_or(1);
        let can_draw = self.name.is_some() && self.rows.len() as u64 >= least;
        match sampler.sample_within(8, Duration::ZERO) {
            Ok(batch) => {
                assert!(can_draw);
                self.compare_values(&batch).unwrap();
            }
            Err(error) => {
                let kinds = [ErrorKind::NothingToSample, ErrorKind::TimedOut, ErrorKind::NotFound];
                assert!(!can_draw && kinds.contains(&error.kind()), "{error}");
            }
        }
    }
}
