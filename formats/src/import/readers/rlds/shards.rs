//! Which files a split has, by `dataset_info.json` or else by their names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use engine::model::{Result, bail};
use serde_json::Value as Json;

use super::INFO;
use crate::containers::{file_name, inside, json};
use crate::import::source::Listing;

const USUAL_TEMPLATE: &str = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}";

pub(super) struct Shard {
    pub name: String,
    pub path: PathBuf,
    /// How many the dataset says that it has.
    pub episodes: Option<u64>,
}

impl Shard {
    pub fn check_is_there(&self) -> Result<()> {
        if !self.path.is_file() {
            let advice = "give the shards that there are to import only those";
            bail!(InvalidInput, "{} is missing; {advice}", self.name);
        }
        Ok(())
    }
}

pub(super) fn of_splits(folder: &Path, listing: &mut Listing) -> Result<Vec<Shard>> {
    if !folder.join(INFO).exists() {
        return by_names(folder, listing);
    }
    let info = json::read(folder, INFO)?;
    let format = info["fileFormat"].as_str().unwrap_or("tfrecord");
    if format != "tfrecord" {
        bail!(InvalidInput, "{INFO}: its shards are {format:?}, and only \"tfrecord\" can be read");
    }
    let splits = info["splits"].as_array().map_or(&[][..], Vec::as_slice);
    let names: Vec<&str> =
        splits.iter().map(|split| split["name"].as_str().unwrap_or_default()).collect();
    let (dataset, mut shards) = (info["name"].as_str().unwrap_or_default(), Vec::new());
    for number in choose(&names, listing)? {
        shards.extend(of_split(folder, dataset, (names[number], &splits[number]))?);
    }
    Ok(shards)
}

/// A shard's split and how many shards that has, from a name like [`USUAL_TEMPLATE`].
fn parse_name(name: &str) -> Option<(&str, Option<usize>)> {
    let (stem, place) = name.rsplit_once(".tfrecord").filter(|_| !name.starts_with('.'))?;
    let place = place.strip_prefix('s').unwrap_or(place);
    let count = place.split_once("-of-").and_then(|(_, count)| count.parse().ok());
    let is_place = place.replace("-of-", "").bytes().all(|b| b.is_ascii_digit() || b == b'-');
    is_place.then(|| (stem.split_once('-').map_or("train", |(_, split)| split), count))
}

fn by_names(folder: &Path, listing: &mut Listing) -> Result<Vec<Shard>> {
    let entries = folder.read_dir()?.map(|entry| Ok(file_name(&entry?.path()).into_owned()));
    let mut files = entries.collect::<Result<Vec<String>>>()?;
    alphanumeric_sort::sort_str_slice(&mut files);
    let mut splits: BTreeMap<&str, (Vec<&String>, Option<usize>)> = BTreeMap::new();
    for (name, (split, count)) in files.iter().filter_map(|name| Some((name, parse_name(name)?))) {
        splits.entry(split).or_insert((Vec::new(), count)).0.push(name);
    }
    if splits.is_empty() {
        bail!(InvalidInput, "it has no {INFO}, and no shard with \".tfrecord\" in its name");
    }
    let (names, mut shards) = (Vec::from_iter(splits.keys().copied()), Vec::new());
    for split in choose(&names, listing)?.into_iter().map(|number| names[number]) {
        let (own, count) = &splits[split];
        listing.warnings.extend(count.filter(|&count| count > own.len()).map(|count| {
            format!("only {} of the {count} shards of the split {split:?} are there", own.len())
        }));
        let shard =
            |&name: &&String| Shard { name: name.clone(), path: folder.join(name), episodes: None };
        shards.extend(own.iter().map(shard));
    }
    Ok(shards)
}

/// The splits that are asked for, by their places among `names`.
fn choose(names: &[&str], listing: &mut Listing) -> Result<Vec<usize>> {
    let Some(&usual) = names.iter().find(|&&name| name == "train").or(names.first()) else {
        bail!(InvalidInput, "{INFO} lists no splits");
    };
    let given = listing.options.splits();
    let chosen: Vec<&str> = match &given {
        Some(given) if *given == ["all"] => names.into(),
        Some(given) => given.iter().map(String::as_str).collect(),
        None => vec![usual],
    };
    let note = format!("the split {usual:?} is taken; --split takes others of {names:?}");
    listing.note_if(given.is_none() && names.len() > 1, &note);
    let place = |name: &str| match names.iter().position(|&known| known == name) {
        Some(number) => Ok(number),
        None => bail!(InvalidInput, "it has no split {name:?}, only {names:?}"),
    };
    chosen.into_iter().map(place).collect()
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
        Ok(Shard { path: inside(folder, &name)?, name, episodes: json::count(length) })
    };
    lengths.iter().enumerate().map(shard).collect()
}
