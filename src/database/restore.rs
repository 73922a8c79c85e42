//! Going back to a checkpoint: on request, to resume a run, or to undo either.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;

use super::Database;
use super::catalog::Catalog;
use super::checkpoint::find;
use super::engine::{Engine, Moment, table_place};
use super::run::{Owner, owner_of_changes};
use crate::column::{Outbox, read_bytes};
use crate::error::{Context, Result, bail};
use crate::store::records::{CheckpointKind, CheckpointRecord, TableRecord};
use crate::table::{Author, Authorship};

/// The checkpoint that keeps the steps of a run that starts over.
const SET_ASIDE_NAME: &str = "set-aside";

/// Settings for [`Database::restore_with`] and [`Database::resume_with`].
#[derive(Clone, Debug, Default)]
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

    /// Restores only these tables, with their samplers.
    pub fn tables<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.tables = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Leaves open episodes open, for a trainer that also restores its environments. The run then
    /// goes on exactly as if it had never stopped.
    pub fn keep_open(mut self, keep_open: bool) -> Self {
        self.keep_open = keep_open;
        self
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
    pub(crate) fn print_notices(self) -> Option<Vec<u8>> {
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
    /// since start over. Later checkpoints stay valid, and so do table and sampler values.
    pub fn restore(&self, name: &str) -> Result<Vec<u8>> {
        self.restore_with(&RestoreOptions::named(name))
    }

    /// As [`Self::restore`], with more choices.
    pub fn restore_with(&self, options: &RestoreOptions) -> Result<Vec<u8>> {
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let position =
            find(catalog.checkpoints(), options.name.as_deref()).at(|| engine.path.display())?;
        let (mut to, state) = engine.read_checkpoint(catalog, position, options)?;
        let is_whole = to.tables.len() == catalog.checkpoints()[position].tables.len();
        let point = catalog.resume_point_after_restoring(position);
        to.resume_point = if is_whole { point } else { catalog.root.resume_point };
        let purpose = Purpose::Restore {
            is_resume_point: to.resume_point == Some(catalog.root.checkpoints[position]),
        };
        let rewind = Rewind { to, purpose, author: self.author, keep_open: options.keep_open };
        engine.at_one_moment(|moment| engine.rewind(moment, catalog, &rewind)).map(|_| state)
    }

    /// Goes back to the state that the last restore or resume displaced. That is kept until the
    /// next checkpoint, or the next of those calls that displaces anything. An undo counts as a
    /// restore, so it can be undone in turn.
    pub fn undo_restore(&self) -> Result<()> {
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let Some(to) = catalog.undo().cloned() else {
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
    pub fn resume(&self) -> Result<Option<Vec<u8>>> {
        self.resume_with(&RestoreOptions::newest())
    }

    /// As [`Self::resume`], with more choices.
    pub fn resume_with(&self, options: &RestoreOptions) -> Result<Option<Vec<u8>>> {
        self.resume_quietly(options).map(Resumed::print_notices)
    }

    /// As [`Self::resume_with`], but returns what that would print.
    pub fn resume_quietly(&self, options: &RestoreOptions) -> Result<Resumed> {
        self.resume_among(options, |_| false)
    }

    /// `is_connected` tells which clients of a server are still at work.
    pub(crate) fn resume_among(
        &self,
        options: &RestoreOptions,
        is_connected: impl Fn(u128) -> bool,
    ) -> Result<Resumed> {
        let (engine, catalog) = (&self.session, &mut *self.session.lock_catalog()?);
        let named = options.name.as_deref().map(|name| find(catalog.checkpoints(), Some(name)));
        let named = named.transpose().at(|| engine.path.display())?;
        let Some(position) = named.or(catalog.resume_point()) else {
            return engine.begin_run(catalog, self.author).map(|()| Resumed::default());
        };
        let (mut to, state) = engine.read_checkpoint(catalog, position, options)?;
        to.resume_point = Some(catalog.root.checkpoints[position]);
        let state = (to.kind != CheckpointKind::Initial).then_some(state);
        let has_gone = !catalog.root.run_client.is_some_and(is_connected);
        let (author, keep_open) = (self.author, options.keep_open);
        let mut notices = engine.at_one_moment(|moment| {
            moment.join_run(catalog, author, has_gone);
            engine.rewind(
                moment,
                catalog,
                &Rewind { to, purpose: Purpose::Resume, author, keep_open },
            )
        })?;
        notices.extend(engine.later_table_notices(catalog, position));
        Ok(Resumed { state, notices })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Restore { is_resume_point: bool },
    Resume,
    Undo,
}

struct Rewind {
    /// With only the chosen tables, and with where the run is to go on from afterwards.
    to: CheckpointRecord,
    purpose: Purpose,
    author: Author,
    keep_open: bool,
}

/// What a rewind does with each of its tables.
#[derive(Default)]
struct Fates {
    /// Each as it was then, and as it is now.
    rewound: Vec<(TableRecord, TableRecord)>,
    /// Those that others have changed, as they were then.
    left: Vec<TableRecord>,
    /// Whether steps go that the undo state alone would not keep long enough.
    sets_aside: bool,
}

impl Rewind {
    fn fates(&self, moment: &Moment<'_>, present: &[TableRecord]) -> Fates {
        let (mut fates, is_resume) = (Fates::default(), self.purpose == Purpose::Resume);
        for (now, state) in present.iter().zip(&moment.states) {
            let Some(then) = self.to.tables.iter().find(|then| then.name == now.name) else {
                continue;
            };
            let owner = if is_resume { owner_of_changes(then, now, state) } else { Owner::Run };
            if owner == Owner::Outside {
                fates.left.push(then.clone());
                continue;
            }
            let starts_over = is_resume && self.to.kind == CheckpointKind::Initial;
            fates.sets_aside |= now.stamp != then.stamp && (starts_over || owner != Owner::Run);
            fates.rewound.push((then.clone(), now.clone()));
        }
        fates
    }

    /// The positions of a dead run's samplers are nothing that its user would want back.
    fn displaces_anything(&self, fates: &Fates, catalog: &Catalog) -> bool {
        let is_resume = self.purpose == Purpose::Resume;
        let differs = |(then, now): &(TableRecord, TableRecord)| {
            !now.has_same_contents(then) || (!is_resume && now.samplers != then.samplers)
        };
        self.purpose == Purpose::Undo
            || (!is_resume && self.to.resume_point != catalog.root.resume_point)
            || fates.rewound.iter().any(differs)
    }
}

impl Engine {
    /// The record with only the chosen tables, and the trainer's bytes.
    fn read_checkpoint(
        &self,
        catalog: &Catalog,
        position: usize,
        options: &RestoreOptions,
    ) -> Result<(CheckpointRecord, Vec<u8>)> {
        let mut record = catalog.checkpoints()[position].clone();
        let place = format!("{}: checkpoint {:?}", self.path.display(), record.name);
        if let Some(chosen) = &options.tables {
            let names: Vec<_> = record.tables.iter().map(|table| &table.name).collect();
            if let Some(unknown) = chosen.iter().find(|name| !names.contains(name)) {
                bail!(NotFound, "{place} has no table {unknown:?}, only {names:?}");
            }
            record.tables.retain(|table| chosen.contains(&table.name));
        }
        let state = read_bytes(&self.storage.store.snapshot()?, record.state).at(|| place)?;
        Ok((record, state))
    }

    /// Returns what the user should be told.
    fn rewind(
        &self,
        moment: &mut Moment<'_>,
        catalog: &mut Catalog,
        rewind: &Rewind,
    ) -> Result<Vec<String>> {
        // Committed first, so that the old index can be freed before the new one is built.
        let mut outbox = Outbox::default();
        moment.capture(catalog, &mut outbox);
        self.write(catalog, outbox)?;
        // Trying an undo again after an error must not undo the first attempt.
        let is_undo = rewind.purpose == Purpose::Undo;
        if catalog.refused_undo.take().is_some_and(|outcome| outcome == catalog.root.tables)
            && is_undo
        {
            return Ok(Vec::new());
        }
        let before = catalog.root.tables.clone();
        let fates = rewind.fates(moment, &before);
        self.put_back(moment, rewind, &fates).at(|| self.path.display())?;

        let mut notices: Vec<_> = fates.left.iter().map(|t| self.left_notice(rewind, t)).collect();
        if fates.sets_aside {
            notices.push(self.set_aside(catalog, before));
        }
        if catalog.undo().is_none() || rewind.displaces_anything(&fates, catalog) {
            let undo = self.undo_state(catalog, rewind, &fates);
            catalog.set_undo(&self.storage, Some(undo));
        }
        if !fates.rewound.is_empty() {
            catalog.root.epoch += 1;
            self.epoch.store(catalog.root.epoch, SeqCst);
        }
        catalog.set_resume_point(rewind.to.resume_point);
        catalog.touch();
        let mut outbox = Outbox::default();
        moment.capture(catalog, &mut outbox);
        if let Err(cause) = self.write(catalog, outbox) {
            catalog.refused_undo = is_undo.then(|| catalog.root.tables.clone());
            return Err(cause);
        }
        Ok(notices)
    }

    /// Changes the tables in memory: all of them or none.
    fn put_back(&self, moment: &mut Moment<'_>, rewind: &Rewind, fates: &Fates) -> Result<()> {
        let snapshot = self.storage.store.snapshot()?;
        let load = |moment: &mut Moment<'_>, record: &TableRecord| {
            moment.state_of(record).load(record, &snapshot).at(|| table_place(record))
        };
        let changed = || fates.rewound.iter().filter(|(then, now)| !now.has_same_steps(then));
        if let Err(cause) = changed().try_for_each(|(then, _)| load(moment, then)) {
            for (_, now) in changed() {
                load(moment, now).map_err(|cause| self.fail(cause))?;
                moment.state_of(now).resume_writing(now);
            }
            return Err(cause);
        }
        for (then, _) in &fates.rewound {
            let state = moment.state_of(then);
            state.resume_writing(then);
            state.authorship = Authorship::with_mark(then.outside_mark);
            if rewind.purpose == (Purpose::Restore { is_resume_point: false }) {
                state.authorship.note_borrowed_steps(rewind.author, || self.storage.new_series());
            }
            state.is_cut_due = !rewind.keep_open;
            state.cut_if_due();
        }
        for then in &fates.left {
            let state = moment.state_of(then);
            state.put_samplers_back(then);
            // Through a server, the open episodes may be those of actors that are still at work.
            if rewind.author == Author::Opener {
                state.fit_streams_to(then);
                state.is_cut_due = !rewind.keep_open;
                state.cut_if_due();
            }
        }
        Ok(())
    }

    fn undo_state(&self, catalog: &Catalog, rewind: &Rewind, fates: &Fates) -> CheckpointRecord {
        let mut tables: Vec<_> = fates.rewound.iter().map(|(_, now)| now.clone()).collect();
        // Steps that their user brings back are not for the next resume to take away again.
        if rewind.purpose == Purpose::Resume {
            tables.iter_mut().for_each(|table| table.outside_mark = self.storage.new_series());
        }
        CheckpointRecord { tables, resume_point: catalog.root.resume_point, ..Default::default() }
    }

    fn set_aside(&self, catalog: &mut Catalog, tables: Vec<TableRecord>) -> String {
        let name = catalog.unused_name(SET_ASIDE_NAME);
        let notice = format!(
            "{}: the steps written after the run's last checkpoint are kept as the checkpoint \
             {name:?}; restore it to have them back, or delete it to free their space",
            self.path.display()
        );
        let record = CheckpointRecord { name, tables, ..CheckpointRecord::default() };
        catalog.push_checkpoint(&self.storage, record, false);
        notice
    }

    /// For the tables that the run itself has made and written to after the checkpoint.
    fn later_table_notices(&self, catalog: &Catalog, position: usize) -> Vec<String> {
        let CheckpointRecord { name, tables, .. } = &catalog.checkpoints()[position];
        let later = catalog.root.tables.iter().skip(tables.len());
        let notice = |table: &TableRecord| {
            format!(
                "{}: it was made after the checkpoint {name:?}, so it keeps its steps and the run \
                 does not go on exactly; make the tables before the first resume",
                self.place_of_table(&table.name)
            )
        };
        let is_runs_own = |table: &&TableRecord| table.outside_mark == 0 && table.source.is_none();
        later.filter(is_runs_own).filter(|table| table.oldest < table.head).map(notice).collect()
    }

    fn left_notice(&self, rewind: &Rewind, table: &TableRecord) -> String {
        format!(
            "{}: it was changed from outside this run after the checkpoint {:?}, so it is left as \
             it is and the run does not go on exactly; restoring that checkpoint would rewind it",
            self.place_of_table(&table.name),
            rewind.to.name
        )
    }
}
