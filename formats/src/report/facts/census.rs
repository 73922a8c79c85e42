//! What the index in memory says of episodes and priorities, as of one moment.

use std::collections::BTreeMap;

use engine::model::{Attribute, End, Result};
use engine::seam::{Episodes, HeldTable, decode_attributes};

use super::texts::Texts;
use super::view::spread;
use crate::report::distribution::{Distribution, DistributionTally};
use crate::report::ranking::Ranking;

const MOST_ATTRIBUTE_SETS: u64 = 256;
const MOST_ATTRIBUTE_BYTES: usize = 32 << 20;
const MOST_ATTRIBUTE_NAMES: usize = 24;

pub(crate) struct Census {
    pub steps: u64,
    pub episodes: u64,
    pub streams: usize,
    /// The episodes that are terminated, truncated, cut and open.
    pub ends: [u64; 4],
    /// Episodes that have ended and lost no step. If there are any, only they are measured.
    pub whole: u64,
    pub lengths: Distribution,
    pub shortest: Ranking,
    pub longest: Ranking,
    /// The most steps, of any stream, from a measured episode's first to its last.
    pub longest_span: u64,
    pub priorities: Distribution,
    /// From a sample of the episodes.
    pub attributes: BTreeMap<String, Texts>,
    pub has_more_attributes: bool,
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
        let (mut ends, mut lengths, mut longest_span) = ([0; 4], DistributionTally::new(), 0);
        let (mut shortest, mut longest) = (Ranking::of_least(), Ranking::of_greatest());
        for (id, episode) in episodes.iter() {
            let [terminated, truncated, cut, open] = &mut ends;
            *match episodes.end_of(episode) {
                Some(End { terminated: true, .. }) => terminated,
                Some(End { truncated: true, .. }) => truncated,
                Some(_) => cut,
                None => open,
            } += 1;
            if whole == 0 || is_whole(episodes, id) {
                let length = episodes.live_len(id).into();
                lengths.push(length);
                for ranking in [&mut shortest, &mut longest] {
                    ranking.push(episodes.episode_ids.id_of(id), length);
                }
                let span = last_step(episodes, id) + 1 - episodes.step_at(episode, 0);
                longest_span = span.max(longest_span);
            }
        }
        let (lengths, mut priorities) = (lengths.finish(), DistributionTally::new());
        episodes.steps().for_each(|step| priorities.push(held.priority(step).into()));
        let (attributes, has_more_attributes) = sample_attributes(episodes)?;
        Ok(Self {
            steps: episodes.live_steps,
            episodes: episodes.live_episodes,
            streams: episodes.stream_count(),
            ends,
            whole,
            lengths,
            shortest,
            longest,
            longest_span,
            priorities: priorities.finish(),
            attributes,
            has_more_attributes,
        })
    }
}

/// Also says whether there were more names.
fn sample_attributes(episodes: &Episodes) -> Result<(BTreeMap<String, Texts>, bool)> {
    let count = episodes.all_attributes().count() as u64;
    let mut chosen = spread(count, MOST_ATTRIBUTE_SETS).peekable();
    let (mut tallies, mut has_more, mut bytes) = (BTreeMap::<_, Texts>::new(), false, 0);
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
    tallies.values_mut().for_each(Texts::finish);
    Ok((tallies, has_more))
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
