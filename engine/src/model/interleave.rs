//! Joins the batches of several samplers into one.

use super::array::Array;
use super::batch::Batch;
use super::error::{Context, Result, bail};
use super::limits::check_batch;
use super::{Shape, memory};

impl Batch {
    /// Spreads the rows of each part evenly over the result. Each part comes with the number of
    /// its source, and there is at least one.
    pub(crate) fn interleave(parts: &[(u32, Self)]) -> Result<Self> {
        let (first_source, first) = &parts[0];
        if let Some((source, other)) = parts.iter().find(|part| !part.1.is_like(first)) {
            let [ours, theirs] = [first, other].map(Self::describe);
            bail!(
                InvalidInput,
                "sampler {first_source} of the mix gives {ours}, but sampler {source} gives {theirs}"
            );
        }
        // Only now is the size of the strings known.
        let sum = |of: fn(&Self) -> usize| parts.iter().map(|part| of(&part.1)).sum::<usize>();
        let samples = sum(Self::len);
        let bytes = sum(|batch| batch.arrays.iter().map(Array::size).sum());
        check_batch(
            samples,
            samples.max(sum(|batch| batch.step_ids().len())) as u64,
            bytes as u64,
        )?;
        // Sorting takes as much again as the order.
        memory::check(sum(Self::bytes) + 2 * samples * size_of::<(usize, usize)>())
            .at(|| format!("a batch of {samples}"))?;

        let mut order = Vec::with_capacity(samples);
        for (part, (_, batch)) in parts.iter().enumerate() {
            order.extend((0..batch.len()).map(|row| (part, row)));
        }
        let middle =
            |&(part, row): &(usize, usize)| (row as f64 + 0.5) / parts[part].1.len() as f64;
        order.sort_by(|a, b| middle(a).total_cmp(&middle(b)));

        let rows = Interleaving { parts, order };
        Ok(Self {
            ids: rows.collect(|part| &parts[part].1.ids),
            weights: rows.collect(|part| &parts[part].1.weights),
            probabilities: rows.collect(|part| &parts[part].1.probabilities),
            step_ids: first
                .step_ids
                .as_ref()
                .map(|_| rows.collect(|part| parts[part].1.step_ids())),
            // A part without a mask has no padding.
            mask: rows.flags(|batch| &batch.mask, |batch| vec![true; batch.step_ids().len()]),
            relabelled: rows.flags(|batch| &batch.relabelled, |batch| vec![false; batch.len()]),
            source: Some(rows.order.iter().map(|&(part, _)| parts[part].0).collect()),
            masks: (first.masks.iter())
                .map(|(name, like)| (name.clone(), rows.array(like, |batch| batch.masks.get(name))))
                .collect(),
            reward_inputs: (0..parts.len()).flat_map(|part| rows.reward_inputs(part)).collect(),
            names: first.names.clone(),
            arrays: first
                .iter()
                .map(|(name, like)| rows.array(like, |batch| batch.get(name)))
                .collect(),
        })
    }

    fn step_ids(&self) -> &[u64] {
        self.step_ids.as_deref().unwrap_or_default()
    }

    fn is_like(&self, other: &Self) -> bool {
        let kind = |array: &Array| (array.dtype(), Shape::from_slice(&array.shape()[1..]));
        self.arrays.len() == other.arrays.len()
            && self.step_ids.is_some() == other.step_ids.is_some()
            && self.masks.keys().eq(other.masks.keys())
            && self.iter().all(|(name, array)| other.get(name).map(kind) == Some(kind(array)))
    }

    fn describe(&self) -> String {
        let entry =
            |(name, a): (&str, &Array)| format!("{name} {}{:?}", a.dtype(), &a.shape()[1..]);
        self.iter().map(entry).collect::<Vec<_>>().join(", ")
    }
}

struct Interleaving<'a> {
    parts: &'a [(u32, Batch)],
    /// The part and the row that each row of the result comes from.
    order: Vec<(usize, usize)>,
}

impl Interleaving<'_> {
    /// Each row's share of its part's `values`.
    fn rows<'v, T: 'v>(&self, values: impl Fn(usize) -> &'v [T]) -> impl Iterator<Item = &'v [T]> {
        let width = |part: usize| values(part).len() / self.parts[part].1.len().max(1);
        let all: Vec<_> = (0..self.parts.len()).map(|part| (values(part), width(part))).collect();
        self.order.iter().map(move |&(part, row)| &all[part].0[row * all[part].1..][..all[part].1])
    }

    fn collect<'v, T: Clone + 'v>(&self, values: impl Fn(usize) -> &'v [T]) -> Vec<T> {
        let mut all = Vec::with_capacity((0..self.parts.len()).map(|p| values(p).len()).sum());
        self.rows(values).for_each(|row| all.extend_from_slice(row));
        all
    }

    /// Flags that only some parts may have.
    fn flags(
        &self,
        of: impl Fn(&Batch) -> &Option<Vec<bool>>,
        or_else: impl Fn(&Batch) -> Vec<bool>,
    ) -> Option<Vec<bool>> {
        self.parts.iter().find(|part| of(&part.1).is_some())?;
        let flags = |(_, batch): &(u32, Batch)| of(batch).clone().unwrap_or_else(|| or_else(batch));
        let all: Vec<Vec<bool>> = self.parts.iter().map(flags).collect();
        Some(self.collect(|part| &all[part]))
    }

    /// One part's, under its source's number, with blanks in the rows of the others.
    fn reward_inputs(&self, part: usize) -> impl Iterator<Item = (String, Array)> {
        let (source, batch) = &self.parts[part];
        batch.reward_inputs.iter().map(move |(name, own)| {
            let mut joined = Array::zeroed_rows(own.dtype(), self.order.len(), &own.shape()[1..]);
            let each = (own.items().len() / batch.len().max(1)).max(1);
            for (to, &(_, from)) in self.order.iter().enumerate().filter(|row| row.1.0 == part) {
                let cell = |n| own.cell(from * each + n, batch.len() * each);
                (0..each).for_each(|n| joined.set_row(to * each + n, cell(n)));
            }
            (name.replacen('0', &source.to_string(), 1), joined)
        })
    }

    fn array(&self, like: &Array, find: impl Fn(&Batch) -> Option<&Array>) -> Array {
        let mut joined = Array::zeroed_rows(like.dtype(), self.order.len(), &like.shape()[1..]);
        let of = |part: usize| find(&self.parts[part].1).unwrap_or(like);
        if like.dtype().size().is_some() {
            let rows = self.rows(|part| of(part).as_bytes());
            rows.enumerate().for_each(|(row, bytes)| joined.set_row(row, bytes));
        } else {
            let items = self.rows(|part| of(part).items()).flatten();
            items.enumerate().for_each(|(index, item)| joined.set_row(index, item));
        }
        joined
    }
}
