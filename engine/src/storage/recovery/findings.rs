use std::ops::Range;

/// What [`verify`](crate::verify) or [`salvage`](crate::salvage) has found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Findings {
    /// Empty if the file is sound.
    pub damage: Vec<Damage>,
    /// The steps of intact episodes, in all tables but attached ones.
    pub steps: u64,
    /// Those episodes.
    pub episodes: u64,
    /// The checkpoints that a run can resume from, oldest first. They too may have lost episodes.
    pub checkpoints: Vec<String>,
}

/// Damage to one table, to one checkpoint, or to the file around them.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Damage {
    /// `None` for the tables as they are now, and for the file itself.
    pub checkpoint: Option<String>,
    /// The table, if it is one table's.
    pub table: Option<String>,
    /// What is wrong, in words.
    pub causes: Vec<String>,
    /// The ids of the steps that cannot be read in full, or that may have been removed.
    pub steps: Vec<Range<u64>>,
    /// The ids of those steps' episodes, as far as they are known. Salvage leaves them out.
    pub episodes: Vec<Range<u64>>,
    /// How many steps salvage leaves out; at most this many if the episode log is damaged.
    pub lost_steps: u64,
}

impl Damage {
    pub(super) fn new(causes: Vec<String>) -> Self {
        Self { causes, ..Self::default() }
    }
}

/// The same numbers as sorted ranges that do not touch.
pub(in crate::storage) fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let joins = later.start <= earlier.end;
        if joins {
            earlier.end = earlier.end.max(later.end);
        }
        joins
    });
    ranges
}

/// `ranges` are as [`merged`] returns them.
pub(in crate::storage) fn includes(ranges: &[Range<u64>], number: u64) -> bool {
    let next = ranges.partition_point(|range| range.end <= number);
    ranges.get(next).is_some_and(|range| range.contains(&number))
}

pub(in crate::storage) fn ranges_of(numbers: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for number in numbers {
        match ranges.last_mut().filter(|last| (last.start..=last.end).contains(&number)) {
            Some(last) => last.end = last.end.max(number + 1),
            None => ranges.push(number..number + 1),
        }
    }
    merged(ranges)
}
