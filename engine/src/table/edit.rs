//! Changing what a table already holds. Each edit is checked in full before any of it is made.

use super::TableState;
use super::gate::Side;
use crate::index::Event;
use crate::model::limits::MAX_ATTRIBUTE_BYTES;
use crate::model::{
    Attributes, Author, IdSpace, MAX_STEPS, RateLimiter, Result, Settings, Value, bail, error,
};
use crate::storage::{Rows, encode_attributes};

impl TableState {
    /// Returns how many of the ids were live.
    pub fn remove(&mut self, author: Author, ids: &[u64], space: IdSpace) -> Result<u64> {
        let (mut steps, all) = (self.steps_of(ids, space)?, self.episodes());
        if let Some(position) = steps.iter().position(|step| (all.head..MAX_STEPS).contains(step)) {
            bail!(NotFound, "id {} at position {position} has never been a step", ids[position]);
        }
        steps.retain(|&step| all.is_live(step));
        steps.sort_unstable();
        steps.dedup();
        self.remove_steps(author, &steps);
        Ok(steps.len() as u64)
    }

    /// Returns how many of the episodes had a live step.
    pub fn remove_episodes(
        &mut self,
        author: Author,
        ids: impl Iterator<Item = u64>,
    ) -> Result<u64> {
        let (all, mut numbers) = (self.episodes(), Vec::new());
        for id in ids {
            all.check_has_begun(id)?;
            numbers.extend(all.live_number_of(id));
        }
        numbers.sort_unstable();
        numbers.dedup();
        let steps = Vec::from_iter(numbers.iter().flat_map(|&number| all.steps_of(number)));
        self.remove_steps(author, &steps);
        Ok(numbers.len() as u64)
    }

    fn remove_steps(&mut self, author: Author, live: &[u64]) {
        if !live.is_empty() {
            live.iter().for_each(|&step| self.episodes.remove(step));
            self.settle();
            self.admission.wake(Side::Writers);
            self.note_edit(author);
        }
    }

    /// Of an episode, or with `None` of the table.
    pub fn set_attributes(
        &mut self,
        author: Author,
        episode: Option<u64>,
        added: &Attributes,
    ) -> Result<()> {
        let number = episode.map(|id| self.episodes().find_live(id)).transpose()?;
        let own = number.map_or_else(|| self.steps.attributes.get(), |n| self.attributes(n))?;
        let (all, encoded) = merged(own.clone(), added)?;
        match number {
            _ if all == own => return Ok(()),
            Some(number) => {
                self.episodes.note_altered_episode(number);
                self.describe(number, &encoded)
            }
            None => self.steps.attributes.set(&all)?,
        }
        self.note_edit(author);
        Ok(())
    }

    pub(super) fn describe(&mut self, episode: u64, attributes: &[u8]) {
        // A repack that is under way has copied the old ones.
        self.repack = None;
        let age = self.episodes().next_episode - episode;
        self.episodes.record(Event::Describe { age, count: 1, attributes });
        self.steps.note_change();
    }

    /// Returns how many steps that has evicted.
    pub fn resize(&mut self, author: Author, capacity: Option<u64>) -> Result<u64> {
        let settings = Settings { capacity, ..self.settings.clone() };
        settings.check_sizes()?;
        let live = self.episodes.live_steps();
        if capacity != self.settings.capacity {
            self.change_limits(settings);
            if capacity.is_some_and(|capacity| live > capacity) {
                self.settle();
                self.admission.wake(Side::Writers);
            }
            self.note_edit(author);
        }
        Ok(live - self.episodes.live_steps())
    }

    pub fn set_rate_limiter(&mut self, author: Author, limiter: Option<RateLimiter>) -> Result<()> {
        let settings = Settings { limiter, ..self.settings.clone() };
        settings.check_sizes()?;
        self.change_limits(settings);
        self.admission.start_counting(self.episodes.live_steps());
        // Samplers must be checked against it.
        self.steps.note_new_layout();
        self.note_edit(author);
        Ok(())
    }

    /// `settings` differ at most in the capacity and the rate limiter.
    pub(super) fn change_limits(&mut self, settings: Settings) {
        if settings.limiter != self.settings.limiter {
            self.episodes.index.dead_ends = None;
        }
        self.admission.set_limits(&settings);
        self.settings = settings;
    }

    pub fn add_field(
        &mut self,
        author: Author,
        name: &str,
        default: &Value<'_>,
        is_mutable: bool,
    ) -> Result<()> {
        let head = self.episodes().head;
        let rows = self.rows_to_edit()?;
        let number = rows.add_field(name, default, head)?;
        rows.make_mutable(is_mutable.then_some(number));
        self.note_new_fields(author);
        Ok(())
    }

    pub fn drop_field(&mut self, author: Author, name: &str) -> Result<()> {
        let rows = self.rows_to_edit()?;
        let numbers = rows.schema().numbers_within(name)?;
        if numbers.len() == rows.schema().stored().len() {
            bail!(InvalidInput, "{name:?} is all that it has; delete the table instead");
        }
        numbers.into_iter().rev().for_each(|number| rows.drop_field(number));
        self.note_new_fields(author);
        Ok(())
    }

    pub fn make_mutable(&mut self, author: Author, name: &str) -> Result<()> {
        let rows = self.rows_to_edit()?;
        let (schema, before) = (rows.schema(), rows.mutable().count());
        let numbers =
            schema.numbers_within(name).and_then(|_| schema.mutable_fields(&[name.into()]))?;
        if let Some(field) = numbers.iter().map(|&n| &schema.stored()[n]).find(|f| f.is_encoded) {
            let name = &field.name;
            bail!(InvalidInput, "{name:?} is stored as images or video, so it cannot be mutable");
        }
        rows.make_mutable(numbers);
        if rows.mutable().count() != before {
            self.note_edit(author);
        }
        Ok(())
    }

    fn rows_to_edit(&mut self) -> Result<&mut Rows> {
        let none =
            || error!(InvalidInput, "it has no fields yet; write a step, or give it a schema");
        self.steps.rows_mut().ok_or_else(none)
    }

    fn note_new_fields(&mut self, author: Author) {
        // A repack that is under way has copied the old ones.
        self.repack = None;
        self.episodes.note_altered(0);
        self.steps.note_change();
        self.steps.note_new_layout();
        self.note_edit(author);
    }

    /// As with an import, a program that edits a table before `resume` wants to go on with that.
    fn note_edit(&mut self, author: Author) {
        self.authorship.note_borrowed_steps(author, || self.steps.storage.new_series());
    }
}

/// Also as they are stored.
pub(super) fn merged(mut own: Attributes, added: &Attributes) -> Result<(Attributes, Vec<u8>)> {
    own.extend(added.clone());
    let encoded = encode_attributes(&own)?;
    if encoded.len() > MAX_ATTRIBUTE_BYTES {
        let len = encoded.len();
        bail!(InvalidInput, "attributes take {len} bytes; the limit is {MAX_ATTRIBUTE_BYTES}");
    }
    Ok((own, encoded))
}
