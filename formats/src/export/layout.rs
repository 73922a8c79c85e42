//! The arrays of an export, its manifest, and what the user is told about both.

use std::collections::BTreeMap;

use engine::model::error::Result;
use engine::model::{DType, Field};

use super::frozen::{Episode, Frozen};
use super::keys::Keys;
use crate::manifest::{Manifest, ManifestEpisode, ManifestField};

/// The attributes that an import sets anew.
const PROVENANCE: [&str; 2] = ["source", "source_fingerprint"];

#[derive(Clone, PartialEq)]
pub(super) enum Content {
    Field(String),
    Terminated,
    /// Also set at the end of an open or cut episode.
    Truncated,
    Priority,
    /// The episode's number in the export.
    Episode,
    Zeros,
}

/// An array with a row for each step.
#[derive(Clone)]
pub(super) struct OutputArray {
    pub key: String,
    pub content: Content,
    pub dtype: DType,
    /// Of one row.
    pub shape: Vec<usize>,
}

impl OutputArray {
    pub fn of_field(field: &Field, key: String) -> Self {
        let content = Content::Field(field.name.clone());
        Self { key, content, dtype: field.dtype, shape: field.shape.clone() }
    }

    pub fn scalar(content: Content, key: impl Into<String>) -> Self {
        let dtype = match content {
            Content::Terminated | Content::Truncated => DType::Bool,
            Content::Episode => DType::I64,
            _ => DType::F32,
        };
        Self { key: key.into(), content, dtype, shape: Vec::new() }
    }

    pub fn field_name(&self) -> Option<&str> {
        match &self.content {
            Content::Field(name) => Some(name),
            _ => None,
        }
    }

    /// The bytes of a row, or `None` for strings.
    pub fn width(&self) -> Option<usize> {
        Some(self.dtype.size()? * self.shape.iter().product::<usize>())
    }

    /// Frames and flags shrink many times over. Floats would only take longer.
    pub fn is_worth_deflating(&self) -> bool {
        self.dtype.size() == Some(1)
    }

    /// How an error names it.
    pub fn place(&self) -> String {
        format!("field {:?}", self.field_name().unwrap_or(&self.key))
    }
}

#[derive(Default)]
pub(super) struct Layout {
    /// If a field is in two, the manifest names the later.
    pub columns: Vec<OutputArray>,
    pub keys: Keys,
    pub notes: Vec<String>,
}

impl Layout {
    /// Puts a field at the path `wanted`, or at the nearest that is free.
    pub fn add_field(&mut self, field: &Field, wanted: &str) {
        let (key, name) = (self.keys.claim(wanted), &field.name);
        if key != wanted {
            self.notes.push(format!("field {name:?} is at {key:?}, since {wanted:?} is not free"));
        }
        self.columns.push(OutputArray::of_field(field, key));
    }

    /// Fills an array that the format requires, and that no field has gone into.
    pub fn add_zeros(&mut self, key: &str, shape: &[usize]) {
        self.notes.push(format!("no field fits {key:?}, which is filled with zeros"));
        self.columns
            .push(OutputArray { shape: shape.into(), ..OutputArray::scalar(Content::Zeros, key) });
    }

    /// The manifest, and all the notes.
    pub fn describe(&self, table: &Frozen<'_>) -> Result<(Manifest, Vec<String>)> {
        let keys: BTreeMap<_, _> =
            self.columns.iter().map(|column| (column.field_name(), &column.key)).collect();
        let describe_field = |field: &Field| {
            Some(ManifestField {
                name: field.name.clone(),
                key: keys.get(&Some(field.name.as_str()))?.to_string(),
                dtype: field.dtype.name().into(),
                shape: field.shape.clone(),
            })
        };
        let priority = self.columns.iter().find(|column| column.content == Content::Priority);
        let mut notes = episode_notes(table);
        let manifest = Manifest {
            steps: table.steps(),
            fields: table.fields().filter_map(describe_field).collect(),
            priority: priority.map(|column| column.key.clone()),
            episodes: describe_episodes(table, &mut notes)?,
        };
        notes.extend_from_slice(&self.notes);
        for Field { name, .. } in table.stored.iter().filter(|field| field.dtype == DType::BF16) {
            notes.push(format!("field {name:?} is bfloat16, and is written as its bits in uint16"));
        }
        Ok((manifest, notes))
    }
}

fn describe_episodes(table: &Frozen<'_>, notes: &mut Vec<String>) -> Result<Vec<ManifestEpisode>> {
    let (mut described, mut end) = (Vec::new(), 0);
    let (mut has_attributes, mut has_provenance) = (false, false);
    for episode in &table.episodes {
        end += u64::from(episode.len);
        let mut attributes = table.attributes(episode)?;
        PROVENANCE.iter().for_each(|&name| has_provenance |= attributes.remove(name).is_some());
        has_attributes |= !attributes.is_empty();
        let lacks_final = !episode.has_final && !table.next.is_empty();
        if lacks_final || !attributes.is_empty() {
            described.push(ManifestEpisode::new(end, lacks_final, attributes));
        }
    }
    if has_attributes {
        notes.push("episode attributes are in the manifest, which other programs ignore".into());
    }
    if has_provenance {
        notes.push(format!("the attributes {PROVENANCE:?} are left out; an import sets them"));
    }
    Ok(described)
}

fn episode_notes(table: &Frozen<'_>) -> Vec<String> {
    let note = |is_counted: &dyn Fn(&Episode) -> bool, (one, many), rest: &str| match table
        .episodes
        .iter()
        .filter(|episode| is_counted(episode))
        .count()
    {
        0 => None,
        1 => Some(format!("1 {one} {rest}")),
        count => Some(format!("{count} {many} {rest}")),
    };
    let (unfinished, has) =
        (("open or cut episode is", "open or cut episodes are"), ("episode has", "episodes have"));
    let lacks_final = |episode: &Episode| !episode.has_final && !table.next.is_empty();
    let notes = [
        note(&Episode::is_unfinished, unfinished, "marked as truncated"),
        note(&|episode| episode.is_clipped, has, "lost earlier steps"),
        note(&lacks_final, has, "no final values, so the last step's are repeated"),
    ];
    notes.into_iter().flatten().collect()
}
