//! What the last row of an episode is. RLDS specifies a final observation, but many datasets put a
//! step there, and some do either, by how the episode ended.

use std::ops::Range;
use std::path::Path;

use super::example::Example;
use super::features::{Encoding, Feature};
use super::{FLAGS, is_blank, last_flag, read_alone, records};
use crate::data::Field;
use crate::data::schema::is_within;
use crate::error::Result;

/// The features that tell: the reward and the action, whether or not they are imported.
pub(super) struct Judge(Vec<(Field, Encoding)>);

impl Judge {
    pub fn new(features: &[Feature]) -> Result<Self> {
        let mut telling = Vec::new();
        for group in ["steps/reward", "steps/action"] {
            let own = features.iter().filter(|f| f.depth == 1 && is_within(&f.key, group));
            telling.extend(own.filter_map(|feature| feature.content.clone().ok()));
        }
        telling.iter().try_for_each(|feature| feature.0.check())?;
        Ok(Self(telling))
    }

    /// Whether the last of `rows` holds only an observation. `known` may have a feature's last value.
    pub fn is_final<'a>(
        &self,
        example: &Example<'_>,
        rows: usize,
        known: impl Fn(&str) -> Option<&'a [u8]>,
    ) -> Result<bool> {
        let mut is_final = rows > 0 && last_flag(example, FLAGS[1]);
        for (field, encoding) in &self.0 {
            is_final = is_final
                && match known(&field.name) {
                    Some(value) => is_blank(value),
                    None => is_blank(read_alone(example, field, *encoding, rows)?.row(rows - 1)),
                };
        }
        Ok(is_final)
    }

    /// Whether any of a shard's records ends in a final observation. It passes over their other
    /// features, and over a damaged record, which is reported when it is imported.
    pub fn finds_final(&self, shard: &Path, places: &[Range<u64>]) -> Result<bool> {
        let keys: Vec<&str> = self.0.iter().map(|f| &*f.0.name).chain([FLAGS[1]]).collect();
        let mut file = records::open(shard)?;
        let ends_in_final = |place: &Range<u64>| {
            let excerpt = Example::excerpt(&mut file, place, &keys).ok()?;
            let example = Example::parse(&excerpt).ok()?;
            self.is_final(&example, example.get(FLAGS[1])?.len(), |_| None).ok()
        };
        Ok(places.iter().filter_map(ends_in_final).any(|is_final| is_final))
    }
}
