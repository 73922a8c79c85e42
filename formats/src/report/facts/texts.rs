//! The lengths and the commonest values of texts or byte strings, in bounded memory.

use std::cmp::Reverse;
use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_128;

/// Further different values are not told apart.
const MOST_DISTINCT: usize = 1000;
const MOST_EXAMPLES: usize = 5;
/// More than the page shows of an example, so that it can mark the cut.
const EXAMPLE_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct Texts {
    /// The shortest and the longest, in bytes.
    pub lengths: Option<(usize, usize)>,
    pub distinct: usize,
    pub has_more_distinct: bool,
    /// The beginnings of the commonest, each with its count.
    pub examples: Vec<(String, u64)>,
    /// Until it is finished, each value's place among the examples, by its hash.
    places: HashMap<u128, usize>,
}

impl Texts {
    pub(super) fn add(&mut self, value: &[u8]) {
        let Self { lengths, examples, has_more_distinct, .. } = self;
        let (shortest, longest) = lengths.unwrap_or((usize::MAX, 0));
        *lengths = Some((shortest.min(value.len()), longest.max(value.len())));
        let hash = xxh3_128(value);
        if let Some(&place) = self.places.get(&hash) {
            examples[place].1 += 1;
        } else if examples.len() < MOST_DISTINCT {
            self.places.insert(hash, examples.len());
            let start = &value[..value.len().min(EXAMPLE_BYTES)];
            examples.push((String::from_utf8_lossy(start).into(), 1));
        } else {
            *has_more_distinct = true;
        }
    }

    pub(super) fn finish(&mut self) {
        self.distinct = std::mem::take(&mut self.places).len();
        self.examples.sort_by_key(|example| Reverse(example.1));
        self.examples.truncate(MOST_EXAMPLES);
        self.examples.shrink_to_fit();
    }
}
