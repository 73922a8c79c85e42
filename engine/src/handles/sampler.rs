use std::fmt::{self, Debug};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLockWriteGuard};

use super::mix::Mix;
use super::prefetch::{Batches, Prefetch};
use super::table::Table;
use crate::index::{View, ViewKey};
use crate::model::ids::random_seed;
use crate::model::{Batch, Context, Error, ErrorKind, Result, bail, error};
use crate::sampling::draw::{Picked, Picker, least_mass, shortage};
use crate::sampling::{Plan, SamplerOptions, Size, Unfinished};
use crate::storage::{Cursor, Rows};
use crate::table::{Consumer, Freshness, TableState, Versions};

/// Draws batches from one table.
///
/// Its batches depend only on its seed, its position and the table's contents: never on the cache,
/// the threads or prefetching. Clones share one position.
///
/// ```
/// use replaydb::{Database, SamplerOptions, Steps, Strategy};
///
/// # let folder = tempfile::tempdir()?;
/// let table = Database::open(folder.path().join("run.replay"))?.table("online")?;
/// table.extend(&Steps::new().with("reward", &[0.0f32, 1.0, 2.0]))?;
///
/// let sampler = table.sampler(SamplerOptions::named("learner").strategy(Strategy::Prioritized))?;
/// let batch = sampler.sample(32)?;
/// let td_errors = batch.values::<f32>("reward")?;
/// assert_eq!(table.update_priorities(&batch.ids, td_errors)?, 32);
/// # Ok::<(), replaydb::Error>(())
/// ```
#[derive(Clone)]
pub struct Sampler(Arc<Inner>);

struct Inner {
    table: Table,
    options: SamplerOptions,

    /// Locked only after the table, if both are.
    cursor: Arc<Mutex<Cursor>>,
    prepared: Mutex<Option<Arc<Preparation>>>,
    /// Tells a queue, for as long as the sampler lives, which steps it can draw.
    _consumer: Option<Arc<Consumer>>,
}

/// What a draw needs, for as long as the table's layout version stays the same.
struct Preparation {
    layout_version: u64,
    plan: Plan,
    view: Arc<ViewKey>,
}

/// A batch whose reading has begun, with its weights and probabilities.
struct Started(Unfinished, Picked);

impl Started {
    fn finish(self, plan: &Plan) -> Result<Batch> {
        let Self(unfinished, Picked { weights, probabilities, .. }) = self;
        Ok(Batch { weights, probabilities, ..unfinished.finish(plan)? })
    }
}

/// What a batch was drawn from, and where it leaves its sampler.
pub(super) struct Receipt {
    pub versions: Versions,
    pub before: Cursor,
    pub after: Cursor,
    /// Its samples, or the steps of its whole episodes.
    pub count: u64,
    /// The steps, if the table limits how often each is sampled.
    pub spent: Vec<u64>,
}

impl Sampler {
    pub(super) fn new(table: Table, options: SamplerOptions) -> Result<Self> {
        options.check().at(|| table.place())?;
        if let Some(ids) = &options.episodes {
            table.read(Freshness::Latest, |state| state.episodes().check_known(Some(ids)))?;
        }
        table.read_outline(|state| {
            if table.shared.is_metered() {
                options.check_against(state.settings())?;
            }
            state.steps().rows().map(|rows| Plan::for_sampler(rows, &options)).transpose()
        })?;
        let start = Cursor::new(options.seed.map_or_else(random_seed, Ok)?, options.initial_beta());
        let cursor = match &options.name {
            Some(name) => table
                .lock_outline()?
                .take_up_sampler(name, start, options.seed)
                .at(|| table.place())?,
            None => Arc::new(start.into()),
        };
        let _consumer = table.shared.max_times_sampled.map(|_| {
            let options = options.without_reward_function();
            Arc::new(move |rows: &Rows| Some(Plan::for_sampler(rows, &options).ok()?.rule))
                as Arc<Consumer>
        });
        let has_heap =
            options.strategy.heap_order().is_some() && table.session.check_writable().is_ok();
        if has_heap || _consumer.is_some() {
            table.shared.state.write().welcome_sampler(has_heap, _consumer.as_ref());
        }
        Ok(Self(Arc::new(Inner { table, options, cursor, prepared: None.into(), _consumer })))
    }

    /// The table that it draws from.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// The current exponent of the importance weights.
    ///
    /// # Errors
    /// `Closed` in a forked child.
    pub fn beta(&self) -> Result<f64> {
        self.0.table.session.check_process()?;
        Ok(self.0.cursor.lock().beta)
    }

    /// Changes the exponent of the importance weights, from the next batch on.
    ///
    /// # Errors
    /// `InvalidInput` unless the sampler is prioritized, and `beta` is finite and not negative.
    pub fn set_beta(&self, beta: f64) -> Result<()> {
        self.0.options.check_new_beta(beta).at(|| self.0.table.place())?;
        self.0.table.session.check_process()?;
        self.0.cursor.lock().beta = beta;
        Ok(())
    }

    /// How many steps it can draw now; when slicing by episode, how many episodes.
    ///
    /// # Errors
    /// `InvalidInput` if its options do not fit the fields that the table has got since.
    pub fn num_eligible(&self) -> Result<u64> {
        Ok(self.masses()?.0)
    }

    /// For drawing across shards: how many steps it can draw, their mass together, and the least
    /// positive mass of a live step. Both are 0 unless it is prioritized.
    #[doc(hidden)]
    pub fn masses(&self) -> Result<(u64, f64, f64)> {
        let masses = self.with_plan(0, |state, _, view| {
            let least = view.key.weighting.map_or(0.0, |w| least_mass(state.index(), w));
            Ok((view.len(), view.total_mass(), least))
        });
        match masses {
            Err(error) if error.kind() == ErrorKind::NothingToSample => Ok((0, 0.0, 0.0)),
            other => other,
        }
    }

    /// Draws `count` samples. In a table with a [`RateLimiter`](crate::RateLimiter) it may wait.
    ///
    /// # Errors
    /// `NothingToSample`, with the reason, if no step can be drawn. `InvalidInput` if the batch is
    /// over the limits or would wait for ever, or a reward function fails.
    pub fn sample(&self, count: usize) -> Result<Batch> {
        if self.0.table.shared.is_metered() {
            return self.alone().sample(count);
        }
        let put_back = |[before, after]: [Cursor; 2]| {
            let mut cursor = self.0.cursor.lock();
            if *cursor == after {
                *cursor = before;
            }
        };
        let SamplerOptions { strategy, turns, .. } = self.0.options;
        let start = |state: &TableState, plan: &Plan, view: &View| {
            // The lock is not held while reading, so that threads can share a sampler.
            let mut cursor = self.0.cursor.lock();
            let before = *cursor;
            let picker = Picker { strategy, view, index: state.index(), count };
            let (picked, turn) = picker.in_turn(turns, &mut cursor);
            let after = *cursor;
            drop(cursor);
            let started = self.start(state, plan, picked, &turn);
            Ok((started.inspect_err(|_| put_back([before, after]))?, [before, after]))
        };
        let (mut batch, cursors) =
            self.with_plan_then(count, start, |plan, (started, cursors)| {
                Ok((started.finish(plan).inspect_err(|_| put_back(cursors))?, cursors))
            })?;
        self.set_rewards(&mut batch, 0).inspect_err(|_| put_back(cursors))?;
        self.0.table.shared.sampled.fetch_add(batch.rows() as u64, Relaxed);
        Ok(batch)
    }

    /// As [`Self::sample`], but waits up to `timeout` for steps that can be drawn.
    ///
    /// # Errors
    /// As [`Self::sample`], and `TimedOut`.
    pub fn sample_within(&self, count: usize, timeout: Duration) -> Result<Batch> {
        self.alone().sample_within(count, timeout)
    }

    /// Calls `reserve` before each try, and does not hold what that gives while it waits.
    #[doc(hidden)]
    pub fn sample_reserving<R>(
        &self,
        count: usize,
        timeout: Option<Duration>,
        reserve: impl Fn() -> Result<R>,
    ) -> Result<(Batch, R)> {
        if timeout.is_none() && !self.0.table.shared.is_metered() {
            return reserve().and_then(|reserved| Ok((self.sample(count)?, reserved)));
        }
        self.alone().sample_reserving(count, timeout, reserve)
    }

    /// Runs the caller's code, so it belongs on the caller's thread, with the table not locked.
    pub(super) fn set_rewards(&self, batch: &mut Batch, source: u32) -> Result<()> {
        self.0.options.set_rewards(batch, source).at(|| self.0.table.place())
    }

    /// An endless iterator of batches of `count`, which a thread draws ahead of time.
    pub fn batches(&self, count: usize, prefetch: Prefetch) -> Batches {
        Batches::new(self.alone(), count, prefetch)
    }

    fn alone(&self) -> Mix {
        Mix { samplers: vec![self.clone()], shares: None }
    }

    pub(super) fn cursor(&self) -> &Arc<Mutex<Cursor>> {
        &self.0.cursor
    }

    /// Has a new sampler go on as one that has drawn so many, though with a new shuffled round.
    #[doc(hidden)]
    pub fn skip_batches(&self, batches: u64) {
        let mut cursor = self.0.cursor.lock();
        (cursor.batches, cursor.shuffle.round) = (batches, batches);
    }

    /// The size of a batch and of its steps' numbers, without its strings; 0 while the table has no fields.
    #[doc(hidden)]
    pub fn expected_bytes(&self, count: usize) -> usize {
        let state = self.0.table.shared.state.read();
        let size = self.prepared(&state).map(|prepared| prepared.plan.size(count)).or_else(|| {
            Some(Plan::for_sampler(state.steps().rows()?, &self.0.options).ok()?.size(count))
        });
        size.map_or(0, |size| size.bytes.saturating_add(size.steps.saturating_mul(8)) as usize)
    }

    pub(super) fn size(&self, count: usize) -> Result<Size> {
        self.with_plan(0, |_, plan, _| Ok(plan.size(count)))
    }

    /// Draws the batch that the sampler would at `before`, without moving it.
    pub(super) fn draw_at(&self, before: Cursor, count: usize) -> Result<(Batch, Receipt)> {
        if let Some(limit) = self.0.table.shared.max_times_sampled {
            return self.draw_within(limit, before, count);
        }
        let start = |state: &TableState, plan: &Plan, view: &View| {
            let (&SamplerOptions { strategy, turns, .. }, mut after) = (&self.0.options, before);
            let picker = Picker { strategy, view, index: state.index(), count };
            let (picked, turn) = picker.in_turn(turns, &mut after);
            let versions = self.relevant_versions(state);
            let receipt = Receipt { versions, before, after, count: 0, spent: Vec::new() };
            Ok((self.start(state, plan, picked, &turn)?, receipt))
        };
        self.with_plan_then(count, start, |plan, (started, receipt)| {
            let batch = started.finish(plan)?;
            let count = batch.rows() as u64;
            Ok((batch, Receipt { count, ..receipt }))
        })
    }

    fn draw_within(&self, limit: u32, before: Cursor, count: usize) -> Result<(Batch, Receipt)> {
        let (table, strategy) = (&self.0.table, self.0.options.strategy);
        let most = table.capacity().unwrap_or(u64::MAX).saturating_mul(limit.into());
        if count as u64 > most {
            bail!(
                InvalidInput,
                "{}: its capacity and max_times_sampled allow a batch of at most {most}, not {count}",
                table.place()
            );
        }
        loop {
            self.with_plan(count, |_, _, _| Ok(()))?;
            let mut state = table.shared.state.write();
            let (Some(prepared), mut after) = (self.prepared(&state), before) else { continue };
            let picked = state.pick_rationed(strategy, &prepared.view, &mut after, count);
            let state = RwLockWriteGuard::downgrade(state);
            let picked =
                picked.map_err(|cause| self.starved(&state, cause)).at(|| table.place())?;
            let versions = self.relevant_versions(&state);
            let spent = prepared.plan.spent_by(&picked.steps, state.episodes());
            let started = self.start(&state, &prepared.plan, picked, &before);
            drop(state);
            let batch =
                started.and_then(|started| started.finish(&prepared.plan)).at(|| table.place())?;
            let count = batch.rows() as u64;
            return Ok((batch, Receipt { versions, before, after, count, spent }));
        }
    }

    /// The table's versions, without those that cannot change this sampler's batches.
    pub(super) fn relevant_versions(&self, state: &TableState) -> Versions {
        let (versions, depends) = (state.versions(), self.0.options.depends_on_priorities());
        Versions { priorities: if depends { versions.priorities } else { 0 }, ..versions }
    }

    fn start(
        &self,
        state: &TableState,
        plan: &Plan,
        mut drawn: Picked,
        at: &Cursor,
    ) -> Result<Started> {
        let Some(rows) = state.steps().rows() else { return Err(self.nothing_to_sample(state)) };
        let steps = std::mem::take(&mut drawn.steps);
        Ok(Started(plan.start((rows, state.index(), self.0.table.shared.ids), steps, at)?, drawn))
    }

    /// Runs `draw` with a current plan and a view that is not empty.
    #[inline]
    fn with_plan<T>(
        &self,
        count: usize,
        draw: impl Fn(&TableState, &Plan, &View) -> Result<T>,
    ) -> Result<T> {
        self.with_plan_then(count, draw, |_, drawn| Ok(drawn))
    }

    /// As [`Self::with_plan`], where `finish` goes on without the table's lock.
    #[inline]
    fn with_plan_then<S, T>(
        &self,
        count: usize,
        draw: impl Fn(&TableState, &Plan, &View) -> Result<S>,
        finish: impl Fn(&Plan, S) -> Result<T>,
    ) -> Result<T> {
        loop {
            let start = |state: &TableState| {
                if self.0.table.shared.is_metered() {
                    state.admit_batch(count as u64)?;
                }
                if state.steps().rows().is_none() {
                    return Err(self.nothing_to_sample(state));
                }
                let has_pool = |prepared: &Arc<Preparation>| {
                    prepared.plan.goal_pool.iter().all(|key| state.index().view(key).is_some())
                };
                let prepared = self.prepared(state).filter(has_pool);
                let view =
                    prepared.as_ref().and_then(|prepared| state.index().view(&prepared.view));
                let (Some(prepared), Some(view)) = (prepared, view) else { return Ok(None) };
                prepared.plan.check_size(count)?;
                if view.len() == 0 {
                    let cause = self.nothing_to_sample(state);
                    return Err(if count == 0 { cause } else { self.starved(state, cause) });
                }
                Ok(Some((draw(state, &prepared.plan, view)?, prepared)))
            };
            let drawn = self.0.table.read_then(Freshness::Recent, start, |drawn| {
                drawn.map(|(drawn, prepared)| finish(&prepared.plan, drawn)).transpose()
            })?;
            match drawn {
                Some(drawn) => return Ok(drawn),
                None => self.prepare().at(|| self.0.table.place())?,
            }
        }
    }

    #[inline]
    fn prepared(&self, state: &TableState) -> Option<Arc<Preparation>> {
        let prepared = self.0.prepared.lock().clone();
        prepared.filter(|known| known.layout_version == state.versions().layout)
    }

    #[cold]
    fn nothing_to_sample(&self, state: &TableState) -> Error {
        let (prepared, has_windows) =
            (self.0.prepared.lock().clone(), !self.0.options.windows.is_empty());
        shortage(prepared.as_ref().map(|prepared| &*prepared.view), state.episodes(), has_windows)
    }

    /// Turns a lack of steps into a refusal if no write can end it.
    #[cold]
    fn starved(&self, state: &TableState, cause: Error) -> Error {
        if !(self.0.table.shared.is_metered() && state.admission().is_full(state.episodes())) {
            return cause;
        }
        error!(
            InvalidInput,
            "{cause}; and its rate limiter admits no write until more is sampled; widen the \
             limiter, or draw the steps that it holds with another sampler"
        )
    }

    #[cold]
    fn prepare(&self) -> Result<()> {
        let Inner { table, options, prepared, .. } = &*self.0;
        let mut state = table.shared.state.write();
        state.cut_if_due();
        if table.shared.is_metered() {
            options.check_against(state.settings())?;
        }
        let Some(rows) = state.steps().rows() else { return Ok(()) };
        let mut plan = Plan::for_sampler(rows, options)?;
        let key = options.view_key(plan.rule, state.episodes());
        let view = state.lease_view(key);
        plan.episodes.clone_from(&view.only);
        plan.goal_pool = options.goal_pool(&view).map(|key| state.lease_view(key));
        let layout_version = state.versions().layout;
        *prepared.lock() = Some(Arc::new(Preparation { layout_version, plan, view }));
        Ok(())
    }
}

impl Debug for Sampler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Sampler").field(&self.0.table).field(&self.0.options).finish()
    }
}
