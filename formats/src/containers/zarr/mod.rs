//! Zarr v2 and v3 as a container: a folder or a ZIP, with a file for each chunk or shard.

mod array;
mod codecs;
mod description;
mod store;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::{Attributes, Context, Result, bail};
use rayon::prelude::*;
use serde_json::Value as Json;

use super::{ArrayEntry, ArrayReader, Container, json};
use crate::errors::{contain, in_order};
use array::ZarrArray;
use description::Description;
use store::{Folder, Store};

const V2_ARRAY: &str = ".zarray";
const V2_GROUP: &str = ".zgroup";
const V2_ATTRIBUTES: &str = ".zattrs";
/// Of an array or of a group, with its attributes.
const V3_NODE: &str = "zarr.json";

pub(crate) struct Zarr {
    names: Vec<String>,
    store: Arc<Store>,
}

/// A key's folder, which is empty for the root, and its last level.
fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

/// The folder of the array that `key` would be a chunk of: `1.0`, `1/0`, `c.1.0` or `c/1/0`.
fn array_of_chunk(key: &str) -> Option<&str> {
    let is_index = |level: &str| {
        let indices = level.strip_prefix("c.").unwrap_or(level);
        indices.split('.').all(|index| index.parse::<u64>().is_ok())
    };
    let mut folder = key;
    while is_index(split(folder).1) {
        folder = split(folder).0;
    }
    (folder != key && key.contains('/')).then(|| folder.strip_suffix("/c").unwrap_or(folder))
}

impl Zarr {
    /// Whether a ZIP with this member is one.
    pub fn is_marked_by(member: &str) -> bool {
        [V2_ARRAY, V3_NODE].contains(&split(member).1)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let store = Arc::new(Store::open(path)?);
        let nodes: Vec<_> = store.keys().filter(|key| Self::is_marked_by(key)).collect();
        let array_name = |key: &str| {
            let (folder, file) = split(key);
            let is_array = file == V2_ARRAY
                || Folder::new(&store, "").json(key)?.is_some_and(|n| n["node_type"] != "group");
            Ok(is_array.then(|| folder.to_owned()))
        };
        let names = in_order(nodes.into_par_iter().map(array_name))?;
        let mut names: Vec<String> = names.into_iter().flatten().collect();
        names.sort_unstable();
        names.dedup();
        if names.first().is_some_and(String::is_empty) {
            bail!(
                InvalidInput,
                "it is a single Zarr array; import a group that has all the arrays"
            );
        }
        let is_described = |key: &str| {
            key.match_indices('/')
                .any(|(end, _)| names.binary_search_by(|n| (**n).cmp(&key[..end])).is_ok())
        };
        if let Some(folder) = store.keys().filter(|key| !is_described(key)).find_map(array_of_chunk)
        {
            let file = if store.keys().any(|key| key == V3_NODE) { V3_NODE } else { V2_ARRAY };
            bail!(InvalidInput, "{folder:?} has chunks, but its {file} is missing");
        }
        Ok(Self { names, store })
    }

    /// A store that has been converted has both files, and Zarr then reads the newer.
    fn describe(folder: &Folder) -> Result<Result<Description, String>> {
        let (file, json) = match folder.json(V3_NODE)? {
            Some(json) => (V3_NODE, json),
            None => (V2_ARRAY, folder.json(V2_ARRAY)?.unwrap_or_default()),
        };
        Description::new(json).at(|| file)
    }

    /// A warning if an array lacks chunks. Zarr allows that, but so does a copy that was cut short.
    pub fn missing_chunks(&self, name: &str) -> Option<String> {
        let folder = Folder::new(&self.store, name);
        let description = Self::describe(&folder).ok()?.ok()?;
        let files = folder.keys().filter(|key| !key.starts_with('.') && *key != V3_NODE).count();
        let all = contain("Zarr", || ZarrArray::new(folder, &description)).ok()?.file_count();
        let (missing, fill) = (all.saturating_sub(files as u64), &description.fill_value);
        (missing > 0).then(|| {
            format!(
                "{name:?} lacks {missing} of its {all} chunks, which read as its fill value, {fill}"
            )
        })
    }

    /// The files of a folder that belong to arrays.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.store.files().filter(|path| !path.ends_with(".DS_Store")).map(Into::into)
    }
}

impl Container for Zarr {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn open(&self, name: &str) -> Result<ArrayEntry> {
        let folder = Folder::new(&self.store, name);
        let description = match Self::describe(&folder)? {
            Ok(description) => description,
            Err(reason) => return Ok(Err(reason)),
        };
        if let Description { dtype, shape, unknown: Some(codec), .. } = description {
            return Ok(Ok(ArrayReader::undecodable(name.into(), dtype, shape, &codec)));
        }
        contain("Zarr", || Ok(Ok(ZarrArray::new(folder, &description)?.into_reader(name))))
    }

    fn attributes(&self, group: &str) -> Result<Attributes> {
        let folder = Folder::new(&self.store, group);
        let all = match folder.json(V3_NODE)? {
            Some(node) => node.get("attributes").cloned(),
            None => folder.json(V2_ATTRIBUTES)?,
        };
        let mut attributes = Attributes::new();
        for (name, value) in all.iter().filter_map(Json::as_object).flatten() {
            json::add_attributes(name.clone(), value, &mut attributes);
        }
        Ok(attributes)
    }
}
