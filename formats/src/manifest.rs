//! What an export says beside its arrays, so that importing it gives the same table. Other readers
//! can ignore it.

use std::collections::BTreeMap;

use engine::model::{Attribute, Attributes, Context, DType, Field, Result, error};
use serde::{Deserialize, Serialize};

use crate::containers::Container;
use crate::containers::arrow::TableFile;

/// A text array of HDF5 or NPZ. D4RL's loaders skip what is under `metadata`.
pub(crate) const ARRAY_KEY: &str = "metadata/replaydb";
/// A key of Minari's `metadata.json`, or of a Parquet file's metadata.
pub(crate) const METADATA_KEY: &str = "replaydb";

/// The attributes that each imported episode gets, and that an export therefore leaves out.
pub(crate) const SOURCE: &str = "source";
pub(crate) const FINGERPRINT: &str = "source_fingerprint";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Manifest {
    /// A file with another number has been edited, and is read as if it had no manifest.
    pub steps: u64,
    /// The stored fields in the table's order, and then any `next_` fields. Minari has no arrays
    /// for those, and only their names count. Arrays that are not listed are fillers, or flags.
    pub fields: Vec<ManifestField>,
    /// The array that has the priorities.
    pub priority: Option<String>,
    /// Only the episodes that there is something to say about, in order.
    pub episodes: Vec<ManifestEpisode>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct ManifestField {
    pub name: String,
    /// Its array: a path in HDF5 or NPZ, a path within a Minari episode, or a Parquet column.
    pub key: String,
    /// The table's, where the file's may be uint16 for bfloat16.
    pub dtype: String,
    #[serde(with = "engine::model::shape")]
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct ManifestEpisode {
    /// The steps in the file up to and including its last.
    pub end: u64,
    /// Whether its final values are fillers, although other episodes have real ones.
    pub lacks_final: bool,
    attributes: BTreeMap<String, Tagged>,
}

/// Numbers are text, since JSON has no NaN and few readers keep 64 bits.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Tagged {
    Bool(bool),
    Int(String),
    Float(String),
    Text(String),
    Bytes(Vec<u8>),
}

impl ManifestField {
    pub fn field(&self) -> Result<Field> {
        let unknown = || error!(InvalidInput, "its manifest has the unknown type {:?}", self.dtype);
        Ok(Field::new(&*self.name, DType::from_name(&self.dtype).ok_or_else(unknown)?, &self.shape))
    }
}

impl ManifestEpisode {
    pub fn new(end: u64, lacks_final: bool, attributes: Attributes) -> Self {
        let tag = |value| match value {
            Attribute::Bool(value) => Tagged::Bool(value),
            Attribute::Int(value) => Tagged::Int(value.to_string()),
            Attribute::Float(value) => Tagged::Float(value.to_string()),
            Attribute::Text(value) => Tagged::Text(value),
            Attribute::Bytes(value) => Tagged::Bytes(value),
        };
        let attributes = attributes.into_iter().map(|(name, value)| (name, tag(value))).collect();
        Self { end, lacks_final, attributes }
    }

    pub fn attributes(&self) -> Result<Attributes> {
        let untag = |(name, value): (&String, &Tagged)| {
            let value = match value {
                Tagged::Bool(value) => Some(Attribute::Bool(*value)),
                Tagged::Int(text) => text.parse().ok().map(Attribute::Int),
                Tagged::Float(text) => text.parse().ok().map(Attribute::Float),
                Tagged::Text(value) => Some(Attribute::Text(value.clone())),
                Tagged::Bytes(value) => Some(Attribute::Bytes(value.clone())),
            };
            let value = value.ok_or_else(|| error!(InvalidInput, "{name:?} is not a number"))?;
            Ok((name.clone(), value))
        };
        self.attributes.iter().map(untag).collect()
    }
}

impl Manifest {
    pub fn of_arrays(file: &dyn Container) -> Result<Option<Self>> {
        if !file.has(ARRAY_KEY) {
            return Ok(None);
        }
        let array = file.values(ARRAY_KEY)?;
        let json = array.items().first().map_or(array.as_bytes(), Vec::as_slice);
        Self::parse(json).map(Some).at(|| format!("{ARRAY_KEY:?}"))
    }

    pub fn of_table(file: &TableFile) -> Result<Option<Self>> {
        let schema = file.schema();
        schema.metadata().get(METADATA_KEY).map(|json| Self::parse(json.as_bytes())).transpose()
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json)
            .map_err(|cause| error!(InvalidInput, "its replaydb manifest is malformed: {cause}"))
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| error!(InvalidInput, "cannot encode: {cause}"))
    }
}
