//! Reading chunks whole: those that are compressed, those whose rows have failed their checks, and
//! those that the cache is to have.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

use super::fetch::{Request, Wanted};
use super::load;
use crate::model::{Array, Context, Result};
use crate::storage::chunk::{Chunk, StoredForm};
use crate::storage::shared::Storage;
use crate::storage::store::{Location, Snapshot};

/// Decoded bytes held outside the budget while misses are served.
const WAVE_BYTES: usize = 4 << 20;
/// This many misses in one call look like sampling, which will want the other chunks too.
const MISSES_TO_START_FILLING: usize = 8;

impl Wanted {
    /// Those of `requests` that are for one chunk are next to each other.
    pub(super) fn load_whole(
        &self,
        requests: &[Request],
        (storage, snapshot, commit): (&Storage, &Snapshot<'_>, u64),
        arrays: &mut [Array],
    ) -> Result<()> {
        let first_miss = |request: &Request| &self.misses[request.misses.start];
        let place = |request: &Request| self.directory.locate(first_miss(request).row);
        let by_chunk: Vec<_> = requests.chunk_by(|a, b| place(a).chunk == place(b).chunk).collect();
        let fetch = |requests: &&[Request]| {
            let entry = self.directory.listed(place(&requests[0]).chunk)?;
            let (first, last) = (entry.first_row, entry.first_row + entry.rows as u64 - 1);
            load(snapshot, &entry, self.width)
                .at(|| format!("{}: rows {first} to {last}", self.name))
        };
        let rows = self.directory.listed(place(&requests[0]).chunk)?.rows;
        let chunk_bytes = self.width.map_or(super::items::ITEM_CHUNK_BYTES, |width| width * rows);
        for wave in by_chunk.chunks((WAVE_BYTES / chunk_bytes).max(storage.workers.count())) {
            let chunks: Vec<Chunk> = match wave {
                [only] => vec![fetch(only)?],
                _ => storage.workers.run(|| wave.par_iter().map(fetch).collect::<Result<_>>())?,
            };
            storage.check_not_blanked_since(commit)?;
            for (requests, chunk) in wave.iter().zip(chunks) {
                for request in *requests {
                    let row = place(request).row;
                    for later in 0..first_miss(request).count as usize {
                        self.for_each_cell(
                            (&request.misses, later),
                            arrays,
                            |output, array, index| match self.width {
                                Some(_) => chunk.copy_row(
                                    row + later,
                                    output.offset,
                                    output.cell(array, index),
                                ),
                                None => chunk.copy_item(row + later, (array, index)),
                            },
                        );
                    }
                }
                let number = place(&requests[0]).chunk;
                // Its location may be out of date, since a compaction moves blobs.
                self.shelf.note_locations([(number, (Location::UNKNOWN, chunk.memory()))]);
                if self.is_dear(first_miss(&requests[0]).location) {
                    self.shelf.settle([(number, Some(chunk.into()))]);
                }
            }
        }
        Ok(())
    }

    fn is_dear(&self, location: Location) -> bool {
        StoredForm::of(location.encoding(), self.width) == StoredForm::Whole
    }

    /// Has a thread load the other chunks for as long as they fit without evicting any.
    pub(super) fn fill_cache(&self, storage: &Arc<Storage>, commit: u64) {
        let is_dear = self.is_dear(self.misses[0].location);
        let is_worthwhile =
            is_dear || (!self.has_images && self.shelf.is_worth_copying(self.directory.chunks()));
        if self.misses.len() < MISSES_TO_START_FILLING
            || !(is_worthwhile && self.shelf.has_room_for_one(is_dear))
            || self.shelf.is_filling.swap(true, Relaxed)
        {
            return;
        }
        let (storage, weak_shelf) = (storage.clone(), Arc::downgrade(&self.shelf));
        let (directory, width) = (self.directory.clone(), self.width);
        let fill = move || {
            for entry in directory.entries_from(0) {
                let Some(shelf) = weak_shelf.upgrade() else { return };
                if !shelf.has_room_for_one(is_dear) {
                    break;
                }
                if shelf.read().contains(entry.number) {
                    continue;
                }
                let Ok(pin) = storage.store.pin() else { break };
                // The chunk may have been evicted since. If it is damaged, whoever needs it is told.
                if let Ok(chunk) = load(&pin.within(&storage.store), &entry, width) {
                    if storage.check_not_blanked_since(commit).is_err() {
                        break;
                    }
                    shelf.settle([(entry.number, Some(Arc::new(chunk)))]);
                }
            }
            if let Some(shelf) = weak_shelf.upgrade() {
                shelf.is_filling.store(false, Relaxed);
            }
        };
        // Without the thread, rows still come from the file.
        let _ = std::thread::Builder::new().name("replaydb-fill".into()).spawn(fill);
    }
}
