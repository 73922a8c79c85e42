//! Which epoch the ids in an update are of. An id does not say, so the client remembers.

use std::collections::{HashSet, VecDeque};

use engine::model::ids::MAX_STEPS;

use crate::protocol::Doubt;

const REMEMBERED_IDS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Ledger {
    /// The latest that it knows of.
    epoch: u64,
    recent: VecDeque<u64>,
    /// Those of earlier epochs that have not been handed over again.
    stale: HashSet<u64>,
    /// How many have been handed over or updated in this epoch.
    count: usize,
    /// Whether ids that come from elsewhere may be of an earlier epoch.
    is_wary: bool,
    is_used: bool,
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
            (self.epoch, self.count, self.is_wary) = (epoch, 0, true);
        }
    }

    pub fn catch_up(&mut self, epoch: u64) {
        self.move_to(self.epoch.max(epoch));
    }

    /// For an epoch that the client starts its work in.
    pub fn trust_if_unused(&mut self) {
        self.is_wary &= self.is_used;
    }

    pub fn hand_over(&mut self, epoch: u64, ids: impl ExactSizeIterator<Item = u64> + Clone) {
        // A reply can be overtaken by another thread's.
        if epoch < self.epoch {
            return self.stale.extend(ids.take(REMEMBERED_IDS));
        }
        self.move_to(epoch);
        self.count(ids.len());
        self.is_wary &= ids.len() == 0;
        if !self.stale.is_empty() {
            ids.clone().for_each(|id| _ = self.stale.remove(&id));
        }
        let surplus = ids.len().saturating_sub(REMEMBERED_IDS);
        self.recent.extend(ids.skip(surplus));
        self.recent.drain(..self.recent.len().saturating_sub(REMEMBERED_IDS));
    }

    /// What the server must check of an update.
    pub fn doubt(&mut self, ids: &[u64]) -> Option<Doubt> {
        // A client that gets its ids from another process must come to forget too.
        self.count(ids.len());
        let is_suspect = |id: &u64| id & MAX_STEPS != MAX_STEPS && self.stale.contains(id);
        let ids = if self.stale.is_empty() { &[] } else { ids };
        let newest_suspect = ids.iter().copied().filter(is_suspect).max();
        (self.is_wary || newest_suspect.is_some()).then_some(Doubt { newest_suspect })
    }

    fn count(&mut self, ids: usize) {
        if self.count > 4 * REMEMBERED_IDS {
            self.stale.clear();
            self.is_wary = false;
        }
        (self.count, self.is_used) = (self.count.saturating_add(ids), true);
    }
}
