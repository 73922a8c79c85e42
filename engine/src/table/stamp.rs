//! A table's stamp, and the earlier ones that it has only added steps to.
//!
//! An attached table knows its source by the stamp that it had then. While an opening only adds
//! steps, its stamps share their upper half, and end in their head. So one entry stands for them all.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128;

use crate::model::MAX_STEPS;
use crate::storage::{SavedTable, Storage};

/// Beyond so many entries, those in the middle go.
const MOST_EARLIER: usize = 128;
/// The bits above the head count changes, of which several may have one head.
const ONE_CHANGE: u64 = MAX_STEPS + 1;

#[derive(Default)]
pub(super) struct Stamp {
    pub value: u128,
    /// The version of the steps that it stands for, and which were held then.
    pub version: u64,
    held: Range<u64>,
    /// Whether its upper half is this opening's, so that later stamps can share it.
    can_go_on: bool,
    pub grown_from: Vec<(u128, u64)>,
}

/// What has happened to the steps since they were stamped.
pub(super) struct Change {
    pub held: Range<u64>,
    /// The first that has been removed or altered.
    pub first_altered: Option<u64>,
}

fn head_in(stamp: u128) -> u64 {
    stamp as u64 & MAX_STEPS
}

fn with_head(stamp: u128, head: u64) -> u128 {
    stamp & !u128::from(MAX_STEPS) | u128::from(head)
}

impl Stamp {
    pub fn of(saved: &SavedTable, version: u64) -> Self {
        let (held, grown_from) = (saved.held.clone(), saved.grown_from.clone());
        Self { value: saved.stamp, version, held, can_go_on: false, grown_from }
    }

    /// Gets a value that other steps have not had, in this file or another.
    pub fn renew(&mut self, change: Change, storage: &Storage) {
        let head = change.held.end;
        if self.can_go_on && change.first_altered.is_none() && change.held.start == self.held.start
        {
            let lower = (self.value as u64).wrapping_add(ONE_CHANGE);
            self.value = with_head(self.value >> 64 << 64 | u128::from(lower), head);
            self.held = change.held;
        } else {
            self.derive(change, u128::from(storage.nonce) << 64 | u128::from(storage.new_series()));
            (self.value, self.can_go_on) = (with_head(self.value, head), true);
        }
    }

    /// Gets a value that follows from the last and from `cause` alone.
    pub fn derive(&mut self, Change { held, first_altered }: Change, cause: u128) {
        let intact = if held.start == self.held.start { first_altered } else { Some(0) };
        self.grown_from.push((self.value, self.held.end));
        self.grown_from.retain_mut(|(stamp, head)| {
            if let Some(intact) = intact.filter(|intact| intact < head) {
                let stands_for_earlier = head_in(*stamp) == *head;
                (*stamp, *head) =
                    (with_head(*stamp, intact), intact * u64::from(stands_for_earlier));
            }
            *head > held.start
        });
        if self.grown_from.len() > MOST_EARLIER {
            self.grown_from.remove(MOST_EARLIER / 2);
        }
        self.value = xxh3_128(bytemuck::bytes_of(&[self.value, cause]));
        (self.held, self.can_go_on) = (held, false);
    }
}

/// The head that `table` had under `stamp`, if the steps before that are still as they were.
pub(super) fn head_under(stamp: u128, table: &SavedTable) -> Option<u64> {
    let mut known = [(table.stamp, table.held.end)].into_iter().chain(table.grown_from.clone());
    known.find_map(|(own, head)| {
        let is_earlier = own >> 64 == stamp >> 64 && head_in(own) == head && head_in(stamp) <= head;
        if own == stamp { Some(head) } else { is_earlier.then(|| head_in(stamp)) }
    })
}
