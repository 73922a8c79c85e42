//! An array's metadata: whether it can be read, and the form in which the Zarr library takes it.

use base64::prelude::{BASE64_STANDARD, Engine};
use engine::model::limits::{MAX_RANK, MAX_VALUE_BYTES};
use engine::model::{DType, Result, bail};
use npyz::{TypeChar, TypeStr};
use serde::Deserialize;
use serde_json::Value as Json;
use zarrs::array::ArrayMetadata;

use super::codecs;
use crate::containers::npy::{PICKLED, number_type};
use crate::errors::unreadable;

/// Those of the library that are tested against zarr-python. They only move or check bytes.
const LIBRARY_CODECS: [&str; 7] = [
    "bytes",
    "numcodecs.shuffle",
    "sharding_indexed",
    "shuffle",
    "transpose",
    "vlen-bytes",
    "vlen-utf8",
];

pub(super) struct Description {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// As it was written.
    pub fill_value: Json,
    /// What it is stored with that cannot be read.
    pub unknown: Option<String>,
    json: Json,
}

impl Description {
    /// The inner error is why its elements cannot be stored.
    pub fn new(mut json: Json) -> Result<Result<Self, String>> {
        let shape = Vec::<u64>::deserialize(&json["shape"]).map_err(|e| unreadable("Zarr", &e))?;
        if shape.len() > MAX_RANK + 1 {
            bail!(InvalidInput, "it has {} axes; the limit is {}", shape.len(), MAX_RANK + 1);
        }
        let (fill_value, mut codecs) = (json["fill_value"].clone(), Vec::new());
        adapt_codecs(&mut json, &mut codecs);
        let dtype = match adapt_type(&mut json, &codecs) {
            Ok(dtype) if dtype.size().is_none() && shape.len() > 1 => {
                return Ok(Err("several texts a step, which cannot be stored".into()));
            }
            Ok(dtype) => dtype,
            Err(reason) => return Ok(Err(reason)),
        };
        let grid = json["chunk_grid"]["name"].as_str().filter(|grid| *grid != "regular");
        let codec = codecs.iter().find(|codec| !LIBRARY_CODECS.contains(&&***codec));
        let unknown = codec.map(|codec| format!("the codec {codec:?}"));
        let unknown = unknown.or(grid.map(|grid| format!("the chunk grid {grid:?}")));
        Ok(Ok(Self { dtype, shape, fill_value, unknown, json }))
    }

    pub fn metadata(&self) -> Result<ArrayMetadata> {
        let metadata = match self.json["zarr_format"].as_u64() {
            Some(2) => Deserialize::deserialize(&self.json).map(ArrayMetadata::V2),
            _ => Deserialize::deserialize(&self.json).map(ArrayMetadata::V3),
        };
        let metadata = metadata.map_err(|cause| unreadable("Zarr", &cause))?;
        if let ArrayMetadata::V3(v3) = &metadata
            && let Some((name, _)) = v3.additional_fields.iter().find(|f| f.1.must_understand())
        {
            bail!(InvalidInput, "it needs the extension {name:?}; save it without that");
        }
        Ok(metadata)
    }
}

/// Names our own decompressors, also within shards, and lists the other codecs.
fn adapt_codecs(json: &mut Json, others: &mut Vec<String>) {
    let parts = json.as_object_mut().into_iter().flatten();
    for (_, part) in parts.filter(|part| ["codecs", "filters", "compressor"].contains(&&**part.0)) {
        let list = match part {
            Json::Array(list) => &mut list[..],
            single => std::slice::from_mut(single),
        };
        for codec in list {
            if let Some(inner) = codec.get_mut("configuration") {
                adapt_codecs(inner, others);
            }
            let place = ["/id", "/name"].into_iter().find(|place| codec.pointer(place).is_some());
            if let Some(Json::String(name)) = codec.pointer_mut(place.unwrap_or_default()) {
                match codecs::registered_name(name) {
                    Some(own) => *name = own,
                    None => others.push(name.clone()),
                }
            }
        }
    }
}

/// Finds the type. Where the library lacks it, or a way that zarr-python has to write its fill
/// value, puts in one that has the same bytes.
fn adapt_type(json: &mut Json, codecs: &[String]) -> Result<DType, String> {
    let is_v2 = json["zarr_format"] == 2;
    let key = if is_v2 { "dtype" } else { "data_type" };
    let (given, has) = (json[key].clone(), |codec| codecs.iter().any(|name| name == codec));
    let name = given.as_str().or(given["name"].as_str()).unwrap_or_default();
    let width = given["configuration"]["length_bytes"].as_u64();
    let (dtype, width) = match (name, name.parse::<TypeStr>().ok().filter(|_| is_v2)) {
        _ if has("pickle") => return Err(PICKLED.into()),
        ("|O" | "string", _) if has("vlen-utf8") => (Some(DType::Text), None),
        ("|O" | "bytes" | "variable_length_bytes", _) if has("vlen-bytes") => {
            (Some(DType::Bytes), None)
        }
        ("fixed_length_utf32", _) => (Some(DType::Text), width),
        ("null_terminated_bytes", _) => (Some(DType::Bytes), width),
        (_, Some(kind)) => match kind.type_char() {
            TypeChar::UnicodeStr => (Some(DType::Text), Some(kind.size_field().saturating_mul(4))),
            TypeChar::ByteStr => (Some(DType::Bytes), Some(kind.size_field())),
            _ => (number_type(&kind), None),
        },
        _ => (DType::from_name(name).filter(|dtype| dtype.size().is_some()), None),
    };
    let dtype = dtype.ok_or_else(|| format!("of the type {given}, which cannot be stored"))?;
    if let Some(width) = width.filter(|&width| width > MAX_VALUE_BYTES as u64) {
        return Err(format!("of texts of {width} bytes, over the limit of {MAX_VALUE_BYTES}"));
    }
    let fill = &mut json["fill_value"];
    match fill.as_f64() {
        _ if dtype.size().is_none() && !fill.is_string() => *fill = "".into(),
        Some(whole) if fill.is_f64() && !dtype.is_float() && whole as i64 as f64 == whole => {
            *fill = (whole as i64).into();
        }
        _ => {}
    }
    match (dtype, width) {
        (DType::Bytes, Some(width)) => {
            if let Some(Ok(mut bytes)) = fill.as_str().map(|text| BASE64_STANDARD.decode(text)) {
                bytes.resize(width as usize, 0);
                *fill = BASE64_STANDARD.encode(bytes).into();
            }
            json[key] = if is_v2 { format!("|V{width}") } else { format!("r{}", 8 * width) }.into();
        }
        (DType::Bytes, None) if is_v2 => json[key] = "|VX".into(),
        _ if is_v2 && dtype.size() == Some(1) => json[key] = name.replace(['<', '>'], "|").into(),
        _ => {}
    }
    Ok(dtype)
}
