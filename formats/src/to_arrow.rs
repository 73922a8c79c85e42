//! Arrays, scans and lists of episodes as Arrow has them.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, FixedSizeListArray, Float32Array,
    Float64Array, Int64Array, ListArray, PrimitiveArray, RecordBatch, RecordBatchIterator,
    RecordBatchReader, StringArray, UInt64Array, types,
};
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_schema::{ArrowError, Field, FieldRef};
use engine::Scan;
use engine::model::visible::escaped;
use engine::model::{
    Array, Attribute, Batch, Context, DType, EndReason, EpisodeInfo, Error, Result, error, shape,
};

/// A scan as record batches, with a column for each array. A tensor is a list of a fixed size for
/// each axis, and a ragged one a list of any. bfloat16 becomes float32.
///
/// # Errors
/// `InvalidInput` if Arrow cannot hold a field.
pub fn scan_to_arrow(scan: Scan) -> Result<Box<dyn RecordBatchReader + Send>> {
    let schema = record_batch(scan.outline().clone())?.schema();
    // It may become a C string.
    let explain = |cause: Error| ArrowError::ExternalError(escaped(&cause.to_string()).into());
    let batches = scan.map(move |batch| batch.and_then(record_batch).map_err(explain));
    Ok(Box::new(RecordBatchIterator::new(batches, schema)))
}

fn record_batch(mut batch: Batch) -> Result<RecordBatch> {
    let column = |(name, array): (&str, Array)| {
        let converted = convert(array, true).map_err(unfit).at(|| format!("field {name:?}"))?;
        Ok((name.to_owned(), converted, false))
    };
    let columns = batch.drain().map(column).collect::<Result<Vec<_>>>()?;
    RecordBatch::try_from_iter_with_nullable(columns).map_err(unfit)
}

fn unfit(cause: ArrowError) -> Error {
    error!(InvalidInput, "Arrow cannot hold it: {cause}")
}

/// A row for each episode, with the columns `id`, `length`, `total_reward`, `end` and `clipped`, and
/// `attributes/<name>` for each attribute. One with values of several kinds becomes text.
///
/// # Errors
/// `InvalidInput` if Arrow cannot hold them.
pub fn episodes_to_arrow(episodes: &[EpisodeInfo]) -> Result<Box<dyn RecordBatchReader + Send>> {
    let all = || episodes.iter();
    let own: [(&str, ArrayRef); 5] = [
        ("id", Arc::new(Int64Array::from_iter_values(all().map(|e| e.id as i64)))),
        ("length", Arc::new(Int64Array::from_iter_values(all().map(|e| e.len as i64)))),
        ("total_reward", Arc::new(Float64Array::from_iter(all().map(|e| e.total_reward)))),
        ("end", Arc::new(StringArray::from_iter(all().map(|e| e.end.map(EndReason::name))))),
        ("clipped", Arc::new(BooleanArray::from_iter(all().map(|e| Some(e.is_clipped))))),
    ];
    let mut columns = Vec::from_iter(own.map(|(name, array)| (name.to_owned(), array, true)));
    for name in BTreeSet::from_iter(all().flat_map(|episode| episode.attributes.keys())) {
        let values = Vec::from_iter(all().map(|episode| episode.attributes.get(name)));
        columns.push((format!("attributes/{name}"), attribute_column(&values)?, true));
    }
    let batch = RecordBatch::try_from_iter_with_nullable(columns).map_err(unfit)?;
    let schema = batch.schema();
    Ok(Box::new(RecordBatchIterator::new([Ok(batch)], schema)))
}

/// Of the first type that holds them all exactly.
fn attribute_column(values: &[Option<&Attribute>]) -> Result<ArrayRef> {
    fn all_as<'a, T, A: FromIterator<Option<T>> + arrow_array::Array + 'static>(
        values: &[Option<&'a Attribute>],
        read: impl Fn(&'a Attribute) -> Option<T>,
    ) -> Option<ArrayRef> {
        let read =
            |value: &Option<&'a Attribute>| value.map_or(Some(None), |own| read(own).map(Some));
        let all: Vec<Option<T>> = values.iter().map(read).collect::<Option<_>>()?;
        Some(Arc::new(A::from_iter(all)))
    }
    let text = |value: &Attribute| match value {
        Attribute::Bool(value) => value.to_string(),
        Attribute::Int(value) => value.to_string(),
        Attribute::Float(value) => value.to_string(),
        Attribute::Text(text) => text.clone(),
        Attribute::Bytes(bytes) => bytes.escape_ascii().to_string(),
    };
    let integer =
        |value: &Attribute| if let Attribute::Int(own) = value { Some(*own) } else { None };
    let float = |value: &Attribute| match *value {
        Attribute::Int(own) => (own.unsigned_abs() <= 1 << 53).then_some(own as f64),
        Attribute::Float(own) => Some(own),
        _ => None,
    };
    let flag = |value: &Attribute| if let Attribute::Bool(own) = value { Some(*own) } else { None };
    let plain = all_as::<_, BooleanArray>(values, flag)
        .or_else(|| all_as::<_, Int64Array>(values, |own| i64::try_from(integer(own)?).ok()))
        .or_else(|| all_as::<_, UInt64Array>(values, |own| u64::try_from(integer(own)?).ok()))
        .or_else(|| all_as::<_, Float64Array>(values, float))
        .or_else(|| {
            all_as::<_, arrow_array::LargeBinaryArray>(values, |own| match own {
                Attribute::Bytes(bytes) => Some(bytes),
                _ => None,
            })
        })
        .or_else(|| all_as::<_, arrow_array::LargeStringArray>(values, |own| Some(text(own))));
    plain.ok_or_else(|| error!(InvalidInput, "an attribute has no type"))
}

/// bfloat16 stays as its bits, in uint16.
pub(crate) fn to_arrow(array: &Array) -> Result<ArrayRef, ArrowError> {
    convert(array.clone(), false)
}

fn convert(array: Array, widens_bfloat16: bool) -> Result<ArrayRef, ArrowError> {
    let item = |values: &ArrayRef| -> FieldRef {
        Field::new_list_field(values.data_type().clone(), false).into()
    };
    let lists = |offsets, values: ArrayRef| -> Result<ArrayRef, ArrowError> {
        Ok(Arc::new(ListArray::try_new(item(&values), offsets, values, None)?))
    };
    if shape::is_ragged(array.shape()) {
        let (values, offsets) = array.packed().map_err(|e| ArrowError::ExternalError(e.into()))?;
        let narrow =
            |&n: &u64| i32::try_from(n).map_err(|_| ArrowError::OffsetOverflowError(n as _));
        let offsets = offsets.iter().map(narrow).collect::<Result<Vec<_>, _>>()?;
        return lists(OffsetBuffer::new(offsets.into()), convert(values, widens_bfloat16)?);
    }
    let (rows, sides) = (array.shape()[0], array.shape()[1..].to_vec());
    let mut values = elements(array, widens_bfloat16)?;
    // Readers fail on lists whose fixed size is 0.
    if sides.contains(&0) {
        return lists(OffsetBuffer::new_zeroed(rows), values);
    }
    for &side in sides.iter().rev() {
        values = Arc::new(FixedSizeListArray::try_new(item(&values), side as i32, values, None)?);
    }
    Ok(values)
}

fn elements(array: Array, widens_bfloat16: bool) -> Result<ArrayRef, ArrowError> {
    let bytes = array.as_bytes();
    Ok(match array.dtype() {
        DType::Bool => Arc::new(BooleanArray::new(bytes.iter().map(|&b| b != 0).collect(), None)),
        DType::I8 => numbers::<types::Int8Type>(array),
        DType::I16 => numbers::<types::Int16Type>(array),
        DType::I32 => numbers::<types::Int32Type>(array),
        DType::I64 => numbers::<types::Int64Type>(array),
        DType::U8 => numbers::<types::UInt8Type>(array),
        DType::BF16 if widens_bfloat16 => {
            let widen = |&[low, high]: &[u8; 2]| f32::from_le_bytes([0, 0, low, high]);
            Arc::new(Float32Array::from_iter_values(bytes.as_chunks().0.iter().map(widen)))
        }
        DType::U16 | DType::BF16 => numbers::<types::UInt16Type>(array),
        DType::U32 => numbers::<types::UInt32Type>(array),
        DType::U64 => numbers::<types::UInt64Type>(array),
        DType::F16 => numbers::<types::Float16Type>(array),
        DType::F32 => numbers::<types::Float32Type>(array),
        DType::F64 => numbers::<types::Float64Type>(array),
        DType::Bytes => Arc::new(strings(array.items())?),
        DType::Text => Arc::new(StringArray::try_from_binary(strings(array.items())?)?),
    })
}

struct Contents(Array);

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// In the same memory.
fn numbers<T: ArrowPrimitiveType>(array: Array) -> ArrayRef {
    if array.as_bytes().is_empty() {
        return Arc::new(PrimitiveArray::<T>::from_iter_values([]));
    }
    let buffer = Buffer::from(bytes::Bytes::from_owner(Contents(array)));
    Arc::new(PrimitiveArray::<T>::new(buffer.into(), None))
}

fn strings(items: &[Vec<u8>]) -> Result<BinaryArray, ArrowError> {
    match items.iter().map(Vec::len).sum::<usize>() {
        bytes if i32::try_from(bytes).is_err() => Err(ArrowError::OffsetOverflowError(bytes)),
        _ => Ok(BinaryArray::from_iter_values(items)),
    }
}
