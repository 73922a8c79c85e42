use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use replaydb::{Batch, ErrorKind, Prefetch};

use crate::arguments::{self, Object, optional_whole, seconds, whole};
use crate::batch::{Keys, to_batch};
use crate::errors::{at, call, to_python};
use crate::signals::SIGNAL_INTERVAL;
use crate::table::Table;

/// Draws batches from one table, from `Table.sampler`.
///
/// Its batches depend only on its seed, its position and the table's contents: never on the cache,
/// the threads or prefetching.
#[pyclass(frozen, module = "replaydb")]
pub struct Sampler {
    pub inner: replaydb::Sampler,
    /// The table that it draws from.
    #[pyo3(get)]
    pub table: Py<Table>,
    pub keys: Keys,
}

#[pymethods]
impl Sampler {
    /// Draws `n` samples. If no step can be drawn it raises an error that says why, after waiting
    /// for up to `timeout` seconds if that is given.
    #[pyo3(signature = (n, *, timeout = None))]
    fn sample<'py>(&self, n: &Object<'py>, timeout: Option<f64>) -> PyResult<Object<'py>> {
        draw(n, timeout, &self.keys, |count, wait| match wait {
            Some(wait) => self.inner.sample_within(count, wait),
            None => self.inner.sample(count),
        })
    }

    /// An endless iterator of batches of `n`, which a thread draws up to `prefetch` ahead.
    ///
    /// They are exactly those that `sample` would give. With `exact=False`, one that a write or an
    /// update has overtaken is handed over anyway, which is faster and gives up exact resume.
    #[pyo3(signature = (n, *, prefetch = None, exact = true),
        text_signature = "($self, n, *, prefetch=2, exact=True)")]
    fn batches(
        this: Bound<'_, Self>,
        n: &Object<'_>,
        prefetch: Option<&Object<'_>>,
        exact: bool,
    ) -> PyResult<Batches> {
        let batches = this.get().inner.batches(whole("n", n)?, prefetching(prefetch, exact)?);
        Ok(Batches::new(batches, this.into_any()))
    }

    /// The exponent of the importance weights. It can be set between batches.
    #[getter]
    fn beta(&self) -> PyResult<f64> {
        self.inner.beta().map_err(to_python)
    }

    #[setter]
    fn set_beta(&self, beta: f64) -> PyResult<()> {
        self.inner.set_beta(beta).map_err(to_python)
    }

    /// How many steps it can draw now; when slicing by episode, how many episodes.
    #[getter]
    fn num_eligible(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.inner.num_eligible())
    }
}

/// Makes a sampler that draws each batch from several, given as `{sampler: share}`.
///
/// Shares are relative to their sum. Rows are interleaved evenly, and `batch.source` has the
/// position of each row's sampler. The samplers' batches must have the same arrays.
#[pyfunction]
pub fn mix(shares: &Object<'_>) -> PyResult<Mix> {
    let items = || shares.cast::<PyMapping>()?.items()?.extract();
    let members: Vec<(Py<Sampler>, f64)> =
        items().map_err(|cause| at(shares.py(), "mix takes {sampler: share}", cause))?;
    let inner = members.iter().map(|(sampler, share)| (sampler.get().inner.clone(), *share));
    let inner = replaydb::Mix::new(inner).map_err(to_python)?;
    Ok(Mix { inner, keys: Keys::default(), _members: members })
}

/// Draws each batch from several samplers in fixed shares, from `replaydb.mix`.
#[pyclass(frozen, module = "replaydb")]
pub struct Mix {
    inner: replaydb::Mix,
    keys: Keys,
    /// Keeps their databases on the list of those to close at exit.
    _members: Vec<(Py<Sampler>, f64)>,
}

#[pymethods]
impl Mix {
    /// As `Sampler.sample`. Each row keeps the weight and probability that its own sampler gave it.
    #[pyo3(signature = (n, *, timeout = None))]
    fn sample<'py>(&self, n: &Object<'py>, timeout: Option<f64>) -> PyResult<Object<'py>> {
        draw(n, timeout, &self.keys, |count, wait| match wait {
            Some(wait) => self.inner.sample_within(count, wait),
            None => self.inner.sample(count),
        })
    }

    /// As `Sampler.batches`.
    #[pyo3(signature = (n, *, prefetch = None, exact = true),
        text_signature = "($self, n, *, prefetch=2, exact=True)")]
    fn batches(
        this: Bound<'_, Self>,
        n: &Object<'_>,
        prefetch: Option<&Object<'_>>,
        exact: bool,
    ) -> PyResult<Batches> {
        let batches = this.get().inner.batches(whole("n", n)?, prefetching(prefetch, exact)?);
        Ok(Batches::new(batches, this.into_any()))
    }

    /// Sends each priority to its id's table, and returns how many of the ids were live.
    fn update_priorities(&self, ids: &Object<'_>, priorities: &Object<'_>) -> PyResult<usize> {
        let steps = arguments::ids(ids)?.values;
        let priorities = arguments::priorities(priorities, steps.len())?;
        call(ids.py(), || self.inner.update_priorities(&steps, &priorities))
    }
}

/// An endless iterator of batches. An error does not end it.
#[pyclass(frozen, module = "replaydb")]
pub struct Batches {
    inner: Mutex<replaydb::Batches>,
    keys: Keys,
    /// Keeps the databases on the list of those to close at exit.
    _source: Py<PyAny>,
}

impl Batches {
    fn new(inner: replaydb::Batches, source: Object<'_>) -> Self {
        Self { inner: inner.into(), keys: Keys::default(), _source: source.unbind() }
    }
}

#[pymethods]
impl Batches {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let batch = call(py, || self.inner.lock().next().transpose())?;
        batch.map(|batch| to_batch(py, batch, &self.keys)).transpose()
    }
}

fn prefetching(depth: Option<&Object<'_>>, exact: bool) -> PyResult<Prefetch> {
    let depth = optional_whole("prefetch", depth)?.unwrap_or(2);
    Ok(if exact { Prefetch::exact(depth) } else { Prefetch::stale(depth) })
}

/// Waits in short turns, so that Ctrl-C gets through.
#[inline]
fn draw<'py>(
    n: &Object<'py>,
    timeout: Option<f64>,
    keys: &Keys,
    sample: impl Fn(usize, Option<Duration>) -> replaydb::Result<Batch> + Sync,
) -> PyResult<Object<'py>> {
    let (py, count) = (n.py(), whole("n", n)?);
    let Some(timeout) = timeout else {
        return to_batch(py, call(py, || sample(count, None))?, keys);
    };
    let (timeout, start) = (seconds("timeout", timeout)?, Instant::now());
    loop {
        let left = timeout.saturating_sub(start.elapsed());
        match py.detach(|| sample(count, Some(left.min(SIGNAL_INTERVAL)))) {
            Err(error) if error.kind() == ErrorKind::TimedOut && left > SIGNAL_INTERVAL => {
                py.check_signals()?
            }
            drawn => return to_batch(py, drawn.map_err(to_python)?, keys),
        }
    }
}
