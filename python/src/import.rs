use pyo3::prelude::*;
use replaydb::{Import, ImportSummary, SourceSummary, Table};

use crate::arguments::Object;
use crate::schema::{record, to_fields};
use crate::signals::interruptible;

pub fn run(
    py: Python<'_>,
    table: &Table,
    import: Import<'static>,
    is_dry: bool,
) -> PyResult<ImportSummary> {
    interruptible(py, |go_on| {
        let import = import.on_progress(|_| go_on());
        if is_dry { import.preview(Some(table)) } else { table.import_dataset(import) }
    })
}

/// Warns of each skipped source, as the command does.
pub fn report<'py>(py: Python<'py>, summary: &ImportSummary) -> PyResult<Object<'py>> {
    let source = |source: &SourceSummary| {
        let SourceSummary { path, format, is_skipped, steps, episodes, splits, .. } = source;
        if *is_skipped {
            let notice = format!(
                "{}: skipped, since it is already in the table; again=True imports it anyway",
                path.display()
            );
            py.import("warnings")?.call_method1("warn", (notice,))?;
        }
        let (casts, left_out) = (&source.casts, &source.left_out);
        record(py, "ImportedSource")?
            .call1((path, format, is_skipped, steps, episodes, splits, casts, left_out))
    };
    let sources = summary.sources.iter().map(source).collect::<PyResult<Vec<_>>>()?;
    let (steps, episodes, fields) =
        (summary.steps(), summary.episodes(), to_fields(py, &summary.schema)?);
    record(py, "ImportSummary")?.call1((steps, episodes, summary.evicted_steps, fields, sources))
}
