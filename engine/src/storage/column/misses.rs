//! Serving the rows of a batch that are not in the cache, and filling the cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

use super::directory::{Entry, Place};
use super::gather::Target;
use super::{Column, load};
use crate::model::{Context, Error, Result, error, memory};
use crate::storage::chunk::Chunk;

/// Decoded bytes held outside the budget while misses are served.
const MISS_WAVE_BYTES: usize = 4 << 20;
/// This many missing chunks in one call look like sampling, which will want the others too.
const MISSES_TO_START_FILLING: usize = 8;

struct Miss {
    place: Place,
    targets: Range<usize>,
    index: usize,
}

#[derive(Default)]
pub(super) struct Misses {
    all: Vec<Miss>,
    /// If there was no memory to note them all.
    failure: Option<Error>,
}

impl Misses {
    /// Row `index` of `targets` is to come from `place`.
    #[cold]
    pub fn note(&mut self, targets: &Range<usize>, index: usize, place: Place) {
        if self.failure.is_none() {
            let miss = Miss { place, targets: targets.clone(), index };
            self.failure = memory::push(&mut self.all, miss).err();
        }
    }
}

impl Column {
    pub(super) fn entry(&self, number: u64) -> Result<Entry> {
        let entry = self.directory.entries_from(number).next();
        entry.ok_or_else(|| error!(Corrupt, "chunk {number} is not in its column's directory"))
    }

    #[inline]
    pub(super) fn serve(&self, misses: Misses, targets: &mut [Target<'_>]) -> Result<()> {
        misses.failure.map_or(Ok(()), Err)?;
        if misses.all.is_empty() { Ok(()) } else { self.load_and_fill(misses.all, targets) }
    }

    #[cold]
    fn load_and_fill(&self, mut misses: Vec<Miss>, targets: &mut [Target<'_>]) -> Result<()> {
        let values = misses.iter().map(|miss| miss.targets.len() as u64).sum();
        self.storage.cache.misses.fetch_add(values, Relaxed);
        misses.sort_unstable_by_key(|miss| miss.place);
        let by_chunk: Vec<_> = misses.chunk_by(|a, b| a.place.chunk == b.place.chunk).collect();
        let chunk_bytes = self.width.map_or(super::ITEM_CHUNK_BYTES, |w| w * self.full_rows());
        let workers = &self.storage.workers;
        let snapshot = self.storage.store.snapshot()?;
        let fetch = |misses: &&[Miss]| {
            let entry = self.entry(misses[0].place.chunk)?;
            let (first, last) = (entry.first_row, entry.first_row + entry.rows as u64 - 1);
            let chunk =
                load(&snapshot, &entry, self.width).at(|| format!("rows {first} to {last}"));
            Ok((entry.number, chunk?))
        };
        for wave in by_chunk.chunks((MISS_WAVE_BYTES / chunk_bytes).max(workers.count())) {
            let chunks: Vec<(u64, Chunk)> = match wave {
                [only] => vec![fetch(only)?],
                _ => workers.run(|| wave.par_iter().map(fetch).collect::<Result<_>>())?,
            };
            for (misses, (_, chunk)) in wave.iter().zip(&chunks) {
                for miss in *misses {
                    let group = &mut targets[miss.targets.clone()];
                    group.iter_mut().for_each(|t| t.fill(miss.index, chunk, miss.place.row));
                }
            }
            self.shelf.settle(chunks.into_iter().map(|(number, c)| (number, Some(Arc::new(c)))));
        }
        if by_chunk.len() >= MISSES_TO_START_FILLING {
            self.fill_in_background(chunk_bytes);
        }
        Ok(())
    }

    /// Loads the other chunks for as long as they fit without evicting any.
    fn fill_in_background(&self, chunk_bytes: usize) {
        let has_room = self.storage.cache.has_room_for(MISS_WAVE_BYTES + chunk_bytes);
        if !has_room || self.shelf.is_filling.swap(true, Relaxed) {
            return;
        }
        let (storage, weak_shelf) = (self.storage.clone(), Arc::downgrade(&self.shelf));
        let (directory, width) = (self.directory.clone(), self.width);
        let fill = move || {
            for entry in directory.entries_from(0) {
                let Some(shelf) = weak_shelf.upgrade() else { return };
                if !storage.cache.has_room_for(chunk_bytes) {
                    break;
                }
                if shelf.read().contains(entry.number) {
                    continue;
                }
                let Ok(snapshot) = storage.store.snapshot() else { break };
                // The chunk may have been evicted since. If it is damaged, whoever needs it is told.
                if let Ok(chunk) = load(&snapshot, &entry, width) {
                    shelf.settle([(entry.number, Some(Arc::new(chunk)))]);
                }
            }
            if let Some(shelf) = weak_shelf.upgrade() {
                shelf.is_filling.store(false, Relaxed);
            }
        };
        // Without the thread the cache still fills, on demand.
        let _ = std::thread::Builder::new().name("replaydb-fill".into()).spawn(fill);
    }
}
