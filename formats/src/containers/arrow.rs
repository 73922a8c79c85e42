//! Parquet and Arrow files, and their columns as arrays.

use std::collections::HashMap;
use std::io::BufReader;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::{Array as _, ArrayRef, RecordBatch, downcast_dictionary_array};
use arrow_ipc::reader::FileReader;
use arrow_schema::{DataType, FieldRef, SchemaRef};
use engine::model::schema::is_within;
use engine::model::{Array, Context, DType, Element, Field, Result, cast, error, shape};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder as ParquetFile;

use super::head;
use crate::containers::{SourceFile, open_file};
use crate::errors::{contain, unreadable};
use crate::values::{deal, zeroed};

const MISSING: &str = "a value is missing";

/// A file whose footer has been read.
pub(crate) enum TableFile {
    Parquet(Box<ParquetFile<SourceFile>>),
    Ipc(Box<FileReader<BufReader<SourceFile>>>),
}

/// What Parquet's footer says of one column in one row group.
pub(crate) struct ValueCount {
    pub rows: u64,
    /// With one for each list that is empty or missing.
    pub values: u64,
    /// How many of those are no element, if the writer has counted them.
    pub gaps: Option<u64>,
}

pub(crate) type LeafBatches = Box<dyn Iterator<Item = Result<Leaves>> + Send>;

impl TableFile {
    pub fn open(path: &Path) -> Result<Self> {
        let (is_ipc, file) = (head(path)?.starts_with(b"ARROW1"), open_file(path)?);
        if is_ipc {
            let open =
                || FileReader::try_new_buffered(file, None).map_err(|e| unreadable("Arrow", &e));
            return Ok(Self::Ipc(contain("Arrow", open)?.into()));
        }
        let open = || ParquetFile::try_new(file).map_err(|cause| unreadable("Parquet", &cause));
        Ok(Self::Parquet(contain("Parquet", open)?.into()))
    }

    pub fn schema(&self) -> SchemaRef {
        match self {
            Self::Parquet(file) => file.schema().clone(),
            Self::Ipc(file) => file.schema(),
        }
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.schema().column_with_name(name).is_some()
    }

    /// Those of [`leaf_fields`].
    pub fn keys(&self) -> Vec<String> {
        leaf_fields(self.schema().fields()).into_iter().map(|leaf| leaf.0).collect()
    }

    /// Only Parquet states it.
    pub fn rows(&self) -> Option<u64> {
        let Self::Parquet(file) = self else { return None };
        Some(file.metadata().file_metadata().num_rows() as u64)
    }

    /// Of one of [`Self::keys`]. Only Parquet states them.
    pub fn value_counts(&self, key: &str) -> Vec<ValueCount> {
        let Self::Parquet(file) = self else { return Vec::new() };
        let paths = file.parquet_schema().columns().iter().map(|column| column.path().parts());
        let own = paths.enumerate().filter(|(_, parts)| is_within(&parts.join("/"), key));
        let groups = file.metadata().row_groups();
        let counts = own.flat_map(|(column, _)| {
            groups.iter().filter_map(move |group| {
                let chunk = group.columns().get(column)?;
                let gaps = chunk.statistics().and_then(|known| known.null_count_opt());
                Some(ValueCount {
                    rows: group.num_rows() as u64,
                    values: chunk.num_values() as u64,
                    gaps,
                })
            })
        });
        counts.collect()
    }

    /// Parquet then reads no page after those of its first `rows`.
    pub fn up_to(self, rows: usize) -> Self {
        let Self::Parquet(file) = self else { return self };
        Self::Parquet(file.with_limit(rows).into())
    }

    /// Reads at least the columns that have these leaves. An Arrow file keeps its own batches.
    pub fn batches(self, keys: &[&str], batch_rows: usize) -> Result<LeafBatches> {
        let (container, mut batches): (_, Box<dyn Iterator<Item = _> + Send>) = match self {
            Self::Ipc(file) => ("Arrow", file),
            Self::Parquet(file) => {
                let roots = file.schema().fields();
                let is_wanted = |root: &str| keys.iter().any(|key| is_within(key, root));
                let wanted = (0..roots.len()).filter(|&root| is_wanted(roots[root].name()));
                let mask = ProjectionMask::roots(file.parquet_schema(), wanted);
                let file = file.with_projection(mask).with_batch_size(batch_rows);
                let build = || file.build().map_err(|cause| unreadable("Parquet", &cause));
                ("Parquet", Box::new(contain("Parquet", build)?))
            }
        };
        let mut row = 0;
        Ok(Box::new(std::iter::from_fn(move || {
            let next = || batches.next().transpose().map_err(|cause| unreadable(container, &cause));
            let leaves = contain(container, next).transpose()?.map(|batch| Leaves::of(&batch, row));
            Some(leaves.inspect(|leaves| row += leaves.len as u64))
        })))
    }

    /// The first row of the columns that have these leaves, or none.
    pub fn first_row(self, keys: &[&str]) -> Result<Leaves> {
        let empty = Leaves::of(&RecordBatch::new_empty(self.schema()), 0);
        self.batches(keys, 1)?.next().unwrap_or(Ok(empty))
    }
}

/// The columns of a schema, with a struct's members as `struct/member`.
pub(crate) fn leaf_fields(fields: &[FieldRef]) -> Vec<(String, FieldRef)> {
    let leaves = |field: &FieldRef| match field.data_type() {
        DataType::Struct(members) => {
            let nest = |(key, leaf)| (format!("{}/{key}", field.name()), leaf);
            leaf_fields(members).into_iter().map(nest).collect()
        }
        _ => vec![(field.name().clone(), field.clone())],
    };
    fields.iter().flat_map(leaves).collect()
}

/// A batch's values, under the keys of [`leaf_fields`].
pub(crate) struct Leaves {
    arrays: HashMap<String, ArrayRef>,
    /// The number of its first row in the file.
    pub first: u64,
    pub len: usize,
}

impl Leaves {
    fn of(batch: &RecordBatch, first: u64) -> Self {
        fn flatten(array: &ArrayRef) -> Vec<ArrayRef> {
            match array.as_struct_opt() {
                Some(members) => members.flatten().1.iter().flat_map(flatten).collect(),
                None => vec![array.clone()],
            }
        }
        let keys = leaf_fields(batch.schema_ref().fields()).into_iter().map(|leaf| leaf.0);
        let arrays = keys.zip(batch.columns().iter().flat_map(flatten)).collect();
        Self { arrays, first, len: batch.num_rows() }
    }

    pub fn get(&self, key: &str) -> Result<&ArrayRef> {
        self.arrays.get(key).ok_or_else(|| error!(InvalidInput, "it has no column {key:?}"))
    }

    /// The first `len` rows of a column.
    pub fn array(&self, key: &str, field: &Field) -> Result<Array> {
        let (values, mut array) = (self.get(key)?.slice(0, self.len), zeroed(field, self.len)?);
        copy((key, &values), &mut array, 0, self.first).map(|()| array)
    }

    /// A column with one number in each row.
    pub fn numbers<T: Element>(&self, key: &str) -> Result<Vec<T>> {
        self.array(key, &Field::new(key, T::DTYPE, &[]))?.into_vec()
    }
}

fn element_type(kind: &DataType) -> Option<DType> {
    use DataType::*;
    match kind {
        Boolean => Some(DType::Bool),
        Utf8 | LargeUtf8 | Utf8View => Some(DType::Text),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Some(DType::Bytes),
        Dictionary(_, values) => element_type(values).filter(|dtype| dtype.size().is_none()),
        _ if kind.is_floating() => DType::float(kind.primitive_width()? as u64),
        // Times are kept as counts of their unit.
        _ if kind.is_integer() || (kind.is_temporal() && !matches!(kind, Interval(_))) => {
            DType::integer(kind.primitive_width()? as u64, !kind.is_unsigned_integer())
        }
        _ => None,
    }
}

/// Where the list of a row starts among the elements of all rows.
type ListStart<'a> = Box<dyn Fn(usize) -> usize + 'a>;

/// The elements of `array`, if it has lists.
pub(crate) fn unnest(array: &ArrayRef) -> Option<(ArrayRef, ListStart<'_>)> {
    let (values, start): (_, ListStart<'_>) = match array.data_type() {
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            (lists.values(), Box::new(|row| lists.value_offsets()[row] as usize))
        }
        DataType::LargeList(_) => {
            let lists = array.as_list::<i64>();
            (lists.values(), Box::new(|row| lists.value_offsets()[row] as usize))
        }
        &DataType::FixedSizeList(_, len) => {
            (array.as_fixed_size_list().values(), Box::new(move |row| row * len as usize))
        }
        _ => return None,
    };
    let first = start(0);
    Some((values.slice(first, start(array.len()) - first), Box::new(move |row| start(row) - first)))
}

/// The length of each row's list, if it has lists.
pub(crate) fn list_lengths(column: &ArrayRef) -> Option<Vec<usize>> {
    let (_, start) = unnest(column)?;
    Some((0..column.len()).map(|row| start(row + 1) - start(row)).collect())
}

/// The field for a column, with the shape of its first row; or the reason why there is none.
pub(crate) fn field_of(name: &str, column: &ArrayRef) -> Result<Field, String> {
    let (mut values, mut shape) = (column.clone(), Vec::new());
    while let Some((elements, len)) =
        unnest(&values).map(|(e, start)| (e, start(values.len().min(1))))
    {
        shape.push(match values.data_type() {
            &DataType::FixedSizeList(_, len) => len as usize,
            _ => len,
        });
        values = elements;
    }
    match element_type(values.data_type()) {
        Some(dtype) if dtype.size().is_some() || shape.is_empty() => {
            Ok(Field::new(name, dtype, &shape))
        }
        _ => Err(format!("of the type {}, which cannot be stored", column.data_type())),
    }
}

/// A byte string or a text.
pub(crate) fn string_at(array: &ArrayRef, row: usize) -> Option<&[u8]> {
    Some(match array.data_type() {
        _ if row >= array.len() || array.is_null(row) => return None,
        DataType::Utf8 => array.as_string::<i32>().value(row).as_bytes(),
        DataType::LargeUtf8 => array.as_string::<i64>().value(row).as_bytes(),
        DataType::Utf8View => array.as_string_view().value(row).as_bytes(),
        DataType::Binary => array.as_binary::<i32>().value(row),
        DataType::LargeBinary => array.as_binary::<i64>().value(row),
        DataType::BinaryView => array.as_binary_view().value(row),
        DataType::FixedSizeBinary(_) => array.as_fixed_size_binary().value(row),
        _ => downcast_dictionary_array!(
            array => string_at(array.values(), array.key(row)?)?,
            _ => return None
        ),
    })
}

/// Copies a column into `out`, from its row `at` on. Its lists must all have the size of a row of
/// `out`, but for a ragged one's first side, and numbers are cast if they fit. `first_row` is only
/// for messages.
pub(crate) fn copy(
    (key, column): (&str, &ArrayRef),
    out: &mut Array,
    at: usize,
    first_row: u64,
) -> Result<()> {
    let Some((_, inner)) = shape::split_ragged(out.shape()) else {
        return copy_even((key, column), out, at, &|row| first_row + row as u64);
    };
    let Some(((entries, start), lengths)) = unnest(column).zip(list_lengths(column)) else {
        let kind = column.data_type();
        return Err(error!(InvalidInput, "{key:?}, row {first_row}: it is {kind}, not a list"));
    };
    if let Some(row) = first_missing(column).map(|row| first_row + row as u64) {
        return Err(error!(InvalidInput, "{key:?}, row {row}: {MISSING}"));
    }
    let earlier = |entry| (1..column.len()).take_while(|&row| start(row) <= entry).count();
    let mut packed = Array::try_zeroed_rows(out.dtype(), entries.len(), inner)?;
    copy_even((key, &entries), &mut packed, 0, &|entry| first_row + earlier(entry) as u64)?;
    deal(&packed, &lengths, &mut out.items_mut()[at..]);
    Ok(())
}

pub(crate) fn first_missing(values: &ArrayRef) -> Option<usize> {
    let nulls = values.logical_nulls().filter(|nulls| nulls.null_count() > 0)?;
    nulls.iter().position(|is_valid| !is_valid)
}

/// As [`copy`], for a fixed shape. `in_file` gives the file's row for one of `column`.
fn copy_even(
    (key, column): (&str, &ArrayRef),
    out: &mut Array,
    at: usize,
    in_file: &dyn Fn(usize) -> u64,
) -> Result<()> {
    let rows = at..at + column.len();
    let fault = |row, what: String| error!(InvalidInput, "{key:?}, row {}: {what}", in_file(row));
    let (mut values, mut per_row) = (column.clone(), 1);
    loop {
        if let Some(element) = first_missing(&values) {
            return Err(fault(element / per_row, MISSING.into()));
        }
        let Some((elements, start)) = unnest(&values).filter(|_| !values.is_empty()) else { break };
        let len = start(1);
        if let Some(list) = (1..values.len()).find(|&list| start(list + 1) - start(list) != len) {
            let found = start(list + 1) - start(list);
            let what = format!("a list has {found} elements, where others have {len}");
            return Err(fault(list / per_row, what));
        }
        drop(start);
        (values, per_row) = (elements, per_row * len);
    }
    let (dtype, wanted) =
        (element_type(values.data_type()), out.shape()[1..].iter().product::<usize>());
    if rows.is_empty() || (per_row, wanted) == (0, 0) {
        return Ok(());
    }
    let is_like =
        |dtype: &DType| *dtype == out.dtype() || dtype.size().and(out.dtype().size()).is_some();
    let Some(dtype) = dtype.filter(is_like).filter(|_| per_row == wanted) else {
        let (kind, expected) = (values.data_type(), Field::new("", out.dtype(), &out.shape()[1..]));
        let what = format!("it has {per_row} of {kind} in a row, but should be {expected}");
        return Err(fault(0, what));
    };
    let Some(size) = dtype.size() else {
        let items = out.items_mut()[rows].iter_mut().enumerate();
        items.for_each(|(row, item)| *item = string_at(&values, row).unwrap_or_default().to_vec());
        return Ok(());
    };
    let (data, unpacked): (_, Vec<u8>) = match values.as_boolean_opt() {
        Some(bits) => (None, bits.values().iter().map(u8::from).collect()),
        None => (Some(values.to_data()), Vec::new()),
    };
    let bytes = data.as_ref().map_or(&unpacked[..], |data| {
        &data.buffers()[0][data.offset() * size..][..data.len() * size]
    });
    if dtype == out.dtype() {
        out.rows_mut(rows).copy_from_slice(bytes);
        return Ok(());
    }
    let place = || format!("{key:?}, from row {}", in_file(0));
    let converted = cast::convert(bytes, dtype, out.dtype()).at(place)?;
    out.rows_mut(rows).copy_from_slice(&converted);
    Ok(())
}
