//! Reading the fields' values, a column at a time. Narrow columns are read first, and so are read
//! whole even where only a sample of the frames beside them can be.

use std::ops::Range;

use engine::model::{Batch, Context, Field, Result};
use engine::seam::{Footprint, HeldTable, WIDE_ROW_BYTES};

use super::OnShare;
use super::numbers::NumberSummary;
use super::texts::Texts;
use super::view::{TableView, block, spread};

/// The decoded bytes that are read of one table, besides final values.
const BUDGET_BYTES: u64 = 1 << 30;
/// Frames of integers hide no NaN, and a sample says as much about them.
const INTEGER_FRAME_BUDGET_BYTES: u64 = 64 << 20;
/// What finding a step costs, however narrow it is.
const LEAST_STEP_BYTES: u64 = 32;
const BLOCKS_PER_SAMPLE: u64 = 64;
const BLOCK_BYTES: Range<u64> = 256 << 10..4 << 20;
const MOST_BLOCK_STEPS: u64 = 1 << 16;

pub(crate) struct FieldValues {
    /// That of the stored field.
    number: usize,
    /// Of final values, it is named `next_<field>`.
    pub field: Field,
    pub is_final: bool,
    /// How many steps, or final values, were read.
    pub rows: u64,
    pub is_sample: bool,
    pub summary: Summary,
}

pub(crate) enum Summary {
    Numbers(NumberSummary),
    Texts(Texts),
}

/// In the order of the schema, with a field's final values after it.
pub(super) fn scan(
    view: &TableView<'_>,
    storage: &Footprint,
    advance: OnShare<'_>,
) -> Result<Vec<FieldValues>> {
    let (fields, columns) = (view.schema.stored(), &view.groups);
    let step_bytes = |column: usize| view.step_bytes[column].max(LEAST_STEP_BYTES);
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
        let apart = storage.rows.get(column).map_or(0, |rows| rows.apart_bytes);
        let most_steps = (BLOCK_BYTES.end / apart.max(1)).max(1);
        let values =
            scan_column(view, (column, most_steps), (step_bytes(column), budget), advance)?;
        let steps = values.first().map_or(0, |values| values.rows);
        bytes_left = bytes_left.saturating_sub(steps * step_bytes(column));
        all.extend(values);
    }
    all.sort_by_key(|values| (values.number, values.is_final));
    Ok(all)
}

/// No read has more than `most_steps`.
fn scan_column(
    view: &TableView<'_>,
    (column, most_steps): (usize, u64),
    (step_bytes, budget): (u64, u64),
    advance: OnShare<'_>,
) -> Result<Vec<FieldValues>> {
    let (fields, numbers) = (view.schema.stored(), &view.groups[column]);

    let start = view.hold(|held| {
        let has_finals = |&&number: &&usize| fields[number].has_next && held.has_next_values();
        let finals = numbers.iter().filter(has_finals).map(|&n| (n, fields[n].next(), true));
        let all: Vec<_> =
            numbers.iter().map(|&n| (n, fields[n].clone(), false)).chain(finals).collect();
        let names: Vec<&str> = all.iter().map(|(_, field, _)| field.name()).collect();
        let (own, finals) = names.split_at(numbers.len());
        Ok(([held.plan(own)?, held.plan(finals)?], all, held.episodes.held()))
    })?;
    let Some((plans, all, span)) = start else { return Ok(Vec::new()) };
    let all = all.into_iter().map(FieldValues::new).collect::<Result<Vec<_>>>();
    let mut all = all.at(|| view.table.place())?;
    let has_finals = all.len() > numbers.len();

    let block_bytes = (budget / BLOCKS_PER_SAMPLE).clamp(BLOCK_BYTES.start, BLOCK_BYTES.end);
    let len = (block_bytes / step_bytes).clamp(1, MOST_BLOCK_STEPS);
    let blocks = (span.end - span.start).div_ceil(len);
    let wanted = budget.div_ceil(len * step_bytes).max(1);
    let first = &fields[numbers[0]];
    for number in spread(blocks, wanted) {
        let mut steps = block(&span, len, number);
        while !steps.is_empty() {
            let read = view.read(first, |held| {
                let start = steps.start.max(held.episodes.oldest).min(steps.end);
                let end = match first.width() {
                    Some(_) => steps.end,
                    None => end_of_read(held, column, start..steps.end.min(start + most_steps)),
                };
                let live = held.live(start..end);
                let last = if has_finals { with_finals(held, &live) } else { Vec::new() };
                let own = held.start_reading(&plans[0], live)?;
                Ok((end, vec![own, held.start_reading(&plans[1], last)?]))
            })?;
            let Some((end, batches)) = read else { break };
            all.iter_mut().for_each(|values| values.add(&batches[usize::from(values.is_final)]));
            steps.start = end;
        }
        advance(number as f64 / blocks as f64)?;
    }
    all.retain(|values| values.rows > 0);
    all.iter_mut().for_each(|values| values.finish(wanted < blocks));
    Ok(all)
}

/// Strings and ragged values may be of any size, but a chunk of them is small. Steps in no chunk
/// are either the tail, or older than their field and so followed by chunks.
fn end_of_read(held: &HeldTable<'_>, column: usize, steps: Range<u64>) -> u64 {
    let first_chunk = || steps.clone().find(|&step| held.end_of_block(column, step).is_some());
    let end = held.end_of_block(column, steps.start).or_else(first_chunk);
    end.map_or(steps.end, |end| end.min(steps.end))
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

impl FieldValues {
    fn new((number, field, is_final): (usize, Field, bool)) -> Result<Self> {
        let summary = match field.dtype.size() {
            Some(_) => Summary::Numbers(NumberSummary::new(&field)?),
            None => Summary::Texts(Texts::default()),
        };
        Ok(Self { number, field, is_final, rows: 0, is_sample: false, summary })
    }

    fn add(&mut self, batch: &Batch) {
        let Some(rows) = batch.get(&self.field.name) else { return };
        self.rows += batch.len() as u64;
        match &mut self.summary {
            Summary::Numbers(numbers) => numbers.add(rows, &batch.ids),
            Summary::Texts(texts) => rows.items().iter().for_each(|item| texts.add(item)),
        }
    }

    fn finish(&mut self, is_sample: bool) {
        self.is_sample = is_sample;
        match &mut self.summary {
            Summary::Numbers(numbers) => numbers.finish(self.field.dtype),
            Summary::Texts(texts) => texts.finish(),
        }
    }
}
