//! Joins the batches of several samplers into one.

use super::array::Array;
use super::batch::Batch;
use super::error::{Context, Result, bail};
use super::limits::check_batch;
use super::{Shape, memory, shape};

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
        let steps = samples.max(sum(|batch| batch.step_ids().len()));
        check_batch(samples, steps as u64, bytes as u64)?;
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

        let samples = Interleaving { parts, order, len: Self::len };
        let episodes = |part: usize| parts[part].1.episodes.as_deref().unwrap_or_default();
        let mut joined = Self {
            ids: samples.collect(|part| &parts[part].1.ids),
            weights: samples.collect(|part| &parts[part].1.weights),
            probabilities: samples.collect(|part| &parts[part].1.probabilities),
            // A part without a mask has no padding.
            mask: samples.flags(|batch| &batch.mask, |batch| vec![true; batch.step_ids().len()]),
            relabelled: samples.flags(|batch| &batch.relabelled, |batch| vec![false; batch.len()]),
            source: Some(samples.order.iter().map(|&(part, _)| parts[part].0).collect()),
            episodes: first.episodes.as_ref().map(|_| samples.collect(episodes)),
            ..Self::new(first.names.clone(), Vec::with_capacity(first.arrays.len()))
        };
        let rows = match first.offsets {
            Some(_) => samples.by_step(joined.offsets.insert(vec![0])),
            None => samples,
        };
        let step_ids = |_| rows.collect(|part| parts[part].1.step_ids());
        joined.step_ids = first.step_ids.as_ref().map(step_ids);
        for (name, like) in first.iter() {
            joined.arrays.push(rows.array(like, |part| parts[part].1.get(name))?);
        }
        for (name, like) in &first.masks {
            joined
                .masks
                .insert(name.clone(), rows.array(like, |part| parts[part].1.masks.get(name))?);
        }
        for (owner, (source, batch)) in parts.iter().enumerate() {
            for (name, own) in &batch.reward_inputs {
                let array = rows.array(own, |part| (part == owner).then_some(own))?;
                joined.reward_inputs.push((name.replacen('0', &source.to_string(), 1), array));
            }
        }
        Ok(joined)
    }

    fn step_ids(&self) -> &[u64] {
        self.step_ids.as_deref().unwrap_or_default()
    }

    fn is_like(&self, other: &Self) -> bool {
        let kind = |array: &Array| (array.dtype(), Shape::from_slice(&array.shape()[1..]));
        self.arrays.len() == other.arrays.len()
            && self.step_ids.is_some() == other.step_ids.is_some()
            && self.offsets.is_some() == other.offsets.is_some()
            && self.masks.keys().eq(other.masks.keys())
            && self.iter().all(|(name, array)| other.get(name).map(kind) == Some(kind(array)))
    }

    fn describe(&self) -> String {
        let entry = |(name, array): (&str, &Array)| {
            format!("{name} {}{}", array.dtype(), shape::shown(&array.shape()[1..]))
        };
        let kind = if self.offsets.is_some() { "whole episodes of " } else { "" };
        kind.to_owned() + &self.iter().map(entry).collect::<Vec<_>>().join(", ")
    }
}

struct Interleaving<'a> {
    parts: &'a [(u32, Batch)],
    /// The part and the row that each row of the result comes from.
    order: Vec<(usize, usize)>,
    /// How many rows a part has.
    len: fn(&Batch) -> usize,
}

impl Interleaving<'_> {
    /// The same order for the steps of whole episodes. Adds where each ends to `offsets`.
    fn by_step(&self, offsets: &mut Vec<u64>) -> Self {
        let mut order = Vec::new();
        for &(part, sample) in &self.order {
            let own = self.parts[part].1.offsets.as_deref().unwrap_or_default();
            order.extend((own[sample]..own[sample + 1]).map(|row| (part, row as usize)));
            offsets.push(order.len() as u64);
        }
        Self { parts: self.parts, order, len: Batch::rows }
    }

    /// Each row's share of its part's `values`.
    fn rows<'v, T: 'v>(&self, values: impl Fn(usize) -> &'v [T]) -> impl Iterator<Item = &'v [T]> {
        let width = |part: usize| values(part).len() / (self.len)(&self.parts[part].1).max(1);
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

    /// The rows of a part that has no such array are blank.
    fn array<'v>(&self, like: &Array, of: impl Fn(usize) -> Option<&'v Array>) -> Result<Array> {
        let mut joined =
            Array::try_zeroed_rows(like.dtype(), self.order.len(), &like.shape()[1..])?;
        if !like.has_items() {
            let rows = self.rows(|part| of(part).map_or(&[], Array::as_bytes));
            rows.enumerate().for_each(|(row, bytes)| joined.set_row(row, bytes));
        } else {
            for (row, items) in self.rows(|part| of(part).map_or(&[], Array::items)).enumerate() {
                joined.items_mut()[row * items.len()..][..items.len()].clone_from_slice(items);
            }
        }
        Ok(joined)
    }
}
