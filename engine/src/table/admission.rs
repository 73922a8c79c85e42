//! The part of a table that decides what may come in and what must go: its capacity and remover,
//! its rate limiter, and its limit on how often a step is sampled.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::consumers::{Consumer, Consumers};
use super::episodes::LoggedEpisodes;
use super::gate::{Gate, Side};
use super::steps::StoredSteps;
use crate::index::{Episodes, Index, Rule, ViewKey, Weighting};
use crate::model::limits::MAX_LIVE_STEPS;
use crate::model::{Error, MAX_STEPS, RateLimiter, Remover, Result, Settings, bail, error};
use crate::sampling::Strategy;
use crate::sampling::draw::Picker;
use crate::storage::{Cursor, Flow, Outbox, SavedTable, Storage, TableInFile, TallyLog};

/// What those who do not hold the table may look at.
#[derive(Default)]
pub(super) struct Posted {
    /// 0 for none.
    pub capacity: AtomicU64,
    pub has_limiter: AtomicBool,
    pub gate: Gate,
}

pub(crate) struct Admission {
    pub(super) posted: Arc<Posted>,
    capacity: Option<u64>,
    remover: Remover,
    max_times_sampled: Option<u32>,
    limiter: Option<RateLimiter>,
    /// Whether its samplers decide about dead ends.
    has_to_drain: bool,
    flow: Flow,
    consumers: Consumers,
    /// Keeps the view that the remover picks from.
    remover_lease: Option<Arc<ViewKey>>,
    times_sampled_log: TallyLog,
    /// The size of the last write that was put to the rate limiter.
    last_write_len: u64,
    /// Since the database was opened.
    inserted: u64,
}

impl Admission {
    pub(super) fn new(storage: &Arc<Storage>, settings: &Settings) -> Self {
        let mut admission = Self {
            posted: Arc::default(),
            capacity: None,
            remover: settings.remover,
            max_times_sampled: settings.max_times_sampled,
            limiter: None,
            has_to_drain: false,
            flow: Flow::default(),
            consumers: Consumers::default(),
            remover_lease: None,
            times_sampled_log: TallyLog::new(storage),
            last_write_len: 0,
            inserted: 0,
        };
        admission.set_limits(settings);
        admission
    }

    /// Forgets all that it knows of steps.
    pub(super) fn clear(&mut self, storage: &Arc<Storage>) {
        (self.remover_lease, self.times_sampled_log) = (None, TallyLog::new(storage));
        self.flow = Flow::default();
    }

    /// Takes the capacity and the rate limiter.
    pub(super) fn set_limits(&mut self, settings: &Settings) {
        (self.capacity, self.limiter) = (settings.capacity, settings.limiter);
        self.has_to_drain = self.is_consumed_queue() || settings.needs_every_step_sampled();
        self.posted.capacity.store(self.capacity.unwrap_or(0), Relaxed);
        self.posted.has_limiter.store(self.limiter.is_some(), Relaxed);
    }

    /// As if the table had just reached the limiter's minimum size, from where either side can go
    /// next. With nothing counted, one that has steps would hold back its batches for long. A queue
    /// still has all its steps to give.
    pub(super) fn start_counting(&mut self, live: u64) {
        let most = self.limiter.filter(|_| !self.is_consumed_queue()).map(|own| own.min_size);
        self.flow = Flow { inserted: live.min(most.unwrap_or(live)), sampled: 0 };
        self.wake_all();
    }

    pub(super) fn wake_all(&self) {
        [Side::Writers, Side::Samplers].into_iter().for_each(|side| self.gate().wake(side));
    }

    pub(super) fn set_flow(&mut self, flow: Flow) {
        self.flow = flow;
        self.wake(Side::Writers);
    }

    pub fn gate(&self) -> &Gate {
        &self.posted.gate
    }

    pub fn last_write_len(&self) -> u64 {
        self.last_write_len
    }

    pub(super) fn inserted(&self) -> u64 {
        self.inserted
    }

    #[inline]
    pub(super) fn wake(&self, side: Side) {
        if self.limiter.is_some() {
            self.gate().wake(side);
        }
    }

    /// Whether its lead counts steps that are still there.
    #[inline]
    pub fn is_consumed_queue(&self) -> bool {
        self.max_times_sampled.is_some() && self.limiter.is_some_and(|limiter| limiter.is_queue())
    }

    fn admits(&self, limiter: &RateLimiter, side: Side, count: u64, size: u64) -> bool {
        let Flow { inserted, sampled } = self.flow;
        match side {
            _ if count == 0 => true,
            Side::Writers => {
                size + count <= limiter.min_size
                    || limiter.lead(inserted + count, sampled) <= limiter.most_lead
            }
            Side::Samplers => {
                size >= limiter.min_size
                    && limiter.lead(inserted, sampled.saturating_add(count)) >= limiter.least_lead
            }
        }
    }

    /// Fails with `TimedOut` if a write or a batch of `count` must wait, and with `InvalidInput` if
    /// it would wait for ever.
    #[inline]
    pub fn admit(&self, side: Side, count: u64, all: &Episodes) -> Result<()> {
        match &self.limiter {
            Some(limiter) if !self.admits(limiter, side, count, all.live_steps) => {
                Err(self.refusal(limiter, side, count, all.live_steps))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn admit_write(&mut self, count: u64, all: &Episodes) -> Result<()> {
        self.last_write_len = count;
        check_room(count, all).and_then(|()| self.admit(Side::Writers, count, all))
    }

    /// Whether nothing can be written until something has been sampled.
    pub fn is_full(&self, all: &Episodes) -> bool {
        let smallest = || self.gate().smallest_waiting(Side::Writers).unwrap_or(1);
        self.limiter.is_some_and(|l| !self.admits(&l, Side::Writers, smallest(), all.live_steps))
    }

    #[cold]
    fn refusal(&self, limiter: &RateLimiter, side: Side, count: u64, size: u64) -> Error {
        let (Flow { inserted, sampled }, call) = (self.flow, side.call());
        let each = if side == Side::Writers { limiter.samples_per_insert } else { 1.0 };
        if count as f64 * each > limiter.range() {
            let most = (limiter.range() / each).floor();
            return error!(
                InvalidInput,
                "{limiter:?} can admit a {call} of at most {most}, not {count}"
            );
        }
        let state = format!("it has {size} steps, after {inserted} written and {sampled} sampled");
        let other = side.other();
        let waiting = self.gate().smallest_waiting(other).unwrap_or(1);
        if !self.admits(limiter, other, waiting, size) {
            return error!(
                InvalidInput,
                "under {limiter:?} a {call} of {count} and a {} of {waiting} would wait for each \
                 other; {state}; make them smaller, or the limiter wider",
                other.call()
            );
        }
        error!(TimedOut, "{limiter:?} holds back a {call} of {count}; {state}")
    }

    /// Lets every write in, until [`Self::reinstate`] is given the result.
    pub(super) fn suspend(&mut self) -> Option<(RateLimiter, Flow)> {
        self.limiter.take().map(|limiter| (limiter, self.flow))
    }

    pub(super) fn reinstate(&mut self, (limiter, before): (RateLimiter, Flow), live: u64) {
        self.limiter = Some(limiter);
        if limiter.can_block_writes() && !self.is_consumed_queue() {
            let lead = |flow: Flow| limiter.lead(flow.inserted, flow.sampled);
            // From the middle of the range, either side can go next.
            let excess =
                lead(self.flow) - lead(before).max(limiter.least_lead.midpoint(limiter.most_lead));
            self.flow.sampled += excess.max(0.0).ceil() as u64;
        }
        self.forget_lost_steps(live);
        self.wake(Side::Samplers);
    }

    #[inline]
    pub(super) fn count_new_steps(&mut self, count: u64) {
        self.flow.inserted += count;
        self.inserted += count;
    }

    /// To the limiter these were never written. A queue would wait for them to be sampled.
    pub(super) fn uncount_steps(&mut self, count: u64) {
        self.set_flow(Flow { inserted: self.flow.inserted.saturating_sub(count), ..self.flow });
    }

    /// A queue would keep room for ever for steps that have left it unsampled.
    #[inline]
    pub(super) fn forget_lost_steps(&mut self, live: u64) {
        if self.is_consumed_queue() {
            self.flow.inserted = self.flow.inserted.min(self.flow.sampled + live);
        }
    }

    /// Returns whether that has removed any step, in which case the table must be settled.
    pub(super) fn count_batch(
        &mut self,
        episodes: &mut LoggedEpisodes,
        count: u64,
        steps: &[u64],
    ) -> bool {
        self.flow.sampled += count;
        let live = episodes.live_steps();
        for &step in steps {
            if !episodes.index.episodes.is_live(step) {
                continue;
            }
            let times = episodes.index.times_sampled.get_mut(step);
            *times += 1;
            match self.max_times_sampled.is_some_and(|limit| *times >= limit.into()) {
                true => episodes.remove(step),
                false => self.times_sampled_log.note_change(step, live),
            }
        }
        self.wake(Side::Writers);
        episodes.live_steps() != live
    }

    pub(super) fn add_consumer(&mut self, consumer: &Arc<Consumer>) {
        self.consumers.add(consumer);
    }

    /// Returns whether there were any, in which case the table must be settled.
    #[inline]
    pub(super) fn remove_dead_ends(
        &mut self,
        episodes: &mut LoggedEpisodes,
        steps: &StoredSteps,
    ) -> bool {
        let removed =
            if self.has_to_drain { self.consumers.remove_dead_ends(episodes, steps) } else { 0 };
        if removed > 0 {
            self.uncount_steps(removed);
        }
        removed > 0
    }

    /// Brings the table down to its capacity. Only the oldest steps can go before `added` have come.
    #[inline]
    pub(super) fn evict_to_fit(&mut self, episodes: &mut LoggedEpisodes, added: u64) {
        match (self.capacity, self.remover) {
            (Some(capacity), Remover::Fifo) => {
                episodes.index.evict(|all| (all.live_steps + added).saturating_sub(capacity))
            }
            (Some(capacity), _) if added == 0 => self.remove_excess(episodes, capacity),
            _ => {}
        }
        if added == 0 {
            self.forget_lost_steps(episodes.live_steps());
        }
    }

    fn remove_excess(&mut self, episodes: &mut LoggedEpisodes, capacity: u64) {
        let (strategy, weighting) = match self.remover {
            Remover::Fifo => (Strategy::Fifo, None),
            Remover::Lifo => (Strategy::Lifo, None),
            Remover::MinHeap => (Strategy::MinHeap, None),
            Remover::MaxHeap => (Strategy::MaxHeap, None),
            Remover::Uniform => (Strategy::Uniform, None),
            Remover::Prioritized { alpha } => {
                (Strategy::Prioritized, Some(Weighting { alpha, epsilon: 0.0 }))
            }
        };
        let (rule, heap) = (Rule::ANY_STEP, strategy.heap_order());
        let key = ViewKey { rule, one_per_episode: false, weighting, heap, only: None };
        // Each write has a generator of its own, so there is no cursor to save.
        let mut cursor = Cursor::new(episodes.index.episodes.head, 0.0);
        while episodes.live_steps() > capacity {
            let index = &mut episodes.index;
            index.refresh();
            self.remover_lease.get_or_insert_with(|| index.lease_view(key.clone()));
            let Some(view) = index.view(&key) else { return };
            let step = Picker { strategy, view, index, count: 1 }.pick(&mut cursor).steps[0];
            episodes.remove(step);
        }
    }

    /// Follows a repack, after which the `moved` steps of `old` are the first of `new`.
    pub(super) fn carry_over(&mut self, old: &Index, moved: &[u64], new: &mut Index) {
        if self.max_times_sampled > Some(1) {
            for (&was, step) in moved.iter().zip(new.episodes.step_ids.first..) {
                *new.times_sampled.get_mut(step) = old.times_sampled.value(was);
            }
        }
        self.remover_lease = None;
        self.times_sampled_log.note_all_changed();
    }

    pub(super) fn capture(&mut self, saved: &mut SavedTable, index: &Index, outbox: &mut Outbox) {
        saved.times_sampled =
            self.times_sampled_log.capture(&index.times_sampled, &index.episodes, outbox);
        saved.flow = self.flow;
    }

    pub(super) fn catch_up(&mut self, table: TableInFile<'_>, index: &mut Index) -> Result<()> {
        self.times_sampled_log.catch_up(
            &table.saved.times_sampled,
            table.snapshot,
            |step, times| {
                if index.episodes.is_live(step) {
                    *index.times_sampled.get_mut(step) = times.min(u32::MAX.into());
                }
            },
        )
    }
}

/// Fails if so many more steps would pass what the index and the ids can count.
#[inline]
pub(super) fn check_room(added: u64, all: &Episodes) -> Result<()> {
    if added > MAX_STEPS.saturating_sub(all.head) || all.head + added - all.oldest > MAX_LIVE_STEPS
    {
        bail!(
            InvalidInput,
            "{added} more steps would pass the limit of {MAX_LIVE_STEPS} at a time or \
             {MAX_STEPS} in all"
        );
    }
    Ok(())
}
