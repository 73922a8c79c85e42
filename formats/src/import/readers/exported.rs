//! Reads the manifest of one of our own exports, which says what its container cannot.

use engine::model::{Result, bail};

use super::arrays::{Pick, Timing};
use crate::import::source::{Ending, Final, Listing, Span};
use crate::manifest::{Manifest, ManifestField};

/// `None`, with a warning, if the steps are no longer those that were exported.
pub(super) fn unless_edited(
    manifest: Option<Manifest>,
    steps: u64,
    listing: &mut Listing,
) -> Option<Manifest> {
    let exported = manifest.as_ref()?.steps;
    if exported != steps {
        listing.warnings.push(format!(
            "it was exported with {exported} steps and has {steps}, so its manifest is ignored"
        ));
        return None;
    }
    manifest.inspect(|manifest| listing.priority_key.clone_from(&manifest.priority))
}

pub(super) fn pick(listed: &ManifestField, timing: Timing) -> Result<Pick> {
    Ok(Pick { declared: Some(listed.field()?), ..Pick::new(&listed.key, &*listed.name, timing) })
}

/// For rows whose own flags end the episodes.
pub(super) fn spans(manifest: &Manifest) -> Result<Vec<Span>> {
    let (mut spans, mut start) = (Vec::new(), 0);
    for episode in &manifest.episodes {
        if !(start as u64 + 1..=manifest.steps).contains(&episode.end) {
            bail!(InvalidInput, "its manifest has an episode that ends at {}", episode.end);
        }
        let final_values = if episode.lacks_final { Final::Missing } else { Final::AsGiven };
        let ending = Some(Ending { final_values, ..Ending::default() });
        let last = episode.end as usize - 1;
        spans.push(Span::open(start..last));
        spans.push(Span { rows: last..last + 1, ending, attributes: episode.attributes()? });
        start = last + 1;
    }
    spans.push(Span::open(start..manifest.steps as usize));
    Ok(spans)
}
