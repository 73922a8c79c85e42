use std::fmt::{self, Debug};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLockWriteGuard};

use super::members::Members;
use super::pick::{Picked, least_mass, pass_over, pick};
use super::ration::pick_within;
use super::{Batches, Prefetch, SamplerOptions};
use crate::data::memory;
use crate::database::Freshness;
use crate::error::{Context, Error, ErrorKind, Result, bail, error};
use crate::index::{Index, View, ViewKey};
use crate::read::{Batch, Selection, Size, Window};
use crate::rows::Rows;
use crate::storage::random_seed;
use crate::store::records::SamplerRecord;
use crate::table::{Consumer, Side, Table, TableState, Versions};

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
    window: Window,
    /// Locked only after the table, if both are.
    position: Arc<Mutex<SamplerRecord>>,
    plan: Mutex<Option<Arc<Plan>>>,
    /// Tells a queue, for as long as the sampler lives, which steps it can draw.
    _consumer: Option<Arc<Consumer>>,
}

/// What a draw needs, for as long as the table's layout version stays the same.
struct Plan {
    layout_version: u64,
    selection: Selection,
    goals: Option<Selection>,
    view: ViewKey,
    _view_lease: Arc<()>,
}

/// What a batch was drawn from, and where it leaves its sampler.
pub(super) struct Receipt {
    pub versions: Versions,
    pub before: SamplerRecord,
    pub after: SamplerRecord,
    pub count: u64,
    /// The steps, if the table limits how often each is sampled.
    pub spent: Vec<u64>,
}

impl Sampler {
    pub(crate) fn new(table: Table, options: SamplerOptions) -> Result<Self> {
        let window = options.to_window().at(|| table.place())?;
        table.read(Freshness::Latest, |state| {
            options.episodes.iter().try_for_each(|ids| state.episodes().check_known(ids))?;
            if table.core.is_metered {
                options.check_against(&state.settings)?;
            }
            state.rows.iter().try_for_each(|rows| options.select(rows, window).map(drop))
        })?;
        if options.strategy.heap_order().is_some() && table.session.check_writable().is_ok() {
            table.core.state.write().keep_touches();
        }
        let seed = options.seed.map_or_else(random_seed, Ok)?;
        let start = SamplerRecord::new(seed, options.initial_beta());
        let position = match &options.name {
            Some(name) => table.write(|state| take_up(state, name, start, options.seed))?,
            None => Arc::new(start.into()),
        };
        let _consumer = table.core.max_times_sampled.map(|_| {
            let shape = SamplerOptions { hindsight: None, episodes: None, ..options.clone() };
            let consumer: Arc<Consumer> =
                Arc::new(move |rows| Some(shape.select(rows, window).ok()?.0.rule));
            table.core.state.write().add_consumer(&consumer);
            consumer
        });
        Ok(Self(Arc::new(Inner { table, options, window, position, plan: None.into(), _consumer })))
    }

    /// The table that it draws from.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// The current exponent of the importance weights.
    pub fn beta(&self) -> Result<f64> {
        self.0.table.session.check_process()?;
        Ok(self.0.position.lock().beta)
    }

    /// Changes the exponent of the importance weights, from the next batch on. Fails unless the
    /// sampler is prioritized.
    pub fn set_beta(&self, beta: f64) -> Result<()> {
        self.0.options.check_new_beta(beta).at(|| self.0.table.place())?;
        self.0.table.session.check_process()?;
        self.0.position.lock().beta = beta;
        Ok(())
    }

    /// How many steps it can draw now; when slicing by episode, how many episodes.
    pub fn num_eligible(&self) -> Result<u64> {
        Ok(self.masses()?.0)
    }

    /// For drawing across shards: how many steps it can draw, their mass together, and the least
    /// positive mass of a live step. Both are 0 unless it is prioritized.
    #[doc(hidden)]
    pub fn masses(&self) -> Result<(u64, f64, f64)> {
        let masses = self.with_plan(0, |state, _, _, view| {
            let least = view.key.weighting.map_or(0.0, |w| least_mass(state.index(), w));
            Ok((view.len(), view.total_mass(), least))
        });
        match masses {
            Err(error) if error.kind() == ErrorKind::NothingToSample => Ok((0, 0.0, 0.0)),
            other => other,
        }
    }

    /// Draws `count` samples. If no step can be drawn, the error says why; but in a table with a
    /// [`RateLimiter`](crate::RateLimiter) it waits.
    pub fn sample(&self, count: usize) -> Result<Batch> {
        if self.0.table.core.is_metered {
            return Members::one(self.clone()).sample_batch(count, None);
        }
        let put_back = |[before, after]: [SamplerRecord; 2]| {
            let mut position = self.0.position.lock();
            if *position == after {
                *position = before;
            }
        };
        let (mut batch, positions) = self.with_plan(count, |state, rows, plan, view| {
            // The lock is not held while reading, so that threads can share a sampler.
            let (before, (picked, turn), after) = {
                let mut position = self.0.position.lock();
                (*position, self.pick((view, state.index()), &mut position, count), *position)
            };
            let batch = self.read(state, rows, plan, picked, &turn);
            Ok((batch.inspect_err(|_| put_back([before, after]))?, [before, after]))
        })?;
        self.set_rewards(&mut batch, 0).inspect_err(|_| put_back(positions))?;
        self.0.table.core.sampled.fetch_add(count as u64, Relaxed);
        Ok(batch)
    }

    /// Picks its next batch, and returns that with the position at which its turn came.
    #[inline]
    fn pick(
        &self,
        (view, index): (&View, &Index),
        position: &mut SamplerRecord,
        count: usize,
    ) -> (Picked, SamplerRecord) {
        let SamplerOptions { strategy, turns, .. } = self.0.options;
        if let Some(turns) = turns {
            let others = if position.batches == 0 { turns.first } else { turns.every - 1 };
            pass_over(strategy, (view, index), position, (others, count));
        }
        let turn = *position;
        (pick(strategy, view, index, position, count), turn)
    }

    /// As [`Self::sample`], but waits up to `timeout` for steps that can be drawn.
    pub fn sample_within(&self, count: usize, timeout: Duration) -> Result<Batch> {
        Members::one(self.clone()).sample_batch(count, Some(timeout))
    }

    /// Calls `reserve` before each try, and does not hold what that gives while it waits.
    #[cfg(feature = "remote")]
    pub(crate) fn sample_reserving<R>(
        &self,
        count: usize,
        timeout: Option<Duration>,
        reserve: impl Fn() -> Result<R>,
    ) -> Result<(Batch, R)> {
        if timeout.is_none() && !self.0.table.core.is_metered {
            return reserve().and_then(|reserved| Ok((self.sample(count)?, reserved)));
        }
        let (drawn, reserved) =
            Members::one(self.clone()).sample_reserving(count, timeout, reserve)?;
        Ok((drawn.batch, reserved))
    }

    /// Runs the caller's code, so it belongs on the caller's thread, with the table not locked.
    pub(super) fn set_rewards(&self, batch: &mut Batch, source: u32) -> Result<()> {
        let Some(hindsight) = &self.0.options.hindsight else { return Ok(()) };
        hindsight.set_rewards(batch, source).at(|| self.0.table.place())
    }

    /// An endless iterator of batches of `count`, which a thread draws ahead of time.
    pub fn batches(&self, count: usize, prefetch: Prefetch) -> Batches {
        Batches::new(Members::one(self.clone()), count, prefetch)
    }

    pub(super) fn position(&self) -> &Arc<Mutex<SamplerRecord>> {
        &self.0.position
    }

    /// Has a new sampler go on as one that has drawn so many, though with a new shuffled round.
    pub(crate) fn skip_batches(&self, batches: u64) {
        let mut position = self.0.position.lock();
        (position.batches, position.shuffle.round) = (batches, batches);
    }

    /// The size of a batch and of its steps' numbers, without its strings; 0 while the table has no fields.
    pub(crate) fn expected_bytes(&self, count: usize) -> usize {
        let state = self.0.table.core.state.read();
        let size = |selection: &Selection| {
            let Size { bytes, steps, .. } = selection.size(count);
            bytes.saturating_add(steps.saturating_mul(8)) as usize
        };
        self.current_plan(&state).map(|plan| size(&plan.selection)).unwrap_or_else(|| {
            let selected =
                state.rows.as_ref().map(|rows| self.0.options.select(rows, self.0.window));
            selected.and_then(Result::ok).map_or(0, |(selection, _)| size(&selection))
        })
    }

    pub(super) fn size(&self, count: usize) -> Result<Size> {
        self.with_plan(0, |_, _, plan, _| Ok(plan.selection.size(count)))
    }

    /// Draws the batch that the sampler would at `before`, without moving it.
    pub(super) fn draw_at(&self, before: SamplerRecord, count: usize) -> Result<(Batch, Receipt)> {
        if let Some(limit) = self.0.table.core.max_times_sampled {
            return self.draw_rationed(limit, before, count);
        }
        self.with_plan(count, |state, rows, plan, view| {
            let mut after = before;
            let (picked, turn) = self.pick((view, state.index()), &mut after, count);
            let (versions, count) = (self.relevant_versions(state), count as u64);
            let receipt = Receipt { versions, before, after, count, spent: Vec::new() };
            Ok((self.read(state, rows, plan, picked, &turn)?, receipt))
        })
    }

    fn draw_rationed(
        &self,
        limit: u32,
        before: SamplerRecord,
        count: usize,
    ) -> Result<(Batch, Receipt)> {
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
            self.with_plan(count, |_, _, _, _| Ok(()))?;
            let mut state = table.core.state.write();
            let Some(plan) = self.current_plan(&state) else { continue };
            let (mut after, source) = (before, (&mut state.timeline.index, &plan.view));
            let picked = pick_within(limit, strategy, source, &mut after, count);
            let state = RwLockWriteGuard::downgrade(state);
            let picked =
                picked.map_err(|cause| self.starved(&state, cause)).at(|| table.place())?;
            let Some(rows) = &state.rows else { continue };
            let (versions, spent) = (self.relevant_versions(&state), picked.steps.clone());
            let batch = self.read(&state, rows, &plan, picked, &before).at(|| table.place())?;
            return Ok((batch, Receipt { versions, before, after, count: count as u64, spent }));
        }
    }

    /// The table's versions, without those that cannot change this sampler's batches.
    pub(super) fn relevant_versions(&self, state: &TableState) -> Versions {
        let options = &self.0.options;
        let matter = options.weighting().is_some() || options.strategy.heap_order().is_some();
        let priorities = if matter { state.versions.priorities } else { 0 };
        Versions { priorities, ..state.versions }
    }

    fn read(
        &self,
        state: &TableState,
        rows: &Rows,
        plan: &Plan,
        picked: Picked,
        position: &SamplerRecord,
    ) -> Result<Batch> {
        let Picked { steps, weights, probabilities } = picked;
        let episodes = state.episodes();
        let relabelling = self.0.options.hindsight.as_ref().zip(plan.goals.as_ref());
        let goal_steps = relabelling
            .map(|(hindsight, _)| hindsight.pick(&steps, &plan.view.rule, episodes, position));
        let mut batch = plan.selection.read(rows, episodes, steps, self.0.table.core.ids)?;
        if let Some(((hindsight, goals), goal_steps)) = relabelling.zip(goal_steps) {
            hindsight.set_goals(&mut batch, &goal_steps, (goals, rows, episodes))?;
            // Setting the rewards copies the rows.
            memory::check(batch.bytes())?;
        }
        Ok(Batch { weights, probabilities, ..batch })
    }

    /// Runs `draw` with a current plan and a view that is not empty.
    #[inline]
    fn with_plan<T>(
        &self,
        count: usize,
        draw: impl Fn(&TableState, &Rows, &Plan, &View) -> Result<T>,
    ) -> Result<T> {
        loop {
            let drawn = self.0.table.read(Freshness::Recent, |state| {
                if self.0.table.core.is_metered {
                    state.admit(Side::Samplers, count as u64)?;
                }
                let Some(rows) = &state.rows else { return Err(self.nothing_to_sample(state)) };
                let plan = self.current_plan(state);
                let view = plan.as_ref().and_then(|plan| state.index().view(&plan.view));
                let (Some(plan), Some(view)) = (plan, view) else { return Ok(None) };
                // Hindsight copies the rows that it relabels.
                plan.selection.size(count).check(1 + usize::from(plan.goals.is_some()))?;
                if view.len() == 0 {
                    let cause = self.nothing_to_sample(state);
                    return Err(if count == 0 { cause } else { self.starved(state, cause) });
                }
                draw(state, rows, &plan, view).map(Some)
            })?;
            match drawn {
                Some(drawn) => return Ok(drawn),
                None => self.make_plan().at(|| self.0.table.place())?,
            }
        }
    }

    #[inline]
    fn current_plan(&self, state: &TableState) -> Option<Arc<Plan>> {
        self.0.plan.lock().clone().filter(|plan| plan.layout_version == state.versions.layout)
    }

    /// Turns a lack of steps into a refusal if no write can end it.
    #[cold]
    fn starved(&self, state: &TableState, cause: Error) -> Error {
        if !(self.0.table.core.is_metered && state.is_full()) {
            return cause;
        }
        error!(
            InvalidInput,
            "{cause}; and its rate limiter admits no write until more is sampled; widen the \
             limiter, or draw the steps that it holds with another sampler"
        )
    }

    #[cold]
    fn make_plan(&self) -> Result<()> {
        let Inner { table, options, window, plan, .. } = &*self.0;
        let mut state = table.core.state.write();
        state.cut_if_due();
        let Some(rows) = &state.rows else { return Ok(()) };
        let (mut selection, goals) = options.select(rows, *window)?;
        let one_per_episode = options.is_by_episode();
        let numbers = |ids: &Arc<Vec<u64>>| state.episodes().episode_ids.numbers_of(ids).into();
        let (rule, only) = (selection.rule, options.episodes.as_ref().map(numbers));
        let (weighting, heap) = (options.weighting(), options.strategy.heap_order());
        let key = ViewKey { rule, one_per_episode, weighting, heap, only };
        let (view, _view_lease) = state.timeline.index.lease_view(key);
        selection.episodes.clone_from(&view.only);
        let layout_version = state.versions.layout;
        *plan.lock() = Some(Arc::new(Plan { layout_version, selection, goals, view, _view_lease }));
        Ok(())
    }

    #[cold]
    fn nothing_to_sample(&self, state: &TableState) -> Error {
        let episodes = state.episodes();
        let plan = self.0.plan.lock().clone();
        let Some(key) = plan.as_ref().map(|plan| &plan.view).filter(|_| episodes.live_steps > 0)
        else {
            return error!(NothingToSample, "it has no steps to sample");
        };
        let (rule, chosen) = (key.rule, episodes.stretches().filter(|s| key.includes(s.episode)));
        let Some(longest) = chosen.map(|stretch| rule.usable(&stretch.outline)).max() else {
            return error!(NothingToSample, "none of the chosen episodes has a live step");
        };
        match longest {
            0 => error!(
                NothingToSample,
                "none of its {} steps is a transition: each is the last of its episode, is not \
                 terminated, and has no next observation",
                episodes.live_steps
            ),
            _ if rule.is_across_episodes => error!(
                NothingToSample,
                "no stream has {} steps in a row that can be drawn", rule.span
            ),
            longest if longest < rule.span && !rule.allows_short => error!(
                NothingToSample,
                "a slice of {} steps is longer than every episode; the longest has {longest}",
                rule.span
            ),
            _ if rule.allows_short => error!(
                NothingToSample,
                "no episode has {} steps in a row that can be drawn, and a shorter one is padded \
                 only once it has ended",
                rule.span
            ),
            _ if !self.0.options.windows.is_empty() => error!(
                NothingToSample,
                "every step's window, from {} before it to {} after, reaches a step that has been \
                 removed or is still to come; write more steps, or end the open episodes",
                rule.behind,
                rule.ahead
            ),
            _ => error!(
                NothingToSample,
                "no step that could be drawn still has the {} before it that its frame stack needs",
                rule.behind
            ),
        }
    }
}

/// The saved position of a named sampler, or `start` if it is new.
fn take_up(
    state: &mut TableState,
    name: &str,
    start: SamplerRecord,
    given_seed: Option<u64>,
) -> Result<Arc<Mutex<SamplerRecord>>> {
    let shared = state.samplers.entry(name.into()).or_insert_with(|| Arc::new(start.into()));
    let mut saved = shared.lock();
    if let Some(seed) = given_seed.filter(|&seed| seed != saved.seed) {
        bail!(InvalidInput, "sampler {name:?} has seed {}, but {seed} was given", saved.seed);
    }
    // The same script gives the same starting beta, and must get the annealed one back.
    if saved.initial_beta != start.initial_beta {
        (saved.initial_beta, saved.beta) = (start.initial_beta, start.beta);
    }
    Ok(shared.clone())
}

impl Debug for Sampler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Sampler").field(&self.0.table).field(&self.0.options).finish()
    }
}
