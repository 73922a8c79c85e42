//! Which steps are live, and how they form episodes.
//!
//! Steps are numbered in the order of their arrival, whatever their stream, and episodes in the
//! order in which they began. Those numbers are their ids, until a repack moves them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::aliases::Aliases;
use super::bits::{Bits, first_set};
use super::paged::{Paged, widen};
use super::runs::{Membership, Runs};
use super::stretch::Removed;
use crate::model::{End, IdSet, Result, bail, error};

pub(super) const EPISODES_PER_PAGE: usize = 1024;

/// What decides which of an episode's steps a sampler may draw.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outline {
    /// Its steps, with any that have been removed but are still held.
    pub len: u32,
    /// Whether earlier steps have been evicted.
    pub is_clipped: bool,
    /// Whether the last step came with its next values.
    pub has_next: bool,
    pub end: Option<End>,
}

/// Step and row numbers are kept as their low 32 bits, to stay within 64 bytes an episode.
#[derive(Clone, Debug, Default)]
pub struct Episode {
    pub outline: Outline,
    pub stream: u32,
    first_step: u32,
    first_position: u32,
    final_row: u32,
    /// How many ids away its neighbours on its stream are; 0 if there is none.
    previous: u32,
    next: u32,
    /// Every step, if they are not consecutive.
    #[expect(
        clippy::box_collection,
        reason = "most episodes have none, and stay 24 bytes smaller"
    )]
    scattered: Option<Box<VecDeque<u32>>>,
}

/// An episode that is neither open nor has a live step.
static GONE: Episode = Episode {
    outline: Outline { len: 0, is_clipped: false, has_next: false, end: None },
    stream: 0,
    first_step: 0,
    first_position: 0,
    final_row: 0,
    previous: 0,
    next: 0,
    scattered: None,
};

#[derive(Clone, Copy, Debug)]
struct Stream {
    last_episode: u64,
    is_open: bool,
}

#[derive(Debug, Default)]
pub struct Episodes {
    /// The first live step, or `head` if there is none. While a log is replayed it may be ahead of
    /// `head`, and steps before it are only counted.
    pub oldest: u64,
    pub head: u64,
    pub live_steps: u64,
    pub live_episodes: u64,
    pub next_episode: u64,
    pub next_final_row: u64,
    /// Whether no step will be added, so that open episodes read as cut.
    pub is_frozen: bool,
    pub step_ids: Aliases,
    pub episode_ids: Aliases,
    pub(super) removed: Removed,
    /// Steps that are in no episode: those of a discarded one, and those that were skipped.
    dead: Bits,
    runs: Runs,
    episodes: Paged<Episode, EPISODES_PER_PAGE>,
    /// How many episodes each page of `episodes` holds.
    page_counts: BTreeMap<u64, u32>,
    streams: BTreeMap<u32, Stream>,
    /// Encoded attributes by the last episode that they describe, with the first.
    attributes: BTreeMap<u64, (u64, Box<[u8]>)>,
    /// By episode and membership's position: how many earlier steps repacks have left behind.
    omitted: BTreeMap<(u64, u32), u32>,
}

impl Episodes {
    /// From the oldest live step to the head, with any holes.
    pub fn held(&self) -> Range<u64> {
        self.oldest..self.head
    }

    /// The live steps, oldest first.
    pub fn steps(&self) -> impl Iterator<Item = u64> {
        self.held().filter(|&step| self.is_live(step))
    }

    #[inline]
    pub(crate) fn has_holes(&self) -> bool {
        self.live_steps != self.head.wrapping_sub(self.oldest)
    }

    #[inline]
    pub fn is_live(&self, step: u64) -> bool {
        let is_hole = || self.dead.contains(step) || self.removed.steps.contains(step);
        self.held().contains(&step) && !(self.has_holes() && is_hole())
    }

    /// The first live steps in a row among `steps`, which are held.
    pub(super) fn first_live(&self, mut steps: Range<u64>) -> Option<Range<u64>> {
        if self.has_holes() {
            let holes = |word| self.dead.word(word) | self.removed.steps.word(word);
            steps.start = first_set(steps.clone(), |word| !holes(word));
            steps.end = first_set(steps.clone(), holes);
        }
        (!steps.is_empty()).then_some(steps)
    }

    #[inline]
    pub(crate) fn prefetch_membership(&self, step: u64) {
        self.runs.prefetch_membership(step);
    }

    #[inline]
    pub(crate) fn prefetch_episode_of(&self, step: u64) {
        self.episodes.prefetch(self.episode_of(step));
    }

    /// The step after a live one in its episode.
    #[inline]
    pub fn following(&self, step: u64) -> Option<u64> {
        self.runs.following(step)
    }

    /// The same for many, with the places of those that have none. These and padding stay as they are.
    #[inline]
    pub(crate) fn following_each(&self, steps: &[u64]) -> Result<(Vec<u64>, Vec<usize>)> {
        self.runs.following_each(steps)
    }

    #[inline]
    pub fn episode_of(&self, step: u64) -> u64 {
        self.id_in(self.runs.membership(step))
    }

    #[inline]
    fn id_in(&self, membership: Membership) -> u64 {
        widen(membership.episode, self.next_episode.saturating_sub(1 << 32))
    }

    /// A live step's episode id, and its index among that episode's steps.
    #[inline(always)]
    pub fn place_of(&self, step: u64) -> (u64, u32) {
        let membership = self.runs.membership(step);
        let id = self.id_in(membership);
        (id, membership.position.wrapping_sub(self.episode(id).first_position))
    }

    #[inline]
    pub fn episode(&self, id: u64) -> &Episode {
        self.episodes.get(id).unwrap_or(&GONE)
    }

    #[inline]
    pub fn step_at(&self, episode: &Episode, index: u32) -> u64 {
        let low = match &episode.scattered {
            Some(steps) => steps[index as usize],
            None => episode.first_step.wrapping_add(index),
        };
        widen(low, self.oldest)
    }

    /// How many steps of the episode were written before the one at `index`, whether or not they
    /// are still held.
    pub fn position_at(&self, id: u64, index: u32) -> u32 {
        let counted = self.episode(id).first_position.wrapping_add(index);
        let omitted = self.omitted.range((id, 0)..=(id, counted)).next_back();
        counted.wrapping_add(omitted.map_or(0, |(_, &count)| count))
    }

    /// A live step's episode id and position.
    #[inline]
    pub(crate) fn locate(&self, step: u64) -> (u64, u64) {
        let (number, index) = self.place_of(step);
        (self.episode_ids.id_of(number), self.position_at(number, index).into())
    }

    /// Visits the steps at `indexes`, as ranges of consecutive ones.
    #[inline]
    pub(crate) fn for_each_run(
        &self,
        episode: &Episode,
        indexes: Range<u32>,
        mut visit: impl FnMut(Range<u64>),
    ) {
        if episode.scattered.is_some() {
            indexes
                .map(|index| self.step_at(episode, index))
                .for_each(|step| visit(step..step + 1));
        } else if !indexes.is_empty() {
            let first = self.step_at(episode, indexes.start);
            visit(first..first + indexes.len() as u64);
        }
    }

    #[inline]
    pub fn end_of(&self, episode: &Episode) -> Option<End> {
        episode.outline.end.or(self.is_frozen.then(End::default))
    }

    /// Whether the episode has a step from `first` on.
    pub(crate) fn reaches(&self, id: u64, first: u64) -> bool {
        let episode = self.episode(id);
        episode.outline.len.checked_sub(1).is_some_and(|last| self.step_at(episode, last) >= first)
    }

    /// The last step of an episode that has ended, if it is no transition.
    pub(crate) fn dead_end_of(&self, id: u64) -> Option<u64> {
        let episode = self.episode(id);
        let Outline { len, has_next, end, .. } = episode.outline;
        (!has_next && !end?.terminated && len > 0).then(|| self.step_at(episode, len - 1))
    }

    /// The nearest of `only`, which are sorted, that follows an episode on its stream.
    #[inline]
    pub(crate) fn next_among(&self, id: u64, only: Option<&Vec<u64>>) -> Option<u64> {
        let mut later =
            std::iter::successors(self.next_in_stream(id), |&id| self.next_in_stream(id));
        let Some(only) = only else { return later.next() };
        later.take_while(|id| Some(id) <= only.last()).find(|id| only.binary_search(id).is_ok())
    }

    #[inline]
    fn next_in_stream(&self, id: u64) -> Option<u64> {
        Some(id + u64::from(self.episode(id).next)).filter(|&next| next != id)
    }

    pub(crate) fn previous_in_stream(&self, id: u64) -> Option<u64> {
        Some(id - u64::from(self.episode(id).previous)).filter(|&previous| previous != id)
    }

    /// Whether a live step is the one that its episode began with.
    pub(crate) fn is_first(&self, step: u64) -> bool {
        let (id, index) = self.place_of(step);
        index == 0 && !self.episode(id).outline.is_clipped
    }

    /// Ids of episodes that have gone are accepted.
    pub(crate) fn check_known(&self, ids: Option<&IdSet>) -> Result<()> {
        ids.and_then(|ids| ids.0.last()).map_or(Ok(()), |&id| self.check_has_begun(id))
    }

    pub(crate) fn check_has_begun(&self, id: u64) -> Result<()> {
        if id >= self.next_episode {
            bail!(NotFound, "there is no episode {id}; {} have begun", self.next_episode);
        }
        Ok(())
    }

    /// The number of the episode with this id, if it has a live step.
    pub(crate) fn live_number_of(&self, id: u64) -> Option<u64> {
        self.episode_ids.number_of(id).filter(|&number| self.live_len(number) > 0)
    }

    pub(crate) fn find_live(&self, id: u64) -> Result<u64> {
        self.live_number_of(id).ok_or_else(|| error!(NotFound, "episode {id} has no live steps"))
    }

    /// The row of an ended episode's final values.
    pub(crate) fn final_row(&self, episode: &Episode) -> u64 {
        widen(episode.final_row, self.next_final_row.saturating_sub(1 << 32))
    }

    /// The episodes that have live steps, by id.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Episode)> {
        let page_len = EPISODES_PER_PAGE as u64;
        (self.page_counts.keys().flat_map(move |page| page * page_len..(page + 1) * page_len))
            .filter(|&id| self.live_len(id) > 0)
            .map(|id| (id, self.episode(id)))
    }

    #[inline]
    pub(crate) fn open_episode(&self, stream: u32) -> Option<u64> {
        self.streams.get(&stream).filter(|state| state.is_open).map(|state| state.last_episode)
    }

    pub(crate) fn is_open(&self, id: u64) -> bool {
        self.open_episode(self.episode(id).stream) == Some(id)
    }

    /// The stream's open episode, or else its last one if that is still live.
    pub(crate) fn latest_episode(&self, stream: u32) -> Option<u64> {
        self.streams.get(&stream).map(|state| state.last_episode)
    }

    pub(crate) fn has_episode_on(&self, streams: std::ops::Range<u32>) -> bool {
        self.streams.range(streams).next().is_some()
    }

    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    /// Each stream that has an open episode, with that episode.
    pub(crate) fn open_episodes(&self) -> impl Iterator<Item = (u32, u64)> {
        let open = self.streams.iter().filter(|(_, state)| state.is_open);
        open.map(|(&stream, state)| (stream, state.last_episode))
    }

    /// Those whose open episodes' last steps have next values.
    pub(crate) fn streams_with_pending_values(&self) -> impl Iterator<Item = u32> {
        self.open_episodes().filter(|open| self.episode(open.1).outline.has_next).map(|open| open.0)
    }

    pub fn attributes(&self, id: u64) -> Option<&[u8]> {
        let (_, (first, bytes)) = self.attributes.range(id..).next()?;
        (*first <= id).then_some(bytes)
    }

    /// Those of episodes that have live steps. Neighbours may share one entry.
    pub fn all_attributes(&self) -> impl Iterator<Item = &[u8]> {
        let is_live = |first: u64, last: u64| (first..=last).rev().any(|id| self.live_len(id) > 0);
        let live = self.attributes.iter().filter(move |(last, (first, _))| is_live(*first, **last));
        live.map(|(_, (_, bytes))| &**bytes)
    }

    /// Gives the same attributes to episodes that will be evicted in order.
    pub(super) fn describe(&mut self, ids: Range<u64>, attributes: &[u8]) {
        // An open episode keeps them for the steps to come, even if it has no others.
        let is_gone = |id| self.episode(id).outline.len == 0 && !self.is_open(id);
        if ids.is_empty() || is_gone(ids.end - 1) {
            return;
        }
        // Those that have shared their attributes with these keep them.
        if let Some((_, (first, shared))) = self.attributes.range_mut(ids.end - 1..).next()
            && *first < ids.end
        {
            let (first, shared) = (std::mem::replace(first, ids.end), shared.clone());
            let first_held = self.page_counts.keys().next().map_or(0, |&page| page);
            let mut earlier = first.max(first_held * EPISODES_PER_PAGE as u64)..ids.start;
            let last = earlier.rfind(|&id| self.episode(id).outline.len > 0);
            self.attributes.extend(last.map(|last| (last, (first, shared))));
        }
        self.attributes.insert(ids.end - 1, (ids.start, attributes.into()));
    }

    /// Makes `id` the stream's open episode, with no steps yet.
    pub(super) fn open(&mut self, stream: u32, id: u64, outline: Outline, first_position: u32) {
        let state =
            self.streams.entry(stream).or_insert(Stream { last_episode: id, is_open: true });
        let previous = (id - state.last_episode) as u32;
        *state = Stream { last_episode: id, is_open: true };
        self.episodes.get_mut(id - u64::from(previous)).next = previous;
        *self.episodes.get_mut(id) =
            Episode { outline, stream, previous, first_position, ..Episode::default() };
        let page = id / EPISODES_PER_PAGE as u64;
        match self.page_counts.last_entry().filter(|last| *last.key() == page) {
            Some(last) => *last.into_mut() += 1,
            None => *self.page_counts.entry(page).or_default() += 1,
        }
        self.next_episode = self.next_episode.max(id + 1);
    }

    pub(super) fn append(&mut self, id: u64, count: u64, has_next: bool) {
        let end = self.head + count;
        let start = self.oldest.clamp(self.head, end);
        let last = self.episode(id).outline.len.checked_sub(1);
        let last = last.map(|index| self.step_at(self.episode(id), index));
        self.live_episodes += u64::from(start < end && self.live_len(id) == 0);
        let episode = self.episodes.get_mut(id);
        episode.outline.has_next = has_next;
        episode.outline.is_clipped |= start > self.head;
        episode.first_position = episode.first_position.wrapping_add((start - self.head) as u32);
        self.head = end;
        if start == end {
            return;
        }
        match last {
            Some(last) if last + 1 != start && episode.scattered.is_none() => {
                let earlier = (0..episode.outline.len).map(|i| episode.first_step.wrapping_add(i));
                episode.scattered = Some(Box::new(earlier.collect()));
            }
            Some(_) => {}
            None => (episode.first_step, episode.scattered) = (start as u32, None),
        }
        if let Some(steps) = &mut episode.scattered {
            let added = (end - start) as usize;
            if steps.capacity() - steps.len() < added {
                // Doubling would take a long open episode past the memory bound.
                steps.reserve_exact(added.max(8 + steps.len() / 4));
            }
            steps.extend((start..end).map(|step| step as u32));
        }
        let position = episode.first_position.wrapping_add(episode.outline.len);
        self.runs.append(start..end, last, Membership { episode: id as u32, position });
        episode.outline.len += (end - start) as u32;
        self.live_steps += end - start;
    }

    pub(super) fn end(&mut self, id: u64, end: End) {
        let episode = self.episodes.get_mut(id);
        episode.outline.end = Some(end);
        episode.final_row = self.next_final_row as u32;
        self.next_final_row += u64::from(episode.outline.has_next);
        if let Some(steps) = &mut episode.scattered {
            steps.shrink_to_fit();
        }
        self.streams.get_mut(&episode.stream).into_iter().for_each(|state| state.is_open = false);
        if episode.outline.len == 0 {
            self.forget(id);
        }
    }

    /// Removes an open episode and all its steps.
    pub(super) fn discard(&mut self, id: u64) {
        let live = self.live_len(id);
        let (mut dead, episode) = (std::mem::take(&mut self.dead), self.episode(id));
        self.for_each_run(episode, 0..episode.outline.len, |steps| dead.set(steps, true));
        self.dead = dead;
        self.removed.forget_episode(id);
        self.live_steps -= u64::from(live);
        self.live_episodes -= u64::from(live > 0);
        self.forget(id);
        self.skip_dead_steps();
    }

    /// Counts steps of the stream's open episode that are not held.
    pub(super) fn omit(&mut self, stream: u32, count: u32) {
        let Some(id) = self.open_episode(stream) else { return };
        let Episode { first_position, outline, .. } = *self.episode(id);
        let next = first_position.wrapping_add(outline.len);
        let earlier = self.position_at(id, outline.len).wrapping_sub(next);
        self.omitted.insert((id, next), earlier.wrapping_add(count));
    }

    /// Passes over steps that belong to no episode.
    pub(super) fn skip(&mut self, count: u64) {
        self.dead.set(self.head.max(self.oldest)..self.head + count, true);
        self.head += count;
        self.skip_dead_steps();
    }

    /// Keeps the stream's next episode from following its last, which has ended.
    pub(super) fn break_stream(&mut self, stream: u32) {
        self.streams.remove(&stream);
    }

    /// Removes a live step other than the oldest.
    pub(super) fn remove(&mut self, id: u64, step: u64) {
        self.removed.insert(id, step);
        self.live_steps -= 1;
        self.live_episodes -= u64::from(self.live_len(id) == 0);
    }

    /// How many of the oldest steps, up to `limit`, are consecutive and in one episode; and which.
    pub(super) fn oldest_run(&self, limit: u64) -> (u64, u32) {
        let id = self.episode_of(self.oldest);
        let episode = self.episode(id);
        let is_one_run = episode.scattered.is_none() && !self.is_broken(id);
        let run = if is_one_run { episode.outline.len } else { 1 };
        (id, u64::from(run).min(limit) as u32)
    }

    /// Removes what [`Self::oldest_run`] found.
    pub(super) fn evict(&mut self, id: u64, count: u32) {
        self.live_steps -= u64::from(count);
        self.live_episodes -= u64::from(self.live_len(id) == count);
        self.clip(id, count);
        self.skip_dead_steps();
    }

    /// Drops the table's oldest steps from their episode.
    fn clip(&mut self, id: u64, count: u32) {
        let episode = self.episodes.get_mut(id);
        episode.outline.len -= count;
        episode.outline.is_clipped = true;
        episode.first_step = episode.first_step.wrapping_add(count);
        episode.first_position = episode.first_position.wrapping_add(count);
        if let Some(steps) = &mut episode.scattered {
            steps.pop_front();
        }
        if episode.outline.len == 0 && episode.outline.end.is_some() {
            self.forget(id);
        }
        self.oldest += u64::from(count);
    }

    fn skip_dead_steps(&mut self) {
        while self.oldest < self.head && self.has_holes() {
            self.oldest = first_set(self.held(), |word| !self.dead.word(word));
            if !self.removed.steps.contains(self.oldest) {
                break;
            }
            let id = self.episode_of(self.oldest);
            self.removed.forget(id, self.oldest);
            self.clip(id, 1);
        }
        self.removed.steps.release_before(self.oldest);
        self.dead.release_before(self.oldest);
        self.runs.release_before(self.oldest);
    }

    fn forget(&mut self, id: u64) {
        if let Some(previous) = self.previous_in_stream(id) {
            self.episodes.get_mut(previous).next = 0;
        }
        if let Some(next) = self.next_in_stream(id) {
            self.episodes.get_mut(next).previous = 0;
        }
        let stream = std::mem::take(self.episodes.get_mut(id)).stream;
        if self.latest_episode(stream) == Some(id) {
            self.streams.remove(&stream);
        }
        self.attributes.remove(&id);
        self.omitted.extract_if((id, 0)..(id + 1, 0), |_, _| true).for_each(drop);
        let page = id / EPISODES_PER_PAGE as u64;
        let count = self.page_counts.entry(page).or_insert(1);
        *count -= 1;
        // The page of the next episode stays, or a run of short ones would each allocate it anew.
        if *count == 0 && page != self.next_episode / EPISODES_PER_PAGE as u64 {
            self.page_counts.remove(&page);
            self.episodes.release_page_of(id);
            self.removed.counts.release_page_of(id);
        }
    }
}
