//! Reads records as episodes.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::limits::MAX_SOURCE_ATTRIBUTE_BYTES;
use engine::model::schema::is_within;
use engine::model::{Array, Attributes, Context, Field, Result};

use super::example::Example;
use super::features::Feature;
use super::last_row::Judge;
use super::readable::{FLAGS, Readable, rows_of};
use super::records::{self, RecordRun};
use crate::fetch::is_remote;
use crate::import::source::{
    CUT, Dataset, LastRow, Listing, OpenedPart, SourceBlock, SourceColumn, Span, terminated_if,
};
use crate::values::{attribute, is_blank, zeroed};

/// A request costs about as much as fetching this many bytes more.
const BYTES_WORTH_SKIPPING: u64 = 512 << 10;
const DROPPED_REWARD: &str =
    "a reward in an episode's last row was dropped; --last-row step keeps it";
const DROPPED_ACTION: &str =
    "an action in an episode's last row was dropped; --last-row step keeps it";

pub(super) struct Rlds {
    pub parts: Vec<Records>,
    /// For each column of the listing.
    columns: Vec<Readable>,
    attributes: Vec<Readable>,
    /// `None` if each episode is judged.
    last_row: Option<LastRow>,
    judge: Judge,
    /// Whether only the lists that are needed are read of each record.
    pub takes_excerpts: bool,
}

/// Consecutive records of a shard.
pub(super) struct Records {
    pub path: PathBuf,
    pub first: usize,
    pub places: Vec<Range<u64>>,
}

impl Rlds {
    pub fn new(last_row: Option<LastRow>, judge: Judge) -> Self {
        let (parts, columns, attributes) = Default::default();
        Self { parts, columns, attributes, last_row, judge, takes_excerpts: false }
    }

    /// Decides how records are read, and returns this one's rows.
    pub fn look_at_first(&mut self, path: &Path, place: &Range<u64>) -> Result<usize> {
        let (places, len) = (std::slice::from_ref(place), place.end - place.start);
        let excerpts = is_remote(path).then(|| self.excerpts(path, places)).transpose()?;
        let taken = excerpts.and_then(|mut one| one.pop()).map_or(len, |own| own.len() as u64);
        self.takes_excerpts = len.saturating_sub(taken) >= BYTES_WORTH_SKIPPING.max(taken);
        self.with_payloads((path, places), |mut payloads| {
            let example = Example::parse(payloads.swap_remove(0)?)?;
            Ok(rows_of(&example, self.columns.iter()).unwrap_or(0))
        })
    }

    /// That of a malformed record is no `tf.Example` either.
    fn excerpts(&self, path: &Path, places: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let features = self.columns.iter().chain(&self.attributes).chain(self.judge.telling());
        let keys: Vec<&str> = features.flat_map(Readable::keys).chain(FLAGS).collect();
        let mut file = records::open(path)?;
        let excerpt = |place| Ok(Example::excerpt(&mut file, place, &keys)?.unwrap_or(vec![0xff]));
        places.iter().map(excerpt).collect()
    }

    fn with_payloads<T>(
        &self,
        (path, places): (&Path, &[Range<u64>]),
        work: impl FnOnce(Vec<Result<&[u8]>>) -> Result<T>,
    ) -> Result<T> {
        if self.takes_excerpts {
            return work(self.excerpts(path, places)?.iter().map(|own| Ok(&own[..])).collect());
        }
        let run = RecordRun::read(path, places)?;
        work(places.iter().map(|place| run.payload(place)).collect())
    }

    pub fn choose(&mut self, features: Vec<Feature>, listing: &mut Listing) -> Result<()> {
        for Feature { key, depth, content } in features {
            let Some(name) = key.strip_prefix("steps/") else {
                match content {
                    Ok(one) if depth == 0 && one.field.shape.is_empty() => {
                        self.attributes.push(one)
                    }
                    _ => listing.leave_out(&key, "neither per step nor a single value"),
                }
                continue;
            };
            match content {
                _ if !listing.wants(&key, name) => {}
                Err(reason) => listing.leave_out(&key, reason),
                Ok(readable) => {
                    let is_observed = is_within(name, "observation");
                    let field = Field { name: name.into(), ..readable.field.clone() };
                    let column = listing.add(SourceColumn::new(&*key, field))?;
                    column.has_final = is_observed && self.last_row != Some(LastRow::Step);
                    self.columns.push(readable);
                }
            }
        }
        Ok(())
    }

    /// Checks every list's length first, so that no row is allocated on a mere claim.
    fn measure(&self, example: &Example<'_>) -> Result<usize> {
        let rows = rows_of(example, self.columns.iter()).unwrap_or(0);
        self.columns.iter().try_for_each(|column| column.check(example, rows)).map(|()| rows)
    }

    fn read(&self, example: &Example<'_>, out: &mut [Array], rows: Range<usize>) -> Result<Span> {
        for (column, array) in self.columns.iter().zip(&mut *out) {
            column.read(example, array, rows.clone())?;
        }
        let mut attributes = Attributes::new();
        let is_given =
            |f: &&Readable| example.get(&f.field.name).is_some_and(|list| list.len() > 0);
        for feature in self.attributes.iter().filter(is_given) {
            let (name, value) = (feature.field.name.clone(), feature.read_single(example)?);
            if value.row(0).len() <= MAX_SOURCE_ATTRIBUTE_BYTES {
                attributes.insert(name, attribute(value.dtype(), value.row(0)));
            }
        }
        let is_terminal = example.last_flag(FLAGS[2]);
        let has_ended = is_terminal || example.last_flag(FLAGS[1]);
        let end = if has_ended { terminated_if(is_terminal) } else { CUT };
        let columns = || self.columns.iter().map(|column| &*column.field.name).zip(&*out);
        let last = rows.end - 1;
        let last_value = |key: &str| columns().find(|c| c.0 == key).map(|c| c.1.row(last));
        let is_final = match self.last_row {
            Some(last_row) => last_row == LastRow::Final,
            None => self.judge.is_final(example, rows.len(), last_value)?,
        };
        if !is_final {
            return Ok(Span::episode(rows, end).described(attributes));
        }
        let drops = |group| columns().any(|c| is_within(c.0, group) && !is_blank(c.1.row(last)));
        let warnings = [("steps/reward", DROPPED_REWARD), ("steps/action", DROPPED_ACTION)];
        let warning = warnings.into_iter().find(|w| drops(w.0)).map(|w| w.1);
        Ok(Span::with_final_row(rows, end).described(attributes).warned(warning))
    }

    /// `first` is the number of the first record in its shard.
    fn block_of(&self, payloads: Vec<Result<&[u8]>>, first: usize) -> Result<SourceBlock> {
        let place = |index: usize| format!("record {}", first + index);
        let parse = |(index, payload): (usize, Result<_>)| {
            let example = payload.and_then(Example::parse).at(|| place(index))?;
            Ok((self.measure(&example).at(|| place(index))?, example))
        };
        let episodes = payloads.into_iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
        let rows = episodes.iter().map(|episode| episode.0).sum();
        let arrays = self.columns.iter().map(|column| zeroed(&column.field, rows));
        let (mut arrays, mut spans, mut start) =
            (arrays.collect::<Result<Vec<_>>>()?, Vec::new(), 0);
        for (index, (len, example)) in episodes.iter().enumerate().filter(|episode| episode.1.0 > 0)
        {
            spans.push(self.read(example, &mut arrays, start..start + len).at(|| place(index))?);
            start += len;
        }
        Ok(SourceBlock { rows, arrays, spans })
    }
}

impl Dataset for Rlds {
    fn part(self: Arc<Self>, number: usize, _: &Listing, _: usize) -> OpenedPart {
        let Records { path, first, places } = &self.parts[number];
        Ok(Box::new(self.with_payloads((path, places), |all| self.block_of(all, *first))?))
    }
}
