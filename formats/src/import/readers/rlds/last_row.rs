//! What the last row of an episode is. RLDS specifies a final observation, but many datasets put a
//! step there, and some do either, by how the episode ended.

use std::collections::BTreeSet;

use engine::model::Result;
use engine::model::schema::is_within;

use super::example::Example;
use super::features::Feature;
use super::readable::{FLAGS, Readable};
use crate::values::is_blank;

pub(super) struct Judge {
    /// The reward and the action, whether or not they are imported.
    telling: Vec<Readable>,
    /// For episodes that time out and for those that terminate, whether all end in a step.
    ends_in_steps: [bool; 2],
}

/// The kinds of last row that there are: whether it is blank, and its [`ending`].
pub(super) type Seen = BTreeSet<(bool, usize)>;

impl Judge {
    pub fn new(features: &[Feature]) -> Result<Self> {
        let mut telling = Vec::new();
        for group in ["steps/reward", "steps/action"] {
            let own = features.iter().filter(|f| f.depth > 0 && is_within(&f.key, group));
            telling.extend(own.filter_map(|feature| feature.content.clone().ok()));
        }
        telling.retain(|feature| !feature.is_unmeasured());
        telling.iter().try_for_each(|feature| feature.field.check())?;
        Ok(Self { telling, ends_in_steps: [false; 2] })
    }

    /// Whether the last of `rows` holds only an observation. `known` may have a feature's last value.
    pub fn is_final<'a>(
        &self,
        example: &Example<'_>,
        rows: usize,
        known: impl Fn(&str) -> Option<&'a [u8]>,
    ) -> Result<bool> {
        let mut is_final =
            rows > 0 && example.last_flag(FLAGS[1]) && !self.ends_in_steps[ending(example)];
        for feature in &self.telling {
            is_final = is_final
                && match known(&feature.field.name) {
                    Some(value) => is_blank(value),
                    None => is_blank(feature.read_alone(example, rows)?.row(rows - 1)),
                };
        }
        Ok(is_final)
    }

    /// A discrete action of 0 is an ordinary one, so a blank row alone does not tell.
    fn has_discrete_actions(&self) -> bool {
        let mut actions = self.telling.iter().filter(|f| is_within(&f.field.name, "steps/action"));
        actions.all(|action| !action.field.dtype.is_float())
    }

    pub fn telling(&self) -> &[Readable] {
        &self.telling
    }

    /// What an episode adds to [`Seen`], if it has "is_last" and can be read.
    pub fn last_row_of(&self, example: &Example<'_>) -> Option<(bool, usize)> {
        let is_blank = self.is_final(example, example.get(FLAGS[1])?.len(), |_| None).ok()?;
        example.last_flag(FLAGS[1]).then_some((is_blank, ending(example)))
    }

    /// Whether no further episode could change the conclusion.
    pub fn has_enough(&self, seen: &Seen) -> bool {
        !self.has_discrete_actions() && seen.iter().any(|&(is_blank, _)| is_blank)
    }

    /// Takes in what all shards have shown, and returns whether any episode has a final observation.
    pub fn conclude(&mut self, seen: Seen) -> bool {
        if self.has_discrete_actions() {
            self.ends_in_steps = [0, 1].map(|ending| seen.contains(&(false, ending)));
        }
        (0..2).any(|ending| seen.contains(&(true, ending)) && !self.ends_in_steps[ending])
    }
}

fn ending(example: &Example<'_>) -> usize {
    example.last_flag(FLAGS[2]).into()
}
