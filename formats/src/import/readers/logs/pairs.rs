//! A field and its next values are stored as one, so they get a shape and a type that hold both.

use std::collections::HashMap;

use engine::model::schema::NEXT_PREFIX;
use engine::model::{DType, Field};

use super::columns::LogPick;
use super::profile::common_type;
use crate::import::source::{Listing, SourceColumn};

pub(super) fn align(picks: &mut [LogPick], listing: &mut Listing) {
    let renamed = |column: &SourceColumn| listing.options.name_of(&column.key, &column.field.name);
    let numbers: HashMap<String, usize> = listing.columns.iter().map(renamed).zip(0..).collect();
    for (name, &next) in &numbers {
        let current = name.strip_prefix(NEXT_PREFIX).and_then(|name| numbers.get(name));
        let Some(&current) = current else { continue };
        for (own, other) in [(current, next), (next, current)] {
            let other = picks[other].field.clone();
            make_ragged_as(&mut picks[own], &other);
        }
        let dtype = shared_type(&picks[current].field, &picks[next].field, listing);
        for own in [current, next] {
            let LogPick { field, sources, .. } = &mut picks[own];
            field.dtype = dtype.unwrap_or(field.dtype);
            sources.iter_mut().for_each(|source| source.field.dtype = field.dtype);
            listing.columns[own].field = field.clone();
        }
    }
}

fn make_ragged_as(LogPick { field, sources, .. }: &mut LogPick, other: &Field) {
    let is_empty = field.shape.first() == Some(&0);
    if !other.is_ragged() || !(is_empty || field.shape.get(1..) == other.shape.get(1..)) {
        return;
    }
    field.shape.clone_from(&other.shape);
    field.dtype = if is_empty { other.dtype } else { field.dtype };
    for source in sources.iter_mut().filter(|source| !source.field.shape.is_empty()) {
        source.field.shape.clone_from(&field.shape);
    }
}

/// `None` if each keeps its own.
fn shared_type(current: &Field, next: &Field, listing: &Listing) -> Option<DType> {
    let is_written =
        listing.format != "parquet" && current.shape.is_empty() && next.shape.is_empty();
    match (current.dtype, next.dtype) {
        (DType::Text, _) | (_, DType::Text) => is_written.then_some(DType::Text),
        // Next values that were kept finer would differ from the following step's.
        (current, next) if current.is_float() => {
            (next.size().is_some() && !next.is_float()).then_some(current)
        }
        (current, next) => common_type(current, next),
    }
}
