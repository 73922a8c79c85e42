//! The log of priorities.
//!
//! A commit logs what has changed, and restates a proportional stretch of the table. When such a
//! pass has covered every step, all that was logged before it began is obsolete. Folding is thus
//! spread over the commits, and no commit rewrites the table.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use crate::index::{Index, Piece};
use crate::model::limits::{first_invalid, is_valid_priority};
use crate::model::{Result, bail};
use crate::storage::column::{Log, Outbox};
use crate::storage::shared::Storage;
use crate::storage::store::Snapshot;
use crate::storage::store::records::PrioritiesRecord;

/// Consecutive steps with one priority.
const EQUAL: u64 = 0;
/// Consecutive steps with a priority each.
const CONSECUTIVE: u64 = 1;
/// The low 32 bits of a step's number and its priority, for each of several steps.
const SCATTERED: u64 = 2;

const CHANGES_PER_ENTRY: usize = 4096;
/// With more, commits write more; with fewer, the log that each checkpoint keeps is longer.
const RESTATED_PER_CHANGE: u64 = 4;
const RESTATED_PER_COMMIT: u64 = 256;
/// An entry for equal priorities takes about as many bytes as so many that differ.
const COST_OF_EQUAL: u64 = 4;

pub(crate) struct PriorityLog {
    log: Log,
    pass_start: u64,
    /// The steps that the current pass has still to restate.
    pass: Range<u64>,
    /// Steps from here on have not been logged at all.
    logged_head: u64,
    /// `None` once there are so many that restating every step is cheaper.
    changes: Option<Vec<[u32; 2]>>,
    pub largest_seen: f32,
}

impl PriorityLog {
    pub fn new(storage: &Arc<Storage>) -> Self {
        let (log, changes) = (Log::new(storage), Some(Vec::new()));
        Self { log, pass_start: 0, pass: 0..0, logged_head: 0, changes, largest_seen: 1.0 }
    }

    #[inline]
    pub fn note_seen(&mut self, priorities: &[f32]) {
        // Without their signs, the bits of finite floats sort as the floats do, and faster.
        let largest = priorities.iter().map(|p| p.abs().to_bits() as i32).max().unwrap_or(0);
        self.largest_seen = self.largest_seen.max(f32::from_bits(largest as u32));
    }

    pub fn note_changes(&mut self, steps: &[u64], priorities: &[f32], live_steps: u64) {
        self.note_seen(priorities);
        let limit = (live_steps / (2 + RESTATED_PER_CHANGE)) as usize;
        self.changes.take_if(|changes| changes.len() + steps.len() > limit && !steps.is_empty());
        if let Some(changes) = &mut self.changes {
            changes.extend(steps.iter().zip(priorities).map(|(&s, p)| [s as u32, p.to_bits()]));
        }
    }

    pub fn note_all_changed(&mut self) {
        self.changes = None;
    }

    pub fn capture(&mut self, index: &Index, outbox: &mut Outbox) -> PrioritiesRecord {
        let live = index.episodes.held();
        let unlogged = self.logged_head.max(live.start)..live.end;
        self.logged_head = live.end;
        match self.changes.replace(Vec::new()) {
            Some(changes) if changes.is_empty() && unlogged.is_empty() => {}
            Some(changes) => {
                for changes in changes.chunks(CHANGES_PER_ENTRY) {
                    let base = live.end.saturating_sub(1 << 32);
                    self.log.push_numbers([SCATTERED, base, changes.len() as u64]);
                    self.log.push(cast_slice(changes));
                }
                self.restate(unlogged, u64::MAX, index);
                let budget = RESTATED_PER_COMMIT + RESTATED_PER_CHANGE * changes.len() as u64;
                self.advance(budget, index);
            }
            None => {
                (self.pass_start, self.pass) = (self.log.end(), live);
                self.advance(u64::MAX, index);
            }
        }
        PrioritiesRecord {
            log: self.log.capture(outbox),
            pass_start: self.pass_start,
            pass_next: self.pass.start,
            pass_end: self.pass.end,
            largest_seen: self.largest_seen,
        }
    }

    fn advance(&mut self, budget: u64, index: &Index) {
        let start = self.pass.start.max(index.episodes.oldest).min(self.pass.end);
        self.pass.start = self.restate(start..self.pass.end, budget, index);
        if self.pass.is_empty() {
            self.log.start_at(self.pass_start);
            (self.pass_start, self.pass) = (self.log.end(), index.episodes.held());
        }
    }

    /// Logs the first of `steps`, for about the bytes of `budget` priorities. Returns the next.
    fn restate(&mut self, mut steps: Range<u64>, mut budget: u64, index: &Index) -> u64 {
        // The steps from the first of these on share the second, and are still to be logged.
        let mut equal = (steps.start, 0.0);
        while !steps.is_empty() && budget > 0 {
            let (piece, cost) = match index.priorities.leading(&steps) {
                Piece::Each(all) => {
                    let len = budget.min(all.len() as u64);
                    (Piece::Each(&all[..len as usize]), len)
                }
                piece => (piece, COST_OF_EQUAL),
            };
            let values = piece.priorities();
            let are_equal = values.iter().fold(true, |equal, &value| equal & (value == values[0]));
            if !are_equal || values[0] != equal.1 {
                self.push_equal(equal.0..steps.start, equal.1);
                equal = (steps.start, values[0]);
            }
            if !are_equal {
                self.log.push_numbers([CONSECUTIVE, steps.start, piece.len()]);
                self.log.push(cast_slice(values));
                equal.0 += piece.len();
            }
            (steps.start, budget) = (steps.start + piece.len(), budget.saturating_sub(cost));
        }
        self.push_equal(equal.0..steps.start, equal.1);
        steps.start
    }

    fn push_equal(&mut self, steps: Range<u64>, priority: f32) {
        if !steps.is_empty() {
            self.log.push_numbers([EQUAL, steps.start, steps.end - steps.start]);
            self.log.push(&priority.to_le_bytes());
        }
    }

    /// A log in place of `lost`, in which all `steps` have the priority of a new one.
    pub fn all_equal(
        storage: &Arc<Storage>,
        steps: Range<u64>,
        lost: &PrioritiesRecord,
        outbox: &mut Outbox,
    ) -> PrioritiesRecord {
        let (mut log, largest_seen) =
            (Log::new(storage), checked(lost.largest_seen).unwrap_or(1.0));
        log.push_numbers([EQUAL, steps.start, steps.end - steps.start]);
        log.push(&largest_seen.to_le_bytes());
        let (log, pass_next, pass_end) = (log.capture(outbox), steps.start, steps.end);
        PrioritiesRecord { log, pass_start: 0, pass_next, pass_end, largest_seen }
    }

    /// Moves on to `record`. The index must already have the record's steps.
    pub fn catch_up(
        &mut self,
        record: &PrioritiesRecord,
        snapshot: &Snapshot<'_>,
        index: &mut Index,
    ) -> Result<()> {
        let mut reader = self.log.catch_up(&record.log, snapshot)?;
        let (mut steps, mut priorities) = (Vec::new(), Vec::new());
        while !reader.is_at_end() {
            let (tag, start, count) = (reader.number()?, reader.number()?, reader.number()?);
            let range = start..start.saturating_add(count);
            steps.clear();
            priorities.clear();
            match tag {
                EQUAL => {
                    let priority = checked(pod_read_unaligned(reader.take(4)?))?;
                    index.fill_priorities(range, priority);
                }
                CONSECUTIVE => {
                    let values = reader.take(count.saturating_mul(4) as usize)?.as_chunks().0;
                    priorities.extend(values.iter().map(|value| f32::from_le_bytes(*value)));
                    check_all(&priorities)?;
                    index.set_priority_range(range, |offset| priorities[offset]);
                }
                SCATTERED => {
                    let changes = reader.take(count.saturating_mul(8) as usize)?.as_chunks::<8>().0;
                    let changes = changes.iter().map(|change| cast::<_, [u32; 2]>(*change));
                    let base = start.min(index.episodes.head);
                    steps.extend(changes.clone().map(|[low, _]| crate::index::widen(low, base)));
                    priorities.extend(changes.map(|[_, bits]| f32::from_bits(bits)));
                    check_all(&priorities)?;
                    index.keep_live(&mut steps, &mut priorities);
                    index.set_priorities(&steps, &priorities);
                }
                _ => bail!(Unsupported, "its priority log has an unknown entry ({tag})"),
            }
        }
        if !(record.log.start..=self.log.end()).contains(&record.pass_start) {
            bail!(Corrupt, "the record of its priority log is malformed");
        }
        let head = index.episodes.head;
        self.pass = record.pass_next.min(head)..record.pass_end.min(head);
        (self.pass_start, self.logged_head) = (record.pass_start, head);
        self.largest_seen = checked(record.largest_seen)?;
        Ok(())
    }
}

fn checked(priority: f32) -> Result<f32> {
    if !is_valid_priority(&priority) {
        bail!(Corrupt, "its priority log has a priority of {priority}");
    }
    // This turns -0 into +0.
    Ok(priority + 0.0)
}

fn check_all(priorities: &[f32]) -> Result<()> {
    first_invalid(priorities).map_or(Ok(()), |position| checked(priorities[position]).map(drop))
}
