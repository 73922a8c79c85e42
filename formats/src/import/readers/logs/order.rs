//! Whether each episode's rows are together and in order, and if not, the order that they go in.

use std::collections::HashMap;

use engine::model::cast::Number;
use engine::model::{Result, bail, memory};
use xxhash_rust::xxh3::xxh3_128;

use super::file::{LogFile, Scan};
use crate::import::readers::names::{Cue, TIME};
use crate::import::source::{CUT, Listing, Options, Span};

/// An episode's id and its stream's, each an integer or the hash of something else.
pub(super) type Id = (Option<i128>, i128);

/// What a row says about its place in an episode.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub id: Id,
    pub time: Option<i64>,
    pub ends: bool,
    /// Its line or row, for messages.
    place: u64,
}

impl Mark {
    pub fn at(place: u64) -> Self {
        Self { place, ..Self::default() }
    }

    /// Takes a value that is written as `bytes`, and may be one number.
    pub fn set(&mut self, cue: Cue, number: Option<Number>, bytes: &[u8]) {
        let whole = number.and_then(|number| match number {
            Number::Int(value) => Some(value),
            Number::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        });
        let id = || whole.unwrap_or_else(|| xxh3_128(bytes) as i128);
        match cue {
            Cue::Episode => self.id.0 = Some(id()),
            Cue::Stream => self.id.1 = (self.id.1.rotate_left(48)) ^ id(),
            Cue::Time => self.time = whole.and_then(|whole| whole.try_into().ok()),
            Cue::End => self.ends |= number.is_some_and(|number| number.to_f64() != 0.0),
        }
    }
}

/// The row that goes in each place, and the episodes that they then form.
type Regrouping = (Vec<u32>, Vec<Span>);

/// Each place is the first of its kind.
#[derive(Default)]
pub(super) struct Order {
    /// The row before, unless it ended its episode.
    previous: Option<Mark>,
    /// The last time of each episode that was left without an end.
    interrupted: HashMap<Id, Option<i64>>,
    interleaves_at: Option<String>,
    goes_back_at: Option<String>,
    jumps_at: Option<String>,
    /// How many more times `t` has grown by one than by more, which tells a count from a clock.
    unit_steps: i64,
    has_ids: bool,
    has_ends_or_times: bool,
}

impl Order {
    pub fn check(&mut self, marks: &[Mark], file: &LogFile) -> Result<()> {
        for mark in marks {
            let place = || file.place(mark.place);
            let time_before = match self.previous {
                Some(previous) if previous.id == mark.id => previous.time,
                previous => {
                    let resumed = self.interrupted.remove(&mark.id);
                    self.interrupted.extend(previous.map(|previous| (previous.id, previous.time)));
                    // The importer knows nothing of streams, and would let one run into the next.
                    if resumed.is_some() || previous.is_some_and(|p| p.id.0 == mark.id.0) {
                        self.interleaves_at.get_or_insert_with(place);
                    }
                    resumed.flatten()
                }
            };
            match mark.time.zip(time_before).map(|(time, before)| time.saturating_sub(before)) {
                Some(..=0) => _ = self.goes_back_at.get_or_insert_with(place),
                Some(1) => self.unit_steps += 1,
                Some(_) => {
                    self.unit_steps -= 1;
                    self.jumps_at.get_or_insert_with(place);
                }
                None => {}
            }
            self.has_ids |= mark.id.0.is_some();
            self.has_ends_or_times |= mark.ends || mark.time.is_some();
            self.previous = (!mark.ends).then_some(*mark);
        }
        Ok(())
    }

    /// Says what it has found, and scans the files again if their rows must move.
    pub fn settle(self, files: &[LogFile], listing: &mut Listing) -> Result<Option<Regrouping>> {
        if let Some(place) = self.goes_back_at.as_ref().filter(|_| self.has_ids) {
            let Some(sorted) = regroup(files, &listing.options, true)? else {
                bail!(
                    InvalidInput,
                    "{TIME:?} does not grow at {place}, and its values do not put each episode in \
                     order; give each episode an id of its own, or take the rows as they come \
                     with --exclude {TIME}"
                );
            };
            let note = format!("{TIME:?} goes back at {place}, so each episode is sorted by it");
            listing.notes.push(note);
            return Ok(Some(sorted));
        }
        if let Some(place) = self.goes_back_at.filter(|_| listing.step_limit.is_none()) {
            bail!(
                InvalidInput,
                "{TIME:?} does not grow at {place}, though no episode ends there; tell episodes \
                 apart with --episode-column or --step-limit, or take the rows as they come with \
                 --exclude {TIME}"
            );
        }
        if let Some(place) = self.jumps_at.filter(|_| self.unit_steps > 0) {
            listing.warnings.push(format!("{TIME:?} jumps at {place}, so steps may be missing"));
        }
        let Some(place) = self.interleaves_at else { return Ok(None) };
        let said =
            format!("episodes are interleaved from {place} on, and are regrouped by their ids");
        match self.has_ends_or_times {
            true => listing.notes.push(said),
            false => listing.warnings.push(format!("{said}; an id that was used twice joins two")),
        }
        regroup(files, &listing.options, false)
    }
}

/// Episodes go in the order of their first rows. `None` if they are to be sorted `by_time`, and
/// their times do not count their steps.
fn regroup(files: &[LogFile], options: &Options, by_time: bool) -> Result<Option<Regrouping>> {
    let total = files.iter().map(|file| file.rows as usize).sum();
    let mut rows: Vec<(u32, i64, u32)> = memory::with_capacity(total)?;
    let mut first_rows = HashMap::new();
    for file in files {
        Scan { file, options, reads_values: false }.run(&mut |marks| {
            for mark in marks {
                let row = rows.len() as u32;
                let time = mark.time.filter(|_| by_time).unwrap_or(0);
                memory::push(&mut rows, (*first_rows.entry(mark.id).or_insert(row), time, row))?;
                if mark.ends && !by_time {
                    first_rows.remove(&mark.id);
                }
            }
            Ok(())
        })?;
    }
    if rows.len() != total {
        bail!(InvalidInput, "it changed during the import");
    }
    rows.sort_unstable();
    if by_time && rows.array_windows().any(|[a, b]| a.0 == b.0 && a.1.checked_add(1) != Some(b.1)) {
        return Ok(None);
    }
    let (mut spans, mut end) = (Vec::new(), 0);
    for episode in rows.chunk_by(|a, b| a.0 == b.0) {
        memory::push(&mut spans, Span::episode(end..end + episode.len(), CUT))?;
        end += episode.len();
    }
    Ok(Some((memory::collect(rows.iter().map(|row| row.2))?, spans)))
}
