//! `features.json`, which has the types and shapes that the records lack.

use engine::model::limits::MAX_RANK;
use engine::model::{DType, Field, shape};
use serde_json::Value as Json;

use super::decode::Encoding;
use super::readable::Readable;
use super::sides::Sides;
use crate::containers::json;

/// A leaf of the tree.
pub(super) struct Feature {
    pub key: String,
    /// How many sequences it is in.
    pub depth: usize,
    /// Or the reason why it cannot be stored.
    pub content: Result<Readable, String>,
}

impl Feature {
    /// Of a step, and with sides that only the records can tell.
    pub fn unmeasured(&self) -> Option<&Readable> {
        let readable = self.content.as_ref().ok();
        readable.filter(|own| self.key.starts_with("steps/") && own.is_unmeasured())
    }
}

pub(super) fn leaves(tree: &Json) -> Vec<Feature> {
    let mut features = Vec::new();
    add(String::new(), &[], tree, &mut features);
    features
}

/// What kind of node this is and what it holds, in any of the file's dialects.
fn kind_of(node: &Json) -> (&str, &Json) {
    let kinds = ["featuresDict", "sequence", "tensor", "image", "text", "classLabel", "optional"];
    if let Some(kind) = kinds.into_iter().find(|kind| node.get(kind).is_some()) {
        return (kind, if kind == "featuresDict" { &node[kind]["features"] } else { &node[kind] });
    }
    let class = node["type"].as_str().or(node["pythonClassName"].as_str()).unwrap_or_default();
    let content = node.get("content").or(node["jsonFeature"].get("json"));
    let kind = match class.rsplit('.').next().unwrap_or_default() {
        _ if content.is_none() => class,
        "FeaturesDict" => "featuresDict",
        "Dataset" | "Sequence" => "sequence",
        "Tensor" | "Scalar" => "tensor",
        "Image" => "image",
        "Text" => "text",
        "ClassLabel" => "classLabel",
        _ => class,
    };
    (kind, content.unwrap_or(&Json::Null))
}

/// Unknown sides and lengths are -1 or null.
fn side(json: &Json) -> usize {
    json::count(json).map_or(Field::VARIABLE, |side| side as usize)
}

/// `lengths` are those of the sequences that the node is in.
fn add(key: String, lengths: &[usize], node: &Json, features: &mut Vec<Feature>) {
    let (kind, body) = kind_of(node);
    // TFDS 4.5 has the body of today's node in an old one, and the other way round, usually as text.
    let parsed = body.as_str().and_then(|text| json::parse(text.as_bytes()).ok());
    let mut body = parsed.as_ref().unwrap_or(body);
    if kind == "featuresDict" && node.get("proto_cls").is_some() {
        body = &body["features"];
    }
    let plain = |dtype| Ok(Readable::new(Field::new(&*key, dtype, &[]), Encoding::None));
    let content = match kind {
        "featuresDict" => {
            for (name, member) in body.as_object().into_iter().flatten() {
                let key = if key.is_empty() { name.clone() } else { format!("{key}/{name}") };
                add(key, lengths, member, features);
            }
            return;
        }
        "sequence" if lengths.len() <= MAX_RANK => {
            // A protocol buffer leaves out a length of 0, and a `Dataset` has none.
            let length = Some(side(&body["length"])).filter(|&length| length > 0);
            let lengths = [lengths, &[length.unwrap_or(Field::VARIABLE)]].concat();
            return add(key, &lengths, &body["feature"], features);
        }
        "tensor" | "image" => tensor(&key, body, kind == "image"),
        "text" => plain(DType::Text),
        "classLabel" => plain(DType::I64),
        other => Err(format!("of the kind {other:?}, which cannot be stored")),
    };
    let in_steps = lengths.get(1..).unwrap_or_default();
    let content = content.and_then(|leaf| leaf.in_sequences(in_steps)).and_then(storable);
    features.push(Feature { key, depth: lengths.len(), content });
}

fn tensor(key: &str, body: &Json, is_image: bool) -> Result<Readable, String> {
    let sides = body["shape"].as_array().or(body["shape"]["dimensions"].as_array());
    let shape: Vec<usize> = sides.into_iter().flatten().map(side).collect();
    let dtype = match body["dtype"].as_str().unwrap_or_default() {
        "string" | "str_" | "object" if shape.is_empty() => Some(DType::Text),
        "bool_" => Some(DType::Bool),
        name => DType::from_name(name).filter(|dtype| dtype.size().is_some()),
    };
    let dtype = dtype.ok_or_else(|| {
        format!(
            "of the type {} and shape {}, which cannot be stored",
            body["dtype"],
            shape::shown(&shape)
        )
    })?;
    let encoding = match body["encoding"].as_str().map(str::to_lowercase).as_deref() {
        Some("bytes") => Encoding::Bytes,
        Some("zlib") => Encoding::Zlib,
        _ => Encoding::None,
    };
    Ok(Readable::new(Field { is_encoded: is_image, ..Field::new(key, dtype, &shape) }, encoding))
}

/// Or the reason why no table can have it, once its sides are known.
fn storable(readable: Readable) -> Result<Readable, String> {
    let (field, leaf) = (&readable.field, readable.leaf());
    let has_sequences = field.shape.len() > leaf.shape.len();
    if readable.is_unmeasured() {
        Ok(readable)
    } else if leaf.is_encoded && !leaf.can_be_encoded() {
        Err(format!("an image of the shape {:?}", leaf.shape))
    } else if (has_sequences || field.is_ragged()) && field.check().is_err() {
        Err(format!("{field}, which cannot be stored"))
    } else {
        Ok(readable)
    }
}

/// A feature that is unmeasured, with the sides that the records have.
pub(super) fn measured(readable: Readable, sides: Sides) -> Result<Readable, String> {
    match sides {
        Sides::Agreeing(sides) if !shape::is_ragged(&sides) => storable(readable.measured(&sides)),
        _ => Err(format!("of no fixed shape, {}", shape::shown(&readable.field.shape))),
    }
}
