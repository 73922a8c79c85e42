//! Shapes, of which one side may vary from step to step.
//!
//! A *ragged* array is held as strings are: an item for each cell of the sides before the one that
//! varies, with that cell's elements as bytes.

use serde::{Deserialize, Deserializer, Serializer};

use super::dtype::DType;

pub type Shape = smallvec::SmallVec<[usize; 4]>;

/// Stands for the side that varies.
pub const VARIABLE: usize = usize::MAX;

#[inline]
pub fn is_ragged(shape: &[usize]) -> bool {
    shape.contains(&VARIABLE)
}

/// The sides before the one that varies, and those after it.
#[inline]
pub fn split_ragged(shape: &[usize]) -> Option<(&[usize], &[usize])> {
    let position = shape.iter().position(|&side| side == VARIABLE)?;
    Some((&shape[..position], &shape[position + 1..]))
}

/// Whether such values are held as items, and not side by side.
#[inline]
pub fn has_items(dtype: DType, shape: &[usize]) -> bool {
    dtype.size().is_none() || is_ragged(shape)
}

/// How many elements it has, or if it is ragged, how many items.
#[inline]
pub fn cells(shape: &[usize]) -> usize {
    shape.iter().copied().take_while(|&side| side != VARIABLE).fold(1, usize::saturating_mul)
}

/// The bytes by which a ragged item grows with each entry of its first axis.
pub fn entry_bytes(dtype: DType, shape: &[usize]) -> Option<usize> {
    let (_, after) = split_ragged(shape)?;
    after.iter().try_fold(dtype.size()?, |bytes, &side| bytes.checked_mul(side)).filter(|&n| n > 0)
}

/// As in `[None, 3]`.
pub fn shown(shape: &[usize]) -> String {
    let side = |&side: &usize| if side == VARIABLE { "None".into() } else { side.to_string() };
    format!("[{}]", Vec::from_iter(shape.iter().map(side)).join(", "))
}

/// For `#[serde(with)]`: the side that varies is null.
pub fn serialize<S: Serializer>(shape: &[usize], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(shape.iter().map(|&side| (side != VARIABLE).then_some(side)))
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<usize>, D::Error> {
    let sides = Vec::<Option<usize>>::deserialize(deserializer)?;
    Ok(sides.into_iter().map(|side| side.unwrap_or(VARIABLE)).collect())
}
