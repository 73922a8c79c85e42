//! Which epoch the ids in an update are of. An id does not say, so the client remembers.

use std::collections::{HashSet, VecDeque};

const REMEMBERED_IDS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Ledger {
    /// That of the ids that were handed over last.
    epoch: u64,
    recent: VecDeque<u64>,
    /// Those of earlier epochs that have not been handed over again.
    stale: HashSet<u64>,
    /// How many have been handed over or updated in this epoch.
    count: usize,
}

impl Ledger {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn move_to(&mut self, epoch: u64) {
        if epoch != self.epoch {
            if self.stale.len() > REMEMBERED_IDS {
                self.stale.clear();
            }
            self.stale.extend(self.recent.drain(..));
            (self.epoch, self.count) = (epoch, 0);
        }
    }

    pub fn hand_over(&mut self, epoch: u64, ids: impl ExactSizeIterator<Item = u64> + Clone) {
        // A reply can be overtaken by another thread's.
        if epoch < self.epoch {
            return self.stale.extend(ids.take(REMEMBERED_IDS));
        }
        self.move_to(epoch);
        self.count(ids.len());
        if !self.stale.is_empty() {
            ids.clone().for_each(|id| _ = self.stale.remove(&id));
        }
        let surplus = ids.len().saturating_sub(REMEMBERED_IDS);
        self.recent.extend(ids.skip(surplus));
        self.recent.drain(..self.recent.len().saturating_sub(REMEMBERED_IDS));
    }

    pub fn first_stale(&mut self, ids: &[u64]) -> Option<u64> {
        // A client that gets its ids from another process must come to forget too.
        self.count(ids.len());
        let suspects = if self.stale.is_empty() { &[] } else { ids };
        suspects.iter().copied().find(|id| self.stale.contains(id))
    }

    fn count(&mut self, ids: usize) {
        if self.count > 4 * REMEMBERED_IDS {
            self.stale.clear();
        }
        self.count = self.count.saturating_add(ids);
    }
}
