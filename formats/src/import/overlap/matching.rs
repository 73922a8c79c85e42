//! Finding the episodes of earlier imports among a source's steps.
//!
//! In a small or deterministic environment, separate runs have equal episodes, and all of them are
//! experience. So a match counts only where chance does not explain it.

use std::ops::Range;

use engine::model::{Result, memory};

use super::digests::StepDigests;
use crate::import::known::KnownSteps;

/// How many of an episode's steps are tried for one that the source has only once.
const ANCHORS: usize = 16;
/// Where this share of a source's steps are distinct, whole episodes do not recur by chance.
const DISTINCT_SHARE: f64 = 0.99;

pub(super) struct Matcher<'a> {
    source: &'a StepDigests,
    /// Its steps in the order of their digests.
    sorted: Vec<u32>,
    is_varied: bool,
    is_known: Vec<bool>,
    /// The step after the last match, where a later import would have gone on.
    cursor: usize,
    /// The steps that matched, but may have done so by chance.
    doubtful_steps: usize,
}

impl<'a> Matcher<'a> {
    pub fn new(source: &'a StepDigests) -> Result<Self> {
        let digest = |step: &u32| source.digests[*step as usize];
        let mut sorted = memory::collect(0..source.digests.len() as u32)?;
        sorted.sort_unstable_by_key(digest);
        let distinct = sorted.chunk_by(|a, b| digest(a) == digest(b)).count();
        let is_varied = distinct as f64 >= DISTINCT_SHARE * sorted.len() as f64;
        let is_known = memory::collect(sorted.iter().map(|_| false))?;
        Ok(Self { source, sorted, is_varied, is_known, cursor: 0, doubtful_steps: 0 })
    }

    /// The first two steps with this digest.
    fn places(&self, digest: u64) -> impl Iterator<Item = usize> {
        let all = &self.source.digests;
        let first = self.sorted.partition_point(|&step| all[step as usize] < digest);
        let later = self.sorted[first..].iter().take(2).map(|&step| step as usize);
        later.filter(move |&step| all[step] == digest)
    }

    pub fn has(&self, digest: u64) -> bool {
        self.places(digest).next().is_some()
    }

    /// The steps from `start` on, if they are the episode's, as far as the source goes.
    fn match_at(&self, episode: &[u64], start: usize) -> Option<Range<usize>> {
        let steps = start..self.source.digests.len().min(start + episode.len());
        episode.starts_with(&self.source.digests[steps.clone()]).then_some(steps)
    }

    /// Finds an episode by a step that occurs only once.
    fn search(&self, episode: &[u64]) -> Option<Range<usize>> {
        let mut anchors = episode.iter().enumerate().step_by(episode.len().div_ceil(ANCHORS));
        anchors.find_map(|(offset, &digest)| {
            let mut places = self.places(digest);
            let only = places.next().filter(|_| places.next().is_none())?;
            self.match_at(episode, only.checked_sub(offset)?)
        })
    }

    /// Takes the steps of an earlier import as known, if it is of the same dataset. Returns how
    /// many of its steps the source then lacks.
    ///
    /// If it `is_clipped`, what precedes it is known too: adding it would evict newer steps.
    pub fn take(&mut self, earlier: &StepDigests, is_clipped: bool) -> usize {
        let (mut matches, mut cursor) = (Vec::new(), self.cursor);
        let (mut is_in_order, mut certain_steps) = (true, 0);
        for episode in earlier.episodes.iter().map(|steps| &earlier.digests[steps.clone()]) {
            let (following, searched) = (self.match_at(episode, cursor), self.search(episode));
            certain_steps += searched.as_ref().map_or(0, Range::len);
            let found = searched.or(following.clone());
            is_in_order &= found.is_some() && found == following;
            cursor = found.as_ref().map_or(cursor, |steps| steps.end);
            matches.extend(found);
        }
        let matched_steps: usize = matches.iter().map(Range::len).sum();
        let is_mostly_shared = 2 * certain_steps > earlier.digests.len().min(self.is_known.len());
        if matched_steps == 0 {
            return 0;
        }
        if !(is_in_order || is_mostly_shared || (self.is_varied && certain_steps > 0)) {
            self.doubtful_steps += certain_steps;
            return 0;
        }
        if is_clipped {
            self.is_known[..matches[0].start].fill(true);
        }
        matches.into_iter().for_each(|steps| self.is_known[steps].fill(true));
        self.cursor = cursor;
        earlier.digests.len() - matched_steps
    }

    /// The start of each episode, up to its first step that is not known.
    pub fn known(&self) -> KnownSteps {
        let mut known = KnownSteps::default();
        for episode in &self.source.episodes {
            let len =
                self.is_known[episode.clone()].iter().take_while(|&&is_known| is_known).count();
            known.push(episode.start as u64..(episode.start + len) as u64);
            known.episodes += u64::from(len == episode.len());
        }
        known
    }

    pub fn doubt(&self) -> Option<String> {
        (self.doubtful_steps > 0).then(|| {
            format!(
                "{} of its steps are in episodes that the table has too; those may be equal by \
                 chance, so they are imported",
                self.doubtful_steps
            )
        })
    }
}
