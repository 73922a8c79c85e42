//! What the user has asked for, and which of it some source has had a use for.

use std::collections::BTreeSet;

use engine::model::limits::check_image_size;
use engine::model::schema::{NEXT_PREFIX, TERMINATED, TRUNCATED, is_within};
use engine::model::{DType, Field, Result, bail};
use parking_lot::Mutex;

/// What the last row of an RLDS episode is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum LastRow {
    /// Only the final observation, as RLDS specifies.
    Final,
    /// A step, with an action and a reward.
    Step,
}

/// What a source's single `done` flag means.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Done {
    /// The episode reached a terminal state.
    Terminated,
    /// The episode was stopped.
    Truncated,
}

/// What the leading axes of arrays in no named format count.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Axes {
    /// There is one, with a row for each step.
    Step,
    /// Episodes, and then time. What follows an episode's first flag is padding.
    EpisodeTime,
    /// Environments, and then time. A flag is followed by the environment's next episode.
    EnvTime,
    /// As [`Self::EpisodeTime`], with time first.
    TimeEpisode,
    /// As [`Self::EnvTime`], with time first.
    TimeEnv,
}

/// The choices that decide what is stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Choices {
    pub format: Option<String>,
    pub fields: Option<Vec<String>>,
    pub exclude: Vec<String>,
    pub renames: Vec<(String, String)>,
    pub casts: Vec<(String, DType)>,
    pub priority: Option<String>,
    pub max_episodes: Option<u64>,
    pub episode_column: Option<String>,
    pub step_limit: Option<u64>,
    pub join: bool,
    pub axes: Option<Axes>,
    pub columns: Option<Vec<String>>,
    pub splits: Option<Vec<String>>,
    pub last_row: Option<LastRow>,
    pub done: Option<Done>,
    pub realign: Option<bool>,
    pub source_table: Option<String>,
    pub episodes: Option<Vec<u64>>,
    pub follow_links: bool,
    pub decode_images: bool,
    pub jpeg_quality: Option<u8>,
    /// A height and a width for a field or a group, or else for every image.
    pub resizes: Vec<(Option<String>, (usize, usize))>,
}

impl Choices {
    /// Only those that were made, so that a journal outlives the addition of an option.
    pub fn identity(&self) -> String {
        let (all, unset) = (format!("{self:#?}"), format!("{:#?}", Self::default()));
        let unset = BTreeSet::from_iter(unset.lines());
        all.lines().filter(|line| !unset.contains(line)).collect()
    }
}

const REALIGNING: &str = "realigning";

/// An option that only some formats have, or a name that an option gives.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Use {
    Option(&'static str),
    Name(String),
    Resize(usize),
}

/// Asking for a choice here records that it applies.
#[derive(Default)]
pub(crate) struct Options {
    pub choices: Choices,
    used: Mutex<BTreeSet<Use>>,
    /// Our names for all that was asked about, and whether it was wanted.
    seen: Mutex<BTreeSet<(String, bool)>>,
}

impl PartialEq for Options {
    fn eq(&self, other: &Self) -> bool {
        self.choices == other.choices
    }
}

macro_rules! format_options {
    ($($field:ident: $type:ty as $words:literal,)*) => {
        impl Options {
            $(pub fn $field(&self) -> $type {
                self.used.lock().insert(Use::Option($words));
                self.choices.$field.clone()
            })*

            fn given_options(&self) -> impl Iterator<Item = &'static str> {
                let unset = Choices::default();
                [$((self.choices.$field != unset.$field).then_some($words)),*].into_iter().flatten()
            }
        }
    };
}

format_options! {
    episode_column: Option<String> as "an episode column",
    step_limit: Option<u64> as "a step limit",
    join: bool as "joining files",
    axes: Option<Axes> as "a meaning for the leading axes",
    columns: Option<Vec<String>> as "names for a CSV file's columns",
    splits: Option<Vec<String>> as "a split",
    last_row: Option<LastRow> as "a reading of the last row",
    done: Option<Done> as "a meaning for `done`",
    source_table: Option<String> as "a table of a database",
    episodes: Option<Vec<u64>> as "a choice of a database's episodes",
    follow_links: bool as "following links",
    jpeg_quality: Option<u8> as "a JPEG quality",
}

impl Options {
    pub fn new(choices: Choices) -> Result<Self> {
        if choices.max_episodes == Some(0) || choices.step_limit == Some(0) {
            bail!(InvalidInput, "a limit on episodes or steps must be at least 1");
        }
        if let Some(quality @ (0 | 101..)) = choices.jpeg_quality {
            bail!(InvalidInput, "the JPEG quality must be from 1 to 100, not {quality}");
        }
        for (name, size) in &choices.resizes {
            check_image_size(name.as_deref().unwrap_or("images"), *size)?;
        }
        if let Some((name, dtype)) = choices.casts.iter().find(|cast| cast.1 == DType::Bytes) {
            bail!(InvalidInput, "{name:?} cannot be cast to {dtype}, only to numbers or text");
        }
        Ok(Self { choices, ..Self::default() })
    }

    /// Leaving rows as they are fits every source.
    pub fn realign(&self) -> Option<bool> {
        self.used.lock().insert(Use::Option(REALIGNING));
        self.choices.realign
    }

    /// The size that a column is to have, by the last choice that takes it for an image.
    pub fn size_of(&self, key: &str, field: &Field) -> Option<(usize, usize)> {
        let applies = |given: &Option<String>| {
            let rest = given.as_ref().map(|given| self.matches(given, key, &field.name));
            let is_image = rest == Some(Some("")) || field.is_encoded || field.is_image();
            rest != Some(None) && is_image && field.can_be_resized()
        };
        let chosen =
            self.choices.resizes.iter().enumerate().filter(|(_, (given, _))| applies(given));
        let note = |(number, (_, size)): (usize, &(_, _))| {
            self.used.lock().insert(Use::Resize(number));
            *size
        };
        chosen.map(note).last()
    }

    /// If `given` names this column or its group, what follows it in the column's name or key.
    pub fn matches<'n>(&self, given: &str, key: &'n str, name: &'n str) -> Option<&'n str> {
        // LeRobot and many logs nest with dots.
        let nested = given.replace('.', "/");
        let forms = [(name, given), (key, given), (name, &nested)];
        let (whole, _) = forms.into_iter().find(|(whole, given)| is_within(whole, given))?;
        self.used.lock().insert(Use::Name(given.into()));
        Some(&whole[given.len()..])
    }

    /// The name that a column is to have, by the last choice that renames it.
    pub fn name_of(&self, key: &str, name: &str) -> String {
        self.choices.renames.iter().fold(name.into(), |renamed, (old, new)| {
            self.matches(old, key, name).map_or(renamed, |rest| format!("{new}{rest}"))
        })
    }

    /// Asks about all of them, so that each is recorded.
    fn any_matches(&self, given: &[String], key: &str, name: &str) -> bool {
        given.iter().filter(|given| self.matches(given, key, name).is_some()).count() > 0
    }

    pub fn excludes(&self, key: &str, name: &str) -> bool {
        self.any_matches(&self.choices.exclude, key, name)
    }

    pub fn wants(&self, key: &str, name: &str) -> bool {
        let Choices { fields, priority, episode_column, .. } = &self.choices;
        let is_chosen = fields.as_ref().is_none_or(|fields| self.any_matches(fields, key, name));
        let is_kept = is_chosen || [TERMINATED, TRUNCATED].contains(&name);
        let is_wanted = (!self.excludes(key, name) && is_kept)
            | self.any_matches(priority.as_slice(), key, name)
            | self.any_matches(episode_column.as_slice(), key, name);
        self.seen.lock().insert((name.into(), is_wanted));
        is_wanted
    }

    pub fn has_refused(&self, name: &str) -> bool {
        self.seen.lock().contains(&(name.into(), false))
    }

    /// Refuses an option that would be ignored.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.used.lock();
        let realigning = (self.choices.realign == Some(true)).then_some(REALIGNING);
        let mut given = self.given_options().chain(realigning);
        if let Some(option) = given.find(|&name| !used.contains(&Use::Option(name))) {
            bail!(InvalidInput, "{option} was asked for, which applies to none of the sources");
        }
        let mut resizes = self.choices.resizes.iter().enumerate();
        if let Some((_, (name, _))) = resizes.find(|resize| !used.contains(&Use::Resize(resize.0)))
        {
            let named = name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
            bail!(InvalidInput, "resizing was asked for, but no source has an image{named}");
        }
        let Choices { fields, exclude, renames, casts, priority, episode_column, .. } =
            &self.choices;
        let mut names = (fields.iter().flatten().chain(exclude))
            .chain(renames.iter().map(|rename| &rename.0))
            .chain(casts.iter().map(|cast| &cast.0))
            .chain(priority.iter().chain(episode_column));
        if let Some(name) = names.find(|&name| !used.contains(&Use::Name(name.clone()))) {
            let seen = self.seen.lock();
            let known = seen.iter().map(|seen| &seen.0).filter(|n| !n.starts_with(NEXT_PREFIX));
            let known: Vec<_> = known.take(64).collect();
            bail!(InvalidInput, "no source has a field {name:?} to import, only {known:?}");
        }
        Ok(())
    }
}
