//! The table as an export sees it: the episodes of one commit.

use engine::Table;
use engine::model::{Attributes, Batch, Context, End, Field, Progress, Result, bail};
use engine::seam::{FrozenTable, Plan};

/// An episode of the table, or consecutive steps of one that has lost some.
#[derive(Clone, Copy)]
pub(super) struct OutputEpisode {
    pub id: u64,
    pub first: u32,
    pub len: u32,
    /// With neither flag, it is open or cut.
    pub end: End,
    pub is_clipped: bool,
    pub has_final: bool,
}

pub(super) struct Exported<'a> {
    pub live: &'a Table,
    pub commit: FrozenTable,
    /// In the order in which they began.
    pub episodes: Vec<OutputEpisode>,
    pub stored: Vec<Field>,
    /// The `next_` fields; none unless some episode has final values.
    pub next: Vec<Field>,
    /// Whether some priority is not 1.
    pub has_priorities: bool,
    /// Whether a scan gives an encoded field as its items.
    pub leaves_encoded: bool,
    progress: Progress<'a>,
    done: f64,
}

impl<'a> Exported<'a> {
    /// The file's last commit.
    pub fn new(table: &'a Table, progress: Progress<'a>) -> Result<Self> {
        let commit = FrozenTable::new(table)?;
        let held = commit.held();
        let Some(schema) = held.schema().filter(|_| held.episodes.live_steps > 0) else {
            bail!(NothingToSample, "it has no steps to export");
        };
        let mut episodes = Vec::with_capacity(held.episodes.live_episodes as usize);
        episodes.extend(held.episodes.stretches().map(|stretch| OutputEpisode {
            id: stretch.episode,
            first: stretch.first,
            len: stretch.outline.len,
            end: stretch.outline.end.unwrap_or_default(),
            is_clipped: stretch.outline.is_clipped,
            has_final: stretch.outline.has_next,
        }));
        let stored = schema.stored().to_vec();
        let has_finals = episodes.iter().any(|episode| episode.has_final);
        let next =
            stored.iter().filter(|field| field.has_next && has_finals).map(Field::next).collect();
        let has_priorities = held.episodes.steps().any(|step| held.priority(step) != 1.0);
        let (live, leaves_encoded, done) = (table, false, 0.0);
        Ok(Self {
            live,
            commit,
            episodes,
            stored,
            next,
            has_priorities,
            leaves_encoded,
            progress,
            done,
        })
    }

    pub fn steps(&self) -> u64 {
        self.commit.held().episodes.live_steps
    }

    /// The stored fields, and then the `next_` fields.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.stored.iter().chain(&self.next)
    }

    /// Whether its final values are fillers, although other episodes have real ones.
    pub fn lacks_final(&self, episode: &OutputEpisode) -> bool {
        !episode.has_final && !self.next.is_empty()
    }

    pub fn attributes(&self, episode: &OutputEpisode) -> Result<Attributes> {
        self.commit.held().attributes(episode.id).at(|| self.live.place())
    }

    pub fn read(&mut self, plan: &Plan, steps: &[u64]) -> Result<Batch> {
        self.commit.read(plan, steps)
    }

    /// Counts a further `share` of the export as done. Fails if the caller wants to stop.
    pub fn advance(&mut self, share: f64) -> Result<()> {
        self.done = (self.done + share).min(1.0);
        self.progress.report(self.done)
    }
}
