//! Adding and dropping fields. No row that is stored is read or written for that.

use std::borrow::Cow;

use super::layout::{Layout, Packing};
use super::prepare::{conform, field_for};
use super::{Rows, new_column};
use crate::model::shape::is_ragged;
use crate::model::{Array, Context, Field, Result, Schema, Value, bail};
use crate::storage::column::{Column, NO_ROW, Purpose};
use crate::storage::store::records::RowsRecord;

/// A default is in its table's record, which every commit writes.
const MAX_DEFAULT_BYTES: usize = 64 << 10;

impl Rows {
    /// Whether they can catch up with `record`.
    pub fn has_fields_of(&self, record: &RowsRecord) -> bool {
        self.layout.to_records() == record.fields
    }

    /// Its column starts at `head`, and earlier steps have the default. Returns its number.
    pub fn add_field(&mut self, name: &str, default: &Value<'_>, head: u64) -> Result<usize> {
        let field = with_default(name, default)?;
        if self.schema().role(name).is_some() {
            bail!(InvalidInput, "it has {name:?} already; drop that first, or choose another name");
        }
        let number = self.schema().stored().len();
        let checked = Schema::new([self.schema().stored(), std::slice::from_ref(&field)].concat())?;
        if checked.stored().get(number) != Some(&field) {
            bail!(
                InvalidInput,
                "{name:?} would be an observation or part of a pair of next values, which the steps \
                 that it has do not have; choose another name"
            );
        }
        let unique = (self.storage.new_series() >> 1) as u32;
        self.rearrange(self.layout.with_field(field, unique), head);
        self.pending.change_fields(|values| values.push(Vec::new()));
        Ok(number)
    }

    /// Later fields get lower numbers.
    pub fn drop_field(&mut self, number: usize) {
        self.rearrange(self.layout.without_field(number), 0);
        self.pending.change_fields(|values| drop(values.remove(number)));
        self.overlays.retain(|overlay| overlay.number != number);
        self.overlays.iter_mut().for_each(|own| own.number -= usize::from(own.number > number));
    }

    fn rearrange(&mut self, layout: Layout, head: u64) {
        let arrange = |columns: &mut Vec<Column>, old: &Packing, new: &Packing| {
            let mut held = Vec::from_iter(old.columns.iter().zip(columns.drain(..)));
            for wanted in &new.columns {
                columns.push(match held.iter().position(|own| own.0.group == wanted.group) {
                    Some(position) => held.swap_remove(position).1,
                    None => new_column(&self.storage, Purpose::Table, (&layout, wanted), "")
                        .starting_at(head),
                });
            }
        };
        arrange(&mut self.steps, &self.layout.steps, &layout.steps);
        arrange(&mut self.finals, &self.layout.finals, &layout.finals);
        self.layout = layout;
    }

    /// Fills in those of `steps` that are older than their field, and returns the others in their
    /// places.
    pub(super) fn fill_defaults<'a>(
        &self,
        number: usize,
        steps: Cow<'a, [u64]>,
        out: &mut Array,
    ) -> Cow<'a, [u64]> {
        let (field, cell) = (&self.schema().stored()[number], self.layout.steps.cells[number]);
        let Some((value, cell)) = field.default_value().zip(cell) else { return steps };
        let (first, mut steps) = (self.steps[cell.column].rows().start, steps.into_owned());
        for (row, step) in steps.iter_mut().enumerate().filter(|(_, step)| **step < first) {
            out.set_row(row, &value);
            *step = NO_ROW;
        }
        steps.into()
    }
}

/// A ragged default comes as the only one of several steps' values.
fn with_default(name: &str, default: &Value<'_>) -> Result<Field> {
    let leading_axes = usize::from(is_ragged(&default.shape) && default.shape[0] == 1);
    let field = field_for(name, default, leading_axes);
    field.check()?;
    if !default.fills_its_shape() {
        bail!(InvalidInput, "the default of {name:?} has the wrong length for {field}");
    }
    let cells = conform(default, &field.shape, &field).at(|| format!("the default of {name:?}"))?;
    let (value, size) = (cells.row(0), field.dtype.size().unwrap_or(1));
    let element = value.get(..size).filter(|_| field.width().is_some());
    let pattern = element.filter(|&first| value.chunks(size).all(|other| other == first));
    let pattern = pattern.unwrap_or(value);
    if pattern.len() > MAX_DEFAULT_BYTES {
        bail!(
            InvalidInput,
            "the default of {name:?} has {} bytes; the limit is {MAX_DEFAULT_BYTES} unless all its \
             elements are equal",
            pattern.len()
        );
    }
    let default = Some(pattern.into());
    Ok(Field { default, ..field.clone() })
}
