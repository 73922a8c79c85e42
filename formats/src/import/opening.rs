//! Which sources have their headers read, how many at once, and which stay open.

use std::collections::HashSet;
use std::sync::Arc;

use engine::model::{Context, Result};
use engine::seam::Workers;
use rayon::prelude::*;

use super::fingerprint::fingerprint;
use super::planned::Planned;
use super::readers::Location;
use super::source::{Listing, Options};
use crate::errors::in_order;
use crate::fetch::is_remote;

/// Later sources are closed after planning, and opened again when it is their turn.
const SOURCES_KEPT_OPEN: usize = 32;
/// Bounds the temporary disk. Besides these, only the first source stays open.
pub(super) const WHOLE_SOURCES_AT_ONCE: usize = 3;
/// Threads that read headers from servers, and so mostly wait.
pub(super) const THREADS_FOR_URLS: usize = 16;

/// Runs `work` on few enough threads, if each could fetch a whole file.
pub(super) fn sparing_disk<T: Send>(
    locations: &[Location],
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    if locations.len() == 1 || !locations.iter().any(Location::is_fetched_whole) {
        return work();
    }
    Workers::new(Some(WHOLE_SOURCES_AT_ONCE.min(rayon::current_num_threads())))?.run(work)
}

/// Of URLs, only as many are opened as the limit on episodes may need.
pub(super) fn open(
    locations: &[Location],
    mutable: &[String],
    options: &Arc<Options>,
) -> Result<Vec<Planned>> {
    let open = |number: usize| {
        let location = &locations[number];
        let source = Planned::new(location, mutable, options.clone());
        let mut source = source.at(|| location.path.display())?;
        let kept_open = if source.is_fetched_whole { 1 } else { SOURCES_KEPT_OPEN };
        source.dataset.take_if(|_| number >= kept_open);
        Ok(source)
    };
    let has_urls = || locations.iter().any(|location| is_remote(&location.path));
    let Some(limit) = options.choices.max_episodes.filter(|_| has_urls()) else {
        return in_order((0..locations.len()).into_par_iter().map(open));
    };
    let (mut sources, mut episodes, mut seen) = (Vec::new(), 0, HashSet::new());
    while sources.len() < locations.len() && (episodes < limit || sources.is_empty()) {
        // The first tells how many more are likely to be needed.
        let opened = sources.len() as u64;
        let more = (limit - episodes).saturating_mul(opened) / episodes.max(1);
        let end = opened.saturating_add(more.max(1)).min(locations.len() as u64);
        for source in in_order((sources.len()..end as usize).into_par_iter().map(open))? {
            // One that repeats another is skipped. A local one would take too long to tell.
            if is_remote(&source.location.path)
                && seen.insert(fingerprint(&source.listing, &|_| Ok(()))?)
            {
                episodes += fewest_episodes(&source.listing);
            }
            sources.push(source);
        }
    }
    Ok(sources)
}

fn fewest_episodes(listing: &Listing) -> u64 {
    // A single row may be only a final observation.
    let whole = listing.parts.iter().filter(|part| !part.runs_on && part.rows > 1).count() as u64;
    whole.max((listing.steps > 0).into())
}
