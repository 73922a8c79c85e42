//! What each field is to LeRobot.

use std::path::Path;

use engine::model::{Attribute, Attributes, DType, Field, Result};
use serde_json::{Map, Value as Json, json};

use super::videos::{self, CopiedVideo};
use crate::containers::json;
use crate::export::exported::Exported;
use crate::lerobot::{DEPTH_PARAMETERS, FEATURES, is_depth_map, key_of};

pub(super) const TIMESTAMP: &str = "timestamp";
/// They follow from a frame's place in the export, and replace any fields of their names.
pub(super) const INDEXES: [&str; 4] = ["frame_index", "episode_index", "index", "task_index"];
pub(super) const TASK: &str = "task";
pub(super) const DONE: &str = "next.done";
const MOST_AXES: usize = 5;

pub(super) struct Feature {
    pub key: String,
    pub field: Field,
    pub is_image: bool,
    pub video: Option<CopiedVideo>,
    /// What the dataset that it was imported from had under this key, or null.
    pub source: Json,
}

pub(super) struct Features {
    pub all: Vec<Feature>,
    /// Whether [`DONE`] is made from the episodes' ends.
    pub adds_done: bool,
    pub notes: Vec<String>,
}

/// An attribute that holds JSON; null if there is none.
pub(super) fn parsed(attributes: &Attributes, name: &str) -> Json {
    let Some(Attribute::Text(text)) = attributes.get(name) else { return Json::Null };
    json::parse(text.as_bytes()).unwrap_or_default()
}

impl Features {
    pub fn of(table: &Exported<'_>, attributes: &Attributes) -> Self {
        let (sources, mut all) = (parsed(attributes, FEATURES), Vec::<Feature>::new());
        let mut notes = Vec::new();
        for field in &table.stored {
            let (name, is_number) = (&*field.name, field.is_one_number());
            if (INDEXES.contains(&name) && is_number)
                || (name == TASK && field.dtype == DType::Text)
            {
                continue;
            } else if matches!(field.dtype, DType::Bytes | DType::BF16)
                || field.width() == Some(0)
                || field.shape.len() > MOST_AXES
            {
                notes.push(format!("field {name:?} is left out, since LeRobot has no {field}"));
                continue;
            }
            let channels = field.shape.last().copied().unwrap_or(0);
            let was_array = sources[key_of(name, false)]["dtype"] == field.dtype.name();
            let is_image = field.is_image()
                && !was_array
                && matches!((field.dtype, channels), (DType::U8, 1 | 3) | (DType::U16, 1));
            let wanted = key_of(name, is_image);
            let is_taken = |key: &str| {
                INDEXES.contains(&key)
                    || key == TASK
                    || (key == TIMESTAMP && !is_number)
                    || key.bytes().all(|byte| byte == b'.')
                    || all.iter().any(|other| other.key == key)
            };
            let mut key = wanted.clone();
            while is_taken(&key) {
                key.push('_');
            }
            if key != wanted {
                notes.push(format!("field {name:?} is {key:?}, since {wanted:?} is not free"));
            }
            let (source, field) = (sources[&key].clone(), field.clone());
            all.push(Feature { key, field, is_image, video: None, source });
        }
        let adds_done = all.iter().all(|feature| feature.key != DONE)
            && table.episodes.iter().any(|episode| episode.end.terminated);
        Self { all, adds_done, notes }
    }

    pub fn copy_videos(&mut self, table: &mut Exported<'_>, folder: &Path, fps: f64) -> Result<()> {
        let is_encoded = |feature: &&mut Feature| feature.is_image && feature.field.is_encoded;
        let cameras = Vec::from_iter(self.all.iter_mut().filter(is_encoded));
        let share = 0.5 / cameras.len() as f64;
        for Feature { key, field, video, .. } in cameras {
            match videos::copy(table, (key, field), (folder, fps), share)? {
                Ok(copied) => *video = Some(copied),
                Err(reason) => self.notes.extend(reason.map(|reason| {
                    format!("the video of {key:?} is written as PNG images, since {reason}")
                })),
            }
        }
        Ok(())
    }

    /// The field of each key.
    pub fn fields(&self) -> Map<String, Json> {
        self.all.iter().map(|feature| (feature.key.clone(), feature.field.name().into())).collect()
    }
}

impl Feature {
    pub fn is_depth(&self) -> bool {
        self.is_image && self.field.dtype == DType::U16
    }

    /// Its entry in `info.json`. Unless the statistics are its source's, depths are in millimetres.
    pub fn describe(&self, is_video: bool, has_sources_statistics: bool, fps: &Json) -> Json {
        let Field { dtype, shape, .. } = &self.field;
        if !self.is_image {
            let dtype = if *dtype == DType::Text { "string" } else { dtype.name() };
            return describe_array(&self.source, dtype, shape);
        }
        let dtype = if is_video { "video" } else { "image" };
        let is_as_before = self.source["dtype"] == dtype;
        let mut entry = if is_as_before { self.source.clone() } else { json!({ "dtype": dtype }) };
        let mut info = Json::Object(entry["info"].as_object().cloned().unwrap_or_default());
        if self.is_depth() != is_depth_map(&entry) {
            info["is_depth_map"] = self.is_depth().into();
        }
        if self.is_depth() {
            let unit = self.source["info"].get("depth_unit").filter(|_| has_sources_statistics);
            info["depth_unit"] = unit.cloned().unwrap_or("mm".into());
        }
        if is_video {
            let sides = ["video.height", "video.width", "video.channels"].into_iter().zip(shape);
            sides.for_each(|(name, &side)| info[name] = side.into());
            info["video.fps"] = fps.clone();
        }
        if let Some(video) = &self.video {
            info["video.codec"] = video.codec.into();
            let values = video.depth.map(|scale| {
                [
                    scale.least.into(),
                    scale.greatest.into(),
                    scale.shift.into(),
                    (scale.is_logarithmic != 0).into(),
                ]
            });
            for (name, value) in DEPTH_PARAMETERS.into_iter().zip(values.into_iter().flatten()) {
                info[name] = value;
            }
        }
        let (mut sides, mut names) = (shape.to_vec(), ["height", "width", "channels"]);
        if entry["shape"][0] == shape[2] && entry["shape"][2] != shape[2] {
            sides.rotate_right(1);
            names.rotate_right(1);
        }
        entry["shape"] = json!(sides);
        if !entry["names"].is_array() {
            entry["names"] = json!(names);
        }
        if info != json!({}) {
            entry["info"] = info;
        }
        entry
    }
}

/// What `source` says beyond the type is kept as long as the shape is the same.
pub(super) fn describe_array(source: &Json, dtype: &str, shape: &[usize]) -> Json {
    let shape = json!(if shape.is_empty() { &[1] } else { shape });
    if source["shape"] != shape {
        return json!({ "dtype": dtype, "shape": shape, "names": null });
    }
    let mut entry = source.clone();
    entry["dtype"] = dtype.into();
    entry
}
