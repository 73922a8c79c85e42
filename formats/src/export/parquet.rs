//! Parquet, with a row for each step and a column for each field.

use std::fs::{self, File};
use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use engine::model::schema::{TERMINATED, TRUNCATED};
use engine::model::{Array, Context, Error, Result, error};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::exported::Exported;
use super::layout::{Filling, OutputColumn, OutputLayout};
use crate::manifest::METADATA_KEY;
use crate::to_arrow::to_arrow;

/// Before compression. Writers and readers both hold a whole row group.
const ROW_GROUP_BYTES: usize = 32 << 20;
/// pyarrow's default `thrift_string_size_limit`.
const MAX_PYARROW_STRING_BYTES: usize = 100_000_000;

fn layout(table: &Exported<'_>) -> OutputLayout {
    let mut layout = OutputLayout::default();
    let mut free_key = |wanted: &str| {
        let mut key = wanted.to_owned();
        while table.fields().any(|field| field.name == key) {
            key.push('_');
        }
        if key != wanted {
            layout.notes.push(format!("each step's {wanted} is in {key:?}; {wanted:?} is a field"));
        }
        key
    };
    let mut columns = vec![OutputColumn::scalar(Filling::Episode, free_key("episode"))];
    columns.extend(table.fields().map(|field| OutputColumn::of_field(field, field.name.clone())));
    columns.push(OutputColumn::scalar(Filling::Terminated, TERMINATED));
    columns.push(OutputColumn::scalar(Filling::Truncated, TRUNCATED));
    if table.has_priorities {
        columns.push(OutputColumn::scalar(Filling::Priority, free_key("priority")));
    }
    layout.columns = columns;
    layout
}

/// Returns the notes.
pub(super) fn write(table: &mut Exported<'_>, path: &Path) -> Result<Vec<String>> {
    let layout = layout(table);
    let ((manifest, mut notes), columns) = (layout.describe(table)?, &layout.columns);
    let no_rows = |column: &OutputColumn| Array::try_zeroed_rows(column.dtype, 0, &column.shape);
    let schema =
        to_batch(columns, &columns.iter().map(no_rows).collect::<Result<Vec<_>>>()?)?.schema();
    let mut writer = TableWriter::create(path, schema)?;
    table.scan(columns, 1.0, |_, arrays, _| writer.write(&to_batch(columns, arrays)?))?;
    let json = manifest.to_json()?;
    let len = json.len();
    if len > MAX_PYARROW_STRING_BYTES {
        notes.push(format!("its manifest needs thrift_string_size_limit={len} in pyarrow"));
    }
    writer.close(Some((METADATA_KEY, json))).map(|()| notes)
}

pub(super) struct TableWriter {
    writer: ArrowWriter<File>,
    group_bytes: usize,
}

impl TableWriter {
    pub fn create(path: &Path, schema: SchemaRef) -> Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .build();
        let writer = ArrowWriter::try_new(File::create_new(path)?, schema, Some(properties));
        Ok(Self { writer: writer.map_err(failed)?, group_bytes: 0 })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.writer.write(batch).map_err(failed)?;
        self.group_bytes += batch.get_array_memory_size();
        if self.group_bytes >= ROW_GROUP_BYTES {
            self.writer.flush().map_err(failed)?;
            self.group_bytes = 0;
        }
        Ok(())
    }

    /// `note` is a key and a text for the file's metadata.
    pub fn close(mut self, note: Option<(&str, String)>) -> Result<()> {
        if let Some((key, text)) = note {
            self.writer.append_key_value_metadata(KeyValue::new(key.into(), text));
        }
        self.writer.close().map(drop).map_err(failed)
    }
}

fn to_batch(columns: &[OutputColumn], arrays: &[Array]) -> Result<RecordBatch> {
    let convert = |(column, array): (&OutputColumn, &Array)| {
        let converted = to_arrow(array).map_err(failed).at(|| column.place())?;
        Ok((column.key.clone(), converted, false))
    };
    let converted = columns.iter().zip(arrays).map(convert).collect::<Result<Vec<_>>>()?;
    RecordBatch::try_from_iter_with_nullable(converted).map_err(failed)
}

pub(super) fn failed(cause: impl std::error::Error) -> Error {
    error!(Io, "writing Parquet failed: {cause}")
}
