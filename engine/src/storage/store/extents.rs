//! Ranges of blob keys. Every saved state lists the blobs it needs as a few of these, so finding
//! garbage is interval arithmetic and no blob needs a reference count.

use rkyv::{Archive, Deserialize, Serialize};

use super::blob::BlobKey;

/// The blobs `start..end` of one series.
#[derive(
    Archive, Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize,
)]
pub(crate) struct Extent {
    pub series: u64,
    pub start: u64,
    pub end: u64,
}

impl Extent {
    pub fn len(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub fn keys(self) -> impl Iterator<Item = BlobKey> {
        (self.start..self.end).map(move |index| BlobKey { series: self.series, index })
    }
}

impl From<BlobKey> for Extent {
    fn from(key: BlobKey) -> Self {
        Self { series: key.series, start: key.index, end: key.index.saturating_add(1) }
    }
}

/// Sorted extents that neither overlap nor touch.
#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ExtentSet(Vec<Extent>);

impl ExtentSet {
    pub fn iter(&self) -> impl Iterator<Item = Extent> + '_ {
        self.0.iter().copied()
    }

    pub fn keys(&self) -> impl Iterator<Item = BlobKey> + '_ {
        self.iter().flat_map(Extent::keys)
    }

    /// The number of blobs.
    pub fn len(&self) -> u64 {
        self.iter().map(Extent::len).fold(0, u64::saturating_add)
    }

    pub fn contains(&self, key: BlobKey) -> bool {
        self.overlaps(key.into())
    }

    pub fn overlaps(&self, extent: Extent) -> bool {
        let next = self.0.partition_point(|e| (e.series, e.end) <= (extent.series, extent.start));
        self.0.get(next).is_some_and(|e| e.series == extent.series && e.start < extent.end)
    }

    pub fn add(&mut self, other: &Self) {
        if !other.0.is_empty() {
            *self = self.iter().chain(other.iter()).collect();
        }
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for mut extent in self.iter() {
            let before = |cut: &Extent| (cut.series, cut.end) <= (extent.series, extent.start);
            for cut in &other.0[other.0.partition_point(before)..] {
                if cut.series != extent.series || cut.start >= extent.end {
                    break;
                }
                left.push(Extent { end: cut.start, ..extent });
                extent.start = cut.end;
            }
            left.push(extent);
        }
        left.retain(|extent| extent.start < extent.end);
        Self(left)
    }
}

impl FromIterator<Extent> for ExtentSet {
    fn from_iter<I: IntoIterator<Item = Extent>>(extents: I) -> Self {
        let mut extents: Vec<_> = extents.into_iter().filter(|e| e.start < e.end).collect();
        extents.sort_unstable();
        extents.dedup_by(|later, earlier| {
            let joins = later.series == earlier.series && later.start <= earlier.end;
            if joins {
                earlier.end = earlier.end.max(later.end);
            }
            joins
        });
        Self(extents)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn difference_agrees_with_sets_of_keys() {
        let mut random = rand::rngs::StdRng::seed_from_u64(1);
        let mut extents = || -> Vec<Extent> {
            let extent = |_| {
                let start = random.random_range(0..30);
                let end = start + random.random_range(0..9);
                Extent { series: random.random_range(0..3), start, end }
            };
            (0..6).map(extent).collect()
        };
        let keys = |extents: &[Extent]| -> BTreeSet<(u64, u64)> {
            extents.iter().flat_map(|e| e.keys()).map(|key| (key.series, key.index)).collect()
        };
        for _ in 0..500 {
            let (a, b) = (extents(), extents());
            let left = ExtentSet::from_iter(a.clone()).without(&ExtentSet::from_iter(b.clone()));
            assert_eq!(keys(&left.0), &keys(&a) - &keys(&b));
            assert_eq!(left, left.iter().collect());
        }
    }
}
