//! A table of another replaydb database, as of its last commit.

use std::path::Path;
use std::sync::Arc;

use engine::model::limits::MAX_CHOSEN_EPISODES;
use engine::model::{Array, DType, Field, Result, bail};
use engine::seam::{Extract, ExtractBlock, ExtractEnding, ExtractPlace};
use engine::{Database, Selection};
use xxhash_rust::xxh3::xxh3_128;

use crate::fetch::OnDisk;
use crate::import::source::{
    Dataset, Ending, Final, Listing, Opened, OpenedPart, Part, SourceBlock, SourceColumn, Span,
};

const PRIORITY_KEY: &str = "(the steps' priorities)";
/// Each step is read once, so there is nothing to keep.
const CACHE_BYTES: usize = 0;

struct Table {
    extract: Extract,
    has_priorities: bool,
    _on_disk: OnDisk,
}

pub(super) fn open(path: &Path, listing: &mut Listing) -> Opened {
    let _on_disk = OnDisk::new(path)?;
    let db = Database::options().read_only(true).cache_bytes(CACHE_BYTES).open(path)?;
    let source = match (listing.options.source_table(), &db.tables()?[..]) {
        (Some(name), _) => db.table(&name)?,
        (None, [only]) => only.clone(),
        (None, all) => match all.iter().find(|table| table.name() == "default") {
            Some(default) => default.clone(),
            None => {
                let names = Vec::from_iter(all.iter().map(|table| table.name()));
                bail!(InvalidInput, "its tables are {names:?}; choose one with --from-table")
            }
        },
    };
    let mut episodes = listing.options.episodes();
    if episodes.as_ref().is_some_and(|ids| ids.len() > MAX_CHOSEN_EPISODES) {
        bail!(InvalidInput, "over {MAX_CHOSEN_EPISODES} episodes are chosen, which is the limit");
    }
    episodes.iter_mut().for_each(|ids| ids.sort_unstable());
    let selection = episodes.iter().cloned().fold(Selection::new(), Selection::episodes);
    let extract =
        Extract::new(&source, &selection, |field| listing.wants(&field.name, &field.name))?;
    if extract.steps == 0 {
        bail!(InvalidInput, "its table {:?} has no steps to import", source.name());
    }
    for own in &extract.fields {
        let field =
            Field { is_encoded: own.is_encoded, ..Field::new(&own.name, own.dtype, &own.shape) };
        let column = listing.add(SourceColumn::new(&own.name, field))?;
        (column.has_final, column.has_items) = (own.has_next && extract.has_finals, own.is_encoded);
    }
    let has_priorities = listing.options.choices.priority.is_none();
    if has_priorities {
        listing.add(SourceColumn::new(PRIORITY_KEY, Field::new(PRIORITY_KEY, DType::F32, &[])))?;
        listing.priority_key = Some(PRIORITY_KEY.into());
    }
    let chosen = episodes.map_or(0, |ids| xxh3_128(bytemuck::cast_slice(&ids)));
    listing.digest = Some((extract.table.stamp ^ chosen, db.disk_bytes()?));
    listing.files.clear();
    (listing.steps, listing.attributes) = (extract.steps, extract.table.held().own_attributes()?);
    listing.add_part("", extract.steps);
    Ok(Arc::new(Table { extract, has_priorities, _on_disk }))
}

impl Dataset for Table {
    fn part(self: Arc<Self>, _: usize, _: &Listing, _: usize) -> OpenedPart {
        Ok(Box::new((self, ExtractPlace::default())))
    }
}

impl Part for (Arc<Table>, ExtractPlace) {
    fn read(&mut self, _: usize) -> Result<(SourceBlock, bool)> {
        let (table, place) = self;
        let ExtractBlock { mut arrays, priorities, spans } = table.extract.read(place)?;
        if table.has_priorities {
            let array = arrays.push_mut(Array::try_zeroed_rows(DType::F32, priorities.len(), &[])?);
            array.bytes_mut().copy_from_slice(bytemuck::cast_slice(&priorities));
        }
        let span = |(rows, ending)| {
            let Some(ExtractEnding { end, has_final_row, clipped_at, attributes, .. }) = ending
            else {
                return Span::open(rows);
            };
            let final_values = if has_final_row { Final::FollowingRow } else { Final::Missing };
            let ending = Some(Ending { end, final_values, clipped_at, warning: None });
            Span { rows, ending, attributes }
        };
        let block = SourceBlock {
            rows: priorities.len(),
            arrays,
            spans: spans.into_iter().map(span).collect(),
        };
        Ok((block, table.extract.is_done(place)))
    }
}
