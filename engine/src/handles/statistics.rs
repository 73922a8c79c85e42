//! Reading a whole table, a block at a time.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::model::cast::widen;
use crate::model::{Array, Context, Field, IdSet, Progress, Result, bail};
use crate::sampling::{Plan, Unfinished};
use crate::storage::Rows;
use crate::table::{Freshness, TableState};

const BLOCK_BYTES: u64 = 4 << 20;
pub(super) const MAX_BLOCK_STEPS: u64 = 1 << 16;

/// What one field's elements are like over the live steps. Each vector has the field's shape, row
/// by row. An element that is ever NaN has NaN in all four, and one that is ever
/// infinite may have it in the first two.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// The field.
    pub field: Field,
    /// How many steps were counted.
    pub count: u64,
    /// The means.
    pub mean: Vec<f64>,
    /// The standard deviations, with the count as their divisor.
    pub std: Vec<f64>,
    /// The least values.
    pub min: Vec<f64>,
    /// The greatest values.
    pub max: Vec<f64>,
}

/// Settings for [`Table::statistics`].
#[derive(Default)]
#[must_use]
pub struct StatisticsOptions<'a> {
    #[doc(hidden)]
    pub scope: StatisticsScope,
    progress: Progress<'a>,
}

/// What is counted. Unlike a callback, this can travel to a server.
#[doc(hidden)]
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct StatisticsScope {
    pub fields: Option<Vec<String>>,
    episodes: Option<IdSet>,
}

impl<'a> StatisticsOptions<'a> {
    /// Every numeric field, over every live step.
    pub fn new() -> Self {
        Self::default()
    }

    crate::setters! {
        /// Only these. `observation` also takes `observation/...`.
        fn fields(names: impl IntoIterator<Item = impl Into<String>>)
            => scope.fields = Some(names.into_iter().map(Into::into).collect());

        /// Only the steps of these episodes.
        fn episodes(ids: impl IntoIterator<Item = u64>)
            => scope.episodes = Some(BTreeSet::from_iter(ids).into());

        /// Calls `report` after each block with the share that is done, with no lock held. If it
        /// breaks, the call fails with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
        fn on_progress(report: impl FnMut(f64) -> ControlFlow<()> + 'a)
            => progress = Progress::new(report);
    }
}

impl Statistics {
    #[doc(hidden)]
    pub fn new(field: Field) -> Self {
        let all = |value| vec![value; field.shape.iter().product()];
        let (min, max) = (all(f64::INFINITY), all(f64::NEG_INFINITY));
        Self { count: 0, mean: all(0.0), std: all(0.0), min, max, field }
    }

    /// Welford's method. Until [`Self::finish`], `std` holds the sums of squared deviations.
    fn count_rows(&mut self, rows: &Array, numbers: &mut Vec<f64>) {
        let width = self.mean.len();
        let rows_at_once = (1 + 4096 / width.max(1)).min(rows.shape()[0]).max(1);
        let size = rows.dtype().size().unwrap_or(1);
        for bytes in rows.as_bytes().chunks((rows_at_once * width * size).max(1)) {
            widen(bytes, rows.dtype(), numbers);
            for row in numbers.chunks_exact(width) {
                self.count += 1;
                let share = 1.0 / self.count as f64;
                for ((mean, squares), &value) in self.mean.iter_mut().zip(&mut self.std).zip(row) {
                    let deviation = value - *mean;
                    *mean += deviation * share;
                    *squares += deviation * (value - *mean);
                }
                for ((min, max), &value) in self.min.iter_mut().zip(&mut self.max).zip(row) {
                    *min = if value < *min || value.is_nan() { value } else { *min };
                    *max = if value > *max || value.is_nan() { value } else { *max };
                }
            }
        }
    }

    fn finish(mut self, count: u64) -> Self {
        self.std.iter_mut().for_each(|squares| *squares = (*squares / count as f64).sqrt());
        Self { count, ..self }
    }
}

impl Table {
    /// The mean, standard deviation, minimum and maximum of each element of numeric fields, as
    /// [`Self::get`] returns them.
    ///
    /// It reads a few megabytes at a time, and lets writes go on in between. Steps written after it
    /// began are not counted, nor are those evicted before it reaches them.
    ///
    /// # Errors
    /// `NothingToSample` if there is no step to count, `InvalidInput` for a field that is unknown
    /// or not numeric, `NotFound` for an unknown episode, and `Interrupted`.
    pub fn statistics(&self, mut options: StatisticsOptions<'_>) -> Result<Vec<Statistics>> {
        let (plan, version, held) = self.read(Freshness::Latest, |state| {
            let Some(rows) = state.steps().rows() else {
                bail!(NothingToSample, "it has no steps")
            };
            state.episodes().check_known(options.scope.episodes.as_ref())?;
            let plan = numeric(rows, options.scope.fields.as_deref())?;
            Ok((plan, state.versions().layout, state.episodes().held()))
        })?;
        // Four results and one widened value for each element.
        let elements = plan.fields().map(|field| field.shape.iter().product::<usize>());
        crate::model::memory::check(48 * elements.sum::<usize>()).at(|| self.place())?;
        let mut all: Vec<Statistics> = plan.fields().map(Statistics::new).collect();
        let block = (BLOCK_BYTES / plan.bytes_per_sample.max(1)).clamp(1, MAX_BLOCK_STEPS);
        let (mut count, mut numbers) = (0, Vec::new());
        for start in held.clone().step_by(block as usize) {
            let end = held.end.min(start + block);
            let start_block = |state: &TableState| {
                if state.versions().layout != version {
                    return Ok(None);
                }
                let (episodes, chosen) = (state.episodes(), options.scope.episodes.as_ref());
                let id = |step| episodes.episode_ids.id_of(episodes.episode_of(step));
                let is_chosen =
                    |step| chosen.is_none_or(|ids| ids.0.binary_search(&id(step)).is_ok());
                let steps = (start..end).filter(|&step| episodes.is_live(step) && is_chosen(step));
                self.shared.start_reading(state, &plan, steps.collect())
            };
            let finish = |started: Option<Unfinished>| started.map(|s| s.finish(&plan)).transpose();
            let batch = self.read_then(Freshness::Recent, start_block, finish)?;
            // A restore, an import or a repack has come in between.
            let Some(batch) = batch else { return self.statistics(options) };
            count += batch.len() as u64;
            all.iter_mut()
                .zip(&batch.arrays)
                .for_each(|(one, rows)| one.count_rows(rows, &mut numbers));
            let done = (end - held.start) as f64 / (held.end - held.start) as f64;
            options.progress.report(done)?;
        }
        if count == 0 {
            bail!(NothingToSample, "{}: there are no live steps to count", self.place());
        }
        Ok(all.into_iter().map(|one| one.finish(count)).collect())
    }
}

/// The fields that `names` give, or else all that are stored. Text and bytes are left out.
fn numeric(rows: &Rows, names: Option<&[String]>) -> Result<Plan> {
    let is_numeric = |field: &Field| field.dtype.size().is_some();
    let fields: Vec<Field> = match names {
        Some(names) => Plan::stored(rows, Some(names), rows.next_was_given)?.fields().collect(),
        None => rows.layout.schema.stored().to_vec(),
    };
    let is_named = |field: &&Field| names.is_some_and(|names| names.contains(&field.name));
    if let Some(field) = fields.iter().filter(is_named).find(|field| !is_numeric(field)) {
        bail!(InvalidInput, "field {:?} is {field}, which has no statistics", field.name);
    }
    let names: Vec<String> = fields.into_iter().filter(is_numeric).map(|f| f.name).collect();
    Plan::stored(rows, Some(&names), rows.next_was_given)
}
