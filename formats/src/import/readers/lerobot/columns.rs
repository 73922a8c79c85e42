//! The fields that a table's columns become.

use std::path::Path;

use engine::model::schema::is_within;
use engine::model::{Context, Field, Result, bail, image};
use serde_json::Value as Json;

use super::depth::{DepthFiles, is_tiff};
use super::frames::ReadFrom;
use super::meta::EPISODE_INDEX;
use crate::containers::arrow::{self, TableFile};
use crate::import::source::{Listing, SourceColumn};
use crate::lerobot::name_of;

type Sourced = (SourceColumn, ReadFrom);

/// The wanted columns of a table, and the keys of all.
pub(super) fn of_table(
    path: &Path,
    features: &serde_json::Map<String, Json>,
    listing: &mut Listing,
) -> Result<(Vec<Sourced>, Vec<String>)> {
    let (file, mut columns) = (TableFile::open(path)?, Vec::new());
    let leaves = file.keys();
    // An image is a struct of its file's bytes and path.
    let is_beside_image = |leaf: &String| {
        let bytes = leaf.rsplit_once('/').map(|(key, _)| format!("{key}/bytes"));
        bytes.is_some_and(|bytes| bytes != *leaf && leaves.contains(&bytes))
    };
    let mut wanted = Vec::new();
    for leaf in leaves.iter().filter(|&leaf| leaf != EPISODE_INDEX && !is_beside_image(leaf)) {
        let key = leaf.strip_suffix("/bytes").unwrap_or(leaf);
        wanted.extend(listing.wants(key, &name_of(key)).then_some((&**leaf, key)));
    }
    let row = file.first_row(&wanted.iter().map(|pair| pair.0).collect::<Vec<_>>())?;
    for (leaf, key) in wanted {
        let (name, values) = (name_of(key), row.get(leaf)?);
        let mut field = match arrow::field_of(&name, values) {
            _ if leaf != key => {
                let Some(file) = arrow::string_at(values, 0) else {
                    bail!(
                        InvalidInput,
                        "{key:?} has no image's bytes in row 0; --exclude leaves it out"
                    );
                };
                let place = || format!("{key:?}, row 0");
                if is_tiff(file) {
                    let feature = features.get(key).unwrap_or(&Json::Null);
                    let files = DepthFiles::new(leaf, file, feature).at(place)?;
                    let note = format!("{key:?} was recorded in metres, and becomes millimetres");
                    listing.note_if(files.is_in_metres, &note);
                    let column = SourceColumn::new(key, files.field(&name));
                    columns.push((column, ReadFrom::Depth(files)));
                    continue;
                }
                image::field_of(&name, file).at(place)?
            }
            Ok(field) => field,
            Err(reason) => {
                listing.leave_out(key, reason);
                continue;
            }
        };
        let shape_of = |feature: &Json| serde_json::from_value(feature["shape"].clone()).ok();
        let declared = features.get(key).and_then(shape_of);
        let declared = Field { shape: declared.unwrap_or(field.shape.clone()), ..field.clone() };
        if field.shape.len() == 1 && !declared.shape.is_empty() && declared.width() == field.width()
        {
            field = declared;
        }
        if field.shape == [1] {
            field.shape.clear();
        }
        columns.push((SourceColumn::new(key, field), ReadFrom::Table(leaf.into())));
    }
    for (key, feature) in features {
        if feature["dtype"] != "video" && !leaves.iter().any(|leaf| is_within(leaf, key)) {
            listing.warnings.push(format!("{key:?} is declared, but has no column"));
        }
    }
    Ok((columns, leaves))
}
