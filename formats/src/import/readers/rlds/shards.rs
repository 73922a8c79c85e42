//! Which files a split has, by `dataset_info.json`.

use std::path::{Path, PathBuf};

use engine::model::{Result, bail};
use serde_json::Value as Json;

use super::INFO;
use crate::containers::{inside, json};
use crate::import::source::Listing;

const USUAL_TEMPLATE: &str = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}";

pub(super) struct Shard {
    pub name: String,
    pub path: PathBuf,
    /// How many the dataset says that it has.
    pub episodes: Option<u64>,
}

pub(super) fn of_splits(folder: &Path, listing: &mut Listing) -> Result<Vec<Shard>> {
    let info = json::read(folder, INFO)?;
    let format = info["fileFormat"].as_str().unwrap_or("tfrecord");
    if format != "tfrecord" {
        bail!(InvalidInput, "{INFO}: its shards are {format:?}, and only \"tfrecord\" can be read");
    }
    let splits = info["splits"].as_array().map_or(&[][..], Vec::as_slice);
    let names: Vec<&str> =
        splits.iter().map(|split| split["name"].as_str().unwrap_or_default()).collect();
    let Some(&usual) = names.iter().find(|&&name| name == "train").or(names.first()) else {
        bail!(InvalidInput, "{INFO} lists no splits");
    };
    let given = listing.options.splits();
    let chosen: Vec<&str> = match &given {
        Some(given) if *given == ["all"] => names.clone(),
        Some(given) => given.iter().map(String::as_str).collect(),
        None => vec![usual],
    };
    let note = format!("the split {usual:?} is taken; --split takes others of {names:?}");
    listing.note_if(given.is_none() && names.len() > 1, &note);
    let mut shards = Vec::new();
    for name in chosen {
        let Some(split) = names.iter().position(|&known| known == name).map(|n| &splits[n]) else {
            bail!(InvalidInput, "it has no split {name:?}, only {names:?}");
        };
        shards.extend(of_split(folder, info["name"].as_str().unwrap_or_default(), (name, split))?);
    }
    Ok(shards)
}

fn of_split(folder: &Path, dataset: &str, (name, split): (&str, &Json)) -> Result<Vec<Shard>> {
    let lengths = split["shardLengths"].as_array().map_or(&[][..], Vec::as_slice);
    let template = split["filepathTemplate"].as_str().unwrap_or(USUAL_TEMPLATE);
    let (count, digits) = (lengths.len(), lengths.len().to_string().len().max(5));
    let shard = |(index, length)| {
        let values = [
            ("{DATASET}", dataset),
            ("{SPLIT}", name),
            ("{FILEFORMAT}", "tfrecord"),
            ("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}"),
            ("{SHARD_INDEX}", &format!("{index:0digits$}")),
            ("{NUM_SHARDS}", &format!("{count:0digits$}")),
        ];
        let fill = |text: String, (slot, value)| text.replace::<&str>(slot, value);
        let name = values.into_iter().fold(template.to_owned(), fill);
        let path = inside(folder, &name)?;
        if !path.is_file() {
            bail!(
                InvalidInput,
                "{name} is missing; give the shards that there are to import only those"
            );
        }
        Ok(Shard { name, path, episodes: json::count(length) })
    };
    lengths.iter().enumerate().map(shard).collect()
}
