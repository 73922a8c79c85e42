//! Whether the parts of a loaded table agree. Checksums catch damage; this catches a record that
//! was wrong when it was written, before it can send a read out of bounds.

use super::ids::MAX_STEPS;
use super::state::TableState;
use crate::error::{Result, bail};
use crate::limits::MAX_LIVE_STEPS;
use crate::store::records::{SamplerRecord, ShuffleRecord, TableRecord};

pub(crate) fn check_counters(record: &TableRecord) -> Result<()> {
    let TableRecord { oldest, head, .. } = *record;
    if head > MAX_STEPS || head.checked_sub(oldest).is_none_or(|span| span > MAX_LIVE_STEPS) {
        bail!(Corrupt, "its steps cannot run from {oldest} to {head}");
    }
    let counts = [record.flow.inserted, record.flow.sampled, record.touch_clock.unwrap_or(0)];
    if counts.iter().any(|&count| count >= 1 << 63) {
        bail!(Corrupt, "its counters are malformed");
    }
    let is_possible = |sampler: &SamplerRecord| {
        let ShuffleRecord { round, start, end, visited } = sampler.shuffle;
        end <= head
            && end.checked_sub(start).is_some_and(|len| visited <= len && len <= MAX_LIVE_STEPS)
            && round.max(sampler.batches) < 1 << 63
    };
    if let Some((name, _)) = record.samplers.iter().find(|(_, sampler)| !is_possible(sampler)) {
        bail!(Corrupt, "the position of sampler {name:?} is malformed");
    }
    Ok(())
}

impl TableState {
    /// With `every_episode`, this takes time in proportion to the table.
    pub(super) fn check_rows(&self, every_episode: bool) -> Result<()> {
        let episodes = self.episodes();
        let Some(rows) = &self.rows else {
            return if episodes.head == 0 { Ok(()) } else { bail!(Corrupt, "it has no fields") };
        };
        let first_final = rows.finals.iter().map(|column| column.rows().start).max().unwrap_or(0);
        let has_finals = || {
            let ended =
                episodes.iter().filter(|(_, e)| e.outline.has_next && e.outline.end.is_some());
            ended.map(|(_, episode)| episodes.final_row(episode)).all(|row| row >= first_final)
        };
        let waiting =
            episodes.open_episodes().filter(|open| episodes.episode(open.1).outline.has_next);
        let mut steps = rows.steps.iter().map(|column| column.rows());
        let agree = steps.all(|rows| rows.start <= episodes.oldest && rows.end == episodes.head)
            && rows.finals.iter().all(|column| column.rows().end == episodes.next_final_row)
            && (!every_episode || has_finals())
            && waiting.map(|(stream, _)| stream).eq(rows.pending.streams());
        if !agree {
            bail!(Corrupt, "its columns do not match its episodes");
        }
        Ok(())
    }
}
