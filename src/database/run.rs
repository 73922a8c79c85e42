//! The run: who is part of it, and the checkpoint that it goes on from.
//!
//! An opening, or a client of a server, joins the run when it calls `resume` or makes a checkpoint
//! to resume from. Only one is part of it at a time.

use super::catalog::Catalog;
use super::engine::Moment;
use crate::store::format1::{MARK_OF_A_CLOSED_FILE, MARK_OF_A_CRASHED_FILE, UNKNOWN_RESUME_POINT};
use crate::store::records::{CheckpointKind, CheckpointRecord, RootRecord, TableRecord};
use crate::table::{Author, TableState};

/// The position of the checkpoint that `resume` goes on from.
///
/// If the one that the root names is gone, it is the trainer's newest before it, and with a state
/// if any has one. Format 1 names none, but shows a restore by tables that are as they were then.
pub(super) fn resume_point(root: &RootRecord, checkpoints: &[CheckpointRecord]) -> Option<usize> {
    let (series, wanted) = (&root.checkpoints, root.resume_point?);
    let is_restored = |checkpoint: &CheckpointRecord| {
        let is_same = |(then, now): (&TableRecord, &TableRecord)| {
            (then.stamp, &then.samplers) == (now.stamp, &now.samplers)
        };
        wanted == UNKNOWN_RESUME_POINT
            && root.undo.is_some()
            && checkpoint.tables.iter().zip(&root.tables).all(is_same)
    };
    series.iter().position(|&series| series == wanted).or_else(|| {
        let trainers =
            (0..series.len()).filter(|&n| checkpoints[n].kind == CheckpointKind::Trainer);
        trainers.max_by_key(|&n| {
            (series[n] < wanted, checkpoints[n].state_len > 0, is_restored(&checkpoints[n]), n)
        })
    })
}

/// How an opening, or a client, leaves the run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exit {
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
            && catalog.run_state().is_some_and(|state| state.start == state.end);
        let run = Some(author).filter(|_| !keeps_steps);
        self.states.iter_mut().for_each(|state| state.authorship.settle(run));
        catalog.set_run(None);
        let is_initial = |&n: &usize| catalog.checkpoints()[n].kind == CheckpointKind::Initial;
        if let Some(initial) =
            catalog.resume_point().filter(is_initial).filter(|_| exit == Exit::Clean)
        {
            catalog.remove_checkpoint(initial);
            catalog.set_resume_point(None);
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

pub(super) fn owner_of_changes(then: &TableRecord, now: &TableRecord, state: &TableState) -> Owner {
    let has_same_steps = then.stamp == now.stamp;
    match now.outside_mark {
        mark if mark == then.outside_mark || now.has_same_contents(then) => Owner::Run,
        MARK_OF_A_CLOSED_FILE | MARK_OF_A_CRASHED_FILE if has_same_steps => Owner::Run,
        MARK_OF_A_CRASHED_FILE if !state.has_others_steps_from(then.head) => Owner::ProbablyRun,
        _ => Owner::Outside,
    }
}
