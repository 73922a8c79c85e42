//! A feature that can be stored, and the lists of an episode that it is read from.

use std::ops::Range;

use engine::model::{Array, Context, DType, Field, Result, bail, error, image, shape};

use super::decode::{Encoding, decode};
use super::example::{Example, List, integers};
use crate::values::{deal, zeroed};

pub(super) const FLAGS: [&str; 3] = ["steps/is_first", "steps/is_last", "steps/is_terminal"];

#[derive(Clone)]
pub(super) struct Readable {
    /// Named as its key. Its first sides are the lengths of any sequences in each step.
    pub field: Field,
    pub encoding: Encoding,
    /// The key of the list that has its values.
    pub values: String,
    /// With several unknown sides, the key of the list that has each value's shape.
    pub shapes: Option<String>,
    /// For each sequence in a step, the key of the list that has its lengths.
    lengths: Vec<String>,
    is_image: bool,
}

/// The rows of an episode, by its flags or else by any other of its features.
pub(super) fn rows_of<'a>(
    example: &Example<'_>,
    others: impl Iterator<Item = &'a Readable>,
) -> Option<usize> {
    let flags = FLAGS.iter().filter_map(|flag| Some(example.get(flag)?.len()));
    let others = others.filter_map(|feature| match feature.lengths.first() {
        Some(lengths) => Some(example.get(lengths)?.len()),
        None if feature.has_entries() => None,
        None => example.get(&feature.values)?.len().checked_div(feature.elements()),
    });
    flags.chain(others).next()
}

impl Readable {
    pub fn new(field: Field, encoding: Encoding) -> Self {
        let unknown = field.shape.iter().filter(|&&side| side == Field::VARIABLE).count();
        let (key, is_image) = (&field.name, field.is_encoded);
        let shapes = (unknown > 1 && !is_image).then(|| format!("{key}/shape"));
        let values = if shapes.is_some() { format!("{key}/value") } else { key.clone() };
        Self { values, field, encoding, shapes, lengths: Vec::new(), is_image }
    }

    /// These in sequences of these lengths in each step, of which only the first may vary.
    pub fn in_sequences(mut self, lengths: &[usize]) -> Result<Self, String> {
        match lengths {
            [] => return Ok(self),
            [_, inner @ ..] if shape::is_ragged(inner) => {
                return Err("sequences of no fixed length in a sequence in each step".into());
            }
            [Field::VARIABLE, ..] if self.is_image => {
                return Err("a sequence of images of no fixed length in each step".into());
            }
            _ if self.field.is_ragged() && !self.is_image || self.shapes.is_some() => {
                return Err("a sequence of values of no fixed shape in each step".into());
            }
            _ => {}
        }
        let key = |part: &str| format!("{}/ragged_{part}", self.field.name);
        self.values = key("flat_values");
        self.lengths = (0..lengths.len()).map(|n| key(&format!("row_lengths_{n}"))).collect();
        (self.field.shape, self.field.is_encoded) = ([lengths, &self.field.shape].concat(), false);
        Ok(self)
    }

    /// One value of its innermost sequence, or of a step.
    pub fn leaf(&self) -> Field {
        let shape = &self.field.shape[self.lengths.len()..];
        Field { is_encoded: self.is_image, ..Field::new("", self.field.dtype, shape) }
    }

    /// Whether it has unknown sides, other than a tensor's first alone, which makes it ragged.
    pub fn is_unmeasured(&self) -> bool {
        self.field.shape.iter().skip(usize::from(!self.is_image)).any(|&n| n == Field::VARIABLE)
    }

    /// With this shape of its [`Self::leaf`].
    pub fn measured(mut self, shape: &[usize]) -> Self {
        self.field.shape.splice(self.lengths.len().., shape.iter().copied());
        self
    }

    /// Those of the lists that it is read from.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        [&self.values].into_iter().chain(&self.lengths).chain(&self.shapes).map(String::as_str)
    }

    /// Whether its list has the entries of ragged values end to end, and not a value for each step.
    fn has_entries(&self) -> bool {
        self.field.is_ragged() && !(self.lengths.is_empty() && self.has_strings())
    }

    /// Whether each leaf is one string, though it has a shape.
    fn has_strings(&self) -> bool {
        self.is_image || self.encoding != Encoding::None
    }

    /// How many of a list's elements one step has, or one entry.
    fn elements(&self) -> usize {
        let rank = if self.has_strings() { self.lengths.len() } else { self.field.shape.len() };
        shape::cells(&self.field.shape[self.has_entries().into()..rank])
    }

    /// How many entries each of `rows` steps has, once its list is known to have them.
    fn entries(&self, example: &Example<'_>, rows: usize) -> Result<Vec<usize>> {
        let (field @ Field { name: key, .. }, each) = (&self.field, self.elements());
        let found = list_of(example, &self.values)?.len();
        let lengths = match self.lengths.first() {
            // TFDS stacks an episode's tensors, so they have one length.
            None => vec![found / rows.saturating_mul(each).max(1); rows],
            Some(lengths) => match list_of(example, lengths)? {
                List::Integers(runs) => integers(runs).map(|len| len as usize).collect(),
                _ => Vec::new(),
            },
        };
        if lengths.len() != rows {
            bail!(InvalidInput, "{key:?} has the lengths of {} steps, not {rows}", lengths.len());
        }
        let entries = lengths.iter().copied().fold(0, usize::saturating_add);
        if entries.checked_mul(each) != Some(found) {
            bail!(
                InvalidInput,
                "{key:?} has {found} values, which do not fit the lengths of {rows} steps of {field}"
            );
        }
        Ok(lengths)
    }

    /// Refuses an episode that does not have so many rows of it.
    pub fn check(&self, example: &Example<'_>, rows: usize) -> Result<()> {
        let (field @ Field { name: key, .. }, each) = (&self.field, self.elements());
        let fixed = self.lengths.iter().zip(&field.shape).skip(self.has_entries().into());
        for (lengths, &declared) in fixed {
            let List::Integers(runs) = list_of(example, lengths)? else { continue };
            if let Some(len) = integers(runs).find(|&len| len as usize != declared) {
                bail!(InvalidInput, "{key:?} has a sequence of {len}, whose length is {declared}");
            }
        }
        if self.has_entries() {
            return self.entries(example, rows).map(drop);
        }
        let found = list_of(example, &self.values)?.len();
        if Some(found) != each.checked_mul(rows) {
            bail!(
                InvalidInput,
                "{key:?} has {found} values, but {rows} steps of {field} need {each} each"
            );
        }
        Ok(())
    }

    /// Fills `rows` of `out` from an episode that has been checked to have that many.
    pub fn read(&self, example: &Example<'_>, out: &mut Array, rows: Range<usize>) -> Result<()> {
        let list = example.get(&self.values).unwrap_or(&List::Empty);
        let place = || format!("{:?}", self.field.name);
        if !self.has_entries() {
            return self.decode(list, out, rows).at(place);
        }
        let lengths = self.entries(example, rows.len())?;
        let count = lengths.iter().sum();
        let mut entries = Array::try_zeroed_rows(out.dtype(), count, &self.field.shape[1..])?;
        // An empty list may be of any kind.
        if count > 0 {
            self.decode(list, &mut entries, 0..count).at(place)?;
        }
        deal(&entries, &lengths, &mut out.items_mut()[rows]);
        Ok(())
    }

    fn decode(&self, list: &List<'_>, out: &mut Array, rows: Range<usize>) -> Result<()> {
        if !self.has_strings() || self.lengths.len() == usize::from(self.has_entries()) {
            return decode(list, self.encoding, out, rows);
        }
        // A row is made of several strings.
        let leaf = self.leaf();
        let mut leaves = zeroed(&leaf, list.len())?;
        decode(list, self.encoding, &mut leaves, 0..list.len())?;
        if self.is_image {
            for file in leaves.items_mut() {
                image::check(file, &leaf)?;
                *file = image::into_item(std::mem::take(file), &leaf);
            }
            leaves = image::pixels_of(&leaf, &leaves, image::Rendering::AS_STORED)?;
        }
        out.rows_mut(rows).copy_from_slice(leaves.as_bytes());
        Ok(())
    }

    pub fn read_alone(&self, example: &Example<'_>, rows: usize) -> Result<Array> {
        self.check(example, rows)?;
        let mut array = zeroed(&self.field, rows)?;
        self.read(example, &mut array, 0..rows).map(|()| array)
    }

    /// An episode's single value. One that cannot be read as its type is tried as bytes.
    pub fn read_single(&self, example: &Example<'_>) -> Result<Array> {
        self.read_alone(example, 1).or_else(|error| {
            let field = Field { dtype: DType::Bytes, ..self.field.clone() };
            Self { field, ..self.clone() }.read_alone(example, 1).map_err(|_| error)
        })
    }
}

fn list_of<'e, 'a>(example: &'e Example<'a>, key: &str) -> Result<&'e List<'a>> {
    example.get(key).ok_or_else(|| error!(InvalidInput, "it has no {key:?}"))
}
