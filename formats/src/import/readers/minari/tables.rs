//! Minari in Arrow or Parquet: a folder for each episode, with a table whose last row only has the
//! final observation and its infos.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, SchemaRef};
use engine::model::limits::check_step_count;
use engine::model::{Array, Attribute, Attributes, Context, DType, Field, Result, bail, error};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::{FLAGS, METADATA, has_final, is_required, name_of, order, own_attributes, spans};
use crate::containers::arrow::TableFile;
use crate::containers::{arrow, json};
use crate::errors::in_order;
use crate::import::readers::image_rows::image_field;
use crate::import::source::{Dataset, Listing, Opened, OpenedPart, SourceBlock, SourceColumn};
use crate::values::zeroed;

const BATCH_ROWS: usize = 1 << 16;

struct EpisodeTable {
    file: PathBuf,
    steps: u64,
    attributes: Attributes,
}

impl EpisodeTable {
    /// `table` is its file within the dataset's folder.
    fn open(folder: &Path, id: u64, table: &str) -> Result<(Self, SchemaRef)> {
        let (metadata, mut attributes) =
            (json::read(folder, &format!("{id}/{METADATA}"))?, Attributes::new());
        for (name, value) in metadata.as_object().into_iter().flatten() {
            json::add_attributes(name.clone(), value, &mut attributes);
        }
        let Some(&Attribute::Int(steps @ 0..)) = attributes.get("total_steps") else {
            bail!(InvalidInput, "{id}/{METADATA} has no \"total_steps\"");
        };
        let (file, steps) = (folder.join(table), steps as u64);
        check_step_count(steps).at(|| format!("{id}/{METADATA}"))?;
        let schema = TableFile::open(&file).at(|| table)?.schema();
        Ok((Self { file, steps, attributes: own_attributes(attributes, steps)? }, schema))
    }
}

pub(super) fn open(folder: &Path, metadata: &Json, listing: &mut Listing) -> Opened {
    let format = metadata["data_format"].as_str().unwrap_or_default();
    if !["arrow", "parquet"].contains(&format) {
        bail!(InvalidInput, "{METADATA} has the unknown \"data_format\" {format:?}");
    }
    let mut ids = BTreeSet::new();
    for entry in folder.read_dir()? {
        ids.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    let table = |id: &u64| format!("{id}/part-0.{format}");
    let opened = in_order(ids.par_iter().map(|id| EpisodeTable::open(folder, *id, &table(id))))?;
    let (episodes, mut schemas): (Vec<EpisodeTable>, Vec<SchemaRef>) = opened.into_iter().unzip();
    for (id, episode) in ids.iter().zip(&episodes) {
        listing.add_part(table(id), episode.steps + 1);
        listing.steps += episode.steps;
        listing.files.extend([episode.file.clone(), episode.file.with_file_name(METADATA)]);
    }
    let first = episodes.first().ok_or_else(|| error!(InvalidInput, "it has no episodes"))?;
    schemas.dedup();
    let mut shapes = HashMap::new();
    for (space, key) in [("observation_space", "observations"), ("action_space", "actions")] {
        let Some(text) = metadata[space].as_str() else { continue };
        let space = json::parse(text.as_bytes()).at(|| format!("{METADATA}: {space:?}"))?;
        add_shapes(key.into(), &space, &mut shapes);
    }
    let place = listing.parts[0].name.clone();
    add_columns(&first.file, &schemas, &shapes, listing).at(|| place)?;
    Ok(Arc::new(episodes))
}

/// The tables have each tensor as a flat list, and only its space has its shape.
fn add_shapes(key: String, space: &Json, shapes: &mut HashMap<String, Vec<usize>>) {
    let side = |side: &Json| side.as_u64().map(|side| side as usize);
    let mut add = |name: &dyn Display, member| add_shapes(format!("{key}/{name}"), member, shapes);
    let shape = match (&space["subspaces"], &space["shape"], &space["nvec"], &space["n"]) {
        (Json::Object(members), ..) => return members.iter().for_each(|(name, m)| add(name, m)),
        (Json::Array(members), ..) => return (0..).zip(members).for_each(|(n, m)| add(&n, m)),
        (_, Json::Array(sides), ..) | (.., Json::Array(sides)) => sides.iter().map(side).collect(),
        (_, _, counts @ Json::Array(_), _) => {
            std::iter::successors(counts.as_array(), |level| level.first()?.as_array())
                .map(|level| Some(level.len()))
                .collect()
        }
        _ => None,
    };
    shapes.extend(shape.map(|shape| (key, shape)));
}

fn add_columns(
    first: &Path,
    schemas: &[SchemaRef],
    shapes: &HashMap<String, Vec<usize>>,
    listing: &mut Listing,
) -> Result<()> {
    let mut leaves: Vec<(String, Vec<FieldRef>)> = Vec::new();
    for (key, leaf) in schemas.iter().flat_map(|schema| arrow::leaf_fields(schema.fields())) {
        match leaves.iter_mut().find(|known| known.0 == key) {
            Some(known) => known.1.push(leaf),
            None => leaves.push((key, vec![leaf])),
        }
    }
    leaves.retain(|leaf| !FLAGS.contains(&&*leaf.0) && leaf.0 != "episode_id");
    leaves.sort_by(|a, b| order(&a.0, &b.0));
    let keys: Vec<&str> = leaves.iter().map(|leaf| &*leaf.0).collect();
    let row = TableFile::open(first)?.first_row(&keys)?;
    for (key, kinds) in &leaves {
        let name = name_of(key);
        if !listing.wants(key, &name) {
            continue;
        }
        let values = row.get(key).ok().filter(|_| is_required(key) || kinds.len() == schemas.len());
        let field = values.ok_or_else(|| "missing from some episodes".into());
        let mut field = match field.and_then(|values| arrow::field_of(&name, values)) {
            Ok(field) => field,
            Err(reason) if is_required(key) => bail!(InvalidInput, "{key:?} is {reason}"),
            Err(reason) => {
                listing.leave_out(key, reason);
                continue;
            }
        };
        let is_float =
            |kind: &FieldRef| matches!(kind.data_type(), DataType::Float32 | DataType::Float64);
        if kinds.iter().any(|kind| kind.data_type() != kinds[0].data_type())
            && kinds.iter().any(is_float)
        {
            field.dtype = DType::F64;
        }
        let sides =
            |text: &String| text.split_terminator(',').map(|side| side.parse().ok()).collect();
        let shape: Option<Vec<usize>> =
            shapes.get(key).cloned().or_else(|| sides(kinds[0].metadata().get("shape")?));
        let image = values.and_then(|values| image_field(&name, arrow::string_at(values, 0)?));
        let field = match (image, shape) {
            (Some(image), _) if field.dtype == DType::Bytes => image,
            (_, Some(shape)) if field.width().is_some() => Field { shape, ..field },
            _ => field,
        };
        listing.add(SourceColumn::new(key, field))?.has_final = has_final(key);
    }
    Ok(())
}

impl Dataset for Vec<EpisodeTable> {
    fn part(self: Arc<Self>, number: usize, listing: &Listing, _: usize) -> OpenedPart {
        let flags = FLAGS.map(|flag| SourceColumn::new(flag, Field::new(flag, DType::Bool, &[])));
        let columns: Vec<_> = listing.columns.iter().chain(&flags).collect();
        let EpisodeTable { file, steps, attributes } = &self[number];
        let keys: Vec<&str> = columns.iter().map(|column| &*column.key).collect();
        let (batches, steps) =
            (TableFile::open(file)?.batches(&keys, BATCH_ROWS)?, *steps as usize);
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let rows: usize = batches.iter().map(|batch| batch.len).sum();
        if rows != steps + 1 {
            bail!(
                InvalidInput,
                "it has {rows} rows, but should have one more than its \"total_steps\" of {steps}"
            );
        }
        let mut arrays: Vec<Array> =
            columns.iter().map(|column| zeroed(&column.field, rows)).collect::<Result<_>>()?;
        for leaves in batches.iter().filter(|batch| batch.len > 0) {
            let start = leaves.first as usize;
            for (SourceColumn { key, has_final, .. }, array) in columns.iter().zip(&mut arrays) {
                let len = leaves.len.min(steps + usize::from(*has_final) - start);
                arrow::copy((key, &leaves.get(key)?.slice(0, len)), array, start, leaves.first)?;
            }
        }
        let flags = arrays.split_off(arrays.len() - FLAGS.len());
        let (terminations, truncations) = (flags[0].as_slice()?, flags[1].as_slice()?);
        let spans = spans(&terminations[..steps], &truncations[..steps], attributes);
        Ok(Box::new(SourceBlock { rows, arrays, spans }))
    }
}
