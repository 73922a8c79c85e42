//! The order in which to copy blobs, so that any beginning of the copy has whole episodes.

use super::blob::BlobKey;
use super::extents::{Extent, ExtentSet};
use super::records::{RowsRecord, TableRecord};

const ROUNDS: u64 = 256;

/// The keys that are `needed`, those of `tables` first.
pub(crate) fn in_order_of_steps(
    tables: &[TableRecord],
    needed: &ExtentSet,
) -> impl Iterator<Item = BlobKey> + use<> {
    let mut extents = Vec::new();
    for table in tables {
        let columns = || table.rows.iter().flat_map(RowsRecord::columns);
        extents.extend(table.events.bytes.extents());
        extents.extend(columns().flat_map(|column| &column.tail_log));
        let chunks = columns().map(|column| column.runs.iter().map(|run| run.blobs).collect());
        extents.extend(in_step(chunks.collect()));
    }
    let others = needed.without(&extents.iter().copied().collect());
    extents.extend(others.iter());
    extents.into_iter().flat_map(Extent::keys)
}

/// Parts of the columns, which all advance together, the shorter ones ahead.
fn in_step(mut columns: Vec<Vec<Extent>>) -> Vec<Extent> {
    let len = |column: &[Extent]| column.iter().map(|e| e.len()).fold(0, u64::saturating_add);
    columns.retain(|column| len(column) > 0);
    columns.sort_by_key(|column| len(column));
    let mut parts = Vec::new();
    for (number, column) in columns.iter().enumerate() {
        let (total, mut done) = (len(column), 0u64);
        let per_round = total.div_ceil(ROUNDS);
        for &Extent { series, start, end } in column {
            for start in (start..end).step_by(per_round as usize) {
                let part = Extent { series, start, end: end.min(start.saturating_add(per_round)) };
                parts.push((done.saturating_mul(ROUNDS) / total, number, part));
                done = done.saturating_add(part.len());
            }
        }
    }
    parts.sort_by_key(|&(round, column, _)| (round, column));
    parts.into_iter().map(|(_, _, part)| part).collect()
}
