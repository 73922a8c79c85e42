//! A hash for each step, which is the same in a source and in the table that it went into.

use std::ops::Range;

use engine::Table;
use engine::model::image::{Rendering, pixels_of};
use engine::model::schema::is_within;
use engine::model::{Context, End, ErrorKind, Field, Result, Schema, cast, memory};
use engine::seam::SourceProgress;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::import::divider::Divider;
use crate::import::known::KnownSteps;
use crate::import::planned::Planned;
use crate::import::source::{CUT, SourceBlock};
use crate::import::waves::{Decoded, WAVE_BYTES, Waves};
use crate::values::{STRING_BYTES, guessed_width, rows_of_items};

const ROWS_PER_TASK: usize = 16;

/// Fails if the user wants to stop.
pub(super) type Heed<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// Episodes, end to end.
pub(super) struct StepDigests {
    pub digests: Vec<u64>,
    pub episodes: Vec<Range<usize>>,
}

impl StepDigests {
    /// A step's flags become a part of its digest. A cut has none, since the episode may go on.
    pub fn new(mut digests: Vec<u64>, episodes: &[(u64, End)]) -> Result<Self> {
        let mut start = 0;
        let episodes = memory::collect(episodes.iter().map(|&(len, end)| {
            let stop = start + len as usize;
            if end != CUT {
                let flags = [end.terminated, end.truncated].map(u8::from);
                digests[stop - 1] = xxh3_64_with_seed(&flags, digests[stop - 1]);
            }
            std::mem::replace(&mut start, stop)..stop
        }))?;
        Ok(Self { digests, episodes })
    }
}

pub(super) struct Digester<'a> {
    pub table: &'a Table,
    schema: Schema,
    /// Those that cannot have been added or updated since they were imported, if there are any.
    fields: Vec<Field>,
    heed: Heed<'a>,
}

impl<'a> Digester<'a> {
    /// `None` if the table has no fields yet.
    pub fn new(table: &'a Table, heed: Heed<'a>) -> Result<Option<Self>> {
        table.hold(|held| {
            let Some(schema) = held.schema().cloned() else { return Ok(None) };
            let mutable = held.mutable_names();
            let is_fixed =
                |f: &&Field| f.default.is_none() && !mutable.iter().any(|m| is_within(&f.name, m));
            let all = schema.stored();
            let fixed: Vec<Field> = all.iter().filter(is_fixed).cloned().collect();
            let fields = if fixed.is_empty() { all.to_vec() } else { fixed };
            Ok(Some(Self { table, schema, fields, heed }))
        })
    }

    pub fn of_table(&self, ids: &[u64]) -> Result<Vec<u64>> {
        let names: Vec<&str> = self.fields.iter().map(|field| &*field.name).collect();
        let bytes: usize = self.fields.iter().map(guessed_width).sum();
        let mut digests = memory::with_capacity(ids.len())?;
        for ids in ids.chunks((WAVE_BYTES / bytes.max(STRING_BYTES)).max(1)) {
            (self.heed)()?;
            let batch = match self.table.get(ids, Some(&names)) {
                // A writer is evicting them, so they match nothing.
                Err(error) if error.kind() == ErrorKind::NotFound => Default::default(),
                batch => batch?,
            };
            let arrays: Vec<_> = names.iter().filter_map(|name| batch.get(name)).collect();
            let digest = |row| arrays.iter().fold(0, |seed, a| xxh3_64_with_seed(a.row(row), seed));
            digests
                .par_extend((0..ids.len()).into_par_iter().with_min_len(ROWS_PER_TASK).map(digest));
        }
        Ok(digests)
    }

    /// Of the values as they would be read from the table.
    fn of_block(&self, of: &Planned, block: &SourceBlock, rows: Range<usize>) -> Result<Vec<u64>> {
        let columns = self.fields.iter().filter_map(|f| Some((of.mapping.column_of(f)?, f)));
        let columns: Vec<_> = columns.collect();
        let digest = |row: usize| {
            columns.iter().try_fold(0, |seed, &((number, target), stored)| {
                let (array, hash) = (&block.arrays[number], |v: &[u8]| xxh3_64_with_seed(v, seed));
                Ok(if target.is_encoded {
                    let item = rows_of_items(array, row..row + 1, target)?;
                    hash(pixels_of(stored, &item, Rendering::AS_STORED)?.as_bytes())
                } else if stored.image_format.is_some() && target.dtype == stored.dtype {
                    hash(
                        pixels_of(
                            stored,
                            &array.copy_of_rows(row..row + 1)?,
                            Rendering::AS_STORED,
                        )?
                        .as_bytes(),
                    )
                } else if target.dtype == stored.dtype || stored.dtype.size().is_none() {
                    hash(array.row(row))
                } else {
                    hash(&cast::convert(array.row(row), target.dtype, stored.dtype)?)
                })
            })
        };
        rows.into_par_iter().with_min_len(ROWS_PER_TASK).map(digest).collect()
    }

    fn blocks(&self, source: &Planned, wave_bytes: usize) -> impl Iterator<Item = Result<Decoded>> {
        let cache_bytes = self.table.database().cache_bytes();
        let mut waves = Waves::new(vec![source], &[], cache_bytes, wave_bytes);
        let waves = std::iter::repeat_with(move || waves.next_until(|| true));
        waves.take_while(|wave| !wave.is_empty()).flatten()
    }

    /// Without its flags. A source that cannot be read is reported when it is imported.
    pub fn first_step_of(&self, source: &Planned) -> Option<u64> {
        self.blocks(source, 1).map_while(Result::ok).find_map(|decoded| {
            let row = decoded.block.spans.iter().find_map(|span| span.rows.clone().next())?;
            self.of_block(source, &decoded.block, row..row + 1).ok()?.pop()
        })
    }

    /// The first `most` episodes, as an import would divide them.
    pub fn steps_of(&self, source: &Planned, most: u64) -> Result<StepDigests> {
        let (mut digests, mut ended) = (Vec::new(), Vec::new());
        let mut divider = Divider {
            source,
            known: &KnownSteps::everything(),
            stage: &mut self.table.database().stage(self.table.name(), &self.schema),
            done: &mut SourceProgress::default(),
            most,
            on_known: &mut |len, end| memory::push(&mut ended, (len, end)),
        };
        for decoded in self.blocks(source, WAVE_BYTES) {
            let decoded = decoded?;
            let digest = |_: &mut _, rows, _| {
                let new = self.of_block(source, &decoded.block, rows)?;
                new.into_iter().try_for_each(|digest| memory::push(&mut digests, digest))
            };
            divider.take(&decoded, digest).at(|| decoded.place(source))?;
            (self.heed)()?;
            if divider.is_full() {
                break;
            }
        }
        StepDigests::new(digests, &ended)
    }
}
