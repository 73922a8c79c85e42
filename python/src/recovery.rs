use std::ops::Range;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyRange;
use replaydb::{Damage, Findings, RecoveryOptions};

use crate::arguments::{Object, encodable};
use crate::schema::record;
use crate::signals::interruptible;

/// Reads and checks every table and checkpoint of a file's last commit, as `replaydb verify` does.
/// It changes nothing, and works beside a writer. Damage is in the result, and is no error.
#[pyfunction]
pub fn verify(
    py: Python<'_>,
    #[pyo3(from_py_with = encodable)] path: PathBuf,
) -> PyResult<Object<'_>> {
    let findings = interruptible(py, |go_on| {
        replaydb::verify(path, RecoveryOptions::new().on_progress(|_| go_on()))
    });
    to_record(py, findings?)
}

/// Copies every intact episode to the new file `out`, with its ids, priorities, samplers and
/// checkpoints, as `replaydb salvage` does. The result lists what is left out.
#[pyfunction]
pub fn salvage(
    py: Python<'_>,
    #[pyo3(from_py_with = encodable)] path: PathBuf,
    #[pyo3(from_py_with = encodable)] out: PathBuf,
) -> PyResult<Object<'_>> {
    let findings = interruptible(py, |go_on| {
        replaydb::salvage(path, out, RecoveryOptions::new().on_progress(|_| go_on()))
    });
    to_record(py, findings?)
}

fn to_record(py: Python<'_>, findings: Findings) -> PyResult<Object<'_>> {
    let Findings { damage, steps, episodes, checkpoints, .. } = findings;
    let ranges = |all: Vec<Range<u64>>| -> PyResult<Vec<_>> {
        all.into_iter().map(|ids| PyRange::new(py, ids.start as isize, ids.end as isize)).collect()
    };
    let entry = |Damage { checkpoint, table, causes, steps, episodes, lost_steps, .. }| {
        let ids = (ranges(steps)?, ranges(episodes)?);
        record(py, "Damage")?.call1((checkpoint, table, causes, ids.0, ids.1, lost_steps))
    };
    let damage = damage.into_iter().map(entry).collect::<PyResult<Vec<_>>>()?;
    record(py, "Findings")?.call1((damage, steps, episodes, checkpoints))
}
