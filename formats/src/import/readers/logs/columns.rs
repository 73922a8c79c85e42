//! Which of a log's columns are imported, and as what.

use std::collections::HashMap;

use engine::model::schema::{NEXT_PREFIX, TERMINATED, TRUNCATED};
use engine::model::{DType, Field, Result, bail};

use super::candidate::{Candidate, candidates};
use super::file::LogSource;
use super::survey::LogSurvey;
use super::{notation, pairs};
use crate::import::readers::names::{self, Meaning, Named};
use crate::import::source::{Listing, SourceColumn};
use crate::manifest::Manifest;

const FLOATS_NOTE: &str =
    "fractions in text are float64; --cast NAME=float32 stores a field in half the room";

/// How to make one column of the listing.
pub(super) struct LogPick {
    pub field: Field,
    /// Several are a vector's elements.
    pub sources: Vec<LogSource>,
    /// The number of a flag that clears this one.
    pub unless: Option<usize>,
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
            let source = Field { name: key.into(), ..field.clone() };
            let sources = vec![LogSource { field: source, may_have_gaps: false }];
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
    pairs::align(&mut picks, listing);
    note_readings(&taken, &picks, listing)?;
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

/// Says how the columns are read where there is more than one way, or refuses to choose.
fn note_readings(taken: &[&Candidate<'_>], picks: &[LogPick], listing: &mut Listing) -> Result<()> {
    let (mut numbers, mut has_floats) = (Vec::new(), false);
    for (Candidate { named: Named { key, .. }, members }, pick) in taken.iter().zip(picks) {
        let field = &pick.field;
        let filler = match field.dtype.size() {
            None => "empty",
            Some(_) if !field.is_ragged() => "NaN",
            Some(_) => "an empty list, or NaN within one",
        };
        let gap = members.iter().find_map(|member| member.profile.gap());
        listing.notes.extend(gap.map(|gap| format!("what {key:?} lacks is {filler}: {gap}")));
        if field.dtype.size().is_some() {
            numbers.extend(members.iter().map(|member| (member.key, member.profile)));
            has_floats |= field.dtype == DType::F64;
        }
    }
    listing.notes.extend(notation::check(&numbers)?.map(Into::into));
    let quoted = numbers.iter().filter(|column| column.1.quoted_number.is_some());
    let quoted = Vec::from_iter(quoted.map(|column| column.0));
    listing.notes.extend((!quoted.is_empty()).then(|| {
        format!("the strings in {quoted:?} are read as numbers; --cast NAME=text keeps them")
    }));
    let has_text_floats = has_floats && listing.format != "parquet";
    listing.note_if(has_text_floats && listing.options.choices.casts.is_empty(), FLOATS_NOTE);
    Ok(())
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
