//! Reading the steps episode by episode, a block at a time.

use std::ops::Range;

use engine::model::{Array, Result, error};
use engine::seam::HeldTable;

use super::exported::{Exported, OutputEpisode};
use super::layout::{Filling, OutputColumn};

const BLOCK_BYTES: usize = 2 << 20;
const MAX_BLOCK_STEPS: usize = 1 << 16;
/// The size of strings is known only once they have been read.
const MAX_BLOCK_STRINGS: usize = 256;

/// The rows of a block that are of one episode.
pub(super) struct EpisodeRows {
    /// The episode's number in the export.
    pub number: usize,
    pub episode: OutputEpisode,
    pub rows: Range<usize>,
    pub begins: bool,
    pub ends: bool,
}

impl Exported<'_> {
    /// Gives `take` each block, with an array for each column. `share` is the part of the export's
    /// work that this is.
    pub fn scan(
        &mut self,
        columns: &[OutputColumn],
        share: f64,
        mut take: impl FnMut(&mut Self, &[Array], &[EpisodeRows]) -> Result<()>,
    ) -> Result<()> {
        let names: Vec<&str> = columns.iter().filter_map(OutputColumn::field_name).collect();
        let held = self.commit.held();
        let plan =
            if self.leaves_encoded { held.plan_for_items(&names) } else { held.plan(&names) }?;
        let share_per_step = share / self.steps() as f64;
        let has_strings = columns.iter().any(|column| column.width().is_none());
        let most = if has_strings { MAX_BLOCK_STRINGS } else { MAX_BLOCK_STEPS };
        let (mut position, mut block_steps) = ((0, 0), 1);
        while position.0 < self.episodes.len() {
            let (steps, pieces) = self.next_steps(&mut position, block_steps);
            let batch = self.read(&plan, &steps)?;
            let array = |column: &OutputColumn| match column.field_name() {
                Some(name) => {
                    batch.get(name).cloned().ok_or_else(|| error!(NotFound, "no {name:?}"))
                }
                None => compute(column, &steps, &pieces, &self.commit.held()),
            };
            let arrays: Vec<Array> = columns.iter().map(array).collect::<Result<_>>()?;
            drop(batch);
            let step_bytes = arrays.iter().map(Array::size).sum::<usize>() / steps.len();
            block_steps = (BLOCK_BYTES / step_bytes.max(1)).clamp(1, most.min(4 * steps.len()));
            self.advance(share_per_step * steps.len() as f64)?;
            take(self, &arrays, &pieces)?;
        }
        Ok(())
    }

    /// `next` is an episode's number, and the index of a step there.
    fn next_steps(&self, next: &mut (usize, u32), count: usize) -> (Vec<u64>, Vec<EpisodeRows>) {
        let (mut steps, mut pieces) = (Vec::with_capacity(count), Vec::new());
        let all = self.commit.held().episodes;
        while let Some(&episode) = self.episodes.get(next.0).filter(|_| steps.len() < count) {
            let ((number, start), first_row) = (*next, steps.len());
            let end = start + (episode.len - start).min((count - first_row) as u32);
            let stored = all.episode(episode.id);
            steps.extend((start..end).map(|index| all.step_at(stored, episode.first + index)));
            let (rows, ends) = (first_row..steps.len(), end == episode.len);
            pieces.push(EpisodeRows { number, episode, rows, begins: start == 0, ends });
            *next = if ends { (number + 1, 0) } else { (number, end) };
        }
        (steps, pieces)
    }
}

/// The values of a column that is not a field.
fn compute(
    column: &OutputColumn,
    steps: &[u64],
    pieces: &[EpisodeRows],
    held: &HeldTable<'_>,
) -> Result<Array> {
    let mut array = Array::try_zeroed_rows(column.dtype, steps.len(), &column.shape)?;
    for EpisodeRows { number, episode: OutputEpisode { end, .. }, rows, ends, .. } in pieces {
        let mut flag = |is_set: bool| array.set_row(rows.end - 1, &[u8::from(*ends && is_set)]);
        let (id, priority) = (*number as i64, |row: usize| held.priority(steps[row]).to_le_bytes());
        match column.filling {
            Filling::Terminated => flag(end.terminated),
            Filling::Truncated => flag(end.truncated || !end.terminated),
            Filling::Episode => rows.clone().for_each(|row| array.set_row(row, &id.to_le_bytes())),
            Filling::Priority => rows.clone().for_each(|row| array.set_row(row, &priority(row))),
            Filling::Field(_) | Filling::Zeros => {}
        }
    }
    Ok(array)
}
