//! What each array of a group is for, by its name.

use std::collections::BTreeSet;

use engine::model::schema::{NEXT_PREFIX, TERMINATED, TRUNCATED};
use engine::model::{Result, bail};

use crate::containers::Container;
use crate::import::readers::names::Meaning::{self, *};
use crate::import::readers::names::{self, Cue, Named};
use crate::import::source::Listing;

/// An array that may become a field.
pub(super) struct Value {
    pub key: String,
    pub name: String,
    pub role: Option<Meaning>,
    pub cue: Option<Cue>,
    pub is_excluded: bool,
}

/// An array that ends episodes, and so is no field.
pub(super) struct Flag {
    pub key: String,
    pub terminates: bool,
    /// Whether it counts only where the other flag is not set.
    pub gives_way: bool,
}

/// The names of arrays within their group.
pub(super) struct Keys {
    /// In the order of the table's fields.
    pub values: Vec<Value>,
    pub flags: Vec<Flag>,
    /// An array that has a row for each step, and no more.
    pub measure: String,
}

impl Keys {
    pub fn new(file: &dyn Container, ids: &[&str], listing: &mut Listing) -> Result<Self> {
        let options = listing.options.clone();
        let choices = &options.choices;
        let keys = BTreeSet::from_iter(ids.iter().flat_map(|id| file.names_after(id)));
        let mut named = Vec::from_iter(keys.iter().map(|key| Named::whole(key, choices)));
        let has_rival = names::settle(&mut Vec::from_iter(&mut named), listing)?.is_some();
        let (mut values, mut flags) = (Vec::new(), Vec::new());
        for (key, named) in keys.into_iter().map(String::from).zip(named) {
            let (role, cue, name) = (named.role(choices), named.cue(choices), named.name);
            let terminates = match role.filter(|_| cue == Some(Cue::End)) {
                Some(Terminated) => true,
                Some(Truncated) => false,
                Some(Done) if [TERMINATED, TRUNCATED].contains(&&*name) => name == TERMINATED,
                _ => {
                    let is_excluded = options.excludes(&key, &name);
                    values.push(Value { key, name, role, cue, is_excluded });
                    continue;
                }
            };
            // Options that name it have taken effect.
            options.wants(&key, &name);
            choices.renames.iter().for_each(|(old, _)| _ = options.matches(old, &key, &name));
            flags.push(Flag { key, terminates, gives_way: has_rival && role == Some(Done) });
        }
        values.sort_by_key(|value| {
            let rank = [Observation, Action, Reward].iter().position(|&r| value.role == Some(r));
            (value.name.starts_with(NEXT_PREFIX), rank.unwrap_or(usize::MAX))
        });
        let mut keys = Self { values, flags, measure: String::new() };
        keys.measure = keys.find_measure(file, ids[0], listing)?;
        Ok(keys)
    }

    pub fn of(&self, role: Meaning) -> impl Iterator<Item = &str> {
        let is_taken = move |value: &&Value| value.role == Some(role) && !value.is_excluded;
        self.values.iter().filter(is_taken).map(|value| &*value.key)
    }

    /// Those that have one number for each step.
    pub fn scalars(&self) -> impl Iterator<Item = &str> {
        self.of(Reward).chain(self.flags.iter().map(|flag| &*flag.key))
    }

    fn find_measure(&self, file: &dyn Container, id: &str, listing: &Listing) -> Result<String> {
        let wanted = self.values.iter().filter(|v| listing.options.wants(&v.key, &v.name));
        let found = (self.of(Action).chain(self.scalars()))
            .chain([NextObservation, Observation].into_iter().flat_map(|role| self.of(role)))
            .chain(wanted.map(|value| &*value.key));
        // An array that cannot be read says why, if no other can.
        let mut failure = None;
        for key in found {
            match file.rows_of(&format!("{id}{key}")) {
                Ok(_) => return Ok(key.into()),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        listing.options.check_all_used()?;
        bail!(InvalidInput, "it has no array with a row for each step")
    }
}
