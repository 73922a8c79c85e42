//! The field that one column gives, or the columns of one vector, and whether it suits its meaning.

use std::collections::{HashMap, HashSet};

use engine::model::{DType, Field, Result, bail};

use super::columns::LogPick;
use super::file::{LogSource, is_cast_to_text};
use super::profile::{Profile, common_type};
use super::survey::LogSurvey;
use crate::import::readers::names::{Meaning, Named};
use crate::import::source::Listing;

/// How pandas names an index, and we a column with an empty heading.
const UNNAMED: [&str; 2] = ["Unnamed: ", "__index_level_"];

/// A column, or all those of a vector.
pub(super) struct Candidate<'a> {
    pub named: Named,
    pub members: Vec<LogColumn<'a>>,
}

pub(super) struct LogColumn<'a> {
    element: Option<usize>,
    pub key: &'a str,
    pub profile: &'a Profile,
}

pub(super) fn candidates<'a>(survey: &'a LogSurvey, listing: &mut Listing) -> Vec<Candidate<'a>> {
    let keys = survey.columns.iter().map(|column| &column.0);
    let groups = keys.flat_map(|key| key.match_indices('/').map(|(end, _)| &key[..end]));
    let groups: HashSet<&str> = groups.collect();
    let (mut candidates, mut vectors) = (Vec::<Candidate>::new(), HashMap::new());
    for (key, profile) in &survey.columns {
        if key.trim().is_empty() || UNNAMED.iter().any(|start| key.starts_with(start)) {
            if profile.has_values() {
                listing.leave_out(key, "a column with no name, such as an index");
            }
            continue;
        }
        // A null in place of an object only leaves its members missing.
        if !profile.has_values() && groups.contains(&**key) {
            continue;
        }
        let (named, new) = (Named::new(key, &listing.options.choices), candidates.len());
        let member = LogColumn { element: named.element, key, profile };
        let vector = named.element.map(|_| *vectors.entry(named.key.to_lowercase()).or_insert(new));
        match vector.and_then(|number| candidates.get_mut(number)) {
            Some(vector) => vector.members.push(member),
            None => candidates.push(Candidate { named, members: vec![member] }),
        }
    }
    candidates
}

impl Candidate<'_> {
    /// `None` if it is left out.
    pub fn pick(&mut self, listing: &mut Listing) -> Result<Option<LogPick>> {
        let options = &listing.options;
        let (key, role) = (self.named.key.clone(), self.named.role(&options.choices));
        let is_priority = options.choices.priority.as_ref() == Some(&key);
        self.members.sort_by_key(|member| member.element);
        let found = self.check_elements().and_then(|()| {
            let is_element = |member: &LogColumn<'_>| member.element.is_some();
            self.members.retain(|m| !is_element(m) || !options.excludes(m.key, m.key));
            self.field(role, is_priority)
        });
        let field = match found {
            Ok(field) => field,
            Err((key, reason)) if role.is_some() || is_priority => {
                bail!(InvalidInput, "column {key:?}: {reason}")
            }
            Err((_, reason)) => {
                listing.leave_out(&key, reason);
                return Ok(None);
            }
        };
        // Numbers that are printed in an unknown way would otherwise pass for texts unnoticed.
        let suspect = self.members.first().and_then(|LogColumn { profile, .. }| match role {
            Some(Meaning::Episode) => None,
            _ if is_cast_to_text(&self.named, options) => None,
            Some(_) if listing.format == "csv" => profile.first_text(),
            _ => profile.mixture(),
        });
        listing.warnings.extend(suspect.map(|why| format!("{key:?} is stored as text: {why}")));
        // One short row may as well be damage.
        let uneven = self.members.first().and_then(|member| member.profile.unevenness());
        listing.warnings.extend(uneven.map(|why| format!("{key:?} is stored as ragged: {why}")));
        let source = |member: &LogColumn<'_>| {
            let shape = if member.element.is_some() { &[][..] } else { &field.shape };
            // Parquet's observations and actions are not scanned for them.
            let may_have_gaps = member.profile.gap().is_some() || field.dtype == DType::Text;
            LogSource { field: Field::new(member.key, field.dtype, shape), may_have_gaps }
        };
        let sources = self.members.iter().map(source).collect();
        Ok(Some(LogPick { field, sources, unless: None }))
    }

    /// Elements count from 0 or from 1. An error has a key and a reason.
    fn check_elements(&self) -> Result<(), (String, String)> {
        let numbers = self.members.iter().filter_map(|member| Some((member.element?, member.key)));
        let first = numbers.clone().next().map_or(0, |first| first.0.min(1));
        let misplaced = (first..).zip(numbers).find(|(expected, found)| *expected != found.0);
        let Some((expected, (_, key))) = misplaced else { return Ok(()) };
        Err((self.named.key.clone(), format!("{key:?} is where element {expected} should be")))
    }

    fn field(&self, role: Option<Meaning>, is_priority: bool) -> Result<Field, (String, String)> {
        let is_flag = role.is_some_and(Meaning::is_flag);
        let is_reward = role == Some(Meaning::Reward);
        let mut whole: Option<Field> = None;
        for &LogColumn { element, key, profile } in &self.members {
            let blame = |reason: String| (key.to_owned(), reason);
            let gap = || profile.gap().cloned();
            let fault = match role {
                Some(Meaning::Episode) => gap(),
                Some(role) if role.is_value() && profile.is_text() => profile.mixture(),
                Some(_) => profile.mixture().or_else(gap),
                None => gap().filter(|_| is_priority),
            };
            fault.map_or(Ok(()), |fault| Err(blame(fault)))?;
            let mut field = profile.field(&self.named.name).map_err(blame)?;
            let is_single = is_flag || is_priority || element.is_some();
            if let Some(uneven) = profile.unevenness()
                && (is_single || role == Some(Meaning::Episode))
            {
                return Err(blame(format!("{uneven}; it must be one value for each step")));
            }
            if field.dtype.size().is_none() && (is_single || is_reward) {
                let found = profile.first_text().unwrap_or_else(|| format!("it is {field}"));
                return Err(blame(format!("{found}, which is not a number")));
            }
            if (is_flag || element.is_some()) && !field.is_one_number() {
                return Err(blame(format!("it is {field}, and not one number for each step")));
            }
            let is_quoted_id = role == Some(Meaning::Episode) && profile.quoted_number.is_some();
            field.dtype = match &whole {
                // As numbers, "1.1" and "1.10" would be one episode.
                _ if is_quoted_id && field.dtype.is_float() => DType::Text,
                _ if is_flag && profile.is_binary() => DType::Bool,
                Some(whole) => common_type(whole.dtype, field.dtype).unwrap_or(field.dtype),
                None if is_reward && !field.dtype.is_float() => DType::F64,
                None => field.dtype,
            };
            if element.is_some() {
                field.shape = vec![self.members.len()];
            }
            whole = Some(field);
        }
        whole.ok_or_else(|| (self.named.key.clone(), "all its elements are excluded".into()))
    }
}
