//! Decodes the sources in order, a few megabytes at a time: part of a large file, or many small
//! ones side by side.

use rayon::prelude::*;

use super::plan::{Plan, Planned};
use super::source::Source;
use crate::data::Array;
use crate::error::{Context, Result, bail};
use crate::store::records::SourceProgress;

const WAVE_BYTES: usize = 8 << 20;
/// Storing even an empty step takes some.
const MIN_STEP_BYTES: usize = 8;
const MAX_WAVES_AHEAD: usize = 4;
/// Bounds the files that are open at once.
const SOURCES_PER_WAVE: usize = 64;
const MIN_BUFFER_BYTES: usize = 16 << 20;

/// Consecutive rows of one source.
pub(super) struct Block<'a> {
    pub source: &'a Planned,
    pub start: u64,
    pub count: usize,
    /// One for each field of the source's outline.
    pub arrays: Vec<Array>,
}

impl Block<'_> {
    pub fn is_last(&self) -> bool {
        self.start + self.count as u64 == self.source.outline.steps
    }
}

pub(super) struct Waves<'a> {
    /// The sources that are not finished, last first.
    left: Vec<&'a Planned>,
    /// The next row of the current source, and that source if it is open.
    row: u64,
    open: Option<Box<dyn Source>>,
    buffer_bytes: usize,
    waves_ahead: usize,
}

impl<'a> Waves<'a> {
    /// Starts after what is `staged`. Tall chunks and further waves may each take up to half of
    /// the cache budget.
    pub fn new(plan: &'a Plan, staged: &[SourceProgress], cache_bytes: usize) -> Self {
        let mut left: Vec<_> = plan.to_import().skip(staged.len().saturating_sub(1)).collect();
        left.reverse();
        let mut row = staged.last().map_or(0, |progress| progress.steps);
        if !staged.is_empty() && left.pop_if(|source| source.outline.steps == row).is_some() {
            row = 0;
        }
        let buffer_bytes = MIN_BUFFER_BYTES.max(cache_bytes / 2);
        let waves_ahead = (1 + cache_bytes / 4 / WAVE_BYTES).min(MAX_WAVES_AHEAD);
        Self { left, row, open: None, buffer_bytes, waves_ahead }
    }

    /// Decodes a wave in the current rayon pool, and a few more while `is_wanted` is false, which
    /// keeps the cores busy while a transaction waits for the disk. Returns nothing at the end.
    pub fn next_until(&mut self, is_wanted: impl Fn() -> bool) -> Result<Vec<Block<'a>>> {
        let mut blocks = self.next()?;
        for _ in (1..self.waves_ahead).take_while(|_| !is_wanted()) {
            // A step that is larger than a wave is far enough ahead.
            let is_large = |source: &Planned| source.outline.step_bytes > WAVE_BYTES;
            if self.left.last().is_some_and(|source| is_large(source)) {
                break;
            }
            blocks.extend(self.next()?);
        }
        Ok(blocks)
    }

    fn next(&mut self) -> Result<Vec<Block<'a>>> {
        let (mut tasks, mut room) = (Vec::new(), WAVE_BYTES);
        while let Some(&source) = self.left.last().filter(|_| tasks.len() < SOURCES_PER_WAVE) {
            let step_bytes = source.outline.step_bytes.max(MIN_STEP_BYTES);
            let count = ((room / step_bytes).max(1) as u64).min(source.outline.steps - self.row);
            let block =
                Block { source, start: self.row, count: count as usize, arrays: Vec::new() };
            room = room.saturating_sub(block.count * step_bytes);
            self.row += count;
            let is_last = block.is_last();
            tasks.push((block, self.open.take()));
            if is_last {
                self.left.pop();
                self.row = 0;
            }
            if !is_last || room < step_bytes {
                break;
            }
        }
        let decode = |(block, open): &mut (Block, _)| {
            decode(block, open, self.buffer_bytes).at(|| block.source.path.display())
        };
        let results: Vec<Result<()>> = tasks.par_iter_mut().map(decode).collect();
        results.into_iter().collect::<Result<()>>()?;
        self.open = tasks.last_mut().and_then(|(_, open)| open.take());
        Ok(tasks.into_iter().map(|(block, _)| block).collect())
    }
}

/// Fills `block`, and leaves its source in `open` if there is more to read.
fn decode(
    block: &mut Block,
    open: &mut Option<Box<dyn Source>>,
    buffer_bytes: usize,
) -> Result<()> {
    let Planned { format, path, outline, .. } = block.source;
    let mut source = open.take().map_or_else(|| format.open(path, buffer_bytes), Ok)?;
    if source.outline() != outline {
        bail!(InvalidInput, "the file changed during the import");
    }
    block.arrays = source.read(block.start, block.count)?;
    *open = (!block.is_last()).then_some(source);
    Ok(())
}
