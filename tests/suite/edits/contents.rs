//! The fields that a table may have. Each value follows from its field and a tag.

use replaydb::{Array, DType, Field, Value};

use crate::support::noise;

const RAGGED: &[usize] = &[Field::VARIABLE, 3];

/// The narrow ones share a column, unless they have been added.
const SHAPES: [(&str, &[usize]); 11] = [
    ("observation/narrow", &[8]),
    ("action", &[5]),
    ("goal", &[12]),
    ("observation/wide", &[600]),
    ("observation/points", RAGGED),
    ("extra/narrow", &[9]),
    ("extra/wide", &[700]),
    ("tokens", RAGGED),
    ("score", &[1]),
    ("nothing", &[0]),
    ("note", &[]),
];

/// Each with the name of its next values, which it has if its table is made with it.
const NEXT_NAMES: [(&str, &str); 4] = [
    ("observation/narrow", "next_observation/narrow"),
    ("observation/wide", "next_observation/wide"),
    ("observation/points", "next_observation/points"),
    ("goal", "next_goal"),
];

pub type Name = &'static str;

pub fn names() -> impl Iterator<Item = Name> {
    SHAPES.iter().map(|field| field.0)
}

pub fn next_name(name: &str) -> Option<Name> {
    NEXT_NAMES.iter().find(|pair| pair.0 == name).map(|pair| pair.1)
}

pub fn is_within(name: &str, group: &str) -> bool {
    name.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn field(name: &str) -> Field {
    let own = name.strip_prefix("next_").unwrap_or(name);
    let shape = SHAPES.iter().find(|field| field.0 == own).unwrap().1;
    Field::new(name, if shape.is_empty() { DType::Bytes } else { DType::U8 }, shape)
}

fn value(field: &Field, tag: u64) -> Vec<u8> {
    let len = field.width().unwrap_or(3 * (tag % 40) as usize);
    // A default whose elements are equal is stored as one.
    if tag.is_multiple_of(3) { vec![tag as u8; len] } else { noise(tag, len) }
}

pub fn holds(array: &Array, name: &str, tags: impl IntoIterator<Item = u64>) -> bool {
    let Values { field, items, bytes } = Values::of(name, tags);
    let has_shape = array.shape() == [&[items.len()], field.shape()].concat();
    has_shape && if array.has_items() { array.items() == items } else { array.as_bytes() == bytes }
}

/// One field of several steps.
pub struct Values {
    field: Field,
    items: Vec<Vec<u8>>,
    bytes: Vec<u8>,
}

impl Values {
    pub fn of(name: &str, tags: impl IntoIterator<Item = u64>) -> Self {
        let field = field(name);
        let items = Vec::from_iter(tags.into_iter().map(|tag| value(&field, tag)));
        Self { bytes: items.concat(), field, items }
    }

    pub fn as_steps(&self) -> Value<'_> {
        match *self.field.shape() {
            [] => Value::byte_strings(&self.items),
            [width] => Value::from(&self.bytes).with_shape(&[self.items.len(), width]),
            _ => Value::ragged::<u8>(&self.items, &[3]),
        }
    }

    pub fn as_default(&self) -> Value<'_> {
        match self.field.shape() {
            [] => Value::bytes(&self.bytes),
            [_] => Value::from(&self.bytes),
            _ => self.as_steps(),
        }
    }
}
