//! One commit of a table, which stays readable whatever its writer does next.
//!
//! Columns read chunks from the file's newest commit. A key always means the same bytes, so that
//! either gives the right chunk or fails. Only if it fails are the chunks copied out of the commit
//! that is held, which spares the usual export a second copy of the table.

use std::path::PathBuf;

use crate::data::schema::NEXT_PREFIX;
use crate::data::{Attributes, Field};
use crate::database::{Contents, Draft, Freshness};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::progress::Progress;
use crate::read::{Batch, Selection, Window};
use crate::rows::Rows;
use crate::store::records::{ROOT, RootRecord, TableRecord};
use crate::store::{Snapshot, Store};
use crate::table::{Table, TableState};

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

struct Commit<'a> {
    snapshot: Snapshot<'a>,
    record: TableRecord,
    epoch: u64,
    next_series: u64,
}

pub(super) struct Frozen<'a> {
    table: &'a Table,
    state: TableState,
    /// `None` once it has been copied, and for an attached table, whose source must not change.
    held: Option<Commit<'a>>,
    copy_path: PathBuf,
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
        let storage = &table.session.storage;
        let snapshot = storage.store.snapshot()?;
        let RootRecord { tables, epoch, next_series, .. } = snapshot.record(ROOT)?;
        let Some(record) = tables.into_iter().find(|record| record.name == table.name()) else {
            bail!(NotFound, "it is not in the last commit");
        };
        let mut state = TableState::new(storage, record.settings.clone());
        state.load(&record, &snapshot)?;
        state.check_source(Freshness::Latest)?;

        let stored = rows_of(&state)?.layout.schema.stored().to_vec();
        let episodes = episodes_of(&state);
        let has_finals = episodes.iter().any(|episode| episode.has_final);
        let next =
            stored.iter().filter(|field| field.has_next && has_finals).map(next_of).collect();
        let is_own = record.source.is_none();
        let held = is_own.then_some(Commit { snapshot, record, epoch, next_series });
        let has_priorities = state.episodes().steps().any(|step| priority(&state, step) != 1.0);
        let done = 0.0;
        Ok(Self {
            table,
            state,
            held,
            copy_path,
            episodes,
            stored,
            next,
            has_priorities,
            progress,
            done,
        })
    }

    pub fn steps(&self) -> u64 {
        self.state.episodes().live_steps
    }

    /// The stored fields, and then the `next_` fields.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.stored.iter().chain(&self.next)
    }

    pub fn step_at(&self, episode: &Episode, index: u32) -> u64 {
        let episodes = self.state.episodes();
        episodes.step_at(episodes.episode(episode.id), episode.first + index)
    }

    pub fn priority(&self, step: u64) -> f32 {
        priority(&self.state, step)
    }

    pub fn attributes(&self, episode: &Episode) -> Result<Attributes> {
        self.state.attributes(episode.id).at(|| self.table.place())
    }

    pub fn select(&self, names: &[&str]) -> Result<Selection> {
        // A removed step gives the one before it a final value.
        let window = Window { always_has_next: !self.next.is_empty(), ..Window::STORED };
        Selection::new(rows_of(&self.state)?, window, Some(names))
    }

    pub fn read(&mut self, selection: &Selection, steps: &[u64]) -> Result<Batch> {
        self.table.session.check_usable()?;
        let (rows, ids) = (rows_of(&self.state)?, self.table.core.ids);
        let cause = match selection.read(rows, self.state.episodes(), steps.to_vec(), ids) {
            Ok(batch) => return Ok(batch),
            Err(cause) => self.state.explain(cause),
        };
        let newest = self.table.session.storage.store.snapshot().and_then(|s| s.commit_number());
        let is_overtaken = |held: &Commit| held.snapshot.commit_number().ok() != newest.ok();
        match self.held.take().filter(is_overtaken) {
            Some(held) if cause.kind() == ErrorKind::Corrupt => self.go_on_from_a_copy(held)?,
            _ => return Err(cause.at(self.table.place())),
        }
        self.read(selection, steps)
    }

    fn go_on_from_a_copy(&mut self, commit: Commit<'_>) -> Result<()> {
        let Commit { snapshot, record, epoch: original_epoch, next_series } = commit;
        let (table, tables) = (self.table, vec![record.clone()]);
        Draft::new(&table.session.path, &self.copy_path)?.publish(
            Contents { tables, checkpoints: Vec::new(), original_epoch, next_series },
            |key| snapshot.blob(key).at(|| table.place()),
            |_| self.advance(0.0),
        )?;
        let storage = table.session.storage.for_other_file(Store::open_reader(&self.copy_path)?);
        self.state = TableState::new(&storage, record.settings.clone());
        self.state.load(&record, &storage.store.snapshot()?)
    }

    /// Counts a further `share` of the export as done. Fails if the caller wants to stop.
    pub fn advance(&mut self, share: f64) -> Result<()> {
        self.done = (self.done + share).min(1.0);
        self.progress.report(self.done)
    }
}

pub(super) fn next_of(field: &Field) -> Field {
    Field::new(format!("{NEXT_PREFIX}{}", field.name), field.dtype, &field.shape)
}

fn rows_of(state: &TableState) -> Result<&Rows> {
    match &state.rows {
        Some(rows) if state.episodes().live_steps > 0 => Ok(rows),
        _ => bail!(NothingToSample, "it has no steps to export"),
    }
}

fn episodes_of(state: &TableState) -> Vec<Episode> {
    let mut episodes = Vec::with_capacity(state.episodes().live_episodes as usize);
    episodes.extend(state.episodes().stretches().map(|stretch| {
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

fn priority(state: &TableState, step: u64) -> f32 {
    state.index().priorities.of(step)
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use crate::{Database, Export, Steps};

    #[test]
    fn a_writer_may_change_its_table_while_it_exports_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let db = Database::options().cache_bytes(0).commit_interval(None).open(path("db")).unwrap();
        let (table, values) = (db.table("steps").unwrap(), Vec::from_iter(0..100_000i64));
        table.extend(&Steps::new().with("observation", &values[..])).unwrap();
        table.export(Export::new(path("calm.npz"))).unwrap();

        let mut shares = Vec::new();
        let clear = |share| {
            shares.push(share);
            table.clear().and_then(|()| db.commit()).unwrap();
            ControlFlow::Continue(())
        };
        table.export(Export::new(path("busy.npz")).on_progress(clear)).unwrap();
        assert!(
            std::fs::read(path("busy.npz")).unwrap() == std::fs::read(path("calm.npz")).unwrap()
        );
        assert!(shares.is_sorted() && shares[0] < 0.01 && shares[shares.len() - 1] > 0.99);
    }
}
