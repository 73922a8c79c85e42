//! Whether a group's arrays have one leading axis or two, and which of two is time.

use std::ops::Range;
use std::sync::Arc;

use engine::model::limits::check_step_count;
use engine::model::{Context, End, Result, bail};

use super::ends::{BOUNDS, Stretches, flags_of};
use super::keys::Keys;
use crate::containers::{ArrayFile, Lines};
use crate::import::readers::names::Meaning::{Action, NextObservation, Observation};
use crate::import::source::{Axes, CUT};

const LENGTHS: [&str; 5] = ["episode_lengths", "lengths", "length", "ep_lens", "seq_lens"];
/// Not `masks`, which many libraries set for every step that is not terminal.
const MASKS: [&str; 4] = ["mask", "valid", "valids", "filled"];

/// A group whose arrays start with the same two axes.
pub(super) struct Grid<'a> {
    file: &'a ArrayFile,
    id: &'a str,
    keys: &'a Keys,
    sides: [u64; 2],
    /// The axis along which observations have one more.
    longer: Option<usize>,
}

fn is_time_first(axes: Axes) -> bool {
    matches!(axes, Axes::TimeEpisode | Axes::TimeEnv)
}

impl<'a> Grid<'a> {
    /// `None` if there is one leading axis.
    pub fn of(
        file: &'a ArrayFile,
        id: &'a str,
        keys: &'a Keys,
        given: Option<Axes>,
    ) -> Result<Option<Self>> {
        let (path, is_given) = (format!("{id}{}", keys.measure), given.is_some());
        let measure = file.reader(&path)?;
        let sides = match measure.shape[..] {
            _ if given == Some(Axes::Step) => return Ok(None),
            [first, second, ..] if is_given || second > 1 => [first, second],
            ref shape if is_given => {
                bail!(InvalidInput, "{path:?} has the shape {shape:?}, but --axes names two axes")
            }
            _ => return Ok(None),
        };
        check_step_count(sides[0].saturating_mul(sides[1])).at(|| format!("{path:?}"))?;
        let others = [Action, Observation, NextObservation].into_iter().flat_map(|r| keys.of(r));
        let (mut longer, mut rank) = (None, 0);
        for key in keys.scalars().chain(others) {
            let Ok(array) = file.reader(&format!("{id}{key}")) else { continue };
            let excess = array.shape.iter().zip(sides).map(|(own, side)| own.checked_sub(side));
            match Vec::from_iter(excess)[..] {
                [Some(0), Some(0)] => {}
                [Some(1), Some(0)] => longer = Some(0),
                [Some(0), Some(1)] => longer = Some(1),
                _ if is_given => {}
                _ => return Ok(None),
            }
            rank = array.shape.len().max(rank);
        }
        // Without a reward or a flag, two vectors may have the same length by chance.
        let is_vector = measure.shape.len() == 2 && measure.field("").dtype.is_float();
        let is_evident = keys.scalars().next().is_some() || (rank > 2 && !is_vector);
        Ok((is_given || is_evident).then_some(Self { file, id, keys, sides, longer }))
    }

    pub fn lines(&self, axes: Axes) -> Lines {
        let is_time_first = is_time_first(axes);
        let [first, second] = self.sides;
        let (count, steps) = if is_time_first { (second, first) } else { (first, second) };
        Lines { file: self.file.clone(), count, steps, is_time_first }
    }

    /// The only reading that fits the shapes and the flags.
    pub fn infer(&self) -> Result<Axes> {
        let [first, second] = self.sides.map(|side| side as usize);
        let as_stored: ArrayFile = Arc::new(self.lines(Axes::EpisodeTime));
        let flags = flags_of(&as_stored, self.id, self.keys, first * second)?;
        let is_set = |time: usize, line: usize, step: usize| {
            let place = if time == 0 { step * second + line } else { line * second + step };
            flags.get(place).is_some_and(|&end| end != CUT)
        };
        let lines = |time: usize| 0..self.sides[1 - time] as usize;
        let last = |time: usize| (self.sides[time] as usize).saturating_sub(1);
        // An environment that began another episode would clear its flag.
        let has_bounds = self.find_flags(&BOUNDS).is_some();
        let stay_set = |time| {
            let stays =
                |line| (0..last(time)).all(|t| is_set(time, line, t) <= is_set(time, line, t + 1));
            !has_bounds && lines(time).all(stays)
        };
        let all_end = |time| lines(time).all(|line| is_set(time, line, last(time)));
        let episodes = [Axes::TimeEpisode, Axes::EpisodeTime];
        for time in [1, 0].into_iter().filter(|&time| self.longer.is_none_or(|own| own == time)) {
            if self.lengths(&self.lines(episodes[time]))?.is_some() {
                return Ok(episodes[time]);
            }
        }
        let are_episodes = |time| stay_set(time) && all_end(time);
        let time = self.longer.or(match (are_episodes(0), are_episodes(1)) {
            (true, false) => Some(0),
            (false, true) => Some(1),
            _ => (first == 1).then_some(1),
        });
        if let Some(time) = time.filter(|&time| stay_set(time)) {
            return Ok(episodes[time]);
        }
        let readings = [
            format!("time,episode for {second} episodes of up to {first} steps"),
            format!("time,env for {second} environments that go on after a flag"),
            format!("episode,time for {first} episodes of up to {second} steps"),
            format!("env,time for {first} environments that go on after a flag"),
            format!("step for {first} steps"),
        ];
        let readings = time.map_or(&readings[..], |time| &readings[2 * time..][..2]);
        bail!(
            InvalidInput,
            "its arrays start with two axes, {:?}, which can be read in several ways; give --axes {}",
            self.sides,
            readings.join(", or ")
        )
    }

    fn find(&self, names: &[&str], fits: impl Fn(&[u64]) -> bool) -> Option<String> {
        let values = self.keys.values.iter().filter(|value| !value.is_excluded);
        let keys = values.map(|value| &value.key).filter(|key| names.contains(&&***key));
        let mut paths = keys.map(|key| format!("{}{key}", self.id));
        paths.find(|path| self.file.reader(path).is_ok_and(|array| fits(&array.shape)))
    }

    /// As [`Self::find`], of those with one number for each step.
    fn find_flags(&self, names: &[&str]) -> Option<String> {
        let is_one = |rest: &[u64]| rest.iter().all(|&side| side == 1);
        self.find(names, |shape| shape.strip_prefix(&self.sides).is_some_and(is_one))
    }

    /// The number of steps in each line, if an array states them.
    fn lengths(&self, lines: &Lines) -> Result<Option<Vec<usize>>> {
        let is_one_each = |shape: &[u64]| shape == [lines.count] || shape == [lines.count, 1];
        let Some(path) = self.find(&LENGTHS, is_one_each) else { return Ok(None) };
        let lengths = self.file.numbers(&path, |length| length)?;
        let is_length = |&length: &f64| (0.0..=lines.steps as f64).contains(&length);
        if let Some(row) = lengths.iter().position(|length| !is_length(length)) {
            let (length, steps) = (lengths[row], lines.steps);
            bail!(InvalidInput, "{path:?} is {length} in row {row}, but time has {steps} steps");
        }
        Ok(Some(lengths.into_iter().map(|length| length as usize).collect()))
    }

    /// The steps of each line, which `merged` has end to end.
    pub fn stretches(&self, axes: Axes, merged: &ArrayFile, flags: &[End]) -> Result<Stretches> {
        let lines = self.lines(axes);
        let (count, steps) = (lines.count as usize, lines.steps as usize);
        let all = (0..count).map(|line| line * steps..(line + 1) * steps);
        if let Some(path) = self.find_flags(&BOUNDS) {
            let within_lines = |rows: Range<usize>| {
                let lines = rows.start / steps..rows.end.div_ceil(steps);
                lines
                    .map(move |line| rows.start.max(line * steps)..rows.end.min((line + 1) * steps))
            };
            let bounded = Stretches::bounded(merged, &path, count * steps)?.rows;
            return Ok(Stretches::episodes(bounded.into_iter().flat_map(within_lines).collect()));
        }
        if matches!(axes, Axes::EnvTime | Axes::TimeEnv) {
            return Ok(Stretches::runs(all.collect()));
        }
        if let Some(lengths) = self.lengths(&lines)? {
            let used = all.zip(lengths).map(|(line, length)| line.start..line.start + length);
            return Ok(Stretches::episodes(used.collect()));
        }
        let mask = self.find_flags(&MASKS).map(|path| merged.numbers(&path, |is| is != 0.0));
        let mask = mask.transpose()?.unwrap_or_default();
        let used = |line: Range<usize>| {
            let unmasked = line.clone().rfind(|&row| mask.get(row) != Some(&false));
            let end = unmasked.map_or(line.start, |row| row + 1);
            // Some masks are cleared at the last step itself.
            let is_flagged = |row: &usize| flags.get(*row).is_some_and(|&end| end != CUT);
            let flagged = (line.start..line.end.min(end + 1)).find(is_flagged);
            line.start..flagged.map_or(end, |row| row + 1)
        };
        Ok(Stretches::episodes(all.map(used).collect()))
    }
}

/// How the summary says what has been inferred.
pub(super) fn reading(axes: Axes) -> &'static str {
    match is_time_first(axes) {
        true => "its arrays are read as with --axes time,episode; steps after an end are padding",
        false => "its arrays are read as with --axes episode,time; steps after an end are padding",
    }
}
