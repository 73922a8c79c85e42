//! Scans and lists of episodes as Arrow's C streams.

use arrow_array::RecordBatchReader;
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use replaydb::{EndReason, EpisodeInfo, Selection};

use crate::arguments::Object;
use crate::errors::call;
use crate::schema::attributes_from;
use crate::table::Table;

pub type Stream<'py> = Bound<'py, PyCapsule>;

/// A table's steps, from `Table.scan`, for `pyarrow.table`, `pandas.DataFrame.from_arrow`,
/// `polars.DataFrame` or DuckDB. Each of those reads the steps that are live when it begins.
#[pyclass(frozen, module = "replaydb")]
pub struct Scan {
    pub table: Py<Table>,
    pub selection: Selection,
}

#[pymethods]
impl Scan {
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<&Object<'_>>,
    ) -> PyResult<Stream<'py>> {
        // The protocol leaves any cast to the reader.
        let _ = requested_schema;
        self.table.get().stream(py, &self.selection)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<replaydb.Scan of {:?}>", self.table.bind(py))
    }
}

pub fn to_stream(
    py: Python<'_>,
    reader: Box<dyn RecordBatchReader + Send>,
) -> PyResult<Stream<'_>> {
    PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(reader), c"arrow_array_stream")
}

/// Entries of `Table.episodes` as a stream.
#[pyfunction]
pub fn episode_stream<'py>(py: Python<'py>, entries: Vec<Object<'_>>) -> PyResult<Stream<'py>> {
    let read = |entry: &Object<'_>| {
        let (mut info, end): (_, Option<String>) =
            (EpisodeInfo::default(), entry.getattr("end")?.extract()?);
        (info.id, info.len) =
            (entry.getattr("id")?.extract()?, entry.getattr("length")?.extract()?);
        info.total_reward = entry.getattr("total_reward")?.extract()?;
        let reasons = [EndReason::Terminated, EndReason::Truncated, EndReason::Cut];
        info.end = reasons.into_iter().find(|reason| Some(reason.name()) == end.as_deref());
        info.is_clipped = entry.getattr("clipped")?.extract()?;
        info.attributes = attributes_from(&entry.getattr("attributes")?)?;
        Ok(info)
    };
    let episodes = entries.iter().map(read).collect::<PyResult<Vec<_>>>()?;
    to_stream(py, call(py, || replaydb::episodes_to_arrow(&episodes))?)
}
