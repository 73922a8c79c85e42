//! Arrays in no named format. They are read by the names that logs have, and by their shapes.

mod axes;
mod ends;
mod groups;
mod keys;

pub(super) use ends::Stretches;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use engine::model::schema::NEXT_PREFIX;
use engine::model::{Attributes, Result, bail};
use rayon::prelude::*;

use super::arrays::{ArrayGroup, Pick, Timing, assemble};
use super::image_rows::encoded_field;
use super::names::Meaning::{self, NextObservation, Observation};
use super::names::{Cue, NO_ENDS};
use crate::containers::ArrayFile;
use crate::errors::in_order;
use crate::import::source::{Axes, CUT, Ending, Final, LastRow, Listing, Opened, Options, Span};
use axes::Grid;
use ends::{BOUNDS, Ends, Episode};
use keys::{Keys, Value};

pub(super) const ALL_TRUNCATED: &str = "it does not say how episodes ended, so all are truncated";
const ONE_EPISODE: &str = "a group or file that is named as an episode is one, whatever its flags; \
    --axes step divides it at them";
const EARLY_FLAG: &str = "an episode has a flag before its last step, which ends nothing; --rename \
    OLD=success keeps such a flag as a field";
const FINAL_ROWS: &str = "a row more than there are steps holds an episode's final values";
const LAST_FINAL_ONLY: &str = "only the last episode of a run has a row of final values";
const REVERSED: &str = "ALOHA's frames have their channels in OpenCV's order, as its own loader \
    gives them; --format arrays reads them as a viewer shows the files";

/// What a named format adds to the names and shapes.
#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    is_one_episode: bool,
    has_reversed_channels: bool,
    not_per_step: &'static [&'static str],
}

impl Layout {
    pub const ALOHA: Self =
        Self { is_one_episode: true, has_reversed_channels: true, not_per_step: &["compress_len"] };
    pub const SB_EXPERT: Self = Self {
        is_one_episode: false,
        has_reversed_channels: false,
        not_per_step: &["episode_returns"],
    };

    pub fn of_file(path: &Path) -> Self {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        Self { is_one_episode: groups::is_episode_name(&stem), ..Self::default() }
    }
}

/// One group, once its episodes are known.
struct Reading {
    group: ArrayGroup,
    steps: u64,
    notes: Vec<&'static str>,
}

struct Source<'a> {
    file: &'a ArrayFile,
    keys: &'a Keys,
    options: &'a Options,
    layout: Layout,
    has_many_groups: bool,
}

pub(super) fn open(file: &ArrayFile, layout: Layout, listing: &mut Listing) -> Opened {
    let ids = groups::find(&**file, listing)?;
    let (keys, options) = (&Keys::new(&**file, &ids, listing)?, &listing.options.clone());
    let source = Source { file, keys, options, layout, has_many_groups: ids.len() > 1 };
    let readings = in_order(ids.par_iter().map(|id| source.read(id)))?;
    for note in readings.iter().flat_map(|reading| &reading.notes) {
        listing.note_if(!listing.notes.iter().any(|known| known == note), note);
    }
    let mut picks = Vec::new();
    for value in keys.values.iter().filter(|value| !BOUNDS.contains(&&*value.key)) {
        match layout.not_per_step.contains(&&*value.key) {
            true => listing.leave_out(&value.key, "not per step"),
            false => picks.push(source.pick(value, &readings[0])),
        }
    }
    listing.note_if(picks.iter().any(|pick| pick.has_reversed_channels), REVERSED);
    let groups = readings.into_iter().map(|reading| reading.group).collect();
    let dataset = assemble(listing, picks, groups)?;
    // An episode's number may be a scalar.
    let columns = &listing.columns;
    listing.episode_key.take_if(|key| columns.iter().all(|column| column.key != *key));
    Ok(dataset)
}

impl Source<'_> {
    fn read(&self, id: &str) -> Result<Reading> {
        let Self { file, keys, options, .. } = *self;
        let (given, mut notes) = (options.axes(), Vec::new());
        let grid = match Grid::of(file, id, keys, given)? {
            Some(grid) => Some((given.map_or_else(|| grid.infer(), Ok)?, grid)),
            None => None,
        };
        let lines = grid.as_ref().map(|(axes, grid)| grid.lines(*axes));
        let line_steps = lines.as_ref().map(|lines| lines.steps as usize);
        let merged = lines.map_or(file.clone(), |lines| Arc::new(lines));
        let mut group = ArrayGroup::new(&merged, id, &format!("{id}{}", keys.measure))?;
        let steps = group.rows as usize;
        let ends = Ends::new(&merged, id, keys, steps, options.step_limit())?;
        let stretches = match &grid {
            Some((axes, grid)) => {
                notes.extend(given.is_none().then(|| axes::reading(*axes)));
                grid.stretches(*axes, &merged, &ends.flags)?
            }
            None => self.stretches(&group, &ends, &mut notes)?,
        };
        if ends.are_unknown() {
            notes.push(if stretches.are_episodes { ALL_TRUNCATED } else { NO_ENDS });
        }
        let episodes = ends.divide(&stretches)?;
        let finals = self.place_finals(&mut group, &episodes, line_steps)?;
        let has_finals = !finals.is_empty() && !self.has_next_values();
        notes.extend(has_finals.then_some(FINAL_ROWS));
        notes.extend((has_finals && finals.len() < episodes.len()).then_some(LAST_FINAL_ONLY));
        let attributes = self.attributes(&group, episodes.len())?;
        let drops_last = finals.is_empty() && self.takes_last_row_as_final();
        let span = |(number, episode): (usize, &Episode)| {
            let Episode { steps: Range { start, end: stop }, end, has_early_flag } = *episode;
            let shift = finals.partition_point(|&step| step <= start && step < steps);
            let is_followed = episodes.get(number + 1).is_some_and(|next| next.steps.start == stop);
            let final_values = match () {
                () if drops_last => Final::FollowingRow,
                () if !has_finals => Final::AsGiven,
                () if is_followed && finals.binary_search(&stop).is_err() => Final::Missing,
                () => Final::FollowingRow,
            };
            let rows = start + shift..(stop - usize::from(drops_last && start < stop)) + shift;
            let warning = has_early_flag.then_some(EARLY_FLAG);
            let ending = Some(Ending { end, final_values, warning, clipped_at: None });
            Span { rows, ending, attributes: attributes.clone() }
        };
        group.spans = episodes.iter().enumerate().map(span).collect();
        Ok(Reading { group, steps: steps as u64, notes })
    }

    /// For arrays with one leading axis.
    fn stretches(
        &self,
        group: &ArrayGroup,
        ends: &Ends,
        notes: &mut Vec<&'static str>,
    ) -> Result<Stretches> {
        let is_bound = |value: &&Value| BOUNDS.contains(&&*value.key) && !value.is_excluded;
        let is_divided = self.options.choices.axes == Some(Axes::Step) && !ends.flags.is_empty();
        if let Some(Value { key, .. }) = self.keys.values.iter().find(is_bound) {
            let path = format!("{}{key}", group.id);
            let bounded = Stretches::bounded(self.file, &path, group.rows as usize)?;
            return Ok(Stretches { are_episodes: !is_divided, ..bounded });
        }
        let is_named = match &*group.name {
            "" => self.layout.is_one_episode,
            name => groups::is_episode_name(name),
        };
        let has_early_flag = ends.flags.iter().rev().skip(1).any(|&end| end != CUT);
        notes.extend((is_named && has_early_flag && !is_divided).then_some(ONE_EPISODE));
        let are_episodes =
            (is_named && !is_divided) || (self.has_many_groups && ends.are_unknown());
        Ok(Stretches { rows: vec![group.all_rows()], are_episodes })
    }

    fn has_next_values(&self) -> bool {
        self.keys.of(NextObservation).next().is_some()
    }

    fn takes_last_row_as_final(&self) -> bool {
        !self.has_next_values() && self.options.last_row() == Some(LastRow::Final)
    }

    /// Lengthens the group by the rows of final values that some of its arrays have, and returns
    /// the number of steps before each.
    fn place_finals(
        &self,
        group: &mut ArrayGroup,
        episodes: &[Episode],
        line_steps: Option<usize>,
    ) -> Result<Vec<usize>> {
        let (steps, measure) = (group.rows as usize, group.stored_rows.1.clone());
        for Value { key, role, .. } in self.keys.values.iter().filter(|v| self.may_have_final(v)) {
            let path = format!("{}{key}", group.id);
            let Ok(rows) = group.container.rows_of(&path) else { continue };
            let finals: Vec<usize> = match ((rows as usize).checked_sub(steps), line_steps) {
                (Some(0), _) => continue,
                (Some(more), Some(length)) => (1..=more).map(|line| line * length).collect(),
                (Some(1), _) => vec![steps],
                (Some(more), _) if more == episodes.len() => {
                    episodes.iter().map(|episode| episode.steps.end).collect()
                }
                _ if *role != Some(Observation) => continue,
                _ => bail!(
                    InvalidInput,
                    "{path:?} has {rows} rows, but {measure:?} has {steps}; it should have as many, \
                     one more, or one more for each of the {} episodes",
                    episodes.len()
                ),
            };
            group.final_rows = (0..).zip(&finals).map(|(before, &s)| before + s as u64).collect();
            (group.rows, group.stored_rows) = (rows, (rows, path));
            return Ok(finals);
        }
        Ok(Vec::new())
    }

    fn may_have_final(&self, value: &Value) -> bool {
        let is_other = [&BOUNDS[..], self.layout.not_per_step].concat().contains(&&*value.key);
        matches!(value.role, None | Some(Observation)) && !value.is_excluded && !is_other
    }

    /// Those of a file describe its episode if it has only one.
    fn attributes(&self, group: &ArrayGroup, episodes: usize) -> Result<Attributes> {
        if !self.has_many_groups && episodes > 1 {
            return Ok(Attributes::new());
        }
        let mut attributes = self.file.attributes(&group.name)?;
        attributes.extend((!group.name.is_empty()).then(|| ("group".into(), (*group.name).into())));
        Ok(attributes)
    }

    fn pick(&self, value: &Value, first: &Reading) -> Pick {
        let Reading { group, steps, .. } = first;
        let array = group.container.reader(&format!("{}{}", group.id, value.key)).ok();
        let is_long = array.as_ref().and_then(|array| array.shape.first()) > Some(steps);
        let timing = match group.final_rows.is_empty() {
            true if value.role == Some(Observation) && self.takes_last_row_as_final() => {
                Timing::Final
            }
            true => Timing::Own,
            false if !is_long || !self.may_have_final(value) => Timing::Short,
            false if self.has_next_values() => Timing::Own,
            false => Timing::Final,
        };
        let is_wanted = self.options.wants(&value.key, &value.name)
            || (value.name.starts_with(NEXT_PREFIX) && !value.is_excluded);
        let declared = array.filter(|_| is_wanted).and_then(|own| encoded_field(&value.name, own));
        let is_colour = declared.as_ref().is_some_and(|field| field.shape.get(2) == Some(&3));
        let is_named = value.cue == Some(Cue::Episode) && self.options.episode_column().is_some();
        Pick {
            is_optional: !value.role.is_some_and(Meaning::is_value) && !is_named,
            has_reversed_channels: is_colour && self.layout.has_reversed_channels,
            declared,
            ..Pick::new(&value.key, &*value.name, timing)
        }
    }
}
