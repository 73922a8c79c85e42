use std::collections::BTreeMap;
use std::sync::Arc;

use super::array::Array;
use super::dtype::Element;
use super::error::{Context, Result, error};

/// Named arrays whose leading axis is the sample, with the samples' ids and weights.
///
/// A batch owns its memory, and later calls never change it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// Each sample's step id; of a slice or a whole episode, its first step's.
    pub ids: Vec<u64>,
    /// Importance weights, which are all 1 unless the sampler is prioritized. Empty if the batch
    /// was not sampled.
    pub weights: Vec<f32>,
    /// The chance of each sample in one draw. Empty if the batch was not sampled.
    pub probabilities: Vec<f64>,
    /// For slices and whole episodes, the id of every step, row by row. Padding has an id that is
    /// never live.
    pub step_ids: Option<Vec<u64>>,
    /// For padded slices, whether each step is real, row by row.
    pub mask: Option<Vec<bool>>,
    /// For each window, by its name, bools of `(n, offsets)`: whether each step is real.
    pub masks: BTreeMap<String, Array>,
    /// For a [`Mix`](crate::Mix), the position in it of the sampler that drew each sample.
    pub source: Option<Vec<u32>>,
    /// With [`Hindsight`](crate::Hindsight), whether each sample has a new goal.
    pub relabelled: Option<Vec<bool>>,
    /// For [whole episodes](crate::SamplerOptions::whole_episodes), each one's id.
    pub episodes: Option<Vec<u64>>,
    /// For whole episodes, the arrays have a row for each step. Sample `i` has the rows from
    /// `offsets[i]` to `offsets[i + 1]`.
    pub offsets: Option<Vec<u64>>,
    #[doc(hidden)]
    pub names: Arc<[String]>,
    #[doc(hidden)]
    pub arrays: Vec<Array>,
    /// What a reward function is still to be given, where the arrays themselves are not single
    /// transitions. A name is the source's number, a slash and a field, or nothing for the ids.
    #[doc(hidden)]
    pub reward_inputs: Vec<(String, Array)>,
}

impl Batch {
    #[doc(hidden)]
    #[inline]
    pub fn new(names: Arc<[String]>, arrays: Vec<Array>) -> Self {
        Self { names, arrays, ..Self::default() }
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// The length of the arrays' first axis.
    #[doc(hidden)]
    pub fn rows(&self) -> usize {
        self.offsets.as_ref().and_then(|offsets| offsets.last()).map_or(self.len(), |&n| n as usize)
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The array with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    /// The elements of an array, row by row.
    ///
    /// # Errors
    /// `NotFound` if there is no such array, and `InvalidInput` if it is not of `T`.
    pub fn values<T: Element>(&self, name: &str) -> Result<&[T]> {
        let missing = || error!(NotFound, "the batch has no {name:?}, only {:?}", self.names);
        self.get(name).ok_or_else(missing)?.as_slice().at(|| format!("field {name:?}"))
    }

    /// Each array with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.names.iter().map(String::as_str).zip(&self.arrays)
    }

    /// Takes the arrays out of the batch, without copying them.
    pub fn drain(&mut self) -> impl Iterator<Item = (&str, Array)> {
        self.names.iter().map(String::as_str).zip(self.arrays.drain(..))
    }

    /// The size of the arrays, with the ids, weights and masks.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        let inputs = self.reward_inputs.iter().map(|input| &input.1);
        let arrays = self.arrays.iter().chain(self.masks.values()).chain(inputs).map(Array::size);
        let steps = self.step_ids.as_ref().map_or(0, Vec::len);
        arrays.sum::<usize>() + 32 * self.len() + 9 * steps
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut Array> {
        self.arrays.get_mut(self.names.iter().position(|known| known == name)?)
    }
}
