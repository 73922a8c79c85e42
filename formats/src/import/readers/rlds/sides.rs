//! The sides that `features.json` leaves unknown, as `Image()` does, found in the values.

use engine::model::{Field, image, shape};

use super::decode::{Encoding, read_ragged};
use super::example::{Example, List, integers};
use super::readable::Readable;

#[derive(Clone, PartialEq)]
pub(super) enum Sides {
    Unseen,
    /// The whole shape of each value.
    Agreeing(Vec<usize>),
    Differing,
}

impl Sides {
    pub fn join(&mut self, other: Self) {
        match self {
            Self::Unseen => *self = other,
            _ if other != Self::Unseen && other != *self => *self = Self::Differing,
            _ => {}
        }
    }

    /// Takes in an episode of so many rows. A value that cannot be read is left to the import.
    pub fn measure(&mut self, feature: &Readable, example: &Example<'_>, rows: usize) {
        let (leaf, list) = (feature.leaf(), example.get(&feature.values).unwrap_or(&List::Empty));
        let mut see = |found: &[usize]| {
            let side =
                |(&declared, &found)| if declared == Field::VARIABLE { found } else { declared };
            self.join(Self::Agreeing(leaf.shape.iter().zip(found).map(side).collect()));
        };
        let known = Vec::from_iter(leaf.shape.iter().copied().filter(|&n| n != Field::VARIABLE));
        // With one side unknown, the number of elements tells it.
        let sides_of =
            |elements: usize| vec![elements / shape::cells(&known).max(1); leaf.shape.len()];
        match (list, feature.shapes.as_ref().and_then(|key| example.get(key))) {
            (List::Empty, _) => {}
            (_, Some(List::Integers(runs))) => {
                let all = Vec::from_iter(integers(runs).map(|side| side as usize));
                all.chunks_exact(leaf.shape.len()).for_each(see);
            }
            (List::Strings(files), _) if leaf.is_encoded => {
                files.iter().flat_map(|file| image::field_of("", file)).for_each(|f| see(&f.shape));
            }
            (List::Strings(items), None) if feature.encoding != Encoding::None => {
                let size = leaf.dtype.size().unwrap_or(1);
                let values =
                    items.iter().flat_map(|item| read_ragged(item, feature.encoding, size));
                values.for_each(|bytes| see(&sides_of(bytes.len() / size)));
            }
            _ if rows > 0 => see(&sides_of(list.len() / rows)),
            _ => {}
        }
    }
}
