use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use replaydb::Prefetch;
use replaydb::remote::calls::{self, AnyBatches, AnySampler, MixCalls};

use crate::arguments::{self, Object, optional_whole, seconds, whole};
use crate::batch::{Keys, to_batch};
use crate::embedded::embedded;
use crate::errors::{at, call, to_python};
use crate::table::Table;

/// Draws batches from one table, from `Table.sampler`.
///
/// Its batches depend only on its seed, its position and the table's contents: never on the cache,
/// the threads or prefetching.
#[pyclass(frozen, module = "replaydb")]
pub struct Sampler {
    pub inner: AnySampler,
    /// The table that it draws from.
    #[pyo3(get)]
    pub table: Py<Table>,
    pub keys: Keys,
}

#[pymethods]
impl Sampler {
    /// Draws `n` samples. If no step can be drawn it raises an error that says why, after waiting
    /// for up to `timeout` seconds if that is given. With a rate limiter it always waits.
    #[pyo3(signature = (n, *, timeout = None))]
    fn sample<'py>(&self, n: &Object<'py>, timeout: Option<f64>) -> PyResult<Object<'py>> {
        let count = whole("n", n)?;
        let draw = match timeout.map(|timeout| seconds("timeout", timeout)).transpose()? {
            Some(wait) => call(n.py(), || self.inner.sample_within(count, wait)),
            None => call(n.py(), || self.inner.sample(count)),
        };
        to_batch(n.py(), draw?, &self.keys)
    }

    /// An endless iterator of batches of `n`, which a thread draws up to `prefetch` ahead.
    ///
    /// They are exactly those that `sample` would give. With `exact=False`, one that a write or an
    /// update has overtaken is handed over anyway, which is faster and gives up exact resume.
    /// Through a server, only those are drawn ahead.
    #[pyo3(signature = (n, *, prefetch = None, exact = true),
        text_signature = "($self, n, *, prefetch=2, exact=True)")]
    fn batches(
        this: Bound<'_, Self>,
        n: &Object<'_>,
        prefetch: Option<&Object<'_>>,
        exact: bool,
    ) -> PyResult<Batches> {
        let (count, prefetch) = (whole("n", n)?, prefetching(prefetch, exact)?);
        Ok(Batches::new(this.get().inner.batches(count, prefetch), count, this.into_any()))
    }

    /// The exponent of the importance weights. A prioritized sampler's can be set between batches.
    #[getter]
    fn beta(&self, py: Python<'_>) -> PyResult<f64> {
        call(py, || self.inner.beta())
    }

    #[setter]
    fn set_beta(&self, py: Python<'_>, beta: f64) -> PyResult<()> {
        call(py, || self.inner.set_beta(beta))
    }

    /// How many steps it can draw now; when slicing by episode, how many episodes.
    #[getter]
    fn num_eligible(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.inner.num_eligible())
    }

    /// For drawing across shards: `num_eligible`, their mass together, and the least positive mass.
    fn _masses(&self, py: Python<'_>) -> PyResult<(u64, f64, f64)> {
        let sampler: &replaydb::Sampler = embedded(&*self.inner, "_masses")?;
        call(py, || sampler.masses())
    }

    /// Whether its table has a rate limiter or `max_times_sampled`.
    fn _is_limited(&self, py: Python<'_>) -> PyResult<bool> {
        let table = embedded::<replaydb::Sampler>(&*self.inner, "_is_limited")?.table();
        Ok(py.detach(|| table.rate_limiter().is_some() || table.max_times_sampled().is_some()))
    }

    fn __repr__(&self) -> String {
        format!("<replaydb.{:?}>", self.inner)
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
    let samplers = members.iter().map(|(sampler, share)| (&*sampler.get().inner, *share));
    let inner = calls::mix(&Vec::from_iter(samplers)).map_err(to_python)?;
    Ok(Mix { inner, keys: Keys::default(), members })
}

/// Draws each batch from several samplers in fixed shares, from `replaydb.mix`.
#[pyclass(frozen, module = "replaydb")]
pub struct Mix {
    inner: Box<dyn MixCalls>,
    keys: Keys,
    /// They keep their databases on the list of those to close at exit.
    members: Vec<(Py<Sampler>, f64)>,
}

#[pymethods]
impl Mix {
    /// As `Sampler.sample`. Each row keeps the weight and probability that its own sampler gave it.
    #[pyo3(signature = (n, *, timeout = None))]
    fn sample<'py>(&self, n: &Object<'py>, timeout: Option<f64>) -> PyResult<Object<'py>> {
        let count = whole("n", n)?;
        let draw = match timeout.map(|timeout| seconds("timeout", timeout)).transpose()? {
            Some(wait) => call(n.py(), || self.inner.sample_within(count, wait)),
            None => call(n.py(), || self.inner.sample(count)),
        };
        to_batch(n.py(), draw?, &self.keys)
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
        let (count, prefetch) = (whole("n", n)?, prefetching(prefetch, exact)?);
        Ok(Batches::new(this.get().inner.batches(count, prefetch), count, this.into_any()))
    }

    /// Sends each priority to its id's table, and returns how many of the ids were live.
    fn update_priorities(&self, ids: &Object<'_>, priorities: &Object<'_>) -> PyResult<usize> {
        let steps = arguments::ids(ids)?.values;
        let priorities = arguments::priorities(priorities, steps.len())?;
        call(ids.py(), || self.inner.update_priorities(&steps, &priorities))
    }

    fn __repr__(&self) -> String {
        let member = |(sampler, share): &(Py<Sampler>, f64)| {
            format!("{}: {share}", sampler.get().__repr__())
        };
        format!(
            "<replaydb.Mix of {{{}}}>",
            Vec::from_iter(self.members.iter().map(member)).join(", ")
        )
    }
}

/// An endless iterator of batches. An error does not end it.
#[pyclass(frozen, module = "replaydb")]
pub struct Batches {
    inner: Mutex<AnyBatches>,
    keys: Keys,
    count: usize,
    /// It keeps the databases on the list of those to close at exit.
    source: Py<PyAny>,
}

impl Batches {
    fn new(inner: AnyBatches, count: usize, source: Object<'_>) -> Self {
        Self { inner: inner.into(), keys: Keys::default(), count, source: source.unbind() }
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

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<replaydb.Batches of {} from {:?}>", self.count, self.source.bind(py))
    }
}

fn prefetching(depth: Option<&Object<'_>>, exact: bool) -> PyResult<Prefetch> {
    let depth = optional_whole("prefetch", depth)?.unwrap_or(2);
    Ok(if exact { Prefetch::exact(depth) } else { Prefetch::stale(depth) })
}
