//! Finding the NaN and infinite values that would otherwise show only as a loss that is NaN.

use std::fmt::{self, Display};

use bytemuck::Pod;
use serde::Serialize;

use super::scan::Selection;
use super::table::Table;
use crate::model::{Advance, Array, DType, Field, MAX_STEPS, Result};

/// One field of [`Table::non_finite`].
#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NonFinite {
    /// Under `next_<field>` only final values count, since the others are the following steps' own.
    pub field: String,
    /// How many of its elements are NaN.
    pub nans: u64,
    /// How many are infinite.
    pub infinities: u64,
    /// The id of the episode of the first step that has either.
    pub first_episode: u64,
}

/// As in `"reward" has 2 NaN and 1 infinite values, the first in episode 7`.
impl Display for NonFinite {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { field, nans, infinities, first_episode } = self;
        let counts = [(nans, "NaN"), (infinities, "infinite")].into_iter().filter(|c| *c.0 > 0);
        let counts = Vec::from_iter(counts.map(|(count, kind)| format!("{count} {kind}")));
        let rest = if nans + infinities == 1 { "value," } else { "values, the first" };
        write!(
            formatter,
            "{field:?} has {} {rest} in episode {first_episode}",
            counts.join(" and ")
        )
    }
}

impl Table {
    /// The fields that have NaN or infinite values in live steps. This reads every float.
    ///
    /// # Errors
    /// As [`Self::scan`].
    pub fn non_finite(&self) -> Result<Vec<NonFinite>> {
        self.non_finite_from(0, &mut |_| Ok(()))
    }

    /// Only in the steps from the id `first` on. `advance` gets the share that is done.
    #[doc(hidden)]
    pub fn non_finite_from(&self, first: u64, advance: Advance<'_>) -> Result<Vec<NonFinite>> {
        let (schema, mut all) = (self.schema()?, Vec::<NonFinite>::new());
        let floats = || schema.iter().flat_map(|own| own.stored()).filter(|f| f.dtype.is_float());
        let has_next =
            self.read_outline(|s| Ok(s.steps().rows().is_some_and(|r| r.next_was_given)))?;
        let finals = floats().filter(|field| field.has_next && has_next).map(Field::next).collect();
        for (fields, only_lasts) in [(Vec::from_iter(floats().cloned()), false), (finals, true)] {
            if fields.is_empty() {
                continue;
            }
            let mut scan = self.scan(&Selection::new().fields(fields.iter().map(Field::name)))?;
            scan.cursor.left.start = scan.cursor.left.start.max(first & MAX_STEPS);
            scan.cursor.only_lasts = only_lasts;
            let ids = scan.cursor.left.clone();
            while let Some(batch) = scan.next().transpose()? {
                let episodes = batch.arrays[1].as_slice::<i64>()?;
                for (name, array) in
                    batch.iter().filter(|(_, array)| count_non_finite(array) != [0; 2])
                {
                    let is_bad = |&row: &usize| count_in(array.row(row), array.dtype()) != [0; 2];
                    let known =
                        all.iter().position(|known| known.field == name).unwrap_or_else(|| {
                            let first_episode =
                                episodes[(0..batch.len()).find(is_bad).unwrap_or(0)] as u64;
                            all.push(NonFinite {
                                field: name.into(),
                                first_episode,
                                ..Default::default()
                            });
                            all.len() - 1
                        });
                    let [nans, infinities] = count_non_finite(array);
                    all[known].nans += nans;
                    all[known].infinities += infinities;
                }
                let done =
                    (scan.cursor.left.start - ids.start) as f64 / (ids.end - ids.start) as f64;
                advance(if only_lasts { 1.0 } else { done })?;
            }
        }
        Ok(all)
    }
}

/// How many of its elements are NaN, and how many infinite.
#[doc(hidden)]
pub fn count_non_finite(array: &Array) -> [u64; 2] {
    let parts = array.items().iter().map(Vec::as_slice).chain([array.as_bytes()]);
    let counts =
        parts.take_while(|_| array.dtype().is_float()).map(|own| count_in(own, array.dtype()));
    counts.fold([0; 2], |all, own| [all[0] + own[0], all[1] + own[1]])
}

fn count_in(bytes: &[u8], dtype: DType) -> [u64; 2] {
    /// Without its sign, an infinity has the bits `infinite`, and a NaN any greater ones.
    fn count<T: Pod + Ord + std::ops::BitAnd<Output = T>>(
        bytes: &[u8],
        unsigned: T,
        infinite: T,
    ) -> [u64; 2] {
        let all = || {
            bytes
                .chunks_exact(size_of::<T>())
                .map(|own| bytemuck::pod_read_unaligned::<T>(own) & unsigned)
        };
        // The first pass has no early exit and no counter, so that it vectorises.
        if !all().fold(false, |any, bits| any | (bits >= infinite)) {
            return [0; 2];
        }
        [
            all().filter(|&bits| bits > infinite).count(),
            all().filter(|&bits| bits == infinite).count(),
        ]
        .map(|count| count as u64)
    }
    match dtype {
        DType::F16 => count(bytes, 0x7fff_u16, half::f16::INFINITY.to_bits()),
        DType::BF16 => count(bytes, 0x7fff_u16, half::bf16::INFINITY.to_bits()),
        DType::F32 => count(bytes, u32::MAX >> 1, f32::INFINITY.to_bits()),
        DType::F64 => count(bytes, u64::MAX >> 1, f64::INFINITY.to_bits()),
        _ => [0; 2],
    }
}
