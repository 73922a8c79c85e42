//! Sheets as Arrow record batches in Flight messages. A tensor is Arrow's `fixed_shape_tensor`, and
//! a ragged one is lists, of a fixed size for each axis but the one that varies.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, BooleanArray, FixedSizeBinaryArray, FixedSizeListArray, LargeBinaryArray,
    LargeListArray, RecordBatch, RecordBatchOptions,
};
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_flight::FlightData;
use arrow_ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteContext, IpcWriteOptions};
use arrow_schema::{ArrowError, DataType, Field, Schema};
use engine::model::limits::MAX_BATCH_STEPS;
use engine::model::shape::{VARIABLE, entry_bytes, is_ragged, split_ragged};
use engine::model::{Context, DType, Error, Result, bail, error};
use engine::system::panics;
use flatbuffers::VerifierOptions;
use serde::{Deserialize, Serialize};

use super::sheet::{Head, Sheet, WireArray, check_column_count};

const EXTENSION: &str = "ARROW:extension:name";
const EXTENSION_METADATA: &str = "ARROW:extension:metadata";
const TENSOR: &str = "arrow.fixed_shape_tensor";
/// Keys of a column's metadata, whose presence is what counts.
const BFLOAT16: &str = "replaydb:bfloat16";
const LITERAL: &str = "replaydb:literal";
const EXTRA: &str = "replaydb:extra";

const TYPES: [(DType, DataType); 17] = [
    (DType::Bool, DataType::Boolean),
    (DType::I8, DataType::Int8),
    (DType::I16, DataType::Int16),
    (DType::I32, DataType::Int32),
    (DType::I64, DataType::Int64),
    (DType::U8, DataType::UInt8),
    (DType::U16, DataType::UInt16),
    (DType::U32, DataType::UInt32),
    (DType::U64, DataType::UInt64),
    (DType::F16, DataType::Float16),
    (DType::BF16, DataType::UInt16),
    (DType::F32, DataType::Float32),
    (DType::F64, DataType::Float64),
    (DType::Bytes, DataType::LargeBinary),
    (DType::Text, DataType::LargeUtf8),
    (DType::Bytes, DataType::Binary),
    (DType::Text, DataType::Utf8),
];

#[derive(Deserialize, Serialize)]
struct TensorMetadata {
    shape: Vec<usize>,
    #[serde(default, skip_serializing)]
    permutation: Vec<usize>,
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidInput, "its Arrow data is malformed: {cause}")
}

/// The first message of a stream.
pub(super) fn encode_schema(sheet: &Sheet) -> Result<FlightData> {
    let fields: Result<Vec<Field>> = sheet.columns.iter().map(|c| field_of(&c.head)).collect();
    let (schema, options) = (Schema::new(fields?), IpcWriteOptions::default());
    Ok(arrow_flight::SchemaAsIpc::new(&schema, &options).into())
}

fn field_of(head: &Head) -> Result<Field> {
    let flags =
        [(BFLOAT16, head.dtype == DType::BF16), (LITERAL, head.is_literal), (EXTRA, head.is_extra)];
    let set = flags.into_iter().filter(|flag| flag.1);
    let mut metadata: HashMap<String, String> =
        set.map(|flag| (flag.0.into(), "".into())).collect();
    let mut data_type = TYPES[head.dtype as usize].1.clone();
    if is_ragged(&head.shape) {
        data_type = head.shape.iter().rfold(data_type, |item, &side| match side {
            VARIABLE => DataType::new_large_list(item, true),
            _ => DataType::new_fixed_size_list(item, side as i32, true),
        });
    } else if !head.shape.is_empty() {
        let Ok(len) = i32::try_from(head.elements()) else {
            bail!(InvalidInput, "field {:?} has too many elements for one message", head.name);
        };
        data_type = DataType::new_fixed_size_list(data_type, len, true);
        let tensor = TensorMetadata { shape: head.shape.clone(), permutation: Vec::new() };
        metadata.insert(EXTENSION.into(), TENSOR.into());
        metadata
            .insert(EXTENSION_METADATA.into(), serde_json::to_string(&tensor).map_err(malformed)?);
    }
    Ok(Field::new(&head.name, data_type, false).with_metadata(metadata))
}

/// A batch's message has no types, so its numbers can be written and read as opaque bytes, which
/// need no alignment.
pub(super) fn encode_rows(sheet: &Sheet, rows: Range<usize>) -> Result<FlightData> {
    let encode = || {
        let arrays = sheet.columns.iter().map(|column| opaque_array(column, &rows));
        let arrays: Vec<ArrayRef> = arrays.collect::<Result<_, _>>()?;
        let fields = arrays.iter().map(|array| Field::new("", array.data_type().clone(), false));
        let (schema, options) =
            (Schema::new(fields.collect::<Vec<_>>()), RecordBatchOptions::new());
        let options = options.with_row_count(Some(rows.len()));
        let batch = RecordBatch::try_new_with_options(schema.into(), arrays, &options)?;
        let (mut tracker, mut context) =
            (DictionaryTracker::new(false), IpcWriteContext::default());
        IpcDataGenerator::default().encode(&batch, &mut tracker, &Default::default(), &mut context)
    };
    Ok(encode().map_err(malformed)?.1.into())
}

fn opaque_array(column: &WireArray, rows: &Range<usize>) -> Result<ArrayRef, ArrowError> {
    let (Range { start, end }, head) = (column.span(rows), &column.head);
    let bounds = || column.bounds[start..=end].iter();
    if let Some(((before, after), entry)) =
        split_ragged(&head.shape).zip(entry_bytes(head.dtype, &head.shape))
    {
        let (first, last) = (column.bounds[start], column.bounds[end]);
        let entries =
            in_lists(opaque_elements(column, first..last)?, after, (last - first) / entry)?;
        let offsets =
            OffsetBuffer::new(bounds().map(|&at| ((at - first) / entry) as i64).collect());
        let lists = LargeListArray::try_new(item_of(&entries), offsets, entries, None)?;
        return in_lists(Arc::new(lists), before, rows.len());
    }
    let elements = match head.dtype.size() {
        Some(size) => opaque_elements(column, start * size..end * size)?,
        None => {
            let offsets = OffsetBuffer::new(bounds().map(|&at| at as i64).collect());
            Arc::new(LargeBinaryArray::try_new(offsets, column.bytes.clone(), None)?)
        }
    };
    in_lists(elements, &[head.elements()][..head.shape.len().min(1)], rows.len())
}

fn opaque_elements(column: &WireArray, bytes: Range<usize>) -> Result<ArrayRef, ArrowError> {
    if column.head.dtype == DType::Bool {
        let flags = column.bytes[bytes].iter().map(|&byte| byte != 0);
        return Ok(Arc::new(BooleanArray::new(flags.collect(), None)));
    }
    let size = column.head.dtype.size().unwrap_or(1) as i32;
    let bytes = column.bytes.slice_with_length(bytes.start, bytes.len());
    Ok(Arc::new(FixedSizeBinaryArray::try_new(size, bytes, None)?))
}

/// So many `rows` of lists, with a fixed size for each of `sides`.
fn in_lists(mut values: ArrayRef, sides: &[usize], rows: usize) -> Result<ArrayRef, ArrowError> {
    for (axis, &side) in sides.iter().enumerate().rev() {
        let (item, len) = (item_of(&values), rows * sides[..axis].iter().product::<usize>());
        values = Arc::new(FixedSizeListArray::try_new_with_length(
            item,
            side as i32,
            values,
            None,
            len,
        )?);
    }
    Ok(values)
}

fn item_of(values: &ArrayRef) -> Arc<Field> {
    Field::new_list_field(values.data_type().clone(), true).into()
}

/// Reads the messages of one stream.
#[derive(Default)]
pub(super) struct IpcDecoder {
    /// With the opaque types to read them as.
    heads: Option<(Vec<Arc<Head>>, Arc<Schema>)>,
    pub pieces: Vec<Sheet>,
}

impl IpcDecoder {
    pub fn push(&mut self, data: &FlightData) -> Result<()> {
        if data.data_header.is_empty() {
            return Ok(());
        }
        panics::caught(|| self.read(data)).map_err(malformed)?
    }

    fn read(&mut self, data: &FlightData) -> Result<()> {
        // A header can refer to one of its parts many times over.
        let max_apparent_size = 4096 + 16 * data.data_header.len();
        let limits = VerifierOptions { max_apparent_size, ..VerifierOptions::default() };
        let message = arrow_ipc::root_as_message_with_opts(&limits, &data.data_header);
        let message = message.map_err(malformed)?;
        match (&self.heads, message.header_as_schema(), message.header_as_record_batch()) {
            (None, Some(schema), _) => {
                check_column_count(schema.fields().map_or(0, |fields| fields.len()))?;
                let schema = arrow_ipc::convert::try_fb_to_schema(schema).map_err(malformed)?;
                let read = |f: &Arc<Field>| head_of(f).at(|| format!("column {:?}", f.name()));
                let (heads, fields): (_, Vec<_>) =
                    schema.fields().iter().map(read).collect::<Result<_>>()?;
                self.heads = Some((heads, Schema::new(fields).into()));
            }
            (Some((heads, schema)), _, Some(batch)) => {
                if batch.compression().is_some() || batch.length() as u64 > MAX_BATCH_STEPS {
                    bail!(
                        InvalidInput,
                        "a batch is compressed, or has over {MAX_BATCH_STEPS} rows"
                    );
                }
                let lengths = batch.buffers().into_iter().flatten().map(|b| b.length() as u64);
                if lengths.fold(0, u64::saturating_add) > data.data_body.len() as u64 {
                    return Err(malformed("its buffers overlap, or end after the message"));
                }
                let (body, version) = (Buffer::from(data.data_body.clone()), message.version());
                let batch = arrow_ipc::reader::read_record_batch(
                    &body,
                    batch,
                    schema.clone(),
                    &HashMap::new(),
                    None,
                    &version,
                );
                let batch = batch.map_err(malformed)?;
                let columns =
                    heads.iter().zip(batch.columns()).map(|(h, array)| column_of(h, array));
                let (rows, columns) = (batch.num_rows(), columns.collect::<Result<_>>()?);
                self.pieces.push(Sheet { rows, columns });
            }
            _ => bail!(InvalidInput, "its Arrow data is not one schema and then record batches"),
        }
        Ok(())
    }
}

fn head_of(field: &Field) -> Result<(Arc<Head>, Field)> {
    let (mut data_type, mut lists, metadata) = (field.data_type(), Vec::new(), field.metadata());
    while let DataType::FixedSizeList(item, 0..)
    | DataType::List(item)
    | DataType::LargeList(item) = data_type
    {
        lists.push(std::mem::replace(&mut data_type, item.data_type()));
    }
    let side = |list: &&DataType| match **list {
        DataType::FixedSizeList(_, len) => len as usize,
        _ => VARIABLE,
    };
    let Some(&(mut dtype, _)) = TYPES.iter().find(|known| known.1 == *data_type) else {
        bail!(InvalidInput, "it is {data_type}, not numbers, text, bytes or lists of them");
    };
    if dtype == DType::U16 && metadata.contains_key(BFLOAT16) {
        dtype = DType::BF16;
    }
    let mut head = Head {
        name: field.name().clone(),
        dtype,
        shape: lists.iter().map(side).collect(),
        is_literal: metadata.contains_key(LITERAL),
        is_extra: metadata.contains_key(EXTRA),
    };
    if !is_ragged(&head.shape) && metadata.get(EXTENSION).is_some_and(|name| name == TENSOR) {
        let text = metadata.get(EXTENSION_METADATA).map_or("", |text| &**text);
        let (TensorMetadata { shape, permutation }, elements) =
            (serde_json::from_str(text).map_err(malformed)?, head.elements());
        head.shape = shape;
        if head.elements() != elements || is_ragged(&head.shape) || !permutation.is_sorted() {
            bail!(
                InvalidInput,
                "its tensors are permuted, or their shape does not fit their length"
            );
        }
    }
    head.check()?;
    let opaque = match dtype.size().filter(|_| dtype != DType::Bool) {
        Some(size) => DataType::FixedSizeBinary(size as i32),
        None => data_type.clone(),
    };
    let nest = |item, list: &&DataType| match **list {
        DataType::FixedSizeList(_, len) => DataType::new_fixed_size_list(item, len, true),
        DataType::List(_) => DataType::new_list(item, true),
        _ => DataType::new_large_list(item, true),
    };
    Ok((head.into(), Field::new("", lists.iter().rfold(opaque, nest), true)))
}

fn column_of(head: &Arc<Head>, mut array: &ArrayRef) -> Result<WireArray> {
    let (mut offsets, entry) = (Vec::new(), entry_bytes(head.dtype, &head.shape).unwrap_or(0));
    while array.null_count() == 0 {
        array = if let Some(lists) = array.as_fixed_size_list_opt() {
            lists.values()
        } else if let Some(lists) = array.as_list_opt::<i32>() {
            offsets.extend(lists.offsets().iter().map(|&offset| offset as usize * entry));
            lists.values()
        } else if let Some(lists) = array.as_list_opt::<i64>() {
            offsets.extend(lists.offsets().iter().map(|&offset| offset as usize * entry));
            lists.values()
        } else {
            break;
        };
    }
    if array.null_count() > 0 {
        bail!(InvalidInput, "column {:?} has nulls", head.name);
    }
    let (bytes, bounds) = match array.data_type() {
        DataType::Boolean => (array.as_boolean().values().iter().map(u8::from).collect(), offsets),
        DataType::FixedSizeBinary(_) => (array.as_fixed_size_binary().values().clone(), offsets),
        other => {
            let data = array.to_data();
            let bounds = match other {
                DataType::Binary | DataType::Utf8 => {
                    data.buffer::<i32>(0).iter().map(|&bound| bound as usize).collect()
                }
                _ => data.buffer::<i64>(0).iter().map(|&bound| bound as usize).collect(),
            };
            (data.buffers()[1].clone(), if array.is_empty() { vec![0] } else { bounds })
        }
    };
    Ok(WireArray { head: head.clone(), bytes, bounds })
}
