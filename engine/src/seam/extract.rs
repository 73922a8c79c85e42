//! Episodes of one commit of a table, in the form in which another table takes them.
//!
//! Each stretch becomes an episode. Its final values are in a row of their own after its steps, so
//! that no next value is read twice. Images and video stay encoded.

use std::ops::Range;

use super::frozen::FrozenTable;
use crate::handles::{Selection, Table, next_block_len};
use crate::index::Stretch;
use crate::model::schema::is_within;
use crate::model::{Array, Attributes, Context, End, Field, IdSet, Result, bail, image};
use crate::storage::NO_ROW;

pub struct Extract {
    pub table: FrozenTable,
    /// As the source stores them.
    pub fields: Vec<Field>,
    /// Whether any of them has been given next values.
    pub has_finals: bool,
    pub steps: u64,
    stretches: Vec<Stretch>,
}

/// How far reading has come.
#[derive(Default)]
pub struct ExtractPlace {
    stretch: usize,
    index: u32,
    block_len: usize,
}

#[derive(Default)]
pub struct ExtractBlock {
    /// One for each field.
    pub arrays: Vec<Array>,
    /// One for each row.
    pub priorities: Vec<f32>,
    /// The rows that are steps of one episode, and its ending if they are its last.
    pub spans: Vec<(Range<usize>, Option<ExtractEnding>)>,
}

pub struct ExtractEnding {
    pub steps: u64,
    pub end: End,
    /// Whether the following row has its final values.
    pub has_final_row: bool,
    /// If it has lost its first steps, the position of the first that it has.
    pub clipped_at: Option<u32>,
    pub attributes: Attributes,
}

impl Extract {
    /// Commits the source. Of the fields that are selected, it takes those that are `wanted`.
    pub fn new(
        source: &Table,
        selection: &Selection,
        wanted: impl Fn(&Field) -> bool,
    ) -> Result<Self> {
        source.database().commit()?;
        let table = FrozenTable::new(source).at(|| source.place())?;
        let (held, all) = (table.held(), table.held().episodes);
        let mut fields = held.schema().map_or(Vec::new(), |schema| schema.stored().to_vec());
        if let Some((names, schema)) = selection.fields.as_ref().zip(held.schema()) {
            // Flags and next values always come along.
            let is_implied = |name: &&String| {
                let next = fields.iter().filter(|field| field.has_next).map(Field::next);
                next.chain(schema.fields()[fields.len()..].to_vec())
                    .any(|f| is_within(&f.name, name))
            };
            let mut stored = names.iter().filter(|name| !is_implied(name));
            stored
                .try_for_each(|name| schema.numbers_within(name).map(drop))
                .at(|| source.place())?;
            fields.retain(|field| names.iter().any(|name| is_within(&field.name, name)));
        }
        fields.retain(wanted);
        if fields.is_empty() && held.schema().is_some() {
            bail!(InvalidInput, "{}: none of its fields has been chosen", source.place());
        }
        all.check_known(selection.episodes.as_ref()).at(|| source.place())?;
        let stretches: Vec<Stretch> = match &selection.episodes {
            Some(IdSet(ids)) => {
                let numbers = ids.iter().filter_map(|&id| all.live_number_of(id));
                numbers.flat_map(|number| all.stretches_at(number, 0..u32::MAX)).collect()
            }
            None => all.stretches().collect(),
        };
        let steps = stretches.iter().map(|stretch| u64::from(stretch.outline.len)).sum();
        let has_finals = held.has_next_values() && fields.iter().any(|field| field.has_next);
        Ok(Self { table, fields, has_finals, steps, stretches })
    }

    pub fn is_done(&self, place: &ExtractPlace) -> bool {
        place.stretch == self.stretches.len()
    }

    /// The next few megabytes.
    pub fn read(&self, place: &mut ExtractPlace) -> Result<ExtractBlock> {
        let (held, all) = (self.table.held(), self.table.held().episodes);
        let (mut block, mut steps, mut finals) = (ExtractBlock::default(), Vec::new(), Vec::new());
        let most = place.block_len.max(1);
        while let Some(stretch) = self.stretches.get(place.stretch).filter(|_| steps.len() < most) {
            let (first_row, len) = (steps.len(), stretch.outline.len);
            let end = len.min(place.index.saturating_add((most - first_row) as u32));
            let indexes = stretch.first + place.index..stretch.first + end;
            all.for_each_run(all.episode(stretch.episode), indexes, |run| steps.extend(run));
            let rows = first_row..steps.len();
            block.priorities.extend(steps[first_row..].iter().map(|&step| held.priority(step)));
            let ending = (end == len).then(|| self.ending_of(stretch)).transpose()?;
            if ending.as_ref().is_some_and(|ending| ending.has_final_row) {
                finals.push((rows.end, steps[rows.end - 1]));
                steps.push(NO_ROW);
                block.priorities.push(0.0);
            }
            (place.stretch, place.index) = (place.stretch + usize::from(end == len), end % len);
            block.spans.push((rows, ending));
        }
        block.arrays = self.arrays(&self.fields, &steps)?;
        if !finals.is_empty() {
            let next = Vec::from_iter(self.fields.iter().filter(|f| f.has_next).map(Field::next));
            let lasts = self.arrays(&next, &Vec::from_iter(finals.iter().map(|last| last.1)))?;
            let own = block.arrays.iter_mut().zip(&self.fields).filter(|pair| pair.1.has_next);
            for ((array, _), values) in own.zip(&lasts) {
                finals
                    .iter()
                    .enumerate()
                    .for_each(|(n, last)| array.set_row(last.0, values.row(n)));
            }
        }
        // Frames that are still pixels read as the files that they will become.
        for (array, field) in block.arrays.iter_mut().zip(&self.fields) {
            for item in array.items_mut() {
                image::file_for(item, field)?.into_iter().for_each(|file| *item = file);
            }
        }
        place.block_len = next_block_len(steps.len(), block.arrays.iter().map(Array::size).sum());
        Ok(block)
    }

    fn ending_of(
        &self,
        Stretch { episode, first, outline, .. }: &Stretch,
    ) -> Result<ExtractEnding> {
        let held = self.table.held();
        Ok(ExtractEnding {
            steps: outline.len.into(),
            end: outline.end.unwrap_or_default(),
            has_final_row: outline.has_next && self.has_finals,
            clipped_at: outline.is_clipped.then(|| held.episodes.position_at(*episode, *first)),
            attributes: held.attributes(*episode)?,
        })
    }

    fn arrays(&self, fields: &[Field], steps: &[u64]) -> Result<Vec<Array>> {
        let names = Vec::from_iter(fields.iter().map(Field::name));
        let plan = self.table.held().plan_for_items(&names)?;
        let mut batch = self.table.read(&plan, steps)?;
        let named = batch.drain().filter(|(name, _)| names.contains(name));
        Ok(named.map(|(_, array)| array).collect())
    }
}
