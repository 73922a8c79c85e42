//! Reading the fields' values, a column at a time. Narrow columns are read first, and so are read
//! whole even where only a sample of the frames beside them can be.

use std::ops::Range;

use engine::model::error::{Context, Result};
use engine::model::{Batch, Field};
use engine::seam::{Footprint, HeldTable, WIDE_ROW_BYTES};

use super::Advance;
use super::numbers::{NumberTally, Numbers};
use super::reader::{Reader, block, spread};
use super::texts::{TextTally, Texts};

/// The decoded bytes that are read of one table, besides final values.
const BUDGET_BYTES: u64 = 1 << 30;
/// Frames of integers hide no NaN, and a sample says as much about them.
const INTEGER_FRAME_BUDGET_BYTES: u64 = 64 << 20;
/// What finding a step costs, however narrow it is.
const LEAST_STEP_BYTES: u64 = 32;
const BLOCKS_PER_SAMPLE: u64 = 64;
const BLOCK_BYTES: Range<u64> = 256 << 10..4 << 20;
const MOST_BLOCK_STEPS: u64 = 1 << 16;

pub(in crate::report) struct Values {
    /// Of final values, it is named `next_<field>`.
    pub field: Field,
    pub is_final: bool,
    /// How many steps, or final values, were read.
    pub rows: u64,
    pub is_sample: bool,
    pub summary: Summary,
}

pub(in crate::report) enum Summary {
    Numbers(Numbers),
    Texts(Texts),
}

enum Tally {
    Numbers(NumberTally),
    Texts(TextTally),
}

struct Counter {
    field: Field,
    rows: u64,
    tally: Tally,
}

/// In the order of the schema, with a field's final values after it.
pub(super) fn scan(
    reader: &Reader<'_>,
    storage: &Footprint,
    advance: Advance<'_>,
) -> Result<Vec<Values>> {
    let (fields, columns) = (reader.schema.stored(), &reader.groups);
    let step_bytes = |column: usize| {
        let width = |&number: &usize| match fields[number].width() {
            Some(width) => width as u64,
            None => storage.mean_row_bytes.get(column).copied().unwrap_or(0),
        };
        columns[column].iter().map(width).sum::<u64>().max(LEAST_STEP_BYTES)
    };
    let mut order: Vec<usize> = (0..columns.len()).collect();
    order.sort_by_key(|&column| step_bytes(column));

    let (mut all, mut bytes_left) = (Vec::new(), BUDGET_BYTES);
    for (done, &column) in order.iter().enumerate() {
        let mut budget = bytes_left / (order.len() - done) as u64;
        let first = &fields[columns[column][0]];
        if !first.dtype.is_float() && first.width() >= Some(WIDE_ROW_BYTES) {
            budget = budget.min(INTEGER_FRAME_BUDGET_BYTES);
        }
        let advance = &mut |share| advance((done as f64 + share) / order.len() as f64);
        let values = scan_column(reader, column, (step_bytes(column), budget), advance)?;
        let steps = values.first().map_or(0, |(_, values)| values.rows);
        bytes_left = bytes_left.saturating_sub(steps * step_bytes(column));
        all.extend(values);
    }
    all.sort_by_key(|(number, values)| (*number, values.is_final));
    Ok(all.into_iter().map(|(_, values)| values).collect())
}

/// Each result comes with its field's number.
fn scan_column(
    reader: &Reader<'_>,
    column: usize,
    (step_bytes, budget): (u64, u64),
    advance: Advance<'_>,
) -> Result<Vec<(usize, Values)>> {
    let (fields, numbers) = (reader.schema.stored(), &reader.groups[column]);

    let current: Vec<(usize, Field)> = numbers.iter().map(|&n| (n, fields[n].clone())).collect();
    let start = reader.hold(|held| {
        let has_finals = |&&number: &&usize| fields[number].has_next && held.has_next_values();
        let finals: Vec<_> =
            numbers.iter().filter(has_finals).map(|&n| (n, fields[n].next())).collect();
        let select = |fields: &[(usize, Field)]| {
            held.plan(&fields.iter().map(|(_, field)| field.name()).collect::<Vec<_>>())
        };
        Ok(([select(&current)?, select(&finals)?], finals, held.episodes.held()))
    })?;
    let Some((plans, finals, span)) = start else { return Ok(Vec::new()) };
    let counters = |fields: &[(usize, Field)]| -> Result<Vec<Counter>> {
        fields.iter().map(|(_, field)| Counter::new(field).at(|| reader.table.place())).collect()
    };
    let mut counters = [counters(&current)?, counters(&finals)?];

    let block_bytes = (budget / BLOCKS_PER_SAMPLE).clamp(BLOCK_BYTES.start, BLOCK_BYTES.end);
    let len = (block_bytes / step_bytes).clamp(1, MOST_BLOCK_STEPS);
    let blocks = (span.end - span.start).div_ceil(len);
    let wanted = budget.div_ceil(len * step_bytes).max(1);
    let are_strings = fields[numbers[0]].width().is_none();
    for number in spread(blocks, wanted) {
        let mut steps = block(&span, len, number);
        while !steps.is_empty() {
            let read = reader.hold(|held| {
                let start = steps.start.max(held.episodes.oldest).min(steps.end);
                // Strings may be of any size, but a chunk of them is small.
                let end = held.end_of_block(column, start).filter(|_| are_strings);
                let end = end.map_or(steps.end, |end| end.min(steps.end));
                let live = held.live(start..end);
                let last = if finals.is_empty() { Vec::new() } else { with_finals(held, &live) };
                Ok(([held.read(&plans[0], live)?, held.read(&plans[1], last)?], end))
            })?;
            let Some((batches, end)) = read else { break };
            for (counters, batch) in counters.iter_mut().zip(&batches) {
                counters.iter_mut().for_each(|counter| counter.add(batch));
            }
            steps.start = end;
        }
        advance(number as f64 / blocks as f64)?;
    }
    let numbered = [&current, &finals].into_iter().flatten().map(|(number, _)| *number);
    let values = counters.into_iter().zip([false, true]).flat_map(|(counters, is_final)| {
        counters.into_iter().map(move |counter| counter.finish(is_final, wanted < blocks))
    });
    Ok(numbered.zip(values).filter(|(_, values)| values.rows > 0).collect())
}

/// The steps whose next values are no other step's.
fn with_finals(held: &HeldTable<'_>, steps: &[u64]) -> Vec<u64> {
    let episodes = held.episodes;
    let has_final = |&step: &u64| {
        episodes.following(step).is_none()
            && episodes.episode(episodes.episode_of(step)).outline.has_next
    };
    steps.iter().copied().filter(has_final).collect()
}

impl Counter {
    fn new(field: &Field) -> Result<Self> {
        let tally = match field.width() {
            Some(_) => Tally::Numbers(NumberTally::new(field)?),
            None => Tally::Texts(TextTally::default()),
        };
        Ok(Self { field: field.clone(), rows: 0, tally })
    }

    fn add(&mut self, batch: &Batch) {
        let Some(rows) = batch.get(&self.field.name) else { return };
        self.rows += batch.len() as u64;
        match &mut self.tally {
            Tally::Numbers(tally) => tally.add(rows, &batch.ids),
            Tally::Texts(tally) => rows.items().iter().for_each(|item| tally.add(item)),
        }
    }

    fn finish(self, is_final: bool, is_sample: bool) -> Values {
        let summary = match self.tally {
            Tally::Numbers(tally) => Summary::Numbers(tally.finish()),
            Tally::Texts(tally) => Summary::Texts(tally.finish()),
        };
        Values { field: self.field, is_final, rows: self.rows, is_sample, summary }
    }
}
