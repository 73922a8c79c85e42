//! What a column of a log, or an array in no named format, means by its name alone.

use std::collections::BTreeSet;

use engine::model::schema::{NEXT_PREFIX, REWARD, TERMINATED, TRUNCATED, is_within};
use engine::model::{Result, bail};

use crate::import::source::{self, Choices, Listing, Options};
use Meaning::*;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Meaning {
    Observation,
    NextObservation,
    Action,
    Reward,
    Terminated,
    Truncated,
    Done,
    Episode,
}

/// The spellings of each meaning, in order. The first is ours; the last two keep the column's own.
const SPELLINGS: [(Meaning, &[&str]); 8] = [
    (Observation, &["observation", "observations", "obs", "state", "states"]),
    (
        NextObservation,
        &[
            "next_observation",
            "next_observations",
            "next_obs",
            "new_obs",
            "next_state",
            "next_states",
        ],
    ),
    (Action, &["action", "actions"]),
    (Reward, &[REWARD, "rewards"]),
    (Terminated, &[TERMINATED, "terminateds", "terminal", "terminals", "terminations"]),
    (Truncated, &[TRUNCATED, "truncateds", "timeout", "timeouts", "truncations"]),
    (Done, &["done", "dones"]),
    (Episode, &["episode", "eps_id", "episode_id", "episode_index"]),
];
/// Columns that tell apart episodes with the same id, or with none.
const STREAMS: [&str; 4] = ["env_id", "env_index", "env_idx", "agent_index"];
pub(super) const TIME: &str = "t";
pub(super) const NO_ENDS: &str =
    "no column ends its episodes; --episode-column or --step-limit divides it";
const KEYS_LISTED: usize = 32;

impl Meaning {
    /// Whether it is one of a step's values, which may have elements or members.
    pub fn is_value(self) -> bool {
        matches!(self, Observation | NextObservation | Action | Reward)
    }

    pub fn is_flag(self) -> bool {
        matches!(self, Terminated | Truncated | Done)
    }
}

/// What a column says about the order of the rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cue {
    Episode,
    Stream,
    Time,
    End,
}

fn normal(word: &str) -> String {
    word.trim().to_lowercase().replace([' ', '-'], "_")
}

/// A word's meaning, and our name for that.
fn look_up(word: &str) -> Option<(Meaning, &'static str)> {
    let word = normal(word);
    SPELLINGS.iter().find(|known| known.1.contains(&&*word)).map(|known| (known.0, known.1[0]))
}

/// `obs` and 3 for `obs_3`, `obs.3`, `obs3` and `obs[3]`. Only the last form makes a vector of a
/// name that means nothing, since `player_1` need not be an element of anything.
fn element_of<'k>(key: &'k str, choices: &Choices) -> Option<(&'k str, usize)> {
    if let Some((stem, number)) = key.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')) {
        return Some((stem.trim_end(), number.parse().ok()?)).filter(|_| !stem.is_empty());
    }
    let stem = key.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let number = key[stem.len()..].parse().ok()?;
    let stem = stem.strip_suffix(['_', '.', ' ', '-']).unwrap_or(stem);
    let current = stem.strip_prefix(NEXT_PREFIX).unwrap_or(stem);
    let is_renamed = choices.renames.iter().any(|(old, _)| old == stem || old == current);
    (is_renamed || look_up(stem).is_some_and(|known| known.0.is_value())).then_some((stem, number))
}

#[derive(Clone, Debug)]
pub(super) struct Named {
    /// The source's name, without an element's number.
    pub key: String,
    pub element: Option<usize>,
    /// The start of `key` that has the meaning.
    pub root: String,
    pub meaning: Option<Meaning>,
    /// In our data model.
    pub name: String,
}

impl Named {
    pub fn new(key: &str, choices: &Choices) -> Self {
        match element_of(key.trim(), choices) {
            Some((stem, number)) => Self::of_element(stem, Some(number), choices),
            None => Self::of_element(key.trim(), None, choices),
        }
    }

    /// For an array, which is no element of a vector, whatever number its name ends in.
    pub fn whole(key: &str, choices: &Choices) -> Self {
        Self::of_element(key, None, choices)
    }

    fn of_element(key: &str, element: Option<usize>, choices: &Choices) -> Self {
        let (root, member) = key.split_once(['/', '.']).map_or((key, None), |(r, m)| (r, Some(m)));
        let is_whole = member.is_none() && element.is_none();
        let known = look_up(root)
            .filter(|known| is_whole || known.0.is_value())
            .filter(|known| known.0 != Episode || choices.episode_column.is_none());
        let name = match (known, member) {
            (None | Some((Done | Episode, _)), _) => key.into(),
            (Some((_, ours)), Some(member)) => format!("{ours}/{member}"),
            (Some((_, ours)), None) => ours.into(),
        };
        Self { key: key.into(), element, root: root.into(), meaning: known.map(|k| k.0), name }
    }

    pub fn make_plain(&mut self) {
        self.meaning = None;
        self.name.clone_from(&self.key);
    }

    pub fn is(&self, given: &str) -> bool {
        is_within(&self.key, given) || is_within(&self.name, given)
    }

    /// What it means once the options have renamed it.
    pub fn role(&self, choices: &Choices) -> Option<Meaning> {
        if choices.episode_column.as_ref() == Some(&self.key) {
            return Some(Episode);
        }
        let Some((_, new)) = choices.renames.iter().rfind(|(old, _)| self.is(old)) else {
            return self.meaning;
        };
        let ours = SPELLINGS[..6].iter().find(|known| is_within(new, known.1[0]));
        ours.map(|known| known.0)
    }

    pub fn cue(&self, choices: &Choices) -> Option<Cue> {
        let word = normal(&self.key);
        match self.role(choices) {
            _ if choices.episode_column.as_ref() == Some(&self.key) => Some(Cue::Episode),
            _ if choices.exclude.iter().any(|given| self.is(given)) => None,
            Some(Episode) => Some(Cue::Episode),
            Some(role) => role.is_flag().then_some(Cue::End),
            None if self.element.is_some() => None,
            None if word == TIME => Some(Cue::Time),
            None => STREAMS.contains(&&*word).then_some(Cue::Stream),
        }
    }

    /// False if it is not wanted, whatever other columns there are.
    pub fn may_be_wanted(&self, options: &Options) -> bool {
        match self.name.starts_with(NEXT_PREFIX) {
            true => !options.excludes(&self.key, &self.name),
            false => options.wants(&self.key, &self.name),
        }
    }
}

/// A table of metrics may well have an `episode` and a `reward`, and settings a `state`.
pub(super) fn are_of_steps(columns: &[Named]) -> bool {
    let has = |meaning| columns.iter().any(|column| column.meaning == Some(meaning));
    let has_flag = [Terminated, Truncated, Done].into_iter().any(has);
    let values = [Observation, NextObservation, Action, Reward].into_iter().filter(|&m| has(m));
    values.count() + usize::from(has_flag) + usize::from(has(Episode) && has(Observation)) >= 2
}

/// Leaves each meaning to one column, finds the episode's, and names a `done` column. If that stands
/// for the one flag that is missing, returns the other, which clears it.
pub(super) fn settle(columns: &mut [&mut Named], listing: &mut Listing) -> Result<Option<Meaning>> {
    let options = &listing.options.clone();
    check_steps(columns, options)?;
    SPELLINGS.iter().try_for_each(|known| settle_rivals(columns, known.0, &options.choices))?;
    let episode = columns.iter().find(|named| named.cue(&options.choices) == Some(Cue::Episode));
    listing.episode_key = episode.map(|named| named.key.clone());
    Ok(read_done(columns, listing))
}

fn check_steps(columns: &[&mut Named], options: &Options) -> Result<()> {
    let named = Vec::from_iter(columns.iter().map(|named| Named::clone(named)));
    let Choices { fields, renames, .. } = &options.choices;
    let is_told = options.episode_column().is_some() || fields.is_some() || !renames.is_empty();
    let is_acting = |named: &Named| matches!(named.meaning, Some(Observation | Action));
    if is_told || are_of_steps(&named) || named.iter().any(is_acting) {
        return Ok(());
    }
    let keys = Vec::from_iter(named.iter().map(|named| &named.key).take(KEYS_LISTED));
    bail!(
        InvalidInput,
        "it does not look like steps, since no column is named as an observation or an action: it \
         has {keys:?}; name them as in --rename OLD=observation, or choose some with --fields"
    );
}

/// Of several columns with one meaning, those that the options set aside keep their own names.
fn settle_rivals(columns: &mut [&mut Named], meaning: Meaning, choices: &Choices) -> Result<()> {
    let roots = |columns: &[&mut Named]| -> BTreeSet<String> {
        let rivals = columns.iter().filter(|named| named.meaning == Some(meaning));
        rivals.map(|rival| rival.root.clone()).collect()
    };
    if roots(columns).len() < 2 {
        return Ok(());
    }
    for named in columns.iter_mut() {
        let current = named.root.strip_prefix(NEXT_PREFIX).unwrap_or(&named.root);
        let mut given = choices.exclude.iter().chain(choices.renames.iter().map(|pair| &pair.0));
        if named.meaning == Some(meaning) && given.any(|g| *g == named.root || g == current) {
            named.make_plain();
        }
    }
    let rivals = Vec::from_iter(roots(columns));
    let [first, second, ..] = &rivals[..] else { return Ok(()) };
    // An option that gives our own name would take both.
    let ours = SPELLINGS[meaning as usize].1[0];
    let other = if second == ours { first } else { second };
    let advice = match meaning {
        Episode => "choose one with --episode-column".into(),
        _ => format!("use --exclude {other}, or --rename {other}=NEW to keep it as a plain field"),
    };
    bail!(InvalidInput, "the columns {first:?} and {second:?} both mean {ours}; {advice}");
}

fn read_done(columns: &mut [&mut Named], listing: &mut Listing) -> Option<Meaning> {
    let options = &listing.options;
    let find = |role| {
        let is_flag = |named: &Named| named.cue(&options.choices) == Some(Cue::End);
        columns.iter().position(|own| own.role(&options.choices) == Some(role) && is_flag(own))
    };
    let done = find(Done)?;
    let key = |number: usize| &columns[number].key;
    let beside =
        |flag, name| format!("{:?} is read as {name} where {:?} is not set", key(done), key(flag));
    let alone = |name, other| {
        format!("{:?} is read as {name}; --done {other} reads it as {other}", key(done))
    };
    let (name, note, clearing) = match (find(Terminated), find(Truncated)) {
        (Some(_), Some(_)) => return None,
        (Some(flag), None) => (TRUNCATED, beside(flag, TRUNCATED), Some(Terminated)),
        (None, Some(flag)) => (TERMINATED, beside(flag, TERMINATED), Some(Truncated)),
        (None, None) => match options.done() {
            Some(source::Done::Truncated) => (TRUNCATED, alone(TRUNCATED, TERMINATED), None),
            _ => (TERMINATED, alone(TERMINATED, TRUNCATED), None),
        },
    };
    listing.notes.push(note);
    columns[done].name = name.into();
    clearing
}
