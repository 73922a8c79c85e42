//! D4RL's layout: arrays with a row for each step, episodes end to end.

use std::path::Path;

use engine::model::schema::{REWARD, is_within};
use engine::model::{DType, Field, Result};

use super::exported::Exported;
use super::hdf5::{self, ArrayWriter};
use super::layout::{OutputLayout, REQUIRED, regroup};
use crate::manifest::ARRAY_KEY;

/// A longer manifest is an array of bytes, since readers limit the length of one string.
pub(super) const MAX_MANIFEST_TEXT_BYTES: usize = 1 << 20;
const GROUPS: [(&str, &str); 3] = [
    ("observation", "observations"),
    ("action", "actions"),
    ("next_observation", "next_observations"),
];

/// Other paths that mean something to readers. `episode_terminals` marks a d3rlpy dump.
const RESERVED: [&str; 5] =
    ["terminals", "timeouts", "next_observations", "metadata", "episode_terminals"];

fn usual_key(field: &Field, table: &Exported<'_>) -> Option<String> {
    if field.name == REWARD {
        return field.dtype.size().map(|_| "rewards".into());
    }
    // A stored `next_observation` has no observation that it follows.
    let is_plain = is_within(&field.name, GROUPS[2].0) && table.stored.contains(field);
    GROUPS.iter().find_map(|(from, to)| regroup(&field.name, from, to)).filter(|_| !is_plain)
}

pub(super) fn layout(table: &Exported<'_>) -> OutputLayout {
    let (mut layout, mut others) = (OutputLayout::default(), Vec::new());
    for field in table.fields() {
        match usual_key(field, table) {
            Some(key) => layout.add_field(field, &key),
            None => others.push(field),
        }
    }
    layout.complete(["terminals", "timeouts"]);
    layout.taken.extend(REQUIRED.iter().map(|array| array.0).chain(RESERVED).map(Into::into));
    others.into_iter().for_each(|field| layout.add_field(field, &field.name));
    layout.add_priorities(table, "priorities");
    layout
}

/// Writes HDF5, and returns the notes.
pub(super) fn write(table: &mut Exported<'_>, path: &Path) -> Result<Vec<String>> {
    let layout = layout(table);
    let ((manifest, notes), columns) = (layout.describe(table)?, &layout.columns);
    hdf5::write(path, |file| {
        let keys = columns.iter().map(|column| column.key.as_str()).chain([ARRAY_KEY]);
        hdf5::groups_of(keys).into_iter().try_for_each(|group| file.add_group(group, &[]))?;
        let json = manifest.to_json()?;
        match json.len() {
            ..=MAX_MANIFEST_TEXT_BYTES => file.add_text(ARRAY_KEY, &json)?,
            len => file.add_tensor(ARRAY_KEY, DType::U8, &[len as u64], json.as_bytes())?,
        }
        let start = |column| ArrayWriter::new(file, "", column, table.steps());
        let mut writers = columns.iter().map(start).collect::<Result<Vec<_>>>()?;
        table.scan(columns, 1.0, |_, arrays, _| {
            let mut pairs = writers.iter_mut().zip(arrays);
            pairs.try_for_each(|(writer, array)| writer.push(array, 0..array.shape()[0]))
        })?;
        writers.into_iter().try_for_each(ArrayWriter::finish)
    })?;
    Ok(notes)
}
