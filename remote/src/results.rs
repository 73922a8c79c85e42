//! Batches, lists of episodes and statistics as sheets, and back.

use engine::Statistics;
use engine::model::{
    Array, Batch, Element, EndReason, EpisodeInfo, Field, Result, Value, bail, error,
};
use engine::seam::{decode_attributes, encode_attributes};

use super::sheet::{Assembly, Sheet, WireArray};

pub(super) const ID: &str = "_id";
const WEIGHT: &str = "_weight";
const PROBABILITY: &str = "_probability";
const STEP_IDS: &str = "_step_ids";
const MASK: &str = "_mask";
pub(super) const MASKS: &str = "_masks/";
pub(super) const REWARD_INPUTS: &str = "_reward_inputs/";
const SOURCE: &str = "_source";
const RELABELLED: &str = "_relabelled";
const EPISODE: &str = "_episode";
/// Whether a step is the first of its whole episode.
const BEGINS: &str = "_begins";
const ENDS: [Option<EndReason>; 4] =
    [None, Some(EndReason::Terminated), Some(EndReason::Truncated), Some(EndReason::Cut)];

pub(super) fn from_batch(mut batch: Batch, is_sampled: bool) -> Sheet {
    fn by_step<T: Element>(name: &str, values: &[T], rows: usize) -> WireArray {
        let shape = [rows, values.len().checked_div(rows).unwrap_or(0)];
        WireArray::copy_of(name, &Value::from(values).with_shape(&shape), true)
    }
    let rows = batch.rows();
    let mut columns: Vec<_> =
        batch.drain().map(|(name, a)| WireArray::of_array(name, a, false)).collect();
    // A sheet of whole episodes has a row for each step, with what is its episode's repeated.
    if let Some((offsets, episodes)) = batch.offsets.take().zip(batch.episodes.take()) {
        let steps = || {
            offsets
                .windows(2)
                .enumerate()
                .flat_map(|(n, at)| (0..at[1] - at[0]).map(move |k| (n, k)))
        };
        let samples = Vec::from_iter(steps().map(|(sample, _)| sample));
        pick_samples(&mut batch, &samples);
        batch.ids = batch.step_ids.take().unwrap_or_default();
        columns.push(WireArray::extra(EPISODE, &picked(&episodes, &samples)));
        columns.push(WireArray::extra(BEGINS, &Vec::from_iter(steps().map(|(_, k)| k == 0))));
    }
    columns.push(WireArray::extra(ID, &batch.ids));
    if is_sampled {
        columns.push(WireArray::extra(WEIGHT, &batch.weights));
        columns.push(WireArray::extra(PROBABILITY, &batch.probabilities));
    }
    columns.extend(batch.step_ids.map(|ids| by_step(STEP_IDS, &ids, rows)));
    columns.extend(batch.mask.map(|mask| by_step(MASK, &mask, rows)));
    let masks = batch.masks.into_iter().map(|(name, mask)| (format!("{MASKS}{name}"), mask));
    let inputs =
        batch.reward_inputs.into_iter().map(|(name, a)| (format!("{REWARD_INPUTS}{name}"), a));
    columns
        .extend(masks.chain(inputs).map(|(name, array)| WireArray::of_array(&name, array, true)));
    columns.extend(batch.source.map(|source| WireArray::extra(SOURCE, &source)));
    columns.extend(batch.relabelled.map(|flags| WireArray::extra(RELABELLED, &flags)));
    Sheet { rows, columns }
}

fn picked<T: Copy>(values: &[T], places: &[usize]) -> Vec<T> {
    places.iter().filter_map(|&place| values.get(place)).copied().collect()
}

fn pick_samples(batch: &mut Batch, places: &[usize]) {
    batch.weights = picked(&batch.weights, places);
    batch.probabilities = picked(&batch.probabilities, places);
    batch.source = batch.source.as_ref().map(|source| picked(source, places));
}

pub(super) fn into_batch(arrays: Assembly) -> Result<Batch> {
    let (mut batch, mut names, mut begins) = (Batch::default(), Vec::new(), Vec::<bool>::new());
    for (head, array) in arrays.columns {
        let name = &*head.name;
        match name {
            _ if !head.is_extra => {
                names.push(name.to_owned());
                batch.arrays.push(array);
            }
            ID => batch.ids = array.into_vec()?,
            WEIGHT => batch.weights = array.into_vec()?,
            PROBABILITY => batch.probabilities = array.into_vec()?,
            STEP_IDS => batch.step_ids = Some(array.into_vec()?),
            MASK => batch.mask = Some(array.into_vec()?),
            EPISODE => batch.episodes = Some(array.into_vec()?),
            BEGINS => begins = array.into_vec()?,
            SOURCE => batch.source = Some(array.into_vec()?),
            RELABELLED => batch.relabelled = Some(array.into_vec()?),
            _ if name.starts_with(REWARD_INPUTS) => {
                batch.reward_inputs.push((name[REWARD_INPUTS.len()..].into(), array))
            }
            _ => batch.masks.extend(name.strip_prefix(MASKS).map(|name| (name.to_owned(), array))),
        }
    }
    batch.names = names.into();
    if let Some(episodes) = batch.episodes.take() {
        let firsts = Vec::from_iter((0..begins.len()).filter(|&row| begins[row]));
        pick_samples(&mut batch, &firsts);
        let step_ids = batch.step_ids.insert(std::mem::take(&mut batch.ids));
        (batch.ids, batch.episodes) = (picked(step_ids, &firsts), Some(picked(&episodes, &firsts)));
        batch.offsets =
            Some(firsts.into_iter().chain([begins.len()]).map(|row| row as u64).collect());
    }
    Ok(batch)
}

/// Each with one number for each row.
pub(super) fn from_columns<T: Element, const N: usize>(columns: [(&str, Vec<T>); N]) -> Sheet {
    let column = |(name, values): &(&str, Vec<T>)| WireArray::copy_of(name, &values.into(), false);
    Sheet { rows: columns[0].1.len(), columns: columns.iter().map(column).collect() }
}

pub(super) fn from_episodes(all: &[EpisodeInfo]) -> Result<Sheet> {
    fn column<T: Element>(
        name: &str,
        all: &[EpisodeInfo],
        of: impl Fn(&EpisodeInfo) -> T,
    ) -> WireArray {
        WireArray::copy_of(name, &(&all.iter().map(of).collect::<Vec<T>>()).into(), false)
    }
    let attributes: Vec<_> =
        all.iter().map(|e| encode_attributes(&e.attributes)).collect::<Result<_>>()?;
    let columns = vec![
        column("id", all, |e| e.id),
        column("length", all, |e| e.len),
        column("clipped", all, |e| e.is_clipped),
        column("end", all, |e| ENDS.iter().position(|&end| end == e.end).unwrap_or(0) as u8),
        column("has_return", all, |e| e.total_reward.is_some()),
        column("return", all, |e| e.total_reward.unwrap_or(0.0)),
        WireArray::copy_of("attributes", &Value::byte_strings(&attributes), false),
    ];
    Ok(Sheet { rows: all.len(), columns })
}

pub(super) fn into_episodes(arrays: Assembly) -> Result<Vec<EpisodeInfo>> {
    let all = into_batch(arrays)?;
    let (ids, lengths, ends) = (all.values("id")?, all.values("length")?, all.values::<u8>("end")?);
    let (clipped, has_return) = (all.values("clipped")?, all.values::<bool>("has_return")?);
    let (returns, attributes) = (all.values("return")?, all.get("attributes").map(Array::items));
    let episode = |(row, attributes): (usize, &Vec<u8>)| {
        let mut episode = EpisodeInfo::default();
        (episode.id, episode.len, episode.is_clipped) = (ids[row], lengths[row], clipped[row]);
        episode.total_reward = has_return[row].then_some(returns[row]);
        episode.end = ENDS[usize::from(ends[row]) % ENDS.len()];
        episode.attributes = decode_attributes(attributes)?;
        Ok(episode)
    };
    attributes.into_iter().flatten().enumerate().map(episode).collect()
}

/// What a sheet of statistics lacks: each field with its count, and the shares of the quantiles.
pub(super) type StatisticsOutline = (Vec<(Field, u64)>, Vec<f64>);

/// A column for each field, whose rows are the means, deviations, minima, maxima and quantiles.
pub(super) fn from_statistics(all: &[Statistics]) -> (StatisticsOutline, Sheet) {
    let shares = Vec::from_iter(all.iter().take(1).flat_map(|one| &one.quantiles).map(|q| q.0));
    let rows = 4 + shares.len();
    let column = |Statistics { field, mean, std, min, max, quantiles, .. }: &Statistics| {
        let all = [mean, std, min, max].into_iter().chain(quantiles.iter().map(|own| &own.1));
        let values = Vec::from_iter(all.flatten().copied());
        WireArray::copy_of(
            &field.name,
            &Value::from(&values).with_shape(&[rows, mean.len()]),
            false,
        )
    };
    let fields = all.iter().map(|one| (one.field.clone(), one.count)).collect();
    ((fields, shares), Sheet { rows, columns: all.iter().map(column).collect() })
}

pub(super) fn into_statistics(
    (fields, shares): StatisticsOutline,
    sheet: &Sheet,
) -> Result<Vec<Statistics>> {
    if sheet.rows != 4 + shares.len() {
        bail!(InvalidInput, "the server's statistics are malformed");
    }
    let one = |(position, (field, count)): (usize, (Field, u64))| {
        let column =
            sheet.columns.get(position).ok_or_else(|| error!(NotFound, "a field is missing"))?;
        let [mean, std, min, max] = [0, 1, 2, 3].map(|row| column.numbers(row..row + 1));
        let mut one = Statistics::new(field);
        (one.count, one.mean, one.std, one.min, one.max) = (count, mean?, std?, min?, max?);
        for (&share, row) in shares.iter().zip(4..) {
            one.quantiles.push((share, column.numbers(row..row + 1)?));
        }
        Ok(one)
    };
    fields.into_iter().enumerate().map(one).collect()
}
