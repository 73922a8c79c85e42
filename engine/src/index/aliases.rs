//! The ids of steps or episodes that a repack has given new numbers.

/// Any other number is its own id.
#[derive(Debug, Default)]
pub struct Aliases {
    /// The number of the first that was moved. The others follow it.
    pub first: u64,
    /// Their ids, which rise and are below `first`.
    pub ids: Vec<u64>,
}

impl Aliases {
    #[inline]
    pub fn id_of(&self, number: u64) -> u64 {
        self.ids.get(number.wrapping_sub(self.first) as usize).copied().unwrap_or(number)
    }

    /// Replaces numbers by their ids.
    #[inline]
    pub fn rename(&self, numbers: &mut [u64]) {
        if !self.ids.is_empty() {
            numbers.iter_mut().for_each(|number| *number = self.id_of(*number));
        }
    }

    /// `None` if it was left behind, or was never given out.
    #[inline]
    pub fn number_of(&self, id: u64) -> Option<u64> {
        if id >= self.first + self.ids.len() as u64 {
            return Some(id);
        }
        self.ids.binary_search(&id).ok().map(|position| self.first + position as u64)
    }

    /// No lower number has this id or a later one.
    pub fn first_number_from(&self, id: u64) -> u64 {
        match id >= self.first + self.ids.len() as u64 {
            true => id,
            false => self.first + self.ids.partition_point(|&own| own < id) as u64,
        }
    }

    /// Those of `ids` that have numbers, in the same order.
    pub fn numbers_of(&self, ids: &[u64]) -> Vec<u64> {
        ids.iter().filter_map(|&id| self.number_of(id)).collect()
    }
}
