//! Consecutive rows of a dataset, and which of them are steps of which episode.

use std::ops::Range;

use engine::model::{Array, Attributes, End, Result};

use super::SourceColumn;
use crate::values::rows_of_items;

pub(crate) const CUT: End = End { terminated: false, truncated: false };
pub(crate) const TRUNCATED: End = End { terminated: false, truncated: true };

/// Terminated, or else truncated.
pub(crate) fn terminated_if(terminated: bool) -> End {
    End { terminated, truncated: !terminated }
}

#[derive(Debug, Default)]
pub(crate) struct SourceBlock {
    pub rows: usize,
    /// One for each column of the listing, with `rows` rows.
    pub arrays: Vec<Array>,
    /// In order. A row outside them is not a step.
    pub spans: Vec<Span>,
}

/// Steps that join the open episode, or open one. Columns of flags may end episodes within them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Span {
    pub rows: Range<usize>,
    pub ending: Option<Ending>,
    /// For each episode that ends here.
    pub attributes: Attributes,
}

/// The end of the episode that has a span's last step.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ending {
    /// Beside the last step's own flags.
    pub end: End,
    pub final_values: Final,
    pub warning: Option<&'static str>,
    /// If it has lost its first steps, the position of the first that it has.
    pub clipped_at: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Final {
    /// In the `next_` columns, if there are any.
    #[default]
    AsGiven,
    /// In the row after the span, which is in the same block even if the span is then empty.
    FollowingRow,
    /// The `next_` columns only have fillers.
    Missing,
}

impl Span {
    pub fn open(rows: Range<usize>) -> Self {
        Self { rows, ending: None, attributes: Attributes::new() }
    }

    pub fn episode(rows: Range<usize>, end: End) -> Self {
        Self { ending: Some(Ending { end, ..Ending::default() }), ..Self::open(rows) }
    }

    /// An episode whose last row is not a step, but its final values.
    pub fn with_final_row(rows: Range<usize>, end: End) -> Self {
        let ending = Ending { end, final_values: Final::FollowingRow, ..Ending::default() };
        let steps = rows.start..rows.end.saturating_sub(1).max(rows.start);
        Self { ending: Some(ending), ..Self::open(steps) }
    }

    pub fn described(self, attributes: Attributes) -> Self {
        Self { attributes, ..self }
    }

    pub fn warned(mut self, warning: Option<&'static str>) -> Self {
        if let Some(ending) = &mut self.ending {
            ending.warning = warning;
        }
        self
    }

    /// The row after the last that it needs.
    fn reach(&self) -> usize {
        let has_final_row = |ending: &Ending| ending.final_values == Final::FollowingRow;
        self.rows.end + usize::from(self.ending.as_ref().is_some_and(has_final_row))
    }
}

/// What `spans` say about `rows`, counted from the first of those.
pub(crate) fn spans_within(spans: &[Span], rows: Range<usize>) -> Vec<Span> {
    let first = spans.partition_point(|span| span.reach() <= rows.start);
    let place = |row: usize| row.clamp(rows.start, rows.end) - rows.start;
    let clip = |span: &Span| Span {
        rows: place(span.rows.start)..place(span.rows.end),
        ending: span.ending.as_ref().filter(|_| span.reach() <= rows.end).cloned(),
        attributes: span.attributes.clone(),
    };
    spans[first..].iter().take_while(|span| span.rows.start < rows.end).map(clip).collect()
}

impl SourceBlock {
    pub fn copy_of(&self, rows: Range<usize>, columns: &[SourceColumn]) -> Result<Self> {
        let arrays =
            self.arrays.iter().zip(columns).map(|(array, column)| match column.has_items {
                true => rows_of_items(array, rows.clone(), &column.field),
                false => array.copy_of_rows(rows.clone()),
            });
        let (arrays, spans) = (arrays.collect::<Result<_>>()?, &self.spans);
        Ok(Self { rows: rows.len(), arrays, spans: spans_within(spans, rows) })
    }
}
