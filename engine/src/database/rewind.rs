//! Putting tables back as a checkpoint has them, and keeping what that displaces.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use super::engine::{Engine, Moment, table_place};
use super::run::{Owner, needs_steps_to_judge, owner_of_changes};
use crate::model::{Author, Context, Result};
use crate::storage::{Catalog, Checkpoint, NewCheckpoint, Outbox, SavedTable};

/// The checkpoint that keeps the steps of a run that starts over.
const SET_ASIDE_NAME: &str = "set-aside";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Restore { is_resume_point: bool },
    Resume,
    Undo,
}

pub(super) struct Rewind {
    /// With only the chosen tables, and with where the run is to go on from afterwards.
    pub to: Checkpoint,
    pub purpose: Purpose,
    pub author: Author,
    pub keep_open: bool,
}

/// What a rewind does with each of its tables.
#[derive(Default)]
struct Fates {
    /// Each as it was then, and as it is now.
    rewound: Vec<(SavedTable, SavedTable)>,
    /// Those that others have changed, likewise.
    left: Vec<(SavedTable, SavedTable)>,
    /// Whether steps go that the undo state alone would not keep long enough.
    sets_aside: bool,
}

impl Fates {
    /// Renames the tables that stay as they are, but have a name that another gets back.
    fn free_names(&mut self, present: &[SavedTable]) {
        let renamed = self.rewound.iter().filter(|(then, now)| then.name != now.name);
        let wanted = Vec::from_iter(renamed.map(|both| both.0.name.clone()));
        for now in present.iter().filter(|now| !now.is_deleted() && wanted.contains(&now.name)) {
            if self.rewound.iter().all(|both| both.1.number != now.number) {
                let all = present.iter().chain(self.rewound.iter().map(|both| &both.0));
                let taken = HashSet::<&str>::from_iter(all.map(|table| &*table.name));
                let mut names = (2..).map(|number| format!("{}-{number}", now.name));
                let name = names.find(|name| !taken.contains(&**name)).unwrap_or_default();
                self.rewound.push((SavedTable { name, ..now.clone() }, now.clone()));
            }
        }
    }
}

impl Rewind {
    fn fates(&self, moment: &Moment<'_>, present: &[SavedTable]) -> Fates {
        let (mut fates, is_resume) = (Fates::default(), self.purpose == Purpose::Resume);
        for (now, state) in present.iter().zip(&moment.states) {
            let Some(then) = self.to.tables.iter().find(|then| then.number == now.number) else {
                continue;
            };
            let owner = if is_resume { owner_of_changes(then, now, state) } else { Owner::Run };
            if owner == Owner::Outside {
                fates.left.push((then.clone(), now.clone()));
                continue;
            }
            let starts_over = is_resume && self.to.is_initial;
            fates.sets_aside |= now.stamp != then.stamp && (starts_over || owner != Owner::Run);
            fates.rewound.push((then.clone(), now.clone()));
        }
        fates.free_names(present);
        fates
    }

    /// The positions of a dead run's samplers are nothing that its user would want back.
    fn displaces_anything(&self, fates: &Fates, catalog: &Catalog) -> bool {
        let is_resume = self.purpose == Purpose::Resume;
        let differs = |(then, now): &(SavedTable, SavedTable)| {
            !now.has_same_contents(then)
                || now.name != then.name
                || (!is_resume && now.samplers != then.samplers)
        };
        self.purpose == Purpose::Undo
            || (!is_resume && self.to.resume_point != catalog.resume_point_id())
            || fates.rewound.iter().any(differs)
    }
}

impl Engine {
    /// Returns what the user should be told.
    pub(super) fn rewind(
        &self,
        moment: &mut Moment<'_>,
        catalog: &mut Catalog,
        rewind: &Rewind,
    ) -> Result<Vec<String>> {
        // Committed first, so that the old index can be freed before the new one is built.
        let outbox = moment.capture(catalog);
        self.write(catalog, outbox)?;
        // Trying an undo again after an error must not undo the first attempt.
        let is_undo = rewind.purpose == Purpose::Undo;
        if catalog.take_refused_undo() && is_undo {
            return Ok(Vec::new());
        }
        let present = catalog.tables()?;
        moment.load(|number| needs_steps_to_judge(&present[number])).at(|| self.path.display())?;
        let fates = rewind.fates(moment, &present);
        self.put_back(moment, rewind, &fates).at(|| self.path.display())?;

        let mut notices: Vec<_> = fates.left.iter().map(|t| self.left_notice(rewind, t)).collect();
        if fates.sets_aside {
            notices.push(self.set_aside(catalog));
        }
        if !catalog.has_undo() || rewind.displaces_anything(&fates, catalog) {
            catalog.set_undo(&self.storage, Some(self.undo_state(rewind, &fates)));
        }
        if !fates.rewound.is_empty() {
            self.epoch.store(catalog.begin_epoch(), SeqCst);
        }
        catalog.set_resume_point(rewind.to.resume_point);
        catalog.touch();
        let outbox = moment.capture(catalog);
        if let Err(cause) = self.write(catalog, outbox) {
            if is_undo {
                catalog.note_refused_undo();
            }
            return Err(cause);
        }
        Ok(notices)
    }

    /// Changes the tables in memory: all of them or none.
    fn put_back(&self, moment: &mut Moment<'_>, rewind: &Rewind, fates: &Fates) -> Result<()> {
        let unchanged = fates.rewound.iter().filter(|(then, now)| now.has_same_steps(then));
        let staying: HashSet<usize> =
            unchanged.chain(&fates.left).map(|both| both.0.number).collect();
        moment.load(|number| staying.contains(&number))?;
        let snapshot = self.storage.snapshot()?;
        let load = |moment: &mut Moment<'_>, saved: &SavedTable| {
            let table = saved.within(&self.storage, &snapshot);
            moment.state_of(saved).load(table).at(|| table_place(saved))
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
            moment.tables[then.number].name.set(&then.name);
            let state = moment.state_of(then);
            state.resume_writing(then);
            state.authorship.inherited_head = state.authorship.inherited_head.min(then.held.end);
            state.authorship.set_mark(then.outside_mark);
            if rewind.purpose == (Purpose::Restore { is_resume_point: false }) {
                state.authorship.note_borrowed_steps(rewind.author, || self.storage.new_series());
            }
            state.is_cut_due = !rewind.keep_open;
            state.cut_if_due();
        }
        for (then, _) in fates.left.iter().filter(|(_, now)| !now.is_deleted()) {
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

    fn undo_state(&self, rewind: &Rewind, fates: &Fates) -> Vec<SavedTable> {
        let mut tables: Vec<_> = fates.rewound.iter().map(|(_, now)| now.clone()).collect();
        // Steps that their user brings back are not for the next resume to take away again.
        if rewind.purpose == Purpose::Resume {
            tables.iter_mut().for_each(|table| table.outside_mark = self.storage.new_series());
        }
        tables
    }

    fn set_aside(&self, catalog: &mut Catalog) -> String {
        let name = &catalog.unused_name(SET_ASIDE_NAME);
        let notice = format!(
            "{}: the steps written after the run's last checkpoint are kept as the checkpoint \
             {name:?}; restore it to have them back, or delete it to free their space",
            self.path.display()
        );
        let author = Author::Outsider;
        let new = NewCheckpoint { name, author, is_initial: false, keep_last: None, state: &[] };
        catalog.add_checkpoint(&self.storage, new, false, &mut Outbox::default());
        notice
    }

    fn left_notice(&self, rewind: &Rewind, (then, now): &(SavedTable, SavedTable)) -> String {
        let change = match now.is_deleted() {
            _ if then.name == now.name => "changed from outside this run",
            true => "deleted",
            false => "renamed",
        };
        format!(
            "{}: it was {change} after the checkpoint {:?}, so it is left as it is and the run does \
             not go on exactly; restoring that checkpoint would rewind it",
            self.place_of_table(&then.name),
            rewind.to.name
        )
    }
}
