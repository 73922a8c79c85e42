//! What a column means, by its name alone.

use engine::model::schema::{NEXT_PREFIX, REWARD, TERMINATED, TRUNCATED, is_within};

use crate::import::source::{Choices, Options};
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
pub(super) const SPELLINGS: [(Meaning, &[&str]); 8] = [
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
        let (key, element) = match element_of(key.trim(), choices) {
            Some((stem, number)) => (stem, Some(number)),
            None => (key.trim(), None),
        };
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
