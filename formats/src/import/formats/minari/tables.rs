//! Minari in Arrow or Parquet: a folder for each episode, with a table whose last row only has the
//! final observation and its infos.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use arrow_schema::{DataType, FieldRef, SchemaRef};
use engine::model::error::{Context, Result, bail, error};
use engine::model::limits::check_step_count;
use engine::model::{Array, Attribute, Attributes, DType, Field};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::{FLAGS, METADATA, has_final, image_field, name_of, order, own_attributes, spans};
use crate::import::block::Block;
use crate::import::formats::arrow::{Leaves, TableFile};
use crate::import::formats::{arrow, json};
use crate::import::options::Options;
use crate::import::source::{Dataset, Opened, Outline, Part, SourceArray};

const BATCH_ROWS: usize = 1 << 16;

#[derive(Clone)]
struct Episode {
    file: PathBuf,
    steps: u64,
    attributes: Attributes,
}

impl Episode {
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

pub(super) fn open(
    folder: &Path,
    metadata: &Json,
    mut outline: Outline,
    options: &Options<'_>,
) -> Result<Opened> {
    let format = metadata["data_format"].as_str().unwrap_or_default();
    if !["arrow", "parquet"].contains(&format) {
        bail!(InvalidInput, "{METADATA} has the unknown \"data_format\" {format:?}");
    }
    let mut ids = BTreeSet::new();
    for entry in folder.read_dir()? {
        ids.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    let table = |id: &u64| format!("{id}/part-0.{format}");
    let opened: Vec<_> = ids.par_iter().map(|id| Episode::open(folder, *id, &table(id))).collect();
    let (episodes, mut schemas): (Vec<Episode>, Vec<SchemaRef>) =
        opened.into_iter().collect::<Result<_>>()?;
    for (id, episode) in ids.iter().zip(&episodes) {
        outline.add_part(table(id), episode.steps + 1);
        outline.steps += episode.steps;
        outline.files.extend([episode.file.clone(), episode.file.with_file_name(METADATA)]);
    }
    let first = episodes.first().ok_or_else(|| error!(InvalidInput, "it has no episodes"))?;
    schemas.dedup();
    let mut shapes = HashMap::new();
    for (space, key) in [("observation_space", "observations"), ("action_space", "actions")] {
        let space = metadata[space]
            .as_str()
            .map(|text| json::parse(text.as_bytes()).at(|| format!("{METADATA}: {space:?}")));
        add_shapes(key.into(), &space.transpose()?.unwrap_or_default(), &mut shapes);
    }
    let place = outline.parts[0].name.clone();
    add_columns(&first.file, &schemas, &shapes, &mut outline, options).at(|| place)?;
    Ok((outline, Box::new(Tables(episodes))))
}

/// The tables have each tensor as a flat list, and only its space has its shape.
fn add_shapes(key: String, space: &Json, shapes: &mut HashMap<String, Vec<usize>>) {
    let side = |side: &Json| side.as_u64().map(|side| side as usize);
    let shape = match (&space["subspaces"], &space["shape"], &space["nvec"], &space["n"]) {
        (Json::Object(members), ..) => {
            return members
                .iter()
                .for_each(|(name, member)| add_shapes(format!("{key}/{name}"), member, shapes));
        }
        (Json::Array(members), ..) => {
            return (0..)
                .zip(members)
                .for_each(|(n, member)| add_shapes(format!("{key}/{n}"), member, shapes));
        }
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
    outline: &mut Outline,
    options: &Options<'_>,
) -> Result<()> {
    let mut leaves: Vec<(String, Vec<FieldRef>)> = Vec::new();
    for (key, leaf) in schemas.iter().flat_map(|schema| arrow::leaf_fields(schema.fields())) {
        match leaves.iter_mut().find(|known| known.0 == key) {
            Some(known) => known.1.push(leaf),
            None => leaves.push((key, vec![leaf])),
        }
    }
    leaves.retain(|leaf| !FLAGS.contains(&&*leaf.0) && leaf.0 != "episode_id");
    leaves.sort_by(|a, b| {
        order(&a.0).cmp(&order(&b.0)).then(alphanumeric_sort::compare_str(&a.0, &b.0))
    });
    let keys: Vec<&str> = leaves.iter().map(|leaf| &*leaf.0).collect();
    let row = Leaves::of(&TableFile::open(first)?.first_row(&keys)?);
    for (key, kinds) in &leaves {
        let name = name_of(key);
        if !outline.wants(options, key, &name) {
            continue;
        }
        let values = row.get(key).ok().filter(|_| order(key) <= 2 || kinds.len() == schemas.len());
        let field = values.ok_or_else(|| "missing from some episodes".into());
        let mut field = match field.and_then(|values| arrow::field_of(&name, values)) {
            Ok(field) => field,
            Err(reason) if order(key) <= 2 => bail!(InvalidInput, "{key:?} is {reason}"),
            Err(reason) => {
                outline.leave_out(key, reason);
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
        outline.add(SourceArray::new(key, field).with_final(has_final(key)))?;
    }
    Ok(())
}

struct Tables(Vec<Episode>);

impl Dataset for Tables {
    fn part(&self, number: usize, outline: &Outline, _: usize) -> Result<Box<dyn Part>> {
        let flags = FLAGS.map(|flag| SourceArray::new(flag, Field::new(flag, DType::Bool, &[])));
        let columns = outline.columns.iter().cloned().chain(flags).collect();
        Ok(Box::new(Table { episode: self.0[number].clone(), columns }))
    }
}

struct Table {
    episode: Episode,
    /// The outline's, and the flags.
    columns: Vec<SourceArray>,
}

impl Part for Table {
    fn read(&mut self, _: usize) -> Result<(Block, bool)> {
        let (keys, steps) =
            (self.columns.iter().map(|column| &*column.key), self.episode.steps as usize);
        let batches =
            TableFile::open(&self.episode.file)?.batches(&keys.collect::<Vec<_>>(), BATCH_ROWS)?;
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let rows: usize = batches.iter().map(|batch| batch.num_rows()).sum();
        if rows != steps + 1 {
            bail!(
                InvalidInput,
                "it has {rows} rows, but should have one more than its \"total_steps\" of {steps}"
            );
        }
        let mut arrays: Vec<Array> =
            self.columns.iter().map(|column| column.zeroed(rows)).collect::<Result<_>>()?;
        let mut start = 0;
        for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
            let leaves = Leaves::of(batch);
            for (SourceArray { key, has_final, .. }, array) in self.columns.iter().zip(&mut arrays)
            {
                let len = batch.num_rows().min(steps + usize::from(*has_final) - start);
                arrow::copy((key, &leaves.get(key)?.slice(0, len)), array, start, start as u64)?;
            }
            start += batch.num_rows();
        }
        let flags = arrays.split_off(arrays.len() - FLAGS.len());
        let (terminations, truncations) = (flags[0].as_slice()?, flags[1].as_slice()?);
        let spans = spans(&terminations[..steps], &truncations[..steps], &self.episode.attributes);
        Ok((Block { rows, arrays, spans }, true))
    }
}
