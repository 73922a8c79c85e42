//! The run: who is part of it, and the checkpoint that it goes on from.
//!
//! An opening, or a client of a server, joins the run when it calls `resume` or makes a checkpoint
//! to resume from. Only one is part of it at a time.

use super::engine::Moment;
use crate::model::{Author, FIRST_CLIENT_STREAM};
use crate::storage::{Catalog, MARK_OF_A_CLOSED_FILE, MARK_OF_A_CRASHED_FILE, SavedTable};
use crate::table::TableState;

/// How an opening, or a client, leaves the run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exit {
    Clean,
    /// It counts as having died, although the file is closed.
    Failure,
}

impl Moment<'_> {
    /// `author` is the run from now on. `has_gone` says whether its predecessor is no longer at
    /// work, for only then are that one's changes the run's to rewind.
    pub fn join_run(&mut self, catalog: &mut Catalog, author: Author, has_gone: bool) {
        let predecessor = catalog.run().filter(|&run| run == author || has_gone);
        for state in &mut self.states {
            match predecessor.filter(|&run| state.authorship.is_only_changed_by(run)) {
                Some(run) => state.authorship.settle(Some(run)),
                None => state.authorship.settle_for_joiner(author),
            }
        }
        catalog.set_run(Some(author));
    }

    /// The steps of a program that makes no checkpoints, and closes cleanly, are there to stay.
    pub fn leave_run(&mut self, catalog: &mut Catalog, author: Author, exit: Exit) {
        if catalog.run() != Some(author) {
            return;
        }
        // A checkpoint without a state may be anyone's, unless this opening has made it.
        let keeps_steps = exit == Exit::Clean
            && !catalog.run_has_checkpointed
            && catalog.run_has_state() == Some(false);
        let run = Some(author).filter(|_| !keeps_steps);
        self.states.iter_mut().for_each(|state| state.authorship.settle(run));
        catalog.set_run(None);
        if exit == Exit::Clean {
            catalog.forget_initial_run();
        }
    }
}

/// Whose the changes between a checkpoint and now are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Run,
    /// A crashed file of format 1, whose new steps are neither imported nor a client's.
    ProbablyRun,
    Outside,
}

/// Whether [`owner_of_changes`] may look at the table's episodes.
pub(super) fn needs_steps_to_judge(now: &SavedTable) -> bool {
    now.outside_mark == MARK_OF_A_CRASHED_FILE
}

pub(super) fn owner_of_changes(then: &SavedTable, now: &SavedTable, state: &TableState) -> Owner {
    // Those that were imported, or written through a server.
    let has_others_steps = || {
        let all = state.episodes();
        all.iter().any(|(id, e)| e.stream >= FIRST_CLIENT_STREAM && all.reaches(id, then.held.end))
    };
    let has_same_steps = then.stamp == now.stamp;
    match now.outside_mark {
        // The script that resumes may have made a new table of the old name by now.
        _ if then.name != now.name => Owner::Outside,
        mark if mark == then.outside_mark || now.has_same_contents(then) => Owner::Run,
        MARK_OF_A_CLOSED_FILE | MARK_OF_A_CRASHED_FILE if has_same_steps => Owner::Run,
        MARK_OF_A_CRASHED_FILE if !has_others_steps() => Owner::ProbablyRun,
        _ => Owner::Outside,
    }
}
