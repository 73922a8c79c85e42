//! Reading a whole table, a block at a time.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::table::Table;
use super::tally::Tally;
use crate::model::{Context, Field, IdSet, Progress, Result, Role, bail};
use crate::sampling::{Plan, Unfinished};
use crate::storage::Rows;
use crate::table::{Freshness, TableState};

const MAX_QUANTILES: usize = 1001;
const SAMPLED_FRAMES: u64 = 512;
pub(super) const BLOCK_BYTES: u64 = 4 << 20;
pub(super) const MAX_BLOCK_STEPS: u64 = 1 << 16;
/// The size of ragged values is known only once they have been read.
const MAX_RAGGED_BLOCK_STEPS: u64 = 256;

/// What one field's elements are like over the live steps. Each vector has the field's shape, row
/// by row. An element that is ever NaN has NaN in all, and one that is ever
/// infinite may have it in the first two.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// The field. By channel, its shape is only its last axis. If it is ragged, the figures are over
    /// its first axis too, and the shape lacks that.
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
    /// Each share that was asked for, with the values below which it lies.
    pub quantiles: Vec<(f64, Vec<f64>)>,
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
    pub quantiles: Vec<f64>,
    by_channel: bool,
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

        /// Also these quantiles, from 0 to 1. They are exact for a field of up to four million
        /// numbers, and beyond that are those of a random sample of as many.
        fn quantiles(shares: impl IntoIterator<Item = f64>)
            => scope.quantiles = shares.into_iter().take(MAX_QUANTILES + 1).collect();

        /// For images, figures for each channel and not for each element. They come from at most
        /// 512 frames that are spread over the steps, and 16,384 pixels of each.
        fn by_channel(by_channel: bool) => scope.by_channel = by_channel;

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
        Self { count: 0, mean: all(0.0), std: all(0.0), min, max, quantiles: Vec::new(), field }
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
        let StatisticsOptions { scope, progress } = &mut options;
        let shares = &scope.quantiles;
        if shares.len() > MAX_QUANTILES || shares.iter().any(|share| !(0.0..=1.0).contains(share)) {
            bail!(InvalidInput, "quantiles must be at most {MAX_QUANTILES} numbers from 0 to 1");
        }
        let (passes, version, held, steps) = self.read(Freshness::Latest, |state| {
            let (Some(rows), all) = (state.steps().rows(), state.episodes()) else {
                bail!(NothingToSample, "it has no steps")
            };
            all.check_known(scope.episodes.as_ref())?;
            let chosen = scope.episodes.as_ref().map(|ids| all.episode_ids.numbers_of(&ids.0));
            let steps = chosen
                .map(|all_chosen| all_chosen.iter().map(|&id| u64::from(all.live_len(id))).sum());
            Ok((
                plans(rows, scope)?,
                state.versions().layout,
                all.held(),
                steps.unwrap_or(all.live_steps),
            ))
        })?;
        let (order, passes) = passes;
        let (mut results, mut numbers, mut count) = (Vec::new(), Vec::new(), 0);
        for (number, (plan, by_channel)) in passes.iter().enumerate() {
            let wanted = if *by_channel { steps.min(SAMPLED_FRAMES) } else { steps };
            let tally = |field| Tally::new(field, *by_channel, (wanted, shares));
            let mut tallies: Vec<_> =
                plan.fields().map(tally).collect::<Result<_>>().at(|| self.place())?;
            let block = (BLOCK_BYTES / plan.bytes_per_sample.max(1)).max(1)
                * (steps / wanted.max(1)).max(1);
            let is_ragged = plan.fields().any(|field| field.is_ragged());
            let most = if is_ragged { MAX_RAGGED_BLOCK_STEPS } else { MAX_BLOCK_STEPS };
            let (block, mut passed) = (block.min(most), 0);
            for start in held.clone().step_by(block as usize) {
                let end = held.end.min(start + block);
                let start_block = |state: &TableState| {
                    if state.versions().layout != version {
                        return Ok((0, None));
                    }
                    let (episodes, chosen) = (state.episodes(), scope.episodes.as_ref());
                    let id = |step| episodes.episode_ids.id_of(episodes.episode_of(step));
                    let is_chosen =
                        |step| chosen.is_none_or(|ids| ids.0.binary_search(&id(step)).is_ok());
                    let mut rank = passed;
                    let mut is_wanted = || {
                        rank += 1;
                        wanted == steps || rank * wanted % steps < wanted
                    };
                    let is_read =
                        |&step: &u64| episodes.is_live(step) && is_chosen(step) && is_wanted();
                    let started = self.shared.start_reading(
                        state,
                        plan,
                        (start..end).filter(is_read).collect(),
                    );
                    Ok((rank, started?))
                };
                let finish = |(rank, started): (u64, Option<Unfinished>)| {
                    Ok((rank, started.map(|started| started.finish(plan)).transpose()?))
                };
                // A restore, an import or a repack has come in between.
                let (rank, Some(batch)) = self.read_then(Freshness::Recent, start_block, finish)?
                else {
                    return self.statistics(options);
                };
                (count, passed) = (count + batch.len(), rank);
                let mut all = tallies.iter_mut().zip(&batch.arrays);
                all.try_for_each(|(own, rows)| own.add(rows, &mut numbers))?;
                let done = (end - held.start) as f64 / (held.end - held.start) as f64;
                progress.report((number as f64 + done) / passes.len() as f64)?;
            }
            results.extend(tallies.into_iter().map(Tally::finish));
        }
        if count == 0 {
            bail!(NothingToSample, "{}: there are no live steps to count", self.place());
        }
        results.sort_by_key(|one| order.iter().position(|name| *name == one.field.name));
        Ok(results)
    }
}

/// Each with whether its fields are counted by channel.
type Plans = Vec<(Plan, bool)>;

/// The names of the fields, and a plan for each pass over them, with whether that is by channel.
fn plans(rows: &Rows, scope: &StatisticsScope) -> Result<(Vec<String>, Plans)> {
    let fields = numeric(rows, scope.fields.as_deref())?;
    let is_image = |field: &Field| {
        let stored = match rows.schema().role(&field.name) {
            Some(Role::Current(number) | Role::Next(number)) => &rows.schema().stored()[number],
            _ => field,
        };
        scope.by_channel && stored.is_image()
    };
    if scope.by_channel && !fields.iter().any(is_image) {
        bail!(InvalidInput, "by_channel has no effect, since no field is an image with channels");
    }
    let mut plans = Vec::new();
    for by_channel in [false, true] {
        let own = fields.iter().filter(|field| is_image(field) == by_channel);
        let names = Vec::from_iter(own.map(Field::name));
        if !names.is_empty() || by_channel == scope.by_channel {
            plans.push((Plan::stored(rows, Some(&names), rows.next_was_given)?, by_channel));
        }
    }
    Ok((fields.into_iter().map(|field| field.name).collect(), plans))
}

/// The fields that `names` give, or else all that are stored. Text and bytes are left out.
fn numeric(rows: &Rows, names: Option<&[String]>) -> Result<Vec<Field>> {
    let is_numeric = |field: &Field| field.dtype.size().is_some();
    let fields: Vec<Field> = match names {
        Some(names) => Plan::stored(rows, Some(names), rows.next_was_given)?.fields().collect(),
        None => rows.layout.schema.stored().to_vec(),
    };
    let is_named = |field: &&Field| names.is_some_and(|names| names.contains(&field.name));
    if let Some(field) = fields.iter().filter(is_named).find(|field| !is_numeric(field)) {
        bail!(InvalidInput, "field {:?} is {field}, which has no statistics", field.name);
    }
    Ok(fields.into_iter().filter(is_numeric).collect())
}
