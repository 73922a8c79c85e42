//! Reclaiming the space of steps that were removed from the middle of a table.
//!
//! Columns and the index lose only their fronts. So once most of a table is holes, what is left is
//! copied to the end, in order, and the front moves up to it. Steps and episodes keep their ids.
//!
//! The copy is made a block at a time, by the next write, and samplers go on in between. Until the
//! last block the copies count as holes, so a commit may come at any point.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::TableState;
use super::admission::check_room;
use super::episodes::LoggedEpisodes;
use crate::index::{Aliases, Episodes, Event, Restatement};
use crate::model::{Context, Field, Result, Schema, bail};
use crate::storage::{NO_ROW, Storage};

/// With fewer holes, a small table would spend its time building indexes.
const LEAST_HOLES: u64 = 256;
/// Fewer are enough if they take this much.
const LEAST_HOLE_BYTES: usize = 16 << 20;
const BLOCK_BYTES: usize = 4 << 20;
const MOST_BLOCK_ROWS: usize = 1 << 14;

pub(super) struct Repack {
    /// The live steps, and the removed ones that follow them in their episodes.
    steps: Vec<u64>,
    /// Each final row that is needed, after the step that needs it.
    finals: Vec<(u64, u64)>,
    /// How many of both have been copied.
    copied: usize,
    block_rows: usize,
    /// As they will be.
    episodes: LoggedEpisodes,
}

impl TableState {
    #[inline]
    pub fn needs_repack(&self) -> bool {
        let all = self.episodes();
        self.repack.is_some()
            || (all.has_holes() && {
                // The last repack shows how many removed steps have to be kept.
                let kept =
                    (all.step_ids.ids.len() as u64).clamp(all.live_steps, 2 * all.live_steps);
                let surplus =
                    (all.head - all.oldest).saturating_sub(2 * kept + all.stream_count() as u64);
                (surplus >= LEAST_HOLES
                    || (surplus > 0 && surplus as usize * self.step_bytes() >= LEAST_HOLE_BYTES))
                    && check_room(2 * all.live_steps, all).is_ok()
            })
    }

    /// Without strings and image files.
    fn step_bytes(&self) -> usize {
        let fields = self.steps.schema().map_or(&[][..], Schema::stored);
        fields.iter().filter_map(Field::stored_width).sum()
    }

    /// Does one part of a repack, and returns whether there was any to do.
    #[inline]
    pub fn repack_if_due(&mut self) -> Result<bool> {
        if self.needs_repack() { self.go_on_repacking().map(|()| true) } else { Ok(false) }
    }

    /// Copies one block, or finishes.
    #[cold]
    fn go_on_repacking(&mut self) -> Result<()> {
        let planned = self.repack.take();
        let mut repack =
            planned.unwrap_or_else(|| Repack::plan(self.episodes(), &self.steps.storage).into());
        if repack.copied == repack.steps.len() + repack.finals.len() {
            self.finish_repack(*repack);
            return Ok(());
        }
        let copied = self.copy_block(&mut repack);
        self.repack = Some(repack);
        copied.at(|| "reclaiming the space of removed steps")
    }

    fn copy_block(&mut self, repack: &mut Repack) -> Result<()> {
        let (Some(rows), all) = (self.steps.rows_mut(), &self.episodes.index.episodes) else {
            bail!(Corrupt, "it has no fields");
        };
        // Samplers may have removed steps since the plan was made, and their chunks with them.
        let row_if = |is_needed: bool, row: u64| if is_needed { row } else { NO_ROW };
        let (count, bytes, event) = match repack.copied.checked_sub(repack.steps.len()) {
            None => {
                let steps = repack.steps[repack.copied..].iter().take(repack.block_rows);
                let live: Vec<u64> = steps.clone().map(|&s| row_if(all.is_live(s), s)).collect();
                let held: Vec<u64> = steps.map(|&s| row_if(s >= all.oldest, s)).collect();
                let count = held.len();
                (count, rows.copy_steps(&live, &held)?, Event::Skip { count: count as u64 })
            }
            Some(done) => {
                let finals = repack.finals[done..].iter().take(repack.block_rows);
                let held: Vec<u64> = finals.map(|&(s, row)| row_if(all.is_live(s), row)).collect();
                let count = held.len();
                (count, rows.copy_finals(&held)?, Event::SkipFinals { count: count as u64 })
            }
        };
        repack.copied += count;
        let fitting = BLOCK_BYTES / (bytes / count).max(1);
        repack.block_rows = fitting.clamp(1, MOST_BLOCK_ROWS.min(4 * repack.block_rows));
        self.episodes.record(event);
        self.settle();
        Ok(())
    }

    fn finish_repack(&mut self, Repack { steps, finals, episodes, .. }: Repack) {
        let old = std::mem::replace(&mut self.episodes, episodes);
        let (old, first) = (&old.index, self.episodes().step_ids.first);
        let first_final = self.episodes().next_final_row - finals.len() as u64;
        self.steps.rows_mut().into_iter().for_each(|rows| rows.drop_finals_before(first_final));
        self.priorities.carry_over(old, &steps, &mut self.episodes.index);
        self.admission.carry_over(old, &steps, &mut self.episodes.index);
        let removed = steps.iter().zip(first..).filter(|(was, _)| !old.episodes.is_live(**was));
        removed.for_each(|(_, step)| self.episodes.remove(step));
        self.steps.note_new_layout();
        self.settle();
    }
}

impl Repack {
    fn plan(old: &Episodes, storage: &Arc<Storage>) -> Self {
        let mut steps: Vec<u64> = old.steps().collect();
        let contexts = old.stretches().filter(|stretch| stretch.is_broken_off);
        steps.extend(contexts.map(|s| old.step_at(old.episode(s.episode), s.indexes().end)));
        steps.sort_unstable();
        let mut episodes: Vec<u64> = old.iter().map(|(id, _)| id).collect();
        episodes.extend(old.open_episodes().map(|(_, id)| id).filter(|&id| old.live_len(id) == 0));
        episodes.sort_unstable();

        let new = LoggedEpisodes::new(storage, old.head);
        let mut repack =
            Self { steps: Vec::new(), finals: Vec::new(), copied: 0, block_rows: 4, episodes: new };
        let Episodes { head, next_episode, next_final_row, .. } = *old;
        let restatement = Restatement { head, next_episode, next_final_row, open: Vec::new() };
        repack.episodes.record(Event::Restate(&restatement));
        repack.retell(old, &steps, &episodes);
        repack.describe(old, &episodes);

        let aliases = |first, numbers: &[u64], earlier: &Aliases| Aliases {
            first,
            ids: numbers.iter().map(|&number| earlier.id_of(number)).collect(),
        };
        let step_ids = aliases(head, &steps, &old.step_ids);
        repack.episodes.set_aliases(step_ids, aliases(next_episode, &episodes, &old.episode_ids));
        Self { steps, ..repack }
    }

    /// Has the next step on the stream of the episode `id` follow what `old` has before `index`.
    fn keep_position(&mut self, old: &Episodes, id: u64, index: u32) {
        let (stream, new) = (old.episode(id).stream, &self.episodes.index.episodes);
        let told = new
            .open_episode(stream)
            .map_or(0, |id| new.position_at(id, new.episode(id).outline.len));
        if let count @ 1.. = old.position_at(id, index).wrapping_sub(told) {
            self.episodes.record(Event::Omit { stream, count });
        }
    }

    /// Writes the history in which only `steps` and `episodes` ever were.
    fn retell(&mut self, old: &Episodes, steps: &[u64], episodes: &[u64]) {
        let begins_whole = |id: u64| {
            let episode = old.episode(id);
            !episode.outline.is_clipped && old.is_live(old.step_at(episode, 0))
        };
        let open = |id: u64| {
            let (stream, has_next) = (old.episode(id).stream, old.episode(id).outline.has_next);
            Event::Open { stream, is_clipped: !begins_whole(id), has_next }
        };
        // For each stream, the live steps of its episode that are still to come.
        let (mut unopened, mut left) = (episodes.iter().copied().peekable(), BTreeMap::new());
        for &step in steps {
            let (id, index) = old.place_of(step);
            // Opening them in their old order keeps their ids sorted.
            while let Some(earlier) = unopened.next_if(|&other| other <= id) {
                self.episodes.record(open(earlier));
                left.insert(old.episode(earlier).stream, old.live_len(earlier));
            }
            let (episode, is_live) = (old.episode(id), old.is_live(step));
            let (stream, outline) = (episode.stream, episode.outline);
            let has_next = outline.has_next && (is_live || outline.end.is_none());
            self.keep_position(old, id, index);
            self.episodes.record(Event::Steps { stream, count: 1, has_next });
            let left = left.entry(stream).or_default();
            *left -= u32::from(is_live);
            let is_last = *left == 0 && !(is_live && old.following(step).is_some());
            let Some(end) = outline.end.filter(|_| is_last) else { continue };
            self.finals.extend(has_next.then(|| (step, old.final_row(episode))));
            self.episodes.record(Event::End { stream, end });
            let is_latest = old.latest_episode(stream) == Some(id);
            if !old.next_among(id, None).map_or(is_latest, begins_whole) {
                self.episodes.record(Event::Break { stream });
            }
        }
        unopened.for_each(|id| self.episodes.record(open(id)));
        for (_, id) in old.open_episodes() {
            self.keep_position(old, id, old.episode(id).outline.len);
        }
    }

    fn describe(&mut self, old: &Episodes, episodes: &[u64]) {
        let source = |id: &u64| old.attributes(*id).map(<[u8]>::as_ptr);
        let mut age = episodes.len() as u64;
        for alike in episodes.chunk_by(|a, b| source(a) == source(b)) {
            let count = alike.len() as u64;
            if let Some(attributes) = old.attributes(alike[0]) {
                self.episodes.record(Event::Describe { age, count, attributes });
            }
            age -= count;
        }
    }
}
