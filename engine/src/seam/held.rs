//! Reading a table by step numbers, in parts, while it may be written to, evicted from or restored.

use std::ops::Range;

use crate::handles::Table;
use crate::index::Episodes;
use crate::model::schema::ImageFormats;
use crate::model::{Advance, Attributes, Batch, Context, Result, Schema, error};
use crate::sampling::{Plan, Unfinished};
use crate::storage::{Footprint, Rows};
use crate::table::{Freshness, TableState};

/// A table, held still.
pub struct HeldTable<'a> {
    pub episodes: &'a Episodes,
    pub(super) table: &'a Table,
    pub(super) state: &'a TableState,
}

#[doc(hidden)]
impl Table {
    /// `look` runs again if it fails, and the file's writer may have been the cause. It may be a
    /// few milliseconds behind that writer.
    pub fn hold<T>(&self, look: impl FnMut(&HeldTable<'_>) -> Result<T>) -> Result<T> {
        self.hold_then(look, Ok)
    }

    /// As [`Self::hold`], where `finish` goes on without the table's lock.
    pub fn hold_then<S, T>(
        &self,
        mut look: impl FnMut(&HeldTable<'_>) -> Result<S>,
        finish: impl FnMut(S) -> Result<T>,
    ) -> Result<T> {
        let start = |state: &TableState| {
            look(&HeldTable { episodes: state.episodes(), table: self, state })
        };
        self.read_then(Freshness::Recent, start, finish)
    }

    /// What each field takes in the last commit. `advance` gets the share that is done.
    pub fn footprint(&self, advance: Advance<'_>) -> Result<Footprint> {
        let (layout, source) = self.hold(|held| {
            let steps = held.state.steps();
            Ok((steps.rows().map(|rows| rows.layout.clone()), steps.source().cloned()))
        })?;
        let Some(layout) = layout else { return Ok(Footprint::default()) };
        Footprint::measure(&self.session.storage, (self.name(), &layout, source.as_ref()), advance)
            .at(|| self.place())
    }
}

impl HeldTable<'_> {
    pub fn schema(&self) -> Option<&Schema> {
        self.state.steps().schema()
    }

    pub fn capacity(&self) -> Option<u64> {
        self.state.settings().capacity
    }

    /// The fields that are mutable, or before the first write the names that were declared so.
    pub fn mutable_names(&self) -> Vec<String> {
        let declared = || self.state.settings().mutable.clone();
        self.state.steps().rows().map_or_else(declared, Rows::mutable_names)
    }

    pub fn declared_images(&self) -> &ImageFormats {
        &self.state.settings().images
    }

    pub fn own_attributes(&self) -> Result<Attributes> {
        self.state.steps().attributes.get()
    }

    /// The numbers of the fields that can be overwritten.
    pub fn mutable(&self) -> impl Iterator<Item = usize> {
        self.state.steps().rows().into_iter().flat_map(Rows::mutable)
    }

    /// Whether any write has come with next values.
    pub fn has_next_values(&self) -> bool {
        self.state.steps().rows().is_some_and(|rows| rows.next_was_given)
    }

    /// Fails if its steps are another file's.
    pub fn check_own_steps(&self) -> Result<()> {
        self.state.steps().check_own()
    }

    /// The numbers of the fields that are stored side by side, and so are best read together.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let columns =
            self.state.steps().rows().into_iter().flat_map(|rows| &rows.layout.steps.columns);
        columns.map(|column| column.fields.clone()).collect()
    }

    /// Where a read of one of the [`Self::groups`] from `step` on can stop at no extra cost.
    pub fn end_of_block(&self, group: usize, step: u64) -> Option<u64> {
        self.state.steps().rows()?.chunk_end(group, step)
    }

    pub fn id_of(&self, step: u64) -> u64 {
        self.table.shared.ids.id(self.episodes.step_ids.id_of(step))
    }

    #[inline]
    pub fn priority(&self, step: u64) -> f32 {
        self.state.index().priorities.of(step)
    }

    pub fn attributes(&self, episode: u64) -> Result<Attributes> {
        self.state.attributes(episode)
    }

    pub fn live(&self, steps: Range<u64>) -> Vec<u64> {
        steps.filter(|&step| self.episodes.is_live(step)).collect()
    }

    /// For reading these arrays, which may be next values, for as long as the schema stays.
    pub fn plan(&self, names: &[&str]) -> Result<Plan> {
        let rows = self.state.steps().rows().ok_or_else(|| error!(NotFound, "it has no fields"))?;
        Plan::stored(rows, Some(names), true)
    }

    /// As [`Self::plan`], where each encoded field comes as its items.
    pub fn plan_for_items(&self, names: &[&str]) -> Result<Plan> {
        self.plan(names).map(Plan::leaving_encoded)
    }

    /// Copies what is in memory. The rest needs no table, and so is best read once that is let go.
    pub fn start_reading<'p>(&self, plan: &'p Plan, live_steps: Vec<u64>) -> Result<Reading<'p>> {
        let started = match live_steps.is_empty() {
            true => None,
            false => self.table.shared.start_reading(self.state, plan, live_steps)?,
        };
        Ok(Reading { plan, started })
    }
}

pub struct Reading<'a> {
    plan: &'a Plan,
    started: Option<Unfinished>,
}

impl Reading<'_> {
    /// It may wait for the disk.
    pub fn finish(self) -> Result<Batch> {
        self.started.map_or(Ok(Batch::default()), |started| started.finish(self.plan))
    }
}
