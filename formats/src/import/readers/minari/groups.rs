//! Minari in HDF5: a group `episode_<i>` for each episode.

use std::collections::BTreeSet;

use engine::model::{Attributes, Context, Result, bail};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::{FLAGS, has_final, is_required, name_of, order, own_attributes, spans};
use crate::containers::ArrayFile;
use crate::errors::in_order;
use crate::import::readers::arrays::{ArrayGroup, Pick, Timing, assemble};
use crate::import::readers::exported;
use crate::import::readers::image_rows::encoded_field;
use crate::import::source::{Final, Listing, Opened};
use crate::manifest::{METADATA_KEY, Manifest, ManifestField};

/// `metadata` is null for a file that is not in a dataset's folder.
pub(crate) fn open(file: &ArrayFile, metadata: &Json, listing: &mut Listing) -> Opened {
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
        return assemble(listing, as_exported(&manifest, &mut groups)?, groups);
    }
    let keys: BTreeSet<&str> = ids.iter().flat_map(|id| file.names_after(id)).collect();
    let mut keys: Vec<&str> = keys.into_iter().filter(|key| !FLAGS.contains(key)).collect();
    keys.sort_by(|a, b| order(a, b));
    let pick = |key: &str| {
        let array = file.reader(&format!("{first}{key}")).ok();
        let is_short = array.as_ref().and_then(|a| a.shape.first()) == Some(&(groups[0].rows - 1));
        let is_optional = !is_required(key);
        let has_final = if is_optional { !is_short } else { has_final(key) };
        let (name, timing) = (name_of(key), if has_final { Timing::Final } else { Timing::Short });
        let declared = array.and_then(|array| encoded_field(&name, array));
        Pick { is_optional, declared, ..Pick::new(key, name, timing) }
    };
    assemble(listing, keys.into_iter().map(pick).collect(), groups)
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
    group.final_rows = vec![steps];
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
