//! Picking a batch in which no step comes more often than it may still be sampled.

use std::collections::BTreeMap;

use super::{Picked, Picker};
use crate::index::{Index, ViewKey};
use crate::model::{Result, bail, error};
use crate::sampling::options::Strategy;
use crate::storage::Cursor;

/// Leaves the index as it was. `limit` is the table's `max_times_sampled`.
pub(crate) fn pick_within(
    limit: u32,
    strategy: Strategy,
    (index, key): (&mut Index, &ViewKey),
    cursor: &mut Cursor,
    count: usize,
) -> Result<Picked> {
    let left = |index: &Index, step| {
        // Another sampler may have drawn some of a whole episode's steps more often than its first.
        let (all, times) = (&index.episodes, |step| index.times_sampled.value(step));
        let most = key.rule.is_whole.then(|| all.steps_of(all.episode_of(step)).map(times).max());
        u64::from(limit).saturating_sub(most.flatten().unwrap_or(times(step))).max(1) as usize
    };
    let view = index.view(key).ok_or_else(|| error!(NothingToSample, "it has no steps"))?;
    if strategy.is_ordered() || view.len() < count as u64 {
        let firsts = Picker { strategy, view, index, count }.in_order().into_iter();
        let repeated = firsts.flat_map(|step| std::iter::repeat_n(step, left(index, step)));
        let steps: Vec<u64> = repeated.take(count).collect();
        if steps.len() < count {
            bail!(
                NothingToSample,
                "the {} steps that can be drawn may be sampled only {} more times in all, not {count}",
                view.len(),
                steps.len()
            );
        }
        if strategy.is_ordered() {
            cursor.batches += 1;
            return Ok(Picked::certain(steps));
        }
    }

    // Draws of a step that is used up are refused, and it is hidden from the next round.
    let (mut batch, mut times, mut hidden) =
        (Picked::certain(Vec::new()), BTreeMap::new(), Vec::new());
    while let Some(view) = index.view(key) {
        let round = Picker { strategy, view, index, count: count - batch.steps.len() }.pick(cursor);
        let hidden_before = hidden.len();
        for (row, &step) in round.steps.iter().enumerate() {
            let times: &mut usize = times.entry(step).or_default();
            *times += 1;
            if *times <= left(index, step) {
                batch.steps.push(step);
                batch.weights.push(round.weights[row]);
                batch.probabilities.push(round.probabilities[row]);
            }
            hidden.extend((*times == left(index, step)).then_some(step));
        }
        if batch.steps.len() == count {
            hidden.truncate(hidden_before);
            break;
        }
        index.set_members(key, &hidden[hidden_before..], false);
    }
    index.set_members(key, &hidden, true);
    Ok(batch)
}
