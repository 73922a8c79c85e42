//! The log of a number that each step has, and that only grows.

use std::sync::Arc;

use crate::index::{Episodes, Paged};
use crate::model::Result;
use crate::storage::column::{Log, Outbox};
use crate::storage::shared::Storage;
use crate::storage::store::Snapshot;
use crate::storage::store::records::LogRecord;

/// A longer log is replaced by an entry for each step, which takes about a quarter of this.
const MOST_BYTES_PER_STEP: u64 = 32;
const BYTES_NOT_WORTH_FOLDING: u64 = 4096;

pub(crate) struct TallyLog {
    log: Log,
    /// `None` once there are so many that restating every step is cheaper.
    changed: Option<Vec<u64>>,
}

impl TallyLog {
    pub fn new(storage: &Arc<Storage>) -> Self {
        Self { log: Log::new(storage), changed: Some(Vec::new()) }
    }

    pub fn note_change(&mut self, step: u64, live_steps: u64) {
        self.changed.take_if(|changed| changed.len() as u64 > live_steps);
        self.changed.iter_mut().for_each(|changed| changed.push(step));
    }

    pub fn note_all_changed(&mut self) {
        self.changed = None;
    }

    pub fn capture(&mut self, values: &Paged<u64>, all: &Episodes, out: &mut Outbox) -> LogRecord {
        let is_short =
            self.log.len() <= BYTES_NOT_WORTH_FOLDING + MOST_BYTES_PER_STEP * all.live_steps;
        match self.changed.replace(Vec::new()).filter(|_| is_short) {
            Some(changed) => self.push(changed.into_iter().filter(|&s| all.is_live(s)), values),
            None => {
                self.log.start_at(self.log.end());
                self.push(all.steps(), values);
            }
        }
        self.log.capture(out)
    }

    fn push(&mut self, steps: impl Iterator<Item = u64>, values: &Paged<u64>) {
        let entries = steps.map(|step| [step, values.value(step)]);
        entries.filter(|entry| entry[1] > 0).for_each(|entry| self.log.push_numbers(entry));
    }

    /// Moves on to `record`, and passes each new step and number to `set`.
    pub fn catch_up(
        &mut self,
        record: &LogRecord,
        snapshot: &Snapshot<'_>,
        mut set: impl FnMut(u64, u64),
    ) -> Result<()> {
        let mut reader = self.log.catch_up(record, snapshot)?;
        while !reader.is_at_end() {
            set(reader.number()?, reader.number()?);
        }
        Ok(())
    }
}
