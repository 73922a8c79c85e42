use pyo3::prelude::*;
use pyo3::types::PyDict;
use replaydb::{Statistics, StatisticsOptions};

use crate::batch::shaped;
use crate::either::{AnyTable, either};
use crate::schema::record;
use crate::signals::interruptible;

pub fn compute<'py>(
    py: Python<'py>,
    table: &AnyTable,
    fields: Option<Vec<String>>,
    episodes: Option<Vec<u64>>,
) -> PyResult<Bound<'py, PyDict>> {
    let all = interruptible(py, |go_on| {
        let mut options = StatisticsOptions::new().on_progress(|_| go_on());
        options = fields.into_iter().fold(options, StatisticsOptions::fields);
        options = episodes.into_iter().fold(options, StatisticsOptions::episodes);
        either!(table, table => table.statistics(options))
    })?;
    let (by_name, class) = (PyDict::new(py), record(py, "Statistics")?);
    for Statistics { field, count, mean, std, min, max, .. } in all {
        let [mean, std, min, max] = [mean, std, min, max].map(|all| shaped(py, all, field.shape()));
        by_name.set_item(field.name(), class.call1((mean?, std?, min?, max?, count))?)?;
    }
    Ok(by_name)
}
