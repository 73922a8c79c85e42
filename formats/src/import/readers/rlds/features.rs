//! `features.json`, which has the types and shapes that the records lack, and reading by it.

use std::io::Read;
use std::ops::Range;

use engine::model::cast::Number;
use engine::model::{Array, Context, DType, Field, Result, bail, cast, error};
use serde_json::Value as Json;

use super::example::{Example, List, integers};
use crate::containers::json;
use crate::errors::unreadable;
use crate::values::zeroed;

pub(super) const FLAGS: [&str; 3] = ["steps/is_first", "steps/is_last", "steps/is_terminal"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    /// As the list's own numbers or strings.
    None,
    /// A string of raw values for each step.
    Bytes,
    Zlib,
}

/// A leaf of the tree.
pub(super) struct Feature {
    pub key: String,
    /// How many sequences it is in.
    pub depth: usize,
    /// Or the reason why it cannot be stored.
    pub content: Result<Readable, String>,
}

/// A feature that can be stored.
#[derive(Clone)]
pub(super) struct Readable {
    /// Named as its key.
    pub field: Field,
    encoding: Encoding,
}

pub(super) fn leaves(tree: &Json) -> Vec<Feature> {
    let mut features = Vec::new();
    add(String::new(), 0, tree, &mut features);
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

fn add(key: String, depth: usize, node: &Json, features: &mut Vec<Feature>) {
    let (kind, body) = kind_of(node);
    // TFDS 4.5 has the body of today's node in an old one, and the other way round, usually as text.
    let parsed = body.as_str().and_then(|text| json::parse(text.as_bytes()).ok());
    let mut body = parsed.as_ref().unwrap_or(body);
    if kind == "featuresDict" && node.get("proto_cls").is_some() {
        body = &body["features"];
    }
    let plain =
        |dtype| Ok(Readable { field: Field::new(&*key, dtype, &[]), encoding: Encoding::None });
    let content = match kind {
        "featuresDict" => {
            for (name, member) in body.as_object().into_iter().flatten() {
                let key = if key.is_empty() { name.clone() } else { format!("{key}/{name}") };
                add(key, depth, member, features);
            }
            return;
        }
        "sequence" => return add(key, depth + 1, &body["feature"], features),
        _ if depth > 1 => Err("a sequence in each step, which has no fixed shape".into()),
        "tensor" | "image" => tensor(&key, body, kind == "image"),
        "text" => plain(DType::Text),
        "classLabel" => plain(DType::I64),
        other => Err(format!("of the kind {other:?}, which cannot be stored")),
    };
    features.push(Feature { key, depth, content });
}

fn tensor(key: &str, body: &Json, is_image: bool) -> Result<Readable, String> {
    let sides = body["shape"].as_array().or(body["shape"]["dimensions"].as_array());
    let side = |side| json::count(side).map(|side| side as usize);
    let shape: Option<Vec<usize>> = sides.into_iter().flatten().map(side).collect();
    let shape = shape.ok_or("of no fixed shape")?;
    let dtype = match body["dtype"].as_str().unwrap_or_default() {
        "string" | "str_" | "object" if shape.is_empty() => Some(DType::Text),
        "bool_" => Some(DType::Bool),
        name => DType::from_name(name).filter(|dtype| dtype.size().is_some()),
    };
    let dtype = dtype.ok_or_else(|| {
        format!("of the type {} and shape {shape:?}, which cannot be stored", body["dtype"])
    })?;
    let encoding = match body["encoding"].as_str().map(str::to_lowercase).as_deref() {
        Some("bytes") => Encoding::Bytes,
        Some("zlib") => Encoding::Zlib,
        _ => Encoding::None,
    };
    let field = Field { is_encoded: is_image, ..Field::new(key, dtype, &shape) };
    if is_image && !field.can_be_encoded() {
        return Err(format!("an image of the shape {shape:?}"));
    }
    Ok(Readable { field, encoding })
}

/// The rows of an episode, by its flags or else by any other of its features.
pub(super) fn rows_of<'a>(
    example: &Example<'_>,
    others: impl Iterator<Item = &'a Readable>,
) -> usize {
    let flags = FLAGS.iter().filter_map(|flag| Some(example.get(flag)?.len()));
    let others = others.filter_map(|f| example.get(&f.field.name)?.len().checked_div(f.elements()));
    flags.chain(others).next().unwrap_or(0)
}

impl Readable {
    /// How many of a list's elements one step has.
    fn elements(&self) -> usize {
        let is_one_string = self.field.is_encoded || self.encoding != Encoding::None;
        if is_one_string { 1 } else { self.field.shape.iter().product() }
    }

    /// Refuses an episode that does not have so many rows of it.
    pub fn check(&self, example: &Example<'_>, rows: usize) -> Result<()> {
        let (field @ Field { name: key, .. }, each) = (&self.field, self.elements());
        let found =
            example.get(key).ok_or_else(|| error!(InvalidInput, "it has no {key:?}"))?.len();
        if Some(found) != each.checked_mul(rows) {
            bail!(
                InvalidInput,
                "{key:?} has {found} values, but {rows} steps of {field} need {each} each"
            );
        }
        Ok(())
    }

    /// Fills `rows` of `out` from an episode that has been checked to have that many.
    pub fn read(&self, example: &Example<'_>, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let key = &self.field.name;
        decode(example.get(key).unwrap_or(&List::Empty), self.encoding, out, rows)
            .at(|| format!("{key:?}"))
    }

    pub fn read_alone(&self, example: &Example<'_>, rows: usize) -> Result<Array> {
        self.check(example, rows)?;
        let mut array = zeroed(&self.field, rows)?;
        self.read(example, &mut array, 0..rows).map(|()| array)
    }

    /// An episode's single value. One that cannot be read as its type is tried as bytes.
    pub fn read_single(&self, example: &Example<'_>) -> Result<Array> {
        self.read_alone(example, 1).or_else(|error| {
            let field = Field { dtype: DType::Bytes, ..self.field.clone() };
            Self { field, ..*self }.read_alone(example, 1).map_err(|_| error)
        })
    }
}

fn decode(list: &List<'_>, encoding: Encoding, out: &mut Array, rows: Range<usize>) -> Result<()> {
    let (dtype, size) = (out.dtype(), out.dtype().size().unwrap_or(0));
    match (list, encoding) {
        (List::Empty, _) => {}
        (List::Strings(items), _) if size == 0 => {
            for (row, item) in rows.clone().zip(items) {
                if dtype == DType::Text && str::from_utf8(item).is_err() {
                    bail!(InvalidInput, "step {}: its text is not UTF-8", row - rows.start);
                }
                out.set_row(row, item);
            }
        }
        (List::Strings(items), Encoding::Bytes | Encoding::Zlib) => {
            for (step, (row, item)) in rows.zip(items).enumerate() {
                let mut values: Box<dyn Read> = match encoding {
                    Encoding::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(*item)),
                    _ => Box::new(*item),
                };
                let row = out.rows_mut(row..row + 1);
                let more = values.read_exact(row).and_then(|()| values.read(&mut [0]));
                let more = more.map_err(|cause| unreadable("its shape's values", &cause));
                if more.at(|| format!("step {step}"))? > 0 {
                    bail!(InvalidInput, "step {step}: it has more values than its shape");
                }
            }
        }
        (List::Floats(runs), Encoding::None) if dtype.is_float() => {
            let mut out = out.rows_mut(rows);
            for run in runs {
                let converted =
                    (dtype != DType::F32).then(|| cast::convert(run, DType::F32, dtype));
                let converted = converted.transpose()?;
                let bytes = converted.as_deref().unwrap_or(run);
                if let Some(out) = out.split_off_mut(..bytes.len()) {
                    out.copy_from_slice(bytes);
                }
            }
        }
        (List::Integers(runs), Encoding::None) if size > 0 && !dtype.is_float() => {
            for (value, out) in integers(runs).zip(out.rows_mut(rows).chunks_exact_mut(size)) {
                let value = if dtype == DType::U64 { (value as u64).into() } else { value.into() };
                let number = Number::Int(value);
                if !number.store(dtype, out) {
                    bail!(InvalidInput, "{number} does not fit {dtype}");
                }
            }
        }
        _ => bail!(InvalidInput, "it is not stored as {dtype} would be"),
    }
    Ok(())
}
