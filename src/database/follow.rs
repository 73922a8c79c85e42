//! How a read-only database keeps up with the file's writer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::engine::{Engine, table_place};
use crate::error::{Context, Result};
use crate::store::records::{ROOT, RootRecord};
use crate::table::TableState;

/// Looking at the file costs about as much as a batch, so samplers do it only this often.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Freshness {
    /// As of the writer's last commit.
    Latest,
    /// At most [`POLL_INTERVAL`] behind it.
    Recent,
}

/// When to look at a file again.
pub(crate) struct Poll {
    opened: Instant,
    /// In microseconds since `opened`.
    next: AtomicU64,
}

impl Poll {
    pub fn new() -> Self {
        Self { opened: Instant::now(), next: 0.into() }
    }

    #[inline]
    pub fn is_due(&self, freshness: Freshness) -> bool {
        freshness == Freshness::Latest || self.micros_in(Duration::ZERO) >= self.next.load(Relaxed)
    }

    pub fn hasten(&self) {
        self.next.store(0, Relaxed);
    }

    pub fn postpone(&self) {
        self.next.store(self.micros_in(POLL_INTERVAL), Relaxed);
    }

    fn micros_in(&self, delay: Duration) -> u64 {
        (self.opened.elapsed() + delay).as_micros() as u64
    }
}

pub(super) struct Follower {
    poll: Poll,
    /// The transaction that the tables reflect; 0 if none.
    commit_number: AtomicU64,
}

impl Follower {
    pub fn new() -> Self {
        Self { poll: Poll::new(), commit_number: 0.into() }
    }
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
        let mut catalog = self.catalog.lock();
        change();
        catalog.root = RootRecord::default();
        follower.commit_number.store(0, Relaxed);
        drop(catalog);
        self.follow(follower)
    }

    pub(super) fn follow(&self, follower: &Follower) -> Result<()> {
        let mut catalog = self.catalog.lock();
        let snapshot = self.storage.store.snapshot()?;
        let commit_number = snapshot.commit_number()?;
        if commit_number != follower.commit_number.load(Relaxed) {
            let root: RootRecord = snapshot.record(ROOT)?;
            // If this attempt fails midway, the next one must reload everything.
            follower.poll.hasten();
            follower.commit_number.store(0, Relaxed);
            let known = std::mem::take(&mut catalog.root);
            let mut tables = self.tables.write();
            for record in root.tables.iter().skip(tables.len()) {
                self.create_table(
                    &mut tables,
                    &record.name,
                    TableState::new(&self.storage, record.settings.clone()),
                )?;
            }
            drop(tables);
            self.at_one_moment(|moment| {
                let mut states = moment.states.iter_mut().zip(&root.tables).enumerate();
                states.try_for_each(|(number, (state, record))| {
                    match known.tables.get(number).filter(|_| known.epoch == root.epoch) {
                        Some(known) if known.has_same_steps(record) => Ok(()),
                        Some(_) => state.follow(record, &snapshot),
                        None => state.load_as_follower(record, &snapshot),
                    }
                    .at(|| table_place(record))
                })
            })?;
            catalog.root = root;
            follower.commit_number.store(commit_number, Relaxed);
        }
        follower.poll.postpone();
        Ok(())
    }
}
