//! Going back to a checkpoint: on request, to resume a run, or to undo either.

use std::io::Write;

use serde::{Deserialize, Serialize};

use super::Database;
use super::engine::{Engine, Moment};
use super::rewind::{Purpose, Rewind};
use crate::model::{Author, Context, IMPORT_STREAM, Result, bail};
use crate::storage::{Catalog, Checkpoint, NewCheckpoint, SavedTable};

const INITIAL_NAME: &str = "initial";

/// Settings for [`Database::restore_with`] and [`Database::resume_with`].
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct RestoreOptions {
    pub(crate) name: Option<String>,
    pub(crate) tables: Option<Vec<String>>,
    pub(crate) keep_open: bool,
}

impl RestoreOptions {
    /// All the tables of the trainer's newest checkpoint or, to resume, of the one where its run is.
    pub fn newest() -> Self {
        Self::default()
    }

    /// All the tables of the checkpoint with this name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    crate::setters! {
        /// Restores only these tables, with their samplers.
        fn tables(names: impl IntoIterator<Item = impl Into<String>>)
            => tables = Some(names.into_iter().map(Into::into).collect());
        /// Leaves open episodes open, for a trainer that also restores its environments. The run
        /// then goes on exactly as if it had never stopped.
        fn keep_open(keep_open: bool) => keep_open = keep_open;
    }
}

/// The result of [`Database::resume_quietly`].
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Resumed {
    /// The trainer's bytes, or `None` on a first run.
    pub state: Option<Vec<u8>>,
    /// Sentences for the user: which tables were left as they are, and where steps were set aside.
    pub notices: Vec<String>,
}

impl Resumed {
    #[doc(hidden)]
    pub fn print_notices(self) -> Option<Vec<u8>> {
        for notice in self.notices {
            // A closed stderr is no reason to fail a resume that has happened.
            let _ = writeln!(std::io::stderr(), "replaydb: {notice}");
        }
        self.state
    }
}

impl Database {
    /// Puts the tables and their named samplers back as they were at a checkpoint, durably, and
    /// returns the trainer's bytes. Open episodes are cut, and the run goes on from there.
    ///
    /// Steps evicted since come back. Tables created since are left alone, and samplers created
    /// since start over. Tables get their names back, and a later one that has taken such a name gets
    /// `-2` after it. Later checkpoints stay valid, and so do table and sampler values.
    ///
    /// # Errors
    /// `NotFound` if there is no such checkpoint.
    pub fn restore(&self, name: &str) -> Result<Vec<u8>> {
        self.restore_with(&RestoreOptions::named(name))
    }

    /// As [`Self::restore`], with more choices.
    ///
    /// # Errors
    /// `NotFound` if there is no such checkpoint, or it lacks a table that is named.
    pub fn restore_with(&self, options: &RestoreOptions) -> Result<Vec<u8>> {
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let position = catalog.find(options.name.as_deref()).at(|| engine.path.display())?;
        let (mut to, is_whole) =
            chosen_tables(catalog, position, options).at(|| engine.path.display())?;
        let state =
            catalog.read_state(&engine.storage, position, false).at(|| engine.path.display())?;
        to.resume_point = match is_whole {
            true => catalog.resume_point_after_restoring(position),
            false => catalog.resume_point_id(),
        };
        let purpose =
            Purpose::Restore { is_resume_point: to.resume_point == Some(catalog.id_at(position)) };
        let rewind = Rewind { to, purpose, author: self.author, keep_open: options.keep_open };
        engine.at_one_moment(|moment| engine.rewind(moment, catalog, &rewind))?;
        Ok(state.unwrap_or_default())
    }

    /// Goes back to the state that the last restore or resume displaced. That is kept until the
    /// next checkpoint, or the next of those calls that displaces anything. An undo counts as a
    /// restore, so it can be undone in turn.
    ///
    /// # Errors
    /// `NotFound` if there is nothing to undo.
    pub fn undo_restore(&self) -> Result<()> {
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let Some(to) = catalog.undo()? else {
            let path = engine.path.display();
            bail!(
                NotFound,
                "{path}: there has been no restore since the last checkpoint, so there is none to undo"
            );
        };
        let rewind = Rewind { to, purpose: Purpose::Undo, author: self.author, keep_open: true };
        engine.at_one_moment(|moment| engine.rewind(moment, catalog, &rewind)).map(drop)
    }

    /// Goes back to the trainer's last checkpoint, or to the one that has been restored since, and
    /// returns the trainer's bytes. On a first run it returns `None`.
    ///
    /// It rewinds only what the run itself wrote. A table that anyone else has changed since is left
    /// as it is, apart from its samplers, and a line on stderr says so.
    ///
    /// A first run gets a checkpoint named `initial`, so create the tables first. If the run dies
    /// before it makes its own, it starts over from there, and its steps are kept as the checkpoint
    /// `set-aside`. If it closes, they stay in the tables.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn resume(&self) -> Result<Option<Vec<u8>>> {
        self.resume_with(&RestoreOptions::newest())
    }

    /// As [`Self::resume`], with more choices.
    ///
    /// # Errors
    /// `NotFound` if a checkpoint or a table that is named is not there.
    pub fn resume_with(&self, options: &RestoreOptions) -> Result<Option<Vec<u8>>> {
        self.resume_quietly(options).map(Resumed::print_notices)
    }

    /// As [`Self::resume_with`], but returns what that would print.
    ///
    /// # Errors
    /// As [`Self::resume_with`].
    pub fn resume_quietly(&self, options: &RestoreOptions) -> Result<Resumed> {
        self.resume_among(options, |_| false)
    }

    /// For the adapters: whether restoring `table` would remove steps that were imported into it
    /// before this opening.
    #[doc(hidden)]
    pub fn has_others_imports_since(&self, checkpoint: &str, table: &str) -> Result<bool> {
        let catalog = self.session.lock_catalog()?;
        let saved = catalog.checkpoint(catalog.find(Some(checkpoint))?)?;
        let then = saved.tables.iter().find(|then| then.name == table);
        let Some((then, table)) = then.zip(self.session.find_table(table)) else {
            return Ok(false);
        };
        table.load_if_due().at(|| self.session.place_of_table(&then.name))?;
        let state = table.state.read();
        let (all, inherited) = (state.episodes(), state.authorship.inherited_head);
        let mut imported = all.iter().filter(|(_, episode)| episode.stream == IMPORT_STREAM);
        Ok(imported.any(|(id, _)| all.reaches(id, then.held.end) && !all.reaches(id, inherited)))
    }

    /// `is_connected` tells which clients of a server are still at work.
    pub(crate) fn resume_among(
        &self,
        options: &RestoreOptions,
        is_connected: impl Fn(u128) -> bool,
    ) -> Result<Resumed> {
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let named = options.name.as_deref().map(|name| catalog.find(Some(name)));
        let named = named.transpose().at(|| engine.path.display())?;
        let Some(position) = named.or(catalog.resume_point()) else {
            // A first run gets a checkpoint to start over from.
            let (name, author) = (INITIAL_NAME, self.author);
            let initial =
                NewCheckpoint { name, author, is_initial: true, keep_last: None, state: &[] };
            return engine.add_checkpoint(catalog, initial).map(|()| Resumed::default());
        };
        let (mut to, _) = chosen_tables(catalog, position, options).at(|| engine.path.display())?;
        to.resume_point = Some(catalog.id_at(position));
        let state =
            catalog.read_state(&engine.storage, position, true).at(|| engine.path.display())?;
        let has_gone =
            !matches!(catalog.run(), Some(Author::Client(client)) if is_connected(client));
        let (author, keep_open) = (self.author, options.keep_open);
        let rewind = Rewind { to, purpose: Purpose::Resume, author, keep_open };
        let mut notices = engine.at_one_moment(|moment| -> Result<_> {
            let mut notices = engine.lost_import_notices(moment, catalog);
            moment.join_run(catalog, author, has_gone);
            notices.extend(engine.rewind(moment, catalog, &rewind)?);
            Ok(notices)
        })?;
        notices.extend(engine.later_table_notices(catalog, position)?);
        Ok(Resumed { state, notices })
    }
}

impl Engine {
    fn lost_import_notices(&self, moment: &Moment<'_>, catalog: &Catalog) -> Vec<String> {
        let all = moment.tables.iter().zip(&moment.states).filter(|_| catalog.run().is_none());
        let notice = |name: &str| {
            format!(
                "{}: an import before resume pushed steps out of it, and has been rewound; to keep \
                 it, import after resume",
                self.place_of_table(name)
            )
        };
        let losing = all.filter(|(_, state)| state.authorship.loses_import_by_joining());
        losing.map(|(table, _)| notice(table.name.get())).collect()
    }

    /// For the tables that the run itself has made and written to after the checkpoint.
    fn later_table_notices(&self, catalog: &Catalog, position: usize) -> Result<Vec<String>> {
        let (Checkpoint { name, tables, .. }, now) =
            (catalog.checkpoint(position)?, catalog.tables()?);
        let later = now.iter().skip(tables.len());
        let notice = |table: &SavedTable| {
            format!(
                "{}: it was made after the checkpoint {name:?}, so it keeps its steps and the run \
                 does not go on exactly; make the tables before the first resume",
                self.place_of_table(&table.name)
            )
        };
        let is_runs_own = |table: &&SavedTable| table.outside_mark == 0 && table.source.is_none();
        Ok(later.filter(is_runs_own).filter(|table| !table.held.is_empty()).map(notice).collect())
    }
}

/// The checkpoint without the tables that are not chosen, and whether all are.
fn chosen_tables(
    catalog: &Catalog,
    position: usize,
    options: &RestoreOptions,
) -> Result<(Checkpoint, bool)> {
    let mut checkpoint = catalog.checkpoint(position)?;
    let Some(chosen) = &options.tables else { return Ok((checkpoint, true)) };
    let present = checkpoint.tables.iter().filter(|table| !table.is_deleted());
    let names = Vec::from_iter(present.map(|table| table.name.clone()));
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(name)) {
        let name = checkpoint.name;
        bail!(NotFound, "checkpoint {name:?} has no table {unknown:?}, only {names:?}");
    }
    checkpoint.tables.retain(|table| chosen.contains(&table.name));
    Ok((checkpoint, names.iter().all(|name| chosen.contains(name))))
}
