//! The run: who is part of it, and the checkpoint that it goes on from.
//!
//! An opening, or a client of a server, joins the run when it calls `resume` or makes a checkpoint
//! to resume from. Only one is part of it at a time.

use super::catalog::Catalog;
use super::engine::Moment;
use crate::store::format1::{MARK_OF_A_CLOSED_FILE, MARK_OF_A_CRASHED_FILE};
use crate::store::records::{CheckpointKind, CheckpointRecord, TableRecord};
use crate::table::{Author, TableState};

/// The position of the checkpoint that `resume` goes on from. `series` are those of the
/// `checkpoints`, and `wanted` that of the one that it should be.
///
/// If that one is gone, it is the trainer's newest before it, and with a state if any has one.
pub(super) fn resume_point(
    series: &[u64],
    checkpoints: &[CheckpointRecord],
    wanted: Option<u64>,
) -> Option<usize> {
    let wanted = wanted?;
    series.iter().position(|&series| series == wanted).or_else(|| {
        let trainers =
            (0..series.len()).filter(|&n| checkpoints[n].kind == CheckpointKind::Trainer);
        trainers.max_by_key(|&n| (series[n] < wanted, checkpoints[n].state_len > 0, n))
    })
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

    /// For a clean close. A run that has made no checkpoint then has nothing to start over from.
    pub fn leave_run(&mut self, catalog: &mut Catalog, author: Author) {
        if catalog.run() != Some(author) {
            return;
        }
        self.states.iter_mut().for_each(|state| state.authorship.settle(Some(author)));
        catalog.set_run(None);
        let is_initial = |&n: &usize| catalog.checkpoints()[n].kind == CheckpointKind::Initial;
        if let Some(initial) = catalog.resume_point().filter(is_initial) {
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
