//! The changes that callers make to a table. Each is checked in full before any of it is made.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128;

use super::TableState;
use super::admission::check_room;
use super::edit::merged;
use super::fillers::Autoreset;
use crate::index::Event;
use crate::model::ids::read_ids;
use crate::model::limits::check_priorities;
use crate::model::{
    Attributes, Author, Context, DefaultPriority, IMPORT_STREAM, IdSpace, NamedValue,
    OnDiscontinuity, Result, Schema, Steps, Value, bail,
};
use crate::storage::{Discontinuity, Flow, Input, Prepared, Rows, decode_attributes};

/// A larger write is stored in pieces.
const PIECE_BYTES: usize = 8 << 20;

impl TableState {
    /// Returns the numbers of the new steps.
    pub fn write(
        &mut self,
        input: Input<'_>,
        stream: u32,
        priorities: Option<&[f32]>,
    ) -> Result<Range<u64>> {
        check_stream(stream)?;
        let Some(rows) = self.steps.rows() else {
            return self.write_first(input, |state| state.write(input, stream, priorities));
        };
        let write = Prepared::new(rows.schema(), input)?;
        if let Some(priorities) = priorities {
            check_priorities(priorities, write.len, "steps")?;
        }
        let cuts = rows.discontinuities(&write, stream);
        if let Some(cut) = cuts.first() {
            check_cut(self.splits(input), rows.schema(), *cut, stream)?;
            write.check_memory(cuts.len())?;
        }
        let (head, default) = self.admit(write.len as u64, priorities.is_none())?;
        match write.len > 1 && write.rows_in(PIECE_BYTES) < write.len {
            true => self.append_in_pieces(&write, stream, &cuts, priorities, default),
            false => self.append(&write, stream, &cuts, priorities, default),
        }
        self.settle();
        Ok(head..head + write.len as u64)
    }

    /// One step on each stream from `first` on. Returns the numbers of the new steps.
    pub fn write_vector(
        &mut self,
        steps: &Steps<'_>,
        first: u32,
        autoreset: Autoreset,
        mask: Option<&[bool]>,
    ) -> Result<Range<u64>> {
        let input = Input::of(steps, true);
        let Some(rows) = self.steps.rows() else {
            return self
                .write_first(input, |state| state.write_vector(steps, first, autoreset, mask));
        };
        let write = Prepared::new(rows.schema(), input)?;
        let len = write.len;
        if u64::from(first) + len as u64 > u64::from(IMPORT_STREAM) {
            let last = IMPORT_STREAM - 1;
            bail!(InvalidInput, "{len} streams from {first} on pass the last, {last}");
        }
        if let Some(mask) = mask.filter(|mask| mask.len() != len) {
            bail!(InvalidInput, "the mask has {} entries for {len} rows", mask.len());
        }
        steps.priorities.iter().try_for_each(|given| check_priorities(given, len, "rows"))?;
        write.check_memory_for_streams()?;

        let (has_fillers, is_taken) =
            (autoreset == Autoreset::NextStep, |row: usize| mask.is_none_or(|mask| mask[row]));
        let mut kept = Vec::with_capacity(len);
        for (row, stream) in (first..).take(len).enumerate().filter(|row| is_taken(row.0)) {
            if has_fillers && self.fillers.is_due(stream) {
                self.fillers.check((&write, rows.schema()), row, stream, self.splits(input))?;
                continue;
            }
            let cuts = rows.discontinuities(&write.rows(row..row + 1), stream);
            if let Some(&cut) = cuts.first() {
                check_cut(self.splits(input), rows.schema(), Discontinuity { row, ..cut }, stream)?;
            }
            kept.push((row, stream, cuts));
        }
        let (head, default) = self.admit(kept.len() as u64, steps.priorities.is_none())?;
        for (row, stream, cuts) in kept {
            let priority = steps.priorities.map(|all| &all[row..=row]);
            self.append(&write.rows(row..row + 1), stream, &cuts, priority, default);
        }
        self.settle();
        for (row, stream) in (first..).take(len).enumerate() {
            let start = |_| write.hash_of_next(self.steps.schema().filter(|_| is_taken(row))?, row);
            self.fillers.follow(stream, write.end_at(row).filter(|_| has_fillers).map(start));
        }
        Ok(head..self.episodes().head)
    }

    /// The first write sets the schema, unless it is refused or stores nothing.
    #[cold]
    fn write_first(
        &mut self,
        input: Input<'_>,
        write: impl FnOnce(&mut Self) -> Result<Range<u64>>,
    ) -> Result<Range<u64>> {
        self.steps.set_schema(input.schema(&self.settings.images)?, &self.settings)?;
        let written = write(self);
        if !written.as_ref().is_ok_and(|steps| !steps.is_empty()) {
            self.steps.forget_layout();
        }
        written
    }

    fn splits(&self, input: Input<'_>) -> bool {
        input.splits || self.settings.on_discontinuity == OnDiscontinuity::Split
    }

    /// Fails if a write of `count` steps must wait. Otherwise returns the first one's number, and
    /// the default priority if that is needed.
    #[inline]
    pub fn admit(&mut self, count: u64, needs_default: bool) -> Result<(u64, f32)> {
        self.admission.admit_write(count, &self.episodes.index.episodes)?;
        Ok((self.episodes().head, if needs_default { self.default_priority(count) } else { 0.0 }))
    }

    #[inline]
    fn default_priority(&mut self, added: u64) -> f32 {
        if self.settings.default_priority == DefaultPriority::LargestSeen {
            return self.priorities.largest_seen();
        }
        // Evicting first keeps an outlier from handing its priority to the step that replaces it.
        self.admission.evict_to_fit(&mut self.episodes, added);
        let index = &mut self.episodes.index;
        index.refresh();
        Some(index.greatest_priority()).filter(|&p| p > 0.0).unwrap_or(1.0)
    }

    /// Stores a write that has been checked.
    #[inline]
    fn append(
        &mut self,
        write: &Prepared<'_>,
        stream: u32,
        cuts: &[Discontinuity],
        priorities: Option<&[f32]>,
        default: f32,
    ) {
        let (head, priority_at) =
            (self.episodes().head, |row| priorities.map_or(default, |all| all[row]));
        self.steps.append(
            write,
            stream,
            cuts,
            #[inline(always)]
            |event| self.episodes.record_from(head, event, priority_at),
        );
        self.fillers.cancel(stream);
        self.count_new_steps(head, priorities.unwrap_or_default());
    }

    /// As [`Self::append`], while the disk takes the pieces that are done.
    fn append_in_pieces(
        &mut self,
        write: &Prepared<'_>,
        stream: u32,
        mut cuts: &[Discontinuity],
        priorities: Option<&[f32]>,
        default: f32,
    ) {
        let stays = self.settings.capacity.is_none_or(|capacity| write.len as u64 <= capacity);
        let len = write.rows_in(PIECE_BYTES);
        for start in (0..write.len).step_by(len) {
            let rows = start..write.len.min(start + len);
            let own = cuts.split_off(..cuts.partition_point(|cut| cut.row < rows.end));
            let moved = |cut: &Discontinuity| Discontinuity { row: cut.row - start, ..*cut };
            let own = Vec::from_iter(own.into_iter().flatten().map(moved));
            let given = priorities.map(|all| &all[rows.clone()]);
            self.append(&write.rows(rows), stream, &own, given, default);
            if stays {
                self.spill();
                self.steps.storage.spills.request();
            }
        }
    }

    #[inline]
    fn count_new_steps(&mut self, first: u64, given: &[f32]) {
        self.admission.count_new_steps(self.episodes().head - first);
        self.priorities.note_new_steps(&mut self.episodes.index, first, given);
    }

    /// Makes a write again that was admitted before a crash. The batches that made room for it have
    /// been forgotten, and their sampler may be the one that is waiting for it.
    pub fn readmit<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> T {
        let (suspended, written) = (self.admission.suspend(), write(self));
        let live = self.episodes.live_steps();
        suspended.into_iter().for_each(|limiter| self.admission.reinstate(limiter, live));
        written
    }

    /// Has a call that adds no step count as a change, so that it is no more another's to rewind.
    pub fn note_empty_write(&mut self) {
        self.steps.note_change();
    }

    pub fn end_episode(&mut self, stream: u32, attributes: Option<&Attributes>) -> Result<()> {
        check_stream(stream)?;
        let Some(added) = attributes else {
            self.cut(stream);
            self.fillers.cancel(stream);
            return Ok(());
        };
        let all = self.episodes();
        let Some(id) = all.latest_episode(stream) else {
            // The caller cannot know whether a sampler or the remover has been quicker.
            let removes =
                self.settings.capacity.is_some() || self.settings.max_times_sampled.is_some();
            if removes && all.live_steps < all.head {
                return Ok(());
            }
            bail!(NotFound, "stream {stream} has no episode to describe");
        };
        let (_, attributes) = merged(self.attributes(id)?, added)?;
        self.cut(stream);
        self.describe(id, &attributes);
        Ok(())
    }

    pub fn attributes(&self, episode: u64) -> Result<Attributes> {
        self.episodes().attributes(episode).map_or(Ok(Attributes::new()), decode_attributes)
    }

    /// Replaces the table's own attributes. That is no change to its steps, so it keeps the stamp.
    pub fn set_own_attributes(&mut self, attributes: &Attributes) -> Result<()> {
        self.steps.check_own()?;
        self.steps.attributes.set(attributes)
    }

    /// Returns how many live steps were removed.
    pub fn discard_episode(&mut self, stream: u32) -> u64 {
        let live = self.episodes.live_steps();
        let (Some(open), Some(rows)) =
            (self.episodes().open_episode(stream), self.steps.rows_mut())
        else {
            return 0;
        };
        rows.discard_episode(stream);
        self.episodes.note_altered_episode(open);
        self.episodes.record(Event::Discard { stream });
        let removed = live - self.episodes.live_steps();
        self.admission.uncount_steps(removed);
        self.settle();
        removed
    }

    pub fn remove_all(&mut self) {
        self.free_streams(0..IMPORT_STREAM);
        self.episodes.index.evict(|all| all.live_steps);
        self.priorities.forget_largest();
        self.admission.set_flow(Flow::default());
        self.repack = None;
        self.settle();
    }

    /// The step numbers of `ids`. One that is not live gets a number that is not.
    #[inline]
    pub fn steps_of(&self, ids: &[u64], space: IdSpace) -> Result<Vec<u64>> {
        space.steps(ids, |id| self.episodes().step_ids.number_of(id))
    }

    /// Returns how many of the ids were live.
    #[inline]
    pub fn update_priorities(
        &mut self,
        ids: &[u64],
        priorities: &[f32],
        space: IdSpace,
    ) -> Result<usize> {
        check_priorities(priorities, ids.len(), "ids")?;
        let steps = self.steps_of(ids, space)?;
        Ok(self.priorities.update(&mut self.episodes.index, &steps, priorities))
    }

    /// Overwrites mutable fields, and returns how many of the ids were live.
    pub fn update(
        &mut self,
        ids: &Value<'_>,
        values: &[NamedValue<'_>],
        space: IdSpace,
    ) -> Result<usize> {
        let steps = self.steps_of(&read_ids(ids).at(|| "ids")?, space)?;
        let Some(rows) = self.steps.rows_mut() else { bail!(InvalidInput, "it has no fields yet") };
        let live = rows.update((&steps, &ids.shape), values, &self.episodes.index.episodes)?;
        self.episodes.note_altered(0);
        self.steps.note_change();
        Ok(live)
    }

    /// Appends `count` staged steps, which `events` divide into episodes, and returns how many steps
    /// that evicts. `identity` is a hash of their sources, so that the same imports give the same
    /// stamp in any file. Steps whose `priorities` are missing or NaN get the default.
    pub fn adopt<'a>(
        &mut self,
        (author, staged): (Author, &Rows),
        (count, identity): (u64, u128),
        events: impl Iterator<Item = Event<'a>>,
        priorities: &[f32],
    ) -> Result<u64> {
        check_room(count, self.episodes())?;
        self.steps.check_own()?;
        if self.steps.rows().is_none() {
            self.steps.set_layout(staged.layout.clone(), &self.settings.mutable)?;
        }
        // Its copies so far become holes, since the rest would no longer follow them.
        self.repack = None;
        self.stamp();
        let live = self.episodes.live_steps();
        self.steps.rows_mut().into_iter().for_each(|rows| rows.adopt(staged));
        self.steps.note_new_layout();
        let (default, head) = (self.default_priority(count), self.episodes().head);
        let given = |row: usize| priorities.get(row).copied().filter(|priority| !priority.is_nan());
        let largest = priorities.iter().copied().fold(0.0, f32::max);
        for event in events {
            let first = self.episodes().head;
            self.episodes.record_from(head, event, |row| given(row).unwrap_or(default));
            self.count_new_steps(first, &[largest]);
            self.settle();
        }
        let (evicted, new_mark) =
            (live + count - self.episodes.live_steps(), || self.steps.storage.new_series());
        match evicted {
            0 => self.authorship.note_borrowed_steps(author, new_mark),
            _ => self.authorship.note_evicting_import(author, new_mark),
        }
        // The settings and the fields' types decide which steps there are, and what they hold.
        let settings = format!("{} {}", self.settings.eviction_key(), staged.schema());
        let change = self.take_change();
        self.steps.stamp.derive(change, identity ^ xxh3_128(settings.as_bytes()));
        self.steps.keep_stamp();
        Ok(evicted)
    }
}

fn check_stream(stream: u32) -> Result<()> {
    if stream == IMPORT_STREAM {
        bail!(InvalidInput, "stream {stream} is reserved for imports");
    }
    Ok(())
}

fn check_cut(splits: bool, schema: &Schema, cut: Discontinuity, stream: u32) -> Result<()> {
    let (name, row) = (&schema.stored()[cut.field].name, cut.row);
    if !splits {
        bail!(
            InvalidInput,
            "{name:?} in row {row} differs from \"next_{name}\" of the step before it on stream \
             {stream}, which has neither flag set; give each environment its own stream, end \
             the episode first, or create the table to split at discontinuities"
        );
    }
    Ok(())
}
