//! Which of a log's columns are imported, and as what.

use std::collections::HashMap;

use engine::model::schema::{NEXT_PREFIX, TERMINATED, TRUNCATED};
use engine::model::{DType, Field, Result, bail, error};

use super::survey::{LogSurvey, Profile, common_type};
use crate::import::readers::names::{self, Meaning, Named};
use crate::import::source::{Listing, SourceColumn};
use crate::manifest::Manifest;

/// How pandas names an index, and we a column with an empty heading.
const UNNAMED: [&str; 2] = ["Unnamed: ", "__index_level_"];
const FLOATS_NOTE: &str =
    "fractions in text are float64; --cast NAME=float32 stores a field in half the room";

/// How to make one column of the listing.
pub(super) struct LogPick {
    pub field: Field,
    /// Each has the name of the column that it is read from. Several are a vector's elements.
    pub sources: Vec<Field>,
    /// The number of a flag that clears this one.
    pub unless: Option<usize>,
}

/// A column, or all those of a vector.
struct Candidate<'a> {
    named: Named,
    members: Vec<LogColumn<'a>>,
}

struct LogColumn<'a> {
    element: Option<usize>,
    key: &'a str,
    profile: &'a Profile,
}

pub(super) fn of_export(manifest: &Manifest, listing: &mut Listing) -> Result<Vec<LogPick>> {
    listing.options.episode_column();
    let listed = manifest.fields.iter().map(|listed| Ok((&*listed.key, listed.field()?)));
    let flags = [TERMINATED, TRUNCATED].map(|flag| (flag, Field::new(flag, DType::Bool, &[])));
    let priority = manifest.priority.iter().map(|key| (&**key, Field::new(key, DType::F32, &[])));
    let mut picks = Vec::new();
    for column in listed.chain(flags.into_iter().chain(priority).map(Result::<_>::Ok)) {
        let (key, field) = column?;
        if listing.wants(key, &field.name) {
            listing.add(SourceColumn::new(key, field.clone()))?;
            let sources = vec![Field { name: key.into(), ..field.clone() }];
            picks.push(LogPick { field, sources, unless: None });
        }
    }
    Ok(picks)
}

/// Adds the columns to the listing.
pub(super) fn choose(survey: &LogSurvey, listing: &mut Listing) -> Result<Vec<LogPick>> {
    let options = &listing.options.clone();
    let (choices, mut candidates) = (&options.choices, candidates(survey, listing));
    if matches!(&survey.columns[..], [(only, _)] if only == "item") {
        bail!(
            InvalidInput,
            "its one column, \"item\", is how RLlib writes whole episodes in MessagePack, which \
             may hold pickles and is not read; write steps with output_write_episodes=False"
        );
    }
    let mut named = Vec::from_iter(candidates.iter_mut().map(|candidate| &mut candidate.named));
    let clearing_flag = names::settle(&mut named, listing)?;
    candidates.sort_by_key(|candidate| candidate.named.name.starts_with(NEXT_PREFIX));

    let (mut picks, mut taken, mut pickled) = (Vec::new(), Vec::new(), Vec::new());
    for candidate in &mut candidates {
        if !listing.wants(&candidate.named.key, &candidate.named.name) {
            continue;
        }
        if candidate.members.iter().any(|member| member.profile.is_pickled) {
            pickled.push(candidate.named.key.clone());
        } else if let Some(pick) = candidate.pick(listing)? {
            listing.add(SourceColumn::new(&candidate.named.key, pick.field.clone()))?;
            picks.push(pick);
            taken.push(&*candidate);
        }
    }
    refuse_pickled(&pickled)?;
    check_distinct(&taken)?;
    pair_ragged(&mut picks, listing);
    let floats = taken.iter().zip(&picks).filter(|pair| pair.1.field.dtype == DType::F64);
    let floats: Vec<_> = floats.flat_map(|pair| &pair.0.members).collect();
    check_decimal_marks(&floats, listing)?;
    let has_text_floats = listing.format != "parquet" && !floats.is_empty();
    listing.note_if(has_text_floats && choices.casts.is_empty(), FLOATS_NOTE);
    let role = |role| taken.iter().position(|taken| taken.named.role(choices) == Some(role));
    if let Some(done) = role(Meaning::Done) {
        picks[done].unless = clearing_flag.and_then(role);
    }
    let has_flag = taken.iter().any(|t| t.named.role(choices).is_some_and(Meaning::is_flag));
    if !has_flag && listing.episode_key.is_none() && listing.step_limit.is_none() {
        listing.notes.push(names::NO_ENDS.into());
    }
    Ok(picks)
}

/// A field and its next values are stored as one, so if either is ragged, both are.
fn pair_ragged(picks: &mut [LogPick], listing: &mut Listing) {
    let renamed = |column: &SourceColumn| {
        let (options, name) = (&listing.options, &column.field.name);
        let rename = |(old, new): &(String, String)| {
            Some(format!("{new}{}", options.matches(old, &column.key, name)?))
        };
        options.choices.renames.iter().rev().find_map(rename).unwrap_or_else(|| name.clone())
    };
    let numbers: HashMap<String, usize> = listing.columns.iter().map(renamed).zip(0..).collect();
    for (name, &next) in &numbers {
        let current = name.strip_prefix(NEXT_PREFIX).and_then(|name| numbers.get(name));
        let Some(&current) = current else { continue };
        for (own, other) in [(current, next), (next, current)] {
            let (other, LogPick { field, sources, .. }) =
                (picks[other].field.clone(), &mut picks[own]);
            let is_empty = field.shape.first() == Some(&0);
            if !other.is_ragged() || !(is_empty || field.shape.get(1..) == other.shape.get(1..)) {
                continue;
            }
            field.shape = other.shape;
            field.dtype = if is_empty { other.dtype } else { field.dtype };
            for source in sources.iter_mut().filter(|source| !source.shape.is_empty()) {
                *source = Field::new(&*source.name, field.dtype, &field.shape);
            }
            listing.columns[own].field = field.clone();
        }
    }
}

fn candidates<'a>(survey: &'a LogSurvey, listing: &mut Listing) -> Vec<Candidate<'a>> {
    let (mut candidates, mut vectors) = (Vec::<Candidate>::new(), HashMap::new());
    for (key, profile) in &survey.columns {
        if key.trim().is_empty() || UNNAMED.iter().any(|start| key.starts_with(start)) {
            if profile.has_values() {
                listing.leave_out(key, "a column with no name, such as an index");
            }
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
    fn pick(&mut self, listing: &mut Listing) -> Result<Option<LogPick>> {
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
            Some(_) if listing.format == "csv" => profile.text.clone(),
            _ => profile.mixture(),
        });
        listing.warnings.extend(suspect.map(|why| format!("{key:?} is stored as text: {why}")));
        // One short row may as well be damage.
        let uneven = self.members.first().and_then(|member| member.profile.unevenness());
        listing.warnings.extend(uneven.map(|why| format!("{key:?} is stored as ragged: {why}")));
        let source = |member: &LogColumn<'_>| {
            let shape = if member.element.is_some() { &[][..] } else { &field.shape };
            Field::new(member.key, field.dtype, shape)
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
            let mut field = profile.field(&self.named.name).map_err(blame)?;
            let fault = match role {
                Some(Meaning::Episode) => profile.blank.clone(),
                Some(_) => profile.mixture(),
                None => None,
            };
            fault.map_or(Ok(()), |fault| Err(blame(fault)))?;
            let is_single = is_flag || is_priority || element.is_some();
            if let Some(uneven) = profile.unevenness()
                && (is_single || role == Some(Meaning::Episode))
            {
                return Err(blame(format!("{uneven}; it must be one value for each step")));
            }
            if field.dtype.size().is_none() && (is_single || is_reward) {
                let found = profile.text.clone().unwrap_or_else(|| format!("it is {field}"));
                return Err(blame(format!("{found}, which is not a number")));
            }
            if (is_flag || element.is_some()) && !field.is_one_number() {
                return Err(blame(format!("it is {field}, and not one number for each step")));
            }
            field.dtype = match &whole {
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

fn refuse_pickled(keys: &[String]) -> Result<()> {
    if !keys.is_empty() {
        bail!(
            InvalidInput,
            "the columns {keys:?} are pickled, as RLlib compresses them, and pickles are never \
             loaded; write them with output_compress_columns=[], or leave them out with \
             --exclude {}",
            keys.join(",")
        );
    }
    Ok(())
}

fn check_distinct(taken: &[&Candidate<'_>]) -> Result<()> {
    let mut keys = HashMap::new();
    for Candidate { named: Named { name, .. }, members } in taken {
        let key = members.first().map_or("", |member| member.key);
        if let Some(other) = keys.insert(name, key) {
            bail!(InvalidInput, "the columns {other:?} and {key:?} both mean {name}");
        }
    }
    Ok(())
}

/// Where a file has both marks, one of them may separate thousands.
fn check_decimal_marks(floats: &[&LogColumn<'_>], listing: &mut Listing) -> Result<()> {
    let find = |finding: fn(&Profile) -> &Option<String>| {
        let name =
            |m: &&LogColumn<'_>| Some(format!("{} in {:?}", finding(m.profile).as_ref()?, m.key));
        floats.iter().find_map(name)
    };
    let Some(comma) = find(|profile| &profile.decimal_comma) else { return Ok(()) };
    let unclear = match find(|profile| &profile.decimal_point) {
        Some(point) => error!(InvalidInput, "{comma}, but {point}"),
        None if floats.iter().any(|member| member.profile.has_sure_comma) => {
            listing.notes.push("commas in numbers are read as decimal marks".into());
            return Ok(());
        }
        None => error!(InvalidInput, "{comma}, whose comma may separate thousands"),
    };
    Err(unclear.advise("save it with decimal points, and nothing between thousands"))
}
