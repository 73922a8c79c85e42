//! Reads the manifest of one of our own exports, which says what its container cannot.

use std::path::Path;

use engine::model::error::{Context, Result, bail, error};
use engine::model::{DType, Field};

use super::arrays::{Pick, Timing};
use super::arrow::TableFile;
use crate::import::block::{Ending, Final, Span};
use crate::import::containers::{Container, Hdf5, Npz};
use crate::import::source::Outline;
use crate::manifest::{ARRAY_KEY, METADATA_KEY, Manifest, ManifestField};

/// The arrays and columns that an export may have without listing them.
const UNLISTED: [&str; 9] = [
    ARRAY_KEY,
    "observations",
    "actions",
    "rewards",
    "terminals",
    "timeouts",
    "episode",
    "terminated",
    "truncated",
];

pub(super) fn manifest_in(file: &dyn Container) -> Result<Option<Manifest>> {
    if !file.has(ARRAY_KEY) {
        return Ok(None);
    }
    let array = file.values(ARRAY_KEY)?;
    let json = array.items().first().map_or(array.as_bytes(), Vec::as_slice);
    Manifest::parse(json).map(Some).at(|| format!("{ARRAY_KEY:?}"))
}

/// Whether `path` is an export as `d4rl`, `npz` or `parquet`. A manifest is copied along when a
/// user edits one, so it must also have the steps and the arrays that were written.
pub(crate) fn is_export(path: &Path, format: &str) -> bool {
    let of_arrays = |file: &dyn Container| {
        let manifest = manifest_in(file).ok()??;
        Some((manifest, file.rows_of("terminals").ok()?, file.names().to_vec()))
    };
    let of_table = |file: TableFile| {
        let schema = file.schema();
        let manifest = Manifest::parse(schema.metadata().get(METADATA_KEY)?.as_bytes()).ok()?;
        let keys = schema.fields().iter().map(|column| column.name().clone());
        Some((manifest, file.rows()?, keys.collect()))
    };
    let found = match format {
        "d4rl" => Hdf5::open(path, false).ok().and_then(|file| of_arrays(&file)),
        "npz" => Npz::open(path).ok().and_then(|file| of_arrays(&file)),
        _ => TableFile::open(path).ok().and_then(of_table),
    };
    found.is_some_and(|(Manifest { steps, fields, priority, .. }, rows, keys)| {
        let is_written = |key: &String| {
            UNLISTED.contains(&key.trim_matches('_'))
                || priority.as_ref() == Some(key)
                || fields.iter().any(|field| field.key == *key)
        };
        steps == rows && keys.iter().all(is_written)
    })
}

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
