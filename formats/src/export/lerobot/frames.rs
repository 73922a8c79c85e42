//! The table that has a row for each frame.

use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, Float32Array, Int64Array, RecordBatch, StringArray, StructArray};
use engine::model::image::{self, Rendering};
use engine::model::{Array, Context, DType, Field, ImageFormat, Result};
use rayon::prelude::*;

use super::features::{DONE, Features, INDEXES, TIMESTAMP};
use super::tasks::Tasks;
use crate::export::exported::Exported;
use crate::export::layout::{Filling, OutputColumn};
use crate::export::parquet::{TableWriter, failed};
use crate::to_arrow::to_arrow;
use crate::values::{numbers, rows_of_items};

const PATH: &str = "data/chunk-000/file-000.parquet";
/// LeRobot's tolerance, in seconds.
const SAME_TIME: f64 = 1e-4;

pub(super) fn write(
    table: &mut Exported<'_>,
    (features, tasks): (&mut Features, &Tasks),
    folder: &Path,
    fps: f64,
) -> Result<()> {
    let has_videos = features.all.iter().any(|feature| feature.video.is_some());
    let in_table = Vec::from_iter(features.all.iter().filter(|feature| feature.video.is_none()));
    let mut columns =
        Vec::from_iter(in_table.iter().map(|f| OutputColumn::of_field(&f.field, f.key.clone())));
    columns.push(OutputColumn::scalar(Filling::Terminated, DONE));
    columns.extend(tasks.field.iter().map(|field| OutputColumn::of_field(field, String::new())));
    let (mut writer, mut index, mut frame, mut moves_times) = (None, 0, 0, false);
    table.scan(&columns, if has_videos { 0.5 } else { 1.0 }, |_, arrays, pieces| {
        let mut places: [Vec<i64>; 4] = Default::default();
        for (piece, row) in pieces.iter().flat_map(|p| p.rows.clone().map(move |row| (p, row))) {
            frame = if piece.begins && row == piece.rows.start { 0 } else { frame + 1 };
            let of_episode = tasks.of_episodes[piece.number][0].as_bytes();
            let task = arrays.get(in_table.len() + 1).map_or(of_episode, |texts| texts.row(row));
            let task = tasks.indexes.get(task).copied().unwrap_or(0);
            let values = [frame, piece.number as i64, index, task];
            places.iter_mut().zip(values).for_each(|(column, value)| column.push(value));
            index += 1;
        }
        let even_times = places[0].iter().map(|&frame| (frame as f64 / fps) as f32);
        let mut times: ArrayRef = Arc::new(Float32Array::from_iter_values(even_times.clone()));
        let mut all: Vec<(&str, ArrayRef)> = Vec::new();
        for (feature, array) in in_table.iter().zip(arrays) {
            if feature.key != TIMESTAMP {
                let converted = convert(&feature.field, feature.is_image, array);
                all.push((
                    &feature.key,
                    converted.at(|| format!("field {:?}", feature.field.name))?,
                ));
            } else if has_videos {
                let mut both = numbers(array).zip(even_times.clone());
                moves_times |=
                    both.any(|(stored, even)| (stored - f64::from(even)).abs() > SAME_TIME);
            } else {
                times = Arc::new(Float32Array::from_iter_values(numbers(array).map(|t| t as f32)));
            }
        }
        if features.adds_done {
            all.push((DONE, to_arrow(&arrays[in_table.len()]).map_err(failed)?));
        }
        all.push((TIMESTAMP, times));
        all.extend(
            INDEXES.into_iter().zip(places.map(|c| Arc::new(Int64Array::from(c)) as ArrayRef)),
        );
        let batch = RecordBatch::try_from_iter(all).map_err(failed)?;
        let create = || TableWriter::create(&folder.join(PATH), batch.schema());
        let own = writer.take().map_or_else(create, Ok)?;
        writer.insert(own).write(&batch)
    })?;
    if moves_times {
        features.notes.push("timestamps are made even, since frames are found by them".into());
    }
    writer.map_or(Ok(()), |writer| writer.close(None))
}

/// `array` has the items of an encoded field.
fn convert(field: &Field, is_image: bool, array: &Array) -> Result<ArrayRef> {
    let rows = array.shape()[0];
    if !is_image {
        let pixels = field.is_encoded.then(|| image::pixels_of(field, array, Rendering::AS_STORED));
        let values = to_arrow(pixels.transpose()?.as_ref().unwrap_or(array)).map_err(failed)?;
        // One number has no list around it.
        let list = values.as_any().downcast_ref::<arrow_array::FixedSizeListArray>();
        return Ok(list
            .filter(|_| field.shape == [1])
            .map_or(values.clone(), |l| l.values().clone()));
    }
    let file = |row: usize| match array.row(row) {
        pixels if Some(pixels.len()) == field.width() => {
            field.image_format.unwrap_or(ImageFormat::Png).encode(pixels, field)
        }
        // A file with other channels than its field would be read differently there.
        file if image::field_of("", file).is_ok_and(|own| own.shape == field.shape) => {
            Ok(file.into())
        }
        _ => {
            let item = rows_of_items(array, row..row + 1, field)?;
            let pixels = image::pixels_of(field, &item, Rendering::AS_STORED)?;
            ImageFormat::Png.encode(pixels.as_bytes(), field)
        }
    };
    let files = (0..rows).into_par_iter().with_min_len(16).map(file).collect::<Result<_>>()?;
    let files = to_arrow(&Array::from_items(DType::Bytes, files)).map_err(failed)?;
    let members = vec![("bytes", files), ("path", Arc::new(StringArray::new_null(rows)) as _)];
    Ok(Arc::new(StructArray::try_from(members).map_err(failed)?))
}
