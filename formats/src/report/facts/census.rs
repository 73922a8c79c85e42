//! What the index in memory says of episodes and priorities, as of one moment.

use std::collections::BTreeMap;

use engine::model::{Attribute, End, Result};
use engine::seam::{Episodes, HeldTable, decode_attributes};

use super::texts::{TextTally, Texts};
use super::view::spread;
use crate::report::distribution::{Distribution, DistributionTally};

const MOST_ATTRIBUTE_SETS: u64 = 256;
const MOST_ATTRIBUTE_BYTES: usize = 32 << 20;
const MOST_ATTRIBUTE_NAMES: usize = 24;

pub(crate) struct Census {
    pub steps: u64,
    pub episodes: u64,
    pub streams: usize,
    pub ends: Ends,
    /// Episodes that have ended and lost no step. If there are any, only they are measured.
    pub whole: u64,
    pub lengths: Distribution,
    /// The most steps, of any stream, from a measured episode's first to its last.
    pub longest_span: u64,
    pub priorities: Distribution,
    /// From a sample of the episodes.
    pub attributes: Vec<(String, Texts)>,
    pub has_more_attributes: bool,
}

#[derive(Default)]
pub(crate) struct Ends {
    pub terminated: u64,
    pub truncated: u64,
    pub cut: u64,
    pub open: u64,
}

pub(super) fn is_whole(episodes: &Episodes, id: u64) -> bool {
    let episode = episodes.episode(id);
    !episode.outline.is_clipped && !episodes.is_broken(id) && episodes.end_of(episode).is_some()
}

/// The last step of an episode that has a live one.
pub(super) fn last_step(episodes: &Episodes, id: u64) -> u64 {
    let episode = episodes.episode(id);
    episodes.step_at(episode, episode.outline.len - 1)
}

impl Census {
    pub(super) fn take(held: &HeldTable<'_>) -> Result<Self> {
        let episodes = held.episodes;
        let whole = episodes.iter().filter(|(id, _)| is_whole(episodes, *id)).count() as u64;
        let (mut ends, mut lengths, mut longest_span) =
            (Ends::default(), DistributionTally::new(), 0);
        for (id, episode) in episodes.iter() {
            *match episodes.end_of(episode) {
                Some(End { terminated: true, .. }) => &mut ends.terminated,
                Some(End { truncated: true, .. }) => &mut ends.truncated,
                Some(_) => &mut ends.cut,
                None => &mut ends.open,
            } += 1;
            if whole == 0 || is_whole(episodes, id) {
                lengths.push(episodes.live_len(id).into());
                let span = last_step(episodes, id) + 1 - episodes.step_at(episode, 0);
                longest_span = span.max(longest_span);
            }
        }
        let lengths = lengths.finish();
        let (attributes, has_more_attributes) = sample_attributes(episodes)?;
        Ok(Self {
            steps: episodes.live_steps,
            episodes: episodes.live_episodes,
            streams: episodes.stream_count(),
            ends,
            whole,
            lengths,
            longest_span,
            priorities: priorities(held),
            attributes,
            has_more_attributes,
        })
    }
}

fn priorities(held: &HeldTable<'_>) -> Distribution {
    let mut tally = DistributionTally::new();
    held.episodes.steps().for_each(|step| tally.push(held.priority(step).into()));
    tally.finish()
}

/// Also says whether there were more names.
fn sample_attributes(episodes: &Episodes) -> Result<(Vec<(String, Texts)>, bool)> {
    let count = episodes.all_attributes().count() as u64;
    let mut chosen = spread(count, MOST_ATTRIBUTE_SETS).peekable();
    let (mut tallies, mut has_more, mut bytes) = (BTreeMap::<String, TextTally>::new(), false, 0);
    for (number, encoded) in (0..).zip(episodes.all_attributes()) {
        if chosen.next_if_eq(&number).is_none() || bytes > MOST_ATTRIBUTE_BYTES {
            continue;
        }
        bytes += encoded.len();
        for (name, value) in decode_attributes(encoded)? {
            if tallies.len() < MOST_ATTRIBUTE_NAMES || tallies.contains_key(&name) {
                tallies.entry(name).or_default().add(text_of(value).as_bytes());
            } else {
                has_more = true;
            }
        }
    }
    Ok((tallies.into_iter().map(|(name, tally)| (name, tally.finish())).collect(), has_more))
}

fn text_of(value: Attribute) -> String {
    match value {
        Attribute::Bool(value) => value.to_string(),
        Attribute::Int(value) => value.to_string(),
        Attribute::Float(value) => format!("{value:?}"),
        Attribute::Text(text) => text,
        Attribute::Bytes(bytes) => format!("({} bytes)", bytes.len()),
    }
}
