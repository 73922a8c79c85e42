//! How a read-only database keeps up with the file's writer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::engine::{Engine, table_place};
use crate::error::{Context, Result};
use crate::store::records::{ROOT, RootRecord};

/// Looking at the file costs about as much as a batch, so samplers do it only this often.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Freshness {
    /// As of the writer's last commit.
    Latest,
    /// At most [`POLL_INTERVAL`] behind it.
    Recent,
}

pub(super) struct Follower {
    opened: Instant,
    /// When to look again, in microseconds since `opened`.
    next_poll: AtomicU64,
    /// The transaction that the tables reflect; 0 if none.
    commit_number: AtomicU64,
}

impl Follower {
    pub fn new() -> Self {
        Self { opened: Instant::now(), next_poll: 0.into(), commit_number: 0.into() }
    }

    fn micros_in(&self, delay: Duration) -> u64 {
        (self.opened.elapsed() + delay).as_micros() as u64
    }
}

impl Engine {
    /// Brings a follower up to date. Returns a number that changes whenever its tables do.
    #[inline]
    pub fn catch_up(&self, freshness: Freshness) -> Result<u64> {
        self.check_usable()?;
        let Some(follower) = &self.follower else { return Ok(0) };
        if freshness == Freshness::Latest
            || follower.micros_in(Duration::ZERO) >= follower.next_poll.load(Relaxed)
        {
            self.follow(follower).at(|| self.path.display())?;
        }
        Ok(follower.commit_number.load(Relaxed))
    }

    pub(super) fn follow(&self, follower: &Follower) -> Result<()> {
        let mut catalog = self.catalog.lock();
        let snapshot = self.storage.store.snapshot()?;
        let commit_number = snapshot.commit_number()?;
        if commit_number != follower.commit_number.load(Relaxed) {
            let root: RootRecord = snapshot.record(ROOT)?;
            // If this attempt fails midway, the next one must reload everything.
            follower.next_poll.store(0, Relaxed);
            follower.commit_number.store(0, Relaxed);
            let known = std::mem::take(&mut catalog.root);
            let mut tables = self.tables.write();
            for record in root.tables.iter().skip(tables.len()) {
                self.push_table(&mut tables, &record.name, record.settings);
            }
            drop(tables);
            self.at_one_moment(|moment| {
                let mut states = moment.states.iter_mut().zip(&root.tables).enumerate();
                states.try_for_each(|(number, (state, record))| {
                    match known.tables.get(number).filter(|_| known.epoch == root.epoch) {
                        Some(known) if known.has_same_steps(record) => Ok(()),
                        Some(_) => state.follow(record, &snapshot),
                        None => state.load(record, &snapshot),
                    }
                    .at(|| table_place(record))
                })
            })?;
            catalog.root = root;
            follower.commit_number.store(commit_number, Relaxed);
        }
        follower.next_poll.store(follower.micros_in(POLL_INTERVAL), Relaxed);
        Ok(())
    }
}
