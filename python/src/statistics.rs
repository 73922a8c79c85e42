//! Statistics, which Ctrl-C can interrupt.

use std::ops::ControlFlow;
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use replaydb::{Statistics, StatisticsOptions, Table};

use crate::batch::shaped;
use crate::errors::to_python;
use crate::import::SIGNAL_INTERVAL;
use crate::schema::record;

pub fn compute<'py>(
    py: Python<'py>,
    table: &Table,
    fields: Option<Vec<String>>,
    episodes: Option<Vec<u64>>,
) -> PyResult<Bound<'py, PyDict>> {
    let (mut signalled, mut last_check) = (Ok(()), Instant::now());
    let all = py.detach(|| {
        let mut options = StatisticsOptions::new().on_progress(|_| {
            if last_check.elapsed() >= SIGNAL_INTERVAL {
                (signalled, last_check) = (Python::attach(|py| py.check_signals()), Instant::now());
            }
            if signalled.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        options = fields.into_iter().fold(options, StatisticsOptions::fields);
        table.statistics(episodes.into_iter().fold(options, StatisticsOptions::episodes))
    });
    signalled?;
    let (by_name, class) = (PyDict::new(py), record(py, "Statistics")?);
    for Statistics { field, count, mean, std, min, max, .. } in all.map_err(to_python)? {
        let [mean, std, min, max] = [mean, std, min, max].map(|all| shaped(py, all, field.shape()));
        by_name.set_item(field.name(), class.call1((mean?, std?, min?, max?, count))?)?;
    }
    Ok(by_name)
}
