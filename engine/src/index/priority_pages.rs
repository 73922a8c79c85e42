//! A priority for each step, which takes no memory for a step until those of its page differ.

use std::ops::Range;

use super::paged::Paged;

const PAGE: u64 = 4096;

/// The priorities of one or more consecutive steps.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Piece<'a> {
    Equal { priority: f32, len: u64 },
    Each(&'a [f32]),
}

impl Piece<'_> {
    #[inline(always)]
    pub fn len(&self) -> u64 {
        match self {
            Self::Equal { len, .. } => *len,
            Self::Each(priorities) => priorities.len() as u64,
        }
    }

    /// One for all steps, or one for each.
    #[inline(always)]
    pub fn priorities(&self) -> &[f32] {
        match self {
            Self::Equal { priority, .. } => std::slice::from_ref(priority),
            Self::Each(priorities) => priorities,
        }
    }
}

/// A page with one positive priority between two offsets and 0 elsewhere, so that writing and
/// evicting only move a bound.
#[derive(Clone, Copy, Debug, Default)]
struct Plateau {
    priority: f32,
    start: u16,
    end: u16,
}

impl Plateau {
    /// Sets the priority between two offsets, unless the page would then be no plateau.
    #[inline(always)]
    fn try_set(&mut self, start: u16, end: u16, priority: f32) -> bool {
        if self.start == self.end || (start <= self.start && self.end <= end) {
            *self = if priority > 0.0 { Self { priority, start, end } } else { Self::default() };
        } else if priority == self.priority && start <= self.end && self.start <= end {
            (self.start, self.end) = (self.start.min(start), self.end.max(end));
        } else if priority == 0.0 && start <= self.start {
            self.start = self.start.max(end);
        } else if priority == 0.0 && self.end <= end {
            self.end = self.end.min(start);
        } else {
            return false;
        }
        true
    }

    /// The priority at an offset, and the offset up to which that holds.
    #[inline(always)]
    fn at(self, offset: u64) -> (f32, u64) {
        match (offset < self.start.into(), offset < self.end.into()) {
            (true, _) => (0.0, self.start.into()),
            (_, true) => (self.priority, self.end.into()),
            _ => (0.0, PAGE),
        }
    }
}

/// A priority that was never set is 0. None may be -0.
#[derive(Debug, Default)]
pub(super) struct PriorityPages {
    arrays: Paged<f32, { PAGE as usize }>,
    /// By page. That of a page with an array is empty.
    plateaus: Paged<Plateau, 1024>,
}

impl PriorityPages {
    #[inline(always)]
    pub fn prefetch(&self, step: u64) {
        self.arrays.prefetch(step);
    }

    #[inline]
    pub fn of(&self, step: u64) -> f32 {
        let on_plateau = || self.plateaus.value(step / PAGE).at(step % PAGE).0;
        self.arrays.get(step).copied().unwrap_or_else(on_plateau)
    }

    /// A first part of `steps`, which are not empty.
    #[inline(always)]
    pub fn leading(&self, steps: &Range<u64>) -> Piece<'_> {
        let (offset, len) = (steps.start % PAGE, steps.end - steps.start);
        if let Some(rest) = self.arrays.rest_of_page(steps.start) {
            return Piece::Each(&rest[..rest.len().min(len as usize)]);
        }
        let (priority, end) = self.plateaus.value(steps.start / PAGE).at(offset);
        Piece::Equal { priority, len: len.min(end - offset) }
    }

    #[inline(always)]
    pub fn pieces(&self, mut steps: Range<u64>) -> impl Iterator<Item = Piece<'_>> {
        std::iter::from_fn(move || {
            let piece = (!steps.is_empty()).then(|| self.leading(&steps))?;
            steps.start += piece.len();
            Some(piece)
        })
    }

    /// Returns the old priority.
    #[inline(always)]
    pub fn replace(&mut self, step: u64, priority: f32) -> f32 {
        if self.arrays.get(step).is_none() {
            return self.replace_on_plateau(step, priority);
        }
        std::mem::replace(self.arrays.get_mut(step), priority)
    }

    #[inline(never)]
    fn replace_on_plateau(&mut self, step: u64, priority: f32) -> f32 {
        let old = self.of(step);
        self.set_in_page(step..step + 1, |_| priority);
        old
    }

    #[inline]
    pub fn set_range(&mut self, mut steps: Range<u64>, priority_of: impl Fn(u64) -> f32) {
        while !steps.is_empty() {
            let end = steps.end.min((steps.start / PAGE + 1) * PAGE);
            self.set_in_page(steps.start..end, &priority_of);
            steps.start = end;
        }
    }

    #[inline(always)]
    fn set_in_page(&mut self, steps: Range<u64>, priority_of: impl Fn(u64) -> f32) {
        let (page, first) = (steps.start / PAGE, priority_of(steps.start));
        if self.arrays.get(page * PAGE).is_none() {
            // Comparing bits lets the compiler drop this loop where the priority is a constant.
            let are_equal = steps.clone().all(|s| priority_of(s).to_bits() == first.to_bits());
            let [start, end] = [steps.start, steps.end].map(|step| (step - page * PAGE) as u16);
            if are_equal && self.plateaus.get_mut(page).try_set(start, end, first) {
                return;
            }
            self.spread(page);
        }
        self.arrays.write(steps, |first, priorities| {
            priorities.iter_mut().zip(first..).for_each(|(p, step)| *p = priority_of(step));
        });
    }

    /// Moves a page's plateau into its array.
    #[cold]
    fn spread(&mut self, page: u64) {
        let Plateau { priority, start, end } = std::mem::take(self.plateaus.get_mut(page));
        let steps = page * PAGE + u64::from(start)..page * PAGE + u64::from(end);
        self.arrays.write(steps, |_, priorities| priorities.fill(priority));
    }

    #[inline]
    pub fn release_before(&mut self, step: u64) {
        self.arrays.release_before(step);
        self.plateaus.release_before(step / PAGE);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn pages_agree_with_a_plain_array() {
        const LEN: u64 = 3 * PAGE;
        for seed in 0..400 {
            let mut random = rand::rngs::StdRng::seed_from_u64(seed);
            let (mut pages, mut plain) = (PriorityPages::default(), vec![0.0; LEN as usize]);
            // With few places to choose from, ranges often meet or miss one another by a step.
            let unit = [1, 1024][seed as usize % 2];
            for _ in 0..8 {
                let [a, b] = [(); 2].map(|()| random.random_range(0..12) * unit);
                let steps = a.min(b) + random.random_range(0..2)..a.max(b) + 1;
                let (priority, kind) =
                    (random.random_range(0..3) as f32, random.random_range(0..9));
                let priority_of = |step| if kind == 0 { step as f32 } else { priority };
                if kind == 1 {
                    let old = std::mem::replace(&mut plain[a as usize], priority);
                    assert_eq!(pages.replace(a, priority), old);
                } else {
                    pages.set_range(steps.clone(), priority_of);
                    steps.for_each(|step| plain[step as usize] = priority_of(step));
                }
                let spelled_out = pages.pieces(a..LEN).flat_map(|piece| match piece {
                    Piece::Equal { priority, len } => vec![priority; len as usize],
                    Piece::Each(priorities) => priorities.to_vec(),
                });
                assert!(Vec::from_iter(spelled_out) == plain[a as usize..], "{seed}");
                assert!((0..LEN).all(|step| pages.of(step) == plain[step as usize]), "{seed}");
            }
        }
    }

    #[test]
    fn a_ring_of_equal_priorities_has_no_array() {
        let mut pages = PriorityPages::default();
        for step in (0..5 * PAGE).step_by(7) {
            pages.set_range(step..step + 7, |_| 2.0);
            pages.set_range(step.saturating_sub(700)..step.saturating_sub(693), |_| 0.0);
            pages.replace(step, 2.0);
        }
        assert!(pages.pieces(0..6 * PAGE).all(|piece| matches!(piece, Piece::Equal { .. })));
    }
}
