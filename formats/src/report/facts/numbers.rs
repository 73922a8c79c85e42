//! What is worth knowing of a tensor field: its range, and what is not finite or never changes.

use std::mem::take;
use std::ops::Range;

use engine::model::cast::widen;
use engine::model::shape::entry_bytes;
use engine::model::{Array, DType, Field, Result, memory};

use crate::report::moments::Moments;
use crate::values::is_blank;

const ELEMENTS_AT_ONCE: usize = 4096;
const MOST_LISTED_RANGES: usize = 8;

#[derive(Default)]
pub(crate) struct NumberSummary {
    /// Of all elements together.
    pub moments: Moments,
    /// The id of the first step with an element that is not finite.
    pub first_not_finite: Option<u64>,
    pub not_finite: ElementSet,
    /// A ragged value counts as one element.
    pub constant: ElementSet,
    /// For a ragged field, the lengths of the side that varies.
    pub lengths: Option<Moments>,
    /// Until it is finished: for each element, whether it has been NaN or infinite.
    was_not_finite: Vec<u8>,
    first_row: Vec<u8>,
    /// The bits that have differed from the first row's. Floats would confuse large integers.
    changed: Vec<u8>,
}

/// Some of a field's elements, numbered row by row.
#[derive(Default)]
pub(crate) struct ElementSet {
    pub count: usize,
    /// The first few.
    pub ranges: Vec<Range<usize>>,
}

impl ElementSet {
    fn push(&mut self, element: usize) {
        self.count += 1;
        let has_room = self.ranges.len() < MOST_LISTED_RANGES;
        match self.ranges.last_mut() {
            Some(last) if last.end == element => last.end += 1,
            _ if has_room => self.ranges.push(element..element + 1),
            _ => {}
        }
    }
}

impl NumberSummary {
    pub(super) fn new(field: &Field) -> Result<Self> {
        let Some(width) = field.width() else {
            return Ok(Self { lengths: Some(Moments::default()), ..Self::default() });
        };
        let was_not_finite = memory::zeroed(field.shape.iter().product())?;
        let (first_row, changed) = (memory::zeroed(width)?, memory::zeroed(width)?);
        Ok(Self { was_not_finite, first_row, changed, ..Self::default() })
    }

    /// Ragged steps have no elements in common, so they are only compared whole.
    fn add_ragged(&mut self, rows: &Array, ids: &[u64]) {
        let (dtype, mut numbers) = (rows.dtype(), Vec::new());
        let lengths = self.lengths.get_or_insert_default();
        if lengths.count() == 0 {
            self.first_row = rows.row(0).into();
            self.constant.push(0);
        }
        let entry_bytes = entry_bytes(dtype, rows.shape()).unwrap_or(1);
        let length = |item: &Vec<u8>| (item.len() / entry_bytes) as f64;
        lengths.add(&Vec::from_iter(rows.items().iter().map(length)));
        for (item, &id) in rows.items().iter().zip(ids) {
            for part in item.chunks(ELEMENTS_AT_ONCE * dtype.size().unwrap_or(1)) {
                widen(part, dtype, &mut numbers);
                self.moments.add(&numbers);
            }
            if self.moments.not_finite() > 0 {
                self.first_not_finite.get_or_insert(id);
            }
            if self.first_not_finite.is_some() || *item != self.first_row {
                self.constant = ElementSet::default();
            }
        }
    }

    /// `rows` are those of the steps `ids`.
    pub(super) fn add(&mut self, rows: &Array, ids: &[u64]) {
        if self.lengths.is_some() {
            return self.add_ragged(rows, ids);
        }
        if self.moments.count() == 0 {
            self.first_row.copy_from_slice(rows.row(0));
        }
        for row in rows.as_bytes().chunks_exact(self.first_row.len()) {
            for ((changed, first), byte) in self.changed.iter_mut().zip(&self.first_row).zip(row) {
                *changed |= first ^ byte;
            }
        }
        let (elements, mut numbers) = (self.was_not_finite.len(), Vec::new());
        let parts = rows.as_bytes().chunks(ELEMENTS_AT_ONCE * rows.dtype().size().unwrap_or(1));
        for (part, first) in parts.zip((0..).step_by(ELEMENTS_AT_ONCE)) {
            widen(part, rows.dtype(), &mut numbers);
            let known = self.moments.not_finite();
            self.moments.add(&numbers);
            if self.moments.not_finite() > known {
                for (index, _) in (first..).zip(&numbers).filter(|(_, x)| !x.is_finite()) {
                    self.first_not_finite.get_or_insert(ids[index / elements]);
                    self.was_not_finite[index % elements] = 1;
                }
            }
        }
    }

    pub(super) fn finish(&mut self, dtype: DType) {
        let work = [&mut self.was_not_finite, &mut self.first_row, &mut self.changed];
        let ([was_not_finite, row, changed], size) = (work.map(take), dtype.size().unwrap_or(1));
        // Zero is zero, whatever its sign.
        let is_zero = |float: &[u8]| matches!(float, [rest @ .., 0 | 0x80] if is_blank(rest));
        for (element, (first, changed)) in row.chunks(size).zip(changed.chunks(size)).enumerate() {
            if was_not_finite[element] != 0 {
                self.not_finite.push(element);
            } else if is_blank(changed) || (dtype.is_float() && is_zero(first) && is_zero(changed))
            {
                self.constant.push(element);
            }
        }
    }
}
