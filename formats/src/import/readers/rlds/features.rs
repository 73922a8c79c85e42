//! `features.json`, which has the types and shapes that the records lack, and reading by it.

use std::io::Read;
use std::ops::Range;

use engine::model::cast::Number;
use engine::model::limits::MAX_VALUE_BYTES;
use engine::model::{Array, Context, DType, Field, Result, bail, cast, error, shape};
use serde_json::Value as Json;

use super::example::{Example, List, integers};
use crate::containers::json;
use crate::errors::unreadable;
use crate::values::{deal, zeroed};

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
    /// The key of the list that has its values.
    values: String,
    /// For a sequence in each step, the key of the list that has their lengths.
    lengths: Option<String>,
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
    let plain = |dtype| Ok(Readable::new(Field::new(&*key, dtype, &[]), Encoding::None));
    let content = match kind {
        "featuresDict" => {
            for (name, member) in body.as_object().into_iter().flatten() {
                let key = if key.is_empty() { name.clone() } else { format!("{key}/{name}") };
                add(key, depth, member, features);
            }
            return;
        }
        "sequence" => return add(key, depth + 1, &body["feature"], features),
        _ if depth > 2 => {
            Err("sequences in a sequence in each step, which cannot be stored".into())
        }
        "tensor" | "image" => tensor(&key, body, kind == "image"),
        "text" => plain(DType::Text),
        "classLabel" => plain(DType::I64),
        other => Err(format!("of the kind {other:?}, which cannot be stored")),
    };
    let content = if depth == 2 { content.and_then(Readable::into_sequence) } else { content };
    let content = content.and_then(|readable| match &readable.field {
        field if field.is_ragged() && field.check().is_err() => {
            Err(format!("{field}, which cannot be stored"))
        }
        _ => Ok(readable),
    });
    features.push(Feature { key, depth, content });
}

fn tensor(key: &str, body: &Json, is_image: bool) -> Result<Readable, String> {
    let sides = body["shape"].as_array().or(body["shape"]["dimensions"].as_array());
    let side = |side| json::count(side).map_or(Field::VARIABLE, |side| side as usize);
    let shape: Vec<usize> = sides.into_iter().flatten().map(side).collect();
    if shape::is_ragged(&shape[shape.len().min(usize::from(!is_image))..]) {
        return Err(format!("of no fixed shape, {}", shape::shown(&shape)));
    }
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
    let field = Field { is_encoded: is_image, ..Field::new(key, dtype, &shape) };
    if is_image && !field.can_be_encoded() {
        return Err(format!("an image of the shape {shape:?}"));
    }
    Ok(Readable::new(field, encoding))
}

/// The rows of an episode, by its flags or else by any other of its features.
pub(super) fn rows_of<'a>(
    example: &Example<'_>,
    others: impl Iterator<Item = &'a Readable>,
) -> usize {
    let flags = FLAGS.iter().filter_map(|flag| Some(example.get(flag)?.len()));
    let others = others.filter_map(|feature| match &feature.lengths {
        Some(lengths) => Some(example.get(lengths)?.len()),
        None if feature.has_entries() => None,
        None => example.get(&feature.values)?.len().checked_div(feature.elements()),
    });
    flags.chain(others).next().unwrap_or(0)
}

impl Readable {
    fn new(field: Field, encoding: Encoding) -> Self {
        Self { values: field.name.clone(), field, encoding, lengths: None }
    }

    /// A sequence of these in each step.
    fn into_sequence(mut self) -> Result<Self, String> {
        if self.field.is_encoded {
            return Err("a sequence of images in each step, which cannot be stored".into());
        }
        self.field.shape.insert(0, Field::VARIABLE);
        let key = |part| format!("{}/ragged_{part}", self.field.name);
        Ok(Self { values: key("flat_values"), lengths: Some(key("row_lengths_0")), ..self })
    }

    /// Those of the lists that it is read from.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        [&*self.values].into_iter().chain(self.lengths.as_deref())
    }

    /// Whether its list has the entries of ragged values end to end, and not a value for each step.
    fn has_entries(&self) -> bool {
        self.lengths.is_some() || (self.field.is_ragged() && self.encoding == Encoding::None)
    }

    /// How many of a list's elements one step has, or one entry.
    fn elements(&self) -> usize {
        let is_one_string = self.field.is_encoded || self.encoding != Encoding::None;
        let sides = &self.field.shape[self.has_entries().into()..];
        if is_one_string { 1 } else { shape::cells(sides) }
    }

    /// How many entries each of `rows` steps has, once its list is known to have them.
    fn entries(&self, example: &Example<'_>, rows: usize) -> Result<Vec<usize>> {
        let (field @ Field { name: key, .. }, each) = (&self.field, self.elements());
        let found = list_of(example, &self.values)?.len();
        let lengths = match &self.lengths {
            // TFDS stacks an episode's tensors, so they have one length.
            None => vec![found / rows.saturating_mul(each).max(1); rows],
            Some(lengths) => match list_of(example, lengths)? {
                List::Integers(runs) => integers(runs).map(|len| len as usize).collect(),
                _ => Vec::new(),
            },
        };
        if lengths.len() != rows {
            bail!(InvalidInput, "{key:?} has the lengths of {} steps, not {rows}", lengths.len());
        }
        let entries = lengths.iter().copied().fold(0, usize::saturating_add);
        if entries.checked_mul(each) != Some(found) {
            bail!(
                InvalidInput,
                "{key:?} has {found} values, which do not fit the lengths of {rows} steps of {field}"
            );
        }
        Ok(lengths)
    }

    /// Refuses an episode that does not have so many rows of it.
    pub fn check(&self, example: &Example<'_>, rows: usize) -> Result<()> {
        if self.has_entries() {
            return self.entries(example, rows).map(drop);
        }
        let (field @ Field { name: key, .. }, each) = (&self.field, self.elements());
        let found = list_of(example, key)?.len();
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
        let list = example.get(&self.values).unwrap_or(&List::Empty);
        let place = || format!("{:?}", self.field.name);
        if !self.has_entries() {
            return decode(list, self.encoding, out, rows).at(place);
        }
        let lengths = self.entries(example, rows.len())?;
        let count = lengths.iter().sum();
        let mut entries = Array::try_zeroed_rows(out.dtype(), count, &self.field.shape[1..])?;
        // An empty list may be of any kind.
        if count > 0 {
            decode(list, self.encoding, &mut entries, 0..count).at(place)?;
        }
        deal(&entries, &lengths, &mut out.items_mut()[rows]);
        Ok(())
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
            Self { field, ..self.clone() }.read_alone(example, 1).map_err(|_| error)
        })
    }
}

fn list_of<'e, 'a>(example: &'e Example<'a>, key: &str) -> Result<&'e List<'a>> {
    example.get(key).ok_or_else(|| error!(InvalidInput, "it has no {key:?}"))
}

/// A ragged value, which is as long as its string.
fn read_ragged(values: impl Read, entry_bytes: usize) -> Result<Vec<u8>> {
    let mut item = Vec::new();
    let read = values.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut item);
    match read.map_err(|cause| unreadable("its shape's values", &cause))? {
        len if len > MAX_VALUE_BYTES => {
            bail!(InvalidInput, "it is over the limit of {MAX_VALUE_BYTES} bytes a step")
        }
        len if !len.is_multiple_of(entry_bytes) => {
            bail!(
                InvalidInput,
                "it has {len} bytes, but its shape needs a multiple of {entry_bytes}"
            )
        }
        _ => Ok(item),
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
                if let Some(entry_bytes) = shape::entry_bytes(dtype, out.shape()) {
                    let item = read_ragged(values, entry_bytes);
                    out.items_mut()[row] = item.at(|| format!("step {step}"))?;
                    continue;
                }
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
