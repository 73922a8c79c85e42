//! Reading the steps episode by episode, a block at a time.

use std::ops::Range;

use engine::model::{Array, Result, error};
use engine::seam::{HeldTable, Plan};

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

pub(super) struct OutputBlock {
    /// One for each column.
    pub arrays: Vec<Array>,
    pub pieces: Vec<EpisodeRows>,
}

pub(super) struct Scan<'a> {
    columns: &'a [OutputColumn],
    plan: Plan,
    /// Of the whole export's work.
    share_per_step: f64,
    /// The next step: its episode's number, and its index there.
    position: (usize, u32),
    block_steps: usize,
}

impl<'a> Scan<'a> {
    /// `share` is the part of the export's work that this scan is.
    pub fn new(table: &Exported<'_>, columns: &'a [OutputColumn], share: f64) -> Result<Self> {
        let names: Vec<&str> = columns.iter().filter_map(OutputColumn::field_name).collect();
        let (plan, share_per_step) =
            (table.commit.held().plan(&names)?, share / table.steps() as f64);
        Ok(Self { columns, plan, share_per_step, position: (0, 0), block_steps: 1 })
    }

    pub fn next_block(&mut self, table: &mut Exported<'_>) -> Result<Option<OutputBlock>> {
        let (steps, pieces) = self.next_steps(table);
        if steps.is_empty() {
            return Ok(None);
        }
        let batch = table.read(&self.plan, &steps)?;
        let array = |column: &OutputColumn| match column.field_name() {
            Some(name) => batch.get(name).cloned().ok_or_else(|| error!(NotFound, "no {name:?}")),
            None => compute(column, &steps, &pieces, &table.commit.held()),
        };
        let arrays: Vec<Array> = self.columns.iter().map(array).collect::<Result<_>>()?;

        let bytes = arrays.iter().map(Array::size).sum::<usize>();
        let has_strings = self.columns.iter().any(|column| column.dtype.size().is_none());
        let most = if has_strings { MAX_BLOCK_STRINGS } else { MAX_BLOCK_STEPS };
        let fitting = BLOCK_BYTES / (bytes / steps.len()).max(1);
        self.block_steps = fitting.clamp(1, most.min(4 * steps.len()));
        table.advance(self.share_per_step * steps.len() as f64)?;
        Ok(Some(OutputBlock { arrays, pieces }))
    }

    fn next_steps(&mut self, table: &Exported<'_>) -> (Vec<u64>, Vec<EpisodeRows>) {
        let (mut steps, mut pieces) = (Vec::with_capacity(self.block_steps), Vec::new());
        while let Some(&episode) = table.episodes.get(self.position.0)
            && steps.len() < self.block_steps
        {
            let ((number, start), first_row) = (self.position, steps.len());
            let end = start + (episode.len - start).min((self.block_steps - first_row) as u32);
            steps.extend((start..end).map(|index| table.step_at(&episode, index)));
            let (rows, ends) = (first_row..steps.len(), end == episode.len);
            pieces.push(EpisodeRows { number, episode, rows, begins: start == 0, ends });
            self.position = if ends { (number + 1, 0) } else { (number, end) };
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
