//! Reads the manifest of one of our own exports, which says what its container cannot.

use super::arrays::{Pick, Timing};
use crate::data::{DType, Field};
use crate::error::{Result, bail, error};
use crate::import::block::{Ending, Final, Span};
use crate::import::source::Outline;
use crate::manifest::{Manifest, ManifestField};

/// `None`, with a warning, if the steps are no longer those that were exported.
pub(super) fn unless_edited(
    manifest: Manifest,
    steps: u64,
    outline: &mut Outline,
) -> Option<Manifest> {
    if manifest.steps != steps {
        let exported = manifest.steps;
        outline.warnings.push(format!(
            "it was exported with {exported} steps and has {steps}, so its manifest is ignored"
        ));
        return None;
    }
    outline.priority_key.clone_from(&manifest.priority);
    Some(manifest)
}

pub(super) fn field(listed: &ManifestField) -> Result<Field> {
    let dtype = DType::from_name(&listed.dtype);
    let dtype = dtype.ok_or_else(|| {
        error!(InvalidInput, "its manifest has the unknown type {:?}", listed.dtype)
    })?;
    Ok(Field::new(&*listed.name, dtype, &listed.shape))
}

pub(super) fn pick(listed: &ManifestField, timing: Timing) -> Result<Pick> {
    Ok(Pick { declared: Some(field(listed)?), ..Pick::new(&listed.key, &*listed.name, timing) })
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
