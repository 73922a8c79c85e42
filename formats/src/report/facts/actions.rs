//! The first few dimensions of the actions, at chosen steps.

use engine::model::cast::widen;
use engine::model::schema::{ACTION, is_within};
use engine::model::{Field, Result};

use super::values::{FieldValues, Summary};
use super::view::{TableView, live_number, thinned};

const MOST_DIMENSIONS: usize = 12;
/// Of one episode. A step's value is read whole, however little of it is drawn.
const BUDGET_BYTES: usize = 16 << 20;

/// What every episode's plot has in common.
pub(crate) struct Actions {
    pub drawn: Vec<Dimension>,
    /// Also those that are not drawn.
    pub dimensions: u64,
    /// Whether dimensions that never change have made room for later ones.
    pub skips_constant: bool,
}

pub(crate) struct Dimension {
    pub field: Field,
    /// Among the field's elements, row by row.
    pub index: usize,
    /// The least and the greatest finite value that has been read, in any episode.
    pub range: Option<(f64, f64)>,
}

/// One episode's actions.
#[derive(Default)]
pub(crate) struct Trace {
    /// Those of the steps that were read, in their episode.
    pub positions: Vec<u32>,
    /// For each dimension that is drawn, a value for each position.
    pub lines: Vec<Vec<f64>>,
}

impl Actions {
    pub(super) fn of(values: &[FieldValues]) -> Self {
        let fields =
            Vec::from_iter(values.iter().filter_map(|FieldValues { field, summary, .. }| {
                let Summary::Numbers(numbers) = summary else { return None };
                let elements = field.width()? / field.dtype.size()?;
                let is_action = is_within(field.name(), ACTION) && !field.is_encoded;
                is_action.then_some((field, elements, &numbers.constant))
            }));
        let dimensions: usize = fields.iter().map(|(_, elements, _)| elements).sum();
        let constant: usize = fields.iter().map(|(.., constant)| constant.count).sum();
        // A robot's idle joints would take the room of those that move.
        let skips_constant = dimensions > MOST_DIMENSIONS && (1..dimensions).contains(&constant);
        let all = fields.iter().flat_map(|&(field, elements, constant)| {
            let is_constant = |index: &usize| constant.ranges.iter().any(|r| r.contains(index));
            let indexes =
                (0..elements).filter(move |index| !(skips_constant && is_constant(index)));
            indexes.map(|index| Dimension { field: field.clone(), index, range: None })
        });
        let drawn = all.take(MOST_DIMENSIONS).collect();
        Self { drawn, dimensions: dimensions as u64, skips_constant }
    }

    /// `step_ids` are of one episode.
    pub(super) fn trace(&mut self, view: &TableView<'_>, step_ids: &[u64]) -> Result<Trace> {
        let fields =
            self.drawn.chunk_by(|a, b| a.field.name == b.field.name).map(|own| &own[0].field);
        let Some(first) = fields.clone().next() else { return Ok(Trace::default()) };
        let names = Vec::from_iter(fields.clone().map(Field::name));
        let step_bytes: usize = fields.filter_map(Field::width).sum();
        let step_ids = thinned(step_ids, (BUDGET_BYTES / step_bytes.max(1)).max(1));
        let Some(plan) = view.hold(|held| held.plan(&names))? else { return Ok(Trace::default()) };
        let read = view.read(first, |held| {
            let all = held.episodes;
            let live = Vec::from_iter(step_ids.iter().filter_map(|&id| live_number(all, id)));
            let places = live.iter().map(|&step| all.place_of(step));
            let positions = places.map(|(episode, index)| all.position_at(episode, index));
            Ok((Vec::from_iter(positions), vec![held.start_reading(&plan, live)?]))
        })?;
        let Some((positions, batches)) = read else { return Ok(Trace::default()) };
        let mut lines = Vec::new();
        for Dimension { field, index, range } in &mut self.drawn {
            let Some(rows) = batches[0].get(field.name()) else { return Ok(Trace::default()) };
            let size = field.dtype.size().unwrap_or(1);
            let cells =
                (0..positions.len()).flat_map(|row| &rows.row(row)[*index * size..][..size]);
            let line = lines.push_mut(Vec::new());
            widen(&Vec::from_iter(cells.copied()), field.dtype, line);
            for &value in line.iter().filter(|value| value.is_finite()) {
                let (low, high) = range.unwrap_or((value, value));
                *range = Some((low.min(value), high.max(value)));
            }
        }
        Ok(Trace { positions, lines })
    }
}
