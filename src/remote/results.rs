//! Batches, lists of episodes and statistics as frames, and back.

use super::frame::{Assembly, Column, Frame};
use super::specs::FieldSpec;
use crate::data::{Array, Attributes, Element, Value};
use crate::error::{Result, bail, error};
use crate::read::Batch;
use crate::store::records::Record;
use crate::table::{EndReason, EpisodeInfo, Statistics};

pub(super) const ID: &str = "_id";
const WEIGHT: &str = "_weight";
const PROBABILITY: &str = "_probability";
const STEP_IDS: &str = "_step_ids";
const MASK: &str = "_mask";
const MASKS: &str = "_masks/";
const SOURCE: &str = "_source";
const RELABELLED: &str = "_relabelled";
const ENDS: [Option<EndReason>; 4] =
    [None, Some(EndReason::Terminated), Some(EndReason::Truncated), Some(EndReason::Cut)];

pub(super) fn from_batch(mut batch: Batch, is_sampled: bool) -> Frame {
    fn by_step<T: Element>(name: &str, values: &[T], rows: usize) -> Column {
        let shape = [rows, values.len().checked_div(rows).unwrap_or(0)];
        Column::copy_of(name, &Value::from(values).with_shape(&shape), true)
    }
    let rows = batch.len();
    let mut columns: Vec<_> =
        batch.drain().map(|(name, a)| Column::of_array(name, a, false)).collect();
    columns.push(Column::extra(ID, &batch.ids));
    if is_sampled {
        columns.push(Column::extra(WEIGHT, &batch.weights));
        columns.push(Column::extra(PROBABILITY, &batch.probabilities));
    }
    columns.extend(batch.step_ids.map(|ids| by_step(STEP_IDS, &ids, rows)));
    columns.extend(batch.mask.map(|mask| by_step(MASK, &mask, rows)));
    let masks = batch.masks.into_iter();
    columns
        .extend(masks.map(|(name, mask)| Column::of_array(&format!("{MASKS}{name}"), mask, true)));
    columns.extend(batch.source.map(|source| Column::extra(SOURCE, &source)));
    columns.extend(batch.relabelled.map(|flags| Column::extra(RELABELLED, &flags)));
    Frame { rows, columns }
}

pub(super) fn into_batch(arrays: Assembly) -> Result<Batch> {
    let (mut batch, mut names) = (Batch::default(), Vec::new());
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
            SOURCE => batch.source = Some(array.into_vec()?),
            RELABELLED => batch.relabelled = Some(array.into_vec()?),
            _ => batch.masks.extend(name.strip_prefix(MASKS).map(|name| (name.to_owned(), array))),
        }
    }
    Ok(Batch { names: names.into(), ..batch })
}

pub(super) fn from_episodes(all: &[EpisodeInfo]) -> Result<Frame> {
    fn column<T: Element>(
        name: &str,
        all: &[EpisodeInfo],
        of: impl Fn(&EpisodeInfo) -> T,
    ) -> Column {
        Column::copy_of(name, &(&all.iter().map(of).collect::<Vec<T>>()).into(), false)
    }
    let attributes: Vec<_> = all.iter().map(|e| e.attributes.to_bytes()).collect::<Result<_>>()?;
    let columns = vec![
        column("id", all, |e| e.id),
        column("length", all, |e| e.len),
        column("clipped", all, |e| e.is_clipped),
        column("end", all, |e| ENDS.iter().position(|&end| end == e.end).unwrap_or(0) as u8),
        column("has_return", all, |e| e.total_reward.is_some()),
        column("return", all, |e| e.total_reward.unwrap_or(0.0)),
        Column::copy_of("attributes", &Value::byte_strings(&attributes), false),
    ];
    Ok(Frame { rows: all.len(), columns })
}

pub(super) fn into_episodes(arrays: Assembly) -> Result<Vec<EpisodeInfo>> {
    let all = into_batch(arrays)?;
    let (ids, lengths, ends) = (all.values("id")?, all.values("length")?, all.values::<u8>("end")?);
    let (clipped, has_return) = (all.values("clipped")?, all.values::<bool>("has_return")?);
    let (returns, attributes) = (all.values("return")?, all.get("attributes").map(Array::items));
    let episode = |(row, attributes): (usize, &Vec<u8>)| {
        Ok(EpisodeInfo {
            id: ids[row],
            len: lengths[row],
            is_clipped: clipped[row],
            total_reward: has_return[row].then_some(returns[row]),
            end: ENDS[usize::from(ends[row]) % ENDS.len()],
            attributes: Attributes::from_bytes(attributes)?,
        })
    };
    attributes.into_iter().flatten().enumerate().map(episode).collect()
}

/// A column for each field, whose rows are the means, deviations, minima and maxima.
pub(super) fn from_statistics(all: &[Statistics]) -> (Vec<(FieldSpec, u64)>, Frame) {
    let column = |Statistics { field, mean, std, min, max, .. }: &Statistics| {
        let rows = [&mean[..], std, min, max].concat();
        Column::copy_of(&field.name, &Value::from(&rows).with_shape(&[4, mean.len()]), false)
    };
    let fields = all.iter().map(|one| (FieldSpec::of(&one.field), one.count)).collect();
    (fields, Frame { rows: 4, columns: all.iter().map(column).collect() })
}

pub(super) fn into_statistics(
    fields: Vec<(FieldSpec, u64)>,
    frame: &Frame,
) -> Result<Vec<Statistics>> {
    if frame.rows != 4 {
        bail!(InvalidInput, "the server's statistics are malformed");
    }
    let one = |(position, (field, count)): (usize, (FieldSpec, u64))| {
        let column =
            frame.columns.get(position).ok_or_else(|| error!(NotFound, "a field is missing"))?;
        let [mean, std, min, max] = [0, 1, 2, 3].map(|row| column.numbers(row..row + 1));
        Ok(Statistics {
            field: field.into_field()?,
            count,
            mean: mean?,
            std: std?,
            min: min?,
            max: max?,
        })
    };
    fields.into_iter().enumerate().map(one).collect()
}
