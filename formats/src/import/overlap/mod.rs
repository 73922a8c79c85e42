//! Which steps of a source the table already has, from an earlier import of a part of it, or of it
//! before it grew or changed.
//!
//! The steps themselves are compared, so nothing is stored for this. That takes reading both
//! sides, so it is done only for a source that has an earlier import's name or its first step.

mod digests;
mod earlier;
mod matching;

use std::collections::HashSet;
use std::ops::Range;

use engine::Table;
use engine::model::error::Result;
use rayon::prelude::*;

use self::digests::Reader;
use self::earlier::Earlier;
use self::matching::Matcher;
use super::options::Options;
use super::plan::Planned;

/// Fails if the user wants to stop.
type Heed<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// Some of a source's steps, by their numbers: whole episodes, and the starts of episodes.
#[derive(Debug, Default)]
pub(super) struct Held {
    /// In order, each with the steps in those before it.
    ranges: Vec<(Range<u64>, u64)>,
    /// The episodes that are held whole.
    pub episodes: u64,
}

impl Held {
    fn everything() -> Self {
        Self { ranges: vec![(0..u64::MAX, 0)], episodes: 0 }
    }

    fn push(&mut self, steps: Range<u64>) {
        let before = self.steps();
        match self.ranges.last_mut() {
            _ if steps.is_empty() => {}
            Some((last, _)) if last.end == steps.start => last.end = steps.end,
            _ => self.ranges.push((steps, before)),
        }
    }

    pub fn steps(&self) -> u64 {
        self.ranges.last().map_or(0, |(last, before)| before + last.end - last.start)
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        self.ranges.iter().map(|(range, _)| range)
    }

    /// How many of the first `steps` are not held.
    pub fn lacked_of(&self, steps: u64) -> u64 {
        let begun = &self.ranges[..self.ranges.partition_point(|held| held.0.start < steps)];
        steps - begun.last().map_or(0, |(last, before)| before + last.end.min(steps) - last.start)
    }

    /// The runs of `steps` that are not held.
    pub fn lacked_within(&self, steps: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = &self.ranges[self.ranges.partition_point(|held| held.0.end <= steps.start)..];
        let held = later.iter().map(|held| held.0.clone()).take_while(move |h| h.start < steps.end);
        let mut start = steps.start;
        held.chain(std::iter::once(steps.end..steps.end))
            .map(move |held| std::mem::replace(&mut start, held.end)..held.start)
            .filter(|lacked| !lacked.is_empty())
    }
}

/// Notes in each source what `table` has of it, and skips those that have nothing else. Returns
/// the episodes of the skipped sources. It runs in the current rayon pool.
pub(super) fn find(
    table: &Table,
    sources: &mut [Planned],
    options: &Options<'_>,
    heed: Heed<'_>,
) -> Result<u64> {
    let Some(reader) = Reader::new(table, options, heed)? else { return Ok(0) };
    let mut earlier = Earlier::list(&reader)?;
    let first_steps: HashSet<u64> = earlier.iter().map(|import| import.first_step).collect();
    let labels: HashSet<&str> = earlier.iter().flat_map(Earlier::labels).collect();
    let is_suspect = |source: &Planned| {
        heed()?;
        Ok(!source.is_skipped
            && (source.labels().iter().any(|label| labels.contains(&**label))
                || reader.first_step_of(source).is_some_and(|step| first_steps.contains(&step))))
    };
    let suspects: Vec<bool> = sources.par_iter().map(is_suspect).collect::<Result<_>>()?;
    let Some(last) = suspects.iter().rposition(|&is_suspect| is_suspect) else { return Ok(0) };

    // A limit counts the episodes that are held too, and so those of every source before them.
    let limit = options.choices.max_episodes;
    let (mut room, mut skipped_episodes) = (limit.unwrap_or(u64::MAX), 0);
    for (source, is_suspect) in sources.iter_mut().zip(suspects).take(last + 1) {
        if room == 0 || source.is_skipped || !(is_suspect || limit.is_some()) {
            continue;
        }
        let steps = reader.steps_of(source, room)?;
        room -= steps.episodes.len() as u64;
        if !is_suspect {
            continue;
        }
        let (mut matcher, labels) = (Matcher::new(&steps)?, source.labels());
        let mut stale_steps = 0;
        for import in &mut earlier {
            if import.labels().any(|label| labels.contains(label)) || matcher.has(import.first_step)
            {
                let is_clipped = import.is_clipped;
                stale_steps += matcher.take(import.steps(&reader)?, is_clipped);
            }
        }
        source.held = matcher.held();
        source.is_skipped = source.held.steps() > 0 && source.held.lacked_of(steps.len()) == 0;
        skipped_episodes += if source.is_skipped { source.held.episodes } else { 0 };
        source.warnings.extend(matcher.doubt());
        if stale_steps > 0 && room > 0 {
            source.warnings.push(format!(
                "{stale_steps} steps that were imported with some of its episodes are not in it, \
                 and stay in the table; if it has changed, import it into a new table"
            ));
        }
    }
    Ok(skipped_episodes)
}
