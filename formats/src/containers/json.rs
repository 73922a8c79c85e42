//! JSON as Python writes it, with bare `NaN` and `Infinity`, which come as null.

use std::io::{BufReader, Read};
use std::path::Path;

use engine::model::limits::{MAX_SOURCE_ATTRIBUTE_BYTES, MAX_SOURCE_METADATA_BYTES};
use engine::model::{Attribute, Attributes, Context, Result, bail};
use jiter::{Jiter, JiterError, Peek};
use serde_json::{Map, Value as Json};

use super::{head, unicode};
use crate::containers::open_file;
use crate::errors::unreadable;

const MAX_DEPTH: usize = 64;

fn value(text: &mut Jiter<'_>, start: Peek, depth: usize) -> Result<Json, JiterError> {
    Ok(match start {
        _ if depth > MAX_DEPTH => text.known_skip(start).map(|()| Json::Null)?,
        Peek::Null => text.known_null().map(|()| Json::Null)?,
        Peek::True | Peek::False => text.known_bool(start)?.into(),
        Peek::String => text.known_str()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), text.known_array()?);
            while let Some(start) = next {
                items.push(value(text, start, depth + 1)?);
                next = text.array_step()?;
            }
            items.into()
        }
        Peek::Object => {
            let (mut members, mut next) = (Map::new(), text.known_object()?.map(str::to_owned));
            while let Some(key) = next {
                let start = text.peek()?;
                members.insert(key, value(text, start, depth + 1)?);
                next = text.next_key()?.map(str::to_owned);
            }
            members.into()
        }
        _ => serde_json::from_slice(text.next_number_bytes()?).unwrap_or_default(),
    })
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Json> {
    let mut text = Jiter::new(bytes).with_allow_inf_nan();
    let mut whole = || {
        let start = text.peek()?;
        let json = value(&mut text, start, 0)?;
        text.finish().map(|()| json)
    };
    whole().map_err(|cause| unreadable("JSON", &std::io::Error::other(cause.description(&text))))
}

/// A dataset's description, which an editor may have given a byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<Vec<u8>> {
    let len = path.metadata()?.len();
    if len > MAX_SOURCE_METADATA_BYTES {
        bail!(InvalidInput, "it has {len} bytes; the limit is {MAX_SOURCE_METADATA_BYTES}");
    }
    head(path)?;
    let mut text = Vec::new();
    let Err(cause) = unicode::decoded(BufReader::new(open_file(path)?)).read_to_end(&mut text)
    else {
        return Ok(text);
    };
    let line = text.split(|&byte| byte == b'\n').count() as u64;
    Err(unicode::fault(&cause, line).unwrap_or_else(|| cause.into()))
}

/// Its errors start with `name`.
pub(crate) fn read(folder: &Path, name: &str) -> Result<Json> {
    read_text(&folder.join(name)).and_then(|text| parse(&text)).at(|| name)
}

/// A count, which protocol buffers write as text.
pub(crate) fn count(json: &Json) -> Option<u64> {
    json.as_u64().or_else(|| json.as_str()?.parse().ok())
}

/// Adds the single values in `json` under `name`, with `/` between levels.
pub(crate) fn add_attributes(name: String, json: &Json, attributes: &mut Attributes) {
    let value: Attribute = match json {
        Json::Bool(value) => (*value).into(),
        Json::Number(number) => match number.as_i128() {
            Some(whole) => Attribute::Int(whole),
            None => number.as_f64().unwrap_or(f64::NAN).into(),
        },
        Json::String(text) if text.len() <= MAX_SOURCE_ATTRIBUTE_BYTES => text.as_str().into(),
        Json::Object(members) => {
            let add = |(key, json)| add_attributes(format!("{name}/{key}"), json, attributes);
            return members.iter().for_each(add);
        }
        _ => return,
    };
    attributes.insert(name, value);
}
