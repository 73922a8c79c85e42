//! Reading steps in order, a block at a time, while the table goes on changing.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};

use super::statistics::{BLOCK_BYTES, MAX_BLOCK_STEPS};
use super::table::Table;
use crate::index::Episodes;
use crate::model::{Array, Batch, DType, IdSet, Result, bail};
use crate::sampling::Plan;
use crate::table::{Freshness, TableState};

/// The table is held while so many steps are looked at, of which few may be chosen.
const MOST_PASSED_STEPS: u64 = 1 << 20;

/// Which steps and fields [`Table::scan`] reads, or [`Table::copy_from`] copies.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[must_use]
pub struct Selection {
    pub(crate) fields: Option<Vec<String>>,
    pub(crate) episodes: Option<IdSet>,
}

impl Selection {
    /// Every field of every live step.
    pub fn new() -> Self {
        Self::default()
    }

    crate::setters! {
        /// Only these. `observation` also takes `observation/...`.
        fn fields(names: impl IntoIterator<Item = impl Into<String>>)
            => fields = Some(names.into_iter().map(Into::into).collect());
        /// Only the steps of these episodes.
        fn episodes(ids: impl IntoIterator<Item = u64>)
            => episodes = Some(BTreeSet::from_iter(ids).into());
    }
}

/// How far a scan has come, and what must stay the same for it to go on.
#[doc(hidden)]
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ScanCursor {
    /// The ids that are left, without the table's number.
    pub(super) left: Range<u64>,
    /// Whether it reads only the last steps that have final or pending values.
    pub(super) only_lasts: bool,
    block_len: usize,
    epoch: u64,
    fields_key: Option<u64>,
    has_next: bool,
}

type ReadBlock = dyn Fn(Option<&ScanCursor>) -> Result<(Batch, ScanCursor)> + Send;

/// The steps of [`Table::scan`], as batches of a few megabytes. An error ends it.
pub struct Scan {
    read: Box<ReadBlock>,
    outline: Batch,
    pub(super) cursor: ScanCursor,
}

impl Scan {
    /// `read` does as [`Table::scan_block`].
    #[doc(hidden)]
    pub fn new(read: Box<ReadBlock>) -> Result<Self> {
        read(None).map(|(outline, cursor)| Self { read, outline, cursor })
    }

    /// A batch with the same arrays as all the others, and no rows.
    pub fn outline(&self) -> &Batch {
        &self.outline
    }
}

impl Iterator for Scan {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        while !self.cursor.left.is_empty() {
            match (self.read)(Some(&self.cursor)) {
                Ok((batch, cursor)) if batch.is_empty() => self.cursor = cursor,
                Ok((batch, cursor)) => {
                    self.cursor = cursor;
                    return Some(Ok(batch));
                }
                Err(error) => {
                    self.cursor.left = 0..0;
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

/// How many steps to read after so many `rows` of so many `bytes`. The size of strings and of ragged
/// values is known only afterwards, so blocks start small and grow.
pub(crate) fn next_block_len(rows: usize, bytes: usize) -> usize {
    let fitting = BLOCK_BYTES as usize / (bytes / rows.max(1)).max(1);
    fitting.min(MAX_BLOCK_STEPS as usize).min(4 * rows).max(1)
}

impl Table {
    /// The live steps in the order of their ids, as [`Self::get`] returns them, after the arrays `id`,
    /// `episode` and `position`. If a field has one of those names, the other gets `_` after it.
    ///
    /// Writes go on between batches. Steps written after it began are left out, and so are those
    /// removed before it reaches them.
    ///
    /// # Errors
    /// `InvalidInput` for an unknown field, and `NotFound` for an unknown episode. A batch is
    /// `InvalidInput` if there has been a restore, or the fields have changed.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Selection, Steps};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let table = Database::open(folder.path().join("run.replay"))?.table("online")?;
    /// table.extend(&Steps::new().with("action", &[7, 8, 9]).with("terminated", &[1, 0, 0]))?;
    /// let mut positions = Vec::new();
    /// for batch in table.scan(&Selection::new())? {
    ///     positions.extend_from_slice(batch?.values::<i64>("position")?);
    /// }
    /// assert_eq!(positions, [0, 0, 1]);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn scan(&self, selection: &Selection) -> Result<Scan> {
        let (table, selection) = (self.clone(), selection.clone());
        Scan::new(Box::new(move |cursor| table.scan_block(&selection, cursor)))
    }

    /// The next steps of a scan. Without a cursor it begins one, and reads none.
    #[doc(hidden)]
    pub fn scan_block(
        &self,
        selection: &Selection,
        cursor: Option<&ScanCursor>,
    ) -> Result<(Batch, ScanCursor)> {
        let start = |state: &TableState| {
            let (all, rows) = (state.episodes(), state.steps().rows());
            let (epoch, fields_key) = (self.session.epoch.load(SeqCst), rows.map(|r| r.layout.key));
            let (cursor, steps) = match cursor.cloned() {
                Some(cursor) if (cursor.epoch, cursor.fields_key) != (epoch, fields_key) => bail!(
                    InvalidInput,
                    "it has been restored, or its fields have changed, since the scan began; scan \
                     it again"
                ),
                Some(mut cursor) => {
                    let steps = take_steps(&mut cursor, selection, all);
                    (cursor, steps)
                }
                None => {
                    let (left, has_next) =
                        (reach(selection, all)?, rows.is_some_and(|r| r.next_was_given));
                    let (only_lasts, block_len) = (false, 4);
                    (
                        ScanCursor { left, only_lasts, block_len, epoch, fields_key, has_next },
                        Vec::new(),
                    )
                }
            };
            let places = places(&steps, all)?;
            let plan = rows.map(|r| Plan::stored(r, selection.fields.as_deref(), cursor.has_next));
            let Some(plan) = plan.transpose()? else { return Ok((None, places, cursor)) };
            let started = self.shared.start_reading(state, &plan, steps)?;
            Ok((started.map(|started| (started, plan)), places, cursor))
        };
        let freshness = if cursor.is_some() { Freshness::Recent } else { Freshness::Latest };
        self.read_then(freshness, start, |(started, places, mut cursor)| {
            let batch =
                started.map_or(Ok(Batch::default()), |(started, plan)| started.finish(&plan))?;
            if !batch.is_empty() {
                cursor.block_len = next_block_len(batch.len(), batch.bytes());
            }
            Ok((with_places(batch, places)?, cursor))
        })
    }
}

/// The ids from the first chosen step to the last.
fn reach(selection: &Selection, all: &Episodes) -> Result<Range<u64>> {
    all.check_known(selection.episodes.as_ref())?;
    let mut steps = all.held();
    if let Some(IdSet(ids)) = &selection.episodes {
        let chosen = ids.iter().filter_map(|&id| all.live_number_of(id)).map(|n| all.episode(n));
        let ends = chosen.flat_map(|own| [0, own.outline.len - 1].map(|n| all.step_at(own, n)));
        steps = ends.clone().min().unwrap_or(0)..ends.max().map_or(0, |last| last + 1);
    }
    let id = |step| all.step_ids.id_of(step);
    Ok(if steps.is_empty() { 0..0 } else { id(steps.start)..id(steps.end - 1) + 1 })
}

fn take_steps(cursor: &mut ScanCursor, selection: &Selection, all: &Episodes) -> Vec<u64> {
    let [first, end] = [cursor.left.start, cursor.left.end]
        .map(|id| all.step_ids.first_number_from(id).clamp(all.oldest, all.head));
    let mut known = None;
    let is_chosen = |&step: &u64| {
        let Some(IdSet(ids)) = &selection.episodes else { return true };
        let number = all.episode_of(step);
        known.take_if(|(last, _)| *last != number);
        let is_listed = || ids.binary_search(&all.episode_ids.id_of(number)).is_ok();
        known.get_or_insert_with(|| (number, is_listed())).1
    };
    let is_last =
        |step| all.following(step).is_none() && all.episode(all.episode_of(step)).outline.has_next;
    let mut passed = first..end.min(first + MOST_PASSED_STEPS);
    let live =
        passed.by_ref().filter(|&step| all.is_live(step) && (!cursor.only_lasts || is_last(step)));
    let steps =
        live.filter(is_chosen).take(cursor.block_len.clamp(1, MAX_BLOCK_STEPS as usize)).collect();
    cursor.left.start =
        if passed.start < end { all.step_ids.id_of(passed.start) } else { cursor.left.end };
    steps
}

/// Each step's episode and position.
fn places(steps: &[u64], all: &Episodes) -> Result<[Array; 2]> {
    let [episodes, positions] =
        [(); 2].map(|()| Array::try_zeroed_rows(DType::I64, steps.len(), &[]));
    let (mut episodes, mut positions) = (episodes?, positions?);
    let [first, second] =
        [&mut episodes, &mut positions].map(|array| array.bytes_mut().as_chunks_mut().0);
    for ((&step, episode), position) in steps.iter().zip(first).zip(second) {
        (*episode, *position) = <[u64; 2]>::from(all.locate(step)).map(u64::to_le_bytes).into();
    }
    Ok([episodes, positions])
}

fn with_places(mut batch: Batch, [episodes, positions]: [Array; 2]) -> Result<Batch> {
    let mut ids = Array::try_zeroed_rows(DType::U64, batch.len(), &[])?;
    ids.bytes_mut().copy_from_slice(bytemuck::cast_slice(&batch.ids));
    let free = |wanted: &str| {
        let mut name = wanted.to_owned();
        while batch.names.contains(&name) {
            name.push('_');
        }
        name
    };
    let names = ["id", "episode", "position"].map(free);
    batch.names = names.into_iter().chain(batch.names.iter().cloned()).collect();
    batch.arrays.splice(..0, [ids, episodes, positions]);
    Ok(batch)
}
