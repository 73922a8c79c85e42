//! Where the episodes of a group end, and how.

use std::collections::HashSet;
use std::ops::Range;

use engine::model::{Array, End, Result, bail};

use super::keys::Keys;
use crate::containers::ArrayFile;
use crate::import::readers::names::Cue;
use crate::import::source::{CUT, TRUNCATED};

/// The arrays that say where episodes are, and nothing else.
pub(super) const BOUNDS: [&str; 3] = ["episode_starts", "episode_ends", "episode_lengths"];

/// Runs of steps that no episode crosses. What lies between them is padding.
pub(crate) struct Stretches {
    pub rows: Vec<Range<usize>>,
    /// Whether each is known to be an episode, which its flags then do not divide.
    pub are_episodes: bool,
}

impl Stretches {
    pub fn runs(rows: Vec<Range<usize>>) -> Self {
        Self { rows, are_episodes: false }
    }

    pub fn episodes(rows: Vec<Range<usize>>) -> Self {
        Self { rows, are_episodes: true }
    }

    /// By one of [`BOUNDS`], which has a flag for each step or a number for each episode.
    pub fn bounded(file: &ArrayFile, path: &str, steps: usize) -> Result<Self> {
        let numbers = file.numbers(path, |number| number as i64)?;
        let (len, are_binary) = (numbers.len(), numbers.iter().all(|n| (0..=1).contains(n)));
        let are_flags = are_binary && len == steps;
        if are_binary && !are_flags && len > 2 && !path.ends_with("lengths") {
            bail!(InvalidInput, "{path:?} has {len} flags, but the actions have {steps} rows");
        }
        let flagged = (0..).zip(&numbers).filter(|row| *row.1 == 1).map(|row| row.0);
        let (are_starts, total) = (path.ends_with("starts"), steps as i64);
        let sum = |sum: &mut i64, length: &i64| {
            *sum = sum.saturating_add(*length);
            Some(*sum)
        };
        let mut edges: Vec<i64> = match () {
            () if path.ends_with("lengths") => numbers.iter().scan(0, sum).collect(),
            () if are_flags => flagged.map(|row| row + i64::from(!are_starts)).collect(),
            // Ends may be last rows, or the rows after those.
            () if !are_starts && numbers.last() == Some(&(total - 1)) => {
                numbers.iter().map(|end| end.saturating_add(1)).collect()
            }
            () => numbers,
        };
        if (are_starts || are_flags) && edges.last() < Some(&total) {
            edges.push(total);
        }
        let (mut rows, mut start) = (Vec::new(), 0);
        for (row, &edge) in edges.iter().enumerate() {
            if edge < start {
                bail!(InvalidInput, "{path:?} goes back from {start} to {edge} in row {row}");
            }
            rows.extend((edge > start).then_some(start as usize..edge as usize));
            start = edge;
        }
        if start != total {
            bail!(
                InvalidInput,
                "{path:?} comes to {start} steps, but the arrays have {steps} rows"
            );
        }
        Ok(Self::episodes(rows))
    }
}

/// Each step's flags, or nothing if there are no such arrays.
pub(super) fn flags_of(file: &ArrayFile, id: &str, keys: &Keys, steps: usize) -> Result<Vec<End>> {
    let mut ends = Vec::new();
    let mut flags = Vec::from_iter(&keys.flags);
    flags.sort_by_key(|flag| flag.gives_way);
    for flag in flags {
        let path = format!("{id}{}", flag.key);
        // A scalar says how the group's last step ended.
        let rows = if file.reader(&path)?.shape.is_empty() { 1 } else { steps as u64 };
        let values = file.flags(&path, rows)?;
        ends.resize(steps, CUT);
        for (end, is_set) in ends.iter_mut().rev().zip(values.into_iter().rev()) {
            let is_set = is_set && !(flag.gives_way && *end != CUT);
            *if flag.terminates { &mut end.terminated } else { &mut end.truncated } |= is_set;
        }
    }
    Ok(ends)
}

pub(super) struct Episode {
    pub steps: Range<usize>,
    pub end: End,
    pub has_early_flag: bool,
}

/// What ends an episode within a stretch.
pub(super) struct Ends {
    pub flags: Vec<End>,
    /// The arrays that name each step's episode or environment.
    pub labels: Vec<(String, Array)>,
    pub step_limit: Option<u64>,
}

impl Ends {
    pub fn new(
        file: &ArrayFile,
        id: &str,
        keys: &Keys,
        steps: usize,
        step_limit: Option<u64>,
    ) -> Result<Self> {
        let mut labels = Vec::new();
        for value in
            keys.values.iter().filter(|v| matches!(v.cue, Some(Cue::Episode | Cue::Stream)))
        {
            let path = format!("{id}{}", value.key);
            if file.rows_of(&path).is_ok_and(|rows| rows == steps as u64) {
                labels.push((value.key.clone(), file.values(&path)?));
            }
        }
        Ok(Self { flags: flags_of(file, id, keys, steps)?, labels, step_limit })
    }

    pub fn are_unknown(&self) -> bool {
        self.flags.is_empty() && self.labels.is_empty() && self.step_limit.is_none()
    }

    fn label(&self, row: usize) -> impl Iterator<Item = &[u8]> {
        self.labels.iter().map(move |label| label.1.row(row))
    }

    pub fn divide(&self, stretches: &Stretches) -> Result<Vec<Episode>> {
        let (mut episodes, are_whole) = (Vec::new(), stretches.are_episodes);
        for stretch in &stretches.rows {
            let (mut start, mut has_early_flag) = (stretch.start, false);
            let mut unfinished = HashSet::<Vec<&[u8]>>::new();
            if stretch.is_empty() {
                episodes.push(Episode { steps: stretch.clone(), end: CUT, has_early_flag });
            }
            for row in stretch.clone() {
                let flag = self.flags.get(row).copied().unwrap_or(CUT);
                let is_last = row + 1 == stretch.end;
                let is_at_limit = Some((row + 1 - start) as u64) == self.step_limit;
                let is_over = is_last || is_at_limit || !self.label(row).eq(self.label(row + 1));
                if !is_over && (flag == CUT || are_whole) {
                    has_early_flag |= flag != CUT;
                    continue;
                }
                let is_truncated = flag == CUT && (is_at_limit || (is_last && are_whole));
                let end = if is_truncated { TRUNCATED } else { flag };
                if let Some((key, _)) = self.labels.first() {
                    let label = Vec::from_iter(self.label(row));
                    if unfinished.contains(&label) {
                        bail!(
                            InvalidInput,
                            "{key:?} comes back in row {start} to an episode that has not ended, so \
                             episodes are interleaved; sort the rows by it, or save them as \
                             Parquet, whose rows are regrouped"
                        );
                    }
                    unfinished.extend((end == CUT).then_some(label));
                }
                episodes.push(Episode { steps: start..row + 1, end, has_early_flag });
                (start, has_early_flag) = (row + 1, false);
            }
        }
        Ok(episodes)
    }
}
