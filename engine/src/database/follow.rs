//! How a read-only database keeps up with the file's writer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use parking_lot::Mutex;

use super::engine::{Engine, table_place};
use crate::model::{Context, Result};
use crate::storage::{Commit, SavedTable};
use crate::table::{Freshness, Poll, TableState};

#[derive(Default)]
pub(super) struct Follower {
    /// The tables as they have been loaded, in the engine's epoch. It is held while they are.
    loaded: Mutex<Vec<SavedTable>>,
    poll: Poll,
    /// The transaction that the tables reflect; 0 if none.
    commit_number: AtomicU64,
}

impl Engine {
    /// Brings a follower up to date. Returns a number that changes whenever its tables do.
    #[inline]
    pub fn catch_up(&self, freshness: Freshness) -> Result<u64> {
        self.check_usable()?;
        let Some(follower) = &self.follower else { return Ok(0) };
        if follower.poll.is_due(freshness) {
            self.follow(follower).at(|| self.path.display())?;
        }
        Ok(follower.commit_number.load(Relaxed))
    }

    /// Makes `change`, and loads every table again.
    pub(super) fn reload_with(&self, follower: &Follower, change: impl FnOnce()) -> Result<()> {
        let mut loaded = follower.loaded.lock();
        change();
        loaded.clear();
        follower.commit_number.store(0, Relaxed);
        drop(loaded);
        self.follow(follower)
    }

    pub(super) fn follow(&self, follower: &Follower) -> Result<()> {
        let mut loaded = follower.loaded.lock();
        if self.storage.snapshot()?.commit_number() != follower.commit_number.load(Relaxed) {
            self.storage.with_last_commit(|commit| self.move_to(&commit, follower, &mut loaded))?;
        }
        follower.poll.postpone();
        Ok(())
    }

    fn move_to(
        &self,
        commit: &Commit<'_>,
        follower: &Follower,
        loaded: &mut Vec<SavedTable>,
    ) -> Result<()> {
        let (newest, is_same_epoch) = (commit.tables()?, commit.epoch() == self.epoch.load(SeqCst));
        // If this attempt fails midway, the next one must reload everything.
        follower.poll.hasten();
        follower.commit_number.store(0, Relaxed);
        let known = std::mem::take(loaded);
        let mut tables = self.tables.write();
        tables.iter().zip(&newest).for_each(|(table, saved)| table.name.set(&saved.name));
        for saved in newest.iter().skip(tables.len()) {
            let state = TableState::new(&self.storage, saved.settings.clone());
            self.create_table(&mut tables, &saved.name, state)?;
        }
        drop(tables);
        self.at_one_moment(|moment| {
            let mut states = moment.states.iter_mut().zip(&newest).enumerate();
            states.try_for_each(|(number, (state, saved))| {
                let known = known.get(number).filter(|_| is_same_epoch);
                if known.is_some_and(|known| known.has_same_steps(saved)) {
                    return Ok(());
                }
                let table = saved.within(&self.storage, &commit.snapshot);
                state.follow(table, known.is_some()).at(|| table_place(saved))
            })
        })?;
        *loaded = newest;
        self.storage.vouch_for(&commit.snapshot);
        self.epoch.store(commit.epoch(), SeqCst);
        follower.commit_number.store(commit.snapshot.commit_number(), Relaxed);
        Ok(())
    }
}
