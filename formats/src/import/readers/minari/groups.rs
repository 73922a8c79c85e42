//! Minari in HDF5: a group `episode_<i>` for each episode.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use engine::model::limits::{MAX_SOURCE_CHUNK_BYTES, MAX_VALUE_BYTES};
use engine::model::{Array, Attributes, Context, DType, Field, Result, bail};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::{FLAGS, has_final, image_field, is_required, name_of, order, own_attributes, spans};
use crate::containers::{ArrayEntry, ArrayFile, Container, RowReader};
use crate::errors::in_order;
use crate::import::readers::arrays::{ArrayGroup, Pick, Timing, assemble};
use crate::import::readers::exported;
use crate::import::source::{Final, Listing, Opened, Options};
use crate::manifest::{METADATA_KEY, Manifest, ManifestField};

/// `metadata` is null for a file that is not in a dataset's folder.
pub(crate) fn open(
    file: &ArrayFile,
    metadata: &Json,
    listing: &mut Listing,
    options: &Options,
) -> Opened {
    let mut ids: Vec<&str> =
        file.names().iter().filter_map(|name| name.get(..=name.find('/')?)).collect();
    ids.dedup();
    ids.retain(|id| id.starts_with("episode_"));
    alphanumeric_sort::sort_str_slice(&mut ids);
    let Some(first) = ids.first() else { bail!(InvalidInput, "it has no group \"episode_0\"") };
    let mut groups = in_order(ids.par_iter().map(|id| group(file, id)))?;

    let steps = groups.iter().map(|group| group.rows - 1).sum();
    let manifest =
        metadata.get(METADATA_KEY).map(|json| Manifest::parse(json.to_string().as_bytes()));
    if let Some(manifest) = exported::unless_edited(manifest.transpose()?, steps, listing) {
        return assemble(listing, as_exported(&manifest, &mut groups)?, groups, options);
    }
    let keys: BTreeSet<&str> = ids.iter().flat_map(|id| file.names_after(id)).collect();
    let mut keys: Vec<&str> = keys.into_iter().filter(|key| !FLAGS.contains(key)).collect();
    keys.sort_by(|a, b| order(a, b));
    let pick = |key: &str| {
        let entry = file.entry(&format!("{first}{key}")).ok();
        let is_short = entry.as_ref().and_then(|e| e.shape.first()) == Some(&(groups[0].rows - 1));
        let is_optional = !is_required(key);
        let has_final = if is_optional { !is_short } else { has_final(key) };
        let (name, timing) = (name_of(key), if has_final { Timing::Final } else { Timing::Short });
        let declared = entry.and_then(|entry| encoded_field(&name, entry));
        Pick { is_optional, declared, ..Pick::new(key, name, timing) }
    };
    let picks: Vec<Pick> = keys.into_iter().map(pick).collect();
    let encoded = picks.iter().filter(|pick| pick.declared.is_some()).map(|pick| pick.key.clone());
    let frames: ArrayFile =
        Arc::new(WithImageFiles { keys: encoded.collect(), file: file.clone() });
    groups.iter_mut().for_each(|group| group.container = frames.clone());
    assemble(listing, picks, groups, options)
}

fn group(file: &ArrayFile, id: &str) -> Result<ArrayGroup> {
    let mut group = ArrayGroup::new(file, id, &format!("{id}observations"))?;
    let steps = file.rows_of(&format!("{id}rewards"))?;
    if group.rows != steps + 1 {
        let (rows, key) = group.stored_rows;
        bail!(
            InvalidInput,
            "{key:?} has {rows} rows, but should have one more than the {steps} of \"{id}rewards\""
        );
    }
    let [terminations, truncations] = FLAGS.map(|flag| file.flags(&format!("{id}{flag}"), steps));
    let attributes = file.attributes(&group.name).and_then(|all| own_attributes(all, steps));
    group.spans = spans(&terminations?, &truncations?, &attributes.at(|| &group.name)?);
    Ok(group)
}

/// Gives the episodes the endings that the manifest states, and returns its arrays.
fn as_exported(manifest: &Manifest, groups: &mut [ArrayGroup]) -> Result<Vec<Pick>> {
    // A next value is the last row of its field's array.
    let shares_key =
        |field: &ManifestField| manifest.fields.iter().filter(|f| f.key == field.key).count() > 1;
    let timing = |key: &str, has_next| match has_final(key) {
        true if has_next => Timing::Final,
        true => Timing::Own,
        false => Timing::Short,
    };
    let mut picks: Vec<Pick> = Vec::new();
    for field in &manifest.fields {
        if picks.iter().all(|pick| pick.key != field.key) {
            picks.push(exported::pick(field, timing(&field.key, shares_key(field)))?);
        }
    }
    let has_finals = picks.iter().any(|pick| pick.timing == Timing::Final);
    picks.extend(manifest.priority.iter().map(|key| Pick::new(key, key, timing(key, false))));
    let (mut listed, mut steps) = (manifest.episodes.iter().peekable(), 0);
    for span in groups.iter_mut().flat_map(|group| &mut group.spans) {
        steps += span.rows.len() as u64;
        let (Some(ending), episode) = (&mut span.ending, listed.next_if(|e| e.end == steps)) else {
            continue;
        };
        span.attributes = episode.map_or(Ok(Attributes::new()), |episode| episode.attributes())?;
        if !has_finals || episode.is_some_and(|episode| episode.lacks_final) {
            ending.final_values = Final::Missing;
        }
    }
    Ok(picks)
}

/// The field, if the array's first row is an image file.
fn encoded_field(name: &str, entry: ArrayEntry) -> Option<Field> {
    let ArrayEntry { shape, rows: Ok((DType::Bytes, mut reader)) } = as_byte_strings(entry) else {
        return None;
    };
    let mut first =
        Array::try_zeroed_rows(DType::Bytes, 1, &[]).ok().filter(|_| shape.first() > Some(&0))?;
    reader.read(0, &mut first, 0..1).ok()?;
    image_field(name, first.row(0))
}

/// Where all of an episode's files have the same length, they are the rows of a matrix.
fn as_byte_strings(entry: ArrayEntry) -> ArrayEntry {
    match (&entry.shape[..], entry.rows) {
        (&[rows, width], Ok((DType::U8, reader)))
            if width <= MAX_VALUE_BYTES as u64
                && reader.chunk_bytes() <= MAX_SOURCE_CHUNK_BYTES =>
        {
            let matrix = Box::new(Matrix(reader, width as usize));
            ArrayEntry { shape: vec![rows], rows: Ok((DType::Bytes, matrix)) }
        }
        (_, rows) => ArrayEntry { shape: entry.shape, rows },
    }
}

struct Matrix(Box<dyn RowReader>, usize);

impl RowReader for Matrix {
    fn read(&mut self, start: u64, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let mut matrix = Array::try_zeroed_rows(DType::U8, rows.len(), &[self.1])?;
        self.0.read(start, &mut matrix, 0..rows.len())?;
        rows.enumerate().for_each(|(from, to)| out.set_row(to, matrix.row(from)));
        Ok(())
    }
}

/// The file, with the arrays of image files as byte strings in every episode.
struct WithImageFiles {
    file: ArrayFile,
    keys: Vec<String>,
}

impl Container for WithImageFiles {
    fn names(&self) -> &[String] {
        self.file.names()
    }

    fn open(&self, name: &str) -> Result<ArrayEntry> {
        let is_encoded =
            name.split_once('/').is_some_and(|(_, key)| self.keys.iter().any(|k| k == key));
        self.file.open(name).map(|entry| if is_encoded { as_byte_strings(entry) } else { entry })
    }
}
