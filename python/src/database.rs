use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use replaydb::{
    BackupOptions, CompactOptions, DefaultPriority, OnDiscontinuity, ReportOptions, RestoreOptions,
    TableOptions,
};

use crate::arguments::{self, Object, choice, optional_whole, seconds};
use crate::errors::call;
use crate::schema::{record, schema_from};
use crate::signals::interruptible;
use crate::table::Table;

/// Opens a database, or creates it. After a crash it opens at its last commit.
///
/// `cache_bytes` is the most memory to spend on decoded steps, 2 GiB by default. A thread commits
/// every `commit_interval` seconds; with `None`, only `commit`, checkpoints and closing do. Open
/// episodes are cut unless `keep_open` is set.
///
/// One process at a time can write, and a second open in that process shares the first. Any
/// number can open it `readonly`, and follow the writer's commits.
#[pyfunction]
#[pyo3(signature = (
    path, *, readonly = false, cache_bytes = None, commit_interval = Some(1.0), threads = None,
    keep_open = false
), text_signature = "(path, *, readonly=False, cache_bytes=None, commit_interval=1.0, \
    threads=None, keep_open=False)")]
pub fn open<'py>(
    py: Python<'py>,
    path: PathBuf,
    readonly: bool,
    cache_bytes: Option<&Object<'_>>,
    commit_interval: Option<f64>,
    threads: Option<&Object<'_>>,
    keep_open: bool,
) -> PyResult<Bound<'py, Database>> {
    let interval = commit_interval.map(|value| seconds("commit_interval", value)).transpose()?;
    let mut options = replaydb::Database::options()
        .read_only(readonly)
        .commit_interval(interval)
        .keep_open(keep_open);
    if let Some(bytes) = optional_whole("cache_bytes", cache_bytes)? {
        options = options.cache_bytes(bytes);
    }
    if let Some(threads) = optional_whole("threads", threads)? {
        options = options.threads(threads);
    }
    let inner = call(py, || options.open(&path))?;
    let database = Bound::new(py, Database { inner, path: std::path::absolute(path)? })?;
    py.import("replaydb._lifetime")?.call_method1("close_at_exit", (&database,))?;
    Ok(database)
}

/// One file of tables, priorities, samplers and checkpoints, from `replaydb.open`.
///
/// It commits and closes at the end of a `with` block, at `close`, once nothing refers to it or to
/// its tables, or when the interpreter exits.
#[pyclass(frozen, weakref, module = "replaydb")]
pub struct Database {
    inner: replaydb::Database,
    /// The file's absolute path.
    #[pyo3(get)]
    pub path: PathBuf,
}

#[pymethods]
impl Database {
    /// Gets a table, or creates it. A setting that is left out keeps its stored value, and one that
    /// contradicts it is an error.
    ///
    /// Beyond `capacity` steps the oldest are removed. `schema` maps names to `(dtype, shape)`;
    /// without it the first write decides. `mutable` names the fields that `Table.update` can
    /// overwrite. `on_discontinuity` is "error" (the default) or "split". A new step's priority is the "largest_seen" (the default) or the "largest_live".
    #[pyo3(signature = (
        name = "default", *, capacity = None, schema = None, mutable = None, on_discontinuity = None,
        default_priority = None
    ))]
    fn table(
        this: Bound<'_, Self>,
        name: &str,
        capacity: Option<&Object<'_>>,
        schema: Option<&Object<'_>>,
        mutable: Option<&Object<'_>>,
        on_discontinuity: Option<&str>,
        default_priority: Option<&str>,
    ) -> PyResult<Table> {
        let mut options = TableOptions::new();
        if let Some(capacity) = optional_whole("capacity", capacity)? {
            options = options.capacity(capacity);
        }
        if let Some(schema) = schema {
            options = options.schema(schema_from(schema)?);
        }
        // An empty list counts as left out.
        if let Some(names) = arguments::names("mutable", mutable)?.filter(|all| !all.is_empty()) {
            options = options.mutable(names);
        }
        if let Some(given) = on_discontinuity {
            let choices = [("error", OnDiscontinuity::Error), ("split", OnDiscontinuity::Split)];
            options = options.on_discontinuity(choice("on_discontinuity", given, &choices)?);
        }
        if let Some(given) = default_priority {
            let choices = [
                ("largest_seen", DefaultPriority::LargestSeen),
                ("largest_live", DefaultPriority::LargestLive),
            ];
            options = options.default_priority(choice("default_priority", given, &choices)?);
        }
        let database = &this.get().inner;
        let inner = call(this.py(), || database.table_with(name, options))?;
        Ok(Table::new(inner, this.unbind()))
    }

    /// Makes `table` of the database at `path` a table of this one, under `name` or else its own,
    /// without copying its steps. They are read-only. Priorities, samplers and checkpoints are kept
    /// here, so any number of runs can share one dataset.
    ///
    /// It stays attached. If the source is missing or has changed, using the table is an error.
    /// Attaching it again is harmless, and says where a source has been moved or copied to.
    #[pyo3(signature = (path, *, table = "default", name = None))]
    fn attach(
        this: Bound<'_, Self>,
        path: PathBuf,
        table: &str,
        name: Option<&str>,
    ) -> PyResult<Table> {
        let database = &this.get().inner;
        let inner = call(this.py(), || database.attach(path, table, name.unwrap_or(table)))?;
        Ok(Table::new(inner, this.unbind()))
    }

    /// Every table, oldest first.
    fn tables(this: Bound<'_, Self>) -> PyResult<Vec<Table>> {
        let database = &this.get().inner;
        let tables = call(this.py(), || database.tables())?.into_iter();
        Ok(tables.map(|inner| Table::new(inner, this.clone().unbind())).collect())
    }

    /// Makes all tables, priorities and named samplers durable, as of one moment.
    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.commit())
    }

    /// Commits and closes. Closing again does nothing, and so does closing in a forked child.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.close())
    }

    /// Commits, and keeps that moment under `name` with the trainer's own bytes. It replaces a
    /// checkpoint of that name, and `keep_last` deletes all but that many of the newest.
    #[pyo3(signature = (name, state = None, *, keep_last = None),
        text_signature = "($self, name, state=b'', *, keep_last=None)")]
    fn checkpoint(
        &self,
        py: Python<'_>,
        name: &str,
        state: Option<&Object<'_>>,
        keep_last: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let keep_last = optional_whole("keep_last", keep_last)?.unwrap_or(usize::MAX);
        let state = state.map(|state| arguments::bytes("state", state)).transpose()?;
        let state = state.as_ref().map_or(&[][..], |state| state.as_bytes());
        call(py, || self.inner.checkpoint_keeping_last(name, state, keep_last))
    }

    /// The checkpoints, oldest first.
    fn checkpoints<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        let class = record(py, "Checkpoint")?;
        let entry = |info: replaydb::CheckpointInfo| {
            class.call1((info.name, info.created, info.state_bytes))
        };
        call(py, || self.inner.checkpoints())?.into_iter().map(entry).collect()
    }

    /// Deletes a checkpoint, and frees what only it held.
    fn delete_checkpoint(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        call(py, || self.inner.delete_checkpoint(name))
    }

    /// Puts all tables, or only `tables`, back as they were at a checkpoint, the newest by default.
    /// Returns the trainer's bytes. Table and sampler objects stay usable.
    ///
    /// Open episodes are cut. A trainer that also restores its environments sets `keep_open`, and
    /// then goes on exactly as if it had never stopped.
    #[pyo3(signature = (name = None, *, tables = None, keep_open = false))]
    fn restore<'py>(
        &self,
        py: Python<'py>,
        name: Option<&str>,
        tables: Option<&Object<'_>>,
        keep_open: bool,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let mut options = name.map_or_else(RestoreOptions::newest, RestoreOptions::named);
        if let Some(tables) = arguments::names("tables", tables)? {
            options = options.tables(tables);
        }
        Ok(PyBytes::new(py, &call(py, || self.inner.restore_with(&options.keep_open(keep_open)))?))
    }

    /// Goes back to the state that the last restore displaced, which is kept until the next
    /// checkpoint or restore.
    fn undo_restore(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.undo_restore())
    }

    /// Restores the newest checkpoint and returns the trainer's bytes, or `None` on a first run.
    ///
    /// A first run gets a checkpoint named "initial", so that it starts over cleanly if it is killed
    /// before it makes its own. Create the tables first, so that they are part of it.
    #[pyo3(signature = (*, keep_open = false))]
    fn resume(&self, py: Python<'_>, keep_open: bool) -> PyResult<Option<Vec<u8>>> {
        call(py, || self.inner.resume_with(&RestoreOptions::newest().keep_open(keep_open)))
    }

    /// Commits, and copies that commit and the checkpoints, or only `checkpoint`, to `path` while
    /// other threads go on. A run resumes from the copy as it would from this file.
    ///
    /// The copy appears once it is whole. It replaces only a database that is not being written to.
    #[pyo3(signature = (path, *, checkpoint = None))]
    fn backup(&self, py: Python<'_>, path: PathBuf, checkpoint: Option<&str>) -> PyResult<()> {
        interruptible(py, |go_on| {
            let options = BackupOptions::new().on_progress(|_| go_on());
            self.inner.backup(path, checkpoint.into_iter().fold(options, BackupOptions::checkpoint))
        })
    }

    /// Writes one HTML page that describes the tables, or only `table`, and the checkpoints.
    #[pyo3(signature = (path, *, table = None))]
    fn report(&self, py: Python<'_>, path: PathBuf, table: Option<&str>) -> PyResult<()> {
        interruptible(py, |go_on| {
            let options = ReportOptions::new().on_progress(|_| go_on());
            self.inner.report(path, table.into_iter().fold(options, ReportOptions::table))
        })
    }

    /// Commits, frees what an unfinished import has staged, and returns the file's free space to the
    /// file system. Commits and reads of the file wait meanwhile, in every process.
    fn compact(&self, py: Python<'_>) -> PyResult<()> {
        interruptible(py, |go_on| {
            self.inner.compact(CompactOptions::new().on_progress(|_| go_on()))
        })
    }

    /// Rises whenever step ids are rewound, by a restore or a crash.
    #[getter]
    fn epoch(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.inner.epoch())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Object<'_>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<replaydb.Database {:?}>", self.path)
    }
}
