//! One pass over the records that are to be imported, which finds their places and what only they
//! can say of the table's fields. It reads no more of each than that takes.

use std::ops::{ControlFlow, Range};

use engine::model::{Result, bail};
use rayon::prelude::*;

use super::INFO;
use super::example::Example;
use super::last_row::{Judge, Seen};
use super::readable::{FLAGS, Readable, rows_of};
use super::records;
use super::shards::Shard;
use super::sides::Sides;
use crate::errors::{in_order, in_part};

pub(super) struct Survey<'a> {
    pub judge: &'a Judge,
    /// Whether last rows are to be judged.
    pub judges: bool,
    /// A record with fewer rows may have no step.
    pub fewest_rows: usize,
    /// The features whose sides are not all declared.
    pub unmeasured: Vec<&'a Readable>,
}

#[derive(Default)]
pub(super) struct Surveyed {
    pub places: Vec<Range<u64>>,
    /// Of the records' lengths and checksums.
    pub digest: u128,
    pub seen: Seen,
    /// For each feature that is unmeasured.
    pub sides: Vec<Sides>,
    /// Under a limit, the records that are sure to be episodes.
    episodes: u64,
}

impl Survey<'_> {
    /// With `most` episodes, it stops after the last of those, and opens no later shard.
    pub fn of_shards(&self, shards: &[Shard], most: Option<u64>) -> Result<Vec<Surveyed>> {
        let survey = |shard: &Shard, most| {
            shard.check_is_there()?;
            self.of_shard(shard, most).map_err(|cause| in_part(&shard.name, cause))
        };
        let Some(mut left) = most else {
            return in_order(shards.par_iter().map(|shard| survey(shard, None)));
        };
        let mut all = Vec::new();
        for shard in shards {
            left -= all.push_mut(survey(shard, Some(left))?).episodes;
            if left == 0 {
                break;
            }
        }
        Ok(all)
    }

    fn of_shard(&self, shard: &Shard, most: Option<u64>) -> Result<Surveyed> {
        let features = || self.judge.telling().iter().chain(self.unmeasured.iter().copied());
        let keys: Vec<&str> = features().flat_map(Readable::keys).chain(FLAGS).collect();
        let sides = vec![Sides::Unseen; self.unmeasured.len()];
        let mut found = Surveyed { sides, ..Surveyed::default() };
        let (places, digest) = records::walk(&shard.path, |file, place| {
            let judges = self.judges && !self.judge.has_enough(&found.seen);
            if !judges && most.is_none() && found.sides.iter().all(|s| *s == Sides::Differing) {
                return Ok(ControlFlow::Continue(()));
            }
            // A damaged record is reported when it is imported.
            let excerpt = Example::excerpt(file, place, &keys)?.unwrap_or_default();
            let example = Example::parse(&excerpt).unwrap_or_default();
            let rows = rows_of(&example, self.judge.telling().iter());
            found.seen.extend(judges.then(|| self.judge.last_row_of(&example)).flatten());
            for (sides, feature) in found.sides.iter_mut().zip(&self.unmeasured) {
                sides.measure(feature, &example, rows.unwrap_or(0));
            }
            found.episodes += u64::from(rows.is_none_or(|rows| rows >= self.fewest_rows));
            let is_full = Some(found.episodes) == most;
            Ok(if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let is_whole = Some(found.episodes) != most;
        if let Some(listed) = shard.episodes.filter(|&n| is_whole && n != places.len() as u64) {
            bail!(
                InvalidInput,
                "it has {} records, but {INFO} counts {listed}, so it may be cut off",
                places.len()
            );
        }
        Ok(Surveyed { places, digest, ..found })
    }
}
