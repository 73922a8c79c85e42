use std::fmt::{self, Debug};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLockWriteGuard;

use super::sampler::Sampler;
use crate::database::Session;
use crate::model::{
    Attributes, Author, Batch, Context, EndReason, EpisodeInfo, ErrorKind, IMPORT_STREAM,
    RateLimiter, Remover, Result, Schema, Step, Steps, Value, bail,
};
use crate::sampling::{GetOptions, Plan, SamplerOptions};
use crate::storage::{Input, check_outline};
use crate::table::{Autoreset, Freshness, SharedTable, Side, TableState, Wait};

/// How often a follower starts a read again because the writer had freed a chunk that it needed.
const FOLLOWER_RETRIES: usize = 16;

/// Steps that share a schema, a capacity and a set of priorities.
///
/// Clones refer to the same table, and any thread may write, sample or update at any time. A write
/// is visible to samplers at once, and durable at the next commit.
///
/// ```
/// use replaydb::{Database, Step, TableOptions};
///
/// # let folder = tempfile::tempdir()?;
/// let db = Database::open(folder.path().join("run.replay"))?;
/// let table = db.table_with("online", TableOptions::new().capacity(2))?;
/// for t in 0..3 {
///     table.add(&Step::new().with("observation", t).with("next_observation", t + 1))?;
/// }
/// let steps = table.get(&table.ids()?, None)?;
/// assert_eq!(steps.values::<i32>("observation")?, [1, 2]);
/// assert_eq!(steps.values::<i32>("next_observation")?, [2, 3]);
/// # Ok::<(), replaydb::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    pub(crate) session: Arc<Session>,
    pub(crate) shared: Arc<SharedTable>,
    pub(crate) author: Author,
}

impl Table {
    /// The table's name.
    pub fn name(&self) -> &str {
        self.shared.name.get()
    }

    /// The most steps that it keeps.
    pub fn capacity(&self) -> Option<u64> {
        // Every other call reports a failure to keep up with the writer.
        let _ = self.session.catch_up(Freshness::Latest);
        self.shared.capacity()
    }

    /// Which steps go when it is over its capacity.
    pub fn remover(&self) -> Remover {
        self.shared.state.read().settings().remover
    }

    /// How often a step is drawn before it is removed, if there is a limit.
    pub fn max_times_sampled(&self) -> Option<u32> {
        self.shared.state.read().settings().max_times_sampled
    }

    /// What its writes and batches wait for.
    pub fn rate_limiter(&self) -> Option<RateLimiter> {
        self.shared.state.read().settings().limiter
    }

    /// The fields, or `None` before the first write.
    ///
    /// # Errors
    /// As [`Self::len`].
    pub fn schema(&self) -> Result<Option<Schema>> {
        self.read_outline(|state| Ok(state.steps().schema().cloned()))
    }

    /// The table's own attributes, such as the frame rate of the dataset that it was imported from.
    ///
    /// # Errors
    /// As [`Self::len`].
    pub fn attributes(&self) -> Result<Attributes> {
        self.read(Freshness::Latest, |state| state.steps().attributes.get())
    }

    /// The number of live steps.
    ///
    /// # Errors
    /// `MissingFile` or `InvalidInput` if the table is attached, and its source is gone or has
    /// changed.
    pub fn len(&self) -> Result<u64> {
        self.read(Freshness::Latest, |state| Ok(state.episodes().live_steps))
    }

    /// Whether there is no live step.
    ///
    /// # Errors
    /// As [`Self::len`].
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// The number of episodes that have a live step.
    ///
    /// # Errors
    /// As [`Self::len`].
    pub fn num_episodes(&self) -> Result<u64> {
        self.read(Freshness::Latest, |state| Ok(state.episodes().live_episodes))
    }

    /// For the adapters: how many live steps were neither imported nor attached.
    #[doc(hidden)]
    pub fn recorded_steps(&self) -> Result<u64> {
        self.read(Freshness::Latest, |state| {
            let all = state.episodes();
            let recorded = all.iter().filter(|(_, episode)| episode.stream != IMPORT_STREAM);
            let counts = recorded.map(|(id, _)| u64::from(all.live_len(id)));
            Ok(if all.is_frozen { 0 } else { counts.sum() })
        })
    }

    /// The ids of the live steps, oldest first.
    ///
    /// # Errors
    /// As [`Self::len`].
    pub fn ids(&self) -> Result<Vec<u64>> {
        self.read(Freshness::Latest, |state| {
            let all = state.episodes();
            Ok(all.steps().map(|step| self.shared.ids.id(all.step_ids.id_of(step))).collect())
        })
    }

    /// The episodes that have a live step, in the order in which they began. This reads every
    /// reward.
    ///
    /// # Errors
    /// As [`Self::len`].
    pub fn episodes(&self) -> Result<Vec<EpisodeInfo>> {
        let earlier = self.read_returns()?;
        self.read(Freshness::Latest, |state| {
            let ids: Vec<u64> = state.episodes().iter().map(|(id, _)| id).collect();
            let returns = self.current_returns(state, &earlier)?;
            let info = |(position, id): (usize, u64)| {
                let episode = state.episodes().episode(id);
                Ok(EpisodeInfo {
                    id: state.episodes().episode_ids.id_of(id),
                    len: state.episodes().live_len(id).into(),
                    is_clipped: episode.outline.is_clipped || state.episodes().is_broken(id),
                    total_reward: returns.as_ref().map(|returns| returns[position]),
                    end: state.episodes().end_of(episode).map(EndReason::of),
                    attributes: state.attributes(id)?,
                })
            };
            ids.into_iter().enumerate().map(info).collect()
        })
    }

    /// For an [attached](crate::Database::attach) table, the file that has its steps. This works
    /// even if that file is missing.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn source(&self) -> Result<Option<PathBuf>> {
        self.session.catch_up(Freshness::Latest)?;
        Ok(self.shared.state.read().steps().source().map(|source| source.path.clone().into()))
    }

    /// Writes one step and returns its id. The first write sets the schema.
    ///
    /// In a table with a [`RateLimiter`] it may wait, for up to [`Step::timeout`].
    ///
    /// # Errors
    /// `InvalidInput` if a field is unknown, missing, of the wrong shape or of a type that does not
    /// fit, if the first write has a field such as `done` in place of the flags, or if the step
    /// does not continue its stream's open episode. `TimedOut` after its timeout. Nothing is
    /// changed then.
    pub fn add(&self, step: &Step<'_>) -> Result<u64> {
        let input = Input { values: &step.values, has_time_axis: false, splits: false };
        let priority = step.priority.as_ref().map(std::slice::from_ref);
        let write = |state: &mut TableState| state.write(input, step.stream, priority);
        Ok(self.shared.ids.id(self.change_when_admitted(step.timeout, write)?.start))
    }

    /// Writes consecutive steps, all or none, and returns their ids.
    ///
    /// # Errors
    /// As [`Self::add`].
    pub fn extend(&self, steps: &Steps<'_>) -> Result<Range<u64>> {
        let (input, stream) = (Input::of(steps, true), steps.stream);
        let write = |state: &mut TableState| state.write(input, stream, steps.priorities);
        Ok(self.shared.ids.range(self.change_when_admitted(steps.timeout, write)?))
    }

    /// Writes one step of a vector environment: row `i` goes to the `i`th stream from
    /// [`Steps::stream`] on. Rows whose `mask` is false are left out, and so are fillers; the
    /// result is the ids of the others.
    ///
    /// Every call counts as a step of every environment, masked or not. After resetting one by
    /// hand, call [`Self::end_episode`], so that its next row is not taken for a filler.
    ///
    /// # Errors
    /// As [`Self::add`], and `InvalidInput` if a row that must be a filler is a real step.
    pub fn add_vector(
        &self,
        steps: &Steps<'_>,
        autoreset: Autoreset,
        mask: Option<&[bool]>,
    ) -> Result<Range<u64>> {
        let write =
            |state: &mut TableState| state.write_vector(steps, steps.stream, autoreset, mask);
        Ok(self.shared.ids.range(self.change_when_admitted(steps.timeout, write)?))
    }

    /// Runs `change` again for as long as the rate limiter holds it back.
    #[inline]
    pub(crate) fn change_when_admitted<T>(
        &self,
        timeout: Option<Duration>,
        mut change: impl FnMut(&mut TableState) -> Result<T>,
    ) -> Result<T> {
        let (gate, timeout) = (self.shared.gate(), timeout.unwrap_or(Duration::MAX));
        let mut wait = Wait::new(gate, Side::Writers, timeout);
        loop {
            self.session.prepare_to_add()?;
            let mut state = self.lock_steps()?;
            match state.change_as(self.author, &mut change).at(|| self.place()) {
                Err(obstacle) if obstacle.kind() == ErrorKind::TimedOut => {
                    let size = state.admission().last_write_len();
                    let turn = state.admission().gate().turn(Side::Writers);
                    drop(state);
                    wait.pause(size, turn, obstacle)?;
                }
                other => return other,
            }
        }
    }

    /// Cuts the stream's open episode, if it has one.
    ///
    /// `attributes` are added to that episode or, if a flag has already ended it, to the stream's
    /// last one, unless that has been removed. Without them, the call also says that the
    /// environment has been reset, so that [`Self::add_vector`] expects no filler.
    ///
    /// # Errors
    /// `NotFound` if the stream has no episode to describe, and `InvalidInput` if the attributes
    /// are over the limit.
    pub fn end_episode(&self, stream: u32, attributes: Option<&Attributes>) -> Result<()> {
        self.change_steps(|state| state.end_episode(stream, attributes))
    }

    /// Removes every step. The schema and the samplers stay, and checkpoints keep what they hold.
    /// A rate limiter starts over.
    ///
    /// # Errors
    /// `ReadOnly` if the table is attached.
    pub fn clear(&self) -> Result<()> {
        self.write(|state| state.steps().check_own().map(|()| state.remove_all()))
    }

    /// Removes the stream's open episode, if it has one, and returns how many steps that was.
    ///
    /// # Errors
    /// `ReadOnly` if the table is attached.
    pub fn discard_episode(&self, stream: u32) -> Result<u64> {
        self.change_steps(|state| Ok(state.discard_episode(stream)))
    }

    /// Sets priorities, and returns how many of the ids were live. The others are skipped.
    ///
    /// # Errors
    /// `InvalidInput` for a priority that is NaN, infinite or negative, or an id of another table.
    /// None is set then.
    pub fn update_priorities(&self, ids: &[u64], priorities: &[f32]) -> Result<usize> {
        self.write(|state| state.update_priorities(ids, priorities, self.shared.ids))
    }

    /// Overwrites [mutable](crate::TableOptions::mutable) fields, all or none, and returns how many
    /// ids were live. The others are skipped. Each value has the shape of `ids` and then its field's.
    ///
    /// Of two values for one step the later holds.
    ///
    /// # Errors
    /// `InvalidInput` for a field that is not mutable, a value that does not fit, or an id of
    /// another table.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Steps, TableOptions};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// let table = db.table_with("online", TableOptions::new().mutable(["state"]))?;
    /// table.extend(&Steps::new().with("state", &[0.0f32; 3]))?;
    /// table.update(&[2u64, 0], &Steps::new().with("state", &[0.2f32, 0.1]))?;
    /// assert_eq!(table.get(&[0, 1, 2], None)?.values::<f32>("state")?, [0.1, 0.0, 0.2]);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn update<'a>(&self, ids: impl Into<Value<'a>>, values: &Steps<'_>) -> Result<usize> {
        values.check_only_values().at(|| self.place())?;
        self.session.prepare_to_add()?;
        self.change_steps(|state| state.update(&ids.into(), &values.values, self.shared.ids))
    }

    /// The stored fields of live steps, or only those in `fields`.
    ///
    /// `next_<field>` is included if any write has given it. A last step that has no final value
    /// repeats its own there.
    ///
    /// # Errors
    /// `NotFound` for an id that is not live, and `InvalidInput` for an unknown field.
    pub fn get(&self, ids: &[u64], fields: Option<&[&str]>) -> Result<Batch> {
        self.get_with(ids, &GetOptions::only(fields))
    }

    /// As [`Self::get`], with windows and with images of other shapes.
    ///
    /// # Errors
    /// Also `NotFound` for a step whose window reaches one that has been removed or is still to come.
    pub fn get_with(&self, ids: &[u64], options: &GetOptions) -> Result<Batch> {
        self.read_stored(options, |state| self.live_steps(state, ids))
    }

    /// The priorities of live steps.
    ///
    /// # Errors
    /// `NotFound` for an id that is not live.
    pub fn priorities(&self, ids: &[u64]) -> Result<Vec<f32>> {
        self.read(Freshness::Latest, |state| {
            let steps = self.live_steps(state, ids)?.into_iter();
            Ok(steps.map(|step| state.index().priorities.of(step)).collect())
        })
    }

    /// The episode of each live step, and its position there: how many steps came before it,
    /// including any that have been removed.
    ///
    /// # Errors
    /// `NotFound` for an id that is not live.
    pub fn locate(&self, ids: &[u64]) -> Result<(Vec<u64>, Vec<u64>)> {
        self.read(Freshness::Latest, |state| {
            let steps = self.live_steps(state, ids)?.into_iter();
            Ok(steps.map(|step| state.episodes().locate(step)).unzip())
        })
    }

    fn live_steps(&self, state: &TableState, ids: &[u64]) -> Result<Vec<u64>> {
        let steps = state.steps_of(ids, self.shared.ids)?;
        if let Some(position) = steps.iter().position(|&step| !state.episodes().is_live(step)) {
            bail!(NotFound, "id {} at position {position} is not a live step", ids[position]);
        }
        Ok(steps)
    }

    /// An episode's live steps in order, as [`Self::get`] returns them.
    ///
    /// # Errors
    /// `NotFound` if it has no live step, and `InvalidInput` for an unknown field.
    pub fn episode(&self, id: u64, fields: Option<&[&str]>) -> Result<Batch> {
        self.read_stored(&GetOptions::only(fields), |state| {
            let all = state.episodes();
            Ok(all.steps_of(all.find_live(id)?).collect())
        })
    }

    fn read_stored(
        &self,
        options: &GetOptions,
        find: impl Fn(&TableState) -> Result<Vec<u64>>,
    ) -> Result<Batch> {
        let start = |state: &TableState| {
            let steps = find(state)?;
            let Some(rows) = state.steps().rows() else { return Ok(None) };
            let plan = Plan::for_get(rows, options)?;
            let is_unfit = |&step: &u64| !plan.rule.allows(step, state.episodes());
            if let Some(position) =
                options.has_windows().then(|| steps.iter().position(is_unfit)).flatten()
            {
                bail!(
                    NotFound,
                    "the window at position {position} reaches a step that has been removed, or is \
                     still to come"
                );
            }
            Ok(self.shared.start_reading(state, &plan, steps)?.map(|started| (started, plan)))
        };
        self.read_then(Freshness::Latest, start, |started| {
            started.map_or(Ok(Batch::default()), |(started, plan)| started.finish(&plan))
        })
    }

    /// For the bindings, which must copy some values to pass them: fails if a write of values like
    /// these would, by their shapes or their size. Each shape starts with `leading`, and the
    /// elements are not looked at.
    #[doc(hidden)]
    pub fn check_outline(&self, steps: &Steps<'_>, leading: &[usize]) -> Result<()> {
        self.read(Freshness::Latest, |state| {
            check_outline(state.steps().schema(), &steps.values, leading)
        })
    }

    /// Makes a sampler, or takes up a named one where it was.
    ///
    /// # Errors
    /// `InvalidInput` if the options do not fit each other, the table or the saved sampler, and
    /// `NotFound` for an unknown episode.
    pub fn sampler(&self, options: SamplerOptions) -> Result<Sampler> {
        Sampler::new(self.clone(), options)
    }

    /// How an error names it.
    #[doc(hidden)]
    pub fn place(&self) -> String {
        self.session.place_of_table(self.name())
    }

    /// Runs `read` on the state. A follower first catches up with the writer.
    #[inline]
    pub(crate) fn read<T>(
        &self,
        freshness: Freshness,
        read: impl FnMut(&TableState) -> Result<T>,
    ) -> Result<T> {
        self.read_then(freshness, read, Ok)
    }

    /// As [`Self::read`], for what needs only the settings and the fields.
    pub(crate) fn read_outline<T>(&self, read: impl FnOnce(&TableState) -> Result<T>) -> Result<T> {
        self.session.catch_up(Freshness::Latest)?;
        let state = self.shared.state.read();
        self.session.check_usable()?;
        self.shared
            .check_present(&state, Freshness::Latest)
            .and_then(|()| read(&state))
            .at(|| self.place())
    }

    /// As [`Self::read`], where `finish` goes on without the table's lock.
    #[inline]
    pub(crate) fn read_then<S, T>(
        &self,
        freshness: Freshness,
        mut start: impl FnMut(&TableState) -> Result<S>,
        mut finish: impl FnMut(S) -> Result<T>,
    ) -> Result<T> {
        let (mut commit, mut retries) = (self.session.catch_up(freshness)?, 0);
        loop {
            let state = self.shared.state.read();
            self.session.check_usable()?;
            if !state.is_loaded() {
                drop(state);
                self.shared.load_if_due().at(|| self.place())?;
                continue;
            }
            let started = self.shared.check_present(&state, freshness).and_then(|()| start(&state));
            drop(state);
            let error = match started.and_then(&mut finish) {
                Ok(result) => return Ok(result),
                Err(error) => self.shared.state.read().steps().explain(error),
            };
            let before = std::mem::replace(&mut commit, self.session.catch_up(Freshness::Latest)?);
            // A compaction of an attached table's source moves no commit of this database.
            if (commit == before && error.kind() != ErrorKind::Locked)
                || retries == FOLLOWER_RETRIES
            {
                return Err(error.at(self.place()));
            }
            retries += 1;
        }
    }

    #[inline]
    pub(crate) fn write<T>(&self, write: impl FnOnce(&mut TableState) -> Result<T>) -> Result<T> {
        self.lock()?.change_as(self.author, write).at(|| self.place())
    }

    #[inline]
    fn lock(&self) -> Result<RwLockWriteGuard<'_, TableState>> {
        let mut state = self.lock_outline()?;
        state.load_if_due().at(|| self.place()).map(|()| state)
    }

    /// Locks a table whose steps may not have been loaded.
    #[inline]
    pub(super) fn lock_outline(&self) -> Result<RwLockWriteGuard<'_, TableState>> {
        self.session.check_disk()?;
        let state = self.shared.state.write();
        // Checked under the lock, so that a write that succeeds is in the commit that closes.
        self.session.check_writable()?;
        self.shared.check_present(&state, Freshness::Recent).at(|| self.place()).map(|()| state)
    }

    /// Locks the table to change its steps, after any repack that is due.
    #[inline]
    fn lock_steps(&self) -> Result<RwLockWriteGuard<'_, TableState>> {
        loop {
            let mut state = self.lock()?;
            state.steps().check_own().at(|| self.place())?;
            state.cut_if_due();
            if !state.repack_if_due().at(|| self.place())? {
                return Ok(state);
            }
            RwLockWriteGuard::unlock_fair(state);
            self.session.prepare_to_add()?;
        }
    }

    #[inline]
    pub(crate) fn change_steps<T>(
        &self,
        change: impl FnOnce(&mut TableState) -> Result<T>,
    ) -> Result<T> {
        self.lock_steps()?.change_as(self.author, change).at(|| self.place())
    }
}

impl Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.place())
    }
}
