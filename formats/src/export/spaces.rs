//! Gymnasium spaces as Minari writes them. A table has none, so they are inferred from its values.
//!
//! They are written by hand, because their bounds are `Infinity`, which is not JSON.

use std::collections::{BTreeMap, BTreeSet};

use engine::model::cast::Number;
use engine::model::{Array, DType, Field};
use serde_json::{Value, json};

/// A Box lists two bounds for each element.
const MAX_BOX_ELEMENTS: usize = 1 << 25;

/// A `Box` is bounded only by its type.
pub(super) enum Space {
    Box { dtype: DType, shape: Vec<usize> },
    Discrete { dtype: DType, least: i128, greatest: i128 },
    Text { shortest: usize, longest: usize, characters: BTreeSet<char> },
}

impl Space {
    /// Whether some space can describe the field.
    pub fn exists_for(field: &Field) -> bool {
        // Nested lists of bounds do not show the axes after an empty one.
        let hides_axes = field.shape.iter().rev().skip(1).any(|&side| side == 0);
        let elements: usize = field.shape.iter().product();
        field.dtype != DType::Bytes && !hides_axes && elements <= MAX_BOX_ELEMENTS
    }

    pub fn new(dtype: DType, shape: &[usize], is_action: bool) -> Self {
        let is_integer = !dtype.is_float() && dtype != DType::Bool;
        match dtype {
            DType::Text => {
                Self::Text { shortest: usize::MAX, longest: 0, characters: BTreeSet::new() }
            }
            _ if is_action && is_integer && shape.is_empty() => {
                Self::Discrete { dtype, least: 0, greatest: 0 }
            }
            DType::BF16 => Self::Box { dtype: DType::U16, shape: shape.into() },
            _ => Self::Box { dtype, shape: shape.into() },
        }
    }

    /// Widens the space to hold these values.
    pub fn include(&mut self, values: &Array) {
        match self {
            Self::Box { .. } => {}
            Self::Discrete { dtype, least, greatest } => {
                for bytes in values.as_bytes().chunks_exact(dtype.size().unwrap_or(1)) {
                    if let Number::Int(value) = Number::read(*dtype, bytes) {
                        (*least, *greatest) = (value.min(*least), value.max(*greatest));
                    }
                }
            }
            Self::Text { shortest, longest, characters } => {
                for text in values.items().iter().map(|item| String::from_utf8_lossy(item)) {
                    let len = text.chars().count();
                    (*shortest, *longest) = (len.min(*shortest), len.max(*longest));
                    characters.extend(text.chars());
                }
            }
        }
    }

    fn to_json(&self) -> String {
        match self {
            Self::Box { dtype, shape } => box_json(*dtype, shape),
            Self::Discrete { dtype, least, greatest } => {
                match i64::try_from(greatest - least + 1) {
                    Ok(n) => {
                        format!(r#"{{"type":"Discrete","dtype":"int64","start":{least},"n":{n}}}"#)
                    }
                    Err(_) => box_json(*dtype, &[]),
                }
            }
            Self::Text { shortest, longest, characters } => json!({
                "type": "Text",
                "min_length": shortest,
                "max_length": longest,
                "charset": String::from_iter(characters),
            })
            .to_string(),
        }
    }
}

/// The space of the array or group at `root`, given the spaces of arrays by their keys.
pub(super) fn describe(root: &str, spaces: &[(&str, &Space)]) -> String {
    let mut members: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for &(key, space) in spaces {
        match key.split_once('/') {
            None if key == root => return space.to_json(),
            Some((group, rest)) if group == root => {
                let name = rest.split_once('/').map_or(rest, |(name, _)| name);
                members.entry(name).or_default().push((rest, space));
            }
            _ => {}
        }
    }
    let members = members.iter();
    let entries: Vec<String> = members
        .map(|(&name, of)| format!("{}:{}", Value::from(name), describe(name, of)))
        .collect();
    format!(r#"{{"type":"Dict","subspaces":{{{}}}}}"#, entries.join(","))
}

fn box_json(dtype: DType, shape: &[usize]) -> String {
    let count = 1i128 << (8 * dtype.size().unwrap_or(1));
    let bounds = match dtype {
        _ if dtype.is_float() => ["-Infinity", "Infinity"].map(String::from),
        DType::Bool => ["false", "true"].map(String::from),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            [-count / 2, count / 2 - 1].map(|bound| bound.to_string())
        }
        _ => [0, count - 1].map(|bound| bound.to_string()),
    };
    let nest = |inner: String, &side: &usize| format!("[{}]", vec![&*inner; side].join(","));
    let [low, high] = bounds.map(|bound| shape.iter().rev().fold(bound, nest));
    format!(r#"{{"type":"Box","dtype":"{dtype}","shape":{shape:?},"low":{low},"high":{high}}}"#)
}
