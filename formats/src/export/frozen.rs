//! The table as an export sees it: the episodes of one commit.

use std::path::PathBuf;

use engine::Table;
use engine::model::error::{Context, Result, bail};
use engine::model::progress::Progress;
use engine::model::{Attributes, Batch, Field};
use engine::seam::{Episodes, FrozenTable, Plan};

/// An episode of the table, or a stretch of one from which steps have been removed.
#[derive(Clone, Copy)]
pub(super) struct Episode {
    id: u64,
    first: u32,
    pub len: u32,
    pub terminated: bool,
    pub truncated: bool,
    pub is_clipped: bool,
    pub has_final: bool,
}

impl Episode {
    /// Whether it is open or cut.
    pub fn is_unfinished(&self) -> bool {
        !self.terminated && !self.truncated
    }
}

pub(super) struct Frozen<'a> {
    table: &'a Table,
    commit: FrozenTable<'a>,
    /// In the order in which they began.
    pub episodes: Vec<Episode>,
    pub stored: Vec<Field>,
    /// The `next_` fields; none unless some episode has final values.
    pub next: Vec<Field>,
    /// Whether some priority is not 1.
    pub has_priorities: bool,
    progress: Progress<'a>,
    done: f64,
}

impl<'a> Frozen<'a> {
    /// The file's last commit. A copy of it goes to `copy_path`, if need be.
    pub fn new(table: &'a Table, copy_path: PathBuf, progress: Progress<'a>) -> Result<Self> {
        Self::load(table, copy_path, progress).at(|| table.place())
    }

    fn load(table: &'a Table, copy_path: PathBuf, progress: Progress<'a>) -> Result<Self> {
        let commit = FrozenTable::new(table, copy_path)?;
        let held = commit.held();
        let Some(schema) = held.schema().filter(|_| held.episodes.live_steps > 0) else {
            bail!(NothingToSample, "it has no steps to export");
        };
        let (stored, episodes) = (schema.stored().to_vec(), episodes_of(held.episodes));
        let has_finals = episodes.iter().any(|episode| episode.has_final);
        let next =
            stored.iter().filter(|field| field.has_next && has_finals).map(Field::next).collect();
        let has_priorities = held.episodes.steps().any(|step| held.priority(step) != 1.0);
        Ok(Self { table, commit, episodes, stored, next, has_priorities, progress, done: 0.0 })
    }

    pub fn steps(&self) -> u64 {
        self.commit.held().episodes.live_steps
    }

    /// The stored fields, and then the `next_` fields.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.stored.iter().chain(&self.next)
    }

    pub fn step_at(&self, episode: &Episode, index: u32) -> u64 {
        let episodes = self.commit.held().episodes;
        episodes.step_at(episodes.episode(episode.id), episode.first + index)
    }

    pub fn priority(&self, step: u64) -> f32 {
        self.commit.held().priority(step)
    }

    pub fn attributes(&self, episode: &Episode) -> Result<Attributes> {
        self.commit.held().attributes(episode.id).at(|| self.table.place())
    }

    pub fn plan(&self, names: &[&str]) -> Result<Plan> {
        self.commit.held().plan(names)
    }

    pub fn read(&mut self, plan: &Plan, steps: &[u64]) -> Result<Batch> {
        self.commit.read(plan, steps, || self.progress.report(self.done))
    }

    /// Counts a further `share` of the export as done. Fails if the caller wants to stop.
    pub fn advance(&mut self, share: f64) -> Result<()> {
        self.done = (self.done + share).min(1.0);
        self.progress.report(self.done)
    }
}

fn episodes_of(all: &Episodes) -> Vec<Episode> {
    let mut episodes = Vec::with_capacity(all.live_episodes as usize);
    episodes.extend(all.stretches().map(|stretch| {
        let (outline, end) = (stretch.outline, stretch.outline.end.unwrap_or_default());
        Episode {
            id: stretch.episode,
            first: stretch.first,
            len: outline.len,
            terminated: end.terminated,
            truncated: end.truncated,
            is_clipped: outline.is_clipped,
            has_final: outline.has_next,
        }
    }));
    episodes
}
