//! Which ids have been given to anyone in this epoch. One client may pass ids on to another, which
//! cannot know by itself whether they are fresh.

use std::collections::HashMap;
use std::ops::Range;

use engine::model::ids::MAX_STEPS;

use crate::protocol::Doubt;

/// After so many entries, those from before the epoch are taken to have been used up.
const MOST_NOTED: usize = 1 << 20;

pub(super) struct Handouts {
    epoch: u64,
    /// False if the epoch began before this server did.
    is_whole: bool,
    noted: usize,
    /// A bit for each id that has been read, by its group of 64.
    read: HashMap<u64, u64>,
    /// For each table, the ids that have been written, which were other steps' if they were any.
    written: HashMap<u64, Range<u64>>,
}

fn table_of(id: u64) -> u64 {
    id & !MAX_STEPS
}

impl Handouts {
    pub fn new(epoch: u64, is_whole: bool) -> Self {
        Self { epoch, is_whole, noted: 0, read: HashMap::new(), written: HashMap::new() }
    }

    fn follows(&mut self, epoch: u64) -> bool {
        if epoch > self.epoch {
            *self = Self::new(epoch, true);
        }
        epoch == self.epoch && self.is_whole
    }

    pub fn note_read(&mut self, epoch: u64, ids: &[u64]) {
        if !self.follows(epoch) || self.noted > MOST_NOTED {
            return;
        }
        self.noted += ids.len();
        if self.noted > MOST_NOTED {
            self.read = HashMap::new();
            return;
        }
        ids.iter().for_each(|id| *self.read.entry(id / 64).or_default() |= 1 << (id % 64));
    }

    pub fn note_written(&mut self, epoch: u64, ids: Range<u64>) {
        if self.follows(epoch) && !ids.is_empty() {
            let known = self.written.entry(table_of(ids.start)).or_insert(ids.clone());
            *known = known.start.min(ids.start)..known.end.max(ids.end);
        }
    }

    /// Whether all the ids are fresh, and those that the client had before are still the same steps.
    pub fn dispel(&mut self, doubt: Doubt, epoch: u64, ids: &[u64]) -> bool {
        if !self.follows(epoch) {
            return doubt.newest_suspect.is_none();
        }
        let written = |id: u64| self.written.get(&table_of(id));
        let is_fresh = |&id: &u64| {
            self.read.get(&(id / 64)).is_some_and(|bits| bits >> (id % 64) & 1 == 1)
                || written(id).is_some_and(|ids| ids.contains(&id))
        };
        let is_replaced = |id| written(id).is_some_and(|ids| id >= ids.start);
        !doubt.newest_suspect.is_some_and(is_replaced)
            && (self.noted > MOST_NOTED || ids.iter().all(is_fresh))
    }
}
