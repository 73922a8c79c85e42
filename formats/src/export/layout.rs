//! The arrays of an export, its manifest, and what the user is told about both.

use std::collections::{BTreeMap, BTreeSet};

use engine::model::schema::is_within;
use engine::model::{DType, End, Field, Result};

use super::exported::{Exported, OutputEpisode};
use crate::manifest::{FINGERPRINT, Manifest, ManifestEpisode, ManifestField, SOURCE};

const PROVENANCE: [&str; 2] = [SOURCE, FINGERPRINT];
/// What D4RL's layout and Minari's both have, and the shape of a row if it is only a filler.
pub(super) const REQUIRED: [(&str, &[usize]); 3] =
    [("observations", &[1]), ("actions", &[1]), ("rewards", &[])];

#[derive(Clone, PartialEq)]
pub(super) enum Filling {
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
pub(super) struct OutputColumn {
    pub key: String,
    pub filling: Filling,
    pub dtype: DType,
    /// Of one row.
    pub shape: Vec<usize>,
}

impl OutputColumn {
    pub fn of_field(field: &Field, key: String) -> Self {
        let filling = Filling::Field(field.name.clone());
        Self { key, filling, dtype: field.dtype, shape: field.shape.clone() }
    }

    pub fn scalar(filling: Filling, key: impl Into<String>) -> Self {
        let dtype = match filling {
            Filling::Terminated | Filling::Truncated => DType::Bool,
            Filling::Episode => DType::I64,
            _ => DType::F32,
        };
        Self { key: key.into(), filling, dtype, shape: Vec::new() }
    }

    pub fn field_name(&self) -> Option<&str> {
        match &self.filling {
            Filling::Field(name) => Some(name),
            _ => None,
        }
    }

    /// The bytes of a row, or `None` for strings and ragged values.
    pub fn width(&self) -> Option<usize> {
        Field::new("", self.dtype, &self.shape).width()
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
pub(super) struct OutputLayout {
    /// If a field is in two, the manifest names the later.
    pub columns: Vec<OutputColumn>,
    /// The paths of arrays, and any that later arrays must keep from.
    pub taken: BTreeSet<String>,
    /// No path is both an array and a group.
    groups: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl OutputLayout {
    /// `wanted`, with `_` after any part that is taken or that would not be read as a name.
    pub fn claim(&mut self, wanted: &str) -> String {
        let (mut key, mut parts) = (String::new(), wanted.split('/').peekable());
        while let Some(part) = parts.next() {
            key += &part.replace('\0', "_");
            if matches!(part, "" | "." | "..") {
                key.push('_');
            }
            let is_group = parts.peek().is_some();
            while self.taken.contains(&key) || (!is_group && self.groups.contains(&key)) {
                key.push('_');
            }
            if is_group {
                self.groups.insert(key.clone());
                key.push('/');
            }
        }
        self.taken.insert(key.clone());
        key
    }

    /// Puts a field at the path `wanted`, or at the nearest that is free.
    pub fn add_field(&mut self, field: &Field, wanted: &str) {
        let (key, name) = (self.claim(wanted), &field.name);
        if key != wanted {
            self.notes.push(format!("field {name:?} is at {key:?}, since {wanted:?} is not free"));
        }
        self.columns.push(OutputColumn::of_field(field, key));
    }

    /// Fills the required arrays that no field has gone into, and adds the flags.
    pub fn complete(&mut self, [terminated, truncated]: [&str; 2]) {
        for (key, shape) in REQUIRED {
            if !self.columns.iter().any(|column| is_within(&column.key, key)) {
                self.notes.push(format!("no field fits {key:?}, which is filled with zeros"));
                self.columns.push_mut(OutputColumn::scalar(Filling::Zeros, key)).shape =
                    shape.into();
            }
        }
        self.columns.push(OutputColumn::scalar(Filling::Terminated, terminated));
        self.columns.push(OutputColumn::scalar(Filling::Truncated, truncated));
    }

    /// Adds the priorities, unless they are all 1.
    pub fn add_priorities(&mut self, table: &Exported<'_>, wanted: &str) {
        let key = table.has_priorities.then(|| self.claim(wanted));
        self.columns.extend(key.map(|key| OutputColumn::scalar(Filling::Priority, key)));
    }

    /// The manifest, and all the notes.
    pub fn describe(&self, table: &Exported<'_>) -> Result<(Manifest, Vec<String>)> {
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
        let priority = self.columns.iter().find(|column| column.filling == Filling::Priority);
        let mut notes = episode_notes(table);
        let manifest = Manifest {
            steps: table.steps(),
            fields: table.fields().filter_map(describe_field).collect(),
            priority: priority.map(|column| column.key.clone()),
            episodes: list_episodes(table, &mut notes)?,
        };
        notes.extend_from_slice(&self.notes);
        for Field { name, .. } in table.stored.iter().filter(|field| field.dtype == DType::BF16) {
            notes.push(format!("field {name:?} is bfloat16, and is written as its bits in uint16"));
        }
        Ok((manifest, notes))
    }
}

fn list_episodes(table: &Exported<'_>, notes: &mut Vec<String>) -> Result<Vec<ManifestEpisode>> {
    let (mut described, mut end) = (Vec::new(), 0);
    let (mut has_attributes, mut has_provenance) = (false, false);
    for episode in &table.episodes {
        end += u64::from(episode.len);
        let mut attributes = table.attributes(episode)?;
        PROVENANCE.iter().for_each(|&name| has_provenance |= attributes.remove(name).is_some());
        has_attributes |= !attributes.is_empty();
        let lacks_final = table.lacks_final(episode);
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

pub(super) fn episode_notes(table: &Exported<'_>) -> Vec<String> {
    let note =
        |is_counted: &dyn Fn(&&OutputEpisode) -> bool, [one, many]: [&str; 2], rest: &str| {
            let count = table.episodes.iter().filter(is_counted).count();
            (count > 0).then(|| format!("{count} {} {rest}", if count == 1 { one } else { many }))
        };
    let unfinished = ["open or cut episode is", "open or cut episodes are"];
    let has = ["episode has", "episodes have"];
    let notes = [
        note(&|episode| episode.end == End::default(), unfinished, "marked as truncated"),
        note(&|episode| episode.is_clipped, has, "lost earlier steps"),
        note(&|e| table.lacks_final(e), has, "no final values, so the last step's are repeated"),
    ];
    notes.into_iter().flatten().collect()
}

/// `name` with the group `from` replaced by `to`, if it is `from` or lies under it.
pub(super) fn regroup(name: &str, from: &str, to: &str) -> Option<String> {
    is_within(name, from).then(|| name.replacen(from, to, 1))
}
