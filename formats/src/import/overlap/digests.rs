//! A hash for each step, which is the same in a source and in the table that it went into.

use std::ops::Range;

use engine::Table;
use engine::model::error::{Context, ErrorKind, Result};
use engine::model::schema::is_within;
use engine::model::{End, Field, Schema, memory};
use engine::seam::SourceProgress;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Heed, Held};
use crate::import::block::{Block, CUT};
use crate::import::episodes::Episodes;
use crate::import::options::Options;
use crate::import::plan::Planned;
use crate::import::source::STRING_BYTES;
use crate::import::waves::{WAVE_BYTES, Waves};

const ROWS_PER_TASK: usize = 16;

/// Episodes, end to end.
pub(super) struct Steps {
    pub digests: Vec<u64>,
    pub episodes: Vec<Range<usize>>,
}

impl Steps {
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

    pub fn len(&self) -> u64 {
        self.digests.len() as u64
    }
}

pub(super) struct Reader<'a> {
    pub table: &'a Table,
    schema: Schema,
    /// Those that cannot have been updated since they were imported, if there are any.
    fields: Vec<Field>,
    options: &'a Options<'a>,
    heed: Heed<'a>,
}

impl<'a> Reader<'a> {
    /// `None` if the table has no fields yet.
    pub fn new(table: &'a Table, options: &'a Options<'a>, heed: Heed<'a>) -> Result<Option<Self>> {
        table.hold(|held| {
            let Some(schema) = held.schema().cloned() else {
                return Ok(None);
            };
            let is_fixed =
                |f: &&Field| !held.declared_mutable().iter().any(|m| is_within(&f.name, m));
            let all = schema.stored();
            let fixed: Vec<Field> = all.iter().filter(is_fixed).cloned().collect();
            let fields = if fixed.is_empty() { all.to_vec() } else { fixed };
            Ok(Some(Self { table, schema, fields, options, heed }))
        })
    }

    pub fn of_table(&self, ids: &[u64]) -> Result<Vec<u64>> {
        let names: Vec<&str> = self.fields.iter().map(|field| &*field.name).collect();
        let bytes: usize = self.fields.iter().map(|f| f.width().unwrap_or(STRING_BYTES)).sum();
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

    fn of_block(&self, source: &Planned, block: &Block, rows: Range<usize>) -> Result<Vec<u64>> {
        let columns: Vec<_> = self.fields.iter().map(|f| source.mapping.column_of(f)).collect();
        let digest = |row| {
            columns
                .iter()
                .flatten()
                .try_fold(0, |seed, column| Ok(xxh3_64_with_seed(&column.value(block, row)?, seed)))
        };
        rows.into_par_iter().with_min_len(ROWS_PER_TASK).map(digest).collect()
    }

    fn waves<'s>(&'s self, source: &'s Planned, wave_bytes: usize) -> Waves<'s> {
        let cache_bytes = self.table.database().cache_bytes();
        Waves::new(vec![source], self.options, &[], (cache_bytes, wave_bytes))
    }

    /// Without its flags. A source that cannot be read is reported when it is imported.
    pub fn first_step_of(&self, source: &Planned) -> Option<u64> {
        let mut waves = self.waves(source, 1);
        let waves = std::iter::repeat_with(|| waves.next_until(|| true));
        let mut blocks = waves.take_while(|wave| !wave.is_empty()).flatten().map_while(Result::ok);
        blocks.find_map(|decoded| {
            let row = decoded.block.spans.iter().find_map(|span| span.rows.clone().next())?;
            self.of_block(source, &decoded.block, row..row + 1).ok()?.pop()
        })
    }

    /// The first `most` episodes, as an import would divide them.
    pub fn steps_of(&self, source: &Planned, most: u64) -> Result<Steps> {
        let (mut digests, mut ended) = (Vec::new(), Vec::new());
        let mut episodes = Episodes {
            source,
            held: &Held::everything(),
            stage: &mut self.table.database().stage(self.table.name(), &self.schema),
            done: &mut SourceProgress::default(),
            most,
            on_held: &mut |len, end| memory::push(&mut ended, (len, end)),
        };
        let mut waves = self.waves(source, WAVE_BYTES);
        let waves = std::iter::repeat_with(|| waves.next_until(|| true));
        for decoded in waves.take_while(|wave| !wave.is_empty()).flatten() {
            let decoded = decoded?;
            let digest = |_: &mut _, rows, _| {
                let new = self.of_block(source, &decoded.block, rows)?;
                new.into_iter().try_for_each(|digest| memory::push(&mut digests, digest))
            };
            episodes.take(&decoded, digest).at(|| decoded.place(source))?;
            (self.heed)()?;
            if episodes.is_full() {
                break;
            }
        }
        Steps::new(digests, &ended)
    }
}
