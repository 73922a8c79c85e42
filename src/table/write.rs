//! Every change to a table. Each is checked in full before any of it is made.

use std::ops::Range;

use super::authorship::Author;
use super::gate::Side;
use super::ids::MAX_STEPS;
use super::state::TableState;
use crate::data::Attributes;
use crate::error::{Result, bail};
use crate::index::{End, first_invalid};
use crate::journal::Event;
use crate::limits::{MAX_ATTRIBUTE_BYTES, MAX_LIVE_STEPS};
use crate::rows::{Discontinuity, Input, Layout, Prepared, Rows};
use crate::store::records::{Record, SettingsRecord};

/// The stream of imported episodes, which no write can use.
pub(crate) const IMPORT_STREAM: u32 = u32::MAX;

impl TableState {
    /// Returns the numbers of the new steps.
    pub fn write(
        &mut self,
        input: Input<'_>,
        stream: u32,
        priorities: Option<&[f32]>,
    ) -> Result<Range<u64>> {
        check_stream(stream)?;
        let Some(rows) = &self.rows else {
            return self.write_first(input, |state| state.write(input, stream, priorities));
        };
        let write = Prepared::new(&rows.layout, input)?;
        if let Some(priorities) = priorities {
            check_priorities(priorities, write.len, "steps")?;
        }
        let cuts = rows.discontinuities(&write, stream);
        self.check_continuity(input, &rows.layout, &cuts, 0, stream)?;
        if !cuts.is_empty() {
            write.check_memory(cuts.len())?;
        }
        self.admit_write(write.len as u64)?;

        let head = self.episodes().head;
        let default =
            if priorities.is_none() { self.default_priority(write.len as u64) } else { 0.0 };
        self.append(&write, stream, &cuts, priorities, default);
        self.settle();
        Ok(head..head + write.len as u64)
    }

    /// The first write sets the schema, unless it is refused or stores nothing.
    #[cold]
    pub(super) fn write_first(
        &mut self,
        input: Input<'_>,
        write: impl FnOnce(&mut Self) -> Result<Range<u64>>,
    ) -> Result<Range<u64>> {
        self.set_layout(Layout::new(input.schema()?))?;
        let written = write(self);
        if !written.as_ref().is_ok_and(|steps| !steps.is_empty()) {
            self.rows = None;
        }
        written
    }

    /// `first_row` is where the rows that `cuts` count begin in the caller's input.
    #[inline]
    pub(super) fn check_continuity(
        &self,
        input: Input<'_>,
        layout: &Layout,
        cuts: &[Discontinuity],
        first_row: usize,
        stream: u32,
    ) -> Result<()> {
        let splits = input.splits || self.settings.splits_discontinuities;
        if let Some(cut) = cuts.first().filter(|_| !splits) {
            let (name, row) = (&layout.schema.stored()[cut.field].name, first_row + cut.row);
            bail!(
                InvalidInput,
                "{name:?} in row {row} differs from \"next_{name}\" of the step before it on stream \
                 {stream}, which has neither flag set; give each environment its own stream, end \
                 the episode first, or create the table to split at discontinuities"
            );
        }
        Ok(())
    }

    /// Stores a write that has been checked.
    #[inline]
    pub(super) fn append(
        &mut self,
        write: &Prepared<'_>,
        stream: u32,
        cuts: &[Discontinuity],
        priorities: Option<&[f32]>,
        default: f32,
    ) {
        self.priority_log.note_seen(priorities.unwrap_or_default());
        let Self { rows: Some(rows), timeline, events, versions, fillers_due, .. } = self else {
            return;
        };
        let (head, had_next) = (timeline.index.episodes.head, rows.next_was_given);
        rows.append(write, stream, cuts, |event| {
            let done = (timeline.index.episodes.head - head) as usize;
            timeline.apply(event, |offset| priorities.map_or(default, |all| all[done + offset]));
            events.push(event);
        });
        versions.layout += u64::from(rows.next_was_given != had_next);
        fillers_due.remove(&stream);
        self.count_new_steps(head);
    }

    #[inline]
    fn count_new_steps(&mut self, first: u64) {
        let steps = first..self.episodes().head;
        self.flow.inserted += steps.end - first;
        self.tally.inserted += steps.end - first;
        self.touch(steps);
    }

    #[inline]
    pub(crate) fn admit_write(&mut self, count: u64) -> Result<()> {
        self.last_write_len = count;
        self.check_room(count).and_then(|()| self.admit(Side::Writers, count))
    }

    pub fn check_room(&self, added: u64) -> Result<()> {
        let episodes = self.episodes();
        if added > MAX_STEPS.saturating_sub(episodes.head)
            || episodes.head + added - episodes.oldest > MAX_LIVE_STEPS
        {
            bail!(
                InvalidInput,
                "{added} more steps would pass the limit of {MAX_LIVE_STEPS} at a time or \
                 {MAX_STEPS} in all"
            );
        }
        Ok(())
    }

    pub(super) fn default_priority(&mut self, added: u64) -> f32 {
        if !self.settings.new_steps_get_live_maximum {
            return self.priority_log.largest_seen;
        }
        // Evicting first keeps an outlier from handing its priority to the step that replaces it.
        if self.settings.remover == 0 {
            self.evict_to_fit(added);
        }
        self.timeline.index.refresh();
        Some(self.timeline.index.greatest_priority()).filter(|&p| p > 0.0).unwrap_or(1.0)
    }

    #[inline]
    fn evict_to_fit(&mut self, added: u64) {
        match (self.settings.capacity, self.settings.remover) {
            (Some(capacity), 0) => {
                self.timeline.index.evict(|all| (all.live_steps + added).saturating_sub(capacity))
            }
            (Some(capacity), _) => self.remove_excess(capacity),
            (None, _) => {}
        }
    }

    /// Evicts, and brings the trees, the columns and the log in line with the index.
    #[inline]
    pub(super) fn settle(&mut self) {
        self.remove_dead_ends();
        self.evict_to_fit(0);
        self.forget_lost_steps();
        self.timeline.index.refresh();
        self.events.maintain(&self.timeline.index.episodes);
        if let Some(rows) = &mut self.rows {
            let oldest = self.timeline.index.episodes.oldest;
            rows.steps.iter_mut().for_each(|column| column.drop_before(oldest));
            rows.overlays.iter_mut().for_each(|overlay| overlay.drop_steps_before(oldest));
            if let Some(row) = self.timeline.newly_unneeded_finals() {
                rows.finals.iter_mut().for_each(|column| column.drop_before(row));
            }
        }
        self.versions.steps += 1;
        self.wake(Side::Samplers);
    }

    pub(super) fn record(&mut self, event: Event<'_>) {
        self.timeline.apply(event, |_| 0.0);
        self.events.push(event);
    }

    fn cut(&mut self, stream: u32) {
        if let (Some(_), Some(rows)) = (self.episodes().open_episode(stream), &mut self.rows) {
            rows.finish_episode(stream);
            // To a run that has attached the table, an open episode was cut already.
            let (stamp, live) = (self.stamp(), self.episodes().live_steps);
            self.record(Event::End { stream, end: End::default() });
            self.settle();
            if self.episodes().live_steps == live {
                self.keep_stamp(stamp);
            }
        }
    }

    pub fn cut_streams(&mut self, streams: Range<u32>) {
        let open = self.episodes().open_episodes().map(|open| open.0);
        let open: Vec<u32> = open.filter(|stream| streams.contains(stream)).collect();
        open.into_iter().for_each(|stream| self.cut(stream));
    }

    /// Readies streams for environments that start afresh.
    pub fn free_streams(&mut self, streams: Range<u32>) {
        self.fillers_due.retain(|stream| !streams.contains(stream));
        self.cut_streams(streams);
    }

    pub(super) fn cut_open_episodes(&mut self) {
        self.free_streams(0..IMPORT_STREAM);
    }

    pub fn remove_all(&mut self) {
        self.cut_open_episodes();
        self.timeline.index.evict(|all| all.live_steps);
        (self.priority_log.largest_seen, self.flow, self.repack) = (1.0, Default::default(), None);
        self.settle();
        self.wake(Side::Writers);
    }

    pub fn end_episode(&mut self, stream: u32, attributes: Option<&Attributes>) -> Result<()> {
        check_stream(stream)?;
        let Some(added) = attributes else {
            self.cut(stream);
            self.fillers_due.remove(&stream);
            return Ok(());
        };
        let Some(id) = self.episodes().latest_episode(stream) else {
            // The caller cannot know whether a sampler or the remover has been quicker.
            let removes =
                self.settings.capacity.is_some() || self.settings.max_times_sampled.is_some();
            if removes && self.episodes().live_steps < self.episodes().head {
                return Ok(());
            }
            bail!(NotFound, "stream {stream} has no episode to describe");
        };
        let mut all = self.attributes(id)?;
        all.extend(added.clone());
        let attributes = &all.to_bytes()?;
        if attributes.len() > MAX_ATTRIBUTE_BYTES {
            let len = attributes.len();
            bail!(InvalidInput, "attributes take {len} bytes; the limit is {MAX_ATTRIBUTE_BYTES}");
        }
        self.cut(stream);
        self.record(Event::Describe {
            age: self.episodes().next_episode - id,
            count: 1,
            attributes,
        });
        self.versions.steps += 1;
        Ok(())
    }

    pub fn attributes(&self, episode: u64) -> Result<Attributes> {
        self.episodes().attributes(episode).map_or(Ok(Attributes::new()), Attributes::from_bytes)
    }

    /// Returns how many live steps were removed.
    pub fn discard_episode(&mut self, stream: u32) -> u64 {
        let live = self.episodes().live_steps;
        let (Some(_), Some(rows)) = (self.episodes().open_episode(stream), &mut self.rows) else {
            return 0;
        };
        rows.discard_episode(stream);
        self.record(Event::Discard { stream });
        // A queue would otherwise wait for these to be sampled.
        let removed = live - self.episodes().live_steps;
        self.flow.inserted = self.flow.inserted.saturating_sub(removed);
        self.settle();
        self.wake(Side::Writers);
        removed
    }

    /// Returns how many of the steps were live. The priorities have been checked.
    pub fn update_priorities(&mut self, steps: &[u64], priorities: &[f32]) -> usize {
        if !steps.iter().all(|&step| self.episodes().is_live(step)) {
            let (mut steps, mut priorities) = (steps.to_vec(), priorities.to_vec());
            self.index().keep_live(&mut steps, &mut priorities);
            return self.update_priorities(&steps, &priorities);
        }
        self.timeline.index.set_priorities(steps, priorities);
        self.touch(steps.iter().copied());
        self.tally.priorities_updated += steps.len() as u64;
        self.timeline.index.refresh();
        self.priority_log.note_changes(steps, priorities, self.episodes().live_steps);
        self.versions.priorities += 1;
        steps.len()
    }

    /// Appends `count` staged steps, which `events` divide into episodes. `identity` is a hash of
    /// their sources, so that the same imports give the same stamp in any file. Steps whose
    /// `priorities` are missing or NaN get the default.
    pub fn adopt<'a>(
        &mut self,
        staged: &Rows,
        (count, identity): (u64, u128),
        events: impl Iterator<Item = Event<'a>>,
        priorities: &[f32],
    ) -> Result<()> {
        self.check_own_steps()?;
        if self.rows.is_none() {
            self.set_layout(staged.layout.clone())?;
        }
        // Its copies so far become holes, since the rest would no longer follow them.
        self.repack = None;
        let (earlier, live) = (self.stamp(), self.episodes().live_steps);
        self.rows.iter_mut().for_each(|rows| rows.adopt(staged));
        self.versions.layout += 1;
        let (default, head) = (self.default_priority(count), self.episodes().head);
        let is_given = |priority: &&f32| !priority.is_nan();
        let largest = priorities.iter().filter(is_given).copied().fold(0.0, f32::max);
        self.priority_log.note_seen(&[largest]);
        for event in events {
            let done = (self.episodes().head - head) as usize;
            let given = |offset| priorities.get(done + offset).filter(is_given);
            self.timeline.apply(event, |offset| given(offset).copied().unwrap_or(default));
            self.events.push(event);
            self.count_new_steps(head + done as u64);
            self.settle();
        }
        let (has_evicted, new_mark) =
            (self.episodes().live_steps < live + count, || self.storage.new_series());
        match has_evicted {
            true => self.authorship.note_evicting_import(new_mark),
            false => self.authorship.note_borrowed_steps(Author::Opener, new_mark),
        }
        // The settings and the fields' types decide which steps there are, and what they hold.
        let SettingsRecord { capacity, remover, remover_alpha, .. } = self.settings;
        let settings = format!("{capacity:?} {remover} {remover_alpha} {}", staged.layout.schema);
        self.restamp(earlier, identity ^ xxhash_rust::xxh3::xxh3_128(settings.as_bytes()));
        Ok(())
    }
}

fn check_stream(stream: u32) -> Result<()> {
    if stream == IMPORT_STREAM {
        bail!(InvalidInput, "stream {stream} is reserved for imports");
    }
    Ok(())
}

pub(crate) fn check_priorities(priorities: &[f32], count: usize, of_what: &str) -> Result<()> {
    if priorities.len() != count {
        bail!(InvalidInput, "there are {} priorities for {count} {of_what}", priorities.len());
    }
    let Some(position) = first_invalid(priorities) else { return Ok(()) };
    let priority = priorities[position];
    bail!(InvalidInput, "priority {position} is {priority}; it must be finite and not negative")
}
